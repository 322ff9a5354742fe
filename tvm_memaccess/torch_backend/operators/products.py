"""Matmuls and convolutions. Products of 16-bit floats are summed in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import ir, relax

from .. import scalars
from ..function import current
from ..scalars import Number, Unsupported, cast, widened
from ..table import Result, aten, translates
from ..values import Index, Stored, Value, broadcast_at, computed, converted, filled


def _product(out: Result, a: Value, b: Value) -> Value:
    dtype = widened(out.dtype) if scalars.is_float(out.dtype) or out.dtype == "int64" else "int32"
    if a.is_empty:
        return filled(out.shape, 0, dtype)
    return Stored(current().emit(relax.op.matmul(a.tensor, b.tensor, out_dtype=dtype)))


@translates(aten.mm, aten.bmm, aten._int_mm)
def _matmul(out: Result, a: Value, b: Value, *_: Any) -> Value:
    return _product(out, a, b)


@translates(aten.addmm.default, aten.baddbmm.default)
def _scaled_and_added(out: Result, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    product = _product(out, a, b)

    def element(at: Index) -> ir.Expr:
        y = scalars.scaled(product[at], alpha)
        if isinstance(beta, Number) and not beta:  # Then even a NaN in the bias is ignored.
            return cast(y, out.dtype)
        return cast(
            scalars.add(y, scalars.scaled(cast(broadcast_at(bias, at), product.dtype), beta)), out.dtype
        )

    return computed("add_bias", out.shape, element)


@translates(aten.convolution.default)
def _convolution(out: Result, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    stride, padding, dilation, is_transposed, more, groups = settings
    if not all(isinstance(n, int) for n in (*stride, *padding, *dilation, *more, groups, *weight.shape)):
        raise Unsupported("its filter or its settings are symbolic")
    if not scalars.is_float(out.dtype):
        raise Unsupported("it convolves integers")
    rank = x.rank - 2

    def each(numbers: Sequence[int]) -> list[int]:
        return list(numbers) * (rank // len(numbers))

    how = {
        "strides": each(stride),
        "padding": each(padding) * 2,
        "dilation": each(dilation),
        "groups": groups,
    }
    if is_transposed:
        how["output_padding"] = each(more)
        if any(extra >= step for extra, step in zip(each(more), each(stride), strict=True)):
            raise Unsupported("its output padding is not less than its stride")
    convolve = getattr(relax.op.nn, f"conv{rank}d_transpose" if is_transposed else f"conv{rank}d")
    y = Stored(current().emit(convolve(x.tensor, weight.tensor, **how, out_dtype=widened(out.dtype))))
    if bias is None:
        return y
    y = converted(y, out.dtype)
    return computed("add_bias", y.shape, lambda at: scalars.add(y[at], bias[[at[1]]]))
