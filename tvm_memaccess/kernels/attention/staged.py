"""Attention as a staged loop over keys, which the passes turn into a pipeline and give its barriers.

It multiplies by `mma`, or for float32 and older targets by plain multiply-adds. A tile's rows run over all
the heads that share their keys, so each key is read once for them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from ...core.arch import WARP_SIZE
from ...core.policy import Policy
from ...ir import ops
from ...ir.build import in_register, launch, loop_like, sequence, serial, substitute, unrolled
from ...ir.layout import MMA_A, MMA_B, MMA_C, Layout, coalesced, register, thread
from ...ir.nodes import constant
from ...ir.requests import PIPELINE, PipelineRequest
from ..computation import power_of_two
from ..tile.copy import Source, copy
from ..tile.mma import mma
from ..tile.tiles import SharedTile, Threads, Window, fragment, shared_tile
from ..tile.walk import unrolled_by_cuda
from .problem import Attention, Work
from .results import Parts, has_vectors, stored
from .softmax import Softmax, assign, shuffled


@dataclass(frozen=True)
class StagedConfig:
    """A block of `warps` has `rows` rows, and takes `depth` keys at a time."""

    warps: int
    rows: int
    depth: int
    stages: int
    by_mma: bool


def operand_windows(work: Work, step: Any) -> list[tuple[ir.Expr, Window]]:
    """The queries, and a step's keys and values, each over its lines and columns."""
    problem, zero = work.problem, work.top * 0
    axes, widths = problem.axes, [zero + width for width in (problem.widths[0], *problem.widths)]
    row = ir.Var("row", problem.index)
    q = substitute(
        problem.q,
        work.at_row(row - work.top)
        | {axes.query: row // work.pack, axes.head: work.first_head + row % work.pack},
    )
    lines = [
        ({row: work.queries * work.pack}, work.top, work.rows),
        *[({axes.key: work.keys}, work.first_key(step), work.depth)] * 2,
    ]
    values = q, *(substitute(x, work.for_keys()) for x in (problem.k, problem.v))
    return [
        (
            value,
            Window(
                (side, {axes.column: width}), (first, zero), (count, power_of_two(max(int(width), 32))), {}
            ),
        )
        for value, (side, first, count), width in zip(values, lines, widths, strict=True)
    ]


class StagedKernel:
    def __init__(self, problem: Attention, config: StagedConfig, parts: Parts | None = None) -> None:
        self.problem, self.config, self.parts = problem, config, parts
        self.block, self.thread = ir.Var("block", problem.index), ir.Var("thread", problem.index)
        self.threads, self.splits = (
            Threads(self.thread, config.warps * WARP_SIZE),
            parts.splits if parts else 1,
        )
        self.work = Work(problem, self.block, config.rows, config.depth, problem.group, self.splits)

    def kernel(self) -> tirx.Stmt:
        problem, config, work, step = self.problem, self.config, self.work, ir.Var("step", self.problem.index)
        sources, tiles, copies = operand_windows(work, step), [], []
        for name, (value, window), whole in zip(
            "qkv", sources, (problem.q, problem.k, problem.v), strict=True
        ):
            tiles.append(tile := self._tile(name, window.steps))
            is_load = isinstance(whole, ir.TensorLoad)
            vector = 8 if config.by_mma and is_load and has_vectors(problem, whole, 8) else 1
            if self.parts and vector > 1 and name != "q":  # Only this block reads them.
                value = ops.hinted(ops.LOAD, value, Policy(l2="evict_first"))
            layout = coalesced(tile.shape, self.threads.extent, 1, vector)
            copies.append(
                copy(tile, Source(value, window, layout, is_load, is_costly=not is_load), self.threads)
            )
        scores, output, before, multiply, accumulate = (self._by_mma if config.by_mma else self._plainly)(
            *tiles
        )
        softmax = Softmax(work, scores, output, self.thread.astype("int32"))
        weighing = softmax.scored(work.first_key(step), problem.score), softmax.weighed(), softmax.rescaled()
        body = sequence([*copies[1:], scores.cleared(), multiply, *weighing, accumulate])
        request = {PIPELINE: PipelineRequest(config.stages, origin="rule").encode()}
        loop = loop_like(serial(step, work.steps, body), annotations=request)
        ending = stored(softmax)
        if self.parts:
            is_split = self.parts.splits > 1
            ending = (
                self.parts.stored(softmax)
                if constant(is_split)
                else tirx.IfThenElse(is_split, self.parts.stored(softmax), ending)
            )
        start = [*work.code.stmts, *(tirx.AllocBuffer(tile.buffer) for tile in tiles), softmax.started()]
        whole = sequence([*start, copies[0], before, loop, softmax.finished(), ending])
        blocks = problem.tiles(config.rows, problem.group) * self.splits
        return launch(
            {"blockIdx.x": (self.block, blocks), "threadIdx.x": (self.thread, self.threads.extent)},
            unrolled_by_cuda(self.thread, whole),
        )

    def _tile(self, name: str, shape: Any) -> SharedTile:
        """Without `mma`, an odd number of words in a line keeps the keys' columns in different banks."""
        padding = 0 if self.config.by_mma or name != "k" else 4 // self.problem.dtype.itemsize
        tile = shared_tile(f"{name}_tile", self.problem.dtype, shape, 1, padding, "shared.dyn")
        return replace(tile, swizzled_for=MMA_A) if self.config.by_mma else tile

    def _by_mma(self, q: SharedTile, k: SharedTile, v: SharedTile) -> tuple[Any, ...]:
        """The two accumulators, and the statements that load the queries and make the two products."""
        config, dtype, (width, value_width) = (
            self.config,
            self.problem.dtype,
            (n + -n % 16 for n in self.problem.widths),
        )
        (i, j, e), warps = (ir.Var(name, self.problem.index) for name in "ije"), config.warps

        def repeated(unit: Layout, axis: int, size: int, by_warp: bool) -> Layout:
            return unit.over_registers(axis, size // unit.shape[axis]).over_threads(
                0 if by_warp else None, warps
            )

        scores, output = (
            fragment(name, "float32", repeated(MMA_C, 1, n, True))
            for name, n in (("scores", config.depth), ("output", value_width))
        )
        queries, weights = (
            fragment("queries", dtype, repeated(MMA_A, 1, 16, True), width // 16),
            fragment("weights", dtype, repeated(MMA_A, 1, 16, True)),
        )
        keys, values = (
            fragment(name, dtype, repeated(MMA_B, 0, n, False))
            for name, n in (("keys", config.depth), ("values", value_width))
        )
        loading = unrolled(
            i, width // 16, copy(queries[i.astype("int32")], q.starting_at(0, i * 16), self.threads)
        )
        before = sequence(
            [*(tirx.AllocBuffer(each.buffer) for each in (queries, weights, keys, values)), loading]
        )
        multiply = unrolled(
            j,
            width // 16,
            sequence(
                [
                    copy(keys, k.starting_at(0, j * 16), self.threads),
                    mma(scores, queries[j.astype("int32")], keys),
                ]
            ),
        )
        turned = replace(v, shape=v.shape[::-1], contiguous=0, corner=(0, e * 16))
        rounding = (
            assign(weights.buffer[n], scores.buffer[e.astype("int32") * 8 + n].astype(dtype))
            for n in range(8)
        )
        accumulate = unrolled(
            e,
            config.depth // 16,
            sequence([*rounding, copy(values, turned, self.threads), mma(output, weights, values)]),
        )
        return scores, output, before, multiply, accumulate

    def _plainly(self, q: SharedTile, k: SharedTile, v: SharedTile) -> tuple[Any, ...]:
        """A lane has one key of each step, and every 32nd column of the output."""
        each, number = self.config.rows // self.config.warps, self.thread.astype("int32")
        down, across = (
            (thread(self.config.warps, WARP_SIZE), register(each)),
            -(-self.problem.widths[1] // WARP_SIZE),
        )
        scores = fragment("scores", "float32", Layout((down, (thread(WARP_SIZE),)), self.threads.extent))
        output = fragment(
            "output",
            "float32",
            Layout((down, (register(across, each), thread(WARP_SIZE))), self.threads.extent),
        )
        column, r, key, s, c = (ir.Var(name, "int32") for name in ("column", "r", "key", "s", "c"))

        def element(tile: SharedTile, *index: ir.Expr) -> ir.Expr:
            return tile.buffer[tile.address(index)].astype("float32")

        score, lane = scores.load((r, 0)), number % WARP_SIZE
        term = element(q, number // WARP_SIZE * each + r, column) * element(k, lane, column)
        multiply = serial(column, self.problem.widths[0], unrolled(r, each, assign(score, score + term)))
        stmts: list[tirx.Stmt] = []
        weight, total = (
            in_register("weight", shuffled(scores.load((s, 0)), key, "lane"), stmts),
            output.load((s, c)),
        )
        stmts.append(
            unrolled(c, across, assign(total, total + weight * element(v, key, c * WARP_SIZE + lane)))
        )
        return (
            scores,
            output,
            sequence([]),
            multiply,
            serial(key, WARP_SIZE, unrolled(s, each, sequence(stmts))),
        )
