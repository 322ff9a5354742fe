"""One block squares a vector, and hands it to another by a flag. That one reverses it.

CUDA does not promise that both blocks run at once, so the consumer gives up after a while and stores NaN.

tvm-memaccess show intrinsics/handover.py --emit ptx
"""

import numpy as np
from tvm.script import tirx as T

import tvm_memaccess as ma

N, PATIENCE = 256, 1 << 22
ACQUIRE, RELEASE = ma.Policy(order="acquire"), ma.Policy(order="release")


@T.prim_func(s_tir=True)
def main(
    X: T.Buffer((N,), "float32"),
    Flag: T.Buffer((1,), "int32"),
    Mailbox: T.Buffer((N,), "float32"),
    Y: T.Buffer((N,), "float32"),
):
    T.func_attr({"tirx.noalias": True})
    ma.concurrent(Mailbox)
    for block in T.thread_binding(2, "blockIdx.x"):
        for t in T.thread_binding(N, "threadIdx.x"):
            if block == 1:
                Mailbox[t] = X[t] * X[t]
                T.tvm_storage_sync("shared")  # The release then covers every thread's store.
                ma.store(Flag[0], 1, RELEASE, when=t == 0)
            else:
                ready = 0
                tries = 0
                while ready == 0 and tries < PATIENCE:
                    ready = ma.load(Flag[0], ACQUIRE)
                    tries += 1
                Y[t] = T.if_then_else(ready == 1, Mailbox[N - 1 - t], T.float32("nan"))


def inputs():
    return [np.random.default_rng(0).standard_normal(N, np.float32), np.zeros(1, np.int32)]


def reference(x, flag):
    return flag + 1, x * x, (x * x)[::-1]
