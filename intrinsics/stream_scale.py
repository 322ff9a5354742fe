"""Scales float16 data with 16-byte streaming loads and stores.

tvm-memaccess show intrinsics/stream_scale.py --emit ptx
"""

import numpy as np
from tvm.script import tirx as T

import tvm_memaccess as ma

N = 1 << 20


@T.prim_func(s_tir=True)
def main(A: T.Buffer((N,), "float16"), B: T.Buffer((N,), "float16")):
    T.func_attr({"tirx.noalias": True})
    for b in T.thread_binding(N // 2048, "blockIdx.x"):
        for t in T.thread_binding(256, "threadIdx.x"):
            i = b * 2048 + t * 8
            ma.store(B[i], ma.load(A[i], ma.STREAM, width=16) * T.float16(2), ma.STREAM)


def inputs():
    return [np.random.default_rng(0).standard_normal(N).astype("float16")]


def reference(a):
    return a * 2
