"""Stores a tile's output, or its part of it if blocks split the keys, and merges such parts."""

from __future__ import annotations

from dataclasses import dataclass

import tvm
from tvm import ir, tirx

from ...core.arch import WARP_SIZE
from ...ir import ops
from ...ir.build import in_register, launch, new_buffer, ramp, sequence, substitute, unrolled, when, zero
from ...ir.nodes import constant
from ..computation import advances, unravel
from ..matmul.match import HALVES
from ..reducers import assign
from ..tile.vector_code import Point
from ..tile.walk import unrolled_by_cuda
from .problem import Attention
from .softmax import Softmax, across_lanes, or_zero, shfl_sync

MOST_SPLITS = WARP_SIZE  # of a row
_WARPS = 2  # in a block that merges the splits


def _float(number: float) -> ir.Expr:
    return tirx.const(number, "float32")


def _inverse(problem: Attention, total: ir.Expr) -> ir.Expr:
    return 1 / total if problem.empty is None else tirx.Select(total.equal(0), _float(0), 1 / total)


def _log_sum(problem: Attention, at: Point, top: ir.Expr, total: ir.Expr) -> list[tirx.Stmt]:
    if problem.log_sum is None:
        return []
    log_sum = top * (problem.unit * problem.log_unit) + tirx.log2(total) * problem.log_unit
    value = tirx.Select(total.equal(0), _float(problem.empty or 0), log_sum)
    return [assign(substitute(problem.log_sum, at), value)]


def has_vectors(problem: Attention, element: ir.TensorLoad, count: int) -> bool:
    """Whether each `count` columns of the access are adjacent and aligned."""
    column = problem.axes.column
    known = tvm.sym.Analyzer().modular_set(substitute(element.indices[0], {column: column * count}))
    return not known.coeff % count and not known.base % count and advances(element, column, 1)


def stored(softmax: Softmax) -> tirx.Stmt:
    """Each thread stores its elements of the output, divided by their rows' sums."""
    work, output = softmax.work, softmax.output
    problem, layout = work.problem, output.layout
    target, width = problem.output, problem.widths[1]
    r = ir.Var("r", "int32")
    row, own = layout.own_element(softmax.thread, (r, 0))
    at = work.at_row(row)
    exists = at[problem.axes.query] < work.queries
    stmts: list[tirx.Stmt] = []
    factor = in_register("factor", _inverse(problem, softmax.total[r]), stmts)

    def place(column: ir.Expr) -> ir.Expr:
        return substitute(target.indices[0], at | {problem.axes.column: column.astype(problem.index)})

    may_pack = target.ty.dtype in HALVES and softmax.lanes == 4 and width % 8 == 0
    if may_pack and has_vectors(problem, target, 8):
        words = new_buffer(f"{target.source.name}_words", target.source.shape[0] // 2, "uint32", "global")
        stmts.append(tirx.DeclBuffer(words, data=target.source.data))
        for first in range(0, width // 8, 4):
            count = min(width // 8 - first, 4)
            held = new_buffer("pairs", 4, "uint32")
            stmts.append(tirx.AllocBuffer(held))
            for i in range(count):
                pair = (output.load((r, 2 * (first + i) + e)) * factor for e in (0, 1))
                stmts.append(assign(held[i], ops.call(ops.PAIR, *pair, str(target.ty.dtype))))
            if count == 4:
                stmts += _transposed(held, softmax.thread)
                word = place((first + softmax.thread % 4) * 8) // 2
                stores = [tirx.BufferStore(words, held[ramp(0, 4)], [ramp(word, 4)])]
            else:
                stores = [assign(words[place((first + i) * 8 + own) // 2], held[i]) for i in range(count)]
            stmts.append(when(exists, sequence(stores)))
    else:
        c = ir.Var("c", "int32")
        column = layout.own_element(softmax.thread, (r, c))[1]
        store = assign(target.source[place(column)], (output.load((r, c)) * factor).astype(target.ty.dtype))
        stmts.append(unrolled(c, layout.own_shape[1], when(tirx.all(exists, column < width), store)))
    for store in _log_sum(problem, at, softmax.top[r], softmax.total[r]):
        stmts.append(when(tirx.all(exists, own.equal(0)), store))
    return unrolled(r, softmax.rows, sequence(stmts))


def _transposed(held: ir.Var, thread: ir.Expr) -> list[tirx.Stmt]:
    """Four lanes exchange their four registers, so that each has 16 adjacent bytes."""
    stmts: list[tirx.Stmt] = []
    for bit, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
        is_upper = (thread // bit % 2).equal(1)
        a, b = held[low], held[low + bit]
        got = in_register("got", shfl_sync(tirx.Select(is_upper, a, b), bit), stmts)
        stmts += [assign(a, tirx.Select(is_upper, got, a)), assign(b, tirx.Select(is_upper, b, got))]
    return stmts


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

    def _first(self, at: Point) -> ir.Expr:
        problem, axes = self.problem, self.problem.axes
        row = (at[axes.sequence] * problem.queries + at[axes.query]) * problem.heads + at[axes.head]
        return row * self.splits

    def stored(self, softmax: Softmax) -> tirx.Stmt:
        work = softmax.work
        r, c = (ir.Var(name, "int32") for name in "rc")
        row, column = softmax.output.layout.own_element(softmax.thread, (r, 2 * c))
        at = work.at_row(row)
        width = self.problem.widths[1]
        part = self._first(at) + work.split
        place = part * width + column.astype(part.ty.dtype)
        pair = tirx.BufferStore(self.outputs, softmax.output.load((r, 2 * c), 2), [ramp(place, 2)])
        sums = (assign(self.sums[part * 2 + i], x[r]) for i, x in enumerate((softmax.top, softmax.total)))
        stmts = unrolled(c, width // 8, pair), when((softmax.thread % 4).equal(0), sequence(sums))
        return unrolled(r, softmax.rows, when(at[self.problem.axes.query] < work.queries, sequence(stmts)))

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
        stmts += across_lanes(top, WARP_SIZE, tirx.max)
        exponent = tirx.exp2((own[0] - or_zero(top)) * problem.unit)
        weight = in_register("weight", tirx.Select(lane < splits, exponent, _float(0)), stmts)
        total = in_register("total", weight * own[1], stmts)
        stmts += across_lanes(total, WARP_SIZE, tirx.Add)
        results = [in_register("merged", _float(0), stmts) for _ in range(2)]
        part = ir.Var("part", "int32")
        adding: list[tirx.Stmt] = []
        its = in_register("its", shfl_sync(weight, part, "lane"), adding)
        adding += [assign(x, x + its * held[2 * part + c]) for c, x in enumerate(results)]
        stmts.append(unrolled(part, most, sequence(adding)))
        stores = []
        for c, x in enumerate(results):
            target = substitute(problem.output, at | {axes.column: column + c})
            stores.append(assign(target, (x * _inverse(problem, total)).astype(target.ty.dtype)))
        stores += [when(column.equal(0), store) for store in _log_sum(problem, at, top, total)]
        stmts.append(when(tirx.all(number < count, column < width), sequence(stores)))
        threads = {
            "blockIdx.x": (block, tirx.ceildiv(count, _WARPS)),
            "threadIdx.x": (thread, _WARPS * WARP_SIZE),
        }
        return launch(threads, unrolled_by_cuda(thread, sequence(stmts)))
