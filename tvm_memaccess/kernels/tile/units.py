"""The instructions with which a warp multiplies fragments, each with the layouts and tiles that it needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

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
from .tiles import Fragment, SharedTile, shared_tile

Layouts = tuple[Layout, Layout, Layout]  # of A, which is M by K, of B, which is N by K, and of C


class MatrixUnit(Protocol):
    """One family of instructions. `depth` is how many elements along K it takes at a time."""

    depth: int

    def layouts(self, left: bool, right: bool) -> Layouts:
        """The least parts that a warp takes, given whether each operand is contiguous along K."""

    def tile(self, name: str, dtype: Any, shape: Sequence[int], k_major: bool, read_as: Layout) -> SharedTile:
        """An operand's tile, from which a fragment of that layout is loaded with no bank conflict."""

    def multiply(self, c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
        """`c += a @ b.T`, for layouts that repeat the unit's along M and N."""


class Fma:
    """Float32 without tensor cores. A warp's lanes are 4 along M by 8 along N, and each reads 4 floats."""

    depth = 4

    def layouts(self, left: bool, right: bool) -> Layouts:
        rows, columns = 1 if left else 4, 1 if right else 4
        a = Layout(((thread(4, 8), register(rows)), ()))
        b = Layout(((thread(8), register(columns)), ()))
        return a, b, Layout(((thread(4, 8), register(rows, columns)), b.axes[0]))

    def tile(self, name: str, dtype: Any, shape: Sequence[int], k_major: bool, read_as: Layout) -> SharedTile:
        return shared_tile(name, dtype, shape, int(k_major), 4 if k_major else 0, "shared.dyn")

    def multiply(self, c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
        i, j, k = (ir.Var(name, "int32") for name in "ijk")
        m, n = c.layout.own_shape
        total = c.load((i, j))
        update = tirx.BufferStore(c.buffer, total + a.load((i, k)) * b.load((j, k)), total.indices)
        return unrolled(k, a.layout.own_shape[1], unrolled(i, m, unrolled(j, n, update)))


class Mma:
    """mma.m16n8k16, for 16-bit floats."""

    depth = 16

    def layouts(self, left: bool, right: bool) -> Layouts:
        return (MMA_A, MMA_B_X4, MMA_C_X4) if right else (MMA_A, MMA_B, MMA_C)

    def tile(self, name: str, dtype: Any, shape: Sequence[int], k_major: bool, read_as: Layout) -> SharedTile:
        return replace(shared_tile(name, dtype, shape, int(k_major), 0, "shared.dyn"), swizzled_for=read_as)

    def multiply(self, c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
        i, j = (ir.Var(name, "int32") for name in "ij")
        m, n = c.layout.own_shape
        total = c.load((2 * i, 2 * j), 4)  # One instruction gives each lane 2 by 2 results.
        each = 4 // a.buffer.dtype.itemsize
        result = ops.call(ops.MULTIPLY, a.load((2 * i, 0), 4 * each), b.load((j, 0), 2 * each), total)
        return unrolled(i, m // 2, unrolled(j, n // 2, tirx.BufferStore(c.buffer, result, total.indices)))


class IntegerMma(Mma):
    """mma.m16n8k32, for bytes. ldmatrix cannot transpose those, so operands must be contiguous along K."""

    depth = 32

    def layouts(self, left: bool, right: bool) -> Layouts:
        return for_bytes(MMA_A), for_bytes(MMA_B_X4), MMA_C_X4


class Tf32Mma(Mma):
    """mma.m16n8k8, for float32, which it first rounds to TF32.

    ldmatrix cannot transpose those. So of an operand that is not contiguous along K, a lane loads adjacent
    rows as one vector, and its results are in that order too.
    """

    depth = 8

    def layouts(self, left: bool, right: bool) -> Layouts:
        a, b = for_words(MMA_A), for_words(MMA_B_X4)
        down, across = MMA_C_X4.axes
        if not left:
            a = Layout(((thread(8, 4), register(2)), (register(2, 2), thread(4))))
            down = thread(8, 4), register(2, 2)
        if not right:
            b = Layout(((thread(8, 4), register(4)), (register(2, 4), thread(4))))
            across = thread(4), register(2), register(4, 4)
        return a, b, Layout((down, across))

    def tile(self, name: str, dtype: Any, shape: Sequence[int], k_major: bool, read_as: Layout) -> SharedTile:
        if k_major:
            return super().tile(name, dtype, shape, k_major, read_as)
        return shared_tile(name, dtype, shape, 0, 8, "shared.dyn")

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
