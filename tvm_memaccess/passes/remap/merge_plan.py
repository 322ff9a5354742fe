"""Chooses how many blocks become one, and along which axis. `independence` proves that they may."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

from ...analysis.estimates.banks_and_sectors import active_share
from ...analysis.kernel import Access, Branch, Kernel, Loop, Storage, most_trips, walk
from ...analysis.terms import Symbol, drift
from ...core.arch import BLOCKS_PER_SM, Device
from ...core.decisions import Refusal

_IN_FLIGHT = 64 << 10  # bytes on an SM, with which a kernel reaches the speed of a copy
_MOST_BLOCKS = 16
_WAVES = 2  # that the merged grid must still have
_HELD_BYTES = 256  # in a thread's arrays
_SHORT = 64  # iterations, beyond which a block is busy with its loops and not with being launched
_THREADS_FOR_TILES = 224  # on an SM, below which sharing a tile leaves it too idle


@dataclass(frozen=True)
class MergePlan:
    """Merges `factor` blocks along the axis `tag`. A symbolic grid is merged only from `least` blocks on."""

    tag: str
    factor: int
    why: str
    least: int = 0


def _resident(kernel: Kernel, device: Device) -> int:
    return max(1, min(BLOCKS_PER_SM, device.threads_per_sm // kernel.launch.size))


def _streams(kernel: Kernel) -> list[Access]:
    """The loads whose addresses differ from block to block, or failing those, such stores."""
    own = [
        access
        for access in kernel.accesses
        if access.storage.is_global
        and any(
            s in kernel.launch.grid or (s.expr is None and not s.exhaustive)
            for s in access.pattern.address.symbols
        )
    ]
    return [access for access in own if not access.writes] or own


def _block_bytes(kernel: Kernel, streams: list[Access]) -> float:
    """What a block moves, counting a row that it reads again only once."""
    sizes: dict[tuple[Storage, int], float] = {}
    for access in streams:
        threads = active_share(kernel.launch, access) * kernel.launch.size
        size = access.elements.width * access.length * threads * most_trips(access.step.loops)
        key = access.storage, access.pattern.address.const
        sizes[key] = max(sizes.get(key, 0), size)
    return sum(sizes.values())


def _held_bytes(kernel: Kernel, private: Container[Storage] | None = None) -> int:
    arrays = ((storage, size) for storage, size in kernel.sizes.items() if not storage.shared and size > 8)
    return sum(size for storage, size in arrays if private is None or storage in private)


def _stride(axis: Symbol, streams: list[Access]) -> float:
    """The fewest bytes from one block's stream to its neighbour's."""
    drifts = (drift(access.pattern.address, axis) for access in streams)
    return min((abs(found[1]) / found[0] for found in drifts if found and found[1]), default=math.inf)


def _in_step(access: Access, axis: Symbol) -> bool:
    """Whether merged blocks could have the access in flight together."""
    return not any(
        node.orelse or any(isinstance(inner, Loop) for inner in walk(node.body))
        for node in access.step.ancestors
        if isinstance(node, Branch) and axis in node.condition.symbols
    )


def plan_for_streams(kernel: Kernel, device: Device, tuned: int | None) -> MergePlan:
    """Merges blocks that have too few bytes in flight."""
    streams, axes = _streams(kernel), [axis for axis in kernel.launch.grid if axis.hi]
    if not axes or not streams:
        raise Refusal("unprofitable", "it has one block, or its blocks have no data of their own")
    axis = min(axes, key=lambda axis: (_stride(axis, streams), axis.name))
    if tuned:
        return MergePlan(axis.name, tuned, "that measured fastest")
    resident = _resident(kernel, device)
    in_flight = resident * _block_bytes(kernel, streams)
    loops = (node for node in walk([kernel.root]) if isinstance(node, Loop))
    if 2 * in_flight > _IN_FLIGHT or any(most_trips([*loop.loops, loop]) > _SHORT for loop in loops):
        raise Refusal("unprofitable", "each block has enough work of its own")
    if not any(_in_step(access, axis) for access in streams):
        raise Refusal("unprofitable", "its blocks take different branches, so their loads would not overlap")
    filling = _WAVES * resident * device.sm_count
    limits = {
        "its blocks are too few to fill the GPU if merged": (kernel.launch.blocks or math.inf) / filling,
        "its threads' registers are too full for a second block": _HELD_BYTES / max(_held_bytes(kernel), 1),
    }
    for words in (words for words, limit in limits.items() if limit < 2):
        raise Refusal("unprofitable", words)
    most = min(_IN_FLIGHT / max(in_flight, 1), _MOST_BLOCKS, axis.hi + 1, *limits.values())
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
    if _held_bytes(kernel) + _held_bytes(kernel, private) > _HELD_BYTES:
        return 0
    reads = {(a.storage, a.pattern): a for a in kernel.accesses if a.storage.shared and not a.writes}
    sizes = [(access.storage, _distinct_reads(access)) for access in reads.values()]
    return sum(size for storage, size in sizes if storage not in private) / 2 / sum(n for _, n in sizes)


def _distinct_reads(access: Access) -> float:
    """A loop that does not change the address reads it once, and keeps it in a register."""
    loops = (loop for loop in access.step.loops if loop.counter in access.elements.address.symbols)
    return access.length * math.prod(min(loop.trips.hi, _SHORT) for loop in loops)
