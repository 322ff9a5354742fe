"""Estimates which buffers a kernel streams, and which reused buffers those streams evict from a cache.

It works from the ranges of addresses, and assumes an LRU cache and blocks that start in the order of
their indices.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from ...core.arch import WARP_SIZE, Device
from ...ir.nodes import bytes_of, is_launch
from ..kernel import Access, Branch, Group, Kernel, Kind, Storage, accesses_in, walk
from ..terms import Symbol, Term, substitute, term
from .banks_and_sectors import ASSUMED_SIZE, SECTOR_BYTES, active_share, coalescing, is_scattered

_SLACK = 1.25  # Ragged edges and clamped indices make a stream seem to be read a little more than once.
_ASSUMED_BLOCKS, _ASSUMED_TRIPS = 1 << 20, 64  # where they are symbolic
_WORTHWHILE = 0.03  # of the kernel's traffic
_SATURATED = 0.9  # A buffer stays in the cache if half a window already touches this share of its bytes.
_BISECTIONS = 9


@dataclass(frozen=True)
class Reuse:
    """How a kernel's global buffers use the caches.

    Attributes:
        streams: The buffers whose bytes are touched once, in whole sectors.
        evicted: The bytes of each buffer that fits in L2, but is pushed out before it is used again.
        crowded: The same for L1, where only tables that are read at random were seen to gain.
        hot: The bytes of each buffer that is only read, by block after block and once by each.
    """

    streams: list[Storage]
    evicted: dict[Storage, int]
    crowded: dict[Storage, int]
    hot: dict[Storage, int]


def usable_l2(device: Device) -> int:
    """The L2 for data that every SM reads. From A100 on that is half, as both partitions keep a copy."""
    return device.l2_bytes // 2


def find_reuse(kernel: Kernel, device: Device) -> Reuse:
    model = _Footprints(kernel, device)
    total = {storage: model.touched(storage, 1) for storage in model.accesses}
    streams = [storage for storage in total if model.is_stream(storage, total[storage])]
    capacity = usable_l2(device)
    evicted: dict[Storage, int] = {}
    reused = sorted((s for s in total if s not in streams and total[s] <= capacity), key=total.__getitem__)
    if streams and sum(total.values()) > 2 * capacity:
        share = model.share_that_fills(capacity)
        for storage in reused:
            window, half = model.touched(storage, share), model.touched(storage, share / 2)
            fetched_again = window / share - total[storage]
            fits = sum(evicted.values()) + total[storage] <= capacity
            matters = fetched_again > max(total[storage], _WORTHWHILE * sum(total.values()))
            if fits and matters and half < _SATURATED * window:
                evicted[storage] = int(total[storage])
    hot = {s: int(total[s]) for s in total if s not in streams and model.is_hot(s, total[s])}
    tables = {s: int(total[s]) for s in reused if any(map(is_scattered, model.accesses[s]))}
    l1 = 0 if any(storage.shared for storage in kernel.allocations) else device.shared_bytes_per_sm
    is_crowded = l1 / 2 < sum(tables.values()) <= l1 < sum(total.values()) / device.sm_count
    return Reuse(streams, evicted, tables if is_crowded else {}, hot)


def uses_of_each_byte(kernel: Kernel, device: Device) -> dict[Storage, float]:
    """How often each byte of each buffer is loaded, or stored if that is more often."""
    model = _Footprints(kernel, device)
    return {
        storage: max(sum(model.traffic(a) for a in accesses if a.writes == way) for way in (False, True))
        / max(model.touched(storage, 1), 1)
        for storage, accesses in model.accesses.items()
    }


class _Footprints:
    """Counts bytes over a `share` of the run: its first blocks or, if all run at once, first iterations."""

    def __init__(self, kernel: Kernel, device: Device) -> None:
        self.launch = kernel.launch
        self.accesses: dict[Storage, list[Access]] = {}
        # An else arm is taken to be a rare form of the first one: a tail, or a case of misalignment.
        rare = {a for n in walk([kernel.root]) if isinstance(n, Branch) for a in accesses_in(n.orelse)}
        for access in kernel.accesses:
            if access.storage.is_global and access.storage.root is not None and access not in rare:
                self.accesses.setdefault(access.storage, []).append(access)
        bindings = (n.stmt for n in walk([kernel.root]) if isinstance(n, Group) and is_launch(n.stmt))
        extents = {str(b.node.thread_tag): b.value for b in bindings}
        self.grid = {
            tag: max(int(n), 1) if isinstance(n, tirx.IntImm) else _ASSUMED_BLOCKS
            for tag, n in sorted(extents.items())
            if tag.startswith("blockIdx")
        }
        self.blocks = math.prod(self.grid.values())
        self.in_waves = self.blocks > device.sm_count * max(device.threads_per_sm // self.launch.size, 1)

    def _counts(self, access: Access, share: float, blocks: int | None = None) -> dict[Symbol | str, int]:
        """How many values each thread index, block index and loop counter of the access takes."""
        counts: dict[Symbol | str, int] = {axis: axis.count for axis in self.launch.threads}
        left = blocks or math.ceil(self.blocks * (share if self.in_waves else 1))
        for tag, extent in self.grid.items():
            counts[tag] = min(left, extent)
            left = -(-left // extent)
        for depth, loop in enumerate(access.step.loops):
            trips = loop.trips.hi if math.isfinite(loop.trips.hi) else _ASSUMED_TRIPS
            counts[loop.counter] = max(math.ceil(trips * (1 if depth or self.in_waves else share)), 1)
        return counts

    def traffic(self, access: Access, blocks: int | None = None) -> int:
        counts = self._counts(access, 1, blocks)
        return int(math.prod(counts.values()) * access.pattern.width * active_share(self.launch, access))

    def touched(self, storage: Storage, share: float, blocks: int | None = None) -> float:
        """The number of distinct bytes that the share of the run touches."""
        total = 0.0
        lo, hi = math.inf, -math.inf
        size = max(math.inf if a.node is None else bytes_of(a.buffer) for a in self.accesses[storage])
        distinct = {(a.pattern.address, a.pattern.width): a for a in self.accesses[storage]}
        for (address, width), access in distinct.items():
            counts = self._counts(access, share, blocks)
            own = {s: counts.get(s) or counts.get(s.name) for s in address.symbols}
            if any(not count and s.expr is None and not s.exhaustive for s, count in own.items()):
                # Anywhere at random. A row that a block looks up is the same for all its threads.
                drawn = math.prod(counts.values()) * max(width, SECTOR_BYTES if is_scattered(access) else 0)
                total += -size * math.expm1(-drawn / size) if math.isfinite(size) else drawn
                lo, hi = -math.inf, math.inf
                continue
            ranges = {
                s: term(Symbol(s.name, 0, count - 1)) if count else Term(ASSUMED_SIZE)
                for s, count in own.items()
                if count or not s.exhaustive
            }
            address = substitute(address, ranges)
            total += math.prod(s.count for s in address.symbols) * width
            lo, hi = min(lo, address.lo), max(hi, address.hi + width)
        return min(total, hi - lo, size)

    def share_that_fills(self, capacity: int) -> float:
        low, high = -40.0, 0.0  # powers of two
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fits = sum(self.touched(storage, 2**middle) for storage in self.accesses) <= capacity
            low, high = (middle, high) if fits else (low, middle)
        return float(2**low)

    def is_stream(self, storage: Storage, footprint: float) -> bool:
        accesses = self.accesses[storage]
        if not all(access.node is not None and self._fills_sectors(access) for access in accesses):
            return False
        traffic = (sum(self.traffic(a) for a in accesses if a.kind is k) for k in (Kind.READ, Kind.WRITE))
        return max(traffic) <= _SLACK * footprint

    def _fills_sectors(self, access: Access) -> bool:
        """Whether a warp uses whole sectors. If not, it relies on the cache to keep the rest."""
        size = active_share(self.launch, access) * min(self.launch.size, WARP_SIZE) * access.pattern.width
        return size >= SECTOR_BYTES and (coalescing(self.launch, access) or 0) * _SLACK >= 1

    def is_hot(self, storage: Storage, footprint: float) -> bool:
        accesses = self.accesses[storage]
        is_read_only = not any(access.writes or access.node is None for access in accesses)
        if not is_read_only or sum(map(self.traffic, accesses)) < 2 * footprint:
            return False
        return sum(self.traffic(a, blocks=1) for a in accesses) <= _SLACK * self.touched(storage, 1, blocks=1)
