"""Gives each access one flat index, in the narrowest integer type that is proved to hold it."""

import math
from dataclasses import replace

import tvm
from tvm import ir, tirx

from ..compute.axes import in_divisions, simplified
from ..compute.computation import Formula, unsuited
from ..ir.build import buffer_like, mapped, substitute
from ..ir.nodes import constant, loads_in

_NARROW = 1 << 30  # Half of int32's range, which leaves room for the threads past an array's end.
_SIGNED = ("int32", "int64")


def index_type(buffers: list[ir.Var], formulas: list[Formula]) -> str:
    """int32 if it can count the elements of every buffer and the terms of every reduction."""
    shapes = [*(buffer.shape for buffer in buffers), *(formula.reduced.values() for formula in formulas)]
    sizes = (math.prod(constant(n) or 0 for n in shape) for shape in shapes)  # 0 if symbolic
    return "int32" if all(0 < size < _NARROW for size in sizes) else "int64"


def flattened(
    formulas: list[Formula], params: list[ir.Var], index: str
) -> tuple[list[Formula], dict[ir.Var, ir.Var]]:
    """The formulas over flat views, and the view of each parameter that they access."""
    views: dict[ir.Var, ir.Var] = {}
    ranges = tvm.sym.Analyzer()

    def flat(load: ir.TensorLoad) -> ir.TensorLoad:
        buffer = load.source
        offset, size = tirx.const(0, index), tirx.const(1, index)
        indices = (mapped(in_divisions(i), (tirx.Cast, inwards)) for i in load.indices)
        for axis, (i, extent) in enumerate(zip(indices, buffer.shape, strict=True)):
            stride = math.prod(constant(n) or 1 for n in list(buffer.shape)[axis + 1 :])
            i = _retyped(i, index) if _means_the_same(i, index, ranges, stride) else i.astype(index)
            offset, size = offset * extent.astype(index) + i, size * extent.astype(index)
        if buffer not in views:
            views[buffer] = buffer_like(buffer, (size,), "global")
        return views[buffer][simplified(offset, axes | reduced)]

    def inwards(cast: tirx.Cast) -> ir.Expr:
        """Moves a cast that changes no value past the arithmetic on axes within it."""
        is_plain = cast.ty.dtype in _SIGNED and _is_arithmetic(cast.value) and not loads_in(cast)
        return _retyped(cast.value, cast.ty.dtype) if is_plain and _fits(cast.value, ranges, 1) else cast

    def test(node: ir.Expr) -> ir.Expr:
        """Moves a comparison of axes, such as padding makes, to the index type."""
        sides = node.a, node.b
        if node.a.ty.dtype not in _SIGNED or node.a.ty.dtype == index or loads_in(node):
            return node
        fits = index == "int64" or all(_fits(side, ranges, 1) for side in sides)
        return type(node)(*(_retyped(side, index) for side in sides)) if fits else node

    callbacks = [(ir.TensorLoad, flat), ((tirx.LT, tirx.LE, tirx.GT, tirx.GE), test)]
    result = []
    for formula in formulas:
        fresh = {var: ir.Var(var.name, index) for var in (*formula.axes, *formula.reduced)}
        groups = formula.axes, formula.reduced
        axes, reduced = ({fresh[v]: group[v].astype(index) for v in group} for group in groups)
        for var, extent in (axes | reduced).items():
            ranges.bind(var, ir.Range(extent))
        casts = {var: new.astype(var.ty.dtype) for var, new in fresh.items()}
        target, value = mapped(substitute([formula.target, formula.value], casts), callbacks)
        result.append(replace(formula, target=target, value=value, axes=axes, reduced=reduced))
    if not any(formula.is_output for formula in result):
        raise unsuited("it has no output")
    return result, {buffer: views[buffer] for buffer in params if buffer in views}


def _is_arithmetic(expr: ir.Expr) -> bool:
    kinds = tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod
    return type(expr) in kinds and expr.ty.dtype in _SIGNED


def _means_the_same(expr: ir.Expr, dtype: str, ranges: tvm.sym.Analyzer, scale: int) -> bool:
    """Whether the arithmetic gives the same index in `dtype`, also once `scale` is multiplied into it."""
    if not _is_arithmetic(expr) or expr.ty.dtype == dtype:
        return True
    if dtype == "int64":  # Arithmetic on data may count on wrapping around, as a hash does.
        return not loads_in(expr)
    return _fits(expr, ranges, scale)


def _fits(expr: ir.Expr, ranges: tvm.sym.Analyzer, scale: int) -> bool:
    bound = ranges.const_int_bound(expr)
    if max(-bound.min_value, bound.max_value) * scale >= 2 * _NARROW:
        return False
    if not _is_arithmetic(expr):
        return True
    if isinstance(expr, tirx.Mul):
        pairs = (expr.a, expr.b), (expr.b, expr.a)
        return all(_fits(x, ranges, scale * abs(constant(factor) or 1)) for x, factor in pairs)
    inner = 1 if isinstance(expr, tirx.FloorDiv | tirx.FloorMod) else scale
    return _fits(expr.a, ranges, inner) and _fits(expr.b, ranges, inner)


def _retyped(expr: ir.Expr, dtype: str) -> ir.Expr:
    """The index computed in `dtype` throughout, since TVM's analyzer cannot simplify across casts."""
    if _is_arithmetic(expr):
        return type(expr)(_retyped(expr.a, dtype), _retyped(expr.b, dtype))
    is_axis = isinstance(expr, tirx.Cast) and isinstance(expr.value, ir.Var) and expr.value.ty.dtype == dtype
    return expr.value if is_axis and expr.ty.dtype in _SIGNED else expr.astype(dtype)
