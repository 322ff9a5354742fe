"""`break`, `continue` and `return` cost a kernel none of its rewrites."""

import numpy as np
import pytest

import tvm_memaccess as ma
from tests.support.compiled import TARGET, arguments, assert_keeps_meaning, codes, cuda, kernel
from tests.support.generator import SYNC

EXCHANGE = "S[t] = A[b, t]\nB[b, t] = S[t ^ 1] + acc[0]"
T = np.arange(128)


def assert_same_as_written(func):
    assert_keeps_meaning(func, arguments(func))


@pytest.mark.parametrize(
    "jump",
    [
        "if b == n:\n    T.thread_return()",
        "for k in range(n):\n    if A[b, k] < t:\n        break\n    acc[0] += k",
        "for k in range(8):\n    if k > 2:\n        if A[b, k] < t:\n            continue\n    acc[0] += k",
        "while acc[0] < 99:\n    acc[0] += 7\n    if acc[0] > t:\n        break",
    ],
    ids=["return", "break", "continue", "while"],
)
def test_the_buffer_after_a_jump_becomes_shuffles(jump):
    func = kernel(f"{jump}\n{EXCHANGE}")
    assert codes(func, "compile") == [] and codes(func, "shuffle") == ["shuffled"]
    assert_same_as_written(func)


def test_a_hazard_after_a_break_gets_its_barrier():
    loop = "for k in range(4):\n    if t == k:\n        break\n    S[t] = 0\n    S[127 - t] = k"
    assert_same_as_written(kernel(f"S[t] = 9\n{loop}\nB[b, t] = S[t]"))


@pytest.mark.anywhere
def test_threads_that_have_returned_do_not_hold_up_a_barrier():
    func = kernel(
        f"if t >= 70:\n    T.thread_return()\nS[t] = A[b, t]\n{SYNC}\nB[b, t] = S[69 - t]", size=128
    )
    a, _, b = arguments(func)
    ma.check(func, TARGET, a, 0, b, reference=lambda *_: np.where(T < 70, a[:, 69 - T], 0).astype("int32"))


def test_a_guard_at_the_start_lets_threads_be_widened():
    func = kernel("if t >= n:\n    T.thread_return()\nB[b, t] = A[b, t]")
    assert "return" not in cuda(func).rpartition("__global__")[2] and codes(func, "compile") == []
    assert_same_as_written(func)


def test_a_shuffle_that_some_lanes_have_left_keeps_the_return():
    shuffle = "acc[0] = T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), t, 0, 32, 32)"
    leaving = f"if t % 32 >= 16:\n    T.thread_return()\n{shuffle}"
    assert codes(kernel(f"{leaving}\nB[b, t] = acc[0]"), "compile") == ["early-exit"]
    with pytest.raises(ma.MemaccessError, match=r"write after write on S.*leave early"):
        cuda(kernel(f"{leaving}\nS[t] = 0\nS[127 - t] = 1\nB[b, t] = S[t]"))


def test_a_register_that_ptx_writes_is_not_taken_for_its_old_value():
    swap = 'r = T.uint32(0)\nT.ptx["shfl_sync.bfly.b32"](r, T.Cast("uint32", t * 32), 1, 31, T.uint32(0xFFFFFFFF))'
    assert_same_as_written(kernel(f'{swap}\nS[t] = A[b, t]\nB[b, t] = S[(t + T.Cast("int32", r)) % 128]'))
