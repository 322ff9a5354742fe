"""How threads share out a row. These are heuristics: they never decide whether code is right."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvm import ir

from ...analysis.kernel import WARP_SIZE
from ...intrinsics import ops
from ...options import Device
from .patch import widest
from .stages import Stage, advances, constant, loads_in, size_of, unsuited

_THREADS = 256
_HELD_BYTES = 128  # of a row, in each thread
_HELD_CHUNKS = 16
_PACKED_VECTOR = 8  # columns of a packed buffer; more would scatter the loads of what it is multiplied by
_LONG_ROW = 4096


@dataclass(frozen=True)
class Layout:
    """`lanes` threads share a row, in chunks of `vector` columns.

    Attributes:
        chunks: How many each thread holds. If None, it walks the row in a loop.
        peeled: Rows do not start at a multiple of `vector`.
    """

    vector: int
    lanes: int
    chunks: int | None = None
    peeled: bool = False

    @property
    def rows(self) -> int:
        """In a block."""
        return _THREADS // self.lanes if self.lanes <= WARP_SIZE else 1


def _packing(load: ir.TensorLoad, first: Stage) -> int | None:
    """Columns for each element, if the load walks along the row, and reads other elements for each row."""
    index, last = load.indices[0], list(first.reduced)[-1]
    if not set(ops.nodes_in(index, ir.Var)).issuperset([*first.axes, *first.reduced]) or loads_in(index):
        return None
    return next((n for n in (1, 2, 4, 8) if advances(load, last, 1, every=n)), None)


def choose_layout(stages: list[Stage], first: Stage, index: str, device: Device) -> Layout:
    streams = [(load.source, n) for load in loads_in(first.value) if (n := _packing(load, first))]
    if not streams:
        raise unsuited("it reduces across rows, or reuses all that it reads")
    buffer, packed = max(streams, key=lambda stream: stream[0].dtype.itemsize / stream[1])
    length, count = (constant(size_of(axes, index)) for axes in (first.reduced, first.axes))
    innermost = list(first.reduced.values())[-1]
    vector = widest(buffer) if packed == 1 else _PACKED_VECTOR
    has_few_rows = count is not None and count <= 4 * device.sm_count
    if length is None:
        if len(first.reduced) > 1:
            raise unsuited("each element would take a division by a symbolic length")
        return Layout(vector, 2 * _THREADS if has_few_rows else _THREADS // 2)
    is_reused = sum(bool(stage.reduced) for stage in stages) > 1
    if is_reused and length * buffer.dtype.itemsize > _HELD_BYTES * 1024:
        raise unsuited("its rows are too long to be read just once")
    if length % vector and length > _LONG_ROW and len(first.reduced) == packed == 1:
        return Layout(vector, _THREADS, peeled=True)
    vector = math.gcd(vector, int(innermost))
    size, chunks = max(vector * buffer.dtype.itemsize // packed, 1), length // vector
    most = min(_HELD_BYTES // size, _HELD_CHUNKS)
    wanted = min(max(32 // size, 2), 8)  # chunks a thread, for enough bytes in flight
    lanes = _power_of_two(-(-chunks // wanted))
    if lanes > 1 and chunks <= lanes // 2 * (wanted + wanted // 2):  # Then fewer lanes have less to skip.
        lanes //= 2
    if lanes > _THREADS:
        lanes = max(_THREADS, _power_of_two(-(-chunks // most))) if is_reused else _THREADS
    while lanes < chunks and lanes * (count or 1 << 20) < device.sm_count * 512:  # Few rows get more threads.
        lanes *= 2
    lanes = min(lanes, 1024)
    return Layout(vector, lanes, each if (each := -(-chunks // lanes)) <= most else None)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
