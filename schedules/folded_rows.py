"""Centres each row on its mean. The schedule gives a row 256 threads, which meet at barriers to add it up.

`ma.fold` has one warp do their work in the same order, with 16-byte loads and no shared memory.

tvm-memaccess explain schedules/folded_rows.py
"""

import numpy as np
import tvm
from tvm import te

import tvm_memaccess as ma

ROWS, COLUMNS = 101, 256


def schedule(factor=8):
    x = te.placeholder((ROWS, COLUMNS), name="X")
    k = te.reduce_axis((0, COLUMNS))
    total = te.compute((ROWS,), lambda i: te.sum(x[i, k], k), name="Total")
    y = te.compute(x.shape, lambda i, j: x[i, j] - total[i] / COLUMNS, name="Y")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    row, column = sch.get_loops("Y")
    sch.bind(row, "blockIdx.x")
    sch.bind(column, "threadIdx.x")
    sch.compute_at("Total", row)
    sch.set_scope("Total", 0, "shared")
    sch.bind(sch.get_loops("Total")[-1], "threadIdx.x")
    ma.fold(sch, column, factor)
    return sch


main = schedule().mod


def inputs():
    return [np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)]


def reference(x):
    return x - x.mean(1, keepdims=True)
