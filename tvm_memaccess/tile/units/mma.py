"""Products by a warp's `mma` instructions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...ir import ops
from ...ir.arithmetic import nearest_tf32
from ...ir.build import new_buffer, ramp, renewed, sequence, unrolled
from ...ir.layout import (
    MMA_A,
    MMA_B,
    MMA_B_X4,
    MMA_C,
    MMA_C_X4,
    Layout,
    for_bytes,
    for_words,
    register,
    thread,
)
from ..parts.tiles import Fragment, SharedTile, shared_tile
from .warps import Layouts, WarpUnit

_PLAIN_B, _PLAIN_C = MMA_B.over_registers(0, 2), MMA_C.over_registers(1, 2)  # ldmatrix loads 16 columns.
_LEAST_LINE_BYTES = 64  # for a swizzle; a shorter line is padded


class Mma(WarpUnit):
    """mma.m16n8k16, for 16-bit floats."""

    step = 16

    def __init__(
        self, shape: Sequence[int], k_major: Sequence[bool], warps: int | tuple[int, int], is_chained: bool
    ) -> None:
        super().__init__(shape, k_major, warps, is_chained)
        if is_chained and self.step < IntegerMma.step:
            self.held = self._over_warps(MMA_C, 0, self.depth)

    def _is_wide(self, n: int) -> bool:
        """Whether a lane may get 8 adjacent results."""
        return n % MMA_C_X4.shape[1] == 0 and not self.is_chained

    def parts(self, m: int, n: int) -> Layouts:
        is_wide = self.k_major[1] and self._is_wide(n)
        return (MMA_A, MMA_B_X4, MMA_C_X4) if is_wide else (MMA_A, _PLAIN_B, _PLAIN_C)

    def tile(self, side: int, name: str, dtype: Any, shape: Sequence[int]) -> SharedTile:
        tile = shared_tile(name, dtype, shape, int(self.k_major[side]), 0, "shared.dyn")
        padding = _LEAST_LINE_BYTES // tile.buffer.dtype.itemsize - tile.stride
        if padding > 0:
            tile = shared_tile(name, dtype, shape, tile.contiguous, padding, "shared.dyn")
        return replace(tile, swizzled_for=self.operands[side])

    def multiply(self, c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
        i, j = (ir.Var(name, "int32") for name in "ij")
        m, n = c.layout.own_shape
        total = c.load((2 * i, 2 * j), 4)  # One instruction gives each lane 2 by 2 results.
        each = 4 // a.buffer.dtype.itemsize
        result = ops.call(ops.MULTIPLY, a.load((2 * i, 0), 4 * each), b.load((j, 0), 2 * each), total)
        return unrolled(i, m // 2, unrolled(j, n // 2, tirx.BufferStore(c.buffer, result, total.indices)))


class IntegerMma(Mma):
    """mma.m16n8k32, for bytes. ldmatrix cannot transpose those, so operands must be contiguous along K."""

    step = 32

    def parts(self, m: int, n: int) -> Layouts:
        a, b, c = super().parts(m, n)
        return for_bytes(a), for_bytes(b), c


class Tf32Mma(Mma):
    """mma.m16n8k8, for float32, which it first rounds to TF32.

    ldmatrix cannot transpose those. So of an operand that is not contiguous along K, a lane loads adjacent
    rows as one vector, and its results are in that order too.
    """

    step = 8
    _is_permuted = False

    def parts(self, m: int, n: int) -> Layouts:
        if not self._is_wide(n):
            return for_words(MMA_A), for_words(_PLAIN_B), _PLAIN_C
        left, right = self.k_major
        a, b = for_words(MMA_A), for_words(MMA_B_X4)
        down, across = MMA_C_X4.axes
        if not left:
            a = Layout(((thread(8, 4), register(2)), (register(2, 2), thread(4))))
            down = thread(8, 4), register(2, 2)
        if not right:
            b = Layout(((thread(8, 4), register(4)), (register(2, 4), thread(4))))
            across = thread(4), register(2), register(4, 4)
        return a, b, Layout((down, across))

    def with_held_rows(self) -> None:
        """A's elements stay where an accumulator has them, so a lane takes B's in that order along K."""
        self._is_permuted = True
        self.operands = (
            self._over_warps(MMA_C, 0),
            self._over_warps(Layout((MMA_B.axes[0], MMA_C.axes[1])), 1),
        )

    def tile(self, side: int, name: str, dtype: Any, shape: Sequence[int]) -> SharedTile:
        if self.k_major[side] and not self._is_permuted:
            return super().tile(side, name, dtype, shape)
        padding = 4 if self._is_permuted and not self.k_major[side] else 8
        return shared_tile(name, dtype, shape, int(self.k_major[side]), padding, "shared.dyn")

    def multiply(self, c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
        i, j = (ir.Var(name, "int32") for name in "ij")
        m, n = a.layout.own_shape[0] // 2, b.layout.own_shape[0]
        left, right = new_buffer("left_tf32", 4 * m, "float32"), new_buffer("right_tf32", 2 * n, "float32")
        of_a = [(a.load((2 * i + e % 2, e // 2)), 4 * i + e) for e in range(4)]
        of_b = [(b.load((j, e)), 2 * j + e) for e in range(2)]
        stmts = [tirx.AllocBuffer(left), tirx.AllocBuffer(right)]
        for var, count, buffer, elements in (i, m, left, of_a), (j, n, right, of_b):
            stores = (tirx.BufferStore(buffer, nearest_tf32(element), [at]) for element, at in elements)
            stmts.append(renewed(unrolled(var, count, sequence(stores))))
        total = c.buffer[c.registers(4 * (i * n + j), 4)]
        result = ops.call(ops.MULTIPLY, left[ramp(4 * i, 4)], right[ramp(2 * j, 2)], total)
        products = unrolled(i, m, unrolled(j, n, tirx.BufferStore(c.buffer, result, total.indices)))
        return sequence([*stmts, products])
