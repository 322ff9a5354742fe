"""A kernel that waits for other blocks keeps the rewrites that cannot block the wait."""

import numpy as np
import pytest

from tests.fuzz_remap import runner
from tests.support.compiled import codes, kernel, parse

SYNC = 'T.tvm_storage_sync("shared")'
WAIT = "if t == 0:\n    while ma.load(A[0, 0], ma.Policy(order='acquire')) < 0:\n        acc[0] += 1"
EXCHANGE = "S[t] = A[b, t]\nB[b, t] = S[t ^ 1]"


def locked_sum(blocks=4, tile=1024):
    """Each block sums its part in a staged loop, and then adds it to `C` in its turn."""
    return parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer(({blocks}, 16, {tile}), "float32"), Lock: T.Buffer((1,), "int32"), C: T.Buffer((256,), "float32")):
    T.func_attr({{"tirx.noalias": True}})
    ma.concurrent(C)
    for part in T.thread_binding({blocks}, "blockIdx.x"):
        for t in T.thread_binding(256, "threadIdx.x"):
            S = T.alloc_buffer(({tile},), "float32", scope="shared")
            total = T.float32(0)
            for k in range(16):
                for i in range({tile // 1024}):
                    for j in T.vectorized(4):
                        S[i * 1024 + t * 4 + j] = A[part, k, i * 1024 + t * 4 + j]
                total += S[1023 - t]
            if t == 0:
                turn = -1
                while turn != part:
                    turn = ma.load(Lock[0], ma.Policy(order="acquire"))
            {SYNC}
            C[t] = C[t] + total
            {SYNC}
            ma.store(Lock[0], part + 1, ma.Policy(order="release"), when=t == 0)
""")


@pytest.mark.anywhere
def test_a_lock_does_not_cost_a_kernel_its_pipeline(machine):
    assert codes(locked_sum(), "pipeline") == ["pipelined"]
    data = np.random.default_rng(0).integers(9, size=(4, 16, 1024)).astype("float32")
    (*_, total), _ = runner(machine)(
        locked_sum(), [data, np.zeros(1, "int32"), np.zeros(256, "float32")], None
    )
    np.testing.assert_array_equal(total, data.sum((0, 1))[:767:-1])


def test_a_pipeline_does_not_crowd_out_blocks_that_wait():
    assert codes(locked_sum(blocks=528, tile=10240), "pipeline") == ["unprofitable"]


@pytest.mark.parametrize(
    ("body", "is_rewritten"),
    [
        (f"{EXCHANGE}\n{WAIT}", True),
        (f"{WAIT}\n{SYNC}\n{EXCHANGE}", True),
        (f"{WAIT}\n{EXCHANGE}", False),
        ("for k in range(2):\n    " + f"{EXCHANGE}\n{WAIT}".replace("\n", "\n    "), False),
    ],
    ids=["before the wait", "behind a barrier", "after the wait", "in one loop"],
)
def test_shared_memory_around_a_wait(body, is_rewritten):
    assert codes(kernel(body), "compile") == ([] if is_rewritten else ["hand-synchronised"])
    assert ("shuffled" in codes(kernel(body), "shuffle")) == is_rewritten
