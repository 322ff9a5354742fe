"""Matmuls and convolutions. Products of 16-bit floats are summed in float32."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import ir, relax, tirx

from .. import scalars
from ..function import current
from ..scalars import Number, Unsupported, cast, widened
from ..table import Result, aten, translates
from ..values import Index, Stored, Value, broadcast_at, computed, converted, filled


@translates(aten.mm, aten.bmm, aten._int_mm)
def _product(out: Result, a: Value, b: Value, *_: Any) -> Value:
    dtype = widened(out.dtype) if scalars.is_float(out.dtype) or out.dtype == "int64" else "int32"
    if a.is_empty:
        return filled(out.shape, 0, dtype)
    return Stored(current().emit(relax.op.matmul(a.tensor, b.tensor, out_dtype=dtype)))


@translates(aten.addmm.default, aten.baddbmm.default)
def _scaled_and_added(out: Result, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    product = _product(out, a, b)

    def element(at: Index) -> ir.Expr:
        y = scalars.scaled(product[at], alpha)
        if isinstance(beta, Number) and not beta:  # Then even a NaN in the bias is ignored.
            return cast(y, out.dtype)
        addend = scalars.scaled(cast(broadcast_at(bias, at), product.dtype), beta)
        return cast(scalars.add(y, addend), out.dtype)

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

    axes = list(map(_Axis, weight.shape[2:], *map(each, (stride, padding, dilation))))
    if is_transposed and any(axis.has_holes for axis in axes):
        y = _by_phases(out, x, weight, axes, groups)
    else:
        how = {"strides": each(stride), "padding": each(padding) * 2, "dilation": each(dilation)}
        if is_transposed:
            how["output_padding"] = each(more)
        y = _convolved(x, weight, "_transpose" if is_transposed else "", groups=groups, **how)
    if bias is None:
        return y
    y = converted(y, out.dtype)
    return computed("add_bias", y.shape, lambda at: scalars.add(y[at], bias[[at[1]]]))


def _convolved(x: Value, weight: Value, suffix: str = "", **how: Any) -> Value:
    convolve = getattr(relax.op.nn, f"conv{x.rank - 2}d{suffix}")
    return Stored(current().emit(convolve(x.tensor, weight.tensor, **how, out_dtype=widened(x.dtype))))


class _Axis(NamedTuple):
    """A transposed convolution along one axis. An output's *phase* is its place modulo the stride."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def has_holes(self) -> bool:
        """Whether its phases differ in their taps, so that one filter for all of them would have zeros."""
        return self.dilation > 1 or self.taps % self.stride > 0

    def taps_of(self, phase: int) -> range:
        """The taps that reach the phase, from the last to the first."""
        taps = [tap for tap in range(self.taps) if tap * self.dilation % self.stride == phase]
        step = self.stride // math.gcd(self.stride, self.dilation)
        return range(taps[-1], taps[0] - 1, -step) if taps else range(0)


def _by_phases(out: Result, x: Value, weight: Value, axes: list[_Axis], groups: int) -> Value:
    """Runs one ordinary convolution for each phase, so that no filler zero meets an infinity."""
    phases = itertools.product(*(range(axis.stride) for axis in axes))
    parts = {own: _one_phase(out, x, weight, axes, groups, own) for own in phases}

    def element(at: Index) -> ir.Expr:
        places = [i + axis.padding for i, axis in zip(at[2:], axes, strict=True)]
        pixel = [place // axis.stride for place, axis in zip(places, axes, strict=True)]
        value = scalars.number(0, out.dtype)
        for own, part in parts.items():
            if part is not None:
                tests = ((i % axis.stride).equal(n) for i, axis, n in zip(places, axes, own, strict=True))
                value = tirx.if_then_else(tirx.all(*tests), part[[*at[:2], *pixel]], value)
        return value

    return computed("spread", out.shape, element)


def _one_phase(
    out: Result, x: Value, weight: Value, axes: list[_Axis], groups: int, phases: Sequence[int]
) -> Value | None:
    taps = [axis.taps_of(phase) for axis, phase in zip(axes, phases, strict=True)]
    if not all(taps):
        return None
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]

    def tap(at: Index) -> ir.Expr:
        own = (i * each.step + each.start for i, each in zip(at[2:], taps, strict=True))
        return weight[[at[0] // outputs * inputs + at[1], at[0] % outputs, *own]]

    filters = computed("phase", [groups * outputs, inputs, *map(len, taps)], tap)
    before = [own.start * axis.dilation // axis.stride for own, axis in zip(taps, axes, strict=True)]
    after = [-(-axis.taps * axis.dilation // axis.stride) for axis in axes]  # enough for any output padding
    spacing = [axis.dilation // math.gcd(axis.stride, axis.dilation) for axis in axes]
    y = _convolved(x, filters, padding=[*before, *after], dilation=spacing, groups=groups)
    return converted(y, out.dtype)
