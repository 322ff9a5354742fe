"""Attention by wgmma. Resident blocks walk the tiles, and one warpgroup fills rings for the others.

A warpgroup starts step i + 1's dot products and step i's weighted sum together, and takes the softmax of the
first while the second runs.
"""

from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from ...core.arch import REGISTER_BYTES_PER_SM, WARPGROUP, Arch
from ...core.policy import Policy
from ...ir import ops
from ...ir.build import in_register, launch, mapped, new_buffer, ramp, sequence, unrolled, when
from ...ir.nodes import constant, loads_in
from ...ir.rings import Ring, role
from ..computation import Axes, power_of_two
from ..reducers import assign
from ..tile.fetch import Matrix, as_matrix, by_cp_async, by_tma
from ..tile.panels import (
    WGMMA_ROWS,
    PanelTile,
    accumulator_layout,
    fence_registers,
    held_as_operand,
    panel_tile,
    warpgroup_of,
    wgmma,
    wgmma_commit_group,
    wgmma_wait_group,
)
from ..tile.tiles import fragment
from ..tile.vector_code import Point
from ..tile.walk import rolled, unrolled_by_cuda
from .problem import Attention, TileWork
from .results import stored
from .softmax import Softmax
from .staged import operand_windows

_GROUPS = 2  # the warpgroups that attend, each to 64 rows
_MOST_STAGES, _BARRIER_BYTES = 4, 1024
_TMA_REGISTERS, _CP_ASYNC_REGISTERS = 24, 56  # in a thread that fetches


class HopperAttention:
    """Writes the kernel, which takes `depth` keys at a time. It can run only if it `fits` shared memory."""

    def __init__(self, problem: Attention, arch: Arch) -> None:
        self.problem = problem
        self.block, self.thread = ir.Var("block", problem.index), ir.Var("thread", "int32")
        self.rows = _GROUPS * WGMMA_ROWS
        self.depth = depth = 128 if max(problem.widths) <= 128 else 64
        axes = problem.axes
        queries, keys = {axes.query: problem.queries}, {axes.key: problem.keys}
        columns = [{axes.column: tirx.const(n, problem.index)} for n in problem.widths]
        self.matrices = [
            self._matrix(problem.q, (queries, columns[0]), 1),
            self._matrix(problem.k, (keys, columns[0]), 1),
            self._matrix(problem.v, (columns[1], keys), 0),
        ]
        self.pack = 1 if self.matrices[0] else problem.group
        width, value_width = (power_of_two(max(n, 32)) for n in problem.widths)
        self.tiles = [
            panel_tile("q_tile", problem.dtype, (self.rows, width), 1),
            panel_tile("k_tile", problem.dtype, (depth, width), 1),
            panel_tile("v_tile", problem.dtype, (value_width, depth), 0),
        ]
        q, k, v = (tile.shape[0] * tile.shape[1] * problem.dtype.itemsize for tile in self.tiles)
        room = arch.opt_in_shared - _BARRIER_BYTES - q - 2 * (k + v)
        self.score = problem.score
        self.masks: dict[ir.Var, tuple[PanelTile, Matrix]] = {}
        if self.pack == 1:
            for load in loads_in(problem.score):
                room -= self._add_mask(load, (queries, keys), room)
        self.fits = room >= 0
        q_stages = 2 if room >= q else 1
        stages = min(2 + (room - q * (q_stages - 1)) // (k + v), _MOST_STAGES)
        self.q = Ring([self.tiles[0].buffer], q_stages)
        self.k, self.v = (Ring([tile.buffer], stages) for tile in self.tiles[1:])
        self.masking = [Ring([tile.buffer for tile, _ in self.masks.values()], 2)] if self.masks else []
        self.count = problem.tiles(self.rows, self.pack)
        self.blocks = tirx.min(self.count, arch.device.sm_count)

    def _add_mask(self, load: ir.TensorLoad, sides: tuple[Axes, Axes], room: int) -> int:
        """Has TMA fetch one of the score's loads, if it can and there is room. Returns the bytes taken."""
        size = 2 * self.rows * self.depth * load.ty.dtype.itemsize
        matrix = self._matrix(load, sides, 1)
        is_new = any(tvm_ffi.structural_equal(load, x) for x in loads_in(self.score))
        if not matrix or size > room or load.ty.dtype == "bool" or not is_new:
            return 0
        var = ir.Var(load.source.name, load.ty)
        self.masks[var] = panel_tile(f"{var.name}_tile", load.ty.dtype, (self.rows, self.depth), 1), matrix
        swap = (ir.TensorLoad, lambda x: var if tvm_ffi.structural_equal(load, x) else x)
        self.score = mapped(self.score, swap)
        return size

    def _matrix(self, value: ir.Expr, sides: tuple[Axes, Axes], contiguous: int) -> Matrix | None:
        problem, axes = self.problem, self.problem.axes
        others = {axes.sequence: problem.sequences, axes.head: tirx.const(problem.heads, problem.index)}
        matrix = None if problem.known else as_matrix(value, sides, others)
        return matrix if matrix and matrix.contiguous == contiguous and not matrix.conditions else None

    def kernel(self) -> tirx.Stmt:
        threads = (_GROUPS + 1) * WARPGROUP
        at_launch = REGISTER_BYTES_PER_SM // 4 // threads // 8 * 8
        is_light = all(self.matrices) and self.problem.index == "int32"
        fetching = _TMA_REGISTERS if is_light else _CP_ASYNC_REGISTERS
        attending = (at_launch * (_GROUPS + 1) - fetching) // _GROUPS // 8 * 8
        stmts = [ring.allocated() for ring in (self.q, self.k, self.v, *self.masking)]
        stmts.append(role(0, 4 * _GROUPS, self._attending(), attending))
        stmts.append(role(4 * _GROUPS, 4, self._each_tile(self._fetch), fetching))
        grid = {"blockIdx.x": (self.block, self.blocks), "threadIdx.x": (self.thread, threads)}
        return launch(grid, sequence(stmts))

    def _each_tile(self, body: Callable[[TileWork], tirx.Stmt]) -> tirx.Stmt:
        """A loop over the block's tiles. Odd rounds go backwards, which evens out tiles that get shorter."""
        turn = ir.Var("turn", self.problem.index)
        stmts: list[tirx.Stmt] = []
        own = tirx.Select((turn % 2).equal(0), self.block, self.blocks - 1 - self.block)
        number = in_register("number", turn * self.blocks + own, stmts)
        work = TileWork(self.problem, number, self.rows, self.depth, self.pack)
        stmts.append(when(number < self.count, sequence([*work.code.stmts, body(work)])))
        rounds = tirx.ceildiv(self.count, self.blocks)
        return rolled(turn, rounds, unrolled_by_cuda(self.thread, sequence(stmts)))

    def _fetch(self, work: TileWork) -> tirx.Stmt:
        """The producer loads K for step i + 1 before V for step i, the order in which the consumers wait."""
        step = ir.Var("step", self.problem.index)
        zero = work.top * 0

        def filled(number: int, at: ir.Expr) -> tirx.Stmt:
            tile = self.tiles[number]
            value, window = operand_windows(work, at)[number]
            if matrix := self.matrices[number]:
                corner = window.corner if tile.contiguous else window.corner[::-1]
                stmt = by_tma(tile, matrix, corner, work.for_keys(), Policy())
            else:
                by_lines = PanelTile(tile.buffer, window.steps, 1)
                stmt = by_cp_async(by_lines, value, window, 8, self.thread % WARPGROUP)
            return (self.q, self.k, self.v)[number].filled([stmt])

        def keys(at: ir.Expr) -> list[tirx.Stmt]:
            corner = work.top, work.first_key(at)
            copies = [by_tma(*mask, corner, work.for_keys(), Policy()) for mask in self.masks.values()]
            return [filled(1, at), *(ring.filled(copies) for ring in self.masking)]

        loop = rolled(step, work.steps - 1, sequence([*keys(step + 1), filled(2, step)]))
        stmts = [*keys(zero), filled(0, zero), loop, filled(2, work.steps - 1)]
        return when(_has_steps(work), sequence(stmts))

    def _attending(self) -> tirx.Stmt:
        start: list[tirx.Stmt] = []
        group = warpgroup_of(self.thread, start)
        return sequence([*start, self._each_tile(lambda work: self._attend(work, group))])

    def _attend(self, work: TileWork, group: ir.Expr) -> tirx.Stmt:
        problem = self.problem
        scores = fragment("scores", "float32", accumulator_layout(self.rows, self.depth, _GROUPS))
        output = fragment("output", "float32", accumulator_layout(self.rows, problem.widths[1], _GROUPS))
        softmax = Softmax(work, scores, output, self.thread)
        weights = new_buffer("weights", self.depth // 4, "uint32")
        q, k, v = self.tiles

        def products(at: ir.Expr | int) -> list[tirx.Stmt]:
            rows = lambda _, step: q.as_operand(group * WGMMA_ROWS, step)  # noqa: E731
            multiply = wgmma(scores, rows, k, -(-problem.widths[0] // 16), False)
            return [softmax.mask_loaded(work.first_key(at)), self.k.use(), wgmma_commit_group([multiply])]

        def summed() -> list[tirx.Stmt]:
            pairs = lambda _, step: held_as_operand(weights, step * 4, problem.dtype)  # noqa: E731
            multiply = wgmma(output, pairs, v, self.depth // 16, True)
            return [self.v.use(), wgmma_commit_group([multiply], weights, output.buffer)]

        def weighed(step: ir.Expr | int, pending: int) -> list[tirx.Stmt]:
            stmts = [wgmma_wait_group(pending, scores.buffer), self.k.release()]
            stmts += (ring.use() for ring in self.masking)
            stmts.append(softmax.scored(work.first_key(step), self.score, self._mask_inputs))
            stmts += (ring.release() for ring in self.masking)
            return [*stmts, softmax.weighed()]

        def rounded() -> tirx.Stmt:
            i = ir.Var("i", "int32")
            pair = ops.call(ops.PAIR, scores.buffer[2 * i], scores.buffer[2 * i + 1], str(problem.dtype))
            return unrolled(i, self.depth // 4, assign(weights[i], pair))

        def wait_for_sum() -> list[tirx.Stmt]:
            return [wgmma_wait_group(0, output.buffer, weights), self.v.release()]

        step = ir.Var("step", problem.index)
        body = [*products(step + 1), *summed(), *weighed(step + 1, 1), fence_registers(scores.buffer)]
        body += [*wait_for_sum(), softmax.rescaled(), rounded()]
        stmts = [self.q.use(), *products(0), *weighed(0, 0), rounded()]
        stmts.append(rolled(step, work.steps - 1, sequence(body)))
        stmts += [self.q.release(), *summed(), *wait_for_sum()]
        before = softmax.started(), tirx.AllocBuffer(weights)
        steps = when(_has_steps(work), sequence(stmts))
        return sequence([*before, steps, softmax.finished(), stored(softmax)])

    def _mask_inputs(self, row: ir.Expr, column: ir.Expr) -> tuple[list[tirx.Stmt], list[Point]]:
        pairs = {var: new_buffer(var.name, 2, var.ty.dtype) for var in self.masks}
        stmts = []
        for var, (tile, _) in self.masks.items():
            value = tile.buffer[ramp(tile.address((row, column)), 2)]
            stmts += [tirx.AllocBuffer(pairs[var]), tirx.BufferStore(pairs[var], value, [ramp(0, 2)])]
        return stmts, [{var: held[i] for var, held in pairs.items()} for i in (0, 1)]


def _has_steps(work: TileWork) -> ir.Expr | bool:
    return bool(constant(work.steps)) or work.steps > 0
