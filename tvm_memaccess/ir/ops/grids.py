"""Dependent launch, in which a kernel may start before the one before it has ended."""

from tvm import ir

from ...core.arch import Feature
from ..ptx import bare, helper
from .definition import Operands, count, define, expression, nothing


def _cp_async_bulk_prefetch(o: Operands) -> ir.Expr:
    line = f'asm volatile("cp.async.bulk.prefetch.L2.global [%0], {o.size};" :: "l"(from));'
    return helper("prefetch_bytes", [str(o.size)], "void {}(const void* from)", [line])(o.source)


_COMMON = {"touches": nothing, "needs": Feature.CLUSTERS}
# Returns once the kernels before have ended, and their stores can be seen.
GRID_WAIT = define(
    "griddepcontrol_wait",
    operands={},
    ptx=lambda _: bare("griddepcontrol.wait"),
    sass={"griddepcontrol": "ACQBULK"},
    **_COMMON,
)
# The next kernel may start once every block has come here.
GRID_TRIGGER = define(
    "launch_dependents", operands={}, ptx=lambda _: bare("griddepcontrol.launch_dependents"), **_COMMON
)
BULK_PREFETCH = define(
    "bulk_prefetch", operands={"source": expression, "size": count}, ptx=_cp_async_bulk_prefetch, **_COMMON
)
