"""Views, the operators that only move elements, and those that replace a view's part of a tensor."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from ...ir.nodes import constant
from ..function import current
from ..layouts import dense_order
from ..scalars import Unsupported, cast, index
from ..sizes import Size
from ..table import Result, aten, base_of, prims, translates
from ..values import (
    Element,
    Index,
    Place,
    Value,
    View,
    computed,
    count,
    elementwise,
    expanded,
    filled,
    is_one,
    permuted,
    replaced,
    same_shape,
    with_shape,
)
from ..writes import Write, with_part, written

_RESHAPES = (aten.view.default, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze, aten.alias)
_MOST_JOINED = 2048  # parts


@translates(*_RESHAPES, aten.detach, prims.view_of, prims.squeeze, prims.collapse_view, prims.split_dim)
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    return with_shape(x, out.shape)


@translates(aten.permute, prims.transpose)
def _permute(_: Result, x: Value, order: Sequence[int]) -> Value:
    return permuted(x, order)


@translates(aten.expand)
def _expand(out: Result, x: Value, *_args: Any, **_named: Any) -> Value:
    return expanded(x, out.shape)


@translates(prims.broadcast_in_dim)
def _broadcast_in(out: Result, x: Value, _: Any, dims: Sequence[int]) -> Value:
    return View("expand", x, out.shape, lambda at: [at[dim] for dim in dims])


@translates(aten.view.dtype)
def _reinterpret(out: Result, x: Value, _: Any) -> Value:
    if "bool" in (x.dtype, out.dtype) or not same_shape(x.shape, out.shape):
        raise Unsupported("it changes the size of an element")
    return elementwise("reinterpret", lambda element: tirx.reinterpret(out.dtype, element), x)


def _from_the_start(position: Size | None, length: Size) -> Size:
    """Turns a position that may count from the end into one that counts from the start."""
    if isinstance(position, int | None) and (position or 0) >= 0:
        return position or 0
    counted = tirx.Select(index(position) < 0, tirx.max(index(position) + length, 0), index(position))
    return current().sizes.ranges.simplify(counted)


def sliced(x: Value, dim: int, start: Size | None, length: Size, step: Size = 1) -> View:
    dim %= x.rank
    first = _from_the_start(start, x.shape[dim])
    shape = replaced(x.shape, dim, length)
    return View("slice", x, shape, lambda at: replaced(at, dim, at[dim] * step + first))


def _selected(x: Value, dim: int, position: Size) -> View:
    dim %= x.rank
    place = _from_the_start(position, x.shape[dim])
    return View("select", x, [*x.shape[:dim], *x.shape[dim + 1 :]], lambda at: [*at[:dim], place, *at[dim:]])


def _diagonal(x: Value, shape: Sequence[Size], offset: int, first: int, second: int) -> View:
    def place(at: Index) -> list[ir.Expr]:
        own = {first % x.rank: at[-1] + max(-offset, 0), second % x.rank: at[-1] + max(offset, 0)}
        others = iter(at)
        return [own[dim] if dim in own else next(others) for dim in range(x.rank)]

    return View("diagonal", x, shape, place)


@translates(aten.slice.Tensor)
def _slice(out: Result, x: Value, dim: int, start: Size | None, _end: Any, step: Size) -> Value:
    return x if same_shape(x.shape, out.shape) else sliced(x, dim, start, out.shape[dim], step)


@translates(aten.select.int)
def _select(_: Result, x: Value, dim: int, position: Size) -> Value:
    return _selected(x, dim, position)


@translates(aten.split_with_sizes.default)
def _split(outs: list[Result], x: Value, _: Any, dim: int) -> list[Value]:
    lengths = [out.shape[dim] for out in outs]
    starts = itertools.accumulate(lengths, initial=0)
    return [sliced(x, dim, start, length) for start, length in zip(starts, lengths, strict=False)]


@translates(aten.diagonal.default)
def _diagonal_view(out: Result, x: Value, *settings: int) -> Value:
    return _diagonal(x, out.shape, *settings)


@translates(aten.unfold)
def _unfold(out: Result, x: Value, dim: int, _: Size, step: Size) -> Value:
    if not x.rank:
        return x
    dim %= x.rank
    return View("unfold", x, out.shape, lambda at: replaced(at[:-1], dim, at[dim] * step + at[-1]))


def strided(flat: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> View:
    def place(at: Index) -> list[ir.Expr]:
        return [sum((i * stride for i, stride in zip(at, strides, strict=True)), index(offset))]

    return View("strided", flat, shape, place)


def _storage(out: Result, offset: Size | None) -> tuple[Value, list[int], Size]:
    """The first argument's base with its axes in memory order, that order, and the offset into the base."""
    source = out.node.args[0]
    base = base_of(source)
    own, whole = source.meta["val"], base.meta["val"]
    sizes = current().sizes
    order = dense_order(whole)
    if order is None or own.dtype != whole.dtype or (offset is not None and base.op == "placeholder"):
        raise Unsupported("it reads memory that may lie outside a tensor")
    first = sizes.of(own.storage_offset()) if offset is None else offset
    return permuted(out.value_of(base), order), order, first - sizes.of(whole.storage_offset())


def _require_inside(view: View) -> None:
    last = view.place([index(n) - 1 for n in view.shape])[0]
    inside = tirx.And(view.place([index(0)] * view.rank)[0] >= 0, last < view.source.shape[0])
    if not current().sizes.ranges.can_prove(inside):
        raise Unsupported("it reads memory that may lie outside a tensor")


@translates(aten.as_strided.default, prims.as_strided)
def _as_strided(out: Result, _x: Value, shape: list[Size], strides: list[Size], offset: Size | None) -> Value:
    storage, _, first = _storage(out, offset)
    view = strided(with_shape(storage, [count(storage.shape)]), shape, strides, first)
    _require_inside(view)
    return view


@translates(aten.as_strided_scatter.default)
def _as_strided_scatter(
    out: Result, x: Value, part: Value, shape: list[Size], strides: list[Size], offset: Size | None
) -> Value:
    source = out.node.args[0]
    if base_of(source) is not source:
        raise Unsupported("it writes through a view")
    storage, order, first = _storage(out, offset)
    flat = with_shape(storage, [count(storage.shape)])
    region = strided(flat, shape, strides, first)
    _require_inside(region)
    changed = written(flat, Write(shape, region.place, part.__getitem__))
    return permuted(with_shape(changed, storage.shape), [order.index(dim) for dim in range(x.rank)])


def _chosen(name: str, base: Value, part: Value, inside: Element, place: Place) -> Value:
    """`part` where `inside` holds, and else `base`. Unlike a scatter, this formula fuses."""

    def element(at: Index) -> ir.Expr:
        return tirx.if_then_else(inside(at), cast(part[place(at)], base.dtype), base[at])

    return computed(name, base.shape, element)


@translates(aten.slice_scatter.default)
def _slice_scatter(
    _: Result, x: Value, part: Value, dim: int, start: Size | None, _end: Any, step: Size
) -> Value:
    if part.is_empty or same_shape(x.shape, part.shape):
        return x if part.is_empty else part
    dim %= x.rank
    if x.is_updated:
        return with_part(x, sliced(x, dim, start, part.shape[dim], step), part)
    first = _from_the_start(start, x.shape[dim])

    def inside(at: Index) -> ir.Expr:
        offset = at[dim] - first
        return tirx.all(offset >= 0, offset < part.shape[dim] * step, (offset % step).equal(0))

    return _chosen("slice_scatter", x, part, inside, lambda at: replaced(at, dim, (at[dim] - first) // step))


@translates(aten.select_scatter.default)
def _select_scatter(_: Result, x: Value, part: Value, dim: int, position: Size) -> Value:
    dim %= x.rank
    if x.is_updated:
        return with_part(x, _selected(x, dim, position), part)
    place = index(_from_the_start(position, x.shape[dim]))
    return _chosen(
        "select_scatter", x, part, lambda at: at[dim].equal(place), lambda at: [*at[:dim], *at[dim + 1 :]]
    )


@translates(aten.diagonal_scatter.default)
def _diagonal_scatter(_: Result, x: Value, part: Value, *settings: int) -> Value:
    return x if part.is_empty else with_part(x, _diagonal(x, part.shape, *settings), part)


@translates(aten.flip.default, prims.rev)
def _flip(_: Result, x: Value, dims: Sequence[int]) -> Value:
    flipped = {dim % max(x.rank, 1) for dim in dims}

    def element(at: Index) -> ir.Expr:
        return x[[x.shape[dim] - 1 - i if dim in flipped else i for dim, i in enumerate(at)]]

    return computed("flip", x.shape, element)


@translates(aten.repeat.default)
def _repeat(out: Result, x: Value, repeats: Sequence[Size]) -> Value:
    def element(at: Index) -> ir.Expr:
        own = zip(at[::-1], x.shape[::-1], repeats[::-1], strict=False)
        return x[[i if is_one(times) else i % n for i, n, times in own][::-1]]

    return computed("repeat", out.shape, element)


@translates(aten.constant_pad_nd.default)
def _pad(out: Result, x: Value, padding: Sequence[Size], fill: Any) -> Value:
    if x.is_empty:
        return filled(out.shape, fill, x.dtype)
    margins = [*[(0, 0)] * (x.rank - len(padding) // 2), *zip(padding[-2::-2], padding[::-2], strict=True)]

    def element(at: Index) -> ir.Expr:
        place = [i - before for i, (before, _) in zip(at, margins, strict=True)]
        tests = []
        for i, n, (before, after) in zip(place, x.shape, margins, strict=True):
            if constant(before) is None or before > 0:
                tests.append(i >= 0)
            if constant(after) is None or after > 0:
                tests.append(i < n)
        return tirx.if_then_else(tirx.all(*tests), x[place], cast(fill, x.dtype)) if tests else x[place]

    return computed("pad", out.shape, element)


def _extended(reflects: bool, out: Result, x: Value, padding: Sequence[Size]) -> Value:
    """Pads with the elements next to the edge, or with the one at the edge."""
    befores = [*[None] * (x.rank - len(padding) // 2), *padding[-2::-2]]

    def place(i: ir.Expr, before: Size | None, length: Size) -> ir.Expr:
        if before is None:
            return i
        i = i - before
        last = index(length - 1)
        return tirx.min(tirx.max(i, 0 - i), 2 * last - i) if reflects else tirx.min(tirx.max(i, 0), last)

    return computed("pad", out.shape, lambda at: x[list(map(place, at, befores, x.shape))])


for _rank in "123":
    translates(getattr(aten, f"reflection_pad{_rank}d").default)(functools.partial(_extended, True))
    translates(getattr(aten, f"replication_pad{_rank}d").default)(functools.partial(_extended, False))


@translates(aten.cat.default, prims.cat)
def _cat(out: Result, parts: Sequence[Value], dim: int) -> Value:
    return _joined([part for part in parts if not part.is_empty], dim % len(out.shape), out.dtype)


def _joined(parts: Sequence[Value], dim: int, dtype: str) -> Value:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_JOINED:
        raise Unsupported(f"it joins more than {_MOST_JOINED} tensors")
    starts = list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))

    def among(first: int, end: int, at: Index) -> ir.Expr:
        if end - first == 1:
            return cast(parts[first][replaced(at, dim, at[dim] - starts[first])], dtype)
        middle = (first + end) // 2
        return tirx.if_then_else(at[dim] < starts[middle], among(first, middle, at), among(middle, end, at))

    length = current().sizes.ranges.simplify(index(starts[-1]))
    return computed("concatenate", replaced(parts[0].shape, dim, length), lambda at: among(0, len(parts), at))
