"""The threads of a launch, which run in waves of whole blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .clocks import SOME_LANE
from .faults import Party, Site, fault
from .happens_before import Order
from .memory import Memory, Pointer
from .races import Watcher
from .values import Value

Dim3 = tuple[int, int, int]
_BYTE_BITS, _THREAD_BITS = 34, 10


class Launch:
    """The state of one kernel launch.

    Args:
        blocks: The flat indices of the blocks to run.
        lockstep: Take each statement to end before the next begins, so that only global memory can race.
        cluster: How many blocks, adjacent along x, form a cluster.
        agents: How many mbarriers a block may have.

    Attributes:
        written: The global memories that the kernel has any way to change.
        in_flight: For a dependent launch, what the kernels that may still be running use.
        changes: Counts stores to shared and global memory, to tell waiting from progress.
        signals: Counts ordered stores and atomics.
        polls: Counts ordered loads and atomics.
        time: What the clocks last showed.
        dynamic_bytes: Of shared memory, in each block.
        undefined: The fault for the first use of an undefined value.
    """

    def __init__(
        self,
        grid: Dim3,
        shape: Dim3,
        blocks: Any,
        sites: Sequence[Site],
        lockstep: bool,
        cluster: int = 1,
        agents: int = 0,
    ) -> None:
        self.grid, self.shape, self.blocks, self.sites, self.lockstep = grid, shape, blocks, sites, lockstep
        self.size = math.prod(shape)
        self.cluster = cluster
        self.order = Order(len(blocks), -(-self.size // 32), cluster, agents)
        self.written: set[Memory] = set()
        self.in_flight: list[Any] = []
        self.changes = 0
        self.signals = 0
        self.polls = 0
        self.time = 0
        self.dynamic_bytes = 0
        self.undefined: Exception | None = None
        self.spawned: list[Any] = []  # The host function's launches.

    def watch(self, memory: Memory) -> None:
        ordering = memory.scope == "global" or not self.lockstep
        memory.watcher = Watcher(memory, self.order, self.party, ordering)

    def party(self, actor: Any, verb: str, site: Any) -> Party:
        """Describes an actor for a fault's message. `site` may instead be the time of an event."""
        actor = self.order.starters.get(int(actor) >> 6, actor)
        block, warp = divmod(int(actor) >> 6, self.order.warps)
        z, y, x = (int(i) for i in np.unravel_index(self.blocks[block], self.grid[::-1]))
        thread = None if actor & 63 == SOME_LANE else warp * 32 + int(actor & 63)
        return Party((x, y, z), thread, warp, verb, site if type(site) is Site else self.order.sites[site])


class Wave:
    """Some blocks of a launch, which NumPy runs side by side.

    Attributes:
        in_step: No thread has been left behind, so that a variable needs only its latest value.
        polled: Some thread has just loaded again, coherently, what it had loaded before.
        waiting: The threads that stand at a named barrier or an mbarrier.
        woken: Some of those have just been let go.
        has_waited: The threads that have waited for the kernels before theirs.
        state: What operations keep from one statement to the next, by a key of their own.
    """

    def __init__(self, launch: Launch, first: int, blocks: int, variables: list[Any]) -> None:
        self.launch, self.first, self.blocks, self.variables = launch, first, blocks, list(variables)
        self.count = blocks * launch.size
        self.everyone = Threads(self, np.arange(self.count))
        self.shared: list[Memory] = []
        self.in_step, self.polled, self.woken = True, False, False
        self.waiting, self.has_waited = (np.zeros(self.count, bool) for _ in range(2))
        self.state: dict[Any, Any] = {}

    def wake(self, ids: Any) -> None:
        self.waiting[ids] = False
        self.woken = True


class Threads:
    """Threads of a wave that stand at one statement. `ids` is sorted, and a value has a row for each."""

    def __init__(self, wave: Wave, ids: Any) -> None:
        self.wave, self.ids, self.count = wave, ids, len(ids)
        self.launch: Launch = wave.launch
        self.whole = self.count == wave.count

    @cached_property
    def block(self) -> Any:
        """Each thread's block, counted from the first of the wave."""
        return self.ids // self.launch.size

    @cached_property
    def index(self) -> Any:
        """The flat index in the block."""
        return self.ids % self.launch.size

    @cached_property
    def warp(self) -> Any:
        """Each thread's warp, counted from the first of the wave."""
        return self.block * self.launch.order.warps + self.index // 32

    @cached_property
    def lane(self) -> Any:
        return self.index % 32

    @cached_property
    def actor(self) -> Any:
        return ((self.warp + self.wave.first * self.launch.order.warps) * 64 + self.lane).astype(np.int32)

    @cached_property
    def lanes_present(self) -> Any:
        """For each thread, a bit for each lane of its warp that is among these threads."""
        return np.bincount(self.warp, 2.0**self.lane).astype(np.int64)[self.warp]

    @cached_property
    def lanes_existing(self) -> Any:
        return (1 << np.minimum(self.launch.size - self.index // 32 * 32, 32)) - 1

    def rows_in(self, memory: Memory) -> Any:
        if memory.scope == "local":
            return self.ids
        return self.block if memory.scope == "shared" else np.zeros_like(self.ids)

    def where(self, chosen: Any) -> Threads:
        return Threads(self.wave, self.ids[chosen])

    def united(self, other: Threads | None) -> Threads:
        if other is None:
            return self
        if self.count + other.count == self.wave.count:
            return self.wave.everyone
        return Threads(self.wave, np.sort(np.concatenate([self.ids, other.ids]), kind="stable"))

    def get(self, slot: int) -> Any:
        value = self.wave.variables[slot]
        return value if self.whole else value.take(self.ids)

    def set(self, slot: int, value: Value | Pointer) -> None:
        wave = self.wave
        rows = len((value.offset if isinstance(value, Pointer) else value).data)
        if not self.whole and not (wave.in_step and rows == 1):
            value = value.put(self.ids, None if wave.in_step else wave.variables[slot], wave.count)
        wave.variables[slot] = value

    def party(self, row: Any, verb: str, site: Site) -> Party:
        return self.launch.party(self.actor[row], verb, site)

    def taint(self, site: Site, byte: Any = 0) -> Any:
        """Each thread's taint for an undefined value, which encodes the site, the byte and the thread."""
        return ((site.number + 1 << _BYTE_BITS) + byte << _THREAD_BITS) + self.index[:, None]

    def require_defined(self, value: Value, use: str, site: Site) -> None:
        """Notes a use of an undefined value. It is raised at the end, unless it proves to be a race."""
        if value.taint is None or self.launch.undefined or not value.taint.any():
            return
        row, lane = np.argwhere(value.taint)[0]
        rest, thread = divmod(int(value.taint[row, lane]), 1 << _THREAD_BITS)
        number, byte = divmod(rest, 1 << _BYTE_BITS)
        user, origin = self.party(row, f"uses it in {use}", site), self.launch.sites[number - 1]
        source = user._replace(thread=thread, verb="reads it", site=origin)
        if origin.buffer is None:
            what, advice = "a value from outside a shuffle's mask", "Read a lane that takes part."
        else:
            what, advice = "an uninitialised value", "Store to it first, or guard its use."
        parties = [source, user]
        place = (origin.buffer, origin.buffer and byte)
        self.launch.undefined = fault("uninitialised", f"{what} reaches {use}", parties, advice, *place)
