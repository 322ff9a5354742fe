"""Scales each short row by its largest magnitude. One row gives a block too few bytes in flight.

The schedule stays one block a row, and `ma.coarsen` has each block do eight. The last block gets the rest.

tvm-memaccess explain schedules/short_rows.py
"""

import numpy as np
import tvm
from tvm import te

import tvm_memaccess as ma

ROWS, COLUMNS = 1001, 128


def schedule(factor=8):
    x, k = te.placeholder((ROWS, COLUMNS), name="X"), te.reduce_axis((0, COLUMNS))
    largest = te.compute((ROWS,), lambda i: te.max(te.abs(x[i, k]), k), name="Largest")
    y = te.compute(x.shape, lambda i, j: x[i, j] / largest[i], name="Y")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    row, column = sch.get_loops("Y")
    sch.bind(row, "blockIdx.x")
    sch.bind(column, "threadIdx.x")
    sch.compute_at("Largest", row)
    sch.set_scope("Largest", 0, "shared")
    sch.bind(sch.get_loops("Largest")[-1], "threadIdx.x")
    ma.coarsen(sch, row, factor)
    return sch


main = schedule().mod


def inputs():
    return [np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)]


def reference(x):
    return x / abs(x).max(1, keepdims=True)
