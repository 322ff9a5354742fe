"""Keeps `__restrict__`, and with it `.nc` loads, out of kernels in which they could read stale data."""

from __future__ import annotations

from tvm import ir, tirx

from ..analysis.calls import orders_memory
from ..intrinsics import ops
from .context import Context

NOALIAS = "tirx.noalias"


def drop_restrict(kernel: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """SplitHostDevice marks every kernel as free of aliases, whatever its function said."""
    if not context.sm or not kernel.attrs.get(NOALIAS) or "tirx.kernel_launch_params" not in kernel.attrs:
        return kernel
    if not context.noalias:
        code, cause = "may-alias", f"arguments may overlap. Set {NOALIAS} if they never do"
    elif context.concurrent or any(map(orders_memory, ops.nodes_in(kernel.body, ir.Call))):
        code, cause = "coherent", "the kernel reads what others write while it runs"
    elif context.options.safe:
        code, cause = "safe-mode", "safe mode is on"
    else:
        return kernel
    context.did("alias", "arguments", code, f"no __restrict__ or .nc, since {cause}")
    return kernel.without_attr(NOALIAS)
