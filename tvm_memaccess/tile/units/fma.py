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

    Four numbers along K of both factors would meet in the same banks of the registers. So a lone product has
    its factors transposed on their way to shared memory.
    """

    step = 4
    transposes = False

    def __init__(
        self, shape: Sequence[int], k_major: Sequence[bool], warps: int | tuple[int, int], is_chained: bool
    ) -> None:
        self._is_padded = k_major
        if self.transposes and not is_chained:
            k_major = False, False
        super().__init__(shape, k_major, warps, is_chained)

    def parts(self, m: int, n: int) -> Layouts:
        left, right = self.k_major
        rows, columns = 1 if left else 4, 1 if right or n % 32 else 4
        a = Layout(((thread(4, 8), register(rows)), ()))
        b = Layout(((thread(8), register(columns)), ()))
        return a, b, Layout(((thread(4, 8), register(rows, columns)), b.axes[0]))

    def tile(self, side: int, name: str, dtype: Any, shape: Sequence[int]) -> SharedTile:
        padding = MAX_ACCESS_BYTES // tvm.DataType(dtype).itemsize if self._is_padded[side] else 0
        return shared_tile(name, dtype, shape, int(self.k_major[side]), padding, "shared.dyn")

    def multiply(self, c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
        i, j, k = (ir.Var(name, "int32") for name in "ijk")
        m, n = c.layout.own_shape
        total = c.load((i, j))
        left, right = (x.astype(total.ty.dtype) for x in (a.load((i, k)), b.load((j, k))))
        update = tirx.BufferStore(c.buffer, total + left * right, total.indices)
        return unrolled(k, a.layout.own_shape[1], unrolled(i, m, unrolled(j, n, update)))
