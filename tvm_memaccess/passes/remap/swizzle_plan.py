"""Finds a layout of a shared buffer with fewer bank conflicts.

Each layout is a one-to-one map of byte addresses, so it is right whenever every access goes through it and
each vector stays whole. The count of conflicts is an estimate from a block's first warp.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, tirx

from ...analysis.estimates.banks_and_sectors import (
    ROW_BYTES,
    active_share,
    is_scattered,
    starts_of,
    wavefronts,
)
from ...analysis.kernel import Access, Kernel, Loop, Storage, counters
from ...analysis.terms import Apply, Symbol, Term, apply, evaluate, substitute, term
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.nodes import ACCESS_PTR, name_of

_XOR_GRANULES = (16, 8, 4)  # bytes, in order of preference
_PADDINGS = (*_XOR_GRANULES, 32, 64)
_LEAST_PERIOD = 4  # paddings, so that padding adds at most a quarter
_ASSUMED_TRIPS = 64  # where a loop's length is symbolic, or longer
_FINALISTS = 8
_INDEXING = 0.25  # of a turn of the banks, for one more operation in an address
_TILE_CALLS = "tirx.tvm_load_matrix_sync", "tirx.tvm_store_matrix_sync"
_TILE_ALIGNMENT = 32  # bytes
_TILE_ROWS = 16
_ADDRESS = Symbol("address", 0)


@dataclass(frozen=True)
class BankLayout:
    """After every `period` bytes, adds `granule` bytes of padding, or permutes granules by XOR."""

    period: int
    granule: int
    is_padded: bool

    def place(self, address: Term, unit: int = 1) -> Term:
        """Maps an address to its place in the layout. Both count units of `unit` bytes."""
        line = apply("div", address, Term(self.period // unit))
        granule = self.granule // unit
        if self.is_padded:
            return address + line * granule
        return apply("xor", address, apply("mod", line, Term(ROW_BYTES // self.granule)) * granule)

    def size(self, old: int) -> int:
        return old + -(-old // self.period) * self.granule if self.is_padded else old + -old % ROW_BYTES

    def __str__(self) -> str:
        if self.is_padded:
            return f"{self.granule} bytes of padding after every {self.period}"
        return f"{self.granule}-byte pieces permuted by XOR with the number of their {self.period}-byte line"


@dataclass(frozen=True)
class SwizzlePlan:
    """A new layout for a buffer. `before` and `after` are its accesses' times over that without conflicts."""

    storage: Storage
    layout: BankLayout
    before: float
    after: float


def tile_call(access: Access) -> ir.Call | None:
    """The call, if wmma loads or stores a tile through `access_ptr`, with a constant stride between rows."""
    call: Any = getattr(access.step.stmt, "value", None)
    is_tile = access.collective and name_of(call) in _TILE_CALLS and name_of(call.args[5]) == ACCESS_PTR
    if not is_tile or not isinstance(call.args[6], tirx.IntImm):
        return None
    kind, data, *_ = call.args[5].args
    return call if name_of(data) == "tirx.buffer_data" and kind.ty.dtype.bits % 8 == 0 else None


def _tile_stride(access: Access) -> int:
    """In bytes. 0 if the access is no tile."""
    call = tile_call(access)
    return 0 if call is None else int(call.args[6]) * call.args[5].args[0].ty.dtype.itemsize


def _keeps_tile(access: Access, layout: BankLayout) -> bool:
    """Whether the tile's rows stay whole and evenly spaced, and its start as aligned as wmma needs."""
    address = access.pattern.address
    if not layout.is_padded or layout.period != _tile_stride(access) or layout.granule % MAX_ACCESS_BYTES:
        return False
    rows = {symbol: Term() for symbol in address.symbols if symbol.expr is None and symbol.exhaustive}
    is_aligned = layout.place(substitute(address, rows)).divisor % _TILE_ALIGNMENT == 0
    return (
        is_aligned and apply("mod", address, Term(layout.period)).hi + access.pattern.width <= layout.period
    )


def _stored_by(access: Access) -> str | None:
    return name_of(access.node.value) if isinstance(access.node, tirx.BufferStore) else None


def _count(kernel: Kernel, access: Access) -> float:
    """How often a warp makes the access. A load that a loop does not change stays in a register."""
    symbols = access.pattern.address.symbols

    def repeats_it(loop: Loop) -> bool:
        return loop.counter in symbols or any(a.writes and a.storage is access.storage for a in loop.accesses)

    trips = math.prod(min(loop.trips.hi, _ASSUMED_TRIPS) for loop in access.step.loops if repeats_it(loop))
    warps = min(active_share(kernel.launch, access) * WARP_SIZE / starts_of(kernel.launch, access).size, 1)
    return trips * warps * (access.length if access.element in symbols else 1)


def _joined(access: Access, addresses: set[Term]) -> int:
    """The bytes that NVRTC may move at once, by joining the access with its neighbours."""
    address = access.pattern.address
    width = min(access.pattern.width, MAX_ACCESS_BYTES)
    if _stored_by(access) == ops.ASYNC_COPY:
        return width
    steps = {abs(address.parts.get(n.counter, 0)): n.constant_trips or 1 for n in access.step.loops}
    while width < MAX_ACCESS_BYTES:
        by_loop = any(0 < step <= width < step * trips for step, trips in steps.items())
        if not (by_loop or address + width in addresses or address - width in addresses):
            break
        width *= 2
    return width


class _Traffic:
    """The warp-wide requests that a buffer's accesses make, each with how often it is made."""

    def __init__(self, kernel: Kernel, accesses: list[Access]) -> None:
        accesses = [a for a in accesses if not is_scattered(a) and _stored_by(a) != ops.LANDED]
        addresses = {access.pattern.address for access in accesses}
        self.counts = {access: _count(kernel, access) for access in accesses}
        self.requests: dict[tuple[tuple[int, ...], int, int], float] = defaultdict(float)
        for access, count in self.counts.items():
            if stride := _tile_stride(access):  # As in ldmatrix, each lane names 16 bytes of a row.
                column, row = np.divmod(np.arange(WARP_SIZE), _TILE_ROWS)
                starts = row * stride + column * MAX_ACCESS_BYTES
                self.requests[tuple(starts.tolist()), MAX_ACCESS_BYTES, MAX_ACCESS_BYTES] += count
                continue
            starts = starts_of(kernel.launch, access)
            width = min(access.pattern.width, MAX_ACCESS_BYTES)
            joined = max(math.gcd(_joined(access, addresses), *(starts - starts[0]).tolist()), width)
            starts = starts - starts[0] + starts[0] % ROW_BYTES // joined * joined
            self.requests[tuple(starts.tolist()), width, joined] += count

    def cost(self, layout: BankLayout | None = None, ideal: bool = False) -> float:
        """The turns that the banks take for all requests. If `ideal`, all lanes use one address."""
        total = 0.0
        placed = layout.place(term(_ADDRESS)) if layout else term(_ADDRESS)
        for (starts, width, joined), count in self.requests.items():
            at = evaluate(placed, {_ADDRESS: np.zeros(len(starts), int) if ideal else np.array(starts)})
            joined = max(math.gcd(joined, layout.granule, layout.period) if layout else joined, width)
            total += count * wavefronts(at, joined) * width / joined
        return total


def is_seen(access: Access) -> bool:
    return access.node is not None or tile_call(access) is not None


def has_conflicts(kernel: Kernel, storage: Storage) -> bool:
    traffic = _Traffic(kernel, list(filter(is_seen, kernel.accesses_to(storage))))
    return traffic.cost() > traffic.cost(ideal=True)


def vector_stride(access: Access, layout: BankLayout) -> int | None:
    """The bytes between a vector's elements in the layout. None if they are uneven, or a run is broken."""
    if _stored_by(access) in (ops.ASYNC_COPY, ops.LANDED):  # Only a guard may show that it is aligned.
        whole = math.gcd(layout.period, layout.granule) % access.pattern.width == 0
        return access.elements.width if whole and isinstance(access.node.indices[0], tirx.Ramp) else None
    placed = layout.place(access.elements.address)
    stride = placed.parts.get(access.element, 0)  # type: ignore[arg-type]
    rest = placed - term(access.element) * stride  # type: ignore[arg-type]
    if access.element in rest.symbols or not isinstance(access.node.indices[0], tirx.Ramp):
        return None
    if access.element in access.pattern.address.symbols:
        return stride
    aligned = math.gcd(access.pattern.address.divisor, access.pattern.width, MAX_ACCESS_BYTES)
    return stride if stride == access.elements.width and rest.divisor % aligned == 0 else None


def _indexing(access: Access, layout: BankLayout) -> float:
    """How many more operations that depend on a loop the address takes."""

    def operations(value: Term) -> int:
        counted = counters(access.step.loops)
        return sum(isinstance(atom, Apply) and not counted.isdisjoint(atom.symbols) for atom in value.parts)

    return max(operations(layout.place(access.elements.address)) - operations(access.elements.address), 0)


def plan_swizzle(kernel: Kernel, storage: Storage, spare_bytes: float) -> SwizzlePlan:
    """The best layout that adds at most `spare_bytes`. Raises Refusal if none lessens the conflicts."""
    accesses = kernel.accesses_to(storage)
    tiles = [access for access in accesses if _tile_stride(access)]
    plain = [access for access in accesses if access not in tiles]
    is_hidden = any(a.node is None or a.collective or len(a.node.indices) > 1 for a in plain)
    if is_hidden or list(kernel.storages.values()).count(storage) > 1:
        words = "it is used through a pointer or another view, whose addresses are not seen"
        raise Refusal("not-plain", words)
    root = storage.root
    if storage not in kernel.sizes or root is None or root.dtype.bits % 8 or root.dtype.lanes > 1:
        raise Refusal("not-plain", "it is not a constant number of whole-byte scalars")
    size, unit = kernel.sizes[storage], root.dtype.itemsize
    traffic = _Traffic(kernel, accesses)
    strides = {abs(b - a) for starts, _, _ in traffic.requests for a, b in itertools.pairwise(starts)}
    lines = [ROW_BYTES << i for i in range(size.bit_length()) if ROW_BYTES << i < size]
    periods = sorted({*lines, *(n for n in strides if n >= ROW_BYTES // 2 and n % unit == 0)}, reverse=True)
    layouts = [BankLayout(n, g, True) for n in periods for g in _PADDINGS if unit <= g <= n // _LEAST_PERIOD]
    layouts += [BankLayout(n, g, False) for n in lines for g in _XOR_GRANULES if unit <= g]
    layouts = [layout for layout in layouts if all(_keeps_tile(access, layout) for access in tiles)]
    vectors = list({access.elements: access for access in accesses if access.element}.values())
    costs = {layout: traffic.cost(layout) for layout in layouts if layout.size(size) - size <= spare_bytes}
    before, least = traffic.cost(), traffic.cost(ideal=True)
    finalists: dict[BankLayout, float] = {}
    for layout in sorted(costs, key=costs.__getitem__):
        is_candidate = costs[layout] < before and len(finalists) < _FINALISTS
        if is_candidate and all(vector_stride(a, layout) is not None for a in vectors):
            operations = sum(n * _indexing(a, layout) for a, n in traffic.counts.items())
            finalists[layout] = costs[layout] + _INDEXING * operations
    if not finalists:
        raise Refusal("no-layout", "no padding or XOR that fits and keeps its vectors whole lessens them")
    best = min(finalists, key=finalists.__getitem__)
    return SwizzlePlan(storage, best, before / least, finalists[best] / least)
