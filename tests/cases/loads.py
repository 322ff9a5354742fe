"""Global loads and stores: when .nc is allowed, and how wide they are."""

import numpy as np
import tvm
from tvm import te
from tvm.script import tirx as T

from .case import NC_READ_ONLY, NO_NC, WIDE_ACCESS, Case, draw, once

N = 1 << 16


def in_place():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((N,), "float32"), X: T.Buffer((N,), "float32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(N // 256, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                X[b * 256 + t] = X[b * 256 + t] * T.float32(2) + A[b * 256 + t]

    return main


def may_alias():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((N,), "int32"), B: T.Buffer((N,), "int32"), C: T.Buffer((N,), "int32")):
        for b in T.thread_binding(N // 256, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                B[b * 256 + t] = A[b * 256 + t] + 1
                C[b * 256 + t] = A[b * 256 + t] * 2

    return main


def add_f16(name, why, length, **rest):
    def build():
        a, b = (te.placeholder((length,), "float16", name=x) for x in "AB")
        func = te.create_prim_func([a, b, te.compute((length,), lambda i: a[i] + b[i], name="C")])
        return tvm.IRModule({"main": func})

    return Case(name, why, build, once(*[("float16", (length,))] * 2), np.add, scheduled=False, **rest)


CASES = [
    Case(
        "in_place",
        "The buffer being updated must not be read through the non-coherent path.",
        in_place,
        once(("float32", (N,)), ("float32", (N,))),
        lambda a, x: x * 2 + a,
        safety=(NC_READ_ONLY,),
    ),
    Case(
        "may_alias",
        "Without tirx.noalias, A and B may be one array, as they are here.",
        may_alias,
        lambda rng: [[draw(rng, "int32", N)] * 2],
        lambda a, b: (a + 1, (a + 1) * 2),
        safety=(NO_NC,),
    ),
    add_f16(
        "add_f16",
        "dlight moves one half a thread, where eight would fill a 128-bit access.",
        1 << 23,
        gains=WIDE_ACCESS,
    ),
    add_f16("add_f16_odd", "A length that no vector divides must keep its last elements.", (1 << 22) + 5),
]
