"""Adds two vectors of any length: 16 bytes a thread, and predicated elements where those would overrun.

tvm-memaccess show intrinsics/predicated_tail.py
"""

import numpy as np
from tvm.script import tirx as T

import tvm_memaccess as ma


@T.prim_func(s_tir=True)
def main(a: T.handle, b: T.handle, c: T.handle):
    T.func_attr({"tirx.noalias": True})
    n = T.int32()
    A = T.match_buffer(a, (n,), "float32")
    B = T.match_buffer(b, (n,), "float32")
    C = T.match_buffer(c, (n,), "float32")
    for block in T.thread_binding(T.ceildiv(n, 1024), "blockIdx.x"):
        for t in T.thread_binding(256, "threadIdx.x"):
            i = block * 1024 + t * 4
            if i + 4 <= n:
                ma.store(C[i], ma.load(A[i], width=16) + ma.load(B[i], width=16))
            else:
                for v in T.unroll(3):
                    inside = i + v < n
                    total = ma.load(A[i + v], when=inside) + ma.load(B[i + v], when=inside)
                    ma.store(C[i + v], total, when=inside)


def inputs():
    return list(np.random.default_rng(0).standard_normal((2, 10_007), np.float32))


def reference(a, b):
    return a + b
