"""Remembers who has touched each cell of a memory, and finds the accesses that nothing orders.

Each cell keeps its last ordinary store. Every other access waits in a log of its kind, until a store that
is ordered after it stands in for it or a barrier orders it before all that follows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .faults import Party, fault, first_true
from .handovers import advice_without_a_flag
from .happens_before import Order, Path, Reach
from .memory import Memory

_LOG_LIMIT = 1 << 22
_ADVICE = {
    "shared": "Put a barrier between the two.",
    "global": 'Put T.tvm_storage_sync("shared") between the two.',
}
_NO_ORDER = "Nothing can order one statement with itself: give each thread bytes of its own."


class Kind(NamedTuple):
    writes: bool = False
    reach: Reach = Reach.WEAK
    cached: bool = False  # a .nc load
    proxy: bool = False  # a read through the asynchronous proxy

    @property
    def verb(self) -> str:
        return "writes it" if self.writes else "reads it through .nc" if self.cached else "reads it"


READ, WRITE = Kind(), Kind(writes=True)


class Touches(NamedTuple):
    """Accesses to cells, as three flat arrays of one length: which cell, by whom, and when."""

    keys: Any
    actors: Any
    times: Any

    def at(self, where: Any) -> Touches:
        return Touches(*(column[where] for column in self))


class _Log:
    def __init__(self, cells: int) -> None:
        self.parts: list[Touches] = []
        self._seen, self._marked = np.zeros(cells, bool), 0
        self._size, self._limit = 0, _LOG_LIMIT

    def add(self, touches: Touches) -> None:
        self.parts.append(touches)
        self._size += len(touches.keys)
        if self._size > self._limit:  # Only an actor's latest access to a cell matters.
            all_ = self.whole()
            all_ = all_.at(np.lexsort((-all_.times, all_.actors, all_.keys)))
            self.replace(all_.at(np.r_[True, (np.diff(all_.keys) != 0) | (np.diff(all_.actors) != 0)]))
            self._limit = max(self._limit, 4 * self._size)

    def has_any(self, keys: Any) -> bool:
        for part in self.parts[self._marked :]:
            self._seen[part.keys] = True
        self._marked = len(self.parts)
        return bool(self.parts) and bool(self._seen[keys].any())

    def whole(self) -> Touches:
        return Touches(*map(np.concatenate, zip(*self.parts, strict=True)))

    def replace(self, touches: Touches | None) -> None:
        for part in self.parts[: self._marked]:
            self._seen[part.keys] = False
        self.parts = [touches] if touches and len(touches.keys) else []
        self._marked = 0
        self._size = sum(len(part.keys) for part in self.parts)


class Watcher:
    """Checks the accesses to one memory for races.

    Args:
        party: Describes an actor, given what it does and when.
        ordering: If off, only different values stored by one statement are a race.
    """

    def __init__(
        self, memory: Memory, order: Order, party: Callable[[int, str, int], Party], ordering: bool
    ) -> None:
        self.memory, self.order, self.party, self.ordering = memory, order, party, ordering
        self._logs: dict[Kind, _Log] = {}
        self._writers, self._times, self._slots = (np.zeros(memory.cells, np.int32) for _ in range(3))
        self._flying, self._by_proxy = (np.zeros(memory.cells, bool) for _ in range(2))
        self._settled = 0
        self._copying = False

    def refine(self, factor: int) -> None:
        logs = {kind: log.whole() for kind, log in self._logs.items() if log.parts}
        self._logs = {}
        for name in ("_writers", "_times", "_slots", "_by_proxy", "_flying"):
            old = getattr(self, name)
            finer = np.repeat(old, factor) if old.any() else np.zeros(old.size * factor, old.dtype)
            setattr(self, name, finer)
        for kind, (keys, *rest) in logs.items():
            finer = (keys[:, None] * factor + np.arange(factor)).ravel()
            self._log(kind).add(Touches(finer, *(np.repeat(column, factor) for column in rest)))

    def settle(self) -> None:
        """Forgets all earlier accesses, which a block barrier has ordered."""
        self._settled = self.order.tick()
        for log in self._logs.values():
            log.replace(None)

    def access(self, now: Touches, kind: Kind, at: Any, new: Any = None, proxy: bool = False) -> None:
        """Checks and records an access through the pointer `at`. `new` has the cells about to be stored."""
        if self._copying and (flying := np.flatnonzero(self._flying[now.keys])).size:
            self._in_flight(now, kind, at, flying, new)
        repeats = None
        if self.ordering and (times := self._times[now.keys]).max() > self._settled:
            last = Touches(now.keys, self._writers[now.keys], times)
            if kind == WRITE:
                repeats = self._repeats(last, now, new)
            self._compare(last, WRITE, now, kind, at, repeats)
            if repeats is not None:  # The earlier thread's store is not ordered, so it must be kept.
                self._log(WRITE).add(last.at(repeats))
        unfenced = self._unfenced(now, kind) if proxy and self.ordering else None
        if kind.reach == Reach.BLOCK:  # It may race with itself, in another block.
            self._log(kind).add(now)
        for logged, log in self._logs.items():
            coherent = min(kind.reach, logged.reach) == Reach.DEVICE
            if self.ordering and (kind.writes or logged.writes) and not coherent and log.has_any(now.keys):
                self._compare_log(log, logged, now, kind, at, repeats if logged == WRITE else None)
        if unfenced:
            self._raise_unfenced(*unfenced, kind, at)
        if kind == WRITE:
            self._store(now, at, new)
            self._by_proxy[now.keys] = proxy
        elif self.ordering and kind.reach != Reach.BLOCK:
            self._log(kind).add(now)

    def _unfenced(self, now: Touches, kind: Kind) -> tuple[Touches, Kind, Touches] | None:
        """Finds an ordinary access that no proxy fence orders before this asynchronous-proxy access."""
        path = Path.SHARED_FENCE if self.memory.scope == "shared" else Path.GLOBAL_FENCE
        times = np.where(self._by_proxy[now.keys], 0, self._times[now.keys])
        cases = [(Touches(now.keys, self._writers[now.keys], times), WRITE, now)]
        if kind.writes and READ in self._logs and self._logs[READ].has_any(now.keys):
            old = self._logs[READ].whole()
            for met, partners in self._pairs(old.keys, now.keys):
                cases.append((old.at(met), READ, now.at(partners)))
        for old, was, new in cases:
            for i in self.order.unordered(old.actors, old.times, new.actors, path=path)[:1]:
                return old.at(i), was, new.at(i)
        return None

    def _raise_unfenced(self, old: Touches, was: Kind, now: Touches, kind: Kind, at: Any) -> None:
        parties = [self.party(old.actors, was.verb, old.times), self.party(now.actors, kind.verb, now.times)]
        earlier = "store" if was.writes else "load"
        what = f"a bulk copy, tensor copy or wgmma is not ordered after an ordinary {earlier}"
        raise fault("race", what, parties, "Put a proxy fence between the two.", *self._place(now.keys, at))

    def mark_in_flight(self, keys: Any) -> None:
        self._flying[keys] = self._copying = True

    def land(self, now: Touches) -> None:
        self._flying[now.keys] = False
        self._store(now, None, None)

    def require_unchanged(self, read: Touches, at: Any, reader: str = "copy") -> None:
        """Raises if what an asynchronous copy or wgmma reads was stored to since that began."""
        if (i := first_true(self._times[read.keys] > read.times)) is not None:
            key = read.keys[i]
            parties = [
                self.party(read.actors[i], f"starts a {reader} that reads it", read.times[i]),
                self.party(self._writers[key], WRITE.verb, self._times[key]),
            ]
            operand = "the source" if reader == "copy" else "an operand"
            what = f"{operand} of a {reader} in flight is overwritten"
            advice = f"Wait for the {reader} first."
            raise fault("in-flight", what, parties, advice, *self._place(key, at))

    def _log(self, kind: Kind) -> _Log:
        if kind not in self._logs:
            self._logs[kind] = _Log(self.memory.cells)
        return self._logs[kind]

    def _repeats(self, last: Touches, now: Touches, new: Any) -> Any:
        """Marks the stores that repeat another thread's value from the same statement, and are harmless."""
        repeats = (last.times > 0) & (last.actors != now.actors)
        if repeats.any():  # This test spares most stores the comparison of values.
            repeats = repeats & (self.memory.data[now.keys] == new)
        if not repeats.any():
            return None
        site = self.order.sites[now.times[0]]
        times = [time for time in np.unique(last.times[repeats]) if self.order.sites[time] is site]
        return repeats & np.isin(last.times, times)

    def _store(self, now: Touches, at: Any, new: Any) -> None:
        positions = np.arange(len(now.keys), dtype=np.int32)
        self._slots[now.keys] = positions
        if (shared := np.flatnonzero(self._slots[now.keys] != positions)).size:
            others = self._slots[now.keys[shared]]
            rivals = now.actors[shared] != now.actors[others]
            if at and (i := first_true(rivals & (new[shared] != new[others]))) is not None:
                self._race(now.at(shared[i]), WRITE, now.at(others[i]), WRITE, at)
            self._log(WRITE).add(now.at(shared[rivals]))
        self._writers[now.keys], self._times[now.keys] = now.actors, now.times

    def _compare(self, old: Touches, was: Kind, now: Touches, kind: Kind, at: Any, harmless: Any) -> None:
        """Raises for the first unordered pair. `old` and `now` touch the same cells, position by position."""
        if kind.cached or was.cached:
            found = np.flatnonzero(old.times > 0)
        else:
            found = self.order.unordered(old.actors, old.times, now.actors, self.memory.scope == "shared")
            if kind.reach and was.reach:
                found = found[(self.order.block_of(old.actors) != self.order.block_of(now.actors))[found]]
        for i in (found if harmless is None else found[~harmless[found]])[:1]:
            self._race(old.at(i), was, now.at(i), kind, at)

    def _compare_log(self, log: _Log, was: Kind, now: Touches, kind: Kind, at: Any, harmless: Any) -> None:
        old = log.whole()
        superseded = np.zeros(len(old.keys), bool)
        for met, partners in self._pairs(old.keys, now.keys):
            excused = None if harmless is None else harmless[partners]
            self._compare(old.at(met), was, now.at(partners), kind, at, excused)
            superseded[met if excused is None else met[~excused]] = kind == WRITE
        log.replace(old.at(~superseded))

    def _pairs(self, old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
        """Yields, in batches, every pair of positions in `old` and `new` that hold the same key."""
        left, met = np.arange(len(new)), np.arange(len(old))
        while left.size and met.size:
            self._slots[old[met]] = -1
            self._slots[new[left]] = left
            met = met[self._slots[old[met]] >= 0]
            partners, left = self._slots[old[met]], left[self._slots[new[left]] != left]
            yield met, partners

    def _in_flight(self, now: Touches, kind: Kind, at: Any, flying: Any, new: Any) -> None:
        last = Touches(now.keys, self._writers[now.keys], self._times[now.keys])
        if kind == WRITE and (repeats := self._repeats(last, now, new)) is not None:
            flying = flying[~repeats[flying]]
        for i in flying[:1]:
            parties = [
                self.party(last.actors[i], "starts to copy to it", last.times[i]),
                self.party(now.actors[i], kind.verb, now.times[i]),
            ]
            what = f"a copy still in flight is {'overwritten' if kind.writes else 'read'}"
            advice = "Commit the copy, wait until its group is no longer pending, and then pass a barrier."
            if self._by_proxy[now.keys[i]] and self.memory.scope == "shared":
                advice = "Wait for the phase of its mbarrier."
            raise fault("in-flight", what, parties, advice, *self._place(now.keys[i], at))

    def _place(self, key: Any, at: Any) -> tuple[str, int]:
        return at.name, self.memory.byte_of(key) - at.start

    def _race(self, old: Touches, was: Kind, now: Touches, kind: Kind, at: Any) -> None:
        parties = [self.party(old.actors, was.verb, old.times), self.party(now.actors, kind.verb, now.times)]
        if kind.cached or was.cached:
            what = "a .nc load may be stale, since the kernel writes its bytes"
            advice = "Load them without .nc. If two arguments overlap, drop tirx.noalias."
            raise fault("stale-read", what, parties, advice, *self._place(now.keys, at))
        advice = _ADVICE[self.memory.scope]
        first, second = (int(self.order.block_of(touch.actors)) for touch in (old, now))
        if old.times == now.times:
            advice = _NO_ORDER
        elif self.memory.scope == "global" and first != second:
            weak = {
                k.writes: party.site for k, party in zip((was, kind), parties, strict=True) if not k.reach
            }
            by_flag = (
                None if was.reach or kind.reach else self.order.handovers.advice(first, old.times, second)
            )
            advice = by_flag or advice_without_a_flag(at.name, weak.get(False), weak.get(True))
        what = f"a race on {self.memory.scope} memory"
        raise fault("race", what, parties, advice, *self._place(now.keys, at))
