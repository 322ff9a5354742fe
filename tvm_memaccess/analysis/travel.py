"""Finds which threads can touch the same byte through two accesses: none, one, a warp's or a block's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..core.arch import WARP_SIZE
from .families import Family, find_families
from .kernel import ANY_GLOBAL, Access, Kernel, Loop, Pattern, Scope
from .space import Space, common_part
from .terms import Apply, Symbol, Term, apply, slack, term

_MAX_SHARED_BYTES = 1 << 20
BUDGET = 20_000  # pairs of accesses that one analysis of a kernel may enumerate
_COST_IF_APART = 0.05  # of the budget, for the quick test of whether a pair's bytes are apart
_COST_IF_NEAR = 0.2  # for a pair that fails that test
_MANY_PAIRS = 64  # from which two families are first compared as wholes

Footprint = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Timing:
    """When a second access runs, given a first.

    Attributes:
        same: Counters of the loops in one iteration of which both run.
        carried: The loop in a later iteration of which the second runs, if any.
        adjacent: That later iteration is the very next.
    """

    same: frozenset[Symbol] = frozenset()
    carried: Loop | None = None
    adjacent: bool = False

    def fixes(self, symbol: Symbol) -> bool:
        return symbol.uniform and symbol.loops <= self.same


class Travel:
    """Compares the accesses of one kernel. An answer may be wider than the truth, but never narrower.

    Once its budget is spent, any two accesses to one storage count as crossing warps.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.budget = float(BUDGET)
        self._answers: dict[Any, tuple[Scope, bool]] = {}
        self._footprints: dict[Any, Footprint] = {}
        self._meetings: dict[Any, np.ndarray] = {}
        self._reaches: dict[Pattern, int] = {}
        self._gaps: dict[Loop, Symbol] = {}
        self._moved: dict[Any, Access] = {}
        self._family_answers: dict[Any, Scope] = {}

    @cached_property
    def _families(self) -> dict[Access, Family]:
        return find_families(self.kernel)

    def scope(self, first: Access, second: Access, timing: Timing, enough: Scope = Scope.NONE) -> Scope:
        """The smallest group that holds every two threads that touch one byte through these accesses.

        The search for a narrower answer stops at `enough`.
        """
        if not self.kernel.may_alias(first.storage, second.storage):
            return Scope.NONE
        best = self.kernel.launch.widest
        if first.storage is not second.storage or first.storage is ANY_GLOBAL:
            return best
        self.budget -= _COST_IF_APART
        if self.budget < 0:
            return best
        if self._apart(first, second):
            return Scope.NONE
        least = Scope.WARP if first.collective or second.collective else Scope.NONE
        # A derived access, such as one iteration of a loop, is a family of one.
        a, b = (self._families.get(access) or Family(access.pattern, 1) for access in (first, second))
        if a.members * b.members >= _MANY_PAIRS:
            key = a.pattern, b.pattern, timing, enough, least
            if key not in self._family_answers:
                self._family_answers[key] = self._narrowest(*key)
            if self._family_answers[key] <= enough:
                return self._family_answers[key]
        return self._narrowest(first.pattern, second.pattern, timing, enough, least)

    def _narrowest(self, a: Pattern, b: Pattern, timing: Timing, enough: Scope, least: Scope) -> Scope:
        """The narrowest answer to any of the questions, but at least `least` if the patterns overlap."""
        self.budget -= _COST_IF_NEAR
        best = self.kernel.launch.widest
        for question in self._questions(a, b, timing):
            if best <= enough:
                break
            best = min(best, self._answer(*question)[0])
        return max(best, least) if best else best

    def at(self, access: Access, loop: Loop, iteration: Term) -> Access:
        """The access as one iteration of the loop makes it."""
        key = access, loop, iteration
        if key not in self._moved:
            pattern = access.pattern.substitute({loop.counter: iteration})
            self._moved[key] = access if pattern == access.pattern else replace(access, pattern=pattern)
        return self._moved[key]

    def warps_that_meet(self, first: Access, second: Access, timing: Timing) -> np.ndarray:
        """A matrix that is true wherever a warp's first access may touch a byte of another's second."""
        warps = -(-self.kernel.launch.size // WARP_SIZE)
        met = np.ones((warps, warps), bool)
        self.budget -= 1
        if first.storage is second.storage and first.storage is not ANY_GLOBAL and self.budget >= 0:
            for question in self._questions(first.pattern, second.pattern, timing):
                if question not in self._meetings:
                    self._meetings[question] = _meetings(self._space(*question), warps)
                met &= self._meetings[question]
        return met

    def is_certain(self, first: Access, second: Access, timing: Timing) -> bool:
        """Whether `scope` follows from the indices alone, with nothing assumed about data or sizes."""
        symbols = (*first.pattern.address.symbols, *second.pattern.address.symbols)
        if first.storage is not second.storage or any(symbol.expr is None for symbol in symbols):
            return False
        return self.budget < 0 or self._answer(first.pattern, second.pattern, timing.same, None)[1]

    def _apart(self, first: Access, second: Access) -> bool:
        a, b = first.pattern, second.pattern
        if a.address.hi + a.width <= b.address.lo or b.address.hi + b.width <= a.address.lo:
            return True
        return first.storage.shared and not self.reach(a) & self.reach(b)

    def reach(self, pattern: Pattern) -> int:
        """A bit for each byte of shared memory that the pattern could ever touch."""
        if pattern not in self._reaches:
            self._reaches[pattern] = -1
            if pattern.address.lo >= 0 and pattern.address.hi < _MAX_SHARED_BYTES:
                space = Space(self.kernel.launch, [replace(pattern, guards=())], lambda _: False)
                if not space.modulus:
                    starts = np.zeros(int(pattern.address.hi) + 1, bool)
                    starts[space.points(0).values(space.patterns[0].address)] = True
                    bits = int.from_bytes(np.packbits(starts, bitorder="little").tobytes(), "little")
                    reach = 0
                    for offset in range(pattern.width):
                        reach |= bits << offset
                    self._reaches[pattern] = reach
        return self._reaches[pattern]

    def _questions(self, a: Pattern, b: Pattern, timing: Timing) -> Iterator[Any]:
        """Simplified forms of the two patterns, cheapest first. Each is safe, so the best answer holds."""
        pairs: list[tuple[Pattern, Pattern, Symbol | None]] = [(a, b, None)]
        if loop := timing.carried:
            later = term(loop.counter) + 1
            if not timing.adjacent:
                later += term(self._gaps.setdefault(loop, Symbol("gap", 0, max(loop.counter.hi - 1, 0))))
            shifted = b.substitute({loop.counter: later})
            if math.isfinite(loop.counter.hi):
                in_range = apply("nonneg", Term(int(loop.counter.hi)) - later)
                shifted = replace(shifted, guards=(*shifted.guards, in_range))
            pairs.append((a, shifted, loop.counter))
        for x, y, counter in pairs:
            yield replace(x, guards=()), replace(y, guards=()), timing.same, counter
            if x.guards or y.guards:
                yield x, y, timing.same, counter
            for row_or_column in _rows_and_columns(x, y, timing):
                yield *row_or_column, timing.same, counter

    def _answer(
        self, a: Pattern, b: Pattern, same: frozenset[Symbol], counter: Symbol | None
    ) -> tuple[Scope, bool]:
        key = a, b, same, counter
        if counter and _moved_on(a, b, lambda s: s is counter or Timing(same).fixes(s)):
            return Scope.NONE, False
        if key not in self._answers:
            self.budget -= 1
            space = self._space(*key)
            self._answers[key] = self._meet(space), all(space.exact)
        return self._answers[key]

    def _space(self, a: Pattern, b: Pattern, same: frozenset[Symbol], counter: Symbol | None) -> Space:
        timing = Timing(same)
        return Space(self.kernel.launch, [a, b], lambda s: s is counter or timing.fixes(s))

    def _meet(self, space: Space) -> Scope:
        (keys_a, low_a, high_a), (keys_b, low_b, high_b) = (self._footprint(space, i) for i in (0, 1))
        _, in_a, in_b = np.intersect1d(keys_a, keys_b, assume_unique=True, return_indices=True)
        if not in_a.size:
            return Scope.NONE
        low, high = np.minimum(low_a[in_a], low_b[in_b]), np.maximum(high_a[in_a], high_b[in_b])
        if (low == high).all():
            return Scope.THREAD
        return Scope.WARP if (low // WARP_SIZE == high // WARP_SIZE).all() else Scope.BLOCK

    def _footprint(self, space: Space, i: int) -> Footprint:
        """The granules touched, and the lowest and highest thread that touches each."""
        signature = space.signature(i)
        if signature not in self._footprints:
            keys, threads = space.touched(i)
            order = np.argsort(keys, kind="stable")  # The keys come in long ascending runs.
            keys, threads = keys[order], threads[order]
            starts = np.flatnonzero(np.r_[keys.size > 0, keys[1:] != keys[:-1]])
            low, high = (extreme.reduceat(threads, starts) for extreme in (np.minimum, np.maximum))
            self._footprints[signature] = keys[starts], low, high
        return self._footprints[signature]


def _moved_on(a: Pattern, b: Pattern, fixed: Callable[[Symbol], bool]) -> bool:
    """Whether the two address ranges are disjoint once the part that they share is subtracted."""
    common = common_part([a.address, b.address], fixed)
    x, y = a.address - common, b.address - common
    return x.hi + a.width <= y.lo or y.hi + b.width <= x.lo


def _meetings(space: Space, warps: int) -> np.ndarray:
    sides = [space.touched(i) for i in (0, 1)]
    granules, which = np.unique(np.concatenate([keys for keys, _ in sides]), return_inverse=True)
    touched = np.zeros((2, warps, granules.size), np.float32)
    for i, part in enumerate(np.split(which, [sides[0][0].size])):
        touched[i, sides[i][1] // WARP_SIZE, part] = 1
    return touched[0] @ touched[1].T > 0


def _rows_and_columns(a: Pattern, b: Pattern, timing: Timing) -> list[tuple[Pattern, Pattern]]:
    """Restates `row * n + column` for a symbolic n: as the row alone, and as `column * rows + row`."""
    products = (atom for atom in a.address.parts if isinstance(atom, Apply) and atom.name == "mul")
    for product in products:
        for length in product.args:
            if all(map(timing.fixes, length.symbols)):
                x, y = (_by_row(p, length, abs(a.address.parts[product])) for p in (a, b))
                if x and y:
                    return [(x[0], y[0]), *_transposed(x, y)]
    return []


def _transposed(a: tuple[Pattern, Pattern], b: tuple[Pattern, Pattern]) -> list[tuple[Pattern, Pattern]]:
    rows = max(a[0].address.hi, b[0].address.hi) - min(a[0].address.lo, b[0].address.lo) + 1
    width = a[1].width
    if math.isinf(rows) or any(col.width != width or col.address.divisor % width for _, col in (a, b)):
        return []
    x, y = (replace(col, address=col.address * int(rows) + row.address * width) for row, col in (a, b))
    return [(x, y)]


def _by_row(pattern: Pattern, length: Term, scale: int) -> tuple[Pattern, Pattern] | None:
    """The pattern's row and column, for rows of `length * scale` bytes."""
    row, column = Term(), pattern.address
    for atom, c in pattern.address.parts.items():
        if isinstance(atom, Apply) and atom.name == "mul" and length in atom.args and c % scale == 0:
            row += (atom.args[1] if atom.args[0] == length else atom.args[0]) * (c // scale)
            column -= term(atom) * c
    whole_rows = column.where(lambda atom: term(atom) == length)
    spare = whole_rows.parts.get(length.atom, 0) // scale if length.atom else 0
    for extra in (spare, spare - 1):  # `n - 1 - j` lies in the row before the one that it names.
        inside = column - length * (extra * scale)
        if all(_nonnegative(t, pattern.guards) for t in (inside, length * scale - inside - pattern.width)):
            return Pattern(row + extra, 1, pattern.guards), replace(pattern, address=inside)
    return None


def _nonnegative(value: Term, guards: tuple[Term, ...]) -> bool:
    margins = [margin for guard in guards if (margin := slack(guard))]
    factors = ((m, value.parts.get(atom, 0) // c) for m in margins for atom, c in m.parts.items())
    return value.lo >= 0 or any(n > 0 and (value - margin * n).lo >= 0 for margin, n in factors)
