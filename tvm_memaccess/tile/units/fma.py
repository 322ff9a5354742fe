"""Products by multiply-adds, without tensor cores."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import ir, tirx

from ...core.arch import MAX_ACCESS_BYTES
from ...ir.build import unrolled
from ...ir.layout import Layout, register, thread
from ..parts.tiles import Fragment, SharedTile, shared_tile
from .warps import Layouts, WarpUnit


class Fma(WarpUnit):
    """A warp's lanes are 4 along M by 8 along N, and each reads 4 numbers at a time.

    A multiply-add stalls if it reads two operands from one bank of the registers, as it often must where both
    factors lie along K. Where neither does, a thread goes back and forth over its results, so that each
    instruction has an operand in common with the last.
    """

    def __init__(
        self, shape: Sequence[int], k_major: Sequence[bool], warps: int | tuple[int, int], is_chained: bool
    ) -> None:
        self.step = 4 if any(k_major) else 1
        super().__init__(shape, k_major, warps, is_chained)

    def parts(self, m: int, n: int) -> Layouts:
        left, right = self.k_major
        rows, columns = 1 if left else 4, 1 if right or n % 32 else 4
        a = Layout(((thread(4, 8), register(rows)), ()))
        b = Layout(((thread(8), register(columns)), ()))
        return a, b, Layout(((thread(4, 8), register(rows, columns)), b.axes[0]))

    def tile(self, side: int, name: str, dtype: Any, shape: Sequence[int]) -> SharedTile:
        padding = MAX_ACCESS_BYTES // tvm.DataType(dtype).itemsize if self.k_major[side] else 0
        return shared_tile(name, dtype, shape, int(self.k_major[side]), padding, "shared.dyn")

    def multiply(self, c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
        i, j, k = (ir.Var(name, "int32") for name in "ijk")
        m, n = c.layout.own_shape
        row = i + j % 2 * (m - 1 - 2 * i) if self.step == 1 else i
        total = c.load((row, j))
        left, right = (x.astype(total.ty.dtype) for x in (a.load((row, k)), b.load((j, k))))
        update = tirx.BufferStore(c.buffer, total + left * right, total.indices)
        if self.step == 1:
            return unrolled(k, 1, unrolled(j, n, unrolled(i, m, update)))
        return unrolled(k, self.step, unrolled(i, m, unrolled(j, n, update)))
