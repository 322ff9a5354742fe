"""Finds a kernel's *walk*: a long loop in which each thread reads through global memory on its own."""

import math
from dataclasses import dataclass

from tvm import ir, tirx

from ...analysis.estimates.banks_and_sectors import ASSUMED_SIZE, stride_along
from ...analysis.kernel import Access, Kernel, Loop, most_trips, walk
from ...core.decisions import Refusal
from ..remap.on_host import blocks_on_host, extent_on_host

_LONG = 256  # iterations, with those of the loops inside


@dataclass(frozen=True)
class Walk:
    """`loads` are those from global memory that move with the loop, the widest first."""

    kernel: Kernel
    loop: Loop
    loads: tuple[Access, ...]

    @property
    def trips(self) -> int:
        return self.loop.constant_trips or ASSUMED_SIZE

    @property
    def threads(self) -> int:
        """In the whole grid."""
        launch = self.kernel.launch
        return launch.size * launch.blocks if launch.blocks else max(launch.size, ASSUMED_SIZE)

    @property
    def is_along_rows(self) -> bool:
        """Whether a thread's own next element is nearer than its neighbour's."""
        lead, axis = self.loads[0], self.kernel.launch.threads[0]
        return stride_along(lead, self.loop.counter) < stride_along(lead, axis)

    def conditions(self, most_threads: float) -> list[ir.Expr]:
        """On the host's values: that a symbolic walk is long, and that a symbolic grid is that small."""
        found = []
        if self.loop.constant_trips is None:
            found.append(extent_on_host(self.kernel, self.loop) >= _LONG)
        if self.kernel.launch.blocks is None and math.isfinite(most_threads):
            found.append(blocks_on_host(self.kernel) <= int(most_threads) // self.kernel.launch.size)
        return found

    def require_few(self, most_threads: float) -> None:
        if self.kernel.launch.blocks and self.threads > most_threads:
            raise Refusal("unprofitable", "it has enough threads")


def longest_walk(kernel: Kernel) -> Walk | None:
    loops = (
        node for node in walk([kernel.root]) if isinstance(node, Loop) and isinstance(node.stmt, tirx.For)
    )
    walks = []
    for loop in (loop for loop in loops if most_trips(loop.loops) == 1 < loop.trips.hi):
        reads = (access for access in loop.accesses if access.storage.is_global and not access.writes)
        loads = [access for access in reads if loop.counter in access.pattern.address.symbols]
        if any(most_trips(access.step.loops) >= _LONG for access in loads):
            loads.sort(key=lambda access: (access.pattern.address.uniform, -access.pattern.width))
            walks.append(Walk(kernel, loop, tuple(loads)))
    return max(walks, key=lambda each: each.loop.trips.hi, default=None)
