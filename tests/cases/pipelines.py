"""Staged loops that should become cp.async pipelines, and staged loops that must only stay right."""

import numpy as np
import tvm
from tvm import te
from tvm.script import tirx as T

from .case import (
    ALL_ASYNC,
    IN_BLOCK,
    NC_READ_ONLY,
    PARTIAL_WAIT,
    PIPELINED,
    PRE_AMPERE,
    Case,
    absent,
    draw,
    once,
)

BLOCKS, THREADS, TAPS = 4, 128, 8
t = np.arange(THREADS)


def tap(t, j, tile):
    """Eight reads a thread, spread over every warp's part of the tile: the staging cannot be forwarded."""
    return (t * (tile // THREADS) + j * (tile // TAPS + 1)) % tile


def weighted_sum(a, tile, rounds):
    """The weights depend on the round, so a stale or misplaced stage changes the result."""
    a = np.pad(a.astype("float64"), ((0, 0), (0, -a.shape[1] % tile)))
    return sum(
        (a[:, k * tile + tap(t, j, tile)] * (k % 5 + j + 1) for k in rounds for j in range(TAPS)),
        np.zeros((BLOCKS, THREADS)),
    )


def staged(name, why, dtype, lanes, length, start=0, shared_dtype=None, safety=IN_BLOCK, **rest):
    """Sums rows tile by tile. A thread stages `lanes` elements, as a vector if they are aligned; zeros fill a tail."""
    tile, shared_dtype = THREADS * lanes, shared_dtype or dtype
    stop, sum_dtype = -(-length // tile), "int32" if dtype == "int32" else "float32"
    lane_loop = T.serial if length % lanes else T.vectorized

    def build():
        @T.prim_func(s_tir=True)
        def main(A: T.Buffer((BLOCKS, length), dtype), B: T.Buffer((BLOCKS, THREADS), sum_dtype)):
            T.func_attr({"tirx.noalias": True})
            for b in T.thread_binding(BLOCKS, "blockIdx.x"):
                for t in T.thread_binding(THREADS, "threadIdx.x"):
                    S = T.alloc_buffer((tile,), shared_dtype, scope="shared")
                    acc = T.alloc_buffer((1,), sum_dtype, scope="local")
                    acc[0] = T.Cast(sum_dtype, 0)
                    for k in range(start, stop):
                        for v in lane_loop(lanes):
                            S[t * lanes + v] = T.if_then_else(
                                k * tile + t * lanes + v < length,
                                T.Cast(shared_dtype, A[b, k * tile + t * lanes + v]),
                                T.Cast(shared_dtype, 0),
                            )
                        for j in range(TAPS):
                            acc[0] += T.Cast(sum_dtype, S[tap(t, j, tile)]) * T.Cast(sum_dtype, k % 5 + j + 1)
                    B[b, t] = acc[0]

        return main

    return Case(
        name,
        why,
        build,
        once((dtype, (BLOCKS, length), -100, 100)),
        lambda a: weighted_sum(a, tile, range(start, stop)).astype(sum_dtype),
        safety=safety,
        **rest,
    )


def matmul():
    a, b = te.placeholder((64, 4096), "float32", name="A"), te.placeholder((4096, 64), "float32", name="B")
    k = te.reduce_axis((0, 4096), "k")
    c = te.compute((64, 64), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, b, c]))
    block = sch.get_sblock("C")
    local = sch.cache_write(block, 0, "local")
    i, j, k = sch.get_loops(block)
    (by, ty, i), (bx, tx, j) = sch.split(i, [None, 16, 2]), sch.split(j, [None, 16, 2])
    ko, ki = sch.split(k, [None, 32])
    sch.reorder(by, bx, ty, tx, ko, ki, i, j)
    sch.reverse_compute_at(local, tx)
    for loop, axis in zip(
        (by, bx, ty, tx), ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"), strict=True
    ):
        sch.bind(loop, axis)
    for operand in (0, 1):
        copy = sch.cache_read(block, operand, "shared")
        sch.compute_at(copy, ko)
        y, x, lanes = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [16, 16, 4])
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")
        sch.vectorize(lanes)
    sch.decompose_reduction(block, ko)
    return sch.mod


def symbolic_trips():
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((BLOCKS, 256 * 512), "float32"), trips: T.int32, B: T.Buffer((BLOCKS, THREADS), "float32")
    ):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(THREADS, "threadIdx.x"):
                S = T.alloc_buffer((512,), "float32", scope="shared")
                acc = T.alloc_buffer((1,), "float32", scope="local")
                acc[0] = T.float32(0)
                for k in range(trips):
                    for v in T.vectorized(4):
                        S[t * 4 + v] = A[b, k * 512 + t * 4 + v]
                    for j in range(TAPS):
                        acc[0] += S[tap(t, j, 512)] * T.Cast("float32", k % 5 + j + 1)
                B[b, t] = acc[0]

    return main


def reused_after():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((BLOCKS, 130 * 512), "int32"), B: T.Buffer((BLOCKS, THREADS), "int32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(THREADS, "threadIdx.x"):
                S = T.alloc_buffer((512,), "int32", scope="shared")
                acc = T.alloc_buffer((1,), "int32", scope="local")
                acc[0] = 0
                for k in range(130):
                    for v in T.vectorized(4):
                        S[t * 4 + v] = A[b, k * 512 + t * 4 + v]
                    for j in range(TAPS):
                        acc[0] += S[tap(t, j, 512)] * (k % 5 + j + 1)
                S[t] = acc[0]
                B[b, t] = S[THREADS - 1 - t]

    return main


def feedback():
    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((BLOCKS, 129, THREADS), "int32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(THREADS, "threadIdx.x"):
                S = T.alloc_buffer((THREADS,), "int32", scope="shared")
                for k in range(128):
                    S[t] = X[b, k, t]
                    X[b, k + 1, t] = (S[THREADS - 1 - t] + 3 * S[(t + 33) % THREADS] + k) & 0xFFFF

    return main


def feedback_reference(x):
    x = x.copy()
    for k in range(128):
        x[:, k + 1] = (x[:, k, ::-1] + 3 * np.roll(x[:, k], -33, 1) + k) & 0xFFFF
    return x


def ragged_max():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((BLOCKS, 16300), "float32"), B: T.Buffer((BLOCKS, THREADS), "float32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(THREADS, "threadIdx.x"):
                S = T.alloc_buffer((THREADS,), "float32", scope="shared")
                top = T.alloc_buffer((1,), "float32", scope="local")
                top[0] = T.float32("-inf")
                for k in range(128):
                    S[t] = T.if_then_else(k * THREADS + t < 16300, A[b, k * THREADS + t], T.float32("-inf"))
                    for j in range(TAPS):
                        top[0] = T.max(top[0], S[tap(t, j, THREADS)])
                B[b, t] = top[0]

    return main


def ragged_max_reference(a):
    columns = np.pad(a, ((0, 0), (0, 84)), constant_values=-np.inf).reshape(BLOCKS, 128, THREADS).max(1)
    return np.max([columns[:, tap(t, j, THREADS)] for j in range(TAPS)], 0)


CASES = [
    Case(
        "matmul_f32",
        "A tiled matmul stages two buffers, and both should be prefetched.",
        matmul,
        once(("float32", (64, 4096), -30, 30), ("float32", (4096, 64), -30, 30)),
        np.matmul,
        safety=IN_BLOCK,
        gains=(PIPELINED, ALL_ASYNC),
    ),
    staged(
        "f16_from_3",
        "The loop starts at 3, so the prologue and the stage index must too.",
        "float16",
        8,
        128 * 1024,
        start=3,
        gains=(PIPELINED,),
    ),
    staged(
        "ragged_i32",
        "The last tile is partial, and the rest of it must read as integer zeros, not as an old stage.",
        "int32",
        1,
        200 * 128 + 37,
        gains=(PIPELINED,),
    ),
    Case(
        "symbolic_trips",
        "The loop may run fewer times than the pipeline has stages, or not at all.",
        symbolic_trips,
        lambda rng: [[draw(rng, "float32", (BLOCKS, 256 * 512), -100, 100), n] for n in (0, 1, 2, 3, 4, 256)],
        lambda a, n: weighted_sum(a, 512, range(n)).astype("float32"),
        safety=IN_BLOCK,
        gains=(PIPELINED,),
    ),
    Case(
        "reused_after",
        "The epilogue writes the staging buffer, so no copy or read may still be under way.",
        reused_after,
        once(("int32", (BLOCKS, 130 * 512))),
        lambda a: weighted_sum(a, 512, range(130))[:, ::-1].astype("int32"),
        safety=IN_BLOCK,
        gains=(PIPELINED,),
    ),
    staged(
        "odd_stride_f16",
        "Every other row starts 2 bytes off the 4-byte alignment that cp.async needs.",
        "float16",
        2,
        128 * 256 + 1,
    ),
    staged(
        "cast_in_copy",
        "The copy widens halves to floats, and cp.async only moves bytes.",
        "float16",
        4,
        128 * 512,
        shared_dtype="float32",
    ),
    Case(
        "feedback",
        "Each round writes the row that the next one stages, so a prefetch would read stale data.",
        feedback,
        once(("int32", (BLOCKS, 129, THREADS))),
        feedback_reference,
        safety=(*IN_BLOCK, NC_READ_ONLY, absent("no copy in flight across rounds", PARTIAL_WAIT)),
    ),
    Case(
        "tail_of_minus_inf",
        "A zero-filled tail would win a maximum over negative values.",
        ragged_max,
        once(("float32", (BLOCKS, 16300), -1000000, -1)),
        ragged_max_reference,
        safety=IN_BLOCK,
    ),
    staged(
        "turing",
        "sm_75 has neither cp.async nor L2 cache policies.",
        "float32",
        4,
        128 * 512,
        safety=(*IN_BLOCK, PRE_AMPERE),
        arch="sm_75",
    ),
]
