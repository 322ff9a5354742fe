"""Vector clocks, for the orders between threads that barriers of whole warps cannot express.

An *actor* is `warp * 64 + lane`, with warps numbered through the launch. Lane 32 stands for "some lane",
in an access that a warp makes together, and lane 63 for "every lane".
"""

from __future__ import annotations

from collections.abc import Iterable

SOME_LANE, EVERY_LANE = 32, 63


class Clock:
    """A vector clock: for each actor, a time before which its accesses are ordered. Joins are lazy."""

    __slots__ = ("_parents", "_times")

    def __init__(self, times: dict[int, int], parents: Iterable[Clock | None] = ()) -> None:
        self._times, self._parents = times, [parent for parent in parents if parent]

    def covers(self, actor: int, time: int) -> bool:
        if self._parents:
            self._flatten()
        return time < max(self._times.get(actor, 0), self._times.get(actor | EVERY_LANE, 0))

    def _flatten(self) -> None:
        times, todo, seen = dict(self._times), list(self._parents), set(self._parents)
        while todo:
            clock = todo.pop()
            times.update({actor: t for actor, t in clock._times.items() if t > times.get(actor, 0)})
            new = set(clock._parents) - seen
            todo += new
            seen |= new
        self._times, self._parents = times, []


def joined(clocks: Iterable[Clock | None]) -> Clock | None:
    distinct = {clock for clock in clocks if clock}
    return Clock({}, distinct) if len(distinct) > 1 else next(iter(distinct), None)


class Ledger:
    """A clock for each actor. Most have none."""

    def __init__(self) -> None:
        self.warps: dict[int, dict[int, Clock]] = {}

    def of(self, actor: int) -> list[Clock]:
        lanes = self.warps.get(actor >> 6, {})
        return [lanes[lane] for lane in (actor & 63, EVERY_LANE) if lane in lanes]

    def of_warps(self, warps: Iterable[int]) -> Clock | None:
        return joined(clock for warp in warps for clock in self.warps.get(warp, {}).values())

    def add(self, actor: int, *clocks: Clock | None) -> None:
        if any(clocks):
            lanes = self.warps.setdefault(actor >> 6, {})
            lanes[actor & 63] = joined([lanes.get(actor & 63), *clocks]) or Clock({})

    def pool(self, warps: list[int], extra: Clock | None = None) -> None:
        """Gives every lane of these warps the join of all their clocks and `extra`."""
        if clock := joined([self.of_warps(warps), extra]):
            self.warps.update({warp: {EVERY_LANE: clock} for warp in warps})
