"""Attention by wgmma. Resident blocks walk the tiles, and one warpgroup fills rings for the others.

A warpgroup starts the next step's dot products and the last step's weighted sum together, and takes the
softmax of the first while the second runs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...core.arch import WARPGROUP, Arch
from ...core.policy import Policy
from ...ir import ops
from ...ir.build import in_register, launch, mapped, new_buffer, ramp, sequence, shuffle, unrolled, when
from ...ir.nodes import constant, loads_in
from ...ir.rings import Ring, role
from ..computation import power_of_two
from ..tile.fetch import Matrix, as_matrix, by_cp_async, by_tma
from ..tile.panels import (
    WGMMA_ROWS,
    PanelTile,
    accumulator_layout,
    awaited,
    held,
    held_as_operand,
    panel_tile,
    started,
    wgmma,
)
from ..tile.tiles import fragment
from ..tile.walk import rolled, unrolled_by_cuda
from .problem import Attention, Work
from .results import stored
from .softmax import Softmax, assign
from .staged import operand_windows

_MOST_STAGES, _BARRIER_BYTES = 4, 1024


@dataclass(frozen=True)
class HopperShape:
    """Each of `groups` warpgroups has 64 rows, and takes `depth` keys at a time."""

    groups: int
    depth: int


def hopper_shape(problem: Attention) -> HopperShape:
    return HopperShape(2, 128 if max(problem.widths) <= 128 else 64)


class HopperKernel:
    def __init__(self, problem: Attention, arch: Arch) -> None:
        self.problem, self.arch, self.shape, axes = problem, arch, hopper_shape(problem), problem.axes
        self.block, self.thread = ir.Var("block", problem.index), ir.Var("thread", "int32")
        self.rows, depth = self.shape.groups * WGMMA_ROWS, self.shape.depth
        queries, keys = {axes.query: problem.queries}, {axes.key: problem.keys}
        columns = [{axes.column: tirx.const(n, problem.index)} for n in problem.widths]
        operands = (
            (problem.q, (queries, columns[0])),
            (problem.k, (keys, columns[0])),
            (problem.v, (columns[1], keys)),
        )
        self.matrices = [
            self._matrix(value, sides, int(not turned))
            for turned, (value, sides) in zip((0, 0, 1), operands, strict=True)
        ]
        self.pack = 1 if self.matrices[0] else problem.group
        width, value_width = (power_of_two(max(n, 32)) for n in problem.widths)
        shapes = ((self.rows, width), 1), ((depth, width), 1), ((value_width, depth), 0)
        self.tiles = [
            panel_tile(f"{name}_tile", problem.dtype, *shape)
            for name, shape in zip("qkv", shapes, strict=True)
        ]
        q, k, v = (tile.shape[0] * tile.shape[1] * problem.dtype.itemsize for tile in self.tiles)
        room = arch.opt_in_shared - _BARRIER_BYTES - q - 2 * (k + v)
        self.score, self.masks = problem.score, dict[ir.Var, tuple[PanelTile, Matrix]]()
        for load in (
            loads_in(problem.score) if self.pack == 1 else ()
        ):  # A mask comes by TMA too, if there is room.
            size, matrix = (
                2 * self.rows * depth * load.ty.dtype.itemsize,
                self._matrix(load, (queries, keys), 1),
            )
            if (
                matrix
                and size <= room
                and load.ty.dtype != "bool"
                and any(tvm_ffi.structural_equal(load, x) for x in loads_in(self.score))
            ):
                var, room = ir.Var(load.source.name, load.ty), room - size
                self.masks[var] = panel_tile(f"{var.name}_tile", load.ty.dtype, (self.rows, depth), 1), matrix
                self.score = mapped(
                    self.score,
                    (
                        ir.TensorLoad,
                        lambda x, load=load, var=var: var if tvm_ffi.structural_equal(load, x) else x,
                    ),
                )
        stages = 1 + (room >= q), min(2 + (room - q * (room >= q)) // (k + v), _MOST_STAGES)
        self.fits = room >= 0
        self.q, self.k, self.v = (Ring([tile.buffer], stages[i > 0]) for i, tile in enumerate(self.tiles))
        self.masking = [Ring([tile.buffer for tile, _ in self.masks.values()], 2)] if self.masks else []
        self.count = problem.tiles(self.rows, self.pack)
        self.blocks = tirx.min(self.count, arch.device.sm_count)

    def _matrix(self, value: ir.Expr, sides: Any, contiguous: int) -> Matrix | None:
        problem, axes = self.problem, self.problem.axes
        others = {axes.sequence: problem.sequences, axes.head: tirx.const(problem.heads, problem.index)}
        matrix = None if problem.known else as_matrix(value, sides, others)
        return matrix if matrix and matrix.contiguous == contiguous and not matrix.conditions else None

    def kernel(self) -> tirx.Stmt:
        groups, fetching = (
            self.shape.groups,
            24 if all(self.matrices) and self.problem.index == "int32" else 56,
        )
        stmts = [ring.allocated() for ring in (self.q, self.k, self.v, *self.masking)]
        threads = (groups + 1) * WARPGROUP
        attending = ((65536 // threads // 8 * 8 * (groups + 1) - fetching) // groups) // 8 * 8
        stmts += [
            role(0, 4 * groups, self._attending(), attending),
            role(4 * groups, 4, self._each_tile(self._fetched), fetching),
        ]
        return launch(
            {"blockIdx.x": (self.block, self.blocks), "threadIdx.x": (self.thread, threads)}, sequence(stmts)
        )

    def _each_tile(self, body: Callable[[Work], tirx.Stmt]) -> tirx.Stmt:
        """Every other round goes through the blocks backwards, which evens out tiles that get shorter."""
        turn, stmts = ir.Var("turn", self.problem.index), list[tirx.Stmt]()
        own = tirx.Select((turn % 2).equal(0), self.block, self.blocks - 1 - self.block)
        number = in_register("number", turn * self.blocks + own, stmts)
        work = Work(self.problem, number, self.rows, self.shape.depth, self.pack)
        stmts.append(when(number < self.count, sequence([*work.code.stmts, body(work)])))
        return rolled(
            turn, tirx.ceildiv(self.count, self.blocks), unrolled_by_cuda(self.thread, sequence(stmts))
        )

    def _fetched(self, work: Work) -> tirx.Stmt:
        """A step's keys come before the last step's values, as they are needed."""
        step, zero = ir.Var("step", self.problem.index), work.top * 0

        def filled(number: int, at: Any) -> tirx.Stmt:
            tile, (value, window) = self.tiles[number], operand_windows(work, at)[number]
            if matrix := self.matrices[number]:
                stmt = by_tma(
                    tile, matrix, window.corner[:: 1 if tile.contiguous else -1], work.for_keys(), Policy()
                )
            else:
                stmt = by_cp_async(
                    PanelTile(tile.buffer, window.steps, 1), value, window, 8, self.thread % WARPGROUP
                )
            return (self.q, self.k, self.v)[number].filled([stmt])

        def keys(at: Any) -> list[tirx.Stmt]:
            copies = [
                by_tma(*pair, (work.top, work.first_key(at)), work.for_keys(), Policy())
                for pair in self.masks.values()
            ]
            return [filled(1, at), *(ring.filled(copies) for ring in self.masking)]

        loop = rolled(step, work.steps - 1, sequence([*keys(step + 1), filled(2, step)]))
        return when(
            _has_steps(work), sequence([*keys(zero), filled(0, zero), loop, filled(2, work.steps - 1)])
        )

    def _attending(self) -> tirx.Stmt:
        problem, shape, start = self.problem, self.shape, list[tirx.Stmt]()
        # Through a shuffle, the assembler knows that it is the same in all lanes.
        group = in_register(
            "group", shuffle(tirx.const(0xFFFFFFFF, "uint32"), self.thread // WARPGROUP, 0), start
        )

        def tile(work: Work) -> tirx.Stmt:
            sizes = ("scores", shape.depth), ("output", problem.widths[1])
            scores, output = (
                fragment(name, "float32", accumulator_layout(self.rows, n, shape.groups)) for name, n in sizes
            )
            softmax, weights = (
                Softmax(work, scores, output, self.thread),
                new_buffer("weights", shape.depth // 4, "uint32"),
            )
            q, k, v = self.tiles

            def products() -> list[tirx.Stmt]:
                rows = lambda _, step: q.as_operand(group * WGMMA_ROWS, step)  # noqa: E731
                return [self.k.use(), started([wgmma(scores, rows, k, -(-problem.widths[0] // 16), False)])]

            def summed() -> list[tirx.Stmt]:
                pairs = lambda _, step: held_as_operand(weights, step * 4, problem.dtype)  # noqa: E731
                return [
                    self.v.use(),
                    started([wgmma(output, pairs, v, shape.depth // 16, True)], weights, output.buffer),
                ]

            def weighed(step: Any, pending: int) -> list[tirx.Stmt]:
                scored = softmax.scored(work.first_key(step), self.score, self._mask_inputs)
                masked = [
                    *(ring.use() for ring in self.masking),
                    scored,
                    *(ring.release() for ring in self.masking),
                ]
                return [awaited(pending, scores.buffer), self.k.release(), *masked, softmax.weighed()]

            def rounded() -> tirx.Stmt:
                pair = ops.call(
                    ops.PAIR,
                    scores.buffer[2 * (i := ir.Var("i", "int32"))],
                    scores.buffer[2 * i + 1],
                    str(problem.dtype),
                )
                return unrolled(i, shape.depth // 4, assign(weights[i], pair))

            step, done = ir.Var("step", problem.index), [awaited(0, output.buffer, weights), self.v.release()]
            body = [
                *products(),
                *summed(),
                *weighed(step + 1, 1),
                held(scores.buffer),
                *done,
                softmax.rescaled(),
                rounded(),
            ]
            stmts = [
                self.q.use(),
                *products(),
                *weighed(0, 0),
                rounded(),
                rolled(step, work.steps - 1, sequence(body)),
            ]
            stmts += [self.q.release(), *summed(), awaited(0, output.buffer, weights), self.v.release()]
            before = softmax.started(), tirx.AllocBuffer(weights)
            return sequence(
                [*before, when(_has_steps(work), sequence(stmts)), softmax.finished(), stored(softmax)]
            )

        return sequence([*start, self._each_tile(tile)])

    def _mask_inputs(self, row: ir.Expr, column: ir.Expr) -> tuple[list[tirx.Stmt], list[Any]]:
        stmts, pairs = [], {var: new_buffer(var.name, 2, var.ty.dtype) for var in self.masks}
        for var, (tile, _) in self.masks.items():
            value = tile.buffer[ramp(tile.address((row, column)), 2)]
            stmts += [tirx.AllocBuffer(pairs[var]), tirx.BufferStore(pairs[var], value, [ramp(0, 2)])]
        return stmts, [{var: held[i] for var, held in pairs.items()} for i in (0, 1)]


def _has_steps(work: Work) -> Any:
    return bool(constant(work.steps)) or work.steps > 0
