"""How threads divide a reduction. These are heuristics: they never decide whether code is right.

A row is all that one result combines, and its columns are the reduced axes, however they lie in memory.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from ...compute.computation import (
    Computation,
    Formula,
    advances,
    expressions_of,
    may_be_at_most,
    power_of_two,
    size_of,
    unsuited,
)
from ...compute.plans import Cost, cost_of
from ...compute.reducers import Extremum
from ...compute.traffic import traffic_of
from ...core.arch import MAX_ACCESS_BYTES, MAX_CLUSTER, WARP_SIZE
from ...ir.layout import Layout
from ...ir.nodes import constant, loads_in, nodes_in
from ...tile.parts.spreads import row_layout
from ..matmul.match import suits_dlight
from ..scan.match import is_scan
from ..window.match import is_window
from .match import in_batches

_THREADS = 256
_HELD_BYTES = 128  # of a row, in each thread
_HELD_CHUNKS, _WARP_CHUNKS = 16, 256  # in a thread, and in a row that one warp may take
_REGISTER_BYTES = 208 << 10  # of an SM's 256 KB, for the longest row that is held
_PACKED_VECTOR = 8  # columns of a packed buffer; more would scatter the loads of what it is multiplied by
_LONG_ROW = 4096
_LINE_BYTES = 128
_SPLIT_FROM_BYTES = 256 << 10  # One block reads this in about the time that another launch takes.
_PART_BYTES = 16 << 10
_BLOCKS_PER_SM = 4
_CLUSTER_FROM = 16 << 10  # terms, beyond which an SM could hold only one row, and would idle between passes
_FLIGHT_BYTES, _FLIGHT_CHUNKS = 32, 8  # that a thread should load at once: the aim, and the most
_ROW_THREADS_PER_SM, _COLUMN_THREADS_PER_SM = 512, 2048  # that fill the GPU: contiguous and interleaved rows
_MOST_OWN_ROWS = 8  # interleaved ones, in a thread
_SMS_PER_BLOCK = 16  # assumed for a symbolic number of rows, where splitting them is weighed
_CLUSTER_TERMS = 32, 48  # in a thread: the aim, and the most
_FEW_TERMS, _HELD_TERMS = 32, 48  # in an interleaved row that one thread takes whole, and in all its rows
_MERGE_INSTRUCTIONS = 2  # for each step that combines two threads' results
_MERGE_NANOS = 400  # that even one row takes
_REQUESTS_FACTOR = 1.5  # A row's loads come in one burst.
_UNKNOWN = 1 << 20  # stands for a symbolic size


@dataclass(frozen=True)
class RowConfig:
    """How a block divides a reduction. A group of `threads_per_row` threads reduces `rows_per_thread` rows.

    Attributes:
        vector: The adjacent columns that a thread handles together, which are called a chunk.
        chunks: How many a thread holds in registers. If None, it loops along the row, `unrolled` at a time.
        peeled: Rows do not start at a multiple of `vector`, so their ends are handled by single elements.
        interleaved: Rows lie side by side in memory, so neighbouring threads take neighbouring rows.
        parts: How many blocks share a row. If there are several, each reduction ends a kernel.
        is_cluster: Those blocks form a cluster instead, and combine their results within one kernel.
    """

    vector: int
    threads_per_row: int
    groups_per_block: int
    chunks: int | None = None
    unrolled: int = 4
    peeled: bool = False
    interleaved: bool = False
    rows_per_thread: int = 1
    parts: int = 1
    is_cluster: bool = False

    @property
    def rows(self) -> int:
        return self.groups_per_block * self.rows_per_thread

    def layout(self, vector: int, count: int) -> Layout:
        """That of a tile in which each thread has `count` chunks of `vector` columns."""
        sizes = self.groups_per_block, self.rows_per_thread, self.threads_per_row
        return row_layout(*sizes, vector, count, self.interleaved)


Arms = list[tuple[ir.Expr | bool, RowConfig]]


def choose_configs(computation: Computation, formulas: list[Formula], first: Formula) -> Arms:
    """Each config with the condition on the sizes under which it runs. The last one's is True."""
    sizes = _Sizes(computation, formulas, first)
    if any(map(is_scan, formulas)):
        raise unsuited("it has a scan")
    if is_window(first, computation.index) and sizes.has_many_rows and not sizes.is_reused:
        raise unsuited("it reduces a small window, for which a thread of its own is best")
    axes = {*first.axes, *first.reduced}
    column = list(first.reduced)[-1]
    direct = (load for load in loads_in(first.value) if not loads_in(load.indices))
    loads = [load for load in direct if axes.issubset(nodes_in(load.indices, ir.Var))]
    along = [(load.source, n) for load in loads if (n := _packing(load, column))]
    beside = [load for load in loads if first.axes and advances(load, list(first.axes)[-1], 1)]
    if along:
        buffer, packed = max(along, key=lambda stream: stream[0].dtype.itemsize / stream[1])
        configs = sizes.split_or_not(sizes.along(buffer, packed), buffer.dtype.itemsize / packed)
        return sizes.with_clusters(configs) if packed == 1 else configs
    if beside:
        load = max(beside, key=lambda load: load.source.dtype.itemsize / _repeats(load, column))
        packed = _repeats(load, column)
        return sizes.split_or_not(sizes.beside(load.source, packed), load.source.dtype.itemsize / packed)
    contiguous = [load.source for load in loads_in(first.value) if advances(load, column, 1)]
    is_long = (constant(sizes.length) or _UNKNOWN) >= _THREADS
    if suits_dlight(first) or not (sizes.is_reused or (is_long and contiguous) or not sizes.has_many_rows):
        raise unsuited("it reuses all that it reads, or reads nothing contiguously")
    buffer = contiguous[0] if contiguous else first.target.source
    return sizes.split_or_not(sizes.along(buffer, 1), buffer.dtype.itemsize)


def costs_of(computation: Computation, formulas: list[Formula], config: RowConfig) -> tuple[Cost, ...]:
    """One for each kernel. A row that is not held in registers is read again for each walk."""
    first = next(formula for formula in formulas if formula.combine)
    device = computation.arch.device
    count, length = computation.count(first.axes), computation.count(first.reduced)
    order, vector = first.axes | first.reduced, config.vector
    if config.interleaved:
        order, vector = (
            dict(list(first.axes.items())[:-1]) | first.reduced | first.axes,
            config.rows_per_thread,
        )
    along = [formula for formula in formulas if formula.reduced]
    traffic = traffic_of(computation, expressions_of(along), order, vector)
    walks = sum(bool(batch[0].reduced) for batch in in_batches(formulas))
    threads = config.threads_per_row * config.groups_per_block
    blocks = -(-count // config.rows) * config.parts
    merges = (
        sum(bool(f.combine) for f in formulas) * config.threads_per_row.bit_length() * _MERGE_INSTRUCTIONS
    )
    traffic = replace(traffic, instructions=traffic.instructions + count * length + blocks * threads * merges)
    trips: float = walks
    if config.chunks is None:
        trips = walks * math.ceil(
            length / (config.parts * config.threads_per_row * config.vector * config.unrolled)
        )
        traffic = replace(traffic, sectors=traffic.sectors * (walks + 1) / 2)
    cost = cost_of(traffic, device, blocks, threads, trips)
    cost = replace(cost, requests=cost.requests * _REQUESTS_FACTOR, start=_MERGE_NANOS)
    if config.parts == 1 or config.is_cluster:
        return (cost,)
    more = Cost(memory=cost.memory / 2)
    return cost, *[more] * (walks - 1), *([] if any(not f.combine for f in along) else [Cost()])


def _packing(load: ir.TensorLoad, column: ir.Var) -> int | None:
    """How many columns one element of the load serves, if the load is contiguous along the row."""
    return next((n for n in (1, 2, 4, 8) if advances(load, column, 1, every=n)), None)


def _repeats(load: ir.TensorLoad, column: ir.Var) -> int:
    """How many adjacent columns load the same element."""
    return next((n for n in (8, 4, 2) if advances(load, column, 0, every=n - 1, start=n)), 1)


class _Sizes:
    def __init__(self, computation: Computation, formulas: list[Formula], first: Formula) -> None:
        self.computation = computation
        self.first = first
        self.is_reused = sum(bool(batch[0].reduced) for batch in in_batches(formulas)) > 1
        self.result_bytes = sum(max(f.value.ty.dtype.itemsize, 4) for f in formulas if f.combine)
        self.most_threads = computation.arch.power_of_two_threads
        # An argmax waits longer for each term, so it needs more threads to keep as many bytes in flight.
        self.effort = 2 if isinstance(first.combine, Extremum) else 1
        self.block = min(_THREADS, self.most_threads)
        self.sm_count = computation.arch.device.sm_count
        self.length, self.count = (size_of(axes, computation.index) for axes in (first.reduced, first.axes))
        self.innermost = constant(list(first.reduced.values())[-1])
        count, length = (constant(size) or _UNKNOWN for size in (self.count, self.length))
        self.has_many_rows = count >= self.sm_count * _THREADS or length <= 2 * WARP_SIZE

    def _threads(self, threads: int) -> int:
        return min(max(int(threads * (self.computation.choice.threads or 1)), 1), self.most_threads)

    def _groups_of(self, threads: int, vector: int, **more: Any) -> RowConfig:
        return RowConfig(vector, threads, self.block // threads if threads <= WARP_SIZE else 1, **more)

    def along(self, buffer: ir.Var, packed: int) -> RowConfig:
        """The config for rows that are contiguous in memory."""
        length = constant(self.length)
        count = self.computation.expected(self.count) or _UNKNOWN
        vector = self.computation.widest(buffer) if packed == 1 else _PACKED_VECTOR
        has_few_rows = count <= _BLOCKS_PER_SM * self.sm_count
        if length is None:
            threads = 2 * _THREADS if has_few_rows else _THREADS // 2
            usual_chunks = -(-(self.computation.expected(self.length) or _UNKNOWN) // vector)
            threads = max(self._threads(min(threads, power_of_two(usual_chunks))), WARP_SIZE)
            return self._groups_of(threads, math.gcd(vector, self.innermost or 0))
        peeled = bool(length % vector) and length > _LONG_ROW and len(self.first.reduced) == packed == 1
        vector = vector if peeled else math.gcd(vector, self.innermost or 0)
        size = max(vector * buffer.dtype.itemsize // packed, 1)
        chunks = length // vector
        most = min(_HELD_BYTES // size, _HELD_CHUNKS)
        wanted = min(max(_FLIGHT_BYTES // size, 2), _FLIGHT_CHUNKS)  # chunks for each thread
        threads = power_of_two(-(-chunks // wanted))
        if threads > 1 and chunks <= threads // 2 * (wanted + wanted // 2):
            threads //= 2  # Fewer threads then have less to skip.
        if not self.is_reused and chunks <= _WARP_CHUNKS and count >= self.sm_count * WARP_SIZE:
            threads = min(threads, WARP_SIZE)  # With a block for each row, starting them would be the limit.
        if threads > _THREADS:
            threads = max(_THREADS, power_of_two(-(-chunks // most))) if self.is_reused else _THREADS
        while threads < chunks and threads * count < self.sm_count * _ROW_THREADS_PER_SM * self.effort:
            threads *= 2  # Few rows get more threads.
        fits_an_sm = length * max(buffer.dtype.itemsize, 4) <= _REGISTER_BYTES and size == MAX_ACCESS_BYTES
        if threads > self.most_threads > 2 * _THREADS and self.is_reused and fits_an_sm:
            # Fewer threads leave more of the SM's registers for the row.
            threads = self.most_threads // 2
            most = -(-chunks // threads)
        threads = self._threads(min(threads, self.most_threads))
        each = -(-chunks // threads)
        return self._groups_of(threads, vector, chunks=each if each <= most else None, peeled=peeled)

    def beside(self, buffer: ir.Var, packed: int) -> RowConfig:
        """The config for rows that are interleaved in memory, as the columns of a matrix are."""
        length = constant(self.length) or _UNKNOWN
        count = self.computation.expected(self.count) or _UNKNOWN
        width = constant(list(self.first.axes.values())[-1])
        rows = math.gcd(self.computation.widest(buffer), width or 1, _MOST_OWN_ROWS)
        vector = packed if self.innermost and self.innermost % packed == 0 else 1
        chunks, all_groups = length // vector, count // rows
        unrolled = 2 if vector > 1 else 4 if rows > 1 else 8
        in_a_line = _LINE_BYTES // (rows * buffer.dtype.itemsize)
        least = min(in_a_line, WARP_SIZE, power_of_two(all_groups))  # groups in a block
        if self.is_reused and length <= _FEW_TERMS and count >= 2 * rows * self.sm_count * _THREADS:
            rows = min(rows, power_of_two(_HELD_TERMS // length + 1) // 2)
            return RowConfig(vector, 1, self.block, chunks, interleaved=True, rows_per_thread=rows)
        threads = 1
        wanted = math.inf if self.is_reused else self.sm_count * _COLUMN_THREADS_PER_SM / all_groups
        wanted *= 2 if rows == 1 else 1  # Single elements take more threads to keep enough bytes in flight.
        while threads * unrolled < chunks and threads * least < 2 * _THREADS and threads < wanted:
            threads *= 2
        groups = min(max(self.block // threads, least), power_of_two(all_groups), self.most_threads)
        threads = min(self._threads(threads), self.most_threads // groups)
        room = self.computation.arch.static_shared // (groups * rows * self.result_bytes)
        while threads > 1 and threads + 1 > room:  # Shared memory holds the partial results and the totals.
            threads //= 2
        each = -(-chunks // threads)
        held = each if each <= 2 * unrolled and constant(self.length) else None
        return RowConfig(vector, threads, groups, held, unrolled, interleaved=True, rows_per_thread=rows)

    def with_clusters(self, configs: Arms) -> Arms:
        """Gives a cluster each long row that is used again. It holds the row, or rereads a symbolic one."""
        length = constant(self.length)
        last = configs[-1][1]
        aim, most = _CLUSTER_TERMS
        threads = 2 * _THREADS
        computation = self.computation
        can = computation.may_cluster and self.most_threads >= threads and not computation.choice.parts
        if not can or not self.is_reused or (length or math.inf) <= _CLUSTER_FROM:
            return configs
        cluster = replace(
            last, threads_per_row=threads, groups_per_block=1, parts=MAX_CLUSTER, is_cluster=True
        )
        if length is None:
            looping = replace(cluster, peeled=last.vector > 1 and self.innermost is None)
            return [*configs[:-1], (self.length > 4 * _CLUSTER_FROM, looping), configs[-1]]
        if length > MAX_CLUSTER * self.most_threads * most:
            return configs
        parts = min(power_of_two(-(-length // (_THREADS * aim))), MAX_CLUSTER)
        threads = self._threads(max(power_of_two(-(-length // (parts * most))), _THREADS))
        each = -(-(length // last.vector) // (parts * threads))
        held = each if each * last.vector <= 2 * most and threads >= WARP_SIZE else None
        return [(True, replace(cluster, threads_per_row=threads, parts=parts, chunks=held))]

    def split_or_not(self, whole: RowConfig, element_bytes: float) -> Arms:
        """Long rows are split among blocks if there are too few to fill the GPU."""
        length, count = constant(self.length), constant(self.count)
        rows = whole.rows
        column_bytes = element_bytes * min(rows, count or rows)  # of one block
        from_length = int(_SPLIT_FROM_BYTES / column_bytes)
        blocks = -(-count // rows) if count else max(self.sm_count // _SMS_PER_BLOCK, 1)
        parts = _BLOCKS_PER_SM // 2 if whole.interleaved else _BLOCKS_PER_SM * self.effort
        parts = parts * self.sm_count // blocks
        parts = min(parts, int((length or from_length * 4) * column_bytes // _PART_BYTES))
        if blocks > self.sm_count or (length or from_length) < from_length:
            parts = 1
        if whole.interleaved and length and length % parts and not length % power_of_two(parts):
            parts = power_of_two(parts)  # Equal parts need no test in their loop.
        parts = self.computation.choice.parts or parts
        if parts == 1 or (whole.chunks and whole.chunks * whole.threads_per_row < parts * WARP_SIZE):
            return [(True, whole)]
        split = replace(whole, chunks=None)
        if not whole.interleaved:
            split = replace(split, threads_per_row=self.block, groups_per_block=1)
        if length is None and not whole.interleaved:  # One arm for every length keeps the code short.
            split = replace(split, peeled=split.vector > 1 and self.innermost is None)
        conditions = []
        if count is None:
            few = self.sm_count // 2 * rows
            if not may_be_at_most(self.count, few):
                return [(True, whole)]
            conditions.append(self.count <= few)
        if length is None and may_be_at_most(self.length, from_length - 1):
            conditions.append(self.length >= from_length)
        split = replace(split, parts=parts)
        if not conditions:
            return [(True, split)]
        return [(functools.reduce(tirx.And, conditions), split), (True, whole)]
