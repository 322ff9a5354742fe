"""What the units have in common with which each warp multiplies a rectangle of its own, from registers."""

from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from ...ir.build import sequence, unrolled, when
from ...ir.layout import Layout
from ..parts.across import Element, filled
from ..parts.copy import copy
from ..parts.tiles import BlockThreads, Fragment, SharedTile, fragment

Layouts = tuple[Layout, Layout, Layout]  # of A, which is M by K, of B, which is N by K, and of C


class WarpUnit:
    """A product of M by N by K, which takes `step` elements along K at a time.

    Args:
        k_major: For each operand, whether it is contiguous along K.
        warps: Their number, or those along M and along N.
        is_chained: The result feeds other work on its rows, so a warp should have whole rows, in plain order.
    """

    step: int
    held: Layout | None = None

    def __init__(
        self, shape: Sequence[int], k_major: Sequence[bool], warps: int | tuple[int, int], is_chained: bool
    ) -> None:
        m, n, self.depth = shape
        self.k_major, self.is_chained = k_major, is_chained
        a, b, c = self.parts(m, n)
        self.down, self.across, copies = _spread((m // c.shape[0], n // c.shape[1]), warps, is_chained)
        self._own = m // self.down, n // self.across
        self._copies = copies
        self.operands = self._over_warps(a, 0), self._over_warps(b, 1)
        c = c.covering(self._own).over_threads(1, self.across).over_threads(0, self.down)
        self.total = c.over_threads(None, copies)

    def _over_warps(self, part: Layout, side: int, depth: int | None = None) -> Layout:
        own = part.covering(
            (self._own[side], depth or self.step), first=int(self.k_major[side] or bool(depth))
        )
        own = own.over_threads(0 if side else None, self.across).over_threads(None if side else 0, self.down)
        return own.over_threads(None, self._copies)

    def parts(self, m: int, n: int) -> Layouts:
        """The least parts that a warp takes."""
        raise NotImplementedError

    def multiply(self, c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
        """One step along K, for layouts that repeat the parts along M and N."""
        raise NotImplementedError

    def tile(self, side: int, name: str, dtype: Any, shape: Sequence[int]) -> SharedTile:
        raise NotImplementedError

    def with_held_rows(self) -> None:
        """Notes that `a` will come from registers."""

    def _all_steps(self, dtype: Any) -> Fragment:
        return fragment("rows", dtype, self.operands[0], self.depth // self.step)

    def hold(self, value: Element, dtype: str) -> tuple[Fragment, tirx.Stmt]:
        rows, s = self._all_steps(dtype), ir.Var("step", "int32")
        each = rows.layout.own_shape[1]
        return rows, unrolled(
            s, self.depth // self.step, filled(rows[s], lambda own: value((own[0], s * each + own[1])))
        )

    def keep(self, tile: SharedTile, threads: BlockThreads) -> tuple[Fragment, tirx.Stmt]:
        """Like `hold`, from shared memory."""
        rows, s = self._all_steps(tile.buffer.dtype), ir.Var("step", threads.x.ty)
        load = copy(rows[s.astype("int32")], tile.starting_at(0, s * self.step), threads)
        return rows, unrolled(s, self.depth // self.step, load)

    def start(self, total: Fragment, a: Any, b: Any, threads: BlockThreads, adds: bool = True) -> tirx.Stmt:
        s = ir.Var("step", threads.x.ty)
        allocations, loads, operands = [], [], []
        for name, operand, layout in zip(("left", "right"), (a, b), self.operands, strict=True):
            if isinstance(operand, Fragment):
                operands.append(operand[s.astype("int32")])
                continue
            operands.append(fragment(name, operand.buffer.dtype, layout))
            allocations.append(tirx.AllocBuffer(operands[-1].buffer))
            loads.append(copy(operands[-1], operand.starting_at(0, s * self.step), threads))
        steps = unrolled(s, self.depth // self.step, sequence([*loads, self.multiply(total, *operands)]))
        return sequence([*allocations, *([] if adds else [total.cleared()]), steps])

    def wait(self, pending: int, *registers: ir.Var) -> tirx.Stmt:
        return sequence([])

    def overlapped(
        self, total: Fragment, tiles: Sequence[SharedTile], threads: BlockThreads
    ) -> list[tirx.Stmt]:
        """A loop's product, as what comes before the loop, in it and after it.

        Step s is loaded while step s - 1 is multiplied, even across the barrier between two trips. So the
        first multiplication sees zeros, and the last one follows the loop.
        """
        pairs = zip(("left", "right"), tiles, self.operands, strict=True)
        a, b = held = [fragment(name, tile.buffer.dtype, layout, 2) for name, tile, layout in pairs]
        s, count = ir.Var("step", threads.x.ty), self.depth // self.step

        def load(s: ir.Expr) -> tirx.Stmt:
            sides = zip(held, tiles, strict=True)
            return sequence(copy(own[s % 2], at.starting_at(0, s * self.step), threads) for own, at in sides)

        before = (s + 1) % 2
        both = sequence([self.multiply(total, a[before], b[before]), when(s + 1 < count, load(s + 1))])
        trip = sequence([load(s * 0), unrolled(s, count, both)])
        return [sequence(own.allocate() for own in held), trip, self.multiply(total, a[1], b[1])]


def _spread(most: tuple[int, int], warps: int | tuple[int, int], is_chained: bool) -> tuple[int, int, int]:
    """The warps along M and along N, each at most that many, and how many then do the same work."""
    if isinstance(warps, tuple):
        down, across = map(min, warps, most)
        return down, across, warps[0] * warps[1] // down // across
    down = across = 1
    while down * across < warps:
        rows, columns = most[0] // down, most[1] // across
        if rows % 2 == 0 and (is_chained or down < across or columns % 2):
            down *= 2
        elif columns % 2 == 0:
            across *= 2
        else:
            break
    return down, across, warps // down // across
