"""Reads an unscheduled function as reductions and outputs over flat buffers, with all else inlined."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ...analysis.calls import Effect, effect_of
from ...choices import Choice, choice_of
from ...decisions import Refusal
from ...intrinsics import ops
from ...intrinsics.ptx import MAX_ACCESS_BYTES
from ...intrinsics.requests import HintRequest, WarpStageRequest, requests_in
from ...options import Device, default_device, options_of
from ...passes.portability import is_emulated
from ...passes.rewrite import substitute

Axes = dict[ir.Var, ir.Expr]  # each one's extent, outermost first, without those of extent 1

_MAX_LOADS = 64  # in one inlined expression
_IDENTITIES = {tirx.Add: 0, tirx.Mul: 1, tirx.Max: None, tirx.Min: None}  # None: any start will do.


@dataclass(frozen=True)
class Stage:
    """`target = value` at each point of `axes`; for a reduction, `value` combined over `reduced`."""

    target: ir.TensorLoad
    value: ir.Expr
    axes: Axes
    reduced: Axes
    is_output: bool
    combine: Any = None
    start: ir.Expr | None = None


@dataclass(frozen=True)
class Computation:
    """
    Attributes:
        views: The flat view of each parameter that the stages access.
        index: The type that every index fits in.
    """

    stages: list[Stage]
    views: dict[ir.Var, ir.Var]
    index: str
    sm: int
    device: Device
    choice: Choice

    def widest(self, buffer: ir.Var) -> int:
        """Elements that a thread is to move at a time."""
        return min(widest(buffer), max((self.choice.width or MAX_ACCESS_BYTES) // buffer.dtype.itemsize, 1))


def widest(buffer: ir.Var) -> int:
    """Elements in the widest access that the buffer's alignment allows."""
    return max(min(MAX_ACCESS_BYTES, int(buffer.data_alignment)) // int(buffer.dtype.itemsize), 1)


def unsuited(cause: str) -> Refusal:
    return Refusal("unprofitable", cause)


def constant(expr: Any) -> int | None:
    return expr if isinstance(expr, int) else int(expr) if isinstance(expr, tirx.IntImm) else None


def size_of(axes: Axes, index: str) -> ir.Expr:
    return functools.reduce(lambda a, b: a * b, axes.values(), tirx.const(1, index))


def unravel(flat: ir.Expr, axes: Axes) -> dict[ir.Var, ir.Expr]:
    point = {}
    for number, (var, extent) in reversed(list(enumerate(axes.items()))):
        point[var], flat = (flat % extent, flat // extent) if number else (flat, flat)
    return point


def equal(a: ir.Expr, b: ir.Expr, within: Axes | None = None) -> bool:
    analyzer = tvm.sym.Analyzer()
    for var, extent in (within or {}).items():
        analyzer.bind(var, ir.Range(extent))
    return constant(analyzer.simplify(a - b)) == 0


def advances(load: ir.TensorLoad, var: ir.Var, elements: int, every: int = 1, start: int = 1) -> bool:
    """Whether the load moves on by that many elements when `var`, a multiple of `start`, grows by `every`."""
    before, after = (substitute(load.indices[0], {var: var * start + step}) for step in (0, every))
    return equal(after, before + elements)


def same_extents(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def loads_in(expr: Any) -> list[ir.TensorLoad]:
    return ops.nodes_in(expr, ir.TensorLoad)


def read_computation(func: tirx.PrimFunc, sm: int) -> Computation:
    root = getattr(func.body, "block", None)
    if root is None or root.match_buffers:
        raise unsuited("it has no root block")
    hints = requests_in(root.annotations, HintRequest)
    if requests_in(root.annotations, WarpStageRequest) or any(hint.block for hint in hints):
        raise unsuited("a request names one of its blocks")
    params = [param for param in func.params if tirx.is_buffer_var(param)]
    for buffer in (*params, *root.alloc_buffers):
        plain = not buffer.strides and constant(buffer.elem_offset) == 0 and buffer.scope() == "global"
        if not plain or buffer.dtype.bits < 8 or buffer.dtype.lanes > 1 or is_emulated(buffer.dtype, sm):
            raise unsuited(f"{buffer.name} is no compact array of numbers")
    sizes = [[constant(n) for n in buffer.shape] for buffer in (*params, *root.alloc_buffers)]
    small = all(None not in shape and 0 < math.prod(shape) < 1 << 30 for shape in sizes)  # type: ignore[arg-type]
    stages = _inlined([stage for nest in tirx.stmt_list(root.body) for stage in _read_nest(nest, params)])
    index, device = "int32" if small else "int64", options_of(func, tvm.IRModule()).device
    return Computation(
        *_flattened(stages, params, index), index, sm, device or default_device(sm), choice_of(func)
    )


def _read_nest(stmt: Any, params: list[ir.Var]) -> list[Stage]:
    loops = {}
    while isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.SERIAL and constant(stmt.min) == 0:
        if stmt.annotations or stmt.step is not None:
            raise unsuited("a loop is annotated")
        loops[stmt.loop_var], stmt = stmt.extent, stmt.body
    if not isinstance(stmt, s_tir.SBlockRealize) or constant(stmt.predicate) != 1 or stmt.block.match_buffers:
        raise unsuited("it is not a row of loop nests, each around one block")
    block, units = stmt.block, {}
    axes: dict[int, Axes] = {0: {}, 2: {}}  # by TVM's codes for spatial and reduction axes
    for axis, value in zip(block.iter_vars, stmt.iter_values, strict=True):
        extent = loops.pop(value, None) if isinstance(value, ir.Var) else None
        if constant(axis.dom.extent) == 1 and (constant(value) == 0 or constant(extent) == 1):
            units[axis.var] = tirx.const(0, axis.var.ty.dtype)
        elif extent is None or int(axis.iter_type) not in axes or constant(extent) == 0:
            raise unsuited("a block's axes are not its loops")
        else:
            axes[int(axis.iter_type)][axis.var] = extent
    extents = [extent for group in axes.values() for extent in group.values()]
    inner = {axis.var for axis in block.iter_vars} | {v for v in stmt.iter_values if isinstance(v, ir.Var)}
    irregular = loads_in(extents) or inner.intersection(ops.nodes_in(extents, ir.Var))
    if irregular or block.alloc_buffers or any(constant(extent) != 1 for extent in loops.values()):
        raise unsuited("a block's axes are not its loops")
    stores, starts = (_stores(body, units) for body in (block.body, block.init))
    stages = [
        Stage(s.buffer[tuple(s.indices)], s.value, axes[0], axes[2], s.buffer in set(params)) for s in stores
    ]
    if not axes[2] and not starts:
        return stages
    if not axes[2] or [s.buffer.name for s in starts] != [s.buffer.name for s in stores]:
        raise unsuited("a reduction has no start, or nothing to reduce")
    own = {store.buffer for store in stores}
    return [_as_reduction(stage, start.value, own) for stage, start in zip(stages, starts, strict=True)]


def _stores(body: Any, values: dict[ir.Var, ir.Expr]) -> list[tirx.BufferStore]:
    values, stores = dict(values), []
    for stmt in () if body is None else tirx.stmt_list(body):
        if isinstance(stmt, tirx.Bind):
            values[stmt.var] = substitute(stmt.value, values)
        elif isinstance(stmt, tirx.BufferStore):
            stores.append(substitute(stmt, values))
        else:
            raise unsuited("a block does more than store")
    calls = ops.nodes_in(stores, ir.Call)
    pure = all(ops.name_of(call) == "prim.if_then_else" or effect_of(call) is Effect.PURE for call in calls)
    if not pure or ops.nodes_in(stores, tirx.Let, tirx.Ramp) or not all(map(ir.is_prim_expr, calls)):
        raise unsuited("a block does more than compute numbers")
    return stores


def _as_reduction(stage: Stage, start: ir.Expr, own: set[ir.Var]) -> Stage:
    kind, update = type(stage.value), stage.value
    if (
        kind in _IDENTITIES
        and isinstance(start, tirx.IntImm | tirx.FloatImm)
        and _IDENTITIES[kind] in (None, start.value)
    ):
        for total, value in ((update.a, update.b), (update.b, update.a)):
            if tvm_ffi.structural_equal(total, stage.target) and own.isdisjoint(
                x.source for x in loads_in(value)
            ):
                return replace(stage, value=value, combine=kind, start=start)
    raise unsuited("a reduction is no sum, product, maximum or minimum")


def _inlined(stages: list[Stage]) -> list[Stage]:
    """Each buffer must be written whole by one stage, at its axes in their order, before any reads it."""
    written = {stage.target.source for stage in stages}
    producers: dict[ir.Var, Stage] = {}

    def expand(load: ir.TensorLoad) -> ir.Expr:
        producer = producers.get(load.source)
        if producer is None or producer.combine:
            return load
        pairs = zip(producer.target.indices, load.indices, strict=True)
        return substitute(
            producer.value, {v: i.astype(v.ty.dtype) for v, i in pairs if isinstance(v, ir.Var)}
        )

    for stage in stages:
        buffer = stage.target.source
        pairs = [(i, n) for i, n in zip(stage.target.indices, buffer.shape, strict=True) if constant(n) != 1]
        whole = len(pairs) == len(stage.axes) and all(
            index.same_as(var) and equal(n, extent)
            for (index, n), (var, extent) in zip(pairs, stage.axes.items(), strict=True)
        )
        early = written.difference(producers).intersection(load.source for load in loads_in(stage.value))
        value = tvm_ffi.structural_map(stage.value, (ir.TensorLoad, expand))
        if not whole or early or buffer in producers or len(loads_in(value)) > _MAX_LOADS:
            raise unsuited(f"{buffer.name} is not simply computed")
        producers[buffer] = replace(stage, value=value)
    return [stage for stage in producers.values() if stage.is_output or stage.combine]


def _flattened(
    stages: list[Stage], params: list[ir.Var], index: str
) -> tuple[list[Stage], dict[ir.Var, ir.Var]]:
    views: dict[ir.Var, ir.Var] = {}

    def flat(load: ir.TensorLoad) -> ir.TensorLoad:
        buffer, offset, size = load.source, tirx.const(0, index), tirx.const(1, index)
        for i, extent in zip(load.indices, buffer.shape, strict=True):
            offset, size = offset * extent.astype(index) + _retyped(i, index), size * extent.astype(index)
        if buffer not in views:
            views[buffer] = tirx.decl_buffer(
                (size,), buffer.dtype, buffer.name, data_alignment=buffer.data_alignment
            )
        return views[buffer][offset]

    result = []
    for stage in stages:
        fresh = {var: ir.Var(var.name, index) for var in (*stage.axes, *stage.reduced)}
        axes, reduced = (
            {fresh[v]: n.astype(index) for v, n in group.items()} for group in (stage.axes, stage.reduced)
        )
        casts = {var: new.astype(var.ty.dtype) for var, new in fresh.items()}
        target, value = (
            tvm_ffi.structural_map(substitute(e, casts), (ir.TensorLoad, flat))
            for e in (stage.target, stage.value)
        )
        result.append(replace(stage, target=target, value=value, axes=axes, reduced=reduced))
    if not any(stage.is_output for stage in result):
        raise unsuited("it has no output")
    return result, {buffer: views[buffer] for buffer in params if buffer in views}


def _retyped(expr: ir.Expr, dtype: str) -> ir.Expr:
    """An index computed in `dtype` throughout, since TVM's analyzer does not see through casts."""
    linear = type(expr) in (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod)
    if linear and expr.ty.dtype in ("int32", "int64"):
        return type(expr)(_retyped(expr.a, dtype), _retyped(expr.b, dtype))
    is_axis = isinstance(expr, tirx.Cast) and isinstance(expr.value, ir.Var) and expr.value.ty.dtype == dtype
    return expr.value if is_axis and expr.ty.dtype in ("int32", "int64") else expr.astype(dtype)
