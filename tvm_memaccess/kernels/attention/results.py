"""Stores a tile's output, or its part of it if blocks split the keys, and merges such parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ...compute.computation import unravel
from ...compute.reducers import assign
from ...compute.vector_code import Point
from ...core.arch import WARP_SIZE
from ...ir import ops
from ...ir.build import in_register, launch, new_buffer, ramp, sequence, substitute, unrolled, when, zero
from ...ir.nodes import constant
from ...tile import formulas as tile
from ...tile.language.values import Tile, computed
from ...tile.parts.across import from_partner
from ...tile.parts.tiles import Window
from ...tile.parts.walk import unrolled_by_cuda
from ...tile.program import Place
from .problem import HIDDEN, Attention, TileWork

MOST_SPLITS = WARP_SIZE  # of a row
_WARPS = 2  # in a block that merges the splits


def _float(number: float) -> ir.Expr:
    return tirx.const(number, "float32")


def _inverse(problem: Attention, total: ir.Expr) -> ir.Expr:
    return 1 / total if problem.empty is None else tirx.Select(total.equal(0), _float(0), 1 / total)


def _log_sum(problem: Attention, at: Point, top: ir.Expr, total: ir.Expr) -> list[tuple[ir.Expr, ir.Expr]]:
    if problem.log_sum is None:
        return []
    log_sum = top * (problem.unit * problem.log_unit) + tirx.log2(total) * problem.log_unit
    value = tirx.Select(total.equal(0), _float(problem.empty or 0), log_sum)
    return [(substitute(problem.log_sum, at), value)]


def store_results(work: TileWork, output: Tile, top: Tile, total: Tile, parts: Parts | None) -> None:
    """Stores the output, divided by its rows' sums, or the task's part of it if the keys are split."""
    problem, at = work.problem, work.for_rows()
    column, width, zero = problem.axes.column, problem.widths[1], work.top * 0

    def store(pairs: list[Any], shape: tuple[int, ...], where: ir.Expr | bool) -> None:
        columns = min(shape[1], width)
        window = Window((work.all_rows, {column: zero + columns}), (work.top, zero), shape, {})
        tile.store(pairs, Place(window, 1, math.gcd(columns, 8)), shape, where)

    is_split = parts.splits > 1 if parts else False
    if parts:
        part = parts.first(at) + work.split
        store([(parts.outputs[part * width + column], output.element)], output.shape, is_split)
        store(
            [(parts.sums[part * 2 + i], x.element) for i, x in enumerate((top, total))], top.shape, is_split
        )
    if not constant(is_split):
        is_whole = tirx.Not(is_split) if parts else True
        value = (output * computed(top.shape, _inverse(problem, total.element))).element
        store(
            [(substitute(problem.output, at), value.astype(problem.output.ty.dtype))], output.shape, is_whole
        )
        if pairs := _log_sum(problem, at, top.element, total.element):
            store(pairs, top.shape, is_whole)


def _across_lanes(register: ir.TensorLoad, combine: Callable[..., ir.Expr]) -> list[tirx.Stmt]:
    return [assign(register, combine(register, from_partner(register, 1 << bit))) for bit in range(5)]


@dataclass(frozen=True)
class Parts:
    """The workspace of a tile's `splits` blocks: unscaled outputs, and each row's largest score and sum."""

    problem: Attention
    splits: ir.Expr
    outputs: ir.Var
    sums: ir.Var

    @staticmethod
    def of(problem: Attention, splits: ir.Expr, room: ir.Expr) -> Parts:
        """Declares the workspace. `room` is at least the rows times the splits."""
        outputs = new_buffer("parts", room * problem.widths[1], "float32", "global")
        return Parts(problem, splits, outputs, new_buffer("sums", room * 2, "float32", "global"))

    def first(self, at: Point) -> ir.Expr:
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
        first = in_register("first", self.first(at), stmts)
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
        exponent = tirx.exp2((own[0] - tirx.Select(top.equal(HIDDEN), _float(0), top)) * problem.unit)
        weight = in_register("weight", tirx.Select(lane < splits, exponent, _float(0)), stmts)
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
            stores.append(assign(target, (x * _inverse(problem, total)).astype(target.ty.dtype)))
        stores += [when(column.equal(0), assign(*pair)) for pair in _log_sum(problem, at, top, total)]
        stmts.append(when(tirx.all(number < count, column < width), sequence(stores)))
        threads = {
            "blockIdx.x": (block, tirx.ceildiv(count, _WARPS)),
            "threadIdx.x": (thread, _WARPS * WARP_SIZE),
        }
        return launch(threads, unrolled_by_cuda(thread, sequence(stmts)))
