"""Normalisations. Each is one function where only its first result is used."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx

from .. import scalars
from ..reducing import Rows, stored
from ..scalars import cast, widened
from ..sizes import Size
from ..table import Result, aten, translates
from ..values import Index, Permuted, Stored, Value, computed, filled, is_formula, with_shape
from .reductions import mean_of, variance_of


def _normalised(
    name: str,
    outs: list[Result],
    x: Value,
    rows: Rows,
    affine: Sequence[Value | None],
    channel_of: Callable[[Index], Index],
    epsilon: Any,
) -> list[Value]:
    """The result, each row's mean, and the reciprocal of its standard deviation."""
    gain, bias = affine
    dtype = widened(x.dtype)
    are_kept = any(out.is_used for out in outs[1:])
    mean = mean_of(x, rows, dtype)
    mean = stored("mean", mean) if are_kept else mean
    variance = variance_of(x, rows, mean)
    scale = Value("scale", rows.shape, dtype, lambda row: tirx.rsqrt(scalars.add(variance[row], epsilon)))
    scale = stored("scale", scale) if are_kept else scale

    def element(at: Index) -> ir.Expr:
        row = rows.row_of(at)
        y = tirx.Mul(tirx.Sub(cast(x[at], dtype), mean[row]), scale[row])
        y = y if gain is None else scalars.multiply(y, gain[channel_of(at)])
        return cast(y if bias is None else scalars.add(y, bias[channel_of(at)]), outs[0].dtype)

    return [computed(name, x.shape, element), mean, scale]


@translates(aten.native_layer_norm.default)
def _layer_norm(
    outs: list[Result], x: Value, shape: Sequence[Size], gain: Any, bias: Any, epsilon: Any
) -> list[Value]:
    if isinstance(x, Permuted) and not is_formula(x):  # The kernel that makes it can transpose it for less.
        x = Stored(x.tensor)
    rows = Rows(x, range(-len(shape), 0))
    return _normalised("layer_norm", outs, x, rows, (gain, bias), lambda at: at[-len(shape) :], epsilon)


@translates(aten.native_group_norm.default)
def _group_norm(outs: list[Result], x: Value, gain: Any, bias: Any, *settings: Any) -> list[Value]:
    images, channels, _, groups, epsilon = settings
    each = channels // groups
    grouped = with_shape(x, [images, groups, each, *x.shape[2:]])
    rows = Rows(grouped, range(2, grouped.rank))
    y, *rest = _normalised(
        "group_norm", outs, grouped, rows, (gain, bias), lambda at: [at[1] * each + at[2]], epsilon
    )
    return [with_shape(y, x.shape), *rest]


@translates(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    outs: list[Result], x: Value, gain: Any, bias: Any, mean: Value, variance: Value, _: Any, epsilon: Any
) -> list[Value | None]:
    """Applies a scale and a shift for each channel, which fuse into the kernel before."""
    dtype = widened(x.dtype)
    gain = filled(mean.shape, 1, dtype) if gain is None else gain
    bias = filled(mean.shape, 0, dtype) if bias is None else bias

    def inverse_deviation(channel: Index) -> ir.Expr:
        return tirx.rsqrt(scalars.add(cast(variance[channel], dtype), epsilon))

    scale = computed("scale", mean.shape, lambda at: scalars.multiply(inverse_deviation(at), gain[at]))
    shift = computed(
        "shift", mean.shape, lambda at: tirx.Sub(cast(bias[at], dtype), scalars.multiply(scale[at], mean[at]))
    )

    def element(at: Index) -> ir.Expr:
        return cast(tirx.Add(scalars.multiply(scale[[at[1]]], x[at]), shift[[at[1]]]), outs[0].dtype)

    inverse = computed("scale", mean.shape, inverse_deviation) if outs[2].is_used else None
    return [computed("batch_norm", x.shape, element), mean, inverse]
