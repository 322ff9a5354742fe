"""Scatters: a tensor is filled or copied, and then some of its elements are assigned or updated.

Unscheduled, a scatter is those two loop nests, which a CPU runs in order. On a GPU each update has a thread,
or each 16 bytes of a row that is added to.
"""

import math
from collections.abc import Callable, Mapping

from tvm import ir, tirx

from ..compute.computation import Axes, Formula, usual, widest
from ..compute.plans import Cost, memory_nanos
from ..compute.vector_code import VectorCode
from ..core.arch import MAX_ACCESS_BYTES, Arch, Feature
from ..ir import arithmetic, ops
from ..ir.build import new_buffer, ramp, sequence, serial, substitute, when
from ..ir.nodes import HALVES, constant, loads_in, nodes_in
from .flattening import flattened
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
    condition = body.condition if is_guarded else True
    axes = {loop.loop_var: loop.extent for loop in loops}
    threads = min(_THREADS, arch.threads)
    value = update.value
    if operation != "assign":
        value = value.args[1] if isinstance(value, ir.Call) else value.b
    if operation == "add" and arch.has(Feature.VECTOR_ATOMICS) and _adds_rows(update, condition, axes):
        return _adding_vectors(update, value, condition, axes, threads)
    if operation != "assign" or loads_in(update.indices):  # Two threads may have the same index.
        pointer = tirx.address_of(update.buffer[tuple(update.indices)])
        update = ops.statement(ops.SCATTER, pointer, value, operation, str(update.buffer.dtype))
    return launched(when(condition, update), axes, threads)


def update_nanos(nest: tirx.Stmt, arch: Arch, hints: Mapping[str, int]) -> float:
    """The time of that kernel, if its updates seldom collide."""
    loops, body = outer_loops(nest)
    axes = {loop.loop_var: usual(loop.extent, hints) for loop in loops}
    size = 0
    for load in loads_in(body):
        used = set(nodes_in(load.indices, ir.Var))
        size += math.prod(n for var, n in axes.items() if var in used) * load.ty.dtype.itemsize
    return Cost(memory=memory_nanos(size, arch.device)).nanos


def _adds_rows(update: tirx.BufferStore, condition: ir.Expr | bool, axes: Axes) -> bool:
    """Whether the last loop runs over whole aligned vectors of floats in one row of the target."""
    buffer = update.buffer
    if not axes or not update.indices or buffer.dtype not in (*HALVES, "float32") or buffer.strides:
        return False
    *others, last = update.indices
    column, extent = list(axes.items())[-1]
    count = MAX_ACCESS_BYTES // buffer.dtype.itemsize
    sizes = extent, buffer.shape[-1]
    is_aligned = widest(buffer) == count and all((constant(n) or 1) % count == 0 for n in sizes)
    is_row = last.same_as(column) and column not in set(nodes_in([*others, condition], ir.Var))
    return is_row and is_aligned and constant(buffer.elem_offset) == 0


def _adding_vectors(
    update: tirx.BufferStore, value: ir.Expr, condition: ir.Expr | bool, axes: Axes, threads: int
) -> tirx.Stmt:
    """The kernel in which a thread loads 16 bytes of terms, and adds them with one instruction."""
    target = update.buffer[tuple(update.indices)]
    column = list(axes)[-1]
    count = MAX_ACCESS_BYTES // target.ty.dtype.itemsize
    buffers = list(dict.fromkeys(load.source for load in loads_in([target, value])))
    (flat,), views = flattened([Formula(target, value, axes, {}, True)], buffers, "int64")
    target, value = substitute([flat.target, flat.value], dict(zip(flat.axes, axes, strict=True)))
    code = VectorCode()
    values = code.values(value, [{column: column * count + i} for i in range(count)])
    terms = new_buffer("terms", count, target.ty.dtype)
    stores = (tirx.BufferStore(terms, each, [i]) for i, each in enumerate(values))
    pointer = tirx.address_of(substitute(target, {column: column * count}))
    adding = ops.statement(ops.SCATTER, pointer, terms[ramp(0, count)], "add", str(target.ty.dtype))
    body = when(condition, sequence([*code.stmts, tirx.AllocBuffer(terms), *stores, adding]))
    declared = (tirx.DeclBuffer(view, data=buffer.data) for buffer, view in views.items())
    return sequence([*declared, launched(body, axes | {column: axes[column] // count}, threads)])
