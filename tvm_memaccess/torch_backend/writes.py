"""Makes values that are another with some elements changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from tvm import ir, tirx

from ..compute.computation import equal
from ..graph.elements import flat_index
from ..graph.operators import OPAQUE
from ..ir.nodes import IN_PLACE, loads_in, nodes_in
from ..kernels.scatter import SCATTER, update_nest
from ..kernels.writing import nest_storing
from . import scalars
from .function import current
from .scalars import Unsupported
from .sizes import Size
from .values import (
    Element,
    Index,
    Permuted,
    Place,
    Reshaped,
    Stored,
    Value,
    View,
    computed,
    converted,
    count,
    extents,
    filled,
    has_none,
    new_axes,
    permuted,
    same_shape,
    with_shape,
)

_MOST_TERMS = 1 << 31  # the most terms that one element is assumed to sum, if their number is symbolic


@dataclass(frozen=True)
class Write:
    """For each index of `shape` at which `condition` holds, the element at `place` takes in `value`.

    Attributes:
        operation: "assign", "add", "multiply", "maximum" or "minimum".
    """

    shape: Sequence[Size]
    place: Place
    value: Element
    operation: str = "assign"
    condition: Element | None = None

    def through(self, view: View) -> Self:
        """Turns this write to `view` into the same write to the view's source."""
        return replace(self, place=lambda at: view.place(list(map(scalars.index, self.place(at)))))


def written(base: Value, write: Write) -> Value:
    """`base` after the write, which is made in place wherever nothing needs `base` afterwards."""
    if has_none(write.shape):
        return base
    if not torch.are_deterministic_algorithms_enabled() or not _colliding_axes(write, new_axes(write.shape)):
        return _scattered(base, write)
    if write.operation == "assign":
        return _scattered(base, _last_write_wins(base, write))
    if not scalars.is_float(base.dtype) or write.operation in ("maximum", "minimum"):
        return _scattered(base, write)
    if write.operation == "add" and base.dtype != "float64":
        return _in_fixed_point(base, write)
    raise Unsupported("it must be deterministic, and multiplies floats or adds float64")


def with_part(base: Value, region: View, part: Value) -> Value:
    """`base` with `part` in its view `region`. If `part` is that view after a write, it repeats the write."""
    if part.write and _are_one_view(part.write[0], region):
        return _scattered(base, part.write[1].through(region))
    return _scattered(base, Write(region.shape, region.place, part.__getitem__))


def _are_one_view(a: Value, b: Value) -> bool:
    if not same_shape(a.shape, b.shape):
        return False
    at = new_axes(a.shape)
    (one, here), (other, there) = _in_the_source(a, at), _in_the_source(b, at)
    return one is other and all(map(equal, here, there))


def _in_the_source(x: Value, at: Index) -> tuple[Value, Index]:
    return _in_the_source(x.source, list(map(scalars.index, x.place(at)))) if isinstance(x, View) else (x, at)


def _scattered(base: Value, write: Write) -> Value:
    if base.is_updated and isinstance(base, Permuted | Reshaped):  # The argument itself is to be written.
        source = _scattered(base.source, write.through(base))
        return permuted(source, base.order) if isinstance(base, Permuted) else with_shape(source, base.shape)
    if base.dtype == "bool" and write.operation != "assign":
        as_bytes = replace(write, value=lambda at: scalars.cast(write.value(at), "uint8"))
        operation = "maximum" if write.operation in ("add", "maximum") else "minimum"
        return converted(_scattered(converted(base, "uint8"), replace(as_bytes, operation=operation)), "bool")
    output = current().new_buffer("scattered", base.shape, base.dtype)
    everywhere = new_axes(base.shape)
    at = new_axes(write.shape)
    fill = nest_storing([tirx.BufferLoad(output, everywhere)], [base[everywhere]])
    axes = {i: n for i, n in zip(at, extents(write.shape), strict=True) if isinstance(i, ir.Var)}
    target = tirx.BufferLoad(output, list(map(scalars.index, write.place(at))))
    condition = write.condition(at) if write.condition else True
    updates = update_nest(axes, target, scalars.cast(write.value(at), base.dtype), write.operation, condition)
    is_copy = isinstance(base, Stored) and base.buffer not in {load.source for load in loads_in(updates)}

    def attrs(params: list[ir.Var]) -> dict[str, Any]:
        pairs = [(0, len(params) - 1)] if is_copy else []
        return {SCATTER: write.operation, IN_PLACE: pairs, "op_pattern": OPAQUE}

    result = Stored(current().call("scatter", [fill, updates], [output], attrs=attrs))
    result.is_updated = base.is_updated
    result.write = base, write
    return result


def _colliding_axes(write: Write, at: Index) -> set[ir.Var]:
    """The axes whose places are looked up in data, so that two points along them may collide."""
    indices = [i for i in map(scalars.index, write.place(at)) if nodes_in(i, ir.TensorLoad, ir.Call)]
    return set(at) & set(nodes_in(indices, ir.Var))


def _last_write_wins(base: Value, write: Write) -> Write:
    """Makes an assignment deterministic: of the points that share a place, only the last is stored."""
    at = new_axes(write.shape)
    axes = _colliding_axes(write, at)
    places = enumerate(map(scalars.index, write.place(at)))
    dims = [dim for dim, i in places if axes & set(nodes_in(i, ir.Var))]
    shape = [n if axis in axes else 1 for axis, n in zip(at, write.shape, strict=True)]

    def slot(at: Index) -> list[Any]:
        return [write.place(at)[dim] for dim in dims]

    def number(point: Index) -> ir.Expr:
        own = [i if axis in axes else i * 0 for axis, i in zip(at, point, strict=True)]
        return flat_index(own, extents(shape))

    slots = filled([base.shape[dim] for dim in dims], -1, "int64")
    last = _scattered(slots, Write(shape, slot, number, "maximum"))
    return replace(write, condition=lambda at: tirx.EQ(last[slot(at)], number(at)))


def _in_fixed_point(base: Value, write: Write) -> Value:
    """Adds integers, whose sum is the same in any order. Each place scales its terms by its largest.

    Infinities and NaN are added apart, as floats, and their sum does not depend on the order either.
    """
    terms = count(write.shape)
    bits = 62 - (terms if isinstance(terms, int) else _MOST_TERMS - 1).bit_length()

    def term(at: Index) -> ir.Expr:
        return scalars.cast(write.value(at), "float32")

    def exponent(at: Index) -> ir.Expr:
        return tirx.reinterpret("int32", term(at)) >> 23 & 255

    def gathered(dtype: str, operation: str, value: Element, is_finite: bool) -> Value:
        def counts(at: Index) -> ir.Expr:
            test = exponent(at) < 255 if is_finite else exponent(at) >= 255
            return tirx.And(write.condition(at), test) if write.condition else test

        zeros = filled(base.shape, 0, dtype)
        return _scattered(zeros, Write(write.shape, write.place, value, operation, counts))

    def power_of_two(top: ir.Expr, sign: int) -> ir.Expr:
        return tirx.reinterpret("float64", (1023 + (bits + 126 - top) * sign).astype("int64") << 52)

    def whole(at: Index) -> ir.Expr:
        return (term(at).astype("float64") * power_of_two(top[write.place(at)], 1)).astype("int64")

    top = gathered("int32", "maximum", exponent, True)
    total = gathered("int64", "add", whole, True)
    special = gathered("float32", "add", term, False)

    def element(at: Index) -> ir.Expr:
        finite = total[at].astype("float64") * power_of_two(top[at], -1)
        others = scalars.cast(base[at], "float64") + special[at].astype("float64")
        return scalars.cast(finite + others, base.dtype)

    return computed("scatter_sum", base.shape, element)
