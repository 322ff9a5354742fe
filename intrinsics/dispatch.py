"""Sends each token to its place among the experts' inputs, through bounded queues between blocks.

It follows the ideas of DeepEP, on one GPU. Each channel has a producer block and a consumer block, which
count the tokens that they have sent and taken. A block that waits past the time limit gives up and sets Late.

tvm-memaccess explain intrinsics/dispatch.py
"""

import numpy as np
from tvm.script import tirx as T

import tvm_memaccess as ma

THREADS, VECTOR = 128, 8
SENT, TAKEN = 0, 32  # places of a channel's counts, which are a cache line apart
PATIENCE = 1 << 32  # clock cycles
ACQUIRE, RELEASE = ma.Policy(order="acquire"), ma.Policy(order="release")


@T.inline
def wait_for(count, least, seen, start, Late, t):
    if t == THREADS:
        while seen[0] < least:
            seen[0] = ma.load(count, ACQUIRE)
            if T.cuda.clock64() - start > PATIENCE:
                ma.store(Late[0], 1, ma.COHERENT)
                break
    T.tvm_storage_sync("shared")


@T.inline
def announce(count, value, t):
    T.tvm_storage_sync("shared")  # The release then covers every thread's accesses.
    ma.store(count, value, RELEASE, when=t == THREADS)


def column(piece, t, v):
    return (piece * THREADS + t) * VECTOR + v


def dispatch(tokens, width, channels, slots):
    pieces = width // (THREADS * VECTOR)

    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((tokens, width), "float16"),
        Places: T.Buffer((tokens,), "int32"),
        Counts: T.Buffer((channels, 64), "int32"),
        Late: T.Buffer((1,), "int32"),
        Y: T.Buffer((tokens, width), "float16"),
    ):
        T.func_attr({"tirx.noalias": True})
        Queue = T.alloc_buffer((channels, slots, width), "float16")
        Labels = T.alloc_buffer((channels, slots), "int32")
        ma.concurrent(Queue)
        ma.concurrent(Labels)
        for block in T.thread_binding(2 * channels, "blockIdx.x"):  # Partners start together.
            for t in T.thread_binding(THREADS + 32, "threadIdx.x"):  # The last warp only waits and signals.
                held = T.alloc_buffer((pieces, VECTOR), "float16", scope="local")
                seen = T.alloc_buffer((1,), "int32", scope="local")
                seen[0] = 0
                channel = T.meta_var(block // 2)
                start = T.cuda.clock64()
                for i in range(T.ceildiv(tokens - channel, channels)):
                    token, slot = T.meta_var((i * channels + channel, i % slots))
                    if block % 2 == 0:
                        place = Places[token]
                        if t < THREADS:
                            for p in T.unroll(pieces):
                                for v in T.vectorized(VECTOR):
                                    held[p, v] = ma.load(X[token, column(p, t, v)], ma.STREAM)
                        wait_for(Counts[channel, TAKEN], i + 1 - slots, seen, start, Late, t)
                        if t < THREADS:
                            for p in T.unroll(pieces):
                                for v in T.vectorized(VECTOR):
                                    Queue[channel, slot, column(p, t, v)] = held[p, v]
                        if t == 0:
                            Labels[channel, slot] = place
                        announce(Counts[channel, SENT], i + 1, t)
                    else:
                        wait_for(Counts[channel, SENT], i + 1, seen, start, Late, t)
                        place = Labels[channel, slot]
                        if t < THREADS:
                            for p in T.unroll(pieces):
                                for v in T.vectorized(VECTOR):
                                    held[p, v] = Queue[channel, slot, column(p, t, v)]
                        announce(Counts[channel, TAKEN], i + 1, t)
                        if t < THREADS:
                            for p in T.unroll(pieces):
                                for v in T.vectorized(VECTOR):
                                    ma.store(Y[place, column(p, t, v)], held[p, v], ma.STREAM)
                if block % 2 == 1 and t == THREADS:  # The producer is done, so the next call starts from 0.
                    ma.store(Counts[channel, SENT], 0, ma.COHERENT)
                    ma.store(Counts[channel, TAKEN], 0, ma.COHERENT)

    return main


main = dispatch(11, 1024, 2, 2)


def inputs(tokens=11, width=1024, channels=2, xp=np):
    rng = xp.random.default_rng(0)
    x = rng.standard_normal((tokens, width), dtype=np.float32).astype("float16")
    places = rng.integers(0, 8, tokens).argsort().argsort().astype("int32")  # by expert
    return [x, places, xp.zeros((channels, 64), "int32"), xp.zeros(1, "int32")]


def reference(x, places, counts, late):
    return counts, late, x[places.argsort()]
