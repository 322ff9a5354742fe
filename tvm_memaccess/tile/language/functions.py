"""The functions that make tiles from numbers and from other tiles."""

import numbers
from typing import Any

from tvm import ir, tirx

from ...ir import arithmetic
from ...ir.build import substitute
from ...ir.nodes import BYTES, FP8, HALVES
from ..program import COLUMN, COMBINES, ROW, Dot, Reduce, Scan, Shape, combined, new_tile, turned
from .recording import refused
from .values import (
    Tile,
    as_tuple,
    binary,
    broadcast,
    cast,
    computed,
    dtype_of,
    element_of,
    in_two_axes,
    is_float,
    of_floats,
    operands,
)

_LEAST_SIDE, _LEAST_DEPTH_OF_BYTES = 16, 32  # of a product


def checked_shape(shape: Any) -> Shape:
    sides = as_tuple(shape)
    is_fit = all(isinstance(n, numbers.Integral) and int(n) > 0 and int(n).bit_count() == 1 for n in sides)
    if len(sides) > 2:
        raise refused(
            f"{shape} is no tile's shape: a tile has at most two axes. Loop or walk over the others"
        )
    if not is_fit:
        rule = "each side is a constant power of two"
        raise refused(f"{shape} is no tile's shape: {rule}. Round up; what overhangs an array is left out")
    return tuple(map(int, sides))


def full(shape: Any, value: Any, dtype: Any = "float32") -> Tile:
    """A tile with one value everywhere, or with another tile's broadcast to its shape."""
    sides = checked_shape(shape)
    require_fit(value, sides)
    return computed(sides, element_of(value, dtype_of(dtype)))


def require_fit(value: Any, shape: Shape) -> None:
    own = broadcast([value])
    if any(n not in (1, m) for n, m in zip(in_two_axes(own), in_two_axes(shape), strict=True)):
        raise refused(f"{value} does not broadcast to {shape}. Give both the same shape")


def zeros(shape: Any, dtype: Any = "float32") -> Tile:
    return full(shape, 0, dtype)


def arange(size: int) -> Tile:
    """The int32 numbers from 0 to below `size`."""
    sides = checked_shape((size,))
    return computed(sides, COLUMN if size > 1 else tirx.const(0))


def where(condition: Any, a: Any, b: Any) -> Tile:
    """`a` where the condition holds, and elsewhere `b`."""
    shape = broadcast((condition, a, b))
    return computed(shape, tirx.Select(element_of(condition, "bool"), *operands((a, b))[1]))


def maximum(a: Any, b: Any) -> Tile:
    """The larger of each pair, or NaN if either is."""
    return binary(lambda x, y: combined("max", x, y), a, b)


def minimum(a: Any, b: Any) -> Tile:
    """The smaller of each pair, or NaN if either is."""
    return binary(lambda x, y: combined("min", x, y), a, b)


def exp(x: Any) -> Tile:
    return of_floats(tirx.exp, x)


def exp2(x: Any) -> Tile:
    """In float32 it is one instruction, which gives 0 in place of a subnormal result."""
    return of_floats(lambda v: arithmetic.flushing_exp2(v) if v.ty.dtype == "float32" else tirx.exp2(v), x)


def log(x: Any) -> Tile:
    return of_floats(arithmetic.log, x)


def log2(x: Any) -> Tile:
    return of_floats(arithmetic.log2, x)


def sqrt(x: Any) -> Tile:
    return of_floats(tirx.sqrt, x)


def rsqrt(x: Any) -> Tile:
    return of_floats(tirx.rsqrt, x)


def tanh(x: Any) -> Tile:
    return of_floats(tirx.tanh, x)


def erf(x: Any) -> Tile:
    return of_floats(tirx.erf, x)


def sigmoid(x: Any) -> Tile:
    return of_floats(tirx.sigmoid, x)


def sin(x: Any) -> Tile:
    return of_floats(tirx.sin, x)


def cos(x: Any) -> Tile:
    return of_floats(tirx.cos, x)


def floor(x: Any) -> Tile:
    return of_floats(tirx.floor, x)


def dot(a: Tile, b: Tile, total: Any = 0) -> Tile:
    """`a @ b + total`. Floats are summed in float32, float64 in float64, and integers in int32."""
    if not all(isinstance(x, Tile) and len(x.shape) == 2 for x in (a, b)) or a.shape[1] != b.shape[0]:
        raise refused(
            f"tile.dot takes tiles of M by K and of K by N, and gets {a} and {b}. Transpose with .T"
        )
    kinds = {a.dtype, b.dtype}
    is_narrow = kinds <= set(FP8) or kinds <= set(BYTES)
    if not is_narrow and (len(kinds) > 1 or a.dtype not in (*HALVES, "float32", "float64", "int32")):
        rule = "both must be of one float type, of int32, or of 8-bit integers"
        raise refused(f"tile.dot gets {a.dtype} and {b.dtype}, but {rule}. Convert with astype")
    least = _LEAST_DEPTH_OF_BYTES if is_narrow else _LEAST_SIDE
    if min(a.shape[0], b.shape[1]) < _LEAST_SIDE or a.shape[1] < least:
        rule = f"M and N must be at least {_LEAST_SIDE}, and K at least {least}"
        raise refused(f"tile.dot gets {a} and {b}, but {rule}. Use larger tiles, or `*` and tile.reduce")
    return product(a, b, total)


def product(a: Tile, b: Tile, total: Any = 0) -> Tile:
    """`dot` with no checks. The units also take some further types, and sides that are no powers of two."""
    shape = a.shape[0], b.shape[1]
    require_fit(total, shape)
    dtype = "float64" if a.dtype == "float64" else "float32" if is_float(a.dtype) else "int32"
    args = [a.element, turned(b.element), element_of(total, dtype)]
    return Tile(Dot(args=args, shape=shape, result=new_tile("total", shape, dtype), depth=a.shape[1]), shape)


def _terms(x: Tile, how: str, axis: int) -> tuple[ir.Expr, int]:
    """The element in the type that it is combined in, and the axis among two."""
    if how not in COMBINES:
        raise refused(f"{how!r} is no way to combine. Use one of {', '.join(COMBINES)}")
    if not isinstance(x, Tile) or axis not in range(-len(x.shape), len(x.shape)):
        raise refused(f"{x} has no axis {axis}. Name one that it has")
    is_narrow = x.element.ty.dtype.bits < 32
    dtype = x.dtype if not is_narrow else "float32" if is_float(x.dtype) else "int32"
    return cast(x.element, dtype), axis % len(x.shape) + 2 - len(x.shape)


def reduce(x: Tile, how: str, axis: int = -1, keepdims: bool = False) -> Tile:
    """The "sum", "prod", "max" or "min" along an axis. Types of under 32 bits give float32 or int32.

    "argmax" and "argmin" give the first place of that value, or of a NaN.
    """
    if how in ("argmax", "argmin"):
        is_it = (x == reduce(x, how[3:], axis, True)) | (x != x)
        places = arange(x.shape[axis])
        places = places[:, None] if axis % len(x.shape) < len(x.shape) - 1 else places
        return reduce(where(is_it, places, x.shape[axis]), "min", axis, keepdims)
    term, along = _terms(x, how, axis)
    domain = in_two_axes(x.shape)
    shape = tuple(1 if i == along else n for i, n in enumerate(domain))
    result = new_tile(how, shape, term.ty.dtype)
    op = Reduce(args=[term], shape=domain, result=result, how=how, axis=along)
    kept = Tile(op, shape[2 - len(x.shape) :])
    if keepdims:
        return kept
    if len(x.shape) == 2 and along == 1:
        return computed(shape[:1], substitute(kept.element, {ROW: COLUMN}))
    return computed(x.shape[1:], kept.element)


def scan(x: Tile, how: str = "sum", axis: int = -1, exclusive: bool = False) -> Tile:
    """Like `reduce`, but over the elements up to each, as by `numpy.cumsum`; or only those before it."""
    term, along = _terms(x, how, axis)
    domain = in_two_axes(x.shape)
    result = new_tile("running", domain, term.ty.dtype)
    op = Scan(args=[term], shape=domain, result=result, how=how, axis=along, is_exclusive=bool(exclusive))
    return Tile(op, x.shape)
