"""Kernels with thread bindings of their own, each of which shows one rewrite."""

import textwrap

import tvm
from tvm.script import tirx as T

import tvm_memaccess as ma

# The shapes of `schedules/convolution.py`, each with the least speed-up of its pipeline.
CONVOLUTIONS = {(4, 32, 32, 128): 1.15, (32, 56, 56, 64): 0}

# Routes

ELEMENTS = 1 << 26
STAGED_LOOPS = [
    (132, 1, 1, "float32"),
    (132, 4, 1, "float32"),
    (132, 4, 16, "float32"),
    (1056, 4, 1, "float32"),
    (132, 1, 1, "float16"),
    (132, 4, 1, "float16"),
    (264, 1, 1, "float16"),
]


def staged_sum(blocks, turns, rows, dtype):
    """Each block sums float32 tiles of `turns` times 4 KB, which it gathers from that many rows."""
    tile = 1024 * turns
    tiles, width = ELEMENTS // (blocks * tile), tile // rows

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((blocks, rows, tiles * width), dtype), B: T.Buffer((blocks, 256), "float32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(blocks, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                S = T.alloc_buffer((tile,), "float32", scope="shared")
                total = T.float32(0)
                for k in range(tiles):
                    for i in range(turns):
                        at = T.meta_var((i * 256 + t) * 4)
                        for v in T.vectorized(4):
                            S[at + v] = T.Cast("float32", A[b, at // width, k * width + at % width + v])
                    for j in range(4 * turns):
                        total += S[tile - 1 - j * 256 - t]
                B[b, t] = total

    return main, (blocks, rows, tiles, width)


# Round trips

COLUMNS = 4096
SPLIT_K_SIZES = [(slices, rows) for slices in (2, 8, 16) for rows in (17, 255, 4095)]


def asynchronous_split_k(slices, rows):
    """`schedules/split_k_reduce.py` as Marlin writes it: predicated cp.async, and an immediate wait."""
    shape = (rows, COLUMNS)

    @T.prim_func(s_tir=True)
    def main(Partial: T.Buffer((slices, *shape), "float16"), C: T.Buffer(shape, "float16")):
        T.func_attr({"tirx.noalias": True})
        for row_tile in T.thread_binding(T.ceildiv(rows, 4), "blockIdx.y"):
            for column_tile in T.thread_binding(COLUMNS // 256, "blockIdx.x"):
                for y in T.thread_binding(4, "threadIdx.y"):
                    for x in T.thread_binding(32, "threadIdx.x"):
                        i, j = T.meta_var((row_tile * 4 + y, column_tile * 256 + x * 8))
                        S = T.alloc_buffer((slices, 4, 256), "float16", scope="shared")
                        total = T.alloc_buffer((8,), "float32", scope="local")
                        for k in T.unroll(slices):
                            T.ptx["cp.async.cg.shared.global"](
                                T.address_of(S[k, y, x * 8]),
                                T.address_of(Partial[k, i, j]),
                                16,
                                pred=i < rows,
                            )
                        T.ptx["cp.async.commit_group"]()
                        T.ptx["cp.async.wait_group"](0)
                        if i < rows:
                            for v in T.unroll(8):
                                total[v] = T.float32(0)
                            for k, v in T.grid(slices, 8):
                                total[v] += T.Cast("float32", S[k, y, x * 8 + v])
                            for v in T.vectorized(8):
                                C[i, j + v] = T.Cast("float16", total[v])

    return main


# Single choices

THREADS = 256
LENGTH = 1 << 16
WHOLE_BLOCK = ma.Options(barriers=False)


def row_kernel(blocks, body):
    """Block `b` has a row of `A`, and thread `t` leaves its `v` in `B`."""
    script = f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer(({blocks}, {LENGTH})), n: T.int32, B: T.Buffer(({blocks}, {THREADS}))):
    T.func_attr({{"tirx.noalias": True}})
    for b in T.thread_binding({blocks}, "blockIdx.x"):
        for t in T.thread_binding({THREADS}, "threadIdx.x"):
            S = T.alloc_buffer(({THREADS},), "float32", scope="shared")
            v = A[b, t]
{textwrap.indent(body, " " * 12)}
            B[b, t] = v
"""
    return tvm.script.from_source(script, {"T": tvm.script.tirx, "ma": ma})


def exchange(other, work="", indent=""):
    return textwrap.indent(
        f"for k in range(n):\n{work}    S[t] = v\n    v = S[{other}] * T.float32(0.5)", indent
    )


def hinted(element):
    return f"ma.load({element}, ma.STREAM)"


def row_sum(load, form="{}"):
    return f"for k in range(n):\n    v += {form.format(load('A[b, k * 256 + t]'))}"


GUARDED = "T.if_then_else(k * 256 + t < n * 255, {}, T.float32(0))"
UNEVEN = "    for j in range(T.Select((k + t // 64) % 4 == 0, n // 8, 0)):\n        v = T.sin(v)\n"

# name: (blocks, the body that is compared with, its options, our body)
CHOICES = {
    "named barrier that six of eight warps pass by": (
        1056,
        None,
        WHOLE_BLOCK,
        "if t < 64:\n" + exchange("63 - t", indent="    "),
    ),
    "named barriers for pairs of warps, one block an SM": (132, None, WHOLE_BLOCK, exchange("t ^ 32")),
    "the same, with the pairs busy in turn": (132, None, WHOLE_BLOCK, exchange("t ^ 32", UNEVEN)),
    "hinted loads in a loop, beside plain ones": (1056, row_sum(str), None, row_sum(hinted)),
    "the same, under a condition": (1056, row_sum(str, GUARDED), None, row_sum(hinted, GUARDED)),
}


# Residency


def pin_kernel(words):
    """Prefetches an array into L2, to be evicted last."""

    @T.prim_func(s_tir=True)
    def pin(A: T.Buffer((words,), "float32")):
        for b in T.thread_binding(words // 8192, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                ma.prefetch(A[(b * 256 + t) * 32], ma.KEEP)

    return pin
