"""Chooses how many stages a pipeline gets. These are heuristics: they never decide whether code is right."""

import math

from ...analysis.estimates.occupancy import blocks_by_registers, blocks_per_sm
from ...analysis.kernel import Kernel, Storage, aligned_size, most_trips
from ...core.arch import RESERVED_SHARED_BYTES, Arch
from ...core.decisions import Refusal
from ...ir.foreign_calls import ALLREDUCE, polls_global
from ...ir.nodes import calls_in
from .loop_plan import StagingPlan
from .route_plan import held_bytes

_MIN_TRIPS = 4
_MAX_STAGES = 16
_BYTES_IN_FLIGHT = 64 << 10  # for each SM, to hide the latency of DRAM
_LIGHT_READS = 32  # loads from the tiles in one iteration, up to which a thread's work hides no global load
_TINY_READS, _TINY_BYTES = 8, 8  # Below both, for each thread, an iteration is too short even for cp.async.
_COLLECTIVE_READS = 8  # the plain loads that a warp's load of a matrix counts as
_QUEUE_BYTES = 64  # of a thread's registers, for tiles that are loaded ahead
_MBARRIER_BYTES = 8
_REDUCTION_SLACK = 256  # bytes of shared memory for each reduced value, beyond a slot for each thread


def choose_stages(
    kernel: Kernel, plan: StagingPlan, arch: Arch, asked: int | None, preferred: int | None
) -> int:
    """Returns enough stages to keep DRAM busy, as far as shared memory allows without crowding out blocks.

    Args:
        asked: None unless the user wants a pipeline, and then the number of stages, or 0 for any.
        preferred: A rule's or a tuning record's number, which is cut to what fits.
    """
    trips = plan.loop.trips.hi
    device, limit = arch.device, arch.opt_in_shared
    if trips < _MIN_TRIPS and asked is None and not preferred:
        raise Refusal("unprofitable", f"it runs only {trips} times")
    shared = [storage for storage in kernel.allocations if storage.shared]
    if not all(storage in kernel.sizes for storage in shared):
        raise Refusal("symbolic-tile", "the block's shared memory has a symbolic size")
    tiles = {tile.storage: tile.size for tile in plan.tiles}
    stage = sum(tiles.values())
    # Counting every other buffer in full is safe whichever of them TVM later merges.
    others = {storage: aligned_size(kernel.sizes[storage]) for storage in shared if storage not in tiles}
    other = sum(others.values())
    for reduction in calls_in(kernel.root.stmt, ALLREDUCE):  # It may yet get a slot for each thread.
        values = reduction.args[1 : 1 + int(reduction.args[0])]
        other += sum(kernel.launch.size * value.ty.dtype.itemsize + _REDUCTION_SLACK for value in values)
    afterwards = sum(size for storage, size in others.items() if _follows(kernel, storage, plan))

    def resident(stages: int) -> int:
        size = other - afterwards + max(stages * stage, afterwards) + RESERVED_SHARED_BYTES
        most = min(blocks_per_sm(kernel.launch, device), blocks_by_registers(kernel))
        return max(1, min(device.shared_bytes_per_sm // size, most))

    fitting = (limit - other - _MBARRIER_BYTES * _MAX_STAGES) // stage
    least = asked or 2
    if fitting < least:
        need = f"{least} stages need {other + least * stage} bytes of shared memory"
        raise Refusal("no-room", f"{need} and a block may use {limit}. Make the tiles smaller")
    in_flight = any(copy.piece for copy in plan.every_copy)
    if asked is None and not preferred:
        may_crowd = in_flight and not polls_global(kernel.root.stmt)  # Waiting blocks must all fit.
        if resident(2) < (min(resident(1), 2) if may_crowd else resident(1)):
            raise Refusal("unprofitable", "a second stage would leave room for too few blocks on an SM")
        is_full = resident(1) * kernel.launch.size >= device.threads_per_sm // 2
        reads = _reads_of_tiles(plan)
        is_tiny = kernel.launch.blocks and stage < _TINY_BYTES * kernel.launch.size and reads < _TINY_READS
        if is_full and (is_tiny or not (in_flight or reads > _LIGHT_READS)):
            raise Refusal("unprofitable", "its iterations are short, and other blocks hide their loads")
    wanted = 1 + math.ceil(_BYTES_IN_FLIGHT / (resident(1) * stage))
    if not in_flight:  # What goes through registers waits there, and not in further stages.
        wanted, preferred = 2, None
    stages = int(min(preferred or wanted, fitting, _MAX_STAGES, trips))
    while not preferred and stages > 2 and resident(stages) < resident(1):
        stages -= 1
    return asked or max(stages, 2)


def _reads_of_tiles(plan: StagingPlan) -> float:
    """How many loads from the tiles each thread makes in one iteration, as a measure of its work."""
    tiles = {tile.storage for tile in plan.tiles}
    outer = len(plan.loop.loops) + 1
    reads = (a for a in plan.loop.accesses if a.storage in tiles and not a.writes)
    return sum(most_trips(a.step.loops[outer:]) * (_COLLECTIVE_READS if a.collective else 1) for a in reads)


def choose_depth(plan: StagingPlan) -> int:
    """How many tiles a thread holds in registers. Short iterations need several to hide a load."""
    most = 1 if _reads_of_tiles(plan) > _LIGHT_READS else _QUEUE_BYTES // max(held_bytes(plan), 1)
    return next((depth for depth in (8, 4, 2) if depth <= most), 1)


def _follows(kernel: Kernel, storage: Storage, plan: StagingPlan) -> bool:
    """Whether the buffer is dynamic and first used after the loop, so that it can reuse the tiles' bytes."""
    uses = [access.step for access in kernel.accesses_to(storage)]
    later = all(plan.loop not in step.loops and step.position > plan.loop.header.position for step in uses)
    return later and storage.scope == "shared.dyn" and not plan.loop.loops
