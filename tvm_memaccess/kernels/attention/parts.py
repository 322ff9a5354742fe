"""Warps that split a tile's keys each leave a part: unscaled outputs, and each row's largest score and sum.

A cluster merges its parts through shared memory. Without clusters, they pass to a second kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir, tirx

from ...compute.computation import unravel
from ...compute.reducers import assign
from ...compute.vector_code import Point
from ...core.arch import MAX_CLUSTER, WARP_SIZE
from ...ir import ops
from ...ir.build import (
    at_index,
    buffer_like,
    in_register,
    launch,
    mapped,
    new_buffer,
    ramp,
    sequence,
    serial,
    shifted,
    substitute,
    unrolled,
    when,
    zero,
)
from ...ir.nodes import allocated_in, buffer_of, constant
from ...tile.parts.across import from_partner
from ...tile.parts.clusters import leave_cluster
from ...tile.parts.walk import unrolled_by_cuda
from .problem import HIDDEN, Attention, Split, TileWork
from .results import float32, inverse, log_sums

MOST_SPLITS = WARP_SIZE  # through a workspace
_WARP = ir.Var("warp", "int32")  # stands for its number in a block
_WARPS = 2  # in a block that merges the splits


def _across_lanes(register: ir.TensorLoad, combine: Callable[..., ir.Expr]) -> list[tirx.Stmt]:
    return [assign(register, combine(register, from_partner(register, 1 << bit))) for bit in range(5)]


class Sums(NamedTuple):
    """A part's largest score and its sum. A lane that has no part of its own repeats another's."""

    top: ir.Expr
    total: ir.Expr
    exists: ir.Expr


def _merged(
    problem: Attention, at: Point, sums: Sequence[Sums], outputs: ir.Var, each: int, exists: ir.Expr
) -> list[tirx.Stmt]:
    """A warp weighs a row's parts by their largest scores, and stores the result.

    A lane has the `sums` of every 32nd part, and in `outputs` has `each` adjacent columns of every part.
    """
    stmts: list[tirx.Stmt] = []
    top = in_register("top", functools.reduce(tirx.max, (x.top for x in sums)), stmts)
    stmts += _across_lanes(top, tirx.max)
    base = tirx.Select(top.equal(HIDDEN), float32(0), top)
    weights = [
        in_register(
            "weight", tirx.Select(x.exists, tirx.exp2((x.top - base) * problem.unit), float32(0)), stmts
        )
        for x in sums
    ]
    total = in_register(
        "total", functools.reduce(tirx.Add, (w * x.total for w, x in zip(weights, sums, strict=True))), stmts
    )
    stmts += _across_lanes(total, tirx.Add)
    results = [in_register("merged", float32(0), stmts) for _ in range(each)]
    for part in range(int(outputs.shape[0]) // each):
        number, lane = divmod(part, WARP_SIZE)
        weight = ops.call(
            ops.SHUFFLE, tirx.const(0xFFFFFFFF, "uint32"), weights[number], lane, WARP_SIZE, "lane"
        )
        its = in_register("its", weight, stmts)
        stmts += [assign(x, x + its * outputs[each * part + c]) for c, x in enumerate(results)]
    column, stores = at[problem.axes.column], []
    for c, x in enumerate(results):
        target = substitute(problem.output, {**at, problem.axes.column: column + c})
        stores.append(assign(target, (x * inverse(problem, total)).astype(target.ty.dtype)))
    stores += [when(column.equal(0), assign(*pair)) for pair in log_sums(problem, at, top, total)]
    return [*stmts, when(tirx.all(exists, column < problem.widths[1]), sequence(stores))]


@dataclass(frozen=True)
class InWorkspace:
    """The parts of each tile's `blocks`, in global memory."""

    problem: Attention
    blocks: ir.Expr
    outputs: ir.Var
    sums: ir.Var

    @staticmethod
    def of(problem: Attention, blocks: ir.Expr, room: ir.Expr) -> InWorkspace:
        """Declares the workspace. `room` is at least the rows times the blocks."""
        outputs = new_buffer("parts", room * problem.widths[1], "float32", "global")
        return InWorkspace(problem, blocks, outputs, new_buffer("sums", room * 2, "float32", "global"))

    @property
    def is_split(self) -> ir.Expr:
        return self.blocks > 1

    def split_of(self, rank: ir.Expr) -> Split:
        return Split(rank, self.blocks)

    def place_of(self, work: TileWork) -> ir.Expr:
        return self._first(work.for_rows()) + work.split

    def _first(self, at: Point) -> ir.Expr:
        problem, axes = self.problem, self.problem.axes
        row = (at[axes.sequence] * problem.queries + at[axes.query]) * problem.heads + at[axes.head]
        return row * self.blocks

    def merged(self) -> tirx.Stmt:
        """The second kernel. A warp takes 64 columns of a row."""
        problem, axes, width = self.problem, self.problem.axes, self.problem.widths[1]
        block, thread, chunk = (ir.Var(name, problem.index) for name in ("block", "thread", "chunk"))
        grid = {axes.sequence: problem.sequences, axes.query: problem.queries, axes.head: problem.heads}
        grid[chunk] = -(-width // (2 * WARP_SIZE))
        count = problem.sequences * problem.queries * (problem.heads * grid[chunk])
        stmts: list[tirx.Stmt] = []
        number, lane = block * _WARPS + thread // WARP_SIZE, thread % WARP_SIZE
        place = unravel(tirx.min(number, count - 1), grid)
        at = {var: in_register(var.name, i, stmts) for var, i in place.items()}
        first = in_register("first", self._first(at), stmts)
        at[axes.column] = column = (at[chunk] * WARP_SIZE + lane) * 2
        most = constant(self.blocks) or MOST_SPLITS
        split = ir.Var("split", problem.index)
        splits = in_register("splits", self.blocks.astype(problem.index), stmts)
        held, own = new_buffer("part", 2 * most, "float32"), new_buffer("sum", 2, "float32")
        pair = self.outputs[ramp((first + split) * width + tirx.min(column // 2, width // 2 - 1) * 2, 2)]
        slot = [ramp(2 * split.astype("int32"), 2)]
        clear = tirx.BufferStore(held, zero(pair.ty.dtype), slot)
        loading = clear, when(split < splits, tirx.BufferStore(held, pair, slot))
        stmts += [
            *map(tirx.AllocBuffer, (held, own)),
            tirx.BufferStore(own, self.sums[ramp((first + tirx.min(lane, splits - 1)) * 2, 2)], [ramp(0, 2)]),
            unrolled(split, most, sequence(loading)),
            *_merged(problem, at, [Sums(own[0], own[1], lane < splits)], held, 2, number < count),
        ]
        threads = {
            "blockIdx.x": (block, tirx.ceildiv(count, _WARPS)),
            "threadIdx.x": (thread, _WARPS * WARP_SIZE),
        }
        return launch(threads, unrolled_by_cuda(thread, sequence(stmts)))


@dataclass(frozen=True)
class InCluster:
    """The parts of a tile with all of a sequence's queries. Each warp of a cluster's `blocks` has one.

    The buffers are those of one warp, in shared memory.
    """

    problem: Attention
    blocks: ir.Expr
    warps: int
    outputs: ir.Var
    sums: ir.Var
    is_split: bool = True

    @staticmethod
    def of(problem: Attention, blocks: ir.Expr, warps: int, rows: int) -> InCluster:
        outputs = new_buffer("part", rows * problem.widths[1], "float32", "shared.dyn")
        return InCluster(
            problem, blocks, warps, outputs, new_buffer("sums", rows * 2, "float32", "shared.dyn")
        )

    @property
    def splits(self) -> ir.Expr:
        return self.blocks * self.warps

    def split_of(self, rank: ir.Expr) -> Split:
        """Its warps make equally many trips, or their loop could not be a pipeline."""
        return Split(rank * self.warps + _WARP.astype(rank.ty.dtype), self.splits, is_even=True)

    def place_of(self, work: TileWork) -> ir.Expr:
        (row,) = work.all_rows
        return row

    def with_merging(self, kernel: tirx.For) -> tirx.Stmt:
        """Widens the kernel in which one warp stores its part. The warps then share out the results."""
        problem = self.problem
        block, thread, turn = (ir.Var(name, problem.index) for name in ("block", "thread", "turn"))
        warp, lane = thread // WARP_SIZE, thread % WARP_SIZE
        body = sequence([*map(tirx.AllocBuffer, (self.outputs, self.sums)), kernel.body.body])
        body = substitute(
            body, {kernel.loop_var: block, _WARP: warp.astype("int32"), kernel.body.loop_var: lane}
        )
        body, shared = _for_each_warp(body, warp, self.warps)
        buffers = shared[self.outputs], shared[self.sums]
        chunks = -(-problem.widths[1] // WARP_SIZE)
        count = problem.queries * (problem.group * chunks)
        stmts: list[tirx.Stmt] = []
        number = in_register("result", turn * self.splits + warp * self.blocks + block % self.blocks, stmts)
        column = number % chunks * WARP_SIZE + lane
        stmts.append(
            when(number < count, self._result(buffers, block // self.blocks, number // chunks, column, lane))
        )
        merging = serial(turn, tirx.ceildiv(count, self.splits), sequence(stmts))
        meet = ops.statement(ops.CLUSTER_ARRIVE), ops.statement(ops.CLUSTER_WAIT)
        axes = {
            "blockIdx.x": (block, kernel.extent),
            "clusterCtaIdx.x": (ir.Var("rank", problem.index), self.blocks),
            "threadIdx.x": (thread, self.warps * WARP_SIZE),
        }
        return launch(axes, sequence([body, *meet, merging, *leave_cluster(buffers)]))

    def _result(
        self, buffers: Sequence[ir.Var], tile: ir.Expr, row: ir.Expr, column: ir.Expr, lane: ir.Expr
    ) -> tirx.Stmt:
        problem, axes, width = self.problem, self.problem.axes, self.problem.widths[1]
        stmts: list[tirx.Stmt] = []

        def of_part(buffer: ir.Var, part: ir.Expr, place: ir.Expr) -> ir.Expr:
            element = buffer[part % self.warps * (int(buffer.shape[0]) // self.warps) + place]
            return ops.call(ops.REMOTE_LOAD, tirx.address_of(element), (part // self.warps).astype("int32"))

        most = constant(self.splits) or MAX_CLUSTER * self.warps
        sums = []
        for first in range(0, most, WARP_SIZE):
            own = tirx.min(first + lane, self.splits - 1)
            top, total = (in_register("sum", of_part(buffers[1], own, 2 * row + i), stmts) for i in (0, 1))
            sums.append(Sums(top, total, first + lane < self.splits))
        held, part = new_buffer("part", most, "float32"), ir.Var("part", problem.index)
        loaded = of_part(buffers[0], part, row * width + tirx.min(column, width - 1))
        loading = (
            assign(held[part], float32(0)),
            when(part // self.warps < self.blocks, assign(held[part], loaded)),
        )
        stmts += [tirx.AllocBuffer(held), unrolled(part, most, sequence(loading))]
        units = problem.heads // problem.group
        at = {axes.sequence: tile // units, axes.query: row // problem.group, axes.column: column}
        at[axes.head] = tile % units * problem.group + row % problem.group
        return sequence([*stmts, *_merged(problem, at, sums, held, 1, tirx.const(True))])


def _for_each_warp(body: tirx.Stmt, warp: ir.Expr, warps: int) -> tuple[tirx.Stmt, dict[ir.Var, ir.Var]]:
    """The body with a share of each shared buffer for each warp, and the larger buffers by the old ones."""
    shared = {
        buffer: buffer_like(buffer, [buffer.shape[0] * warps], buffer.scope())
        for buffer in allocated_in(body)
        if buffer.scope().startswith("shared")
    }

    def moved(access: ir.TensorLoad | tirx.BufferStore) -> ir.TensorLoad | tirx.BufferStore:
        if (buffer := buffer_of(access)) not in shared:
            return access
        return at_index(access, shifted(access.indices[0], warp * int(buffer.shape[0])))

    return substitute(mapped(body, ((ir.TensorLoad, tirx.BufferStore), moved)), shared), shared
