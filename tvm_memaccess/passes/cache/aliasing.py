"""Keeps `__restrict__`, and with it `.nc` loads, out of kernels in which they could read stale data."""

from __future__ import annotations

from tvm import ir, tirx

from ...decisions import Refusal
from ...ir.foreign_calls import orders_memory
from ...ir.nodes import NOALIAS, nodes_in
from ..context import Context


def find_shared_storage(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Each view of a buffer becomes a parameter of its own, as does each tenant of a reused workspace."""
    try:
        for kernel in context.kernels(func) if context.arch.is_cuda and context.noalias else ():
            accesses = [a for a in kernel.accesses if a.storage.is_global and a.node is not None]
            written = {access.storage: access.buffer for access in accesses if access.writes}
            if any(not a.buffer.same_as(written.get(a.storage, a.buffer)) for a in accesses):
                context.noalias, context.views_overlap = False, True
    except Refusal:
        pass
    except Exception:
        if not context.untouched:
            raise
        context.noalias = False  # The analysis failed in the first attempt too, so nothing is known.
    return func


def drop_restrict(kernel: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """SplitHostDevice marks every kernel as free of aliases, whatever its function said."""
    if (
        not context.arch.is_cuda
        or not kernel.attrs.get(NOALIAS)
        or "tirx.kernel_launch_params" not in kernel.attrs
    ):
        return kernel
    if context.views_overlap:
        code, cause = "may-alias", "a kernel writes memory that it reaches through two buffers"
    elif not context.noalias:
        code, cause = "may-alias", f"arguments may overlap. Set {NOALIAS} if they never do"
    elif context.concurrent or any(map(orders_memory, nodes_in(kernel.body, ir.Call))):
        code, cause = "coherent", "the kernel reads what others write while it runs"
    elif context.options.safe:
        code, cause = "safe-mode", "safe mode is on"
    else:
        return kernel
    context.did("alias", "arguments", code, f"no __restrict__ or .nc, since {cause}")
    return kernel.without_attr(NOALIAS)
