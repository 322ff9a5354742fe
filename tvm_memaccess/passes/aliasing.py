"""Keeps `__restrict__`, and with it `.nc` loads, out of kernels whose arguments may overlap."""

from __future__ import annotations

from tvm import tirx

from .context import Context

NOALIAS = "tirx.noalias"


def drop_restrict(kernel: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """SplitHostDevice marks every kernel as free of aliases, whatever its function said."""
    if context.noalias or not context.sm or not kernel.attrs.get(NOALIAS):
        return kernel
    message = f"no __restrict__ or .nc, since arguments may overlap. Set {NOALIAS} if they never do"
    context.did("alias", "arguments", "may-alias", message)
    return kernel.without_attr(NOALIAS)
