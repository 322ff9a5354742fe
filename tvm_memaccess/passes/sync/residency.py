"""Reports a kernel whose blocks may wait for others that the device cannot hold at the same time."""

import math

from tvm import tirx

from ...core.decisions import Refusal
from ...ir.foreign_calls import polls_global
from ...ir.nodes import attributes_in, constant, kernels_in
from ..context import Context
from ..pipeline.shared_limit import allocated_bytes


def report_waits(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Reports possible deadlocks, once shared buffers are merged. Registers may allow yet fewer blocks."""
    for launch in kernels_in(func.body):
        if not polls_global(launch):
            continue
        extents = {str(a.node.thread_tag): constant(a.value) for a in attributes_in(launch, "thread_extent")}
        grid = [n for tag, n in extents.items() if tag.startswith("blockIdx")]
        threads = math.prod(n or 1 for tag, n in extents.items() if tag.startswith("threadIdx"))
        room = context.arch.device.resident_blocks(threads, allocated_bytes(launch, "shared", "shared.dyn"))
        blocks = math.prod(math.inf if n is None else n for n in grid)
        if blocks > room:
            grid_words = "blocks" if blocks == math.inf else f"{blocks} blocks"
            words = (
                f"it polls global memory, and the device holds at most {room} of its {grid_words} at once. "
                "A wait for a block that is not yet resident is a deadlock. Launch no more than that, or "
                "wait only for blocks that have started"
            )
            context.declined("launch", "kernel", Refusal("may-deadlock", words))
    return func
