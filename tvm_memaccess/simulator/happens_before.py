"""Which accesses of one launch happen before which, in every execution that CUDA allows."""

from __future__ import annotations

from collections.abc import Hashable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from .clocks import EVERY_LANE, SOME_LANE, Clock, Ledger, joined
from .faults import Site
from .handovers import Handovers


class Reach(IntEnum):
    """Among which threads an access is coherent. An ordinary access is among none."""

    WEAK = 0
    BLOCK = 1
    DEVICE = 2

    @staticmethod
    def of(scope: str) -> Reach:
        return Reach.BLOCK if scope in ("cta", "cluster") else Reach.DEVICE


_REACHES = (Reach.BLOCK, Reach.DEVICE)


class Path(IntEnum):
    """What must lie between two accesses: any order, or one through a proxy fence for that state space."""

    ANY = 0
    SHARED_FENCE = 1
    GLOBAL_FENCE = 2


class Arrival(NamedTuple):
    """A warp's arrival at a barrier, with all that is ordered before it."""

    warp: int
    time: int
    known: Any
    clocks: list[Clock | None]


class Order:
    """The happens-before relation of one launch.

    Attributes:
        sites: The statement of each event. An event's number is its time, and 0 is "never".
        known: For each warp, each `Path` and each warp of its cluster, a time before which all that the
            second did happens before what the first does next. `column` gives the second's place.
        cluster_known: For each block, the same for all that its cluster did in shared memory.
        agents: For each block, how many mbarriers it may have. Each counts as a further warp, to which the
            copies that it awaits belong. They are numbered after all real warps.
        starters: For each of those, an actor that started one of its copies.
    """

    def __init__(self, blocks: int, warps: int, cluster: int = 1, agents: int = 0) -> None:
        self.warps, self.agents = warps, agents  # in one block
        self.real = blocks * warps
        self.sites: list[Site | None] = [None]
        self.starters: dict[int, int] = {}
        near = cluster if agents else 1
        real, others = np.arange(self.real), np.arange(blocks * agents)
        self.column = np.r_[real % (near * warps), near * warps + others % max(near * agents, 1)]
        self._group = np.r_[real // (near * warps), others // max(near * agents, 1)]
        self.known = np.zeros((self.real, len(Path) if agents else 1, near * (warps + agents)), np.int32)
        self.cluster_known = np.zeros(blocks, np.int32)
        self.handovers = Handovers()
        self._learned = Ledger()
        self._fenced = {reach: Ledger() for reach in _REACHES}  # released by the next coherent store
        self._observed = {reach: Ledger() for reach in _REACHES}  # acquired by the next fence
        self._ledgers = [self._learned, *self._fenced.values(), *self._observed.values()]
        self._released: dict[Hashable, dict[int | None, Clock | None]] = {}  # by block; None for all

    def tick(self, site: Site | None = None) -> int:
        self.sites.append(site)
        return len(self.sites) - 1

    def block_of(self, actors: Any) -> Any:
        return (actors >> 6) // self.warps

    def unordered(
        self, earlier: Any, times: Any, later: Any, in_shared: bool = False, path: Path = Path.ANY
    ) -> Any:
        """The positions at which `earlier`'s access at `times` is not ordered before `later`'s access now."""
        at = np.flatnonzero(((earlier != later) | bool(path)) & (times > 0))
        if at.size:
            warp, here = earlier[at] >> 6, later[at] >> 6
            near = self._group[warp] == self._group[here]
            at = at[~(near & (times[at] < self.known[here, path, self.column[warp]]))]
        if path:
            return at
        if at.size and in_shared:  # Only blocks of one cluster can meet there.
            before = times[at] < self.cluster_known[self.block_of(later[at])]
            at = at[~before | (earlier[at] >> 6 >= self.real)]
        if at.size and self._learned.warps:
            cases = zip(earlier[at].tolist(), times[at].tolist(), later[at].tolist(), strict=True)
            at = at[[not any(c.covers(a, time) for c in self._learned.of(b)) for a, time, b in cases]]
        return at

    def sync_blocks(self, blocks: Any) -> None:
        if self.agents:
            warps = (blocks[:, None] * self.warps + np.arange(self.warps)).ravel()
            self.known[warps, Path.ANY, self.column[warps]] = self.tick()
            by_block = self.known.reshape(-1, self.warps, *self.known.shape[1:])
            by_block[blocks] = by_block[blocks].max(1, keepdims=True)
        else:
            self.known.reshape(-1, self.warps**2)[blocks] = self.tick()
        for ledger in self._ledgers:
            for block in {warp // self.warps for warp in ledger.warps}.intersection(blocks):
                ledger.pool(list(range(block * self.warps, (block + 1) * self.warps)))

    def sync_warps(self, warps: Any) -> None:
        """Orders the lanes within each of the warps."""
        self.known[warps, Path.ANY, self.column[warps]] = self.tick()
        for ledger in self._ledgers:
            if ledger.warps:
                for warp in ledger.warps.keys() & warps:
                    ledger.pool([warp])

    def sync_lanes(self, actors: list[int]) -> None:
        times = dict.fromkeys(actors, self.tick())
        for ledger in self._ledgers:
            held = [clock for actor in actors for clock in ledger.of(actor)]
            clock = Clock(times, held) if ledger is self._learned else joined(held)
            for actor in actors:
                ledger.add(actor, clock)

    def fence_proxies(self, warps: Any, paths: list[Path]) -> None:
        """Orders all that the warps did or know of before their later accesses through the other proxy."""
        if not self.agents:
            return
        for each in paths:
            self.known[warps, each] = np.maximum(self.known[warps, each], self.known[warps, Path.ANY])
            self.known[warps, each, self.column[warps]] = self.tick()

    def end_collectives(self, warps: list[int]) -> None:
        """Orders the accesses that each warp has made as a whole before what any of its lanes does next."""
        time = self.tick()
        for warp in warps:
            self.learn([warp << 6 | EVERY_LANE], Clock({warp << 6 | SOME_LANE: time}))

    def learned_by(self, actors: list[int]) -> Clock | None:
        """What is ordered before the actors' next steps, beyond `known`."""
        return joined(clock for actor in actors for clock in self._learned.of(actor))

    def learn(self, actors: list[int], clock: Clock | None) -> None:
        for actor in actors:
            self._learned.add(actor, clock)

    def follows(self, warp: int, other: int, time: int) -> bool:
        return bool(self.known[warp, Path.ANY, self.column[other]] >= time)

    def arrive(self, warp: int) -> Arrival:
        known = self.known[warp].copy()
        known[Path.ANY, self.column[warp]] = time = self.tick()
        return Arrival(warp, time, known, [ledger.of_warps([warp]) for ledger in self._ledgers])

    def depart(self, warps: list[int], arrivals: list[Arrival]) -> None:
        """Orders the warps after all the arrivals that they waited for."""
        self.known[warps] = np.max([arrival.known for arrival in arrivals], 0)
        for i, ledger in enumerate(self._ledgers):
            ledger.pool(warps, joined(arrival.clocks[i] for arrival in arrivals))

    def snapshots(self, actors: list[int]) -> list[Clock]:
        """For each actor, a clock of all that happens before its next step."""
        time = self.tick()
        by_warp = {}
        for warp in {actor >> 6 for actor in actors}:
            first = warp - warp % self.warps
            own = self.known[warp, Path.ANY, self.column[first] :][: self.warps]
            times = enumerate(own.tolist(), first)
            by_warp[warp] = Clock({other << 6 | EVERY_LANE: t for other, t in times if t})
        return [Clock({a: time}, [by_warp[a >> 6], *self._learned.of(a)]) for a in actors]

    def fence(self, actors: list[int], reach: Reach, acquire: bool = True, release: bool = True) -> None:
        reaches = [r for r in _REACHES if r <= reach]
        if reach == Reach.DEVICE:
            self.handovers.fence(set(map(self.block_of, actors)), self.tick())
        if acquire:
            for actor in actors:
                self._learned.add(actor, *(clock for r in reaches for clock in self._observed[r].of(actor)))
        if release:
            for actor, clock in zip(actors, self.snapshots(actors), strict=True):
                for r in reaches:
                    self._fenced[r].add(actor, clock)

    @property
    def has_releases(self) -> bool:
        """Whether any release has happened. Until then, `observe` and `publish` can be skipped."""
        return bool(self._released or self._fenced[Reach.BLOCK].warps)

    def observe(self, actor: int, place: Hashable, reach: Reach, acquire: bool) -> None:
        """Records a coherent load, which picks up what was released through the place."""
        if released := self._released.get(place):
            for r, audience in ((Reach.BLOCK, self.block_of(actor)), (Reach.DEVICE, None)):
                if r <= reach:
                    (self._learned if acquire else self._observed[r]).add(actor, released.get(audience))

    def publish(self, actor: int, place: Hashable, reach: Reach, release: bool, replace: bool) -> None:
        """Records a coherent store. Unlike an atomic update, it `replace`s what was released there."""
        released = {} if replace else self._released.get(place, {})
        own = self.snapshots([actor]) if release else []
        for r, audience in ((Reach.BLOCK, self.block_of(actor)), (Reach.DEVICE, None)):
            if r <= reach and (clocks := own or self._fenced[r].of(actor)):
                released[audience] = joined([released.get(audience), *clocks])
        if released or place in self._released:
            self._released[place] = released
