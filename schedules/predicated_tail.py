"""Differences of neighbours, for any length. The last element is compared with zero, by a predicated load.

tvm-memaccess show schedules/predicated_tail.py
"""

import numpy as np
import tvm
from tvm import te

import tvm_memaccess as ma


def schedule():
    n = te.var("n")
    a = te.placeholder((n,), name="A")
    b = te.compute((n,), lambda i: te.if_then_else(i + 1 < n, a[i + 1], 0.0) - a[i], name="B")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, b]))
    ma.cache_hint(sch, "B", "A", ma.Policy(prefetch=128))
    block, thread = sch.split(sch.get_loops("B")[0], [None, 256])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    return sch


main = schedule().mod


def inputs():
    return [np.random.default_rng(0).standard_normal(10_007, np.float32)]


def reference(a):
    return np.diff(a, append=np.float32(0))
