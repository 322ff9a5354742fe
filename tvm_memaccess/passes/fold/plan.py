"""Chooses whether to fold a kernel, and how far. These are heuristics: `proof` decides what is right."""

import math
from dataclasses import dataclass

from tvm import ir

from ...analysis.estimates.banks_and_sectors import active_share, coalescing, stride_along
from ...analysis.kernel import Access, Kernel, Loop, base_alignment, walk
from ...analysis.terms import Term, substitute
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE, Arch
from ...core.decisions import Refusal
from ..remap.batch_plan import HELD_BYTES, REGISTER_BYTES
from ..remap.merge_plan import ARRAY_BYTES, held_bytes, streams_of
from ..remap.movable import is_joinable
from ..remap.on_host import blocks_on_host, extent_on_host
from .layout import Layout
from .proof import Teams

_THREADS = 256  # in a block that takes several of the old ones
_MOST_COPIES = 32
_LONG_ROW_FACTOR = 4  # for rows that a warp cannot hold
_EXCHANGE_BYTES = 8  # of shared memory for each thread. More than that holds tiles.
_SHORT = 64  # iterations of a nest of loops


@dataclass(frozen=True)
class FoldPlan:
    """Folds each team by `layout`, and has a block take `blocks` of the old ones along blockIdx.x.

    Attributes:
        conditions: On the host's values. Calls that fail one run the kernel as it was.
    """

    teams: Teams
    layout: Layout
    blocks: int
    conditions: tuple[ir.Expr, ...] = ()

    @property
    def threads(self) -> int:
        return self.blocks * self.teams.count * self.layout.lanes


def plan_with_factor(kernel: Kernel, teams: Teams, factor: int, arch: Arch) -> FoldPlan:
    lanes, rest = divmod(teams.size, factor)
    if rest or lanes.bit_count() != 1:
        words = f"{teams.size} threads work together, and that divided by {factor} is no power of two"
        raise Refusal("factor", words)
    run = math.gcd(_longest_run(kernel, teams, arch), factor)
    return FoldPlan(teams, Layout(teams.size, lanes, run), _blocks(kernel, teams.count * lanes, arch))


def plan_unasked(kernel: Kernel, teams: Teams, arch: Arch) -> list[FoldPlan]:
    """The plans in order of preference. Each call runs the first whose conditions hold."""
    streams = streams_of(kernel)
    shared = _shared_bytes(kernel)
    if shared and _shares_sectors(kernel, streams, arch) and teams.size % (2 * WARP_SIZE) == 0:
        layout = Layout(teams.size, WARP_SIZE, 1)
        _require_registers(kernel, layout)
        return [FoldPlan(teams, layout, _blocks(kernel, teams.count * WARP_SIZE, arch))]
    if shared > _EXCHANGE_BYTES * kernel.launch.size or (shared and teams.others) or not streams:
        raise Refusal("unprofitable", "its shared memory holds tiles")
    if any(_trips([*loop.loops, loop]) > _SHORT for loop in _loops(kernel)):
        raise Refusal("unprofitable", "each thread has enough work of its own")
    active = max(active_share(kernel.launch, access) for access in streams) * teams.size
    if not all(_is_adjacent(a, teams) or _is_common(a, teams) for a in streams):
        return [_without_idle_threads(kernel, teams, active, arch)]
    run = _longest_run(kernel, teams, arch)
    loads = [access for access in kernel.accesses if access.storage.is_global and not access.writes]
    lanes = _power_from(max(min(active / run, WARP_SIZE), teams.size / _MOST_COPIES))
    lanes = max(lanes, _power_from(_row_bytes(kernel, teams, loads, run) / HELD_BYTES))
    tight = Layout(teams.size, min(lanes, (teams.size & -teams.size) // run), run)
    layouts = {tight: HELD_BYTES}
    if teams.size % (_LONG_ROW_FACTOR * WARP_SIZE) == 0 and teams.size.bit_count() == 1:
        lanes = teams.size // _LONG_ROW_FACTOR
        layouts[Layout(teams.size, lanes, min(run, _LONG_ROW_FACTOR))] = 2 * HELD_BYTES
    plans: list[FoldPlan] = []
    for layout, room in layouts.items():
        try:
            plans.append(_for_rows(kernel, teams, layout, room, arch))
        except Refusal as refusal:
            why = refusal
        if plans and all(math.isfinite(loop.trips.hi) for loop in _loops(kernel)):
            break
    if not plans:
        raise why
    return plans


def _shares_sectors(kernel: Kernel, streams: list[Access], arch: Arch) -> bool:
    """Whether small neighbouring blocks write parts of the same sectors, in more memory than L2 holds.

    Such a sector may leave L2 half written, and must then be read back. That is rare within one block.
    """
    launch = kernel.launch
    stores = [access for access in kernel.accesses if access.writes and access.storage.is_global]
    if len(stores) != 1 or _trips(stores[0].step.loops) > 1 or launch.size > _THREADS // 2 or not launch.grid:
        return False
    store, axis = stores[0], min(launch.grid, key=lambda axis: stride_along(stores[0], axis))
    is_large = (launch.blocks or 0) * launch.size * store.pattern.width > arch.device.l2_bytes
    is_ragged = active_share(launch, store) == 1 and (coalescing(launch, store) or 1) < 1
    loads_are_whole = all((coalescing(launch, access) or 0) > 0.5 for access in streams)
    return is_large and is_ragged and loads_are_whole and axis.name == "blockIdx.x"


def _for_rows(kernel: Kernel, teams: Teams, layout: Layout, room: int, arch: Arch) -> FoldPlan:
    """The plan for the calls in which a lane's part of a row is at most `room` bytes."""
    if not 2 <= layout.factor <= _MOST_COPIES:
        raise Refusal("unprofitable", "its threads are as few as its rows allow")
    trips = int(room * layout.lanes // max(_row_bytes(kernel, teams, streams_of(kernel), layout.run), 1))
    if not trips:
        raise Refusal("unprofitable", "each thread has enough work of its own")
    _require_registers(kernel, layout)
    symbolic = (loop for loop in _loops(kernel) if math.isinf(loop.trips.hi))
    conditions = [extent_on_host(kernel, loop) <= trips for loop in symbolic]
    conditions += _filling(kernel, teams.count * layout.lanes, arch)
    distinct = tuple({str(condition): condition for condition in conditions}.values())
    return FoldPlan(teams, layout, _blocks(kernel, teams.count * layout.lanes, arch), distinct)


def _without_idle_threads(kernel: Kernel, teams: Teams, active: float, arch: Arch) -> FoldPlan:
    """For threads that read far apart. The blocks stay apart too, since merging them joins their loads."""
    layout = Layout(teams.size, _power_from(max(active, WARP_SIZE)), 1)
    if teams.size % layout.lanes or layout.factor < 2:
        raise Refusal("unprofitable", "neighbouring threads do not read neighbouring elements")
    _require_registers(kernel, layout)
    return FoldPlan(teams, layout, 1, tuple(_filling(kernel, teams.count * layout.lanes, arch)))


def _require_registers(kernel: Kernel, layout: Layout) -> None:
    if held_bytes(kernel) * layout.factor > ARRAY_BYTES:
        raise Refusal("unprofitable", "its threads' registers are too full")


def _loops(kernel: Kernel) -> list[Loop]:
    return [node for node in walk([kernel.root]) if isinstance(node, Loop)]


def _power_from(least: float) -> int:
    return 1 << math.ceil(math.log2(max(least, 1)))


def _shared_bytes(kernel: Kernel) -> float:
    return sum(kernel.sizes.get(storage, math.inf) for storage in kernel.allocations if storage.shared)


def _is_common(access: Access, teams: Teams) -> bool:
    return set(teams.axes).isdisjoint(access.pattern.address.symbols)


def _start(access: Access, teams: Teams) -> Term:
    """The address for a team's first thread."""
    return substitute(access.pattern.address, dict.fromkeys(teams.axes, Term()))


def _is_adjacent(access: Access, teams: Teams) -> bool:
    return access.pattern.address == _start(access, teams) + teams.member * access.pattern.width


def _longest_run(kernel: Kernel, teams: Teams, arch: Arch) -> int:
    """The most neighbours whose accesses to the block's own data form aligned vectors."""
    adjacent = [a for a in kernel.accesses if a.storage.is_global and _is_adjacent(a, teams)]
    streams = [access for access in streams_of(kernel) if access in adjacent and is_joinable(access, arch)]
    if not streams:
        return 1
    runs = (math.gcd(_start(a, teams).divisor, base_alignment([a])) // a.pattern.width for a in streams)
    widest = max(access.pattern.width for access in adjacent)
    return math.gcd(max(max(runs), 1), max(MAX_ACCESS_BYTES // widest, 1), teams.size, MAX_ACCESS_BYTES)


def _trips(loops: list[Loop] | tuple[Loop, ...]) -> float:
    """The iterations of a nest, if each loop of unknown length has one."""
    return math.prod(loop.trips.hi for loop in loops if math.isfinite(loop.trips.hi))


def _row_bytes(kernel: Kernel, teams: Teams, accesses: list[Access], run: int) -> float:
    """The bytes of registers that a team's accesses fill, counting a row that it reads again only once."""
    sizes: dict[object, float] = {}
    for access in (access for access in accesses if not _is_common(access, teams)):
        width = max(access.pattern.width, REGISTER_BYTES / run)
        size = width * active_share(kernel.launch, access) * teams.size * _trips(access.step.loops)
        key = access.storage, access.pattern.address.const
        sizes[key] = max(sizes.get(key, 0), size)
    return sum(sizes.values())


def _filling(kernel: Kernel, threads: int, arch: Arch) -> list[ir.Expr]:
    """The condition under which the folded grid still keeps the GPU busy."""
    least = -(-arch.device.busy_threads // threads)
    if kernel.launch.blocks is None:
        return [blocks_on_host(kernel) >= least]
    if kernel.launch.blocks < least:
        raise Refusal("unprofitable", "its blocks are too few to fill the GPU if folded")
    return []


def _blocks(kernel: Kernel, threads: int, arch: Arch) -> int:
    """How many folded blocks become one. An SM cannot hold enough blocks of a single warp."""
    axis = next((axis for axis in kernel.launch.grid if axis.name == "blockIdx.x"), None)
    if axis is None or threads > WARP_SIZE:
        return 1
    by_grid = max((kernel.launch.blocks or math.inf) / arch.device.sm_count, WARP_SIZE / threads)
    by_room = arch.static_shared / max(_shared_bytes(kernel), 1)
    most = min(min(_THREADS, arch.threads) / threads, axis.hi + 1, by_grid, by_room)
    return 1 << int(math.log2(max(most, 1)))
