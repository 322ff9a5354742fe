"""Sorts, selections and searches. NaN counts as the largest value, and equal values keep their order."""

import functools
import operator
from typing import Any

from torch import fx
from tvm import ir, relax, tirx

from ...ir.arithmetic import order_key
from ...kernels.top_k import KEYED_TYPES
from .. import scalars
from ..function import current
from ..reducing import Rows, iterated, position_of_best, reduced, stored
from ..scalars import Unsupported, cast, index
from ..sizes import Size
from ..table import Result, aten, is_view, translates
from ..values import (
    Index,
    Stored,
    Value,
    broadcast_at,
    computed,
    converted,
    count,
    elementwise,
    filled,
    is_one,
    replaced,
    with_shape,
)
from ..writes import Write, written
from .indexing import checked
from .pointwise import common_type
from .reductions import ordered
from .views import sliced

SHORT_ROW = 256  # elements, up to which comparing every pair is faster than a sort in several passes
_MOST_SELECTED = 512  # by the top-k rule
_MOST_CHOICES = 1024  # different values, up to which a long row is sorted by counting
_COPIES = aten.clone.default, aten.alias.default
_SEARCH_STEPS = 32  # for a symbolic length
_LOW_HALF = index((1 << 32) - 1)


def _order(x: Value, dim: int, descending: bool = False) -> Value:
    """The positions that sort each row."""
    length = x.shape[dim]
    if is_one(length) or x.is_empty:
        return filled(x.shape, 0, "int64")
    keys = elementwise("key", lambda element: ~order_key(element) if descending else order_key(element), x)
    if not isinstance(length, int) or length > SHORT_ROW:
        if current().has_fallback:
            raise Unsupported(f"its rows may be longer than {SHORT_ROW}")
        return Stored(current().emit(relax.op.argsort(keys.tensor, dim, dtype="int64")))

    def comes_before(at: Index, other: Index) -> ir.Expr:
        own, its = keys[at], keys[replaced(at, dim, other[0])]
        return cast(tirx.Select(other[0] < at[dim], its <= own, its < own), "int32")

    def if_placed_here(at: Index, other: Index) -> ir.Expr:
        is_here = ranks[replaced(at, dim, other[0])].equal(cast(at[dim], "int32"))
        return scalars.select(is_here, cast(other[0], "int32"), 0)

    ranks = stored("rank", reduced("sum", x.shape, [length], comes_before))
    return stored("order", reduced("sum", x.shape, [length], if_placed_here), "int64")


def _number_of_choices(node: fx.Node) -> int | None:
    """If the node's elements are positions along a short axis, as a router's choices are, its length."""
    while node.target in _COPIES or (is_view(node) and node.target is not aten.view.dtype):
        node = node.args[0]
    if (
        node.target is not operator.getitem
        or node.args[1] != 1
        or node.args[0].target is not aten.topk.default
    ):
        return None
    args = node.args[0].args
    scores, dim = args[0], args[2] if len(args) > 2 else -1
    length = scores.meta["val"].shape[dim] if scores.meta["val"].ndim else None
    return length if isinstance(length, int) and length <= _MOST_CHOICES else None


def _order_by_counting(x: Value, choices: int) -> Value:
    """The positions that sort one row of numbers below `choices`. It counts those up to each number."""
    flags = computed("at_most", [choices, *x.shape], lambda at: cast(x[at[1:]] <= at[0], "int32"))
    counts = Stored(current().emit(relax.op.cumsum(flags.tensor, 1, "int32")))

    def place(at: Index) -> list[ir.Expr]:
        own = checked(x[at], choices, is_trusted=True)
        less = tirx.max(own - 1, 0)
        later_and_less = counts[[less, x.shape[0] - 1]] - counts[[less, *at]]
        rank = counts[[own, *at]] - 1 + tirx.Select(own > 0, later_and_less, 0)
        return [checked(rank, x.shape[0], is_trusted=True)]

    return written(filled(x.shape, 0, "int64"), Write(x.shape, place, lambda at: at[0]))


def _taken(x: Value, dim: int, positions: Value) -> list[Value]:
    def element(at: Index) -> ir.Expr:
        return x[replaced(at, dim, checked(positions[at], x.shape[dim], is_trusted=True))]

    return [computed("taken", positions.shape, element), positions]


def _as_rows(x: Value, dim: int) -> tuple[Value, int]:
    return (x, dim % x.rank) if x.rank else (with_shape(x, [1]), 0)


@translates(aten.sort.default, aten.sort.stable)
def _sort(outs: list[Result], x: Value, dim: int, descending: bool, stable: Any = None) -> list[Value]:
    x, dim = _as_rows(x, dim)
    is_long = x.rank == 1 and not (isinstance(x.shape[0], int) and x.shape[0] <= SHORT_ROW)
    if is_long and not descending and (choices := _number_of_choices(outs[0].node.args[0])):
        return _taken(x, dim, _order_by_counting(x, choices))
    return _taken(x, dim, _order(x, dim, descending))


@translates(aten.topk.default)
def _top_k(_: list[Result], x: Value, k: Size, dim: int, largest: bool, _sorted: bool) -> list[Value]:
    x, dim = _as_rows(x, dim)
    if isinstance(k, int) and 0 < k <= _MOST_SELECTED and x.dtype in KEYED_TYPES and not is_one(x.shape[dim]):
        pair = current().emit(relax.op.topk(x.tensor, k, dim, largest=largest, dtype="int64"))
        return [Stored(current().emit(pair[i])) for i in (0, 1)]
    return _taken(x, dim, sliced(_order(x, dim, largest), dim, 0, k))


@translates(aten.kthvalue.default)
def _kth_value(_: list[Result], x: Value, k: Size, dim: int, _keepdim: bool) -> list[Value]:
    x, dim = _as_rows(x, dim)
    return _taken(x, dim, sliced(_order(x, dim), dim, k - 1, 1))


def _median(skips_nan: bool, outs: Any, x: Value, dim: int | None = None, _keepdim: bool = False) -> Any:
    if x.is_empty:
        raise Unsupported("an operand is empty")
    x, axis = _as_rows(with_shape(x, [count(x.shape)]), 0) if dim is None else _as_rows(x, dim)
    order = _order(x, axis)
    length = index(x.shape[axis])
    nans = stored("nans", Rows(x, axis, True).reduced("sum", lambda at: cast(scalars.is_nan(x[at]), "int64")))

    def position(at: Index) -> ir.Expr:
        numbers = length - nans[at]
        middle = tirx.max(numbers - 1, 0) // 2
        rank = middle if skips_nan else tirx.Select(numbers < length, numbers, middle)
        return order[replaced(at, axis, checked(rank, length, is_trusted=True))]

    results = _taken(x, axis, computed("median", nans.shape, position))
    return results[0] if dim is None else results


translates(aten.median.default, aten.median.dim)(functools.partial(_median, False))
translates(aten.nanmedian.default, aten.nanmedian.dim)(functools.partial(_median, True))


def _running_best(largest: bool, _: list[Result], x: Value, dim: int) -> list[Value]:
    """The best element so far, and of equal ones the last."""
    x, dim = _as_rows(x, dim)
    if not isinstance(length := x.shape[dim], int) or length > SHORT_ROW:
        raise Unsupported(f"its rows may be longer than {SHORT_ROW}")

    def backwards(at: Index, steps: Index) -> ir.Expr:
        return ordered(x[replaced(at, dim, tirx.max(at[dim] - steps[0], 0))])

    steps = position_of_best(x.shape, [length], backwards, largest)
    return _taken(x, dim, computed("best_so_far", x.shape, lambda at: at[dim] - steps[at]))


translates(aten.cummax.default)(functools.partial(_running_best, True))
translates(aten.cummin.default)(functools.partial(_running_best, False))


@translates(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search(
    out: Result, edges: Value, x: Any, out_int32: bool, right: bool, side: str | None, sorter: Value | None
) -> Value:
    """Bisects in the same steps as ATen, which also decide where a NaN goes."""
    if edges.is_empty:
        return filled(out.shape, 0, out.dtype)
    length = index(edges.shape[-1])
    dtype = common_type(out.node)
    dtype = "int32" if dtype == "bool" else dtype
    edges = edges if sorter is None else _taken(edges, edges.rank - 1, converted(sorter, "int64"))[0]

    def step(at: Index, bounds: ir.Expr, _: ir.Expr) -> ir.Expr:
        start, end = bounds & _LOW_HALF, length - (bounds >> 32)
        middle = (start + end) // 2
        edge = cast(edges[[*at[: edges.rank - 1], checked(middle, length, is_trusted=True)]], dtype)
        own = cast(broadcast_at(x, at), dtype)
        is_past = tirx.GT(edge, own) if right or side == "right" else tirx.GE(edge, own)
        halved = tirx.Select(is_past, length - middle << 32 | start, length - end << 32 | middle + 1)
        return tirx.Select(start < end, halved, bounds)

    steps = max(edges.shape[-1].bit_length(), 2) if isinstance(edges.shape[-1], int) else _SEARCH_STEPS
    bounds = iterated("bounds", out.shape, steps, index(0), step)  # how far each end has moved, in 32 bits
    return computed("search", out.shape, lambda at: cast(bounds[at] & _LOW_HALF, out.dtype))


@translates(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(out: Result, x: Any, edges: Value, **named: Any) -> Value:
    return _search(out, edges, x, **named, side=None, sorter=None)
