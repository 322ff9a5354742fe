"""A 3x3 convolution as an implicit matmul. The copies fill its borders with zeros.

The three loops over the window and the channels become one pipeline.

tvm-memaccess explain schedules/convolution.py
"""

import numpy as np
import tvm
from tvm import te, topi

import tvm_memaccess as ma

SHAPE = (1, 16, 16, 64)  # images, height, width, and channels both in and out


def convolution(shape=SHAPE):
    x, w = te.placeholder(shape, name="X"), te.placeholder((3, 3, shape[3], shape[3]), name="W")
    padded = topi.nn.pad(x, (0, 1, 1, 0), name="Padded")
    r, s, c = (te.reduce_axis((0, n), name) for n, name in ((3, "r"), (3, "s"), (shape[3], "c")))
    y = te.compute(
        shape, lambda n, i, j, o: te.sum(padded[n, i + r, j + s, c] * w[r, s, c, o], [r, s, c]), name="Y"
    )
    return te.create_prim_func([x, w, y])


def schedule(shape=SHAPE, pipelined=True):
    """A block makes 64 channels of 8x8 pixels, and a thread 4 channels of a row of them."""
    sch = tvm.s_tir.Schedule(convolution(shape))
    total = sch.cache_write("Y", 0, "local")
    image, i, j, o, r, s, c = sch.get_loops("Y")
    (top, i), (left, j), (group, quad, o) = (
        sch.split(i, [None, 8]),
        sch.split(j, [None, 8]),
        sch.split(o, [None, 16, 4]),
    )
    chunk, c = sch.split(c, [None, 32])
    sch.reorder(image, top, left, group, i, quad, r, s, chunk, c, j, o)
    sch.bind(sch.fuse(image, top, left, group), "blockIdx.x")
    sch.bind(thread := sch.fuse(i, quad), "threadIdx.x")
    sch.reverse_compute_at(total, thread)
    sch.vectorize(sch.get_loops(total)[-1])
    sch.unroll(c)
    for operand, axes in ((0, 3), (1, 2)):
        sch.compute_at(copy := sch.cache_read("Y", operand, "shared"), chunk)
        _, thread, lanes = sch.split(sch.fuse(*sch.get_loops(copy)[-axes:]), [None, 128, 4])
        sch.bind(thread, "threadIdx.x")
        sch.vectorize(lanes)
    sch.compute_inline("Padded")
    sch.decompose_reduction("Y", r)
    if pipelined:
        ma.pipeline(sch, r, stages=2)
    return sch


main = schedule().mod


def inputs(shape=SHAPE, xp=np):
    rng = xp.random.default_rng(0)
    return [rng.standard_normal(s, dtype=np.float32) for s in (shape, (3, 3, shape[3], shape[3]))]


def reference(x, w):
    padded, (_, height, width, _) = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), x.shape
    return sum(padded[:, r : r + height, s : s + width] @ w[r, s] for r in range(3) for s in range(3))
