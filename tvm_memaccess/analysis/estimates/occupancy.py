"""Estimates how many blocks of a kernel run on an SM at once."""

import math

from ...core.arch import BLOCKS_PER_SM, REGISTER_BYTES_PER_SM, WARP_SIZE, Device
from ..kernel import Kernel, Launch

_SPARE_BYTES = 96  # of registers, for a thread's addresses and counters
_MAX_THREAD_BYTES = 255 * 4  # A thread has at most 255 registers.


def blocks_per_sm(launch: Launch, device: Device) -> int:
    """The blocks on an SM at once, as limited by the grid and the number of threads."""
    by_grid = math.ceil(launch.blocks / device.sm_count) if launch.blocks else BLOCKS_PER_SM
    return max(1, min(by_grid, device.threads_per_sm // launch.size, BLOCKS_PER_SM))


def register_limit(kernel: Kernel) -> int:
    """The bytes of registers that each thread can have."""
    return min(_MAX_THREAD_BYTES, REGISTER_BYTES_PER_SM // kernel.launch.size)


def blocks_by_registers(kernel: Kernel) -> int:
    """The blocks on an SM at once, as limited by the kernel's arrays in registers."""
    sharers = {"local": 1, "wmma": WARP_SIZE}
    sizes = ((storage.scope.split(".")[0], size) for storage, size in kernel.sizes.items())
    held = sum(size // sharers[kind] for kind, size in sizes if kind in sharers)
    return REGISTER_BYTES_PER_SM // (kernel.launch.size * (held + _SPARE_BYTES))
