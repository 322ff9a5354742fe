"""Plans a kernel's barriers: where to add one, and which existing ones can be narrowed or removed."""

from dataclasses import dataclass

from ...analysis.hazards import ExchangeSearch, GlobalSearch, Hazard, Search, conflicts
from ...analysis.kernel import Access, Barrier, Kernel, Kind, Node, Scope, Step, counters
from ...analysis.travel import Timing, Travel
from ...core.arch import Device
from ...ir import ops
from ...ir.nodes import calls_in
from .named_barriers_plan import Teams, plan_teams

_LEVELS = (Scope.BLOCK, Scope.WARP)  # Block barriers first, since they make warp barriers needless.
_ACCESSES_PER_COMPARISON = 10  # A search over so many accesses costs one unit of the budget.


@dataclass(frozen=True)
class BarrierPlan:
    """The barriers that a kernel is to have.

    Attributes:
        existing: Each barrier's scope from now on (NONE to drop it), and the hazard that it is kept for.
        added: For each statement that needs a barrier before it, the hazard, whose scope is the barrier's.
        teams: For those of block scope that need not hold the whole block, the warps that wait together.
        over_budget: The analysis stopped early. What it had not looked at keeps or gets a block barrier.
    """

    existing: dict[Barrier, tuple[Scope, Hazard | None]]
    added: dict[Node, Hazard]
    teams: dict[Node, Teams]
    over_budget: bool


def _is_shared(access: Access) -> bool:
    return access.storage.shared


def _is_global(access: Access) -> bool:
    return access.storage.is_global


def plan_barriers(kernel: Kernel, keep_existing: bool, device: Device) -> BarrierPlan:
    """Plans the barriers. With `keep_existing`, none is narrowed or removed."""
    travel = Travel(kernel)
    barriers = kernel.barriers
    # TVM's own barriers are placed anew. Those of warp scope never had any effect.
    dropped = {b for b in barriers if b.origin == "tvm" and not (keep_existing and b.scope == Scope.BLOCK)}
    scopes = {barrier: Scope.NONE if barrier in dropped else barrier.scope for barrier in barriers}
    reasons: dict[Barrier, Hazard | None] = dict.fromkeys(barriers)
    for origin in ("user", "pipeline"):
        for barrier in barriers:
            if not keep_existing and barrier.origin == origin and travel.budget >= 0:
                reasons[barrier] = hazard = _need(travel, barrier, scopes)
                scopes[barrier] = min(hazard.scope, scopes[barrier]) if hazard else Scope.NONE
    added: dict[Node, Hazard] = {}
    for level in _LEVELS:
        counted = {barrier for barrier in barriers if scopes[barrier] >= level}
        new = Search(travel, level, _is_shared, counted.__contains__, added).run()
        added |= new
        if not any(access.phase for access in kernel.accesses):
            continue
        # Between a wait and the next copy, one barrier can do for two hazards. A search finds them apart.
        for node in new:
            travel.budget -= len(kernel.accesses) / _ACCESSES_PER_COMPARISON
            without = Search(travel, level, _is_shared, counted.__contains__, added.keys() - {node})
            if travel.budget >= 0 and not without.run():
                del added[node]
    wide: list[Node] = [barrier for barrier in barriers if scopes[barrier] == Scope.BLOCK]
    wide += [node for node, hazard in added.items() if hazard.scope == Scope.BLOCK]
    has_own_names = calls_in(kernel.root.stmt, ops.BY_HAND)  # The user may have named barriers too.
    teams = {} if keep_existing or has_own_names else plan_teams(travel, wide, device)
    return BarrierPlan({b: (scopes[b], reasons[b]) for b in barriers}, added, teams, travel.budget < 0)


def _need(travel: Travel, barrier: Barrier, scopes: dict[Barrier, Scope]) -> Hazard | None:
    """The widest hazard that only this barrier orders, or None if it can be removed."""
    for level in _LEVELS:
        if level > barrier.scope:
            continue
        others = {other for other, scope in scopes.items() if scope >= level}
        searches = [Search(travel, level, _is_shared, others.__contains__, probe=barrier)]
        if barrier.origin == "user":
            # A pipeline's barrier answers for shared memory alone, so it may yet be narrowed.
            users = {other for other in others if other.origin != "pipeline"}
            searches.append(GlobalSearch(travel, level, _is_global, users.__contains__, probe=barrier))
        for search in searches:
            for hazard in search.run().values():
                return hazard
    return None


def hazards_within_steps(kernel: Kernel) -> dict[Step, Hazard]:
    """Finds statements such as `S[t] = S[t + 1]`, where a thread overwrites what another has yet to read."""
    travel = Travel(kernel)
    found = {}
    for write in (a for a in kernel.accesses if a.writes and a.storage.shared):
        timing = Timing(counters(write.step.loops))
        for read in write.step.accesses:
            if read.kind is Kind.READ and conflicts(read, write):
                scope = travel.scope(read, write, timing, enough=Scope.THREAD)
                if scope > Scope.THREAD:
                    found[write.step] = Hazard(read, write, scope)
    return found


def unordered_global_exchange(kernel: Kernel) -> Hazard | None:
    """Finds data that threads pass through global memory with no barrier of the user's in between.

    Such a kernel is racy as written, but a barrier that stock TVM places for shared memory may be
    what makes it work.
    """
    written = {a.storage for a in kernel.accesses if a.kind is Kind.WRITE and a.storage.is_global}
    updated = {a.storage for a in kernel.accesses if a.kind is Kind.READ and a.storage in written}
    if not updated:
        return None
    travel = Travel(kernel)
    for level in _LEVELS:
        counted = {barrier for barrier in kernel.barriers if barrier.scope >= level}
        search = ExchangeSearch(travel, level, lambda a: a.storage in updated, counted.__contains__)
        for hazard in search.run().values():
            return hazard
    return None
