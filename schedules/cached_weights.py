"""A weighted sum of each row, a warp to a row. The weights stay in L2 only, and the rows are streamed.

tvm-memaccess explain schedules/cached_weights.py
"""

import numpy as np
import tvm
from tvm import te

import tvm_memaccess as ma

ROWS, COLUMNS = 64, 2048


def schedule():
    x, w = te.placeholder((ROWS, COLUMNS), name="X"), te.placeholder((COLUMNS,), name="W")
    k = te.reduce_axis((0, COLUMNS), "k")
    sch = tvm.s_tir.Schedule(
        te.create_prim_func([x, w, te.compute((ROWS,), lambda i: te.sum(x[i, k] * w[k], k), name="Y")])
    )
    ma.cache_hint(sch, "Y", "X", ma.STREAM)
    ma.cache_hint(sch, "Y", "W", ma.L2_ONLY)
    row, column = sch.get_loops("Y")
    block, warp = sch.split(row, [None, 4])
    sch.bind(block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    sch.bind(sch.split(column, [None, 32])[1], "threadIdx.x")
    return sch


main = schedule().mod


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((ROWS, COLUMNS), COLUMNS)]


def reference(x, w):
    return x @ w
