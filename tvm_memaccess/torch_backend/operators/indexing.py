"""Gathers and scatters. An index out of range fails an assertion in the kernel, as it does in PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...graph.elements import reshaped
from ...ir import arithmetic
from ...ir.casts import with_hidden_casts
from ...ir.nodes import nodes_in
from .. import scalars
from ..function import current
from ..scalars import Unsupported, cast, index
from ..sizes import Size
from ..table import Result, aten, translates
from ..values import (
    Element,
    Index,
    Value,
    broadcast_at,
    computed,
    count,
    extents,
    filled,
    is_one,
    replaced,
    same_shape,
    with_shape,
)
from ..writes import Write, written

_OPERATIONS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}
_GATHERS = (aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.embedding.default)
_UNSAFE = (aten._unsafe_index.Tensor, aten._unsafe_index_put.default)


def checked(position: ir.Expr, length: Size, from_the_end: bool = False, is_trusted: bool = False) -> ir.Expr:
    """Checks an index against `length`. A trusted one, which PyTorch's own code computed, is only clamped.

    That code never counts from the end where it scales a position, as a resize does.
    """
    ranges = current().sizes.ranges
    position = with_hidden_casts(index(position), ranges)
    is_resized = is_trusted and any("float" in each.value.ty.dtype for each in nodes_in(position, tirx.Cast))
    if from_the_end and not is_resized and not ranges.can_prove(position >= 0):
        position = tirx.Select(position < 0, position + length, position)
    if ranges.can_prove(tirx.And(position >= 0, position < length)):
        return position
    if is_trusted:
        return tirx.max(tirx.min(position, index(length) - 1), 0)
    return arithmetic.checked_index(position, index(length))


def _with_an_axis(x: Value) -> Value:
    return x if x.rank else with_shape(x, [1])


def _require_elements(x: Value) -> None:
    if x.is_empty:
        raise Unsupported("it indexes an empty tensor")


class _Advanced:
    """NumPy's advanced indexing of `x`.

    The indices' own axes take the place of those that they index, or come first if those are apart.
    """

    def __init__(self, x: Value, indices: Sequence[Value | None], is_trusted: bool) -> None:
        self.x = x
        self.is_trusted = is_trusted
        self.indices = {dim: each for dim, each in enumerate(indices) if each is not None}
        if any(each.dtype in ("bool", "uint8") for each in self.indices.values()):
            raise Unsupported("it indexes by a mask")
        self.rank = max(each.rank for each in self.indices.values())
        shapes = ([*[1] * (self.rank - each.rank), *each.shape] for each in self.indices.values())
        own = [next((n for n in sizes if not is_one(n)), 1) for sizes in zip(*shapes, strict=True)]
        dims = list(self.indices)
        self.first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
        kept = [n for dim, n in enumerate(x.shape) if dim not in self.indices]
        self.shape = [*kept[: self.first], *own, *kept[self.first :]]

    def place(self, at: Index) -> list[ir.Expr]:
        own = at[self.first : self.first + self.rank]
        kept = iter([*at[: self.first], *at[self.first + self.rank :]])
        return [
            checked(broadcast_at(self.indices[dim], own), n, True, self.is_trusted)
            if dim in self.indices
            else next(kept)
            for dim, n in enumerate(self.x.shape)
        ]


@translates(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    _require_elements(x)
    advanced = _Advanced(x, indices, out.node.target in _UNSAFE)
    return computed("index", out.shape, lambda at: x[advanced.place(at)])


def _place_along(x: Value, dim: int, indices: Value) -> Callable[[Index], list[ir.Expr]]:
    """Maps an index to its place in `x`, where `indices` is a list of positions along `dim`."""
    indices = with_shape(indices, [count(indices.shape)])
    return lambda at: replaced(at, dim, checked(indices[[at[dim]]], x.shape[dim]))


def _pointwise_place(x: Value, dim: int, indices: Value) -> Callable[[Index], list[ir.Expr]]:
    """Maps an index to its place in `x`, where `indices` has a position along `dim` for each point."""
    return lambda at: replaced(at, dim, checked(indices[at], x.shape[dim]))


@translates(aten.index_select.default)
def _index_select(_: Result, x: Value, dim: int, indices: Value) -> Value:
    x = _with_an_axis(x)
    _require_elements(x)
    dim %= x.rank
    place = _place_along(x, dim, indices)
    return computed("index_select", replaced(x.shape, dim, count(indices.shape)), lambda at: x[place(at)])


@translates(aten.gather.default)
def _gather(_: Result, x: Value, dim: int, indices: Value, **_named: Any) -> Value:
    x, indices = map(_with_an_axis, (x, indices))
    _require_elements(x)
    place = _pointwise_place(x, dim % x.rank, indices)
    return computed("gather", indices.shape, lambda at: x[place(at)])


@translates(aten.embedding.default)
def _embedding(out: Result, table: Value, indices: Value, *_: Any) -> Value:
    _require_elements(table)
    rows = table.shape[0]
    return computed("embedding", out.shape, lambda at: table[[checked(indices[at[:-1]], rows), at[-1]]])


def _terms(out: Result, position: int, source: Any) -> Element:
    """A scatter's values. If they are gathered and nothing else uses them, the scatter gathers them."""
    if not isinstance(source, Value):
        return lambda _: cast(source, out.dtype)
    node = out.node.args[position]
    if source.formula and node.target in _GATHERS and len(node.users) == 1:
        source = Value(source.name, source.shape, source.dtype, source.formula)
    return lambda at: broadcast_at(source, at)


@translates(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(
    out: Result, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if len(given) == 1 and given[0][1].dtype in ("bool", "uint8") and all(map(is_one, values.shape)):
        return _masked_put(x, *given[0], values[[0] * values.rank], accumulate)
    advanced = _Advanced(x, indices, out.node.target in _UNSAFE)
    if values.rank > len(advanced.shape):
        values = with_shape(values, values.shape[values.rank - len(advanced.shape) :])
    operation = "add" if accumulate else "assign"
    return written(x, Write(advanced.shape, advanced.place, _terms(out, 2, values), operation))


def _masked_put(x: Value, dim: int, mask: Value, value: ir.Expr, accumulate: bool) -> Value:
    def element(at: Index) -> ir.Expr:
        new = scalars.add(x[at], value) if accumulate else cast(value, x.dtype)
        return tirx.Select(cast(mask[at[dim : dim + mask.rank]], "bool"), new, x[at])

    return computed("masked_put", x.shape, element)


@translates(aten.put.default)
def _put(_: Result, x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    source = with_shape(source, indices.shape)
    length = index(count(x.shape))

    def place(at: Index) -> list[ir.Expr]:
        flat = checked(indices[at], length, from_the_end=True)
        return reshaped([flat], [length], extents(x.shape))

    return written(x, Write(indices.shape, place, source.__getitem__, "add" if accumulate else "assign"))


def _rows(out: Result, x: Value, dim: int, indices: Value, source: Any) -> tuple[Value, Write]:
    x = _with_an_axis(x)
    dim %= x.rank
    shape = replaced(x.shape, dim, count(indices.shape))
    return x, Write(shape, _place_along(x, dim, indices), _terms(out, 3, source))


@translates(aten.index_copy.default)
def _index_copy(out: Result, x: Value, dim: int, indices: Value, source: Value) -> Value:
    """Where it may replace all rows, as in undoing a sort, each looks up its source. That can be fused."""
    if x.rank < 2 or dim % x.rank == x.rank - 1 or x.is_updated or not same_shape(x.shape, source.shape):
        return written(*_rows(out, x, dim, indices, source))
    dim %= x.rank
    length, indices = x.shape[dim], with_shape(indices, [x.shape[dim]])
    places = Write([length], lambda at: [checked(indices[at], length)], lambda at: at[0])
    origins = written(filled([length], -1, "int64"), places)

    def element(at: Index) -> ir.Expr:
        origin = origins[[at[dim]]]
        row = source[replaced(at, dim, checked(origin, length, is_trusted=True))]
        return tirx.Select(origin < 0, x[at], row)

    return computed("index_copy", x.shape, element)


@translates(aten.index_add.default)
def _index_add(out: Result, *args: Any, alpha: Any) -> Value:
    x, write = _rows(out, *args)
    scaled = replace(write, value=lambda at: scalars.scaled(write.value(at), alpha), operation="add")
    return written(x, scaled)


@translates(aten.index_reduce.default)
def _index_reduce(out: Result, *args: Any, include_self: bool) -> Value:
    return _reduced(*_rows(out, *args[:4]), args[4], include_self)


def _points(out: Result, x: Value, dim: int, indices: Value, source: Any) -> tuple[Value, Write]:
    x, indices = map(_with_an_axis, (x, indices))
    return x, Write(indices.shape, _pointwise_place(x, dim % x.rank, indices), _terms(out, 3, source))


@translates(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(out: Result, x: Value, dim: int, indices: Value, source: Any, reduce: str = "assign") -> Value:
    if indices.is_empty:
        return x
    is_one_a_row = x.rank and same_shape(indices.shape, replaced(x.shape, dim % x.rank, 1))
    if is_one_a_row and reduce == "assign" and not isinstance(source, Value) and not x.is_updated:
        return _one_hot(x, dim, indices, cast(source, x.dtype))
    x, write = _points(out, x, dim, indices, source)
    return written(x, replace(write, operation=reduce))


def _one_hot(x: Value, dim: int, indices: Value, value: ir.Expr) -> Value:
    """Scatters one number a row as a formula, which fuses, as in the gradient of a cross-entropy."""

    def element(at: Index) -> ir.Expr:
        return tirx.Select(tirx.EQ(checked(indices[at], x.shape[dim]), at[dim]), value, x[at])

    return computed("one_hot", x.shape, element)


@translates(aten.scatter_add.default)
def _scatter_add(out: Result, *args: Any) -> Value:
    return _scatter(out, *args, reduce="add")


@translates(aten.scatter_reduce.two)
def _scatter_reduce(out: Result, *args: Any, include_self: bool) -> Value:
    return args[0] if args[2].is_empty else _reduced(*_points(out, *args[:4]), args[4], include_self)


def _reduced(x: Value, write: Write, kind: str, include_self: bool) -> Value:
    operation = _OPERATIONS[kind]
    if not include_self:
        start = _identity(operation, x.dtype)
        x = written(x, replace(write, value=lambda _: start))
    total = written(x, replace(write, operation=operation))
    if kind != "mean":
        return total
    ones = replace(write, value=lambda _: tirx.const(1, "int32"), operation="add")
    counts = written(filled(x.shape, int(include_self), "int32"), ones)

    def mean(at: Index) -> ir.Expr:
        wide = scalars.widened(x.dtype) if scalars.is_float(x.dtype) else "int64"
        divide = tirx.Div if scalars.is_float(x.dtype) else tirx.FloorDiv
        return divide(cast(total[at], wide), cast(tirx.max(counts[at], 1), wide))

    return computed("mean", x.shape, mean)


def _identity(operation: str, dtype: str) -> ir.Expr:
    if operation in ("add", "multiply") or dtype == "bool":
        return scalars.number(operation in ("multiply", "minimum"), dtype)
    return scalars.least(dtype) if operation == "maximum" else scalars.largest(dtype)
