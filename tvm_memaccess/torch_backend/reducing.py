"""Makes values that reduce over axes.

Each is *inner*: it has no kernel of its own, and becomes part of the function of whatever loads it.
"""

import functools
from collections.abc import Callable, Sequence

from tvm import ir, tirx

from ..compute.computation import ravel
from ..kernels.writing import nest_storing
from . import scalars
from .function import current
from .sizes import Size
from .values import Index, Value, computed, extents, filled, has_none, is_one, new_axes

RowTerm = Callable[[Index, Index], ir.Expr]  # takes a result's index, and one along the reduced axes

# For each kind of reduction, how it combines two values, and its identity in a given type.
_KINDS: dict[str, tuple[Callable[..., ir.Expr], Callable[[str], ir.Expr]]] = {
    "sum": (tirx.Add, lambda dtype: scalars.number(0, dtype)),
    "product": (tirx.Mul, lambda dtype: scalars.number(1, dtype)),
    "maximum": (scalars.maximum, scalars.least),
    "minimum": (scalars.minimum, scalars.largest),
}


class Rows:
    """A tensor's axes, split into those that are kept and those that are reduced.

    Attributes:
        shape: The result's shape.
        lengths: The extents of the reduced axes.
    """

    def __init__(self, x: Value, dims: int | Sequence[int] | None, keepdim: bool = False) -> None:
        given = [dims] if isinstance(dims, int) else dims or range(x.rank)
        self.dims = sorted({dim % x.rank for dim in given}) if x.rank else []
        self.rank = x.rank
        self.keepdim = keepdim
        self.lengths = [x.shape[dim] for dim in self.dims]
        self.shape = self.row_of(x.shape, 1)

    def row_of(self, at: Sequence, unit: int = 0) -> list:
        """Maps an element's index to its result's index."""
        if self.keepdim:
            return [unit if dim in self.dims else i for dim, i in enumerate(at)]
        return [i for dim, i in enumerate(at) if dim not in self.dims]

    def place(self, row: Index, along: Index) -> list[ir.Expr]:
        """Joins a result's index and an index along the reduced axes into an element's index."""
        kept = iter(i for dim, i in enumerate(row) if not (self.keepdim and dim in self.dims))
        columns = iter(along)
        return [next(columns if dim in self.dims else kept) for dim in range(self.rank)]

    def reduced(self, kind: str, term: Callable[[Index], ir.Expr]) -> Value:
        """Reduces `term`, which takes an element's index."""
        return reduced(kind, self.shape, self.lengths, lambda row, along: term(self.place(row, along)))


def reduced(
    kind: str, shape: Sequence[Size], lengths: Sequence[Size], term: RowTerm, note: str = ""
) -> Value:
    """A `note` annotates its block."""
    combine, start_for = _KINDS[kind]
    at, along = new_axes(shape), new_axes(lengths, "k")
    value = term(at, along)
    dtype = scalars.type_of(value)
    if has_none([*shape, *lengths]):
        return filled(shape, start_for(dtype), dtype)
    if all(map(is_one, lengths)):
        return Value(kind, shape, dtype, lambda index: term(index, along))
    total = tirx.BufferLoad(current().new_buffer(kind, shape, dtype), at)
    return _inner(kind, [total], [combine(total, value)], along, lengths, [start_for(dtype)], note)[0]


def position_of_best(
    shape: Sequence[Size], lengths: Sequence[Size], term: RowTerm, largest: bool, last_nan: bool = False
) -> Value:
    """The row-major position of the first largest or least term. A NaN beats any number."""
    at, along = new_axes(shape), new_axes(lengths, "k")
    if all(map(is_one, lengths)) or has_none(shape):
        return filled(shape, 0, "int64")
    value = term(at, along)
    dtype = scalars.type_of(value)
    best = tirx.BufferLoad(current().new_buffer("best", shape, dtype), at)
    position = tirx.BufferLoad(current().new_buffer("position", shape, "int64"), at)
    keeps = tirx.GE(best, value) if largest else tirx.LE(best, value)
    if scalars.is_float(dtype):
        keeps = tirx.Or(keeps, scalars.is_nan(best))
        keeps = tirx.And(keeps, tirx.Not(scalars.is_nan(value))) if last_nan else keeps
    here = ravel(_axes(along, lengths), "int64")
    updates = [tirx.Select(keeps, best, value), tirx.Select(keeps, position, here)]
    starts = [scalars.least(dtype) if largest else scalars.largest(dtype), scalars.index(0)]
    return _inner("position", [best, position], updates, along, lengths, starts)[1]


def iterated(
    name: str,
    shape: Sequence[Size],
    steps: int,
    start: ir.Expr,
    update: Callable[[Index, ir.Expr, ir.Expr], ir.Expr],
) -> Value:
    """Applies `update(index, state, step)` to the constant `start`, for two or more steps in order."""
    if has_none(shape):
        return filled(shape, start, scalars.type_of(start))
    at = new_axes(shape)
    (step,) = new_axes([steps], "k")
    state = tirx.BufferLoad(current().new_buffer(name, shape, scalars.type_of(start)), at)
    return _inner(name, [state], [update(at, state, step)], [step], [steps], [start])[0]


def stored(name: str, x: Value, dtype: str | None = None) -> Value:
    """Gives an inner value a tensor of its own, so that several functions can load it."""
    return computed(name, x.shape, lambda at: scalars.cast(x[at], dtype or x.dtype))


def _axes(along: Index, lengths: Sequence[Size]) -> dict[ir.Var, ir.Expr]:
    return {k: n for k, n in zip(along, extents(lengths), strict=True) if isinstance(k, ir.Var)}


def _inner(
    name: str,
    targets: list[ir.TensorLoad],
    updates: list[ir.Expr],
    along: Index,
    lengths: Sequence[Size],
    starts: list[ir.Expr],
    note: str = "",
) -> list[Value]:
    nest = nest_storing(targets, updates, _axes(along, lengths), starts, {note: True} if note else {})
    values: list[Value] = []
    for buffer in (target.source for target in targets):
        current().inner[buffer] = nest
        load = functools.partial(tirx.BufferLoad, buffer)
        values.append(Value(name, buffer.shape, str(buffer.dtype), load))
    return values
