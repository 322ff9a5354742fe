"""Finds the pairs of conflicting accesses that no barrier separates, along every path of a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm import tirx

from .kernel import (
    Access,
    Barrier,
    Branch,
    Control,
    Kind,
    Loop,
    Node,
    Scope,
    Step,
    Storage,
    counters,
    ungrouped,
)
from .terms import Term
from .travel import Timing, Travel

_COST_OF_A_STATEMENT = 0.1  # Each barrier that is probed takes a walk of its own over the kernel.
_FEW = 16  # Up to so many accesses, comparing with each is quicker than finding all their bytes.


@dataclass(frozen=True)
class Hazard:
    first: Access
    second: Access
    scope: Scope
    carried: Loop | None = None

    @property
    def code(self) -> str:
        return "-after-".join("write" if access.writes else "read" for access in (self.second, self.first))

    def __str__(self) -> str:
        names = " and ".join(dict.fromkeys(access.name for access in (self.first, self.second)))
        reach = "stays in a warp" if self.scope == Scope.WARP else "may cross warps"
        edge = f", from one iteration of {self.carried.counter.name} to another" if self.carried else ""
        return f"a {self.code.replace('-', ' ')} on {names} {reach}{edge}"


def conflicts(a: Access, b: Access) -> bool:
    """Whether two accesses would need an order if they touched the same byte."""
    return (a.writes or b.writes) and not (a.commutes and a.commutes == b.commutes)


class Exposed(NamedTuple):
    access: Access
    probed: bool = False  # It is exposed through the barrier under test.


@dataclass
class Summary:
    """A statement's accesses that no barrier separates from its start (`head`) or its end (`tail`)."""

    head: list[Exposed] = field(default_factory=list)
    tail: list[Exposed] = field(default_factory=list)
    open: bool = True  # Some path runs through it and meets no barrier.
    has_probe: bool = False  # It holds the barrier under test.


Parts = list[tuple[Node, Summary]]


class _Waiting:
    """The accesses that no barrier has followed yet."""

    def __init__(self, travel: Travel, entries: Iterable[Exposed] = ()) -> None:
        self.travel = travel
        self.entries: dict[Any, Exposed] = {}
        self._writes: dict[Any, Exposed] = {}
        self._touched: defaultdict[Storage, int] = defaultdict(int)  # a bit for each byte
        self._written: defaultdict[Storage, int] = defaultdict(int)
        self._uncounted: list[Access] = []
        self.add(entries)

    def add(self, entries: Iterable[Exposed]) -> None:
        for entry in entries:
            key = _identity(entry)
            self.entries[key] = entry
            self._uncounted.append(entry.access)
            if entry.access.writes:
                self._writes[key] = entry

    def probed(self) -> _Waiting:
        return _Waiting(self.travel, _probed(self.entries.values()))

    def rivals(self, later: Access) -> Iterable[Exposed]:
        """The entries that may conflict with `later`. A byte mask keeps unrolled code from quadratic time."""
        rivals, used = (self.entries, self._touched) if later.writes else (self._writes, self._written)
        if len(rivals) <= _FEW or not later.storage.shared:
            return rivals.values()
        while self._uncounted:
            access = self._uncounted.pop()
            bits = self.travel.reach(access.pattern)
            self._touched[access.storage] |= bits
            self._written[access.storage] |= bits if access.writes else 0
        return rivals.values() if used[later.storage] & self.travel.reach(later.pattern) else ()


class Search:
    """One pass over a kernel for hazards of at least `level`.

    A hazard that is found is recorded against the latest statement before which a barrier would
    order it, and the search goes on as if the barrier were there.

    Args:
        watched: Which accesses matter.
        orders: Which of the kernel's barriers to count.
        placed: Statements that already have a barrier before them.
        probe: If given, only hazards along a path through this barrier matter. A statement stands for the
            barrier that is to go before it.
    """

    def __init__(
        self,
        travel: Travel,
        level: Scope,
        watched: Callable[[Access], bool],
        orders: Callable[[Barrier], bool],
        placed: Iterable[Node] = (),
        probe: Node | None = None,
    ) -> None:
        self.travel, self.level, self.watched, self.orders, self.probe = travel, level, watched, orders, probe
        self.placed = set(placed)
        self.found: dict[Node, Hazard] = {}
        stops = (probe, *self.placed, *travel.kernel.barriers) if probe else ()
        self._around_stops = {outer for node in stops for outer in node.ancestors}

    def run(self) -> dict[Node, Hazard]:
        if self.level <= self.travel.kernel.launch.widest:
            self._sequence(self._summaries(self.travel.kernel.root.body), [], Timing())
        return self.found

    def hazard(self, first: Access, second: Access, timing: Timing) -> Hazard | None:
        if not conflicts(first, second):
            return None
        scope = self.travel.scope(first, second, timing, enough=Scope(self.level - 1))
        return Hazard(first, second, scope, timing.carried) if scope >= self.level else None

    def _summaries(self, nodes: list[Node]) -> Parts:
        return [(node, self._summary(node)) for node in ungrouped(nodes)]

    def _exposed(self, node: Step | Control) -> list[Exposed]:
        return [Exposed(access) for access in node.accesses if self.watched(access)]

    def _open(self, exposed: list[Exposed]) -> Summary:
        head = [entry for entry in exposed if entry.access.phase != "landing"]
        return Summary(head, tail=[entry for entry in exposed if entry.access.phase != "issue"])

    def _summary(self, node: Node) -> Summary:
        if self.probe is not None:
            self.travel.budget -= _COST_OF_A_STATEMENT
        match node:
            case Control() if self.probe and node not in self._around_stops:  # Nothing in it is of interest.
                return self._open(self._exposed(node))
            case Step():
                return self._open(self._exposed(node))
            case Barrier() if node is self.probe:
                return Summary()
            case Barrier():
                return Summary(open=not self.orders(node))
            case Branch():
                return self._branch(node)
        assert isinstance(node, Loop)
        return self._loop(node)

    def _branch(self, branch: Branch) -> Summary:
        # Where threads disagree, some run the one arm and then others run the other.
        arms = [branch.body, branch.orelse] if branch.agreement >= self.level else [branch.children]
        header = self._exposed(branch.header)
        found = [self._sequence(self._summaries(arm), header, Timing(counters(branch.loops))) for arm in arms]
        return Summary(
            _distinct(header + [entry for arm in found for entry in arm.head]),
            _distinct(entry for arm in found for entry in arm.tail),
            any(arm.open for arm in found),
            any(arm.has_probe for arm in found),
        )

    def _loop(self, loop: Loop) -> Summary:
        outer = counters(loop.loops)
        header = self._exposed(loop.header)
        parts = self._summaries(loop.body)
        body = self._sequence(parts, [], Timing(outer | {loop.counter}))
        if loop.trips.hi > 1:
            # If every iteration meets a barrier, only the very next one is within reach.
            tail = _probed(body.tail) if body.has_probe and body.open else body.tail
            self._sequence(parts, tail, Timing(outer, loop, adjacent=not body.open), entering=True)
        self._sequence(parts, header, Timing(outer), entering=True)
        body = self._sequence(parts, [], None)
        if not body.open:
            body.head = self._at(body.head, loop, Term())
            if isinstance(loop.stmt, tirx.For) and loop.trips.uniform:
                body.tail = self._at(body.tail, loop, loop.trips - 1)
        elif body.has_probe:
            body.head, body.tail = _probed(body.head), _probed(body.tail)
        if loop.trips.lo < 1:  # The body may be skipped.
            return Summary(header + body.head, body.tail + header, True, body.has_probe)
        return Summary(header + body.head, body.tail, body.open, body.has_probe)

    def _at(self, entries: list[Exposed], loop: Loop, iteration: Term) -> list[Exposed]:
        return [Exposed(self.travel.at(e.access, loop, iteration), e.probed) for e in entries]

    def _sequence(
        self, parts: Parts, pending: list[Exposed], timing: Timing | None, entering: bool = False
    ) -> Summary:
        """Finds hazards between `pending` and the parts, and unless `entering` among the parts too."""
        whole = Summary()
        waiting = _Waiting(self.travel, pending)
        for node, part in parts:
            if node is self.probe:
                waiting = waiting.probed()
                whole.has_probe = True
            if timing and node not in self.placed and (hazard := self._first(waiting, part.head, timing)):
                self.found[node] = hazard
                self.placed.add(node)
            if node in self.placed:
                waiting = _Waiting(self.travel)
                whole.open = False
            if whole.open:
                whole.head += _probed(part.head) if whole.has_probe else part.head
            if not part.open:
                waiting = _Waiting(self.travel)
                whole.open = False
            if part.has_probe:
                waiting = waiting.probed()
                whole.has_probe = True
            if not entering:
                waiting.add(part.tail)
        whole.head, whole.tail = _distinct(whole.head), list(waiting.entries.values())
        return whole

    def _first(self, waiting: _Waiting, head: list[Exposed], timing: Timing) -> Hazard | None:
        if self.probe and self.found:
            return None
        for later in head:
            for earlier in waiting.rivals(later.access):
                relevant = self.probe is None or earlier.probed or later.probed
                if relevant and (hazard := self.hazard(earlier.access, later.access, timing)):
                    return hazard
        return None


def _identity(entry: Exposed) -> Any:
    access = entry.access
    return access.storage, access.kind, access.pattern, access.collective, access.commutes, entry.probed


def _distinct(entries: Iterable[Exposed]) -> list[Exposed]:
    return list({_identity(entry): entry for entry in entries}.values())


def _probed(entries: Iterable[Exposed]) -> list[Exposed]:
    return [Exposed(entry.access, True) for entry in entries]


class GlobalSearch(Search):
    """Finds hazards in global memory, which a user's barrier may be there to order."""

    def hazard(self, first: Access, second: Access, timing: Timing) -> Hazard | None:
        # An atomic can publish to other blocks what came before it, or acquire for what comes after.
        if Kind.ATOMIC in (first.kind, second.kind):
            return Hazard(first, second, self.travel.kernel.launch.widest, timing.carried)
        return super().hazard(first, second, timing)


class ExchangeSearch(Search):
    """Finds values that are certain to pass between two threads through one global buffer."""

    def hazard(self, first: Access, second: Access, timing: Timing) -> Hazard | None:
        if first.storage is not second.storage or {first.kind, second.kind} != {Kind.READ, Kind.WRITE}:
            return None
        hazard = super().hazard(first, second, timing)
        return hazard if hazard and self.travel.is_certain(first, second, timing) else None
