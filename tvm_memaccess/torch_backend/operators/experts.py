"""Grouped matmuls, in which each segment of the rows has a matrix of its own. The ends stay on the GPU."""

from typing import Any

from tvm import ir, tirx

from ...compute.computation import SEGMENTS
from .. import scalars
from ..reducing import reduced, stored
from ..scalars import Unsupported, cast, index, widened
from ..table import Result, aten, translates
from ..values import Index, Value, computed, is_one
from .indexing import checked

_EXPERTS_FOR_A_ROW = 4  # With so few rows they seldom share an expert, and each reads its own.


@translates(aten._grouped_mm.default)
def _grouped_product(
    out: Result, a: Value, b: Value, ends: Value | None, bias: Value | None, _: Any
) -> Value:
    """PyTorch leaves the rows after the last end undefined. Here they belong to the last segment."""
    if ends is None or bias is not None or (a.rank, b.rank) != (2, 3):
        raise Unsupported("only rows in segments are ours, with no bias")
    count, dtype = b.shape[0], widened(a.dtype)
    if not isinstance(count, int) or a.is_empty or b.is_empty:
        raise Unsupported("its number of matrices is symbolic, or an operand is empty")
    rows, depth = a.shape

    def term(at: Index, number: Any, k: ir.Expr) -> ir.Expr:
        return tirx.Mul(cast(a[[at[0], k]], dtype), cast(b[[number, k, at[1]]], dtype))

    def end(number: ir.Expr) -> ir.Expr:
        given = tirx.max(tirx.min(index(ends[[number]]), index(rows)), 0)
        return tirx.Select(number < count - 1, given, index(rows))

    def in_its_segment(at: Index, along: Index) -> ir.Expr:
        number, k = along
        start = tirx.if_then_else(number > 0, end(tirx.max(number - 1, 0)), index(0))
        is_own = tirx.And(tirx.LE(start, at[0]), tirx.LT(at[0], end(number)))
        return tirx.if_then_else(is_own, term(at, number, k), scalars.number(0, dtype))

    def is_past(at: Index, number: Index) -> ir.Expr:
        return cast(end(number[0]) <= at[0], "int32")

    has_few_rows = isinstance(rows, int) and rows <= max(count // _EXPERTS_FOR_A_ROW, 2)
    if is_one(count) or has_few_rows:
        numbers = stored("segment", reduced("sum", [rows], [count], is_past))

        def with_its_own(at: Index, k: Index) -> ir.Expr:
            return term(at, checked(numbers[at[:1]], count, is_trusted=True), k[0])

        return stored("grouped", reduced("sum", out.shape, [depth], with_its_own))
    return stored("grouped", reduced("sum", out.shape, [count, depth], in_its_segment, SEGMENTS))


@translates("transformers.grouped_mm_fallback.default")
def _with_zeros_after(out: Result, a: Value, b: Value, ends: Value) -> Value:
    """What `transformers` calls for other types than bfloat16. It would read the ends on the host."""
    product = _grouped_product(out, a, b, ends, None, None)
    last, zero = index(ends[[b.shape[0] - 1]]), scalars.number(0, out.dtype)
    return computed(
        "kept", out.shape, lambda at: tirx.Select(at[0] < last, cast(product[at], out.dtype), zero)
    )
