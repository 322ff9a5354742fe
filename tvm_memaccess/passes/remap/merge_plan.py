"""Chooses how many blocks become one, and along which axis. `independence` proves that they may."""

import math
from collections.abc import Container
from dataclasses import dataclass

from ...analysis.estimates.banks_and_sectors import active_share, stride_along
from ...analysis.kernel import Access, Branch, Kernel, Loop, Storage, most_trips, walk
from ...analysis.terms import Symbol
from ...core.arch import BLOCKS_PER_SM, Device
from ...core.decisions import Refusal

_IN_FLIGHT = 64 << 10  # bytes on an SM, with which a kernel reaches the speed of a copy
_MOST_BLOCKS = 16
_WAVES = 2  # that the merged grid must still have
ARRAY_BYTES = 256  # in a thread's arrays
_SCALAR_BYTES = 8  # A buffer up to this size does not count as an array.
_SHORT = 64  # iterations, beyond which a block is busy with its loops and not with being launched
_THREADS_FOR_TILES = 224  # on an SM, below which sharing a tile leaves it too idle


@dataclass(frozen=True)
class MergePlan:
    """Merges `factor` blocks along the axis `tag`. A symbolic grid is merged only from `least` blocks on."""

    tag: str
    factor: int
    why: str
    least: int = 0


def streams_of(kernel: Kernel) -> list[Access]:
    """The loads whose addresses differ from block to block, or failing those, such stores."""

    def differs(symbol: Symbol) -> bool:
        return symbol in kernel.launch.grid or (symbol.expr is None and not symbol.exhaustive)

    own = [a for a in kernel.accesses if a.storage.is_global and any(map(differs, a.pattern.address.symbols))]
    return [access for access in own if not access.writes] or own


def _block_bytes(kernel: Kernel, streams: list[Access]) -> float:
    """The bytes that a block moves, counting a row that it reads again only once."""
    sizes: dict[tuple[Storage, int], float] = {}
    for access in streams:
        threads = active_share(kernel.launch, access) * kernel.launch.size
        size = access.elements.width * access.length * threads * most_trips(access.step.loops)
        key = access.storage, access.pattern.address.const
        sizes[key] = max(sizes.get(key, 0), size)
    return sum(sizes.values())


def held_bytes(kernel: Kernel, private: Container[Storage] | None = None) -> int:
    arrays = ((storage, n) for storage, n in kernel.sizes.items() if not storage.shared and n > _SCALAR_BYTES)
    return sum(size for storage, size in arrays if private is None or storage in private)


def _in_step(access: Access, axis: Symbol) -> bool:
    """Whether merged blocks could have the access in flight together."""
    branches = (n for n in access.step.ancestors if isinstance(n, Branch) and axis in n.condition.symbols)
    return not any(b.orelse or any(isinstance(inner, Loop) for inner in walk(b.body)) for b in branches)


def plan_for_streams(kernel: Kernel, device: Device, tuned: int | None) -> MergePlan:
    """Plans to merge blocks that have too few bytes in flight, along the axis with the closest streams."""
    streams = streams_of(kernel)
    axes = [axis for axis in kernel.launch.grid if axis.hi]
    if not axes or not streams:
        raise Refusal("unprofitable", "it has one block, or its blocks have no data of their own")
    axis = min(axes, key=lambda axis: (min(stride_along(access, axis) for access in streams), axis.name))
    if tuned:
        return MergePlan(axis.name, tuned, "that measured fastest")
    resident = max(1, min(BLOCKS_PER_SM, device.threads_per_sm // kernel.launch.size))
    in_flight = resident * _block_bytes(kernel, streams)
    loops = (node for node in walk([kernel.root]) if isinstance(node, Loop))
    if 2 * in_flight > _IN_FLIGHT or any(most_trips([*loop.loops, loop]) > _SHORT for loop in loops):
        raise Refusal("unprofitable", "each block has enough work of its own")
    if not any(_in_step(access, axis) for access in streams):
        raise Refusal("unprofitable", "its blocks take different branches, so their loads would not overlap")
    filling = _WAVES * resident * device.sm_count
    by_grid = (kernel.launch.blocks or math.inf) / filling
    if by_grid < 2:
        raise Refusal("unprofitable", "its blocks are too few to fill the GPU if merged")
    by_registers = ARRAY_BYTES / max(held_bytes(kernel), 1)
    if by_registers < 2:
        raise Refusal("unprofitable", "its threads' registers are too full for a second block")
    most = min(_IN_FLIGHT / max(in_flight, 1), _MOST_BLOCKS, axis.hi + 1, by_grid, by_registers)
    factor = 1 << int(math.log2(most))
    others = math.prod(other.count for other in axes if other is not axis and other.hi < math.inf)
    least = 0 if axis.hi < math.inf else -(-filling * factor // others)
    return MergePlan(axis.name, factor, f"an SM had only {in_flight / 1024:.0f} KB in flight", least)


def axes_for_tiles(kernel: Kernel, device: Device) -> list[Symbol]:
    """The axes along which pairs of blocks that compute on shared tiles can merge without a tail."""
    launch = kernel.launch
    reads = (access for access in kernel.accesses if access.storage.shared and not access.writes)
    computes = any(access.node is not None and most_trips(access.step.loops) > _SHORT for access in reads)
    fills = (launch.blocks or 0) // 2 * launch.size >= _THREADS_FOR_TILES * device.sm_count
    if not (computes and fills and launch.blocks and launch.blocks // 2 >= device.sm_count):
        return []
    return [axis for axis in launch.grid if axis.count % 2 == 0]


def saved_reads(kernel: Kernel, private: Container[Storage]) -> float:
    """The share of two blocks' reads of shared memory that merging saves; 0 if registers would run out."""
    if held_bytes(kernel) + held_bytes(kernel, private) > ARRAY_BYTES:
        return 0
    reads = {(a.storage, a.pattern): a for a in kernel.accesses if a.storage.shared and not a.writes}
    sizes = [(access.storage, _distinct_reads(access)) for access in reads.values()]
    return sum(size for storage, size in sizes if storage not in private) / 2 / sum(n for _, n in sizes)


def _distinct_reads(access: Access) -> float:
    """The elements that a thread reads. One that a loop does not change is read once, into a register."""
    loops = (loop for loop in access.step.loops if loop.counter in access.elements.address.symbols)
    return access.length * math.prod(min(loop.trips.hi, _SHORT) for loop in loops)
