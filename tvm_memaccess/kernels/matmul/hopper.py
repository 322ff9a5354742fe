"""Matmuls by TMA and wgmma. Blocks stay resident and walk the tiles, and their warps have three roles.

Some fetch the operands into a ring, some multiply, and some finish and store the results.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from ...core.arch import WARP_SIZE, WARPGROUP
from ...core.policy import Policy
from ...ir.build import (
    in_register,
    launch,
    new_buffer,
    renewed,
    sequence,
    shuffle,
    unrolled,
)
from ...ir.nodes import constant
from ...ir.rings import Ring, role
from ..computation import Computation, Formula, size_of, unravel
from ..tile.fetch import Matrix, by_cp_async, by_tma
from ..tile.map import map_
from ..tile.panels import (
    WGMMA_BYTES,
    WGMMA_ROWS,
    accumulator_layout,
    awaited,
    held_as_operand,
    panel_tile,
    started,
    wgmma,
)
from ..tile.tiles import Fragment, Threads, Window, fragment
from ..tile.vector_code import VectorCode
from ..tile.walk import below, in_bands, rolled, unrolled_by_cuda
from .epilogue import Handover
from .hopper_config import HopperConfig
from .hopper_plan import HopperPlan
from .match import FP8
from .results import TOTALS
from .unpacking import Quantised, Unpacker

_BAND = 16  # Tiles that are neighbours along the rows run together, so that they share an operand in L2.
_UNPACKED_AT_ONCE = 64  # steps along K


class HopperKernel:
    """`outputs` may use `split`, the number of a block's part of K."""

    def __init__(
        self,
        computation: Computation,
        plan: HopperPlan,
        config: HopperConfig,
        outputs: list[Formula],
        split: ir.Var,
    ) -> None:
        self.plan, self.config, self.outputs, self.split, self.arch = (
            plan,
            config,
            outputs,
            split,
            computation.arch,
        )
        self.index, self.order = computation.index, -1 if config.swapped else 1
        self.block, self.rank, self.thread = (
            ir.Var("block", self.index),
            ir.Var("rank", self.index),
            ir.Var("thread", "int32"),
        )
        _, *sides, depth = plan.product.sizes
        self.steps = config.rows * config.cluster, config.columns
        self.down, self.across = map(tirx.ceildiv, sides[:: self.order], self.steps)
        self.trips = tirx.ceildiv(depth, config.k * config.splits)
        self.count = size_of(plan.product.batch, self.index) * self.down * self.across * config.splits
        self.clusters = tirx.min(self.count, max(self.arch.device.sm_count // config.cluster, 1))
        self.tiles: list[Any] = []
        for number, (operand, route) in enumerate(zip(plan.operands, plan.routes, strict=True)):
            lines = config.rows if self._is_rows(number) else config.columns
            contiguous = route.contiguous if isinstance(route, Matrix) else int(operand.k_major)
            name, dtype = ("left", "right", "gate")[number], operand.value.ty.dtype
            self.tiles.append(
                Unpacker(route, lines, config.k)
                if isinstance(route, Quantised)
                else panel_tile(f"{name}_tile", dtype, (lines, config.k), contiguous)
            )
        held = (
            tile
            for each in self.tiles
            for tile in (each.tiles.values() if isinstance(each, Unpacker) else [each])
        )
        self.ring = Ring([tile.buffer for tile in held], config.stages, config.cluster)
        self.handover = Handover(plan.parts, config) if plan.parts and config.finishers else None

    def _is_rows(self, number: int) -> bool:
        return bool(number) == self.config.swapped

    def kernel(self) -> tirx.Stmt:
        config, (multiplying, finishing, fetching) = self.config, self.config.registers
        first = 4 * config.groups
        stmts = [self.ring.allocated(), *([self.handover.ring.allocated()] if self.handover else [])]
        stmts.append(role(0, first, self._multiplying(), multiplying))
        if handover := self.handover:
            work = self._each_tile(lambda window: handover.finished(window, self.thread - first * WARP_SIZE))
            stmts.append(role(first, config.finishers, work, finishing))
        stmts.append(
            role(first + config.finishers, config.fetchers, self._each_tile(self._fetched), fetching)
        )
        axes = {"blockIdx.x": (self.block, self.clusters * config.cluster)}
        axes |= {"clusterCtaIdx.x": (self.rank, config.cluster)} if config.cluster > 1 else {}
        return launch(axes | {"threadIdx.x": (self.thread, config.warps * WARP_SIZE)}, sequence(stmts))

    def _each_tile(self, work: Callable[[Window], tirx.Stmt]) -> tirx.Stmt:
        """A loop over the block's tiles. Each window also fixes `split`."""
        turn, config, code = ir.Var("turn", self.index), self.config, VectorCode()
        first, flat = self.block // config.cluster, ir.Var("tile", self.index)

        grid = {self.split: tirx.const(config.splits, self.index)} | self.plan.product.batch
        grid[flat] = self.down * self.across
        number = below(self.count, "number", turn * self.clusters + first, code)
        at = {var: below(grid[var], var.name, i, code) for var, i in unravel(number, grid).items()}
        height = max(_BAND // config.cluster * 128 // config.rows, 1)
        row, column = in_bands(at.pop(flat), self.down, self.across, height, code)
        row = row * config.cluster + self.block % config.cluster
        corner = code.name("top", row * config.rows), code.name("left", column * config.columns)
        body = work(Window(self.plan.results[:: self.order], corner, self.steps, at))
        body = unrolled_by_cuda(self.thread, sequence([*code.stmts, body]))
        return rolled(turn, (self.count - 1 - first) // self.clusters + 1, body)

    def _fetched(self, window: Window) -> tirx.Stmt:
        config, trip, stmts = self.config, ir.Var("trip", self.index), []
        start = (window.fixed[self.split] * self.trips + trip) * config.k
        for number, (operand, route, tile) in enumerate(
            zip(self.plan.operands, self.plan.routes, self.tiles, strict=True)
        ):
            side = int(not self._is_rows(number))
            corner, policy = (window.corner[side], start), self._policy(number)
            if isinstance(tile, Unpacker):
                stmts.append(tile.fetched(corner, window.fixed, policy))
            elif isinstance(route, Matrix):
                shared = (self.block % config.cluster, config.cluster) if side else ()
                stmts.append(by_tma(tile, route, corner, window.fixed, policy, *shared))
            else:
                own = Window(
                    (operand.axes, operand.k_axes),
                    corner,
                    (self.steps[side], config.k * config.splits),
                    window.fixed,
                )
                stmts.append(
                    by_cp_async(
                        tile, operand.value, own, operand.vector, self.thread % WARPGROUP, operand.across
                    )
                )
        return rolled(trip, self.trips, self.ring.filled(stmts))

    def _policy(self, number: int) -> Policy:
        """An operand that is read once should not push out the other, nor what later kernels need.

        So it is evicted first if it cannot stay in L2, or is a decoder's weights for a few rows.
        """
        operand, others = self.plan.operands[number], self.across if self._is_rows(number) else self.down
        size = constant(size_of(self.plan.product.batch | operand.axes | operand.k_axes, self.index)) or 0
        most = self.arch.device.l2_bytes // (64 if number and self.config.swapped else 2)
        return Policy(l2="evict_first" if constant(others) == 1 and size > most else None)

    def _multiplying(self) -> tirx.Stmt:
        config, start = self.config, list[tirx.Stmt]()
        layout = accumulator_layout(config.rows, config.columns, config.groups)
        totals = [fragment(total.name, "float32", layout) for total in TOTALS[: len(self.tiles) - 1]]
        # Through a shuffle, the assembler knows that it is the same in all lanes.
        group = in_register(
            "group", shuffle(tirx.const(0xFFFFFFFF, "uint32"), self.thread // WARPGROUP, 0), start
        )

        def tile(window: Window) -> tirx.Stmt:
            if any(isinstance(each, Unpacker) for each in self.tiles):
                loop = self._unpacking(totals, window)
            else:
                loop = self._from_shared(totals, group * (config.rows // config.groups))
            if self.handover:
                return self.handover.filled(loop, totals, window, self.thread)
            vector = (
                math.gcd(2, constant(list(window.sides[1].values())[-1]) or 1) if not config.swapped else 1
            )
            threads = Threads(self.thread.astype(self.index), layout.threads)
            return sequence(
                [
                    loop,
                    map_(
                        self.outputs,
                        window,
                        layout,
                        threads,
                        (1, vector),
                        dict(zip(TOTALS, totals, strict=False)),
                    ),
                ]
            )

        return sequence(
            [*start, *(tirx.AllocBuffer(total.buffer) for total in totals), self._each_tile(tile)]
        )

    def _pairs_of_tiles(self) -> list[tuple[Any, Any]]:
        """For each accumulator, the tile of its rows and that of its columns."""
        return [(self.tiles[0], right)[:: self.order] for right in self.tiles[1:]]

    def _from_shared(self, totals: list[Fragment], top: ir.Expr) -> tirx.Stmt:
        trip, ring, dtype = ir.Var("trip", self.index), self.ring, self.tiles[0].buffer.dtype

        def products(sums: list[Fragment], adds: Any) -> tirx.Stmt:
            steps, stmts = self.config.k * dtype.itemsize // WGMMA_BYTES, []
            for total, (a, b) in zip(sums, self._pairs_of_tiles(), strict=True):
                rows = lambda block, step, a=a: a.as_operand(top + block * WGMMA_ROWS, step)  # noqa: E731
                stmts.append(wgmma(total, rows, b, steps, adds, widest=self.config.widest))
            return started(stmts)

        if dtype not in FP8:  # A stage is released once the next one's group has been started.
            body = [ring.use(), products(totals, trip > 0), awaited(1), ring.release(keep=1)]
            return sequence(
                [
                    rolled(trip, self.trips, sequence(body)),
                    awaited(0, *(t.buffer for t in totals)),
                    ring.release(),
                ]
            )
        # wgmma sums fp8 with fewer bits than float32 has, so each stage gets a sum of its own.
        parts, i = [fragment("part", "float32", total.layout) for total in totals], ir.Var("i", "int32")
        adding = (
            tirx.BufferStore(t.buffer, t.buffer[i] + p.buffer[i], [i])
            for t, p in zip(totals, parts, strict=True)
        )
        zeros = (tirx.BufferStore(total.buffer, tirx.const(0, "float32"), [i]) for total in totals)
        body = [
            ring.use(),
            products(parts, False),
            awaited(0, *(part.buffer for part in parts)),
            ring.release(),
        ]
        each = lambda stmts: renewed(unrolled(i, totals[0].layout.registers, sequence(stmts)))  # noqa: E731
        loop = rolled(trip, self.trips, sequence([*body, each(adding)]))
        return sequence([*(tirx.AllocBuffer(part.buffer) for part in parts), each(zeros), loop])

    def _unpacking(self, totals: list[Fragment], window: Window) -> tirx.Stmt:
        """Weights are unpacked into one set of registers while wgmma reads another."""
        trip, config, layout = ir.Var("trip", self.index), self.config, totals[0].layout
        start, blocks = (window.fixed[self.split] * self.trips + trip) * config.k, layout.own_shape[0] // 2
        depth = min(_UNPACKED_AT_ONCE // blocks // len(totals), config.k // 2)
        rows = [layout.own_element(self.thread, (2 * block, 0))[0] for block in range(blocks)]
        sets = [[new_buffer("weights", blocks * depth // 4, "uint32") for _ in totals] for _ in range(2)]
        body = [self.ring.use()]
        for number, first in enumerate(range(0, config.k, depth)):
            stmts = []
            for total, pairs, (a, b) in zip(totals, sets[number % 2], self._pairs_of_tiles(), strict=True):
                body.append(a.unpacked(pairs, rows, start, first, depth, self.thread % 4))

                def held(block: int, step: int, pairs: ir.Var = pairs, dtype: Any = b.buffer.dtype) -> Any:
                    return held_as_operand(pairs, block * (depth // 4) + step * 4, dtype)

                stmts.append(
                    wgmma(total, held, b, depth // 16, first > 0 or trip > 0, first // 16, config.widest)
                )
            body += [
                started(stmts, *sets[number % 2]),
                awaited(1),
                *[self.ring.release(keep=1)] * (first == 0),
            ]
        ending = awaited(0, *(total.buffer for total in totals), *sets[0], *sets[1]), self.ring.release()
        return sequence(
            [*map(tirx.AllocBuffer, sets[0] + sets[1]), rolled(trip, self.trips, sequence(body)), *ending]
        )
