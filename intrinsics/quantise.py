"""Adds a bias, and rounds each row to int8 with a scale of its own. It is written in TVM's default style.

It follows the ideas of DeepSpeed: a block keeps its row in registers while it finds the largest magnitude.

tvm-memaccess export intrinsics/quantise.py -o quantise.cu
"""

import numpy as np
from tvm.script import tirx as T

WARPS, VECTOR = 4, 8
THREADS = 32 * WARPS


def quantise(rows, width):
    pieces = width // (THREADS * VECTOR)

    @T.prim_func
    def main(
        X: T.Buffer((rows, width), "float16"),
        Bias: T.Buffer((width,), "float16"),
        Q: T.Buffer((rows, width), "int8"),
        Scales: T.Buffer((rows,), "float32"),
    ):
        T.func_attr({"tirx.noalias": True})
        T.device_entry()
        row = T.cta_id([rows])
        t = T.thread_id([THREADS])
        held = T.alloc_buffer((pieces, VECTOR), "float16", scope="local")
        scratch = T.alloc_buffer((WARPS,), "float32", scope="shared")
        largest = T.float32(1e-6)
        for p, v in T.grid(pieces, VECTOR):
            column = T.meta_var((p * THREADS + t) * VECTOR + v)
            held[p, v] = X[row, column] + Bias[column]
            largest = T.max(largest, T.abs(T.Cast("float32", held[p, v])))
        largest = T.cuda.cta_max(largest, WARPS, scratch.ptr_to([0]))
        factor = T.Cast("float32", 127 / T.Cast("float64", largest))  # A float32 quotient may be a bit off.
        for p, v in T.grid(pieces, VECTOR):
            column = T.meta_var((p * THREADS + t) * VECTOR + v)
            Q[row, column] = T.Cast("int8", T.nearbyint(T.Cast("float32", held[p, v]) * factor))
        if t == 0:
            Scales[row] = largest / 127

    return main


main = quantise(4, 2048)


def inputs(rows=4, width=2048, xp=np):
    rng = xp.random.default_rng(0)
    return [
        rng.standard_normal(shape, dtype=np.float32).astype("float16") for shape in ((rows, width), width)
    ]


def reference(x, bias):
    held = (x + bias).astype("float32")
    largest = np.maximum(abs(held).max(1), np.float32(1e-6))
    factor = (127 / largest.astype("float64")).astype("float32")
    return np.rint(held * factor[:, None]).astype("int8"), largest / 127
