"""A tiled matmul whose loop over K is a pipeline of three stages. Its copies keep their cache hints.

tvm-memaccess explain schedules/pipelined_matmul.py
"""

import numpy as np
import tvm
from tvm import te

import tvm_memaccess as ma

M, N, K = 96, 64, 256


def matmul():
    a, b, k = te.placeholder((M, K), name="A"), te.placeholder((K, N), name="B"), te.reduce_axis((0, K), "k")
    c = te.compute((M, N), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")
    return te.create_prim_func([a, b, c])


def tiled(sch):
    """Returns the loop over tiles of K."""
    ma.cache_hint(sch, "C", "A", ma.STREAM)
    ma.cache_hint(sch, "C", "B", ma.KEEP)
    total = sch.cache_write("C", 0, "local")
    (top, row), (left, column), (tile, depth) = (sch.split(loop, [None, 32]) for loop in sch.get_loops("C"))
    column, lanes = sch.split(column, [8, 4])
    sch.reorder(top, left, row, column, tile, depth, lanes)
    sch.bind(top, "blockIdx.y")
    sch.bind(left, "blockIdx.x")
    sch.bind(thread := sch.fuse(row, column), "threadIdx.x")
    sch.reverse_compute_at(total, thread)
    for operand in (0, 1):
        sch.compute_at(copy := sch.cache_read("C", operand, "shared"), tile)
        thread, lanes = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [256, 4])
        sch.bind(thread, "threadIdx.x")
        sch.vectorize(lanes)
    sch.decompose_reduction("C", tile)
    return tile


def schedule(stages=3):
    sch = tvm.s_tir.Schedule(matmul())
    ma.pipeline(sch, tiled(sch), stages)
    return sch


main = schedule().mod


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((M, K), (K, N))]


def reference(a, b):
    return a @ b
