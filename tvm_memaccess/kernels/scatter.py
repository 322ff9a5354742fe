"""Scatters: a tensor is filled or copied, and then some of its elements are assigned or updated.

Unscheduled, a scatter is those two loop nests, which a CPU runs in order. On a GPU each update has a thread.
"""

from collections.abc import Callable

from tvm import ir, tirx

from ..core.arch import Arch
from ..ir import arithmetic, ops
from ..ir.build import serial, when
from ..ir.nodes import loads_in
from .computation import Axes
from .plain import launched, outer_loops

SCATTER = "memaccess.scatter"  # a function's attribute, which names its operation

_THREADS = 256
_ON_FLOATS: dict[str, Callable[..., ir.Expr]] = {
    "add": tirx.Add,
    "multiply": tirx.Mul,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
}
_ON_INTEGERS = _ON_FLOATS | {"maximum": tirx.Max, "minimum": tirx.Min}


def update_nest(
    axes: Axes, target: ir.TensorLoad, value: ir.Expr, operation: str, condition: ir.Expr | bool
) -> tirx.Stmt:
    """A scatter's second nest, which updates `target` at each point of `axes` where the condition holds."""
    if operation != "assign":
        value = (_ON_FLOATS if "float" in value.ty.dtype else _ON_INTEGERS)[operation](target, value)
    nest = when(condition, tirx.BufferStore(target.source, value, target.indices))
    for var, extent in reversed(axes.items()):
        nest = serial(var, extent, nest)
    return nest


def update_kernel(nest: tirx.Stmt, operation: str, arch: Arch) -> tirx.Stmt:
    """The kernel for what `update_nest` wrote."""
    loops, body = outer_loops(nest)
    is_guarded = isinstance(body, tirx.IfThenElse)
    update = body.then_case if is_guarded else body
    pointer = tirx.address_of(update.buffer[tuple(update.indices)])
    if operation != "assign":
        value = update.value.args[1] if isinstance(update.value, ir.Call) else update.value.b
        update = ops.statement(ops.SCATTER, pointer, value, operation, str(update.buffer.dtype))
    elif loads_in(update.indices):  # Two threads may have the same index.
        update = ops.statement(ops.SCATTER, pointer, update.value, operation, str(update.buffer.dtype))
    axes = {loop.loop_var: loop.extent for loop in loops}
    return launched(when(body.condition if is_guarded else True, update), axes, min(_THREADS, arch.threads))
