"""Chooses whether to fold a kernel, and how far. These are heuristics: `proof` decides what is right."""

import math
from dataclasses import dataclass

from tvm import ir

from ...analysis.estimates.banks_and_sectors import active_share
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


def plan_unasked(kernel: Kernel, teams: Teams, arch: Arch) -> FoldPlan:
    """Folds a short row into a warp or less, or else into the fewest warps whose registers hold it."""
    streams = streams_of(kernel)
    shared = _shared_bytes(kernel)
    if shared > _EXCHANGE_BYTES * kernel.launch.size or (shared and teams.others):
        raise Refusal("unprofitable", "its shared memory holds tiles")
    if not streams or not all(_is_adjacent(a, teams) or _is_common(a, teams) for a in streams):
        raise Refusal("unprofitable", "neighbouring threads do not read neighbouring elements")
    run = _longest_run(kernel, teams, arch)
    most = (teams.size & -teams.size) // run
    active = max(active_share(kernel.launch, access) for access in streams) * teams.size
    lanes = _power_from(max(min(active / run, WARP_SIZE), teams.size / _MOST_COPIES))
    loads = [access for access in kernel.accesses if access.storage.is_global and not access.writes]
    lanes = min(max(lanes, _power_from(_row_bytes(kernel, teams, loads, run) / HELD_BYTES)), most)
    layout = Layout(teams.size, lanes, run)
    if not 2 <= layout.factor <= _MOST_COPIES:
        raise Refusal("unprofitable", "its threads are as few as its rows allow")
    trips = int(HELD_BYTES * lanes // max(_row_bytes(kernel, teams, streams, run), 1))
    loops = [node for node in walk([kernel.root]) if isinstance(node, Loop)]
    if not trips or any(_trips([*loop.loops, loop]) > _SHORT for loop in loops):
        raise Refusal("unprofitable", "each thread has enough work of its own")
    if held_bytes(kernel) * layout.factor > ARRAY_BYTES:
        raise Refusal("unprofitable", "its threads' registers are too full")
    conditions = [extent_on_host(kernel, loop) <= trips for loop in loops if math.isinf(loop.trips.hi)]
    conditions += _filling(kernel, teams.count * lanes, arch)
    distinct = tuple({str(condition): condition for condition in conditions}.values())
    return FoldPlan(teams, layout, _blocks(kernel, teams.count * lanes, arch), distinct)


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
    """The condition under which the folded grid still has half the threads that the GPU holds."""
    least = -(-arch.device.sm_count * arch.device.threads_per_sm // (2 * threads))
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
