"""How threads share out a reduction. These are heuristics: they never decide whether code is right.

A row is all that one result combines, and its columns are the reduced axes, however they lie in memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from ...arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...ir.nodes import constant, loads_in, nodes_in
from ..computation import Computation, Stage, advances, may_be_at_most, size_of, unsuited

_THREADS = 256
_HELD_BYTES = 128  # of a row, in each thread
_HELD_CHUNKS = 16
_REGISTER_BYTES = 208 << 10  # of an SM's 256 KB, for the longest row that is held
_PACKED_VECTOR = 8  # columns of a packed buffer; more would scatter the loads of what it is multiplied by
_LONG_ROW = 4096
_LINE_BYTES = 128
_SPLIT_FROM_BYTES = 256 << 10  # One block reads this in about the time that another launch takes.
_PART_BYTES = 16 << 10
_BLOCKS_PER_SM = 4
_UNKNOWN = 1 << 20  # stands for a symbolic size


@dataclass(frozen=True)
class Layout:
    """`lanes` threads share a row, in chunks of `vector` columns.

    Attributes:
        members: How many such groups a block has.
        chunks: How many each thread holds. If None, it walks the row in a loop, `unrolled` at a time.
        peeled: Rows do not start at a multiple of `vector`.
        interleaved: Rows lie side by side, so neighbouring threads take neighbouring rows, `across` each.
        parts: The blocks that share a row. If there are several, each reduction ends a kernel.
    """

    vector: int
    lanes: int
    members: int
    chunks: int | None = None
    unrolled: int = 4
    peeled: bool = False
    interleaved: bool = False
    across: int = 1
    parts: int = 1


def choose_layouts(computation: Computation, stages: list[Stage], first: Stage) -> list[tuple[Any, Layout]]:
    """Each layout with the condition on the sizes under which it runs. The last one's is True."""
    loads = [
        load
        for load in loads_in(first.value)
        if set(nodes_in(load.indices, ir.Var)).issuperset([*first.axes, *first.reduced])
        and not loads_in(load.indices)
    ]
    column = list(first.reduced)[-1]
    along = [(load.source, n) for load in loads if (n := _packing(load, column))]
    beside = [load for load in loads if first.axes and advances(load, list(first.axes)[-1], 1)]
    sizes = _Sizes(computation, stages, first)
    if along:
        buffer, packed = max(along, key=lambda stream: stream[0].dtype.itemsize / stream[1])
        return sizes.split_or_not(sizes.along(buffer, packed), buffer.dtype.itemsize / packed)
    if beside:
        load = max(beside, key=lambda load: load.source.dtype.itemsize / _repeats(load, column))
        packed = _repeats(load, column)
        return sizes.split_or_not(sizes.beside(load.source, packed), load.source.dtype.itemsize / packed)
    raise unsuited("it reuses all that it reads, or reads nothing contiguously")


def _packing(load: ir.TensorLoad, column: ir.Var) -> int | None:
    """Columns for each element, if the load walks along the row."""
    return next((n for n in (1, 2, 4, 8) if advances(load, column, 1, every=n)), None)


def _repeats(load: ir.TensorLoad, column: ir.Var) -> int:
    """Adjacent columns that share an element."""
    return next((n for n in (8, 4, 2) if advances(load, column, 0, every=n - 1, start=n)), 1)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Sizes:
    def __init__(self, computation: Computation, stages: list[Stage], first: Stage) -> None:
        self.computation, self.first = computation, first
        self.is_reused = sum(bool(stage.reduced) for stage in stages) > 1
        self.result_bytes = sum(stage.value.ty.dtype.itemsize for stage in stages if stage.combine)
        self.most_threads = _power_of_two(computation.arch.threads + 1) // 2
        self.block = min(_THREADS, self.most_threads)
        self.sm_count = computation.arch.device.sm_count
        self.length, self.count = (size_of(axes, computation.index) for axes in (first.reduced, first.axes))
        self.innermost = constant(list(first.reduced.values())[-1])
        if self.innermost is None and len(first.reduced) > 1:
            raise unsuited("each element would take a division by a symbolic length")
        if len(first.reduced) > 1 and (self.innermost or 0) < 8 and (constant(self.length) or _UNKNOWN) <= 64:
            raise unsuited("it reduces a small window, for which a thread of its own is best")

    def _threads(self, lanes: int) -> int:
        return min(max(int(lanes * (self.computation.choice.threads or 1)), 1), self.most_threads)

    def _groups_of(self, lanes: int, vector: int, **more: Any) -> Layout:
        return Layout(vector, lanes, self.block // lanes if lanes <= WARP_SIZE else 1, **more)

    def along(self, buffer: ir.Var, packed: int) -> Layout:
        """For rows that are contiguous."""
        length, count = constant(self.length), constant(self.count) or _UNKNOWN
        vector = self.computation.widest(buffer) if packed == 1 else _PACKED_VECTOR
        has_few_rows = count <= _BLOCKS_PER_SM * self.sm_count
        if length is None:
            lanes = max(self._threads(2 * _THREADS if has_few_rows else _THREADS // 2), WARP_SIZE)
            return self._groups_of(lanes, math.gcd(vector, self.innermost or 0))
        peeled = bool(length % vector) and length > _LONG_ROW and len(self.first.reduced) == packed == 1
        vector = vector if peeled else math.gcd(vector, self.innermost or 0)
        size, chunks = max(vector * buffer.dtype.itemsize // packed, 1), length // vector
        most = min(_HELD_BYTES // size, _HELD_CHUNKS)
        wanted = min(max(32 // size, 2), 8)  # chunks a thread, for enough bytes in flight
        lanes = _power_of_two(-(-chunks // wanted))
        if lanes > 1 and chunks <= lanes // 2 * (wanted + wanted // 2):  # Then fewer lanes have less to skip.
            lanes //= 2
        if lanes > _THREADS:
            lanes = max(_THREADS, _power_of_two(-(-chunks // most))) if self.is_reused else _THREADS
        while lanes < chunks and lanes * count < self.sm_count * 512:  # Few rows get more threads.
            lanes *= 2
        fits_an_sm = length * max(buffer.dtype.itemsize, 4) <= _REGISTER_BYTES and size == MAX_ACCESS_BYTES
        if (
            lanes > self.most_threads > 2 * _THREADS and self.is_reused and fits_an_sm
        ):  # Fewer threads have less overhead.
            lanes, most = self.most_threads // 2, -(-chunks // (self.most_threads // 2))
        lanes = self._threads(min(lanes, self.most_threads))
        each = -(-chunks // lanes)
        return self._groups_of(lanes, vector, chunks=each if each <= most else None, peeled=peeled)

    def beside(self, buffer: ir.Var, packed: int) -> Layout:
        """For rows that lie side by side, as the columns of a matrix do."""
        length, count = (constant(size) or _UNKNOWN for size in (self.length, self.count))
        width, size = constant(list(self.first.axes.values())[-1]), buffer.dtype.itemsize
        across = math.gcd(self.computation.widest(buffer), width or 1, 8)
        vector = packed if self.innermost and self.innermost % packed == 0 else 1
        chunks, groups, unrolled = (
            length // vector,
            count // across,
            2 if vector > 1 else 4 if across > 1 else 8,
        )
        least = min(_LINE_BYTES // (across * size), WARP_SIZE, _power_of_two(groups))  # members
        lanes = 1
        while (
            lanes * unrolled < chunks
            and lanes * least < 2 * _THREADS
            and (groups * lanes < self.sm_count * 2048 or (self.is_reused and chunks > lanes * unrolled))
        ):
            lanes *= 2
        members = min(max(self.block // lanes, least), _power_of_two(groups), self.most_threads)
        lanes = min(self._threads(lanes), self.most_threads // members)
        room = self.computation.arch.static_shared // (members * across * self.result_bytes)
        while lanes > 1 and lanes + 1 > room:  # Each lane's results, and their totals, are in shared memory.
            lanes //= 2
        each = -(-chunks // lanes)
        held = each if each <= 2 * unrolled and constant(self.length) else None
        return Layout(vector, lanes, members, held, unrolled, interleaved=True, across=across)

    def split_or_not(self, whole: Layout, element_bytes: float) -> list[tuple[Any, Layout]]:
        """Long rows are split among blocks if there are too few to fill the GPU."""
        length, count, rows = constant(self.length), constant(self.count), whole.members * whole.across
        column_bytes = element_bytes * min(rows, count or rows)  # of one block
        from_length = int(_SPLIT_FROM_BYTES / column_bytes)
        blocks = -(-count // rows) if count else max(self.sm_count // 16, 1)
        parts = min(
            (_BLOCKS_PER_SM // 2 if whole.interleaved else _BLOCKS_PER_SM) * self.sm_count // blocks,
            int((length or from_length * 4) * column_bytes // _PART_BYTES),
        )
        if blocks > self.sm_count or (length or from_length) < from_length:
            parts = 1
        parts = self.computation.choice.parts or parts
        if parts == 1 or (whole.chunks and whole.chunks * whole.lanes < parts * WARP_SIZE):
            return [(True, whole)]
        lanes = whole.lanes if whole.interleaved else self.block
        split = replace(whole, chunks=None, lanes=lanes, members=whole.members if whole.interleaved else 1)
        if length is None and not whole.interleaved:  # One arm for every length keeps the code short.
            split = replace(split, peeled=split.vector > 1 and self.innermost is None)
        condition: Any = True
        if count is None:
            if not may_be_at_most(self.count, few := self.sm_count // 2 * rows):
                return [(True, whole)]
            condition = self.count <= few
        if length is None and may_be_at_most(self.length, from_length - 1):
            long = self.length >= from_length
            condition = long if condition is True else tirx.And(condition, long)
        return [(condition, replace(split, parts=parts)), *[(True, whole)] * (condition is not True)]
