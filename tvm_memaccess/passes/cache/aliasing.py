"""Keeps `__restrict__`, and with it `.nc` loads, out of kernels in which they could read stale data."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import ir, tirx

from ...ir.foreign_calls import orders_memory
from ...ir.nodes import NOALIAS, is_kernel, nodes_in
from ..context import Context, Freedom
from .coherence import Concurrent


@dataclass(frozen=True)
class Aliasing:
    """Whether kernels may assume that their parameters do not overlap, and if not, whether views are why."""

    noalias: bool
    views_overlap: bool = False


def find_aliasing(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Finds a kernel that writes memory through one view and uses it through another."""
    context.put(Aliasing(noalias := bool(func.attrs.get(NOALIAS))))
    try:
        for kernel in context.kernels(func, Freedom.NONE) if context.arch.is_cuda and noalias else ():
            accesses = [a for a in kernel.accesses if a.storage.is_global and a.node is not None]
            written = {access.storage: access.buffer for access in accesses if access.writes}
            if any(not a.buffer.same_as(written.get(a.storage, a.buffer)) for a in accesses):
                context.put(Aliasing(False, views_overlap=True))
    except Exception:
        if not context.untouched:
            raise
        context.put(Aliasing(False))  # The analysis crashed in the first attempt too, so nothing is known.
    return func


def drop_restrict(kernel: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Removes the tirx.noalias that SplitHostDevice puts on every kernel, where it is not true."""
    if not context.arch.is_cuda or not kernel.attrs.get(NOALIAS) or not is_kernel(kernel):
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
