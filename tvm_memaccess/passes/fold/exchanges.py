"""Writes a folded kernel's reductions and shuffles. A step within one lane needs no shuffle."""

from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx

from ...analysis.terms import Symbol, Term, apply, evaluate, term
from ...analysis.values import to_expr
from ...core.arch import WARP_SIZE
from ...ir.build import in_register, new_buffer, shuffle, stores_at, substitute
from ...ir.combiners import commutes, is_exact
from ...ir.nodes import constant
from .layout import Layout


class Partial(NamedTuple):
    """Registers with a part of each of a reduction's results.

    Partials with equal labels, other than None, hold the same values in all lanes.
    """

    values: list[ir.Expr]
    label: object = None


class Exchanges:
    """Appends to `stmts`. `team` is the place of the thread's team among the block's `teams`."""

    def __init__(self, layout: Layout, lane: Term, team: Term, teams: int, mask: ir.Expr) -> None:
        self.layout = layout
        self.lane = lane
        self.team = team
        self.teams = teams
        self.mask = mask
        self.stmts: list[tirx.Stmt] = []

    def _held(self, name: str, values: Any) -> list[ir.Expr]:
        return [in_register(name, value, self.stmts) for value in values]

    def _received(self, values: Any, operand: Any, mode: str) -> list[ir.Expr]:
        width = min(self.layout.lanes, WARP_SIZE)
        return self._held("other", [shuffle(self.mask, value, operand, width, mode) for value in values])

    def _combined(self, combiner: Any, left: list[ir.Expr], right: list[ir.Expr]) -> list[ir.Expr]:
        operands = dict(zip([*combiner.lhs, *combiner.rhs], [*left, *right], strict=True))
        return self._held("partial", [substitute(result, operands) for result in combiner.result])

    def reduce(
        self, combiner: Any, steps: list[int], values: list[list[ir.Expr]], idle: Container[int]
    ) -> list[ir.Expr]:
        """The totals of each copy's `values`, in every lane. The `idle` copies hold equal constants."""
        layout = self.layout
        partials = {layout.first(c): Partial(x, "idle" if c in idle else None) for c, x in enumerate(values)}
        lane_bits = {bit: layout.lane_bit(bit) for bit in steps}
        if is_exact(combiner):  # Steps within a lane come first, then those between warps, then shuffles.
            steps = sorted(steps, key=lambda bit: (lane_bits[bit] > 0, lane_bits[bit] < WARP_SIZE))
        for bit in steps:
            if not (lane_bit := lane_bits.pop(bit)):
                partials = self._within_lanes(combiner, partials, bit)
            elif lane_bit >= WARP_SIZE:
                if 2 * lane_bit == layout.lanes:  # The steps between warps follow each other, from this one.
                    partials = {at: self._across_warps(combiner, x) for at, x in partials.items()}
            elif spare := next((b for b, at in lane_bits.items() if not at and _pair_up(partials, b)), None):
                partials = self._by_halves(combiner, partials, spare, lane_bit)
                lane_bits[spare] = lane_bit
            else:
                partials = {at: self._across_lanes(combiner, x, lane_bit) for at, x in partials.items()}
        totals = partials[0].values
        return totals if commutes(combiner) or layout.lanes == 1 else self._received(totals, 0, "")

    def _within_lanes(self, combiner: Any, partials: dict[int, Partial], bit: int) -> dict[int, Partial]:
        result = {}
        for at, left in partials.items():
            if at & bit:
                continue
            result[at] = left
            if right := partials.get(at | bit):
                label = left.label and right.label and (left.label, right.label)
                result[at] = Partial(self._combined(combiner, left.values, right.values), label)
        return result

    def _across_lanes(self, combiner: Any, own: Partial, lane_bit: int) -> Partial:
        """Unless the combiner commutes, only the lanes without that bit get the schedule's value."""
        other = own.values if own.label else self._received(own.values, lane_bit, "xor")
        return Partial(self._combined(combiner, own.values, other), own.label and (own.label, own.label))

    def _by_halves(
        self, combiner: Any, partials: dict[int, Partial], spare: int, lane_bit: int
    ) -> dict[int, Partial]:
        """Takes a step between lanes for two copies with one shuffle: each lane finishes one of them.

        The copies differ in the bit `spare`. From then on, the lanes' bit stands for that one.
        """
        is_upper = (to_expr(self.lane) & lane_bit) > 0
        result = {}
        for at, low in partials.items():
            if at & spare:
                continue
            if low.label:
                result[at] = self._across_lanes(combiner, low, lane_bit)
                continue
            high = partials[at | spare].values
            got = self._received(_selected(is_upper, low.values, high), lane_bit, "xor")
            if commutes(combiner):
                left, right = self._held("kept", _selected(is_upper, high, low.values)), got
            else:
                left = self._held("left", _selected(is_upper, got, low.values))
                right = self._held("right", _selected(is_upper, high, got))
            result[at] = Partial(self._combined(combiner, left, right))
        return result

    def _across_warps(self, combiner: Any, own: Partial) -> Partial:
        """Takes all the steps between warps, with one exchange through shared memory."""
        lanes = self.layout.lanes
        shared = [new_buffer("partials", self.teams * lanes, x.ty.dtype, "shared") for x in own.values]
        self.stmts += map(tirx.AllocBuffer, shared)
        self.stmts += stores_at(shared, to_expr(self.team * lanes + self.lane), own.values)
        first = self.team * lanes + apply("mod", self.lane, Term(WARP_SIZE))
        places = (to_expr(first + start) for start in range(0, lanes, WARP_SIZE))
        parts = [self._held("other", [buffer[place] for buffer in shared]) for place in places]
        while half := len(parts) // 2:
            parts = [self._combined(combiner, parts[i], parts[i + half]) for i in range(half)]
        return Partial(parts[0])

    def shuffle(self, values: list[ir.Expr], operands: list[ir.Expr], width: int, mode: str) -> list[ir.Expr]:
        """What each copy gets from a shuffle that was written for the threads that it stands for."""
        return [self._fetched(copy, values, operand, width, mode) for copy, operand in enumerate(operands)]

    def _fetched(self, copy: int, values: list[ir.Expr], operand: ir.Expr, width: int, mode: str) -> ir.Expr:
        layout = self.layout
        lanes = np.arange(layout.lanes)[:, None]
        lane = Symbol("lane", 0, layout.lanes - 1, expr=to_expr(self.lane))
        number = constant(operand)
        unknown = Symbol("operand", 0, WARP_SIZE - 1, expr=operand.astype("int32") & (WARP_SIZE - 1))
        distance = term(unknown) if number is None else Term(number % WARP_SIZE)
        source = _source(layout.member(copy, term(lane)), distance, width, mode)
        place, rest = (apply(name, source, Term(layout.run)) for name in ("mod", "div"))
        source_lane, turn = (apply(name, rest, Term(layout.lanes)) for name in ("mod", "div"))
        source_copy = turn * layout.run + place
        everywhere = {lane: lanes, unknown: np.arange(WARP_SIZE)}
        stays = (evaluate(source_lane, everywhere) == lanes).all()
        candidates = [int(each) for each in np.unique(evaluate(source_copy, everywhere))]
        got = [values[each] for each in candidates]
        got = got if stays else self._received(got, to_expr(apply("mod", source_lane, Term(WARP_SIZE))), "")
        result = got[0]
        for candidate, value in zip(candidates[1:], got[1:], strict=True):
            result = tirx.Select(to_expr(source_copy).equal(candidate), value, result)
        return in_register("shuffled", result, self.stmts)


def _selected(condition: ir.Expr, then: list[ir.Expr], orelse: list[ir.Expr]) -> list[ir.Expr]:
    return [tirx.Select(condition, a, b) for a, b in zip(then, orelse, strict=True)]


def _pair_up(partials: dict[int, Partial], bit: int) -> bool:
    return all(at ^ bit in partials and partials[at ^ bit].label == own.label for at, own in partials.items())


def _source(thread: Term, operand: Term, width: int, mode: str) -> Term:
    """The thread from which a shuffle reads."""
    place = apply("mod", thread, Term(width))
    if mode == "lane":
        return thread - place + apply("mod", operand, Term(width))
    if mode == "up":
        return apply("select", apply("nonneg", place - operand), thread - operand, thread)
    source = thread + operand if mode == "down" else apply("xor", thread, operand)
    return apply("select", apply("nonneg", thread - place + (width - 1) - source), source, thread)
