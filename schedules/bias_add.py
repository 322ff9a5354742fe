"""Adds a bias to each row. The rows pass through once, so they are marked as streams.

tvm-memaccess explain schedules/bias_add.py
"""

import numpy as np
import tvm
from tvm import te

import tvm_memaccess as ma

ROWS, COLUMNS = 256, 4096


def schedule():
    x, bias = te.placeholder((ROWS, COLUMNS), name="X"), te.placeholder((COLUMNS,), name="Bias")
    y = te.compute((ROWS, COLUMNS), lambda i, j: x[i, j] + bias[j], name="Y")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, bias, y]))
    block = sch.get_sblock("Y")
    ma.cache_hint(sch, block, "X", ma.STREAM)
    ma.cache_hint(sch, block, "Y", ma.STREAM)
    row, column = sch.get_loops(block)
    part, thread, lanes = sch.split(column, [None, 256, 4])
    sch.bind(row, "blockIdx.y")
    sch.bind(part, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lanes)
    return sch


main = schedule().mod


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((ROWS, COLUMNS), COLUMNS)]


def reference(x, bias):
    return x + bias
