"""Reductions over a pair of values. One `merge` serves a thread, a block, a cluster and split kernels.

The two formulas of a pair stand next to each other, and have the same `Pair` as their `combine`.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import ir, tirx

from ..ir.arithmetic import LOG2_E, flushing_exp2, is_nan
from ..ir.build import in_register
from .computation import Formula

Values = Sequence[ir.Expr]


class Pair:
    def merge(self, a: Values, b: Values) -> Values:
        """Combines two partial results, whichever terms each covers."""
        raise NotImplementedError

    def update(self, total: Values, terms: Sequence[Values]) -> list[tirx.Stmt]:
        """Statements that merge the terms, which are in order, into the registers `total`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Extremum(Pair):
    """The largest or least value, and its index.

    Attributes:
        nan: Which NaN wins, if any. TVM's argmax "restarts": a NaN replaces the best value so far, and the
            next term replaces the NaN. `merge` then finds the last NaN, from which `step` must go on.
    """

    largest: bool
    last_wins: bool
    nan: Literal["none", "first", "last", "restarts"]

    def _improves(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        """Whether the number `b` replaces the earlier `a`."""
        a, b = (a, b) if self.largest else (b, a)
        return a <= b if self.last_wins else a < b

    def _replaces(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        """`_improves` for values that may be NaN. Unlike `or`, `|` needs no branch."""
        if "float" not in str(a.ty.dtype):
            return self._improves(a, b)
        if self.nan == "first":
            high, low = (a, b) if self.largest else (b, a)
            return tirx.Not((high > low if self.last_wins else high >= low) | is_nan(a))
        return self._improves(a, b) | (is_nan(a) & tirx.Not(is_nan(b)) if self.nan == "none" else is_nan(b))

    def merge(self, a: Values, b: Values) -> Values:
        is_later = a[1] <= b[1]
        wins_as_later = is_later & self._replaces(a[0], b[0])
        wins_as_earlier = tirx.Not(is_later) & tirx.Not(self._replaces(b[0], a[0]))
        return _chosen(wins_as_later | wins_as_earlier, a, b)

    def step(self, total: Values, term: Values) -> Values:
        """Merges the next term in order into the total, exactly as the unscheduled function does."""
        takes = self._replaces(total[0], term[0])
        restarts = self.nan == "restarts" and "float" in str(term[0].ty.dtype)
        return _chosen(takes | is_nan(total[0]) if restarts else takes, total, term)

    def update(self, total: Values, terms: Sequence[Values]) -> list[tirx.Stmt]:
        """The terms are in order, so among themselves they need no comparison of indices."""
        stmts: list[tirx.Stmt] = []
        best = [in_register(name, x, stmts) for name, x in zip(("best", "place"), terms[0], strict=True)]
        for term in terms[1:]:
            stmts += _assign_pair(best, _chosen(self._replaces(best[0], term[0]), best, term))
        return [*stmts, *_assign_pair(total, self.merge(total, best))]


def _chosen(takes: ir.Expr, a: Values, b: Values) -> Values:
    return [tirx.Select(takes, y, x) for x, y in zip(a, b, strict=True)]


@dataclass(frozen=True)
class OnlineSoftmax(Pair):
    """A maximum, and the sum of `exp(x - maximum)`. A term is `(x, 1)`, and the start must be finite."""

    def merge(self, a: Values, b: Values) -> Values:
        top = tirx.max(a[0], b[0])
        return [top, a[1] * _weight(a[0] - top) + b[1] * _weight(b[0] - top)]

    def update(self, total: Values, terms: Sequence[Values]) -> list[tirx.Stmt]:
        """Rescales the sum once for all the terms."""
        stmts: list[tirx.Stmt] = []
        top = in_register("top", functools.reduce(tirx.max, (x for x, _ in terms), total[0]), stmts)
        scaled = (count * _weight(x - top) for x, count in (total, *terms))
        return [*stmts, assign(total[1], functools.reduce(tirx.Add, scaled)), assign(total[0], top)]


def _weight(exponent: ir.Expr) -> ir.Expr:
    """The exponential, for a sum that is at least 1, in which a subnormal term would be lost anyway."""
    return flushing_exp2(exponent * LOG2_E) if exponent.ty.dtype == "float32" else tirx.exp(exponent)


def assign(target: ir.TensorLoad, value: ir.Expr) -> tirx.Stmt:
    return tirx.BufferStore(target.source, value, target.indices)


def _assign_pair(registers: Values, values: Values) -> list[tirx.Stmt]:
    """Stores a pair of values, each of which may read both registers."""
    stmts: list[tirx.Stmt] = []
    first = in_register("merged", values[0], stmts)
    return [*stmts, assign(registers[1], values[1]), assign(registers[0], first)]


def members(batch: Sequence[Formula]) -> Iterator[slice]:
    """Where each reduction's one or two formulas are in the batch."""
    start = 0
    while start < len(batch):
        end = start + (2 if isinstance(batch[start].combine, Pair) else 1)
        yield slice(start, end)
        start = end


def merged(batch: Sequence[Formula], a: Values, b: Values) -> list[ir.Expr]:
    """Combines two lists of partial results, which have one for each formula."""
    results: list[ir.Expr] = []
    for own in members(batch):
        combine = batch[own.start].combine
        results += combine.merge(a[own], b[own]) if isinstance(combine, Pair) else [combine(*a[own], *b[own])]
    return results


def updated(
    batch: Sequence[Formula], totals: Values, terms: Sequence[Values], in_order: bool = False
) -> list[tirx.Stmt]:
    """Statements that merge each list of `terms` into the registers `totals`."""
    stmts: list[tirx.Stmt] = []
    for own in members(batch):
        combine = batch[own.start].combine
        total = totals[own]
        if in_order and isinstance(combine, Extremum):
            stmts += (stmt for term in terms for stmt in _assign_pair(total, combine.step(total, term[own])))
        elif isinstance(combine, Pair):
            stmts += combine.update(total, [term[own] for term in terms])
        elif in_order:
            stmts.append(assign(total[0], functools.reduce(combine, (x[own.start] for x in terms), total[0])))
        else:
            stmts += (assign(total[0], combine(total[0], term[own.start])) for term in terms)
    return stmts
