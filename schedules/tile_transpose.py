"""Transposes through a shared tile. A warp reads a column of it, all of which lies in one bank.

`ma.swizzle` lays the tile out anew, so that the column lies in 32 banks.

tvm-memaccess explain schedules/tile_transpose.py
"""

import numpy as np
import tvm
from tvm import te

import tvm_memaccess as ma

ROWS, COLUMNS = 512, 256


def schedule(swizzle=True):
    x = te.placeholder((ROWS, COLUMNS), name="X")
    y = te.compute((COLUMNS, ROWS), lambda i, j: x[j, i], name="Y")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, y]))

    def share_out(row, column):
        """A tile of 32 by 32 among 256 threads."""
        sch.bind(sch.split(row, [None, 8])[1], "threadIdx.y")
        sch.bind(column, "threadIdx.x")

    (row_tile, row), (column_tile, column) = (sch.split(loop, [None, 32]) for loop in sch.get_loops("Y"))
    sch.reorder(row_tile, column_tile, row, column)
    sch.bind(row_tile, "blockIdx.y")
    sch.bind(column_tile, "blockIdx.x")
    share_out(row, column)
    tile = sch.cache_read("Y", 0, "shared")
    sch.compute_at(tile, column_tile)
    share_out(*sch.get_loops(tile)[-2:])
    if swizzle:
        ma.swizzle(sch, tile)
    return sch


main = schedule().mod


def inputs():
    return [np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)]


def reference(x):
    return x.T
