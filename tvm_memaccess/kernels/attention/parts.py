"""Blocks that split a tile's keys each leave a part: unscaled outputs, and each row's largest score and sum.

A cluster merges its parts through shared memory. Without clusters, they pass to a second kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, tirx

from ...compute.computation import unravel
from ...compute.reducers import assign
from ...compute.vector_code import Point
from ...core.arch import MAX_CLUSTER, WARP_SIZE
from ...ir import ops
from ...ir.build import (
    in_register,
    launch,
    loop_like,
    new_buffer,
    ramp,
    sequence,
    serial,
    substitute,
    unrolled,
    when,
    zero,
)
from ...ir.nodes import constant
from ...tile.parts.across import from_partner
from ...tile.parts.clusters import leave_cluster
from ...tile.parts.walk import unrolled_by_cuda
from .problem import HIDDEN, Attention, TileWork
from .results import inverse, log_sums

MOST_SPLITS = WARP_SIZE  # of a row
_WARPS = 2  # in a block that merges the splits


def _float(number: float) -> ir.Expr:
    return tirx.const(number, "float32")


def _weight(problem: Attention, own: ir.Expr, top: ir.Expr) -> ir.Expr:
    """Of a part with its `own` largest score."""
    return tirx.exp2((own - tirx.Select(top.equal(HIDDEN), _float(0), top)) * problem.unit)


def _across_lanes(register: ir.TensorLoad, combine: Callable[..., ir.Expr]) -> list[tirx.Stmt]:
    return [assign(register, combine(register, from_partner(register, 1 << bit))) for bit in range(5)]


@dataclass(frozen=True)
class InWorkspace:
    """The parts of each tile's `splits` blocks, in global memory."""

    problem: Attention
    splits: ir.Expr
    outputs: ir.Var
    sums: ir.Var

    @staticmethod
    def of(problem: Attention, splits: ir.Expr, room: ir.Expr) -> InWorkspace:
        """Declares the workspace. `room` is at least the rows times the splits."""
        outputs = new_buffer("parts", room * problem.widths[1], "float32", "global")
        return InWorkspace(problem, splits, outputs, new_buffer("sums", room * 2, "float32", "global"))

    def place_of(self, work: TileWork) -> ir.Expr:
        return self._first(work.for_rows()) + work.split

    def _first(self, at: Point) -> ir.Expr:
        problem, axes = self.problem, self.problem.axes
        row = (at[axes.sequence] * problem.queries + at[axes.query]) * problem.heads + at[axes.head]
        return row * self.splits

    def merged(self) -> tirx.Stmt:
        """The kernel that weighs the parts of each row by their largest scores.

        A warp takes 64 columns of a row. A lane finds one part's weight, and adds up two columns.
        """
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
        column = (at[chunk] * WARP_SIZE + lane) * 2
        most = constant(self.splits) or MOST_SPLITS
        split = ir.Var("split", problem.index)
        splits = in_register("splits", self.splits.astype(problem.index), stmts)
        held, own = new_buffer("part", 2 * most, "float32"), new_buffer("sum", 2, "float32")
        pair = self.outputs[ramp((first + split) * width + tirx.min(column // 2, width // 2 - 1) * 2, 2)]
        slot = [ramp(2 * split.astype("int32"), 2)]
        clear = tirx.BufferStore(held, zero(pair.ty.dtype), slot)
        loading = clear, when(split < splits, tirx.BufferStore(held, pair, slot))
        stmts += [
            *map(tirx.AllocBuffer, (held, own)),
            tirx.BufferStore(own, self.sums[ramp((first + tirx.min(lane, splits - 1)) * 2, 2)], [ramp(0, 2)]),
            unrolled(split, most, sequence(loading)),
        ]
        top = in_register("top", own[0], stmts)
        stmts += _across_lanes(top, tirx.max)
        weight = in_register(
            "weight", tirx.Select(lane < splits, _weight(problem, own[0], top), _float(0)), stmts
        )
        total = in_register("total", weight * own[1], stmts)
        stmts += _across_lanes(total, tirx.Add)
        results = [in_register("merged", _float(0), stmts) for _ in range(2)]
        part = ir.Var("part", "int32")
        adding: list[tirx.Stmt] = []
        its = in_register(
            "its",
            ops.call(ops.SHUFFLE, tirx.const(0xFFFFFFFF, "uint32"), weight, part, WARP_SIZE, "lane"),
            adding,
        )
        adding += [assign(x, x + its * held[2 * part + c]) for c, x in enumerate(results)]
        stmts.append(unrolled(part, most, sequence(adding)))
        stores = []
        for c, x in enumerate(results):
            target = substitute(problem.output, at | {axes.column: column + c})
            stores.append(assign(target, (x * inverse(problem, total)).astype(target.ty.dtype)))
        stores += [when(column.equal(0), assign(*pair)) for pair in log_sums(problem, at, top, total)]
        stmts.append(when(tirx.all(number < count, column < width), sequence(stores)))
        threads = {
            "blockIdx.x": (block, tirx.ceildiv(count, _WARPS)),
            "threadIdx.x": (thread, _WARPS * WARP_SIZE),
        }
        return launch(threads, unrolled_by_cuda(thread, sequence(stmts)))


@dataclass(frozen=True)
class InCluster:
    """The part of each block of a cluster of `splits`, in its own shared memory. A tile has all queries."""

    problem: Attention
    splits: ir.Expr
    outputs: ir.Var
    sums: ir.Var

    @staticmethod
    def of(problem: Attention, splits: ir.Expr, rows: int) -> InCluster:
        outputs = new_buffer("part", rows * problem.widths[1], "float32", "shared")
        return InCluster(problem, splits, outputs, new_buffer("sums", rows * 2, "float32", "shared"))

    def place_of(self, work: TileWork) -> ir.Expr:
        (row,) = work.all_rows
        return row

    def with_merging(self, kernel: tirx.For) -> tirx.Stmt:
        """The kernel that stores the parts, launched in clusters, whose threads then share out the results."""
        block, threads = kernel.loop_var, kernel.body
        width, splits = self.problem.widths[1], self.splits.astype(block.ty.dtype)
        turn, each = ir.Var("turn", block.ty), splits * threads.extent
        count = self.problem.queries * (self.problem.group * width)
        stmts: list[tirx.Stmt] = []
        number = in_register(
            "result", turn * each + block % splits * threads.extent + threads.loop_var, stmts
        )
        stmts.append(when(number < count, self._result(block // splits, number // width, number % width)))
        meet = [ops.statement(ops.CLUSTER_ARRIVE), ops.statement(ops.CLUSTER_WAIT)]
        merging = [
            *meet,
            serial(turn, tirx.ceildiv(count, each), sequence(stmts)),
            *leave_cluster([self.outputs, self.sums]),
        ]
        body = [*map(tirx.AllocBuffer, (self.outputs, self.sums)), threads.body]
        body.append(when(bool(constant(splits)) or splits > 1, sequence(merging)))
        ranks = {"clusterCtaIdx.x": (ir.Var("rank", block.ty), splits)}
        return loop_like(kernel, body=launch(ranks, loop_like(threads, body=sequence(body))))

    def _result(self, tile: ir.Expr, row: ir.Expr, column: ir.Expr) -> tirx.Stmt:
        problem, axes = self.problem, self.problem.axes
        stmts: list[tirx.Stmt] = []
        ranks = range(constant(self.splits) or MAX_CLUSTER)

        def of_each_block(name: str, element: ir.TensorLoad) -> list[ir.Expr]:
            others = (tirx.min(rank, self.splits.astype("int32") - 1) for rank in ranks)
            loads = (ops.call(ops.REMOTE_LOAD, tirx.address_of(element), rank) for rank in others)
            return [in_register(name, load, stmts) for load in loads]

        tops, totals = (
            of_each_block("top", self.sums[2 * row]),
            of_each_block("total", self.sums[2 * row + 1]),
        )
        outputs = of_each_block("output", self.outputs[row * problem.widths[1] + column])
        top = in_register("top", functools.reduce(tirx.max, tops), stmts)
        total, output = (in_register(name, _float(0), stmts) for name in ("total", "output"))
        for rank in ranks:
            adding: list[tirx.Stmt] = []
            weight = in_register("weight", _weight(problem, tops[rank], top), adding)
            adding += [
                assign(total, total + weight * totals[rank]),
                assign(output, output + weight * outputs[rank]),
            ]
            stmts.append(when(bool(constant(self.splits)) or rank < self.splits, sequence(adding)))
        units = problem.heads // problem.group
        at = {axes.sequence: tile // units, axes.query: row // problem.group, axes.column: column}
        at[axes.head] = tile % units * problem.group + row % problem.group
        target = substitute(problem.output, at)
        stmts.append(assign(target, (output * inverse(problem, total)).astype(target.ty.dtype)))
        stmts += [when(column.equal(0), assign(*pair)) for pair in log_sums(problem, at, top, total)]
        return sequence(stmts)
