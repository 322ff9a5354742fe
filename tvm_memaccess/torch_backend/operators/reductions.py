"""Reductions, softmax and scans. Floats of 16 bits are summed in float32."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, relax, tirx

from .. import scalars
from ..function import current
from ..reducing import Rows, position_of_best, stored
from ..scalars import Unsupported, cast, widened
from ..table import Result, aten, prims, translates
from ..values import Index, Stored, Value, computed, converted, count, is_one
from .pointwise import power

Dims = int | Sequence[int] | None


def _total(kind: str, out: Result, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    dtype = widened(out.dtype) if scalars.is_float(out.dtype) else "int64"
    total = Rows(x, dims, keepdim).reduced(kind, lambda at: cast(cast(x[at], out.dtype), dtype))
    return stored(kind, total, out.dtype)


translates(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_total, "sum"))
translates(aten.prod.default, aten.prod.dim_int)(functools.partial(_total, "product"))


@translates(prims.sum, prims.prod)
def _primitive_total(out: Result, x: Value, dims: Sequence[int], **_: Any) -> Value:
    return _total("sum" if out.node.target is prims.sum.default else "product", out, x, dims) if dims else x


def mean_of(x: Value, rows: Rows, dtype: str) -> Value:
    """Each row's mean, as an inner value."""
    total = rows.reduced("sum", lambda at: cast(x[at], dtype))
    terms = count(rows.lengths)
    return Value("mean", rows.shape, dtype, lambda row: scalars.divide(total[row], terms))


def variance_of(x: Value, rows: Rows, mean: Value, correction: Any = 0) -> Value:
    """Each row's variance, as an inner value. It sums squared distances, so nothing cancels."""

    def square(at: Index) -> ir.Expr:
        distance = tirx.Sub(cast(x[at], mean.dtype), mean[rows.row_of(at)])
        return tirx.Mul(distance, distance)

    total = rows.reduced("sum", square)
    freedom = tirx.max(cast(count(rows.lengths), mean.dtype) - cast(correction, mean.dtype), 0)
    return Value("variance", rows.shape, mean.dtype, lambda row: scalars.divide(total[row], freedom))


@translates(aten.mean.default, aten.mean.dim)
def _mean(out: Result, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    return stored("mean", mean_of(x, Rows(x, dims, keepdim), widened(out.dtype)), out.dtype)


@translates(aten.var.correction)
def _variance(out: Result, x: Value, dims: Dims, correction: Any, keepdim: bool) -> Value:
    rows = Rows(x, dims, keepdim)
    mean = mean_of(x, rows, widened(out.dtype))
    return stored("variance", variance_of(x, rows, mean, 1 if correction is None else correction), out.dtype)


@translates(aten.var_mean.correction)
def _variance_and_mean(
    outs: list[Result], x: Value, dims: Dims, correction: Any, keepdim: bool
) -> list[Value]:
    rows = Rows(x, dims, keepdim)
    mean = stored("mean", mean_of(x, rows, widened(outs[0].dtype)))
    return [stored("variance", variance_of(x, rows, mean, 1 if correction is None else correction)), mean]


@translates(aten.linalg_vector_norm.default)
def _vector_norm(out: Result, x: Value, order: Any, dims: Dims, keepdim: bool, **_: Any) -> Value:
    if not isinstance(order, int | float):
        raise Unsupported("its order is symbolic")
    rows = Rows(x, dims, keepdim)
    dtype = widened(out.dtype)

    def size(at: Index) -> ir.Expr:
        return tirx.abs(cast(x[at], dtype))

    if all(map(is_one, rows.lengths)) and order:
        return stored("norm", rows.reduced("sum", size), out.dtype)
    if math.isinf(order):
        return stored("norm", rows.reduced("maximum" if order > 0 else "minimum", size), out.dtype)
    if not order:
        return stored("norm", rows.reduced("sum", lambda at: cast(cast(x[at], "bool"), dtype)), out.dtype)
    exponent, inverse = (scalars.number(n, dtype) for n in (order, 1 / order))
    total = rows.reduced("sum", lambda at: power(cast(x[at], dtype) if order == 2 else size(at), exponent))
    return computed("norm", rows.shape, lambda row: cast(power(total[row], inverse), out.dtype))


def ordered(element: ir.Expr) -> ir.Expr:
    """The element in a type that has a least and a largest value."""
    return cast(element, "int8") if scalars.type_of(element) == "bool" else element


def _extremum(kind: str, out: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return stored(kind, Rows(x, dims, keepdim).reduced(kind, lambda at: ordered(x[at])), out.dtype)


def _position(kind: str, _: Result, x: Value, dim: int | None, keepdim: bool) -> Value:
    rows = Rows(x, dim, keepdim)

    def term(row: Index, along: Index) -> ir.Expr:
        return ordered(x[rows.place(row, along)])

    return stored(f"arg{kind[:3]}", position_of_best(rows.shape, rows.lengths, term, kind == "maximum"))


def _extremum_and_position(kind: str, outs: list[Result], *args: Any) -> list[Value | None]:
    value, position = outs
    return [
        _extremum(kind, value, *args) if value.is_used else None,
        _position(kind, position, *args) if position.is_used else None,
    ]


for _kind, _word in ("maximum", "max"), ("minimum", "min"):
    translates(getattr(aten, f"a{_word}").default)(functools.partial(_extremum, _kind))
    translates(getattr(aten, _word).default)(functools.partial(_extremum, _kind))
    translates(getattr(aten, f"arg{_word}").default)(functools.partial(_position, _kind))
    translates(getattr(aten, _word).dim)(functools.partial(_extremum_and_position, _kind))


@translates(aten.any.default, aten.any.dim, aten.any.dims)
def _any(_: Result, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    """Uses Relax's own `max`, which is how attention's test for a row with no keys is recognised."""
    flags = converted(x, "bool")
    rows = Rows(x, dims, keepdim)
    if not rows.dims or (dims is not None and not isinstance(dims, int) and not dims):
        return flags
    if x.is_empty:
        return computed("any", rows.shape, lambda _: tirx.const(False))
    most = Stored(current().emit(relax.op.max(converted(flags, "int8").tensor, rows.dims, keepdim)))
    return converted(most, "bool")


@translates(aten._softmax.default)
def _softmax(out: Result, x: Value, dim: int, _half_to_float: bool) -> Value:
    x = converted(x, out.dtype)
    if not x.rank:
        return computed("softmax", [], lambda at: scalars.add(tirx.Sub(x[at], x[at]), 1))
    return Stored(current().emit(relax.op.nn.softmax(x.tensor, dim)))


def _scan(scan: Callable[..., ir.Expr], out: Result, x: Value, dim: int, **_: Any) -> Value:
    x = converted(x, out.dtype)
    if not x.rank or is_one(x.shape[dim]):
        return x
    dtype = widened(out.dtype) if scalars.is_float(out.dtype) else "int64"
    return Stored(current().emit(scan(x.tensor, dim % x.rank, dtype)))


translates(aten.cumsum.default)(functools.partial(_scan, relax.op.cumsum))
translates(aten.cumprod.default)(functools.partial(_scan, relax.op.cumprod))
