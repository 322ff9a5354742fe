"""Legalizes the operators that TVM gets wrong at the edges: for NaN, infinities, zeros and large values."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import ir, relax, te, tirx, topi

from ..core.errors import MemaccessError
from ..ir import arithmetic
from ..ir.arithmetic import is_nan
from ..ir.build import mapped
from ..ir.nodes import HALVES, constant, element_type, name_of
from .elements import shape_of
from .legalizations import Legalizer, with_legalizers
from .scores import Band

R = relax.op


def with_exact_edges(mod: tvm.IRModule) -> tvm.IRModule:
    return with_legalizers(mod, _LEGALIZERS)


def _type_of(tensor: ir.Expr) -> str:
    return str(tensor.ty.dtype.dtype)


def _float_in(operand: ir.Expr) -> float | None:
    is_scalar = isinstance(operand, ir.GenericConst) and getattr(operand.ty, "ndim", None) == 0
    return float(operand.value.numpy()) if is_scalar and "float" in _type_of(operand) else None


def _widened(x: ir.Expr) -> ir.Expr:
    return x if x.ty.dtype.bits >= 32 else x.astype("float32")


def _with_a_zero(operation: Callable[..., te.Tensor], builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """Passes a 0 as a tensor. Given a number, TVM folds `0 * x`, `0 / x` and `x + 0`, and refuses `x / 0`."""
    return builder.call_te(operation, *call.args) if 0 in map(_float_in, call.args) else call


def _where(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """Makes a constant arm a literal. TVM leaves it in global memory, to be loaded in a branch."""
    if all(_float_in(x) is None for x in call.args):
        return call

    def filled(x: te.Tensor | ir.Expr) -> te.Tensor:
        return x if isinstance(x, te.Tensor) else te.compute((), lambda: x, "number")

    def _where(test: te.Tensor, *arms: te.Tensor | ir.Expr) -> te.Tensor:
        return topi.where(test, *map(filled, arms))

    arms = (x if (n := _float_in(x)) is None else tirx.const(n, _type_of(x)) for x in call.args[1:])
    return builder.call_te(_where, call.args[0], *arms)


def _full(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """Legalizes a fill that is not finite, which TVM cannot."""
    fill = _float_in(call.args[1]) or 0
    if math.isfinite(fill):
        return call
    return builder.call_te(topi.full, shape_of(call), _type_of(call), fill)


def _keeping_nans(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """TVM's own function, with maxima and minima that keep a NaN, and that start from an infinity."""
    if (dtype := _type_of(call.args[0])) not in (*HALVES, "float32", "float64"):
        return call
    scratch = relax.BlockBuilder()
    legal = call.op.get_attr("FLegalize")(scratch, call)
    if name_of(legal) != "relax.call_tir":
        return call
    is_reduction = name_of(call) in _EXTREMA

    def extremum(node: tirx.Max | tirx.Min) -> ir.Expr:
        keeping = arithmetic.maximum if isinstance(node, tirx.Max) else arithmetic.minimum
        return keeping(node.a, node.b) if element_type(node) == dtype else node

    def start(number: tirx.FloatImm) -> ir.Expr:
        """Turns a reduction's starting value, with which a pooling also pads, into an infinity."""
        is_start = is_reduction and abs(number.value) == tirx.max_value(dtype).value
        return tirx.const(math.copysign(math.inf, number.value), dtype) if is_start else number

    func = mapped(scratch.get()[legal.args[0]], [((tirx.Max, tirx.Min), extremum), (tirx.FloatImm, start)])
    callee = builder.add_func(func, legal.args[0].name_hint)
    return ir.Call(legal.op, [callee, *legal.args[1:]], legal.attrs, legal.ty_args)


def best(data: te.Tensor, axes: Sequence[int], keepdims: bool, largest: bool, nan_wins: bool = True) -> Any:
    """The first largest or least value along the axes, and its row-major position."""
    is_float = "float" in str(data.dtype)
    along = {a: te.reduce_axis((data.shape[a] * 0, data.shape[a]), f"k{a}") for a in axes}
    position = functools.reduce(lambda flat, a: flat * data.shape[a] + along[a].var, axes, data.shape[0] * 0)
    kept = [a for a in range(data.ndim) if keepdims or a not in axes]

    def merge(a: Sequence[ir.Expr], b: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        keeps = a[0] >= b[0] if largest else a[0] <= b[0]
        if is_float:
            keeps = tirx.Or(keeps, is_nan(a[0] if nan_wins else b[0]))
        return tuple(tirx.Select(keeps, x, y) for x, y in zip(a, b, strict=True))

    def start(dtype: str, index: str) -> tuple[ir.Expr, ir.Expr]:
        if is_float:
            return tirx.const(-math.inf if largest else math.inf, dtype), tirx.const(0, index)
        return (tirx.min_value if largest else tirx.max_value)(dtype), tirx.const(0, index)

    def element(*point: ir.Var) -> tuple[ir.Expr, ...]:
        at = dict(zip(kept, point, strict=True)) | along
        value = data(*map(at.get, range(data.ndim)))
        return te.comm_reducer(merge, start)((value, position), list(along.values()))

    return te.compute([data.shape[a] * 0 + 1 if a in axes else data.shape[a] for a in kept], element, "best")


def _position(largest: bool, builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """Argmax or argmin. TVM's gives -1 for a row of the least value, and forgets what precedes a NaN."""
    rank = call.args[0].ty.ndim
    if not rank:
        return R.zeros((), _type_of(call))

    def position(data: te.Tensor) -> te.Tensor:
        if data.dtype == "bool" or str(data.dtype).startswith("float8"):
            data = topi.cast(data, "float32")
        axes = range(rank) if call.attrs.axis is None else [int(call.attrs.axis) % rank]
        place = best(data, axes, bool(call.attrs.keepdims), largest)[1]
        return topi.cast(place, _type_of(call))

    return builder.call_te(position, call.args[0], primfunc_name_hint="argmax" if largest else "argmin")


def _normalised(data: te.Tensor, axes: list[int], epsilon: float) -> te.Tensor:
    """Normalises in at least float32. The variance sums squared distances, so nothing cancels."""
    x = te.compute(data.shape, lambda *at: _widened(data[at].asobject()), "wide")
    count = math.prod((x.shape[a] for a in axes), start=tirx.const(1, "int64")).astype(x.dtype)
    distance = x - topi.sum(x, axes, keepdims=True) / count
    return distance * topi.rsqrt(topi.sum(distance * distance, axes, keepdims=True) / count + epsilon)


def _channel_norm(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """A group or an instance norm. TVM subtracts the squared mean from the mean square."""
    attrs = call.attrs
    rank = call.args[0].ty.ndim
    channel = int(attrs.channel_axis) % rank
    axes = [int(a) % rank for a in attrs.axes]

    def norm(data: te.Tensor, gain: te.Tensor, bias: te.Tensor) -> te.Tensor:
        shape = list(data.shape)
        if hasattr(attrs, "num_groups"):
            groups = [shape[channel] * 0 + attrs.num_groups, shape[channel] // attrs.num_groups]
            grouped = topi.reshape(data, [*shape[:channel], *groups, *shape[channel + 1 :]])
            within = sorted([channel + 1, *(a + (a > channel) for a in axes)])
            y = topi.reshape(_normalised(grouped, within, attrs.epsilon), shape)
        else:
            y = _normalised(data, axes, attrs.epsilon)

        def element(*at: ir.Var) -> ir.Expr:
            scaled = y[at] * gain[at[channel]].astype(y.dtype) if attrs.scale else y[at]
            return (scaled + bias[at[channel]].astype(y.dtype) if attrs.center else scaled).astype(data.dtype)

        return te.compute(shape, element, "norm")

    return builder.call_te(norm, *call.args, primfunc_name_hint=call.op.name.rpartition(".")[2])


def _log_add_exp(_: Any, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    top = arithmetic.maximum(a, b)
    return top + tirx.log1p(tirx.Select(a.equal(b), tirx.const(1, a.ty.dtype), tirx.exp(-tirx.abs(a - b))))


def _softplus(attrs: Any, x: ir.Expr) -> ir.Expr:
    beta = tirx.const(attrs.beta, x.ty.dtype)
    scaled = x * beta
    smooth = (tirx.max(scaled, 0) + tirx.log1p(tirx.exp(-tirx.abs(scaled)))) / beta
    return tirx.Select(scaled > tirx.const(attrs.threshold, x.ty.dtype), x, smooth)


def _sign(_: Any, x: ir.Expr) -> ir.Expr:
    one = tirx.const(1, x.ty.dtype)
    return tirx.Select(x > 0, one, tirx.Select(x < 0, -one, x))


def _floor_mod(_: Any, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    rest = tirx.fmod(a, b)
    return tirx.Select(tirx.any(tirx.all(rest < 0, b > 0), tirx.all(rest > 0, b < 0)), rest + b, rest)


def _elementwise(formula: Callable[..., ir.Expr], builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """Applies the formula to each element of float operands, in at least float32."""
    if not all(isinstance(x.ty, relax.TensorType) and "float" in _type_of(x) for x in call.args):
        return call

    def mapping(*tensors: te.Tensor) -> te.Tensor:
        shape = tensors[0].shape if len(tensors) == 1 else topi.add(*tensors).shape
        xs = [topi.broadcast_to(x, shape) for x in tensors] if len(tensors) > 1 else tensors
        dtype = tensors[0].dtype
        return te.compute(
            shape, lambda *at: formula(call.attrs, *(_widened(x[at].asobject()) for x in xs)).astype(dtype)
        )

    return builder.call_te(mapping, *call.args, primfunc_name_hint=formula.__name__.lstrip("_"))


def _attention(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """Unfused attention. TVM's ignores a window, and takes a masked score for 0 in a row's maximum."""
    attrs = call.attrs
    dtype = _type_of(call)
    q, k, v = (builder.emit(R.permute_dims(x, [0, 2, 1, 3])) for x in call.args[:3])
    heads, shared = (constant(x.ty.shape[1]) for x in (q, k))
    if heads and shared and heads != shared:
        k, v = (R.repeat(x, heads // shared, 1) for x in (k, v))
    wide = "float32" if dtype in HALVES else dtype
    products = builder.emit(R.matmul(q, R.permute_dims(k, [0, 1, 3, 2]), wide))

    def scores(raw: te.Tensor, queries: te.Tensor, *bias: te.Tensor) -> te.Tensor:
        scale = tirx.rsqrt(queries.shape[3].astype(raw.dtype)) if attrs.scale is None else attrs.scale.value
        scaled = raw * tirx.convert(scale).astype(raw.dtype)
        scaled = scaled + topi.cast(bias[0], raw.dtype) if bias else scaled
        if attrs.causal_mask is None:
            return scaled
        low, high = band_of(call, *raw.shape[2:])

        def element(*at: ir.Var) -> ir.Expr:
            kept = tirx.all(at[3] - at[2] <= high, True if low is None else at[3] - at[2] >= low)
            return tirx.Select(kept, scaled[at], tirx.const(-math.inf, raw.dtype))

        return te.compute(raw.shape, element, "masked")

    weights = R.astype(R.nn.softmax(builder.emit_te(scores, products, q, *call.args[3:])), dtype)
    return R.permute_dims(R.matmul(weights, v), [0, 2, 1, 3])


def band_of(attention: ir.Call, queries: ir.Expr, keys: ir.Expr) -> Band:
    """The least and the largest `key - query` that Relax's attention keeps, where it has such a bound."""
    mask, window = attention.attrs.causal_mask, attention.attrs.window_size
    if mask not in (None, "TopLeft", "BottomRight") or (window is not None and mask is None):
        raise MemaccessError(
            'Relax\'s attention takes the causal_mask "TopLeft" or "BottomRight", and a window only with one.'
        )
    if mask is None:
        return None, None
    high = tirx.max(keys - queries, queries - keys) if mask == "BottomRight" else keys * 0
    return None if window is None else high - int(window) + 1, high


_EXTREMA = "relax.max", "relax.min", *(f"relax.nn.max_pool{rank}d" for rank in "123")
_CLAMPS = ("maximum", "minimum", "clip", "nn.relu", "nn.selu", "scatter_elements", "scatter_nd")
_FOLDED = "add", "multiply", "divide"
_LEGALIZERS: dict[str, Legalizer] = {
    **{f"relax.{name}": functools.partial(_with_a_zero, getattr(topi, name)) for name in _FOLDED},
    **dict.fromkeys([*_EXTREMA, *(f"relax.{name}" for name in _CLAMPS)], _keeping_nans),
    "relax.where": _where,
    "relax.full": _full,
    "relax.full_like": _full,
    "relax.argmax": functools.partial(_position, True),
    "relax.argmin": functools.partial(_position, False),
    "relax.log_add_exp": functools.partial(_elementwise, _log_add_exp),
    "relax.sign": functools.partial(_elementwise, _sign),
    "relax.floor_mod": functools.partial(_elementwise, _floor_mod),
    "relax.nn.softplus": functools.partial(_elementwise, _softplus),
    "relax.nn.group_norm": _channel_norm,
    "relax.nn.instance_norm": _channel_norm,
    "relax.nn.attention": _attention,
    "relax.nn.attention_bias": _attention,
}
