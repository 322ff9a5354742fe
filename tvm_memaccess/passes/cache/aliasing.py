"""Keeps `__restrict__`, and with it `.nc` loads, out of kernels in which they could read stale data."""

from collections import Counter
from dataclasses import dataclass

from tvm import ir, tirx

from ...ir.foreign_calls import orders_memory
from ...ir.nodes import NOALIAS, is_kernel, kernels_in, loads_in, name_of, nodes_in
from ..context import Context, Freedom
from .coherence import Concurrent


@dataclass(frozen=True)
class Aliasing:
    """Whether kernels may assume that their parameters do not overlap, and if not, whether views are why."""

    noalias: bool = False
    views_overlap: bool = False


def find_aliasing(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Finds a kernel that writes memory through one view and uses it through another."""
    noalias = bool(func.attrs.get(NOALIAS))
    context.put(Aliasing(noalias))
    if not noalias or not _may_have_two_views(func):
        return func
    try:
        for kernel in context.kernels(func, Freedom.NONE):
            accesses = [a for a in kernel.accesses if a.storage.is_global and a.node is not None]
            written = {access.storage: access.buffer for access in accesses if access.writes}
            if any(not a.buffer.same_as(written.get(a.storage, a.buffer)) for a in accesses):
                context.put(Aliasing(False, views_overlap=True))
    except Exception:
        if not context.untouched:
            raise
        context.put(Aliasing(False))  # The analysis crashed in the first attempt too, so nothing is known.
    return func


def _may_have_two_views(func: tirx.PrimFunc) -> bool:
    """Whether a kernel accesses a buffer that it stores to, and another that is not known to be apart."""
    roots: dict[ir.Var, ir.Var | None] = {}  # None stands for any memory.
    for view in nodes_in(func.body, tirx.DeclBuffer):
        source = view.data.args[0] if name_of(view.data) == "tirx.buffer_data" else None
        roots[view.buffer] = roots.get(source, source) if isinstance(source, ir.Var) else None
    for launch in kernels_in(func.body):
        stored = {store.buffer for store in nodes_in(launch, tirx.BufferStore)}
        buffers = [x for x in stored | {load.source for load in loads_in(launch)} if x.scope() == "global"]
        views = Counter(roots.get(buffer, buffer) for buffer in buffers)
        if None in views or any(views[roots.get(buffer, buffer)] > 1 for buffer in stored):
            return True
    return False


def drop_restrict(kernel: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Removes the tirx.noalias that SplitHostDevice puts on every kernel, where it is not true."""
    if not kernel.attrs.get(NOALIAS) or not is_kernel(kernel):
        return kernel
    if context.get(Aliasing).views_overlap:
        code, cause = "may-alias", "a kernel writes memory that it reaches through two buffers"
    elif not context.get(Aliasing).noalias:
        code, cause = "may-alias", f"arguments may overlap. Set {NOALIAS} if they never do"
    elif context.get(Concurrent) or any(map(orders_memory, nodes_in(kernel.body, ir.Call))):
        code, cause = "coherent", "the kernel reads what others write while it runs"
    elif context.options.safe:
        code, cause = "safe-mode", "safe mode is on"
    else:
        return kernel
    context.did("alias", "arguments", code, f"no __restrict__ or .nc, since {cause}")
    return kernel.without_attr(NOALIAS)
