"""Matmuls by TMA and wgmma. Blocks stay resident and walk the tiles, and their warps have three roles.

Some fetch the operands into a ring, some multiply, and some finish and store the results.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from ...core.arch import WARP_SIZE, WARPGROUP
from ...core.policy import Policy
from ...ir.build import launch, new_buffer, renewed, sequence, unrolled
from ...ir.nodes import constant
from ...ir.rings import Ring, role
from ..computation import Computation, Formula, size_of, unravel
from ..tile.fetch import Matrix, by_cp_async, by_tma
from ..tile.map import map_
from ..tile.panels import (
    WGMMA_BYTES,
    WGMMA_ROWS,
    accumulator_layout,
    as_tf32,
    held_as_operand,
    panel_tile,
    warpgroup_of,
    wgmma,
    wgmma_commit_group,
    wgmma_wait_group,
)
from ..tile.tiles import BlockThreads, Fragment, Window, fragment
from ..tile.vector_code import VectorCode
from ..tile.walk import clamped_index, in_bands, rolled, unrolled_by_cuda
from .epilogue import Handover
from .hopper_config import HopperConfig
from .hopper_plan import HopperPlan
from .match import FP8
from .results import TOTALS
from .unpacking import Quantised, Unpacker

_BAND_ROWS = 2048  # Tiles within so many rows run together, so that they share an operand in L2.
_UNPACKED_AT_ONCE = 64  # steps along K
_L2_PARTS, _L2_PARTS_FOR_WEIGHTS = 2, 64  # An operand larger than one such part of L2 is evicted first.


class HopperMatmul:
    """Writes the kernel of a plan and a config. `outputs` may use `split`, a block's part of K."""

    def __init__(
        self,
        computation: Computation,
        plan: HopperPlan,
        config: HopperConfig,
        outputs: list[Formula],
        split: ir.Var,
    ) -> None:
        self.plan = plan
        self.config = config
        self.outputs = outputs
        self.split = split
        self.arch, self.index = computation.arch, computation.index
        self.order = -1 if config.swapped else 1
        self.block, self.rank = ir.Var("block", self.index), ir.Var("rank", self.index)
        self.thread = ir.Var("thread", "int32")
        _, *sides, depth = plan.product.sizes
        self.steps = config.rows * config.cluster, config.columns
        self.down, self.across = map(tirx.ceildiv, sides[:: self.order], self.steps)
        self.trips = tirx.ceildiv(depth, config.k * config.splits)
        self.count = size_of(plan.product.batch, self.index) * self.down * self.across * config.splits
        self.clusters = tirx.min(self.count, max(self.arch.device.sm_count // config.cluster, 1))
        self.tiles: list[Any] = []  # a PanelTile or an Unpacker for each operand
        buffers: list[ir.Var] = []
        for number, (operand, route) in enumerate(zip(plan.operands, plan.routes, strict=True)):
            lines = config.rows if self._is_rows(number) else config.columns
            contiguous = route.contiguous if isinstance(route, Matrix) else int(operand.k_major)
            if isinstance(route, Quantised):
                self.tiles.append(Unpacker(route, lines, config.k))
                buffers += (tile.buffer for tile in self.tiles[-1].tiles.values())
            else:
                name = ("left_tile", "right_tile", "gate_tile")[number]
                self.tiles.append(panel_tile(name, operand.value.ty.dtype, (lines, config.k), contiguous))
                buffers.append(self.tiles[-1].buffer)
        self.ring = Ring(buffers, config.stages, config.cluster)
        self.handover = Handover(plan.parts, config) if plan.parts and config.finishers else None

    def _is_rows(self, number: int) -> bool:
        return bool(number) == self.config.swapped

    def kernel(self) -> tirx.Stmt:
        config = self.config
        multiplying, finishing, fetching = config.registers
        first = 4 * config.groups
        stmts = [self.ring.allocated()]
        if self.handover:
            stmts.append(self.handover.ring.allocated())
        stmts.append(role(0, first, self._multiplying(), multiplying))
        if handover := self.handover:
            work = self._each_tile(lambda window: handover.finished(window, self.thread - first * WARP_SIZE))
            stmts.append(role(first, config.finishers, work, finishing))
        stmts.append(role(first + config.finishers, config.fetchers, self._each_tile(self._fetch), fetching))
        axes = {"blockIdx.x": (self.block, self.clusters * config.cluster)}
        if config.cluster > 1:
            axes["clusterCtaIdx.x"] = self.rank, config.cluster
        return launch(axes | {"threadIdx.x": (self.thread, config.warps * WARP_SIZE)}, sequence(stmts))

    def _each_tile(self, work: Callable[[Window], tirx.Stmt]) -> tirx.Stmt:
        """A loop over the block's tiles. Each window also fixes `split`."""
        config = self.config
        code = VectorCode()
        turn, flat = (ir.Var(name, self.index) for name in ("turn", "tile"))
        first = self.block // config.cluster
        grid = {self.split: tirx.const(config.splits, self.index)} | self.plan.product.batch
        grid[flat] = self.down * self.across
        number = clamped_index(self.count, "number", turn * self.clusters + first, code)
        at = {var: clamped_index(grid[var], var.name, i, code) for var, i in unravel(number, grid).items()}
        height = max(_BAND_ROWS // config.cluster // config.rows, 1)
        row, column = in_bands(at.pop(flat), self.down, self.across, height, code)
        row = row * config.cluster + self.block % config.cluster
        corner = code.name("top", row * config.rows), code.name("left", column * config.columns)
        body = work(Window(self.plan.results[:: self.order], corner, self.steps, at))
        body = unrolled_by_cuda(self.thread, sequence([*code.stmts, body]))
        return rolled(turn, (self.count - 1 - first) // self.clusters + 1, body)

    def _fetch(self, window: Window) -> tirx.Stmt:
        config = self.config
        trip = ir.Var("trip", self.index)
        start = (window.fixed[self.split] * self.trips + trip) * config.k
        stmts = []
        for number, tile in enumerate(self.tiles):
            operand, route = self.plan.operands[number], self.plan.routes[number]
            side = int(not self._is_rows(number))
            corner = window.corner[side], start
            policy = self._policy(number)
            if isinstance(tile, Unpacker):
                stmts.append(tile.fetched(corner, window.fixed, policy))
            elif isinstance(route, Matrix):
                shared = (self.block % config.cluster, config.cluster) if side else ()
                stmts.append(by_tma(tile, route, corner, window.fixed, policy, *shared))
            else:
                steps = self.steps[side], config.k * config.splits
                own = Window((operand.axes, operand.k_axes), corner, steps, window.fixed)
                thread = self.thread % WARPGROUP
                stmts.append(by_cp_async(tile, operand.value, own, operand.vector, thread, operand.across))
        return rolled(trip, self.trips, self.ring.filled(stmts))

    def _policy(self, number: int) -> Policy:
        """An operand's cache policy. One that is read once should not push other data out of L2.

        So it is evicted first if it cannot stay in L2, or is a decoder's weights for a few rows.
        """
        operand = self.plan.operands[number]
        others = self.across if self._is_rows(number) else self.down
        size = constant(size_of(self.plan.product.batch | operand.axes | operand.k_axes, self.index)) or 0
        parts = _L2_PARTS_FOR_WEIGHTS if number and self.config.swapped else _L2_PARTS
        most = self.arch.device.l2_bytes // parts
        return Policy(l2="evict_first" if constant(others) == 1 and size > most else None)

    def _multiplying(self) -> tirx.Stmt:
        config = self.config
        layout = accumulator_layout(config.rows, config.columns, config.groups)
        totals = [fragment(total.name, "float32", layout) for total in TOTALS[: len(self.tiles) - 1]]
        start: list[tirx.Stmt] = []
        group = warpgroup_of(self.thread, start)
        start += (tirx.AllocBuffer(total.buffer) for total in totals)

        def tile(window: Window) -> tirx.Stmt:
            if self.plan.held is not None or any(isinstance(each, Unpacker) for each in self.tiles):
                loop = self._from_registers(totals, window)
            else:
                loop = self._from_shared(totals, group * (config.rows // config.groups))
            if self.handover:
                return self.handover.filled(loop, totals, window, self.thread)
            vector = 1 if config.swapped else math.gcd(2, constant(list(window.sides[1].values())[-1]) or 1)
            threads = BlockThreads(self.thread.astype(self.index), layout.threads)
            inputs = dict(zip(TOTALS, totals, strict=False))
            return sequence([loop, map_(self.outputs, window, layout, threads, (1, vector), inputs)])

        return sequence([*start, self._each_tile(tile)])

    def _pairs_of_tiles(self) -> list[tuple[Any, Any]]:
        """For each accumulator, the tile of its rows and that of its columns."""
        return [(self.tiles[0], right)[:: self.order] for right in self.tiles[1:]]

    def _from_shared(self, totals: list[Fragment], top: ir.Expr) -> tirx.Stmt:
        trip = ir.Var("trip", self.index)
        ring = self.ring
        dtype = self.tiles[0].buffer.dtype

        def products(sums: list[Fragment], adds: ir.Expr | bool) -> tirx.Stmt:
            steps = self.config.k * dtype.itemsize // WGMMA_BYTES
            stmts = []
            for total, (a, b) in zip(sums, self._pairs_of_tiles(), strict=True):
                rows = lambda block, step, a=a: a.as_operand(top + block * WGMMA_ROWS, step)  # noqa: E731
                stmts.append(wgmma(total, rows, b, steps, adds, widest=self.config.widest))
            return wgmma_commit_group(stmts)

        if dtype not in FP8:  # A stage is released once the next one's group has been started.
            body = [ring.use(), products(totals, trip > 0), wgmma_wait_group(1), ring.release(keep=1)]
            wait = wgmma_wait_group(0, *(total.buffer for total in totals))
            return sequence([rolled(trip, self.trips, sequence(body)), wait, ring.release()])
        # wgmma sums fp8 with fewer bits than float32 has, so each stage gets a sum of its own.
        parts = [fragment("part", "float32", total.layout) for total in totals]
        i = ir.Var("i", "int32")
        pairs = zip(totals, parts, strict=True)
        adding = (tirx.BufferStore(t.buffer, t.buffer[i] + p.buffer[i], [i]) for t, p in pairs)
        zeros = (tirx.BufferStore(total.buffer, tirx.const(0, "float32"), [i]) for total in totals)
        wait = wgmma_wait_group(0, *(part.buffer for part in parts))
        each = lambda stmts: renewed(unrolled(i, totals[0].layout.registers, sequence(stmts)))  # noqa: E731
        body = [ring.use(), products(parts, False), wait, ring.release(), each(adding)]
        loop = rolled(trip, self.trips, sequence(body))
        return sequence([*(tirx.AllocBuffer(part.buffer) for part in parts), each(zeros), loop])

    def _from_registers(self, totals: list[Fragment], window: Window) -> tirx.Stmt:
        """The K loop for quantised or held rows. It fills one set of registers as wgmma reads another."""
        trip = ir.Var("trip", self.index)
        config = self.config
        layout = totals[0].layout
        start = (window.fixed[self.split] * self.trips + trip) * config.k
        blocks = layout.own_shape[0] // 2
        depth = min(_UNPACKED_AT_ONCE // blocks // len(totals), config.k // 2)
        dtype = self._pairs_of_tiles()[0][1].buffer.dtype
        each = WGMMA_BYTES // dtype.itemsize
        steps = depth // each
        rows = [layout.own_element(self.thread, (2 * block, 0))[0] for block in range(blocks)]
        kind = ("weights", "uint32") if self.plan.held is None else ("rounded", "float32")
        sets = [[new_buffer(kind[0], blocks * steps * 4, kind[1]) for _ in totals] for _ in range(2)]
        body = [self.ring.use()]
        for number, first in enumerate(range(0, config.k, depth)):
            stmts = []
            for total, words, (a, b) in zip(totals, sets[number % 2], self._pairs_of_tiles(), strict=True):
                if isinstance(a, Unpacker):
                    body.append(a.unpacked(words, rows, start, first, depth, self.thread % 4))
                else:
                    body.append(as_tf32(words, a, layout, first, steps, self.thread))

                def held(block: ir.Var, step: ir.Var, words: ir.Var = words) -> list[Any]:
                    return held_as_operand(words, block * (steps * 4) + step * 4, dtype)

                adds = first > 0 or trip > 0
                stmts.append(wgmma(total, held, b, steps, adds, first // each, config.widest))
            body += [wgmma_commit_group(stmts, *sets[number % 2]), wgmma_wait_group(1)]
            if first == 0:
                body.append(self.ring.release(keep=1))
        loop = rolled(trip, self.trips, sequence(body))
        wait = wgmma_wait_group(0, *(total.buffer for total in totals), *sets[0], *sets[1])
        return sequence([*map(tirx.AllocBuffer, sets[0] + sets[1]), loop, wait, self.ring.release()])
