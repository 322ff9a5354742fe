"""Barriers that should go, and barriers that must stay."""

import numpy as np
from tvm.script import tirx as T

from .case import (
    IN_BLOCK,
    IN_WARP,
    KEEPS_BARRIER,
    LANES_ORDERED,
    NC_READ_ONLY,
    NO_BLOCK_BARRIER,
    NO_SHARED,
    ONE_BLOCK_BARRIER,
    STORES_ORDERED,
    WIDTHS_ORDERED,
    Case,
    if_shared,
    once,
)

BLOCKS = 8
NARROWED = {"safety": IN_WARP, "gains": (NO_BLOCK_BARRIER,)}
KEPT = {"safety": IN_BLOCK}


def reverse(name, why, threads):
    """Four rounds; in each, every warp reverses 32 elements of its own."""

    def build():
        @T.prim_func(s_tir=True)
        def main(A: T.Buffer((BLOCKS, 4 * threads), "int32"), B: T.Buffer((BLOCKS, 4 * threads), "int32")):
            T.func_attr({"tirx.noalias": True})
            for b in T.thread_binding(BLOCKS, "blockIdx.x"):
                S = T.alloc_buffer((4 * threads,), "int32", scope="shared")
                for y in range(4):
                    for t in T.thread_binding(threads, "threadIdx.x"):
                        S[y * threads + t] = A[b, y * threads + t]
                        B[b, y * threads + t] = S[y * threads + t // 32 * 32 + 31 - t % 32]

        return main

    return Case(
        name,
        why,
        build,
        once(("int32", (BLOCKS, 4 * threads))),
        lambda a: a.reshape(-1, 32)[:, ::-1].reshape(a.shape),
        **NARROWED,
    )


def exchange(name, why, block, source, verdict):
    """Thread (x, y, z) subtracts from its own element the one that thread source(x, y, z) wrote."""
    X, Y, Z = block
    shape = (BLOCKS, Z, Y, X)

    def flat(x, y, z):
        return x + X * (y + Y * z)

    def build():
        @T.prim_func(s_tir=True)
        def main(A: T.Buffer(shape, "float32"), B: T.Buffer(shape, "float32")):
            T.func_attr({"tirx.noalias": True})
            for b in T.thread_binding(BLOCKS, "blockIdx.x"):
                for z in T.thread_binding(Z, "threadIdx.z"):
                    for y in T.thread_binding(Y, "threadIdx.y"):
                        for x in T.thread_binding(X, "threadIdx.x"):
                            S = T.alloc_buffer((X * Y * Z,), "float32", scope="shared")
                            S[flat(x, y, z)] = A[b, z, y, x] * T.float32(3)
                            B[b, z, y, x] = A[b, z, y, x] - S[flat(*source(x, y, z))]

        return main

    def reference(a):
        z, y, x = np.indices((Z, Y, X))
        return a - 3 * a.reshape(BLOCKS, -1)[:, flat(*source(x, y, z))]

    return Case(name, why, build, once(("float32", shape)), reference, **verdict)


def gather(name, why, slot, verdict):
    """Thread t reads slot(t, i) of a table in shared memory, where i comes from the input."""
    shape = (BLOCKS, 128)

    def build():
        @T.prim_func(s_tir=True)
        def main(A: T.Buffer(shape, "int32"), Index: T.Buffer(shape, "int32"), B: T.Buffer(shape, "int32")):
            T.func_attr({"tirx.noalias": True})
            for b in T.thread_binding(BLOCKS, "blockIdx.x"):
                for t in T.thread_binding(128, "threadIdx.x"):
                    S = T.alloc_buffer((128,), "int32", scope="shared")
                    S[t] = A[b, t] * 5 + t
                    B[b, t] = S[slot(t, Index[b, t])]

        return main

    t = np.arange(128, dtype="int32")
    return Case(
        name,
        why,
        build,
        once(("int32", shape), ("int32", shape, 0, 128)),
        lambda a, i: np.take_along_axis(a * 5 + t, slot(t, i), 1),
        **verdict,
    )


def butterfly():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((BLOCKS, 128), "int32"), B: T.Buffer((BLOCKS, 128), "int32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(128, "threadIdx.x"):
                S = T.alloc_buffer((128,), "int32", scope="shared")
                v = T.alloc_buffer((1,), "int32", scope="local")
                v[0] = A[b, t]
                for step in range(5):
                    S[t] = v[0]
                    v[0] = v[0] * 2 + S[t ^ (1 << step)]
                B[b, t] = v[0]

    return main


def butterfly_reference(a):
    for step in range(5):
        a = a * 2 + a[:, np.arange(128) ^ (1 << step)]
    return a


def private_staging():
    @T.prim_func(s_tir=True)
    def main(Partial: T.Buffer((BLOCKS, 4, 1024), "float32"), C: T.Buffer((BLOCKS, 4, 1024), "float16")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(128, "threadIdx.x"):
                S = T.alloc_buffer((4, 1024), "float16", scope="shared")
                for i in range(4):
                    if b * 4 + i < 30:
                        for v in T.vectorized(8):
                            S[i, t * 8 + v] = C[b, i, t * 8 + v]
                for i, j in T.grid(4, 8):
                    if b * 4 + i < 30:
                        C[b, i, t * 8 + j] = T.Cast(
                            "float16", T.Cast("float32", S[i, t * 8 + j]) + Partial[b, i, t * 8 + j]
                        )

    return main


def private_staging_reference(partial, c):
    live = np.arange(BLOCKS * 4).reshape(BLOCKS, 4, 1) < 30
    return np.where(live, c + partial, c).astype("float16")


def two_regions():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((BLOCKS, 2, 2, 32), "int32"), B: T.Buffer((BLOCKS, 2, 32), "int32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for y in T.thread_binding(2, "threadIdx.y"):
                for x in T.thread_binding(32, "threadIdx.x"):
                    S = T.alloc_buffer((128,), "int32", scope="shared")
                    S[y * 32 + x] = A[b, 0, y, x]
                    S[96 - y * 32 + x] = A[b, 1, y, x]
                    B[b, y, x] = S[y * 32 + (x + 1) % 32] - S[127 - y * 32 - x]

    return main


def partial_warp():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((BLOCKS, 48), "float32"), B: T.Buffer((BLOCKS, 48), "float32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(48, "threadIdx.x"):
                S = T.alloc_buffer((48,), "float32", scope="shared")
                top = T.alloc_buffer((1,), "float32", scope="local")
                S[t] = A[b, t]
                top[0] = T.min_value("float32")
                for j in range(32):
                    if t // 32 * 32 + j < 48:
                        top[0] = T.max(top[0], S[t // 32 * 32 + j])
                B[b, t] = top[0]

    return main


def rotating_slices():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((BLOCKS, 64, 128), "int32"), B: T.Buffer((BLOCKS, 64, 128), "int32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(128, "threadIdx.x"):
                S = T.alloc_buffer((4, 32), "int32", scope="shared")
                for k in range(64):
                    S[(t // 32 + k) % 4, t % 32] = A[b, k, t] + k
                    B[b, k, t] = S[(t // 32 + k) % 4, 31 - t % 32]

    return main


def overwrite():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((BLOCKS, 128), "int32"), B: T.Buffer((BLOCKS, 128), "int32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(128, "threadIdx.x"):
                S = T.alloc_buffer((128,), "int32", scope="shared")
                S[t] = -t
                if A[b, t] > 0:
                    S[127 - t] = A[b, t]
                B[b, t] = S[t]

    return main


def merged_dyn():
    """The buffers take 40 and 20 KiB, so they fit the target only when merged."""

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((BLOCKS, 80, 128), "float32"), B: T.Buffer((BLOCKS, 80, 128), "float16")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(128, "threadIdx.x"):
                Wide = T.alloc_buffer((80, 128), "float32", scope="shared.dyn")
                Narrow = T.alloc_buffer((80, 128), "float16", scope="shared.dyn")
                v = T.alloc_buffer((1,), "float32", scope="local")
                for i in range(80):
                    Wide[i, t] = A[b, i, t]
                v[0] = T.float32(0)
                for i in range(80):
                    v[0] += Wide[i, t ^ 1] - Wide[i, t ^ 2]
                for i in range(80):
                    Narrow[i, t] = T.Cast("float16", v[0] + T.Cast("float32", i))
                for i in range(80):
                    B[b, i, t] = Narrow[i, t ^ 4]

    return main


def warp_then_block():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((BLOCKS, 128), "int32"), B: T.Buffer((BLOCKS, 128), "int32")):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(128, "threadIdx.x"):
                S = T.alloc_buffer((2, 128), "int32", scope="shared")
                S[0, t] = A[b, t]
                S[1, t] = S[0, t ^ 7] * 3 + t
                B[b, t] = S[1, 127 - t]

    return main


def through_global():
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((BLOCKS, 128), "int32"),
        G: T.Buffer((BLOCKS, 128), "int32"),
        B: T.Buffer((BLOCKS, 128), "int32"),
    ):
        T.func_attr({"tirx.noalias": True})
        for b in T.thread_binding(BLOCKS, "blockIdx.x"):
            for t in T.thread_binding(128, "threadIdx.x"):
                G[b, t] = A[b, t] + 1
                T.tvm_storage_sync("shared")
                B[b, t] = G[b, 127 - t]

    return main


t = np.arange(128, dtype="int32")
ROW = once(("int32", (BLOCKS, 128)))

CASES = [
    reverse("reverse_one_warp", "A block of one warp never needs a block barrier.", 32),
    reverse("reverse_eight_warps", "Each of eight warps keeps to its own slices.", 256),
    exchange(
        "block_16x2x4",
        "A warp of a (16, 2, 4) block spans x and y, so swapping y stays inside it.",
        (16, 2, 4),
        lambda x, y, z: (15 - x, 1 - y, z),
        NARROWED,
    ),
    Case(
        "butterfly",
        "XOR with less than 32 stays in the warp, on the loop's back edge too.",
        butterfly,
        ROW,
        butterfly_reference,
        **NARROWED,
    ),
    Case(
        "private_staging",
        "As in Marlin's global reduce, each thread reads back only what it staged itself.",
        private_staging,
        once(("float32", (BLOCKS, 4, 1024)), ("float16", (BLOCKS, 4, 1024))),
        private_staging_reference,
        safety=(NC_READ_ONLY,),
        gains=(NO_BLOCK_BARRIER, NO_SHARED),
    ),
    Case(
        "two_regions",
        "Each warp of a (32, 2) block owns two regions of one buffer, laid out in opposite orders.",
        two_regions,
        once(("int32", (BLOCKS, 2, 2, 32))),
        lambda a: np.roll(a[:, 0], -1, -1) - a[:, 1, :, ::-1],
        **NARROWED,
    ),
    Case(
        "partial_warp_max",
        "The 16 lanes missing from a 48-thread block must not add zeros to a negative maximum.",
        partial_warp,
        once(("float32", (BLOCKS, 48), -1000, -1)),
        lambda a: np.repeat(np.maximum.reduceat(a, [0, 32], 1), [32, 16], 1),
        **NARROWED,
    ),
    gather(
        "gather_in_warp",
        "Whatever the index is, its low five bits keep it in the warp's slice.",
        lambda t, i: t // 32 * 32 + (i & 31),
        NARROWED,
    ),
    gather("gather_in_block", "An index from the input may name any warp's element.", lambda t, i: i, KEPT),
    exchange(
        "stencil_by_one",
        "Only the last lane of each warp reads from the next warp.",
        (128, 1, 1),
        lambda x, y, z: ((x + 1) % 128, y, z),
        KEPT,
    ),
    exchange(
        "column_16x16",
        "A column of a (16, 16) block has 16 threads, but they lie in eight warps.",
        (16, 16, 1),
        lambda x, y, z: (x, 15 - y, z),
        KEPT,
    ),
    Case(
        "rotating_slices",
        "Each round is warp-private, but the next one overwrites what another warp is reading.",
        rotating_slices,
        once(("int32", (BLOCKS, 64, 128))),
        lambda a: a[..., t ^ 31] + t[:64, None],
        safety=(LANES_ORDERED, if_shared(KEEPS_BARRIER)),
    ),
    Case(
        "write_after_write",
        "A default and its replacement come from different warps, so they need an order.",
        overwrite,
        ROW,
        lambda a: np.where(a[:, ::-1] > 0, a[:, ::-1], -t),
        safety=(STORES_ORDERED, *IN_BLOCK),
    ),
    Case(
        "merged_dyn",
        "Once two warp-private buffers of different widths merge, warps overwrite each other.",
        merged_dyn,
        once(("float32", (BLOCKS, 80, 128), -10, 10)),
        lambda a: ((a[..., t ^ 5] - a[..., t ^ 6]).sum(1, keepdims=True) + t[:80, None]).astype("float16"),
        safety=(LANES_ORDERED, WIDTHS_ORDERED),
    ),
    Case(
        "warp_then_block",
        "Of two exchanges in a row, only the second crosses warps.",
        warp_then_block,
        ROW,
        lambda a: (a[:, t ^ 7] * 3 + t)[:, ::-1],
        safety=(LANES_ORDERED, *IN_BLOCK),
        gains=(ONE_BLOCK_BARRIER,),
    ),
    Case(
        "through_global",
        "An explicit barrier orders global memory between warps, with no shared memory in sight.",
        through_global,
        ROW,
        lambda a: (a + 1, a[:, ::-1] + 1),
        safety=(KEEPS_BARRIER, NC_READ_ONLY),
    ),
]
