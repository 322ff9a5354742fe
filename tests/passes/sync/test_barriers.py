"""One small kernel for each kind of hazard. Shuffles and pipelines are off, to see the barriers alone."""

import numpy as np
import pytest

from tests.cases.barriers import merged_dyn
from tests.support.compiled import (
    arguments,
    assert_keeps_meaning,
    assert_keeps_meaning_on_the_gpu,
    barriers,
    codes,
    cuda,
    kernel,
    parse,
    ptx,
    stock_cuda,
)
from tests.support.generator import SYNC

ALONE = {"shuffles": False, "pipelines": False}

# name: (body, (block barriers, warp barriers)[, keywords for the kernel])
KERNELS = {
    "own element": ("S[t] = A[b, t]\nB[b, t] = S[t]", (0, 0)),
    "xor in warp": ("S[t] = A[b, t]\nB[b, t] = S[t ^ 31]", (0, 1)),
    "xor across warps": ("S[t] = A[b, t]\nB[b, t] = S[t ^ 32]", (1, 0)),
    "modulo in warp": ("S[t] = A[b, t]\nB[b, t] = S[t // 32 * 32 + (t + n) % 32]", (0, 1)),
    "modulo across warps": ("S[t] = A[b, t]\nB[b, t] = S[(t + n) % 128]", (1, 0)),
    "index in a scalar": ("i = t ^ 1\nS[t] = A[b, t]\nB[b, t] = S[i]", (0, 1)),
    "index chosen by a branch": (
        "i = t\nif A[b, t] > 50:\n    i = 127 - t\nS[t] = A[b, t]\nB[b, t] = S[i]",
        (1, 0),
    ),
    "index changed by a loop": (
        "i = t\nS[t] = A[b, t]\nfor k in range(n):\n    B[b, k * 128 + t] = S[i]\n    i = (i + 1) % 128",
        (1, 0),
    ),
    "one warp": ("S[t] = A[b, t]\nB[b, t] = S[A[b, t] % 32]", (0, 1), {"threads": 32}),
    "partial warp": ("S[t] = A[b, t]\nB[b, t] = S[t ^ 15]", (0, 1), {"threads": 48}),
    "rows that straddle warps": (
        "S[t] = A[b, t]\nB[b, t] = S[y * 24 + 23 - x]",
        (1, 0),
        {"threads": (24, 4, 1)},
    ),
    "3-D block": ("S[t] = A[b, t]\nB[b, t] = S[z * 32 + (3 - y) * 8 + x]", (0, 1), {"threads": (8, 4, 4)}),
    "write after write": ("S[t] = 0\nS[127 - t] = A[b, t]\nB[b, t] = S[127 - t]", (1, 0)),
    "guard keeps it in a warp": ("S[t] = A[b, t]\nif t % 32 < 31:\n    B[b, t] = S[t + 1]", (0, 1)),
    "guard in an expression": ("S[t] = A[b, t]\nB[b, t] = T.if_then_else(t % 32 > 0, S[t - 1], 0)", (0, 1)),
    "vector read by its writer": (
        "for v in T.vectorized(4):\n    S[t * 4 + v] = A[b, t * 4 + v]\nB[b, t] = S[t * 4 + 3]",
        (0, 0),
        {"shared": 512},
    ),
    "last lane of a vector": (
        "for v in T.vectorized(4):\n    S[t * 4 + v] = A[b, t * 4 + v]\nB[b, t] = S[(t * 4 + 511) % 512]",
        (1, 0),
        {"shared": 512},
    ),
    "back edge in warp": (
        "for k in range(n):\n    S[t] = acc[0] + t\n    acc[0] += S[t ^ 1]\nB[b, t] = acc[0]",
        (0, 2),
    ),
    "back edge across warps": (
        "for k in range(n):\n    S[(t + 32 * k) % 128] = A[b, t] + k\n    acc[0] += S[((t ^ 1) + 32 * k) % 128]\nB[b, t] = acc[0]",
        (1, 1),
    ),
    "double buffer": (
        "for k in range(n):\n    S[k % 2 * 128 + t] = acc[0] + t\n    acc[0] += S[k % 2 * 128 + 127 - t]\nB[b, t] = acc[0]",
        (1, 0),
        {"shared": 256},
    ),
    "a fresh row each round": (
        "for k in range(8):\n    S[k * 128 + t] = acc[0] + t\n    acc[0] += S[k * 128 + 127 - t]\nB[b, t] = acc[0]",
        (1, 0),
        {"shared": 1024},
    ),
    "barrier in a loop that may not run": (
        f"S[t] = A[b, t]\nfor k in range(n):\n    {SYNC}\n    acc[0] += S[t ^ 64]\nB[b, t] = S[127 - t] + acc[0]",
        (2, 0),
    ),
    "one statement reads and writes": ("S[t] = A[b, t]\nS[t] = S[(t + 1) % 128]\nB[b, t] = S[t]", (2, 0)),
    "one vector statement reads and writes": (
        "for v in T.vectorized(4):\n    S[t * 4 + v] = A[b, t * 4 + v]\n"
        "for v in T.vectorized(4):\n    S[t * 4 + v] = S[(t ^ 1) * 4 + v]\nB[b, t] = S[t * 4]",
        (0, 2),
        {"shared": 512},
    ),
    "arms that take turns in a loop": (
        "for k in range(n):\n    if t < 64:\n        S[t] = A[b, t] + k\n    else:\n        acc[0] += S[t - 64]\nB[b, t] = acc[0]",
        (2, 0),
    ),
    "index of a store is read": (
        "S[t] = (t + 1) % 128\nS[S[t]] = A[b, t]\nB[b, t] = S[(t + 1) % 128]",
        (2, 0),
    ),
    "under a divergent branch": ("if t < 64:\n    S[t] = A[b, t]\n    B[b, t] = S[63 - t]", (1, 0)),
    "under a warp-uniform branch": ("if t < 64:\n    S[t] = A[b, t]\n    B[b, t] = S[t ^ 1]", (0, 1)),
    "from one arm to the other": ("if t < 64:\n    S[t] = A[b, t]\nelse:\n    B[b, t] = S[t - 64]", (1, 0)),
    "condition is overwritten": ("S[t] = A[b, t]\nif S[127 - t] > 50:\n    S[t] = 0\nB[b, t] = S[t]", (2, 0)),
    "divergent loop": (
        "S[t] = t\nfor k in range(t % 5):\n    acc[0] += S[127 - t]\n    S[t] = acc[0]\nB[b, t] = acc[0]",
        (2, 0),
    ),
    "divergent while loop": (
        "S[t] = t\ni = t % 5\nwhile i > 0:\n    S[t] = S[t ^ 1] + i\n    i -= 1\nB[b, t] = S[t]",
        (0, 2),
    ),
    "bound in a scalar": (
        "i = t % 7\nfor k in range(9):\n    if k < i:\n        S[k * 128 + t] = k\n        acc[0] += S[k * 128 + t]\nB[b, t] = acc[0]",
        (0, 0),
        {"shared": 1152},
    ),
    "index that wraps": (
        'S[t] = A[b, t]\nB[b, t] = S[T.Cast("int32", T.Cast("uint8", t + n * 50)) % 128]',
        (1, 0),
    ),
    "tree reduction": (
        """
        S[t] = A[b, t]
        step = 64
        while step > 0:
            if t < step:
                acc[0] = S[t + step]
            if t < step:
                S[t] = S[t] + acc[0]
            step = step // 2
        B[b, t] = S[0]
        """,
        None,
    ),
    "user's barrier, not needed": (f"S[t] = A[b, t]\n{SYNC}\nB[b, t] = S[t]", (0, 0)),
    "user's barrier, in a warp": (f"S[t] = A[b, t]\n{SYNC}\nB[b, t] = S[t ^ 1]", (0, 1)),
    "user's barrier, twice": (f"S[t] = A[b, t]\n{SYNC}\n{SYNC}\nB[b, t] = S[t ^ 64]", (1, 0)),
    "user's barrier, global write after read": (f"acc[0] = B[b, 127 - t]\n{SYNC}\nB[b, t] = acc[0]", (1, 0)),
    "user's barrier, global in a warp": (f"B[b, t] = t\n{SYNC}\nB[b, 128 + t] = B[b, t ^ 1]", (0, 1)),
    "user's barrier, arguments may alias": (
        f"acc[0] = A[b, t]\n{SYNC}\nB[b, t] = acc[0]",
        (1, 0),
        {"noalias": False},
    ),
    "user's barrier, global two rounds later": (
        f"for k in range(6):\n    {SYNC}\n    B[b, (k + 2) * 128 + t] = B[b, k * 128 + 127 - t] + 1",
        (1, 0),
    ),
}


def build(name):
    body, _, *keywords = KERNELS[name]
    return kernel(body, **(keywords[0] if keywords else {}))


@pytest.mark.parametrize("name", KERNELS)
def test_barriers_match_the_hazards(name):
    func = build(name)
    for n in (0, 5):
        assert_keeps_meaning(func, arguments(func, n), **ALONE)
    assert KERNELS[name][1] in (None, barriers(cuda(func, **ALONE)))
    assert "activemask" not in ptx(func, **ALONE)


def test_stock_misses_the_write_after_write():
    def between_the_stores(source):
        return barriers(source[source.index("] = 0;") : source.index("= A_ptr")])

    func = build("write after write")
    assert between_the_stores(stock_cuda(func)) == (0, 0)
    assert (
        between_the_stores(cuda(func, **ALONE))
        == between_the_stores(cuda(func, barriers=False, **ALONE))
        == (1, 0)
    )


@pytest.mark.parametrize(("condition", "remains"), [("t < 64", False), ("t < 16", True)])
def test_activemask_becomes_exact_where_whole_warps_run(condition, remains):
    func = kernel(f"if {condition}:\n    B[b, t] = T.tvm_warp_shuffle(T.tvm_warp_activemask(), t, 3, 32, 32)")
    assert ("activemask" in ptx(func)) == remains


def test_partial_warp_has_an_exact_mask():
    assert "65535" in cuda(build("partial warp"), **ALONE)


@pytest.mark.parametrize(("row", "expected"), [("y", (0, 1)), ("3 - y", (1, 0))])
def test_rows_of_symbolic_length(row, expected):
    func = parse(f"""
@T.prim_func(s_tir=True)
def main(a: T.handle, b: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (4, n), "int32")
    B = T.match_buffer(b, (4, n), "int32")
    for y in T.thread_binding(4, "threadIdx.y"):
        for x in T.thread_binding(32, "threadIdx.x"):
            S = T.alloc_buffer((4, n), "int32", scope="shared.dyn")
            for i in range(T.ceildiv(n, 32)):
                if i * 32 + x < n:
                    S[y, i * 32 + x] = A[y, i * 32 + x]
            for i in range(T.ceildiv(n, 32)):
                if i * 32 + x < n:
                    B[y, i * 32 + x] = S[{row}, n - 1 - i * 32 - x]
""")
    assert barriers(cuda(func)) == expected
    assert_keeps_meaning(func, [np.arange(300, dtype="int32").reshape(4, 75), np.zeros((4, 75), "int32")])


def test_merged_buffers_conflict_byte_by_byte():
    func = merged_dyn()
    args = [np.ones((8, 80, 128), "float32"), np.zeros((8, 80, 128), "float16")]
    assert barriers(cuda(func, **ALONE)) == (1, 2)
    assert_keeps_meaning(func, args, **ALONE)


def test_atomics_need_no_order_among_themselves():
    func = kernel("""
        S[t] = 0
        for k in range(8):
            T.cuda.atomic_add(T.address_of(S[A[b, k * 128 + t]]), 1)
        B[b, t] = S[t]
    """)
    assert codes(func, "barrier") == ["write-after-write", "read-after-write"]


def test_a_barrier_before_an_atomic_stays():
    func = kernel(f"B[b, t] = t\n{SYNC}\nif t == 0:\n    T.cuda.atomic_add(T.address_of(A[0, 0]), 1)")
    assert barriers(cuda(func)) == (1, 0)


@pytest.mark.parametrize("pointer", ["T.address_of(S[t])", 'S.access_ptr("rw")', "S.data"])
def test_an_unknown_call_may_touch_anything(pointer):
    func = kernel(f'S[t] = A[b, t]\nT.call_extern("void", "mystery", {pointer})\nB[b, t] = S[t]')
    before, _, after = cuda(func).rpartition("mystery")
    assert (barriers(before)[0], barriers(after)[0]) == (1, 1)
    assert codes(func, "compile") == ["unknown-call"]


@pytest.mark.parametrize(
    "statement",
    [
        "T.cuda.warpgroup_sync(1)",
        f"if t < 64:\n    {SYNC}",
    ],
)
def test_hand_synchronised_kernels_are_left_as_stock(statement):
    func = kernel(f"{statement}\nS[t] = A[b, t]\nacc[0] = S[t ^ 1]\n{statement}\nB[b, t] = acc[0]")
    assert cuda(func) == stock_cuda(func)
    assert codes(func, "compile") == ["hand-synchronised"]


def test_a_volatile_buffer_is_left_as_it_is():
    volatile = 'V = T.alloc_buffer((128,), "int32", scope="shared", annotations={"tirx.volatile": True})'
    func = kernel(f"{volatile}\nS[t] = A[b, t]\nacc[0] = S[t ^ 1]\nV[t] = acc[0]\nB[b, t] = V[t ^ 2]")
    text = cuda(func)
    assert "shfl" in text and "volatile" in text and codes(func, "compile") == ["set-apart"]
    assert_keeps_meaning(func, arguments(func))


def test_a_barrier_that_happens_to_order_global_memory_stays():
    func = kernel("S[t] = B[b, 127 - t]\nB[b, t] = S[t ^ 1]")
    assert barriers(cuda(func)) == (1, 0)
    assert codes(func, "compile") == ["global-exchange"]


def test_the_switch_keeps_stock_barriers():
    assert barriers(cuda(build("xor in warp"), barriers=False, **ALONE)) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_on_the_gpu(name):
    func = build(name)
    assert_keeps_meaning_on_the_gpu(func, arguments(func), **ALONE)
