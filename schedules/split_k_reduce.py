"""The last step of a split-K matmul, after Marlin: reload fp16 partial results and sum them in fp32.

Each thread stages its own 16 bytes of every slice through shared memory, under the predicate of its ragged
row. No other thread reads them, so `ma.forward` can keep them in registers.

tvm-memaccess explain schedules/split_k_reduce.py
"""

import numpy as np
import tvm
from tvm import te

import tvm_memaccess as ma

SLICES, ROWS, COLUMNS = 4, 37, 1024


def schedule(slices=SLICES, rows=ROWS, columns=COLUMNS, forward=True):
    partial, k = (
        te.placeholder((slices, rows, columns), "float16", name="Partial"),
        te.reduce_axis((0, slices)),
    )
    total = te.compute(
        (rows, columns), lambda i, j: te.sum(partial[k, i, j].astype("float32"), k), name="Sum"
    )
    c = te.compute((rows, columns), lambda i, j: total[i, j].astype("float16"), name="C")
    sch = tvm.s_tir.Schedule(te.create_prim_func([partial, c]))

    def share_out(row, column):
        """Four rows of 256 columns among 128 threads."""
        thread, lanes = sch.split(column, [32, 8])
        sch.bind(row, "threadIdx.y")
        sch.bind(thread, "threadIdx.x")
        sch.vectorize(lanes)
        return thread

    add, convert = sch.get_sblock("Sum"), sch.get_sblock("C")
    row, column = sch.get_loops(convert)
    (row_tile, row), (column_tile, column) = sch.split(row, [None, 4]), sch.split(column, [None, 256])
    sch.reorder(row_tile, column_tile, row, column)
    sch.bind(row_tile, "blockIdx.y")
    sch.bind(column_tile, "blockIdx.x")
    sch.set_scope(add, 0, "local")
    sch.compute_at(add, share_out(row, column))
    lanes, part = sch.get_loops(add)[-2:]
    sch.reorder(part, lanes)

    reload = sch.cache_read(add, 0, "shared")
    sch.compute_at(reload, column_tile)
    share_out(*sch.get_loops(reload)[-2:])
    if forward:
        ma.forward(sch, reload)
    return sch


main = schedule().mod


def inputs(slices=SLICES, rows=ROWS, columns=COLUMNS):
    return [np.random.default_rng(0).standard_normal((slices, rows, columns), np.float32).astype("float16")]


def reference(partial):
    return partial.sum(0, dtype="float32").astype("float16")
