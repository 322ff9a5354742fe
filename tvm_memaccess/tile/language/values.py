"""`Tile`, and the arithmetic on it. Shapes broadcast as NumPy's do."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import tvm
from tvm import ir, tirx

from ...ir.nodes import BYTES, FP8, HALVES
from ..program import Map, Op, Shape, new_tile, read, turned
from .recording import Handle, recorder, refused

DTYPES: tuple[str, ...] = ("bool", *BYTES, *HALVES, *FP8, "float32", "float64")
DTYPES += tuple(f"{sign}int{bits}" for bits in (16, 32, 64) for sign in ("", "u"))


def dtype_of(given: Any) -> str:
    """The name of a type of TVM's, NumPy's or PyTorch's."""
    name = given.__name__ if isinstance(given, type) else str(given).removeprefix("torch.")
    if name not in DTYPES:
        raise refused(f"{given!r} is no type of a tile. Use one of {', '.join(DTYPES)}")
    return name


def as_tuple(given: Any) -> tuple[Any, ...]:
    """An author may give a lone size or coordinate in place of a tuple or a list."""
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def in_two_axes(shape: Shape) -> Shape:
    return (1, 1, *shape)[-2:]


def is_float(dtype: str) -> bool:
    return "float" in dtype


def cast(value: ir.Expr, dtype: str) -> ir.Expr:
    """Converts a value. CUDA converts narrow floats only to and from float32."""
    if value.ty.dtype == dtype:
        return value
    if {str(value.ty.dtype), dtype} & {*HALVES, *FP8}:
        value = value.astype("float32")
    return tirx.NE(value, tirx.const(0, value.ty.dtype)) if dtype == "bool" else value.astype(dtype)


def _operator(node: Callable[..., ir.Expr], takes: str = "numbers", swapped: bool = False) -> Any:
    def method(self: Tile, other: Any) -> Tile:
        return binary(node, other, self, takes) if swapped else binary(node, self, other, takes)

    return method


def _bitwise(on_bools: Callable[..., ir.Expr], on_integers: Callable[..., ir.Expr]) -> Any:
    return _operator(lambda a, b: (on_bools if a.ty.dtype == "bool" else on_integers)(a, b), "bits")


def _differs(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tirx.NE(a.astype("int32"), b.astype("int32"))


class Tile(Handle):
    """A value of up to two axes, which all threads of a block hold together. One of no axes is a scalar."""

    __array_ufunc__ = None  # A NumPy number on the left then leaves the operation to us.

    def __init__(self, op: Op, shape: Shape) -> None:
        assert op.result is not None
        super().__init__(op)
        self.shape = shape
        self.dtype = str(op.result.dtype)

    def __repr__(self) -> str:
        return f"<tile of {self.dtype}, {self.shape}>"

    @property
    def element(self) -> ir.TensorLoad:
        """Its element at `ROW` and `COLUMN`."""
        return read(recorder().visible(self.buffer))

    @property
    def T(self) -> Tile:
        return self._turned(self.shape[::-1]) if len(self.shape) == 2 else self

    def _turned(self, shape: Shape) -> Tile:
        return computed(shape, turned(self.element))

    def __getitem__(self, index: Any) -> Tile:
        index = index if isinstance(index, tuple) else (index,)
        marks = "".join(
            "n" if i is None else ":" if isinstance(i, slice) and i == slice(None) else "?" for i in index
        )
        if len(self.shape) == 1 and marks == ":n":
            return self._turned((*self.shape, 1))
        if len(self.shape) == 1 and marks in ("n", "n:"):
            return computed((1, *self.shape), self.element)
        if not self.shape and marks in ("n", "nn"):
            return computed((1,) * len(marks), self.element)
        cause = f"{self} cannot be indexed so: a tile takes only [:, None] and [None, :], which add an axis"
        raise refused(f"{cause}. Load the part that you need, or pick it with tile.where and tile.reduce")

    def astype(self, dtype: Any) -> Tile:
        return computed(self.shape, cast(self.element, dtype_of(dtype)))

    def view(self, dtype: Any) -> Tile:
        """The same bits as another type of the same size."""
        kind = dtype_of(dtype)
        if tvm.DataType(kind).bits != tvm.DataType(self.dtype).bits or "bool" in (kind, self.dtype):
            raise refused(f"{self} cannot be viewed as {kind}, whose size differs. Use astype, and shifts")
        return computed(self.shape, tirx.reinterpret(kind, self.element))

    def __bool__(self) -> NoReturn:
        cause = "a tile has no value until the kernel runs, so Python cannot test it"
        raise refused(f"{cause}. Use tile.where, tile.minimum, `&` and `|`, or a store's where=")

    def __index__(self) -> NoReturn:
        cause = "a tile has no value until the kernel runs, so it is no Python number"
        raise refused(
            f"{cause}. Use tile.loop in place of range, tile.sqrt and its like, and constant shapes"
        )

    __float__ = __iter__ = __index__
    __add__, __radd__ = _operator(tirx.Add), _operator(tirx.Add, swapped=True)
    __sub__, __rsub__ = _operator(tirx.Sub), _operator(tirx.Sub, swapped=True)
    __mul__, __rmul__ = _operator(tirx.Mul), _operator(tirx.Mul, swapped=True)
    __truediv__, __rtruediv__ = _operator(tirx.Div, "floats"), _operator(tirx.Div, "floats", True)
    __floordiv__, __rfloordiv__ = (_operator(tirx.FloorDiv, "integers", side) for side in (False, True))
    __mod__, __rmod__ = (_operator(tirx.FloorMod, "integers", side) for side in (False, True))
    __lshift__, __rlshift__ = (_operator(tirx.shift_left, "integers", side) for side in (False, True))
    __rshift__, __rrshift__ = (_operator(tirx.shift_right, "integers", side) for side in (False, True))
    __and__ = __rand__ = _bitwise(tirx.And, tirx.bitwise_and)
    __or__ = __ror__ = _bitwise(tirx.Or, tirx.bitwise_or)
    __xor__ = __rxor__ = _bitwise(_differs, tirx.bitwise_xor)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (tirx.LT, tirx.LE, tirx.GT, tirx.GE))
    __eq__, __ne__ = _operator(tirx.EQ), _operator(tirx.NE)

    def __matmul__(self, other: Tile) -> Tile:
        from .functions import dot  # That module is written in terms of this one.

        return dot(self, other)

    def __neg__(self) -> Tile:
        return binary(tirx.Mul, self, -1) if is_float(self.dtype) else binary(tirx.Sub, 0, self)

    def __abs__(self) -> Tile:
        if is_float(self.dtype):
            return of_floats(tirx.abs, self)
        return binary(tirx.Max, self, -self) if self.dtype.startswith("int") else self

    def __invert__(self) -> Tile:
        _require(self.dtype, "bits")
        return computed(self.shape, (tirx.Not if self.dtype == "bool" else tirx.bitwise_not)(self.element))

    def __pow__(self, exponent: int) -> Tile:
        if type(exponent) is not int or exponent < 1:
            raise refused("`**` takes a positive Python integer. Use tile.sqrt, or tile.exp and tile.log")
        return self if exponent == 1 else self ** (exponent - 1) * self


def computed(shape: Shape, value: ir.Expr) -> Tile:
    """The tile whose element at `ROW` and `COLUMN` is `value`."""
    domain = in_two_axes(shape)
    return Tile(Map(args=[value], shape=domain, result=new_tile("tile", domain, value.ty.dtype)), shape)


def _kind_of(value: Any) -> str:
    """A tile's type, or the one that a Python number has by itself."""
    if isinstance(value, Tile):
        return value.dtype
    if isinstance(value, bool | np.bool_):
        return "bool"
    if isinstance(value, numbers.Integral):
        return "int32" if -(1 << 31) <= int(value) < 1 << 31 else "int64"
    if isinstance(value, numbers.Real):
        return "float32"
    fix = (
        "Stores and atomics give no result" if value is None else "An array must be read with tile.load first"
    )
    raise refused(f"{value!r} is neither a tile nor a number. {fix}")


def _common(values: Sequence[Any]) -> str:
    """The type of a result. A Python number takes that of the tiles, if it can."""
    kinds = [_kind_of(value) for value in values]
    given = {value.dtype for value in values if isinstance(value, Tile)}
    if floats := set(filter(is_float, given)):
        widest = "float64" if "float64" in floats else "float32"
        return widest if len(floats) > 1 or floats & set(FP8) else floats.pop()
    if "float32" in kinds:
        return "float32"
    if given <= {"bool"}:
        return str(np.result_type(*kinds))
    kind = np.result_type(*given)
    if kind.kind == "f":
        raise refused("uint64 and a signed integer have no common type. Convert one with astype")
    limits = np.iinfo(kind)
    fits = all(isinstance(value, Tile) or limits.min <= value <= limits.max for value in values)
    return str(kind if fits else np.result_type(*kinds))


def element_of(value: Any, dtype: str) -> ir.Expr:
    """A tile's element or a number, converted to a type."""
    kind = _kind_of(value)
    if isinstance(value, Tile):
        return cast(value.element, dtype)
    if dtype in (*HALVES, *FP8):
        with np.errstate(over="ignore"):
            rounded = float(np.float64(value).astype(tvm.DataType(dtype)))
        return tirx.Cast(dtype, tirx.const(rounded, "float32"))
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return tirx.const(float(np.float64(value).astype(dtype)), dtype)
    if dtype == "bool":
        return tirx.const(bool(value))
    if (is_float(kind) and not float(value).is_integer()) or not np.iinfo(dtype).min <= value <= np.iinfo(
        dtype
    ).max:
        raise refused(f"{dtype} cannot hold {value}. Use another number, or convert the tile with astype")
    return tirx.const(int(value), dtype)


def broadcast(values: Sequence[Any]) -> Shape:
    shapes = [value.shape for value in values if isinstance(value, Tile)]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        cause = f"tiles of the shapes {' and '.join(map(str, shapes))} do not broadcast"
        raise refused(f"{cause}. Write x[:, None] for one value in each row") from None


def operands(values: Sequence[Any], dtype: str | None = None) -> tuple[Shape, list[ir.Expr]]:
    """The common shape of tiles and numbers, and their elements in one type."""
    return broadcast(values), [element_of(value, dtype or _common(values)) for value in values]


def _require(dtype: str, takes: str) -> None:
    if takes in ("integers", "bits") and is_float(dtype):
        raise refused(f"this operator takes integers, and gets {dtype}. Convert with astype")


def binary(node: Callable[..., ir.Expr], a: Any, b: Any, takes: str = "numbers") -> Tile:
    dtype = _common((a, b))
    _require(dtype, takes)
    if takes == "floats" and not is_float(dtype):
        dtype = "float32"
    elif takes != "bits" and dtype == "bool":
        dtype = "int32"
    if takes == "integers" and node in (tirx.FloorDiv, tirx.FloorMod) and not isinstance(b, Tile) and not b:
        raise refused("this divides by zero. Use another divisor")
    shape, elements = operands((a, b), dtype)
    return computed(shape, node(*elements))


def of_floats(function: Callable[[ir.Expr], ir.Expr], x: Any) -> Tile:
    """Applies a function in float32 or float64. A 16-bit float is rounded back."""
    dtype = _kind_of(x)
    shape, (element,) = operands((x,), "float64" if dtype == "float64" else "float32")
    return computed(shape, function(element).astype(dtype if dtype in HALVES else element.ty.dtype))
