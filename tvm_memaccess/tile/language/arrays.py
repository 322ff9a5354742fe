"""Arrays in global memory, their views, and the loads and stores of tiles."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from tvm import ir, tirx

from ...ir.nodes import HALVES, constant
from ..program import AXES, Load, Shape, Store, new_tile
from .functions import checked_shape, require_fit
from .recording import recorder, refused
from .values import Tile, as_tuple, broadcast, computed, element_of, in_two_axes

_ADDABLE = (*HALVES, "float32", "float64", "int32", "int64")


def integer(value: Any, what: str = "an index") -> ir.Expr:
    """The element of an integer tile, or a Python integer, as int32 or int64."""
    if isinstance(value, Tile) and "int" in value.dtype:
        return element_of(value, "int64" if value.dtype in ("uint32", "int64", "uint64") else "int32")
    if isinstance(value, numbers.Integral):
        return tirx.const(int(value), "int32" if abs(int(value)) < 1 << 31 else "int64")
    raise refused(f"{what} must be an integer, and is {value!r}. Convert it with astype")


def scalar(value: Any, what: str) -> ir.Expr:
    if getattr(value, "shape", ()):
        raise refused(f"{what} must be a scalar, and is {value!r}. Reduce it, or use it in tile.load's index")
    return integer(value, what)


def as_number(value: ir.Expr) -> Tile | int:
    return computed((), value) if (known := constant(value)) is None else known


class _Axis(NamedTuple):
    """A view has a buffer's indices from `low` to below `high` along an axis, counted from `start`."""

    start: ir.Expr
    low: ir.Expr
    high: ir.Expr
    is_open: bool = True


class Array:
    """A kernel's array, or a view of one. Indices and slices, also of scalars, give views as in NumPy."""

    def __init__(self, buffer: ir.Var, axes: Sequence[_Axis] | None = None) -> None:
        self._buffer = buffer
        self._is_view = axes is not None
        self._axes = axes or [_Axis(n * 0, n * 0, n) for n in buffer.shape]
        self.dtype = str(buffer.dtype)

    def __repr__(self) -> str:
        return f"<array {self._buffer.name}>"

    @property
    def shape(self) -> tuple[Any, ...]:
        """Each size is a Python integer, or a scalar tile if it is symbolic."""
        sizes = (a.high if constant(a.start) == 0 else tirx.max(a.high - a.start, 0) for a in self._open)
        return tuple(map(as_number, sizes))

    @property
    def _open(self) -> list[_Axis]:
        return [axis for axis in self._axes if axis.is_open]

    def __getitem__(self, index: Any) -> Array:
        given = list(index) if isinstance(index, tuple) else [index]
        if len(given) > len(self._open):
            raise refused(f"{self} has {len(self._open)} axes here, and gets {len(given)} indices. Drop some")
        axes = [_narrowed(axis, given.pop(0)) if axis.is_open and given else axis for axis in self._axes]
        return Array(self._buffer, axes)

    def __setitem__(self, *_: Any) -> NoReturn:
        raise refused(f"{self} cannot be assigned to. Write it with tile.store")

    def __iter__(self) -> NoReturn:
        raise refused(f"Python cannot loop over {self}. Use tile.loop and tile.load")

    def whole(self) -> ir.Var | None:
        """The buffer, unless this is a view."""
        return None if self._is_view else self._buffer

    def access(self, at: Any, box: Shape) -> tuple[Shape, ir.TensorLoad, list[ir.Expr]]:
        """The shape of an access, its element, and each index's bounds."""
        if not recorder().in_walk:
            raise refused(f"{self} is accessed outside a walk. Move this into `for task in tile.walk(...)`")
        entries = as_tuple(at)
        if len(entries) != len(self._open) or len(box) > len(entries):
            cause = f"{self} has {len(self._open)} axes here, but gets {len(entries)} coordinates"
            raise refused(f"{cause} and a tile of {len(box)} axes. Give one coordinate for each axis")
        offsets = list(map(integer, entries))
        for back, (var, side) in enumerate(zip(AXES[::-1], box[::-1], strict=False), 1):
            offsets[-back] += var if side > 1 else 0
        indices = [axis.start + offsets.pop(0) if axis.is_open else axis.start for axis in self._axes]
        bounds = [bound for axis in self._axes for bound in (axis.low, axis.high)]
        return broadcast(entries) or box, tirx.BufferLoad(self._buffer, indices), bounds


def _narrowed(axis: _Axis, index: Any) -> _Axis:
    def position(given: Any) -> ir.Expr:
        is_from_end = isinstance(given, numbers.Integral) and int(given) < 0
        return (axis.high if is_from_end else axis.start) + scalar(given, "a view's index")

    if not isinstance(index, slice):
        return axis._replace(start=position(index), is_open=False)
    if index.step is not None:
        raise refused("a view's slice has no step. Load with tile.arange(n) * step as the index")
    high = axis.high if index.stop is None else tirx.min(position(index.stop), axis.high)
    if index.start is None:
        return axis._replace(high=high)
    start = position(index.start)
    if isinstance(index.start, numbers.Integral) and int(index.start) < 0:
        start = tirx.max(start, axis.start)
    return _Axis(start, tirx.max(start, axis.low), high)


def _checked(array: Any) -> Array:
    if not isinstance(array, Array):
        raise refused(f"the first argument must be one of the kernel's arrays, and is {array!r}. Pass one")
    return array


def _is_gather(at: Any) -> bool:
    return any(getattr(entry, "shape", ()) for entry in as_tuple(at))


def load(array: Array, at: Any = (), shape: Any = (), other: Any = 0, where: Any = True) -> Tile:
    """Reads a tile, with `other` in place of what lies outside the view or where `where` does not hold.

    `at` has a coordinate for each axis. If all are scalars, they are the corner of a box of `shape` over the
    last axes. If any is a tile, they broadcast and name each element, as NumPy's arrays of indices do.
    """
    box = checked_shape(shape)
    if box and _is_gather(at):
        raise refused("a load takes a corner and a shape, or tiles of indices, but not both. Drop the shape")
    box, element, bounds = _checked(array).access(at, box)
    if broadcast([other]):
        raise refused(f"other must be a scalar, and is {other}. Use tile.where")
    require_fit(where, box)
    domain = in_two_axes(box)
    result = new_tile(element.source.name, domain, array.dtype)
    args = [element, element_of(other, array.dtype), element_of(where, "bool"), *bounds]
    return Tile(Load(args=args, shape=domain, result=result), box)


def _write(how: str, array: Array, at: Any, value: Any, where: Any) -> None:
    box = () if _is_gather(at) else broadcast([value, where])
    shape, element, bounds = array.access(at, box)
    require_fit(value, shape)
    require_fit(where, shape)
    args = [element, element_of(value, array.dtype), element_of(where, "bool"), *bounds]
    recorder().add(Store(args=args, shape=in_two_axes(shape), how=how))


def store(array: Array, at: Any, value: Any, where: Any = True, unique: bool = False) -> None:
    """Writes a tile, converted to the array's type, where `where` holds and the element exists.

    `at` is as for `load`. It must be provable that no element is written twice at once, or by one task while
    another accesses it. `unique=True` is your promise of that, for indices that are data.
    """
    _write("unique" if unique else "store", _checked(array), at, value, where)


def atomic_add(array: Array, at: Any, value: Any, where: Any = True) -> None:
    """Like `store`, but adds. Any number of tasks may add to one element, in an order that varies."""
    if _checked(array).dtype not in _ADDABLE:
        raise refused(
            f"{array} is {array.dtype}, and atomic_add takes {', '.join(_ADDABLE)}. Use one of those"
        )
    _write("add", array, at, value, where)
