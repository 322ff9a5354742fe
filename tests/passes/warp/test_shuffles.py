import re

import numpy as np
import pytest
from tvm.script import tirx as T

import tvm_memaccess as ma
from tests.support.compiled import (
    TARGET,
    arguments,
    assert_keeps_meaning,
    assert_keeps_meaning_on_the_gpu,
    barriers,
    codes,
    cuda,
    kernel,
    ptx,
    stock_cuda,
)


@T.prim_func(s_tir=True)
def warp_reverse(data: T.Buffer((1024,), "int32"), out: T.Buffer((1024,), "int32")):
    for b in T.thread_binding(8, "blockIdx.x"):
        s = T.alloc_buffer((128,), "int32", scope="shared")
        for y in range(4):
            for x in T.thread_binding(32, "threadIdx.x"):
                s[y * 4 + x] = data[b * 128 + y * 32 + x]
                out[b * 128 + y * 32 + x] = s[y * 4 + 31 - x]


def test_the_warp_reverse_is_one_shuffle():
    assert barriers(stock_cuda(warp_reverse)) == (2, 0)
    source = cuda(warp_reverse)
    assert (source.count("__shfl_sync((uint)4294967295,"), barriers(source)) == (1, (0, 0))
    assert ".shared" not in ptx(warp_reverse)
    assert_keeps_meaning(warp_reverse, [np.arange(1024, dtype="int32"), np.zeros(1024, "int32")])


@pytest.mark.gpu
def test_the_warp_reverse_on_the_gpu():
    data = np.arange(1024, dtype="int32")
    ma.check(warp_reverse, TARGET, data, reference=lambda a: a.reshape(-1, 32)[:, ::-1].ravel())


def exchange(read, write="t"):
    return f"S[{write}] = A[b, t]\nB[b, t] = S[{read}]"


SHUFFLED = {
    "rotate": (exchange("t // 32 * 32 + (t + n) % 32"), {}),
    "broadcast": (exchange("t // 32 * 32 + 5"), {}),
    "groups of eight": (exchange("t // 8 * 8 + 7 - t % 8"), {}),
    "padded rows": (exchange("y * 33 + 31 - x", "y * 33 + x"), {"threads": (32, 4, 1), "shared": 132}),
    "column-major": (exchange("(x + 1) % 32 * 4 + y", "x * 4 + y"), {"threads": (32, 4, 1)}),
    "permuted store": (exchange("t", "t // 32 * 32 + t * 5 % 32"), {}),
    "partial warp": (exchange("t ^ 15"), {"threads": 48}),
    "lane from data": (exchange("t // 32 * 32 + A[b, 128 + t] % 32"), {}),
    "lane from the buffer": (exchange("t // 32 * 32 + S[t ^ 1] % 32"), {}),
    "one lane stores": ("if t % 32 == 3:\n    S[t // 32] = A[b, t]\nB[b, t] = S[t // 32]", {}),
    "some lanes read": ("S[t] = A[b, t]\nif t % 32 < 31:\n    B[b, t] = S[t + 1]", {}),
    "read by a condition": ("S[t] = A[b, t]\nif S[t ^ 1] > 50:\n    B[b, t] = 1", {}),
    "whole warps take part": ("if t < 64:\n    S[t] = A[b, t]\n    B[b, t] = S[t ^ 1]", {}),
    "carried round a loop": (
        "S[t] = A[b, t]\nfor k in range(n):\n    S[t] = S[t ^ 3] + t\nB[b, t] = S[t]",
        {},
    ),
    "vectors": (
        "for v in T.vectorized(4):\n    S[t * 4 + v] = A[b, t * 4 + v]\n"
        "for v in T.vectorized(4):\n    B[b, t * 4 + v] = S[(t ^ 9) * 4 + v]",
        {"shared": 512, "dtype": "float16"},
    ),
    **{
        dtype: (exchange("t ^ 31"), {"dtype": dtype})
        for dtype in ("int8", "uint16", "float16", "int64", "float64")
    },
}
REFUSED = {
    "crosses-warps": exchange("(t + 1) % 128"),
    "divergent": "if t % 32 < 16:\n    S[t] = A[b, t]\n    B[b, t] = S[t ^ 1]",
    "no-single-source": "S[t] = 0\nif A[b, t] > 50:\n    S[t ^ 1] = t\nB[b, t] = S[t]",
    "irregular": "for i in range(2):\n    S[t * 2 + i] = A[b, t] + i\nB[b, t] = S[t * 2 + t % 2]",
    "unprofitable": "S[t] = A[b, t]\nfor j in range(32):\n    B[b, t] += S[t // 32 * 32 + j]",
}


@pytest.mark.parametrize("name", SHUFFLED)
def test_exchanges_become_shuffles(name):
    func = kernel(SHUFFLED[name][0], **SHUFFLED[name][1])
    assert_keeps_meaning(func, arguments(func))
    assert [d.code for d in ma.explain(func, TARGET).decisions if d.lever != "remap"] == ["shuffled"]
    text = ptx(func)
    assert "shfl.sync" in text
    assert not re.search(r"\.shared|\.local|\bbar\.|activemask", text)


@pytest.mark.parametrize("code", REFUSED)
def test_refusals_keep_the_buffer(code):
    func = kernel(REFUSED[code], shared=256)
    assert codes(func, "shuffle") == [code]
    assert_keeps_meaning(func, arguments(func))


def test_vectors_of_bytes_stay_in_shared_memory():
    assert codes(kernel(SHUFFLED["vectors"][0], dtype="int8", shared=512), "shuffle") == ["unprofitable"]


def test_stores_to_several_homes_or_none_beside_dynamic_buffers():
    func = kernel(
        """
        First = T.alloc_buffer((128,), "int32", scope="shared.dyn")
        Second = T.alloc_buffer((128,), "int32", scope="shared.dyn")
        First[t] = t
        Second[t] = First[(t + 1) % 128]
        acc[0] = Second[(t + 1) % 128]
        S[t] = acc[0]
        acc[0] += S[t ^ 1]
        for k in range(n):
            S[t] = S[t ^ 2] + k
        B[b, t] = acc[0] + S[t]
        S[(t ^ 1) + 128] = acc[0]
    """,
        shared=256,
    )
    assert "shuffled" in codes(func, "shuffle")
    assert_keeps_meaning(func, arguments(func))


def test_bfloat16_is_shuffled():
    assert "shfl.sync" in ptx(kernel(exchange("t ^ 1"), dtype="bfloat16"))


def test_the_switch():
    assert codes(warp_reverse, "shuffle", shuffles=False) == ["switched-off"]
    assert barriers(cuda(warp_reverse, shuffles=False)) == (0, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHUFFLED)
def test_on_the_gpu(name):
    func = kernel(SHUFFLED[name][0], **SHUFFLED[name][1])
    assert_keeps_meaning_on_the_gpu(func, arguments(func))
