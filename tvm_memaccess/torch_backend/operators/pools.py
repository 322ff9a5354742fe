"""Pooling in windows of a fixed or an adaptive size, and the gradients of both."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ...graph.elements import flat_index, reshaped
from .. import scalars
from ..function import current
from ..reducing import position_of_best, reduced, stored
from ..scalars import Unsupported, cast, index, widened
from ..sizes import Size
from ..table import Result, aten, translates
from ..values import Index, Value, computed, count, extents, filled
from ..writes import Write, written
from .indexing import checked


@dataclass(frozen=True)
class _Fixed:
    """The windows along one axis of `length` pixels."""

    length: Size
    taps: int
    stride: int
    padding: int
    dilation: int = 1

    def start(self, window: ir.Expr) -> ir.Expr:
        return window * self.stride - self.padding

    def end(self, window: ir.Expr) -> ir.Expr:
        """One past the last pixel that the window may have."""
        return index(self.length)

    def pixels(self, window: ir.Expr, with_padding: bool) -> ir.Expr:
        margin = self.padding if with_padding else 0
        start = self.start(window)
        return tirx.min(start + self.taps, self.length + margin) - tirx.max(start, -margin)

    @property
    def most_windows(self) -> int:
        """The most windows that can contain one pixel."""
        return -(-self.taps // self.stride)

    def last_window(self, pixel: ir.Expr) -> ir.Expr:
        return (pixel + self.padding) // self.stride


@dataclass(frozen=True)
class _Adaptive:
    """The windows along one axis of `length` pixels, where their `count` does not divide it."""

    length: Size
    count: Size
    dilation = 1

    @property
    def taps(self) -> Size:
        return (self.length + self.count - 1) // self.count + 1

    def start(self, window: ir.Expr) -> ir.Expr:
        return window * self.length // self.count

    def end(self, window: ir.Expr) -> ir.Expr:
        return ((window + 1) * self.length + self.count - 1) // self.count

    def pixels(self, window: ir.Expr, with_padding: bool) -> ir.Expr:
        return self.end(window) - self.start(window)

    @property
    def most_windows(self) -> Size:
        return (self.count + self.length - 1) // self.length + 1

    def last_window(self, pixel: ir.Expr) -> ir.Expr:
        return ((pixel + 1) * self.count - 1) // self.length


Axis = _Fixed | _Adaptive


def _fixed(rank: int, x: Value, *settings: Sequence[int]) -> list[Axis]:
    """The windows along each axis. `settings` are the size, stride, padding and perhaps dilation."""
    size, stride, *rest = settings
    lists = [[each] if isinstance(each, int) else list(each) for each in (size, stride or size, *rest)]
    if not all(isinstance(n, int) for each in lists for n in each):
        raise Unsupported("its windows are symbolic")
    for_each_axis = (each * (rank // len(each)) for each in lists)
    return [_Fixed(*own) for own in zip(x.shape[-rank:], *for_each_axis, strict=True)]


def _adaptive(rank: int, x: Value, shape: Sequence[Size]) -> list[Axis]:
    def axis(length: Size, windows: Size) -> Axis:
        if isinstance(length, int) and isinstance(windows, int) and not length % windows:
            return _Fixed(length, length // windows, length // windows, 0)
        return _Adaptive(length, windows)

    return list(map(axis, x.shape[-rank:], shape[-rank:]))


def _where(tests: Sequence[ir.Expr], value: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
    needed = [test for test in tests if not current().sizes.ranges.can_prove(test)]
    return tirx.if_then_else(tirx.all(*needed), value, otherwise) if needed else value


def _tap(x: Value, axes: list[Axis], at: Index, taps: Index, dtype: str, outside: ir.Expr) -> ir.Expr:
    pixels, tests = [], []
    for axis, window, tap in zip(axes, at[-len(axes) :], taps, strict=True):
        pixel = axis.start(window) + tap * axis.dilation
        pixels.append(pixel)
        tests += [pixel >= 0, pixel < axis.end(window)]
    return _where(tests, cast(x[[*at[: -len(axes)], *pixels]], dtype), outside)


def _nearest_pixels(axes: list[Axis], at: Index, taps: Index) -> list[ir.Expr]:
    """Each tap's pixel, or for a tap outside the image that of the nearest tap inside."""
    pixels = []
    for axis, window, tap in zip(axes, at[-len(axes) :], taps, strict=True):
        start = axis.start(window)
        first = tirx.ceildiv(tirx.max(0 - start, 0), axis.dilation)
        last = (axis.end(window) - 1 - start) // axis.dilation
        pixels.append(tirx.max(start + tirx.min(tirx.max(tap, first), last) * axis.dilation, 0))
    return pixels


def _max_pool(outs: list[Result], x: Value, axes: list[Axis]) -> list[Value | None]:
    shape = outs[0].shape
    taps = [axis.taps for axis in axes]
    outside = scalars.least(x.dtype)
    largest = reduced("maximum", shape, taps, lambda at, k: _tap(x, axes, at, k, x.dtype, outside))
    results: list[Value | None] = [stored("max_pool", largest), None]
    if outs[1].is_used:

        def term(at: Index, along: Index) -> ir.Expr:
            return x[[*at[: -len(axes)], *_nearest_pixels(axes, at, along)]]

        def pixel(at: Index) -> ir.Expr:
            along = reshaped([best[at]], [index(count(taps))], extents(taps))
            return flat_index(_nearest_pixels(axes, at, along), extents(x.shape[-len(axes) :]))

        best = position_of_best(shape, taps, term, largest=True, last_nan=True)
        results[1] = computed("max_pool_indices", shape, pixel)
    return results


def _max_pool_gradient(rank: int, _: Result, gradient: Value, x: Value, *rest: Any) -> Value:
    indices = rest[-1]
    pixels = extents(x.shape[-rank:])

    def place(at: Index) -> list[ir.Expr]:
        total = index(count(x.shape[-rank:]))
        return [*at[:-rank], *reshaped([checked(indices[at], total)], [total], pixels)]

    zeros = filled(x.shape, 0, widened(x.dtype))
    return written(zeros, Write(gradient.shape, place, gradient.__getitem__, "add"))


def _divisor(axes: list[Axis], windows: Index, with_padding: bool, given: int | None) -> Size:
    pixels = (axis.pixels(window, with_padding) for axis, window in zip(axes, windows, strict=True))
    return given or current().sizes.ranges.simplify(math.prod(pixels))


def _average(
    out: Result, x: Value, axes: list[Axis], with_padding: bool = False, divisor: int | None = None
) -> Value:
    dtype = widened(x.dtype) if scalars.is_float(x.dtype) else "int64"
    zero = scalars.number(0, dtype)
    taps = [axis.taps for axis in axes]
    total = reduced("sum", out.shape, taps, lambda at, k: _tap(x, axes, at, k, dtype, zero))

    def element(at: Index) -> ir.Expr:
        pixels = _divisor(axes, at[-len(axes) :], with_padding, divisor)
        return cast(tirx.Div(total[at], cast(pixels, dtype)), out.dtype)

    return computed("avg_pool", out.shape, element)


def _average_gradient(
    out: Result, gradient: Value, axes: list[Axis], with_padding: bool = False, divisor: int | None = None
) -> Value:
    rank = len(axes)
    dtype = widened(out.dtype)

    def share(at: Index, back: Index) -> ir.Expr:
        windows, tests = [], []
        for axis, pixel, step, total in zip(axes, at[-rank:], back, gradient.shape[-rank:], strict=True):
            window = axis.last_window(pixel) - step
            windows.append(window)
            end = tirx.min(axis.end(window), axis.start(window) + axis.taps)
            tests += [window >= 0, window < total, pixel < end]
        pixels = _divisor(axes, windows, with_padding, divisor)
        value = scalars.divide(cast(gradient[[*at[:-rank], *windows]], dtype), pixels)
        return _where(tests, value, scalars.number(0, dtype))

    lengths = [axis.most_windows for axis in axes]
    return stored("avg_pool_gradient", reduced("sum", out.shape, lengths, share), out.dtype)


def _register(rank: int) -> None:
    def operator(name: str) -> Any:
        return getattr(aten, name.format(rank)).default

    @translates(operator("max_pool{}d_with_indices"))
    def max_pool(outs: list[Result], x: Value, *settings: Any) -> list[Value | None]:
        return _max_pool(outs, x, _fixed(rank, x, *settings[:4]))

    @translates(operator("adaptive_max_pool{}d"))
    def adaptive_max_pool(outs: list[Result], x: Value, _: Any) -> list[Value | None]:
        return _max_pool(outs, x, _adaptive(rank, x, outs[0].shape))

    @translates(operator("avg_pool{}d"))
    def avg_pool(out: Result, x: Value, *settings: Any) -> Value:
        return _average(out, x, _fixed(rank, x, *settings[:3]), *settings[4:])

    @translates(operator("_adaptive_avg_pool{}d"))
    def adaptive_avg_pool(out: Result, x: Value, _: Any) -> Value:
        return _average(out, x, _adaptive(rank, x, out.shape))

    @translates(operator("avg_pool{}d_backward"))
    def avg_pool_gradient(out: Result, gradient: Value, x: Value, *settings: Any) -> Value:
        return _average_gradient(out, gradient, _fixed(rank, x, *settings[:3]), *settings[4:])

    @translates(operator("_adaptive_avg_pool{}d_backward"))
    def adaptive_avg_pool_gradient(out: Result, gradient: Value, x: Value) -> Value:
        return _average_gradient(out, gradient, _adaptive(rank, x, gradient.shape))

    gradients = map(operator, ("max_pool{}d_with_indices_backward", "adaptive_max_pool{}d_backward"))
    translates(*gradients)(functools.partial(_max_pool_gradient, rank))


_register(2)
_register(3)
