"""How many stages a pipeline is worth. These are heuristics: they never decide whether code is right."""

from __future__ import annotations

import math

from ..decisions import Refusal
from ..intrinsics import ops
from ..options import Device
from .calls import ALLREDUCE
from .kernel import Kernel, Launch
from .staging import StagingPlan

_MIN_TRIPS = 4
_MAX_STAGES = 16
_BYTES_IN_FLIGHT = 64 << 10  # for each SM, to hide the latency of DRAM
_BLOCKS_PER_SM = 32
_RESERVED_PER_BLOCK = 1 << 10


def blocks_per_sm(launch: Launch, device: Device) -> int:
    """As far as the grid and the number of threads go."""
    by_grid = math.ceil(launch.blocks / device.sm_count) if launch.blocks else _BLOCKS_PER_SM
    return max(1, min(by_grid, device.threads_per_sm // launch.size, _BLOCKS_PER_SM))


def choose_stages(
    kernel: Kernel, plan: StagingPlan, device: Device, shared_limit: int, asked: int | None
) -> int:
    """Enough stages to keep DRAM busy, as far as shared memory allows without crowding out blocks.

    `asked` is None unless the user wants a pipeline, and then the number of stages, or 0 for any.
    """
    trips = plan.loop.trips.hi
    if trips < _MIN_TRIPS and asked is None:
        raise Refusal("unprofitable", f"it runs only {trips} times")
    shared = [storage for storage in kernel.allocations if storage.shared]
    if not all(storage in kernel.sizes for storage in shared):
        raise Refusal("symbolic-tile", "the block's shared memory has a symbolic size")
    tiles = {tile.storage: tile.size for tile in plan.tiles}
    stage = sum(tiles.values())
    # Counting every other buffer in full is safe whichever of them TVM later merges.
    other = sum(-(-kernel.sizes[storage] // 128) * 128 for storage in shared if storage not in tiles)
    for reduction in ops.calls_in(kernel.root.stmt, ALLREDUCE):  # It may yet get a slot for each thread.
        other += sum(
            kernel.launch.size * v.ty.dtype.itemsize + 256
            for v in reduction.args[1 : 1 + int(reduction.args[0])]
        )

    def resident(stages: int) -> int:
        by_memory = device.shared_bytes_per_sm // (other + stages * stage + _RESERVED_PER_BLOCK)
        return max(1, min(by_memory, blocks_per_sm(kernel.launch, device)))

    fitting = (shared_limit - other) // stage
    if fitting < (least := asked or 2):
        raise Refusal(
            "no-room",
            f"{least} stages need {other + least * stage} bytes of shared memory and a block may use "
            f"{shared_limit}. Make the tiles smaller",
        )
    wanted = 1 + math.ceil(_BYTES_IN_FLIGHT / (resident(1) * stage))
    stages = int(min(wanted, fitting, _MAX_STAGES, trips))
    while stages > 2 and resident(stages) < resident(1):
        stages -= 1
    return asked or max(stages, 2)
