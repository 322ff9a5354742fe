"""`grid_sample`: each result is a weighted sum of the pixels around a point."""

import functools

from tvm import ir, tirx

from .. import scalars
from ..reducing import reduced, stored
from ..scalars import add, cast, like, multiply, subtract, widened
from ..sizes import Size
from ..table import Result, aten, translates
from ..values import Index, Value, computed

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_TAPS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}
_SHARPNESS = -0.75  # of the cubic filter
_FAR = 2e9
_OUTSIDE = -100.0  # stands in for a coordinate that is NaN or beyond `_FAR`


def _in_pixels(coordinate: ir.Expr, length: Size, corners: bool) -> ir.Expr:
    """Scales a coordinate in [-1, 1], which spans the pixels or, with `corners`, their centres."""
    if corners:
        return multiply(multiply(add(coordinate, 1), 0.5), length - 1)
    return multiply(subtract(multiply(add(coordinate, 1), length), 1), 0.5)


def _padded(place: ir.Expr, length: Size, padding: int, corners: bool) -> ir.Expr:
    if padding == _REFLECTION:
        first, span = (0, length - 1) if corners else (-0.5, length)
        span = tirx.Max(like(place, span), like(place, 1))
        turn = tirx.fmod(tirx.abs(subtract(place, first)), multiply(span, 2))
        place = add(subtract(span, tirx.abs(subtract(turn, span))), first)
    if padding != _ZEROS:
        return tirx.Min(tirx.Max(place, like(place, 0)), like(place, length - 1))
    return scalars.select(tirx.LT(tirx.abs(place), like(place, _FAR)), place, _OUTSIDE)


def _cubic_weight(distance: ir.Expr) -> ir.Expr:
    def polynomial(*factors: float) -> ir.Expr:
        total = like(distance, factors[0])
        for factor in factors[1:]:
            total = add(multiply(total, distance), factor)
        return total

    near = polynomial(_SHARPNESS + 2, -_SHARPNESS - 3, 0, 1)
    far = polynomial(*(_SHARPNESS * factor for factor in (1, -5, 8, -4)))
    return tirx.Select(tirx.LE(distance, like(distance, 1)), near, far)


@translates(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _grid_sample(out: Result, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    dtype = widened(x.dtype)
    lengths = x.shape[2:]

    def coordinate(axis: int, at: Index) -> ir.Expr:
        place = _in_pixels(cast(grid[[*at, len(lengths) - 1 - axis]], dtype), lengths[axis], corners)
        return place if mode == _CUBIC else _padded(place, lengths[axis], padding, corners)

    axes = range(len(lengths))
    points = [computed("coordinate", grid.shape[:-1], functools.partial(coordinate, axis)) for axis in axes]

    def term(at: Index, taps: Index) -> ir.Expr:
        pixels, tests = [], []
        weight = scalars.number(1, dtype)
        for point, tap, length in zip(points, taps, lengths, strict=True):
            place = point[[at[0], *at[2:]]]
            if mode == _NEAREST:
                pixel = tirx.nearbyint(place)
            elif mode == _LINEAR:
                pixel = add(tirx.floor(place), tap)
                weight = multiply(weight, subtract(like(place, 1), tirx.abs(subtract(place, pixel))))
            else:
                offset = subtract(subtract(place, tirx.floor(place)), tap - 1)
                weight = multiply(weight, _cubic_weight(tirx.abs(offset)))
                pixel = _padded(add(tirx.floor(place), tap - 1), length, padding, corners)
            pixels.append(cast(pixel, "int64"))
            tests += [pixels[-1] >= 0, pixels[-1] < length]
        value = tirx.if_then_else(tirx.all(*tests), cast(x[[*at[:2], *pixels]], dtype), like(weight, 0))
        return multiply(value, weight)

    return stored("grid_sample", reduced("sum", out.shape, [_TAPS[mode]] * len(lengths), term), out.dtype)
