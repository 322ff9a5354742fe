"""A finite model of a few access patterns, small enough to try every thread and iteration.

Every simplification here only adds situations, so a conflict that the model lacks cannot happen.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.arch import WARP_SIZE
from .kernel import Launch, Pattern, Scope
from .terms import Apply, Atom, Symbol, Term, apply, drift, evaluate, slack, substitute, symbols_of, term

MAX_POINTS = 1 << 20
_ADDRESS_BITS = 40
_ENDLESS = range(1 << 62)


class Space:
    """The threads, iterations and addresses of some patterns, cut down until they can be enumerated.

    Symbols for which `fixed` holds have one value in all the patterns; the others vary freely in each.

    Attributes:
        patterns: The patterns in finite form, less the part of the address that they have in common.
        joint: The fixed symbols that more than one of them still uses, which is enough to ask whether
            they ever meet. To ask whether they always do, `all_joint` adds those that only one uses.
        modulus: If not 0, addresses are known only modulo this.
        exact: For each pattern, whether it touches no more here than it really does.
    """

    def __init__(
        self,
        launch: Launch,
        patterns: Sequence[Pattern],
        fixed: Callable[[Symbol], bool],
        all_joint: bool = False,
    ) -> None:
        self.launch = launch
        self._sharers = 1 if all_joint else 2
        everything = symbols_of(t for p in patterns for t in (p.address, *p.guards))
        self._fixed = {symbol for symbol in everything if fixed(symbol)}
        common = common_part([pattern.address for pattern in patterns], self._fixed.__contains__)
        self.patterns = [Pattern(p.address - common, p.width, ()) for p in patterns]
        self.modulus = 0
        self.exact = [True] * len(patterns)
        while self._measure() > MAX_POINTS and (free := self.domains.keys() - set(launch.threads)):
            self._blur(max((s for s in self.domains if s in free), key=lambda s: len(self.domains[s])))
        self._add_guards(patterns)

    def _is_fixed(self, atom: Atom | Term) -> bool:
        return self._fixed.issuperset(atom.symbols)

    def _measure(self) -> int:
        """Choose each symbol's domain, and count the points of the largest pattern."""
        terms = [(p.address, *p.guards) for p in self.patterns]
        used = [symbols_of(group) for group in terms]
        self.domains = self.launch.domains
        for symbol in symbols_of(s for group in used for s in group):
            if symbol not in self.domains:
                self.domains[symbol] = domain_of(symbol, [t for group in terms for t in group])
        shared = (s for s in self.domains if sum(s in symbols for symbols in used) >= self._sharers)
        self.joint = tuple(symbol for symbol in shared if symbol in self._fixed)
        self._axes = [tuple(dict.fromkeys((*self.joint, *self.launch.threads, *own))) for own in used]
        origin = self.patterns[0].address.const
        steps = (math.gcd(p.width, (p.address - origin).divisor) for p in self.patterns)
        self.granule = math.gcd(self.modulus, *steps)
        sizes = (math.prod(len(self.domains[s]) for s in axes) for axes in self._axes)
        return max(size * p.width // self.granule for size, p in zip(sizes, self.patterns, strict=True))

    def _blur(self, symbol: Symbol) -> None:
        """Stop enumerating `symbol`: keep only the range, or else the stride, of what depends on it."""
        stand_ins: dict[Atom, Term] = {}

        def stand_in(atom: Atom) -> None:
            if isinstance(atom, Apply) and symbol in atom.symbols and atom not in stand_ins:
                for inner in (part for arg in atom.args for part in arg.parts):
                    stand_in(inner)
                rest = substitute(term(atom), stand_ins)
                if symbol in rest.symbols and atom.hi - atom.lo + 1 < min(len(self.domains[symbol]), 4096):
                    stand_ins[atom] = term(new := Symbol("blurred", atom.lo, atom.hi))
                    self._fixed.update([new] if self._is_fixed(atom) else [])

        for i, pattern in enumerate(self.patterns):
            if symbol in pattern.address.symbols:
                for atom in pattern.address.parts:
                    stand_in(atom)
                address = substitute(pattern.address, stand_ins)
                lost = address.where(lambda atom: symbol in atom.symbols)
                self.modulus = math.gcd(self.modulus, lost.divisor)
                self.patterns[i], self.exact[i] = replace(pattern, address=address - lost), False

    def _add_guards(self, patterns: Sequence[Pattern]) -> None:
        # A fixed guard that all the patterns share switches them on and off together.
        moot = {g for g in patterns[0].guards if self._is_fixed(g) and all(g in p.guards for p in patterns)}
        guards = [(i, guard) for i, p in enumerate(patterns) for guard in p.guards if guard not in moot]
        narrowed = self._narrow_bounds([guard for _, guard in guards])
        for i, guard in guards:
            before = self.patterns[i]
            self.patterns[i] = replace(before, guards=(*before.guards, narrowed.get(guard, guard)))
            if self._measure() > MAX_POINTS:
                self.patterns[i], self.exact[i] = before, False
                self._measure()

    def _narrow_bounds(self, guards: list[Term]) -> dict[Term, Term]:
        """In `block * 128 + t < n`, only 130 values of `n - block * 128` differ in effect: try those."""
        uses: dict[Term, list[tuple[Term, int, Term]]] = {}
        for guard in guards:
            margin = slack(guard)
            base = margin.where(self._is_fixed) if margin else Term()
            enumerated = all(s in self.domains and s.hi - s.lo < len(self.domains[s]) for s in base.symbols)
            if margin and not enumerated and math.isfinite((rest := margin - base).hi - rest.lo):
                scale = -base.divisor if base.exact_div(-base.divisor) in uses else base.divisor
                uses.setdefault(base.exact_div(scale), []).append((guard, scale, rest))
        narrowed: dict[Term, Term] = {}
        for base, found in uses.items():
            edges = [-int(end) // scale for _, scale, rest in found for end in (rest.lo, rest.hi)]
            lo, hi = (min(max(edge, base.lo), base.hi) for edge in (min(edges) - 1, max(edges) + 1))
            self._fixed.add(bound := Symbol("bound", lo, hi))
            narrowed |= {guard: apply("nonneg", term(bound) * scale + rest) for guard, scale, rest in found}
        return narrowed

    def signature(self, i: int) -> tuple[Any, ...]:
        """A hashable value that is equal for two patterns only if their points are."""
        axes = tuple((s, self.domains[s]) for s in self._axes[i])
        return self.patterns[i], axes, self.joint, self.modulus, self.granule

    def points(self, i: int) -> Points:
        return Points({s: self.domains[s] for s in self._axes[i]})

    def keys(self, i: int, points: Points) -> Any:
        """A key for each point's first granule. Keys are equal for the same granule and joint symbols."""
        origin = self.patterns[0].address.const % self.granule
        address = points.values(self.patterns[i].address - origin) // self.granule
        if self.modulus:
            address = address % (self.modulus // self.granule)
        situation = np.int64(0)
        for symbol in self.joint:
            domain = self.domains[symbol]
            situation = situation * len(domain) + points.values(term(symbol) - domain.start)
        return (situation << (_ADDRESS_BITS + 1)) + address

    def touched(self, i: int) -> tuple[Any, Any]:
        """(key, thread) for every granule that a thread touches."""
        pattern, points = self.patterns[i], self.points(i)
        active = points.active(pattern.guards)
        keys, threads = self.keys(i, points)[active], points.values(self.launch.thread)[active]
        offsets = np.arange(pattern.width // self.granule)
        if self.modulus:
            address = keys[:, None] & ((1 << _ADDRESS_BITS) - 1)
            offsets = (address + offsets) % (self.modulus // self.granule) - address
        return (keys[:, None] + offsets).ravel(), np.repeat(threads, pattern.width // self.granule)


class Points:
    """Every combination of some symbols' values, as NumPy arrays with one axis for each symbol."""

    def __init__(self, domains: dict[Symbol, range]) -> None:
        self.domains = domains
        varying = [s for s, domain in domains.items() if len(domain) > 1]
        self.shape = tuple(len(domains[s]) for s in varying) or (1,)
        self._values: dict[Symbol, Any] = {s: np.int64(domain.start) for s, domain in domains.items()}
        self._values |= zip(varying, np.ix_(*(np.array(domains[s]) for s in varying)), strict=True)

    def values(self, value: Term) -> Any:
        return np.broadcast_to(evaluate(value, self._values), self.shape)

    def active(self, guards: Sequence[Term]) -> Any:
        active = np.ones(self.shape, bool)
        for guard in guards:
            active &= self.values(guard) != 0
        return active


def common_part(addresses: Sequence[Term], fixed: Callable[[Symbol], bool]) -> Term:
    """The parts that all the addresses share, and that depend only on fixed symbols."""
    first, *others = addresses
    shared = first.where(lambda atom: all(other.parts.get(atom) == first.parts[atom] for other in others))
    return shared.where(lambda atom: all(map(fixed, atom.symbols)))


def domain_of(symbol: Symbol, terms: list[Term]) -> range:
    """All the symbol's values, or one period of them if every term repeats."""
    size, period = symbol.hi - symbol.lo + 1, 1
    for found in (drift(value, symbol) for value in terms):
        if found is None or found[1]:
            break
        period = math.lcm(period, found[0])
    else:
        size = min(size, period)
    start = int(symbol.lo) if math.isfinite(symbol.lo) else 0
    return range(start, start + int(size)) if size < len(_ENDLESS) else _ENDLESS


def agreement(launch: Launch, value: Term) -> Scope:
    """The largest group of threads in which all are sure to see one value."""
    if value.uniform or launch.size == 1:
        return Scope.BLOCK
    if not _same_in_warp(launch, value.where(_varies)):
        return Scope.THREAD
    return Scope.WARP if launch.size > WARP_SIZE else Scope.BLOCK


def _varies(atom: Atom) -> bool:
    return not term(atom).uniform


@functools.lru_cache(256)  # Unrolled conditions differ only in what `_varies` leaves out.
def _same_in_warp(launch: Launch, value: Term) -> bool:
    if any(not s.uniform and s not in launch.threads for s in value.symbols):
        return False
    domains = {s: domain_of(s, [value]) for s in value.symbols} | launch.domains
    if math.prod(map(len, domains.values())) > MAX_POINTS:
        inner = (arg for a in value.parts for arg in (a.args if isinstance(a, Apply) else (term(a),)))
        return all(arg != value and _same_in_warp(launch, arg.where(_varies)) for arg in inner)
    leader = axes_of(launch, apply("div", launch.thread, Term(WARP_SIZE)) * WARP_SIZE)
    leaders_value = substitute(value, leader)
    ends = {s: domain[:: max(len(domain) - 1, 1)] for s, domain in domains.items()} | launch.domains
    tries = map(Points, (ends, domains))  # Most values that differ do so at an end, which is quick to see.
    return all((points.values(value) == points.values(leaders_value)).all() for points in tries)


def axes_of(launch: Launch, thread: Term) -> dict[Symbol, Term]:
    """threadIdx.x, y and z of the thread with a flat index."""
    axes = {}
    for axis in launch.threads:
        extent = Term(axis.count)
        axes[axis], thread = apply("mod", thread, extent), apply("div", thread, extent)
    return axes
