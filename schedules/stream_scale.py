"""Scales float16 data with 16-byte streaming loads and stores.

tvm-memaccess show schedules/stream_scale.py --emit ptx
"""

import numpy as np
import tvm
from tvm import te

import tvm_memaccess as ma

N = 1 << 20


def schedule():
    a = te.placeholder((N,), "float16", name="A")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, te.compute((N,), lambda i: a[i] * 2, name="B")]))
    for buffer in "AB":
        ma.cache_hint(sch, "B", buffer, ma.STREAM)
    block, thread, lanes = sch.split(sch.get_loops("B")[0], [None, 256, 8])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lanes)
    return sch


main = schedule().mod


def inputs():
    return [np.random.default_rng(0).standard_normal(N).astype("float16")]


def reference(a):
    return a * 2
