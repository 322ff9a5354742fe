"""Products by a warpgroup's `wgmma`, which reads shared memory and runs while the warps do other work."""

from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from ...compute.reducers import assign
from ...ir import ops
from ...ir.build import new_buffer, sequence
from ...ir.layout import Layout
from ...ir.nodes import FP8, unnarrowed
from ...ir.rings import Ring
from ..parts.across import Element, filled, for_each
from ..parts.panels import (
    WGMMA_BYTES,
    WGMMA_ROWS,
    PanelTile,
    Rows,
    accumulator_layout,
    as_tf32,
    held_as_operand,
    panel_tile,
    wgmma,
    wgmma_commit_group,
    wgmma_wait_group,
)
from ..parts.tiles import BlockThreads, Fragment, Window, fragment
from ..parts.unpacking import Unpacker

_UNPACKED_AT_ONCE = 64  # steps along K

Product = tuple[Fragment, Any, PanelTile]  # a total, and the tiles of its rows and of its columns


class Wgmma:
    """A product of M by N by K, whose rows the `groups` share. `group` is the thread's own."""

    def __init__(self, shape: Sequence[int], k_major: Sequence[bool], groups: int, group: ir.Expr) -> None:
        m, n, self.depth = shape
        self.k_major = k_major
        self.total = accumulator_layout(m, n, groups)
        self.held: Layout | None = accumulator_layout(m, self.depth, groups)
        self.widest = 256  # the most columns in one instruction
        self._top = group * (m // groups)

    def tile(self, side: int, name: str, dtype: Any, shape: Sequence[int]) -> PanelTile:
        return panel_tile(name, dtype, shape, int(self.k_major[side]))

    def hold(self, value: Element, dtype: str) -> tuple[Fragment, tirx.Stmt]:
        assert self.held
        words = Fragment(new_buffer("pairs", self.held.registers // 2, "uint32"), self.held)
        rows, columns = self.held.own_shape

        def packed(at: Any) -> tirx.Stmt:
            pair = [unnarrowed(value((at[0], 2 * at[1] + e))) for e in (0, 1)]
            number = at[0] // 2 * columns + at[1] * 2 + at[0] % 2
            return assign(words.buffer[number], ops.call(ops.PAIR, *pair, dtype))

        return words, for_each((rows, columns // 2), packed)

    def _from_shared(self, a: PanelTile) -> Rows:
        return lambda block, step: a.as_operand(self._top + block * WGMMA_ROWS, step)

    def _steps(self, b: PanelTile, depth: int | None = None) -> int:
        return (depth or self.depth) * int(b.buffer.dtype.itemsize) // WGMMA_BYTES

    def start(self, total: Fragment, a: Any, b: Any, threads: BlockThreads, adds: bool = True) -> tirx.Stmt:
        steps = self._steps(b)
        rows = _from_words(a.buffer, steps, b) if isinstance(a, Fragment) else self._from_shared(a)
        changed = [a.buffer] if isinstance(a, Fragment) else []
        if adds:
            changed.append(total.buffer)
        return wgmma_commit_group([wgmma(total, rows, b, steps, adds, widest=self.widest)], *changed)

    def wait(self, pending: int, *registers: ir.Var) -> tirx.Stmt:
        return wgmma_wait_group(pending, *registers)

    def overlapped(self, products: Sequence[Product], rings: Sequence[Ring]) -> list[tirx.Stmt]:
        """A loop's products from rings that keep in step, as what comes before the loop, in it and after it.

        A stage is released once the next one's products have been started.
        """
        totals = [total for total, _, _ in products]

        def started(sums: list[Fragment], adds: bool) -> tirx.Stmt:
            pairs = zip(sums, products, strict=True)
            stmts = [
                wgmma(x, self._from_shared(a), b, self._steps(b), adds, 0, self.widest)
                for x, (_, a, b) in pairs
            ]
            return wgmma_commit_group(stmts)

        if products[0][2].buffer.dtype not in FP8:
            trip = [_used(rings), started(totals, True), self.wait(1), _released(rings, keep=1)]
            return [
                sequence([]),
                sequence(trip),
                sequence([self.wait(0, *(x.buffer for x in totals)), _released(rings)]),
            ]
        # wgmma sums fp8 with fewer bits than float32 has, so each stage gets a sum of its own.
        parts = [fragment("part", "float32", total.layout) for total in totals]
        trip = [
            _used(rings),
            started(parts, False),
            self.wait(0, *(x.buffer for x in parts)),
            _released(rings),
        ]
        trip += map(_added, totals, parts)
        return [sequence(tirx.AllocBuffer(part.buffer) for part in parts), sequence(trip), sequence([])]

    def through_registers(
        self, products: Sequence[Product], rings: Sequence[Ring], window: Window, thread: ir.Expr
    ) -> list[tirx.Stmt]:
        """`overlapped` for rows that are unpacked or rounded.

        It fills one set of registers as wgmma reads another. `window` is that of the rows' stage.
        """
        blocks = self.total.own_shape[0] // 2
        depth = min(_UNPACKED_AT_ONCE // blocks // len(products), self.depth // 2)
        steps = self._steps(products[0][2], depth)
        rows = [self.total.own_element(thread, (2 * block, 0))[0] for block in range(blocks)]
        kind = ("weights", "uint32") if isinstance(products[0][1], Unpacker) else ("rounded", "float32")
        sets = [[new_buffer(kind[0], blocks * steps * 4, kind[1]) for _ in products] for _ in range(2)]
        trip = [_used(rings)]
        for number, first in enumerate(range(0, self.depth, depth)):
            stmts = []
            for words, (total, a, b) in zip(sets[number % 2], products, strict=True):
                if isinstance(a, Unpacker):
                    trip.append(a.unpacked(words, rows, window, first, depth, thread % 4))
                else:
                    trip.append(as_tf32(words, a, self.total, first, steps, thread))
                stmts.append(
                    wgmma(total, _from_words(words, steps, b), b, steps, True, number * steps, self.widest)
                )
            trip += [wgmma_commit_group(stmts, *sets[number % 2]), self.wait(1)]
            if first == 0:
                trip.append(_released(rings, keep=1))
        wait = self.wait(0, *(total.buffer for total, _, _ in products), *sets[0], *sets[1])
        return [
            sequence(map(tirx.AllocBuffer, sets[0] + sets[1])),
            sequence(trip),
            sequence([wait, _released(rings)]),
        ]


def _used(rings: Sequence[Ring]) -> tirx.Stmt:
    return sequence(ring.use() for ring in rings)


def _released(rings: Sequence[Ring], keep: int = 0) -> tirx.Stmt:
    return sequence(ring.release(keep) for ring in rings)


def _added(total: Fragment, part: Fragment) -> tirx.Stmt:
    return filled(total, lambda own: total.load(own) + part.load(own))


def _from_words(words: ir.Var, steps: int, b: PanelTile) -> Rows:
    return lambda block, step: held_as_operand(words, (block * steps + step) * 4, b.buffer.dtype)
