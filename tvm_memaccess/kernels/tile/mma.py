"""`mma`: multiplies two fragments into an accumulator."""

from tvm import ir, tirx

from ...ir import ops
from ...ir.build import unrolled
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
