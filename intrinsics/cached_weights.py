"""A weighted sum of each row, a warp to a row. The weights stay in L2 only, and the rows are streamed.

tvm-memaccess explain intrinsics/cached_weights.py
"""

import numpy as np
from tvm.script import tirx as T

import tvm_memaccess as ma

ROWS, COLUMNS = 64, 2048


@T.prim_func(s_tir=True)
def main(
    X: T.Buffer((ROWS, COLUMNS), "float32"),
    W: T.Buffer((COLUMNS,), "float32"),
    Y: T.Buffer((ROWS,), "float32"),
):
    T.func_attr({"tirx.noalias": True})
    for block in T.thread_binding(ROWS // 4, "blockIdx.x"):
        for t in T.thread_binding(128, "threadIdx.x"):
            row = block * 4 + t // 32
            x = T.alloc_buffer((4,), "float32", scope="local")
            w = T.alloc_buffer((4,), "float32", scope="local")
            own = T.float32(0)
            for k in range(COLUMNS // 128):
                column = k * 128 + ma.lane_id() * 4
                x[0:4] = ma.load(X[row, column], ma.STREAM, width=16)
                w[0:4] = ma.load(W[column], ma.L2_ONLY, width=16)
                for v in T.unroll(4):
                    own += x[v] * w[v]
            total = ma.warp_reduce(own)
            ma.store(Y[row], total, when=ma.lane_id() == 0)


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((ROWS, COLUMNS), COLUMNS)]


def reference(x, w):
    return x @ w
