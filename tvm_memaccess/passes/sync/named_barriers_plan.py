"""Finds the block barriers that only some warps need, which can become named barriers."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...analysis.estimates.occupancy import blocks_per_sm
from ...analysis.hazards import Hazard, Search
from ...analysis.kernel import Access, Barrier, Branch, Control, Kind, Launch, Node, Scope
from ...analysis.space import Points
from ...analysis.terms import negate, symbols_of
from ...analysis.travel import Timing, Travel
from ...core.arch import WARP_SIZE, Device

_NAMED_BARRIERS = 15
_BARRIERS_PER_SM = 64


@dataclass(frozen=True)
class Teams:
    """The teams of warps that wait together at one barrier.

    Attributes:
        sets: Each has two or more warps. A warp in none waits only for its own lanes.
        present: The warps that reach the barrier. If that is not all, they need not leave their branch.
    """

    sets: tuple[frozenset[int], ...]
    present: frozenset[int]


def plan_teams(travel: Travel, barriers: list[Node], device: Device) -> dict[Node, Teams]:
    """Splits block barriers into named ones. `barriers` has existing ones and nodes that get a new one.

    A barrier that is split no longer counts for those that are tried after it, so every hazard is ordered
    by a whole barrier, or by the last one on its path to be split.
    """
    launch = travel.kernel.launch
    if launch.size % WARP_SIZE or launch.size <= 2 * WARP_SIZE:
        return {}
    plans = {}
    whole = set(barriers)
    used: set[frozenset[int]] = set()
    for node in barriers:
        origin = node.origin if isinstance(node, Barrier) else None
        everyone = _present(launch, node) in (None, frozenset(range(launch.size // WARP_SIZE)))
        if origin == "fixed" or travel.budget < 0 or (everyone and blocks_per_sm(launch, device) > 1):
            continue
        others = whole - {node}
        links = np.eye(launch.size // WARP_SIZE, dtype=bool)
        added = [other for other in others if not isinstance(other, Barrier)]
        searches = [_Linker(links, travel, lambda a: a.storage.shared, others.__contains__, added, node)]
        if origin == "user":
            users = {other for other in others if isinstance(other, Barrier) and other.origin != "pipeline"}
            searches += [_Linker(links, travel, lambda a: a.storage.is_global, users.__contains__, (), node)]
        if any(search.run() for search in searches):
            continue
        sets = tuple(dict.fromkeys(frozenset(np.flatnonzero(row).tolist()) for row in links if row.sum() > 1))
        present = _present(launch, node)
        if present is None or not all(team <= present for team in sets):
            present = frozenset(range(len(links)))
        teams = Teams(sets, present)
        if sets and len(used.union(sets)) <= _NAMED_BARRIERS and _pays(teams, len(used), launch, device):
            plans[node] = teams
            whole = others
            used.update(sets)
    return plans


def _present(launch: Launch, node: Node) -> frozenset[int] | None:
    """The warps that reach a node, if only the index of the warp decides that."""
    conditions = []
    for outer, inner in itertools.pairwise((*node.ancestors, node)):
        if isinstance(outer, Control) and outer.agreement < Scope.BLOCK:
            if not isinstance(outer, Branch) or outer.agreement < Scope.WARP:
                return None
            conditions.append(outer.condition if inner in outer.body else negate(outer.condition))
    if not set(launch.threads).issuperset(symbols_of(conditions)):
        return None
    points = Points(launch.domains)
    return frozenset((points.values(launch.thread)[points.active(conditions)] // WARP_SIZE).tolist())


def _pays(teams: Teams, numbers: int, launch: Launch, device: Device) -> bool:
    """Whether named barriers are faster. Each costs as much as a block barrier, and a computed number
    reserves all 16. So they pay only if other warps can run on, or if the SM has no other block to run."""
    blocks = blocks_per_sm(launch, device)
    passed_by = len(teams.sets) == 1 and len(teams.present) * WARP_SIZE < launch.size
    return blocks == 1 or (passed_by and (numbers + 2) * blocks <= _BARRIERS_PER_SM)


class _Linker(Search):
    """Records in `links` which warps have a hazard across the probe. It stops once all are linked."""

    def __init__(self, links: np.ndarray, travel: Travel, *search: Any) -> None:
        super().__init__(travel, Scope.BLOCK, *search)
        self.links = links

    def hazard(self, first: Access, second: Access, timing: Timing) -> Hazard | None:
        if first.storage.is_global and Kind.ATOMIC in (first.kind, second.kind):
            self.links[:] = True  # It may publish to other blocks, or acquire from them.
        elif super().hazard(first, second, timing):
            met = self.travel.warps_that_meet(first, second, timing)
            self.links |= met | met.T
            while not np.array_equal(closed := self.links @ self.links, self.links):
                self.links[:] = closed
        return Hazard(first, second, Scope.BLOCK) if self.links.all() else None
