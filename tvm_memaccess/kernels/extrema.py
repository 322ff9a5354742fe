"""Recognises argmax and argmin, however their update is spelled.

An update that only compares and selects does the same for all values that are in the same order. So it is
known whole once it has been evaluated on one example of each order.
"""

import math
import operator
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..compute.computation import Formula, equal, ravel
from ..compute.reducers import Extremum
from ..ir.nodes import constant, loads_in, name_of

_OPERATORS = {
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.And: operator.and_,
    tirx.Or: operator.or_,
}
_ORDERS = (2, 1), (1, 2), (1, 1), (1, math.nan), (math.nan, 1), (math.nan, math.nan)  # the total, the term
_TOTAL_INDEX, _TERM_INDEX = 5, 7  # The examples' indices. They differ from every value in `_ORDERS`.
# For the last three orders, whether the total is kept. One that skips NaN never has it as its total.
_NANS = {(False, False, False): "restarts", (False, True, True): "first", (False, True, False): "last"}


def as_extremum(formulas: list[Formula], starts: list[ir.Expr]) -> list[Formula] | None:
    """The pair as a value and its index, or None if it is no argmax or argmin."""
    if len(formulas) == 2 and all(isinstance(start, tirx.IntImm | tirx.FloatImm) for start in starts):
        value, index = (replace(f, start=start) for f, start in zip(formulas, starts, strict=True))
        return _read(value, index) or _read(index, value)
    return None


def _term(formula: Formula) -> ir.Expr | None:
    """The value that the update's Select may choose in place of the running total."""
    if isinstance(update := formula.value, tirx.Select):
        for total, term in (update.true_value, update.false_value), (update.false_value, update.true_value):
            if tvm_ffi.structural_equal(total, formula.target):
                return term
    return None


def _read(value: Formula, index: Formula) -> list[Formula] | None:
    terms: list[ir.Expr] = [_term(value), _term(index)]
    first = constant(index.start)
    if any(term is None for term in terms) or first is None or first > 0 or loads_in(terms[1]):
        return None
    position = terms[1].value if isinstance(terms[1], tirx.Cast) else terms[1]
    counts = terms[1].ty.dtype in ("int32", "int64") and position.ty.dtype in ("int32", "int64")
    if not counts or not equal(position, ravel(index.reduced, position.ty.dtype), index.reduced):
        return None
    if any(load.source in {value.target.source, index.target.source} for load in loads_in(terms[0])):
        return None
    leaves = [value.target, terms[0], index.target, terms[1]]
    kept = []
    for a, b in _ORDERS:
        example = list(zip(leaves, (a, b, _TOTAL_INDEX, _TERM_INDEX), strict=True))
        try:
            best, at = (_evaluated(f.value, example) for f in (value, index))
        except LookupError:
            return None
        if str(best) != str(a if at == _TOTAL_INDEX else b):
            return None
        kept.append(at == _TOTAL_INDEX)
    nan: Any = "none" if kept[3] else _NANS.get((kept[3], kept[4], kept[5]))
    if kept[0] == kept[1] or not nan:
        return None
    combine = Extremum(kept[0], not kept[2], nan)
    return [replace(f, value=term, combine=combine) for f, term in zip((value, index), terms, strict=True)]


def _evaluated(expr: ir.Expr, leaves: list[tuple[ir.Expr, float]]) -> Any:
    """Evaluates an update. Raises LookupError unless it only selects, and compares values or indices."""
    for leaf, number in leaves:
        if tvm_ffi.structural_equal(leaf, expr):
            return number
    if isinstance(expr, tirx.Select):
        return _evaluated(expr.true_value if _evaluated(expr.condition, leaves) else expr.false_value, leaves)
    if isinstance(expr, tirx.Not):
        return not _evaluated(expr.a, leaves)
    if name_of(expr) == "tirx.isnan":
        inner = expr.args[0]
        # TVM widens a 16-bit float before it tests for NaN.
        widens = isinstance(inner, tirx.Cast) and "float" in str(inner.value.ty.dtype)
        is_leaf = any(tvm_ffi.structural_equal(leaf, inner) for leaf, _ in leaves)
        return math.isnan(_evaluated(inner.value if widens and not is_leaf else inner, leaves))
    apply = _OPERATORS[type(expr)]
    a, b = _evaluated(expr.a, leaves), _evaluated(expr.b, leaves)
    if (a in (_TOTAL_INDEX, _TERM_INDEX)) != (b in (_TOTAL_INDEX, _TERM_INDEX)):
        raise LookupError
    return apply(a, b)
