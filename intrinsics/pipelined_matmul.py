"""A matmul that holds three tiles of each operand, two of them in flight. K need not fill its last tile.

Two groups are committed before the first wait, so that wait may leave only one pending. The barrier after
it is placed for you: it publishes the tile that has landed, and frees the stage that is refilled next.

tvm-memaccess explain intrinsics/pipelined_matmul.py
"""

import numpy as np
from tvm.script import tirx as T

import tvm_memaccess as ma

M, N, K = 96, 64, 200
TILE, STAGES = 32, 3


@T.inline
def fetch(A, B, SA, SB, stage, tile, top, left, t):
    row, column = T.meta_var((t // 8, t % 8 * 4))
    k = T.meta_var(tile * TILE)
    ma.copy_async(
        SA[stage, row, column], A[top + row, k + column], width=16, when=k + column < K, zero_fill=True
    )
    ma.copy_async(
        SB[stage, row, column], B[k + row, left + column], width=16, when=k + row < K, zero_fill=True
    )


@T.prim_func(s_tir=True)
def main(A: T.Buffer((M, K), "float32"), B: T.Buffer((K, N), "float32"), C: T.Buffer((M, N), "float32")):
    T.func_attr({"tirx.noalias": True})
    for i in T.thread_binding(M // TILE, "blockIdx.y"):
        for j in T.thread_binding(N // TILE, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                SA = T.alloc_buffer((STAGES, TILE, TILE), "float32", scope="shared")
                SB = T.alloc_buffer((STAGES, TILE, TILE), "float32", scope="shared")
                total = T.alloc_buffer((4,), "float32", scope="local")
                for v in T.unroll(4):
                    total[v] = T.float32(0)
                for first in T.unroll(STAGES - 1):
                    fetch(A, B, SA, SB, first, first, i * TILE, j * TILE, t)
                    ma.commit()
                used = 0
                filled = STAGES - 1
                for tile in range(T.ceildiv(K, TILE)):
                    ma.wait(STAGES - 2)
                    if (tile + STAGES - 1) * TILE < K:
                        fetch(A, B, SA, SB, filled, tile + STAGES - 1, i * TILE, j * TILE, t)
                    ma.commit()  # Even if it is empty, so that the count in the wait holds to the end.
                    for k, v in T.grid(TILE, 4):
                        total[v] += SA[used, t // 8, k] * SB[used, k, t % 8 * 4 + v]
                    used = ma.next_stage(used, STAGES)
                    filled = ma.next_stage(filled, STAGES)
                for v in T.vectorized(4):
                    C[i * TILE + t // 8, j * TILE + t % 8 * 4 + v] = total[v]


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((M, K), (K, N))]


def reference(a, b):
    return a @ b
