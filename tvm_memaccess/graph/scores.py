"""Reads what stands between a dot product and its softmax: a scale, masks, and anything else."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tvm
from tvm import ir, tirx

from ..compute.axes import stride_of
from ..compute.computation import Axes, analyzer_over
from ..ir.build import mapped, substitute
from ..ir.nodes import HALVES, joined_by, loads_in, nodes_in
from ..kernels.attention.problem import HIDDEN, RAW, AttentionAxes

Band = tuple[ir.Expr | None, ir.Expr | None]  # the least and the largest `key - query` kept, if bounded
_AS_GOOD_AS_INFINITE = -1e30  # beside any score that is not masked
_LEAST_HALF = -65504.0  # PyTorch gives cuDNN this fill for a mask of booleans.
_MASKED = -256.0  # Below this, a score counts as masked.
_ARITHMETIC = tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Max, tirx.Min
_OPPOSITES = {tirx.LT: tirx.GE, tirx.LE: tirx.GT, tirx.GT: tirx.LE, tirx.GE: tirx.LT}


def in_float32(expr: ir.Expr) -> ir.Expr:
    """The same arithmetic, with no rounding to a narrower type."""
    if isinstance(expr, tirx.Cast) and "float" in expr.value.ty.dtype:
        return in_float32(expr.value)
    if isinstance(expr, _ARITHMETIC):
        return type(expr)(in_float32(expr.a), in_float32(expr.b))
    if isinstance(expr, tirx.Select):
        return tirx.Select(expr.condition, in_float32(expr.true_value), in_float32(expr.false_value))
    if isinstance(expr, ir.Call):
        return ir.Call(expr.op, list(map(in_float32, expr.args)), ret_ty="float32")
    return tirx.const(expr.value, "float32") if isinstance(expr, tirx.FloatImm) else expr.astype("float32")


def rounded_if_masked(score: ir.Expr, source: ir.Expr) -> ir.Expr:
    """Where the source adds masks in 16 bits, a masked score is rounded as it is there.

    The fill then swallows the product, which decides a row that has no other keys, and two fills overflow.
    """
    sums = (x for x in nodes_in(source, tirx.Add, tirx.Sub) if x.ty.dtype in HALVES)
    dtype = next((x.ty.dtype for x in sums if nodes_in(x, ir.TensorLoad, tirx.Select)), None)
    if dtype is None:
        return score
    return tirx.Select(score < _MASKED, score.astype(dtype).astype("float32"), score)


def number_in(expr: ir.Expr) -> float | None:
    if isinstance(expr, tirx.FloatImm | tirx.IntImm):
        return float(expr.value)
    return number_in(expr.value) if isinstance(expr, tirx.Cast) and "float" in expr.ty.dtype else None


def without_factor(expr: ir.Expr) -> tuple[ir.Expr, float]:
    """The expression without its constant factors and its casts between floats, and the product of those."""
    if isinstance(expr, tirx.Cast) and "float" in expr.value.ty.dtype and "float" in expr.ty.dtype:
        return without_factor(expr.value)
    if isinstance(expr, tirx.Mul | tirx.Div) and (number := number_in(expr.b)) and math.isfinite(number):
        inner, factor = without_factor(expr.a)
        return inner, factor * number if isinstance(expr, tirx.Mul) else factor / number
    if isinstance(expr, tirx.Mul) and (number := number_in(expr.a)) and math.isfinite(number):
        inner, factor = without_factor(expr.b)
        return inner, factor * number
    return expr, 1.0


def intersection(a: Band, b: Band) -> Band:
    def tighter(choose: Callable[..., ir.Expr], x: ir.Expr | None, y: ir.Expr | None) -> ir.Expr | None:
        if x is None:
            return y
        return x if y is None else choose(x, y)

    return tighter(tirx.max, a[0], b[0]), tighter(tirx.min, a[1], b[1])


def with_band(score: ir.Expr, axes: AttentionAxes, is_square: bool) -> tuple[ir.Expr, Band]:
    """The score without those of its masks that only bound `key - query`, and their bounds."""
    rest, band = _without_masks(score, axes, is_square)
    if loads_in(rest) or nodes_in(rest, tirx.Select):  # These may put a row's kept keys below a finite fill.
        return _without_masks(score, axes, False)
    if not _has_diagonal(band):  # One mask may hide just the keys that another keeps.
        return _without_masks(score, axes, False)
    return rest, band


class DataMask(NamedTuple):
    """A mask that reads data: within `band`, a key has `score` if it is `kept`, and otherwise `hidden`."""

    score: ir.Expr
    band: Band
    kept: ir.Expr
    hidden: ir.Expr


def data_mask(score: ir.Expr, band: Band, axes: AttentionAxes, sizes: Axes) -> DataMask | None:
    """Takes from the score its masks of minus infinity, or else its only mask, if they read data."""
    rest = score
    limits = band
    tests = []
    while (found := _mask_in(rest)) and found[2] == -math.inf and RAW not in set(nodes_in(found[1], ir.Var)):
        rest = found[0]
        for test in joined_by(tirx.And, _normalised(found[1])):
            if own := _band_kept_by(test, axes):
                limits = intersection(limits, own)
            elif _may_fail(test, sizes):
                tests.append(test)
    if loads_in(tests):
        return DataMask(rest, limits, tirx.all(*tests), HIDDEN)
    return _with_a_finite_fill(score, band, axes, sizes)


def _with_a_finite_fill(score: ir.Expr, band: Band, axes: AttentionAxes, sizes: Axes) -> DataMask | None:
    """Such a fill decides a row that keeps no key. To tell those rows, `kept` also tests the band."""
    if not (found := _mask_in(score, _LEAST_HALF)):
        return None
    rest, kept, fill = found
    is_plain = not nodes_in(rest, ir.TensorLoad, tirx.Select) and {RAW}.issuperset(nodes_in(rest, ir.Var))
    if not is_plain or not loads_in(kept) or RAW in set(nodes_in(kept, ir.Var)):
        return None

    def filled(choice: tirx.Select) -> ir.Expr:
        return next((x for x in (choice.true_value, choice.false_value) if number_in(x) == fill), choice)

    tests = [test for test in joined_by(tirx.And, _normalised(kept)) if _may_fail(test, sizes)]
    low, high = band
    if low is not None:
        tests.append(axes.key - axes.query >= low)
    if high is not None:
        tests.append(axes.key - axes.query <= high)
    return DataMask(rest, band, tirx.all(*tests), mapped(score, (tirx.Select, filled)))


def _may_fail(test: ir.Expr, sizes: Axes) -> bool:
    return bool(loads_in(test)) or not analyzer_over(sizes).can_prove(test)


def _has_diagonal(band: Band) -> bool:
    pairs = zip(band, (-1, 1), strict=True)
    return all(n is None or tvm.sym.Analyzer().can_prove(n * sign >= 0) for n, sign in pairs)


def _without_masks(score: ir.Expr, axes: AttentionAxes, is_square: bool) -> tuple[ir.Expr, Band]:
    """Moves masks from the score into a band. A finite fill needs `is_square`, and a kept diagonal."""
    band: Band = None, None
    while found := _mask_in(score):
        rest, kept, fill = found
        limits = _band_kept_by(_normalised(kept), axes)
        has_diagonal = limits and is_square and _has_diagonal(limits)
        # A finite fill decides a row that has nothing else.
        if not limits or not (fill == -math.inf or has_diagonal):
            break
        score = rest
        band = intersection(band, limits)
    return score, band


def _mask_in(score: ir.Expr, most: float = _AS_GOOD_AS_INFINITE) -> tuple[ir.Expr, ir.Expr, float] | None:
    """Finds a mask. Returns the score without it, the condition for keeping a key, and the fill value."""
    if isinstance(score, tirx.Add):
        for rest, other in ((score.a, score.b), (score.b, score.a)):
            if found := _mask_in(other, most):
                return rest if number_in(found[0]) == 0 else rest + found[0], *found[1:]
    if isinstance(score, tirx.Select):
        arms = (
            (score.true_value, score.false_value, score.condition),
            (score.false_value, score.true_value, tirx.Not(score.condition)),
        )
        for rest, other, kept in arms:
            if (fill := number_in(other) or 0) <= most:
                return rest, kept, fill
    return None


def _normalised(test: ir.Expr, holds: bool = True) -> ir.Expr:
    """Normalises a mask's condition, negated if `holds` is false.

    It pushes `not` inward, and removes casts from bool to a number and back.
    """
    if isinstance(test, tirx.Not):
        return _normalised(test.a, not holds)
    if isinstance(test, tirx.And | tirx.Or):
        join = tirx.all if isinstance(test, tirx.And) == holds else tirx.any
        return join(_normalised(test.a, holds), _normalised(test.b, holds))
    if isinstance(test, tirx.Cast) and (test.value.ty.dtype == "bool" or isinstance(test.value, tirx.Select)):
        return _normalised(test.value, holds)
    compares_with_zero = isinstance(test, tirx.EQ | tirx.NE) and number_in(test.b) == 0
    if compares_with_zero and isinstance(test.a, tirx.Select | tirx.Cast):
        return _normalised(test.a, holds == isinstance(test, tirx.NE))
    if isinstance(test, tirx.Select) and number_in(test.false_value) == 0:
        return _normalised(tirx.And(test.condition, _normalised(test.true_value)), holds)
    if (number := number_in(test)) is not None:
        return tirx.const(bool(number) == holds)
    if type(test) in _OPPOSITES and "int" in test.a.ty.dtype:
        return test if holds else _OPPOSITES[type(test)](test.a, test.b)
    return test.astype("bool") if holds else tirx.Not(test.astype("bool"))


def _band_kept_by(test: ir.Expr, axes: AttentionAxes) -> Band | None:
    if isinstance(test, tirx.And):
        a, b = _band_kept_by(test.a, axes), _band_kept_by(test.b, axes)
        return intersection(a, b) if a and b else None
    if number_in(test):
        return None, None
    if type(test) not in _OPPOSITES or test.a.ty.dtype != "int64" or loads_in(test):
        return None
    small, large = (test.a, test.b) if isinstance(test, tirx.LT | tirx.LE) else (test.b, test.a)
    margin = large - small - int(isinstance(test, tirx.LT | tirx.GT))
    sign = stride_of(margin, axes.key)
    rest = tvm.sym.Analyzer().simplify(substitute(margin, {axes.key: axes.query}))
    if sign not in (1, -1) or not set(axes).isdisjoint(nodes_in(rest, ir.Var)):
        return None
    return (-rest, None) if sign == 1 else (None, rest)
