"""A table beside a stream: out[i] = in[i] * lut[i % n]. It asks for no hint.

Where the stream would push the table out of L2, the compiler marks the stream by itself.

tvm-memaccess explain schedules/lookup_table.py
"""

import numpy as np
import tvm
from tvm import te

LENGTH, ENTRIES = 1 << 16, 3 << 10


def schedule(length=LENGTH, entries=ENTRIES):
    x, lut = te.placeholder((length,), name="In"), te.placeholder((entries,), name="Lut")
    out = te.compute((length,), lambda i: x[i] * lut[i % entries], name="Out")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, lut, out]))
    block, thread, lane = sch.split(*sch.get_loops("Out"), [None, 256, 4])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    return sch


main = schedule().mod


def inputs(length=LENGTH, entries=ENTRIES, xp=np):
    rng = xp.random.default_rng(0)
    return [rng.standard_normal(size, dtype=np.float32) for size in (length, entries)]


def reference(x, lut):
    return x * np.tile(lut, -(-len(x) // len(lut)))[: len(x)]
