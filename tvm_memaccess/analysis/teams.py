"""Finds the block barriers that only some warps need among themselves, so that a named barrier will do."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..options import Device
from .hazards import Hazard, Search, conflicts
from .kernel import WARP_SIZE, Access, Barrier, Kind, Launch, Node, Scope
from .occupancy import blocks_per_sm
from .travel import Timing, Travel

Teams = tuple[frozenset[int], ...]  # Sets of two or more warps. A warp in none waits only for its own lanes.

_NAMED_BARRIERS = 15
_BARRIERS_PER_SM = 64


def plan_teams(travel: Travel, barriers: list[Node], device: Device) -> dict[Node, Teams]:
    """`barriers` are all the block barriers: Barrier nodes, and statements that are to get one before them.

    A barrier that is split no longer counts for those that are tried after it, so every hazard is ordered
    by a whole barrier, or by the last one on its path to be split.
    """
    launch, plans = travel.kernel.launch, {}
    if launch.size % WARP_SIZE or launch.size <= 2 * WARP_SIZE:
        return {}
    whole = set(barriers)
    used: set[frozenset[int]] = set()
    for node in barriers:
        origin = node.origin if isinstance(node, Barrier) else None
        if origin == "fixed":
            continue
        others, links = whole - {node}, np.eye(launch.size // WARP_SIZE, dtype=bool)
        added = [other for other in others if not isinstance(other, Barrier)]
        searches = [_Linker(links, travel, lambda a: a.storage.shared, others.__contains__, added, node)]
        if origin == "user":
            users = {other for other in others if isinstance(other, Barrier) and other.origin != "pipeline"}
            searches.append(
                _Linker(links, travel, lambda a: a.storage.is_global, users.__contains__, (), node)
            )
        if any(search.run() for search in searches):
            continue
        teams = tuple(
            dict.fromkeys(frozenset(np.flatnonzero(row).tolist()) for row in links if row.sum() > 1)
        )
        if teams and _affordable(launch, device, len(used.union(teams)), len(teams) > 1):
            plans[node], whole = teams, others
            used.update(teams)
    return plans


def _affordable(launch: Launch, device: Device, numbers: int, computed: bool) -> bool:
    """Whether no fewer blocks fit on an SM. A kernel that computes a barrier's number reserves all 16."""
    reserved = _NAMED_BARRIERS + 1 if computed else numbers + 1
    return numbers <= _NAMED_BARRIERS and reserved * blocks_per_sm(launch, device) <= _BARRIERS_PER_SM


class _Linker(Search):
    """Joins, in `links`, the warps that meet through the probe. It finds a hazard once all are joined."""

    def __init__(
        self,
        links: Any,
        travel: Travel,
        watched: Callable[[Access], bool],
        orders: Callable[[Barrier], bool],
        placed: Iterable[Node],
        probe: Node,
    ) -> None:
        super().__init__(travel, Scope.BLOCK, watched, orders, placed, probe)
        self.links = links

    def hazard(self, first: Access, second: Access, timing: Timing) -> Hazard | None:
        if first.storage.is_global and Kind.ATOMIC in (first.kind, second.kind):
            self.links[:] = True  # It may publish to other blocks, or acquire from them.
        elif conflicts(first, second) and super().hazard(first, second, timing):
            met = self.travel.warps_that_meet(first, second, timing)
            self.links |= met | met.T
            while not np.array_equal(closed := self.links @ self.links, self.links):
                self.links[:] = closed
        return Hazard(first, second, Scope.BLOCK) if self.links.all() else None
