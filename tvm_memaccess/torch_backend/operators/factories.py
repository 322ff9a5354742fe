"""Operators that make a tensor from numbers alone."""

from typing import Any

from tvm import ir

from .. import scalars
from ..scalars import Number, cast
from ..table import Result, aten, prims, translates
from ..values import Index, Value, computed, filled

EMPTY = (aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)


@translates(*EMPTY)
def _empty(out: Result, *_args: Any, **_named: Any) -> Value:
    return filled(out.shape, 0, out.dtype)


@translates(aten.full.default, aten.full_like.default, aten.fill.Scalar)
def _full(out: Result, _: Any, fill: Any, **_named: Any) -> Value:
    return filled(out.shape, fill, out.dtype)


@translates(aten.scalar_tensor.default)
def _scalar(out: Result, fill: Any, **_: Any) -> Value:
    return filled([], fill, out.dtype)


@translates(aten.arange)
def _arange(out: Result, *bounds: Any, **_: Any) -> Value:
    start = bounds[0] if len(bounds) > 1 else 0
    return _steps(out, start, bounds[2] if len(bounds) > 2 else 1)


@translates(prims.iota)
def _iota(out: Result, _: Any, start: Any, step: Any, **_named: Any) -> Value:
    return _steps(out, start, step)


def _steps(out: Result, start: ir.Expr | Number, step: ir.Expr | Number) -> Value:
    """Computes `start + step * i` for each position, in a type that keeps the step exact."""
    exprs = [n for n in (start, step) if not isinstance(n, int)]
    are_whole = all(isinstance(n, ir.Expr) and n.ty.dtype == "int64" for n in exprs)
    dtype = "int64" if are_whole or not scalars.is_float(out.dtype) else "float64"

    def element(at: Index) -> ir.Expr:
        return cast(cast(at[0], dtype) * cast(step, dtype) + cast(start, dtype), out.dtype)

    return computed("arange", out.shape, element)
