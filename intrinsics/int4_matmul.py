"""Y = X @ W for 16 rows of float16 and 4-bit weights, with a scale for each 128 along K.

It follows the ideas of Marlin. The weights are packed once, so that each word unpacks straight into an
operand of `mma`. Several blocks share each strip of columns along K, and add their parts to Y in turn, from
registers. The loop stages its tiles plainly: the pipeline, its barriers and the padding are left to us.

tvm-memaccess explain intrinsics/int4_matmul.py
"""

import numpy as np
from tvm.script import tirx as T

import tvm_memaccess as ma

ROWS, GROUP, THREADS = 16, 128, 128
STRIP = 2 * THREADS  # columns of a block. Each four lanes hold 8 of them.
ACQUIRE, RELEASE = ma.Policy(order="acquire"), ma.Policy(order="release")
MMA = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
# A nibble q in the low bits of the float16 1024 makes 1024 + q, and one place higher 1024 + 16q.
# These are the mask, and the factor and the addend that then give q - 8, each for two halves.
LOW = [T.uint32(bits) for bits in (0x000F000F, 0x3C003C00, 0xE408E408)]
HIGH = [T.uint32(bits) for bits in (0x00F000F0, 0x2C002C00, 0xD480D480)]


@T.inline
def unpack(register, word, mask, factor, addend):
    T.ptx["lop3.b32"](register, word, mask, T.uint32(0x64006400), 0xEA)  # (a & b) | c
    T.ptx["fma.rn.f16x2"](register, register, factor, addend)


def matmul(n, k, slices):
    steps = k // GROUP // slices

    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((ROWS, k), "float16"),
        W: T.Buffer((n // STRIP, k // 16, THREADS * 4), "uint32"),
        Scales: T.Buffer((k // GROUP, n), "float16"),
        Turns: T.Buffer((n // STRIP,), "int32"),
        Y: T.Buffer((ROWS, n), "float32"),
    ):
        T.func_attr({"tirx.noalias": True})
        ma.concurrent(Y)
        for part in T.thread_binding(slices, "blockIdx.y"):  # A block waits only for those before it.
            for strip in T.thread_binding(n // STRIP, "blockIdx.x"):
                for t in T.thread_binding(THREADS, "threadIdx.x"):
                    XS = T.alloc_buffer((ROWS, GROUP), "float16", scope="shared")
                    WS = T.alloc_buffer((8, THREADS * 4), "uint32", scope="shared")
                    SS = T.alloc_buffer((STRIP,), "float16", scope="shared")
                    x = T.alloc_buffer((8,), "uint32", scope="local")
                    w = T.alloc_buffer((4,), "uint32", scope="local")
                    a = T.alloc_buffer((4,), "uint32", scope="local")
                    sums = T.alloc_buffer((8, 4), "float32", scope="local")
                    total = T.alloc_buffer((4, 8), "float32", scope="local")
                    scale = T.alloc_buffer((8,), "float16", scope="local")
                    for i in T.unroll(32):
                        total[i // 8, i % 8] = T.float32(0)
                    for step in range(steps):
                        group = T.meta_var(part * steps + step)
                        for i in T.unroll(2):
                            for v in T.vectorized(8):
                                row, column = T.meta_var((i * 8 + t // 16, t % 16 * 8 + v))
                                XS[row, column] = X[row, group * GROUP + column]
                        for i in T.unroll(8):
                            for v in T.vectorized(4):
                                WS[i, t * 4 + v] = W[strip, group * 8 + i, t * 4 + v]
                        if t < STRIP // 8:
                            for v in T.vectorized(8):
                                SS[t * 8 + v] = Scales[group, strip * STRIP + t * 8 + v]
                        for i in T.unroll(32):
                            sums[i // 4, i % 4] = T.float32(0)
                        for i in T.unroll(8):
                            if i % 2 == 0:
                                for h in T.unroll(2):
                                    row, at = T.meta_var((h * 8 + t % 32 // 4, i * 16 + t % 4 * 8))
                                    x[h * 4 : h * 4 + 4] = T.reinterpret(
                                        "uint32x4", XS[row, T.ramp(at, 1, 8)]
                                    )
                            for j in T.vectorized(4):
                                w[j] = WS[i, t * 4 + j]
                            for j in T.unroll(4):
                                unpack(a[0], w[j], *LOW)
                                unpack(a[1], w[j], *HIGH)
                                unpack(a[2], w[j] >> 8, *LOW)
                                unpack(a[3], w[j] >> 8, *HIGH)
                                for h in T.unroll(2):
                                    d = T.meta_var([sums[j * 2 + h, r] for r in range(4)])
                                    b = T.meta_var([x[h * 4 + i % 2 * 2 + r] for r in range(2)])
                                    T.ptx[MMA](*d, a[0], a[1], a[2], a[3], *b, *d)
                        for c in T.vectorized(8):
                            scale[c] = SS[t // 4 * 8 + c]
                        for r in T.unroll(4):
                            for c in T.unroll(8):
                                own = T.meta_var(sums[c // 2 * 2 + r // 2, c % 2 * 2 + r % 2])
                                total[r, c] += own * T.Cast("float32", scale[c])
                    if t == 0:
                        while ma.load(Turns[strip], ACQUIRE) != part:
                            T.cuda.nano_sleep(20)
                    T.tvm_storage_sync("shared")
                    for r in T.unroll(8):
                        row, left = T.meta_var((r // 4 * 8 + t % 4 * 2 + r // 2 % 2, r % 2 * 4))
                        for v in T.vectorized(4):
                            if part > 0:
                                total[r // 2, left + v] += Y[row, strip * STRIP + t // 4 * 8 + left + v]
                    for r in T.unroll(8):
                        row, left = T.meta_var((r // 4 * 8 + t % 4 * 2 + r // 2 % 2, r % 2 * 4))
                        for v in T.vectorized(4):
                            Y[row, strip * STRIP + t // 4 * 8 + left + v] = total[r // 2, left + v]
                    T.tvm_storage_sync("shared")
                    ma.store(Turns[strip], (part + 1) % slices, RELEASE, when=t == 0)  # The last resets it.

    return main


main = matmul(512, 1024, 2)

# As digits, K is (32s, lane in its four, step, pair, half), and N is (strip, four, word, column).
DIGITS = -1, 4, 2, 2, 2
ORDER = 5, 0, 2, 6, 1, 7, 4, 3, 8  # in which `W` has them. The last three choose a nibble.


def packed(levels):
    """`W` for an array (K, N) of numbers from 0 to 15, which stand for -8 to 7."""
    n = levels.shape[1]
    nibbles = levels.reshape(*DIGITS, n // STRIP, THREADS // 4, 4, 2).transpose(ORDER)
    nibbles = nibbles.reshape(n // STRIP, -1, THREADS * 4, 8)
    return sum(nibbles[..., i].astype("uint32") << 4 * i for i in range(8))


def unpacked(w):
    nibbles = np.stack([(w >> 4 * i & 15).astype("int8") for i in range(8)], -1)
    digits = nibbles.reshape(len(w), -1, 2, THREADS // 4, 4, 4, 2, 2, 2)
    return digits.transpose(np.argsort(ORDER).tolist()).reshape(-1, len(w) * STRIP)


def inputs(n=512, k=1024, xp=np):
    rng = xp.random.default_rng(0)
    x = rng.standard_normal((ROWS, k), dtype=np.float32).astype("float16")
    scales = (rng.random((k // GROUP, n), dtype=np.float32) / 16).astype("float16")
    return [x, packed(rng.integers(0, 16, (k, n), dtype=np.uint8)), scales, xp.zeros(n // STRIP, "int32")]


def reference(x, w, scales, turns):
    return turns, x.astype("float32") @ ((unpacked(w) - 8) * scales.astype("float32").repeat(GROUP, 0))
