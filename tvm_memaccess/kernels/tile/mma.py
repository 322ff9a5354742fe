"""`mma`: multiplies two fragments into an accumulator."""

from tvm import ir, tirx

from ...ir import ops
from ...ir.arithmetic import nearest_tf32
from ...ir.build import new_buffer, ramp, renewed, sequence, unrolled
from .tiles import Fragment


def mma(c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
    """`c += a @ b.T`, where `a` is M by K and `b` is N by K.

    Narrower operands use tensor cores, and their layouts must repeat `MMA_A`, `MMA_B` and `MMA_C` along M and
    N. For float32, each thread must hold the rows of `a` and of `b` that its part of `c` needs.
    """
    i, j, k = (ir.Var(name, "int32") for name in "ijk")
    m, n = c.layout.own_shape
    if a.buffer.dtype == "float32":
        total = c.load((i, j))
        update = tirx.BufferStore(c.buffer, total + a.load((i, k)) * b.load((j, k)), total.indices)
        return unrolled(k, a.layout.own_shape[1], unrolled(i, m, unrolled(j, n, update)))
    total = c.load((2 * i, 2 * j), 4)  # One instruction gives each lane 2 by 2 results.
    each = 4 // a.buffer.dtype.itemsize
    result = ops.call(ops.MULTIPLY, a.load((2 * i, 0), 4 * each), b.load((j, 0), 2 * each), total)
    return unrolled(i, m // 2, unrolled(j, n // 2, tirx.BufferStore(c.buffer, result, total.indices)))


def mma_tf32(c: Fragment, a: Fragment, b: Fragment) -> tirx.Stmt:
    """`mma` for float32 on tensor cores, over 8 steps along K. It rounds both operands to TF32.

    `c` has four adjacent registers for each two of a lane's rows of `a` and each of its rows of `b`.
    """
    i, j = (ir.Var(name, "int32") for name in "ij")
    m, n = a.layout.own_shape[0] // 2, b.layout.own_shape[0]
    left, right = new_buffer("left_tf32", 4 * m, "float32"), new_buffer("right_tf32", 2 * n, "float32")
    of_a = (
        tirx.BufferStore(left, nearest_tf32(a.load((2 * i + e % 2, e // 2))), [4 * i + e]) for e in range(4)
    )
    of_b = (tirx.BufferStore(right, nearest_tf32(b.load((j, e))), [2 * j + e]) for e in range(2))
    total = c.buffer[c.registers(4 * (i * n + j), 4)]
    result = ops.call(ops.MULTIPLY, left[ramp(4 * i, 4)], right[ramp(2 * j, 2)], total)
    rounding = unrolled(i, m, sequence(of_a)), unrolled(j, n, sequence(of_b))
    products = unrolled(i, m, unrolled(j, n, tirx.BufferStore(c.buffer, result, total.indices)))
    return sequence([*map(tirx.AllocBuffer, (left, right)), *map(renewed, rounding), products])
