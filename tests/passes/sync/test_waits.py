"""A kernel whose threads wait for others keeps the rewrites that cannot block the wait."""

import itertools
import random
import re

import numpy as np
import pytest

import tvm_memaccess as ma
from tests.fuzz import AROUND_OBSTACLES, BY_HAND, ILL_DEFINED, judge
from tests.fuzz_remap import runner
from tests.support.compiled import (
    TARGET,
    arguments,
    assert_keeps_meaning_on_the_gpu,
    codes,
    kernel,
    parse,
    ptx,
)
from tests.support.generator import random_kernel
from tests.support.obstacles import ObstacleWriter

SYNC = 'T.tvm_storage_sync("shared")'
WAIT = "if t == 0:\n    while ma.load(A[0, 0], ma.Policy(order='acquire')) < 0:\n        acc[0] += 1"
SIGNAL = "ma.store(A[1, 4000], 1, ma.Policy(order='release'), when=t == 32)"
BY_SOME = "if t < 64:\n    S[t] = A[b, t]\n    B[b, t] = S[63 - t]"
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
        (f"{EXCHANGE}\n{WAIT}\n{SIGNAL}", True),
        (f"{WAIT}\n{SYNC}\n{EXCHANGE}\n{SIGNAL}", True),
        (f"{WAIT}\n{EXCHANGE}\n{SIGNAL}", True),
        (f"{WAIT}\n{SYNC}\n{BY_SOME}\n{SIGNAL}", True),
        (f"{WAIT}\n{BY_SOME}\n{SYNC}\n{SIGNAL}", True),
        (f"{WAIT}\n{BY_SOME}\n{SIGNAL}", False),
        ("for k in range(2):\n    " + f"{BY_SOME}\n{SIGNAL}\n{WAIT}".replace("\n", "\n    "), False),
    ],
    ids=[
        "before it",
        "past a barrier",
        "by all",
        "by some, past a barrier",
        "up to a barrier",
        "by some",
        "in a loop",
    ],
)
@pytest.mark.filterwarnings("ignore:.*only the barriers that you wrote")
def test_shared_memory_around_a_wait(body, is_rewritten):
    assert codes(kernel(body), "compile") == ([] if is_rewritten else ["hand-synchronised"])


@pytest.mark.anywhere
@pytest.mark.parametrize(
    "by_hand",
    [
        """
M = T.alloc_buffer((32,), "int32", scope="shared")
if t >= 32:
    T.ptx["bar.sync"](1, 128)
    acc[0] = M[t % 32]
else:
    M[t] = A[b, t]
    T.ptx["bar.arrive"](1, 128)
    acc[0] = A[b, t]
""",
        f"""
M = T.alloc_buffer((32,), "int32", scope="shared")
Ready = T.alloc_buffer((1,), "uint64", scope="shared")
if t == 0:
    T.ptx["mbarrier.init.shared.b64"](T.address_of(Ready[0]), 32)
{SYNC}
if t < 32:
    M[t] = A[b, t]
    T.ptx["mbarrier.arrive.shared.b64"](T.address_of(Ready[0]))
T.cuda.mbarrier_wait(T.address_of(Ready[0]), 0)
acc[0] = M[t % 32]
""",
    ],
    ids=["a named barrier", "an mbarrier"],
)
@pytest.mark.filterwarnings("ignore:.*only the barriers that you wrote")
def test_a_buffer_that_is_ordered_by_hand_costs_the_others_nothing(by_hand, machine):
    func = kernel(f"{by_hand}\nS[t] = acc[0] + t\nB[b, t] = S[t ^ 1]", size=128)
    assert codes(func, "compile") == ["set-apart"] and "shuffled" in codes(func, "shuffle")
    a = arguments(func)[0]
    threads = np.arange(128)
    ma.check(
        func,
        TARGET,
        a,
        0,
        reference=lambda *_: (a[:, threads % 32] + threads)[:, threads ^ 1].astype("int32"),
    )


def test_no_load_is_joined_with_one_across_an_acquire():
    body = "first = A[b, t * 2]\nacc[0] = ma.load(B[1, 0], ma.Policy(order='acquire'))\n"
    lines = ptx(kernel(body + "B[0, b * 128 + t + 1] = first + A[b, t * 2 + 1] + acc[0]")).splitlines()
    assert [("acquire" in line) for line in lines if re.search(r"\bld\.(acq|global)", line)] == [
        False,
        True,
        False,
    ]


def drawn(count, word):
    kernels = (random_kernel(random.Random(seed), ObstacleWriter) for seed in itertools.count())
    return list(itertools.islice((each for each in kernels if word in each.script), count))


@pytest.mark.anywhere
@pytest.mark.filterwarnings("ignore:.*only the barriers that you wrote")
def test_drawn_kernels(machine):
    fired = set()
    for each in [*drawn(4, "acquire"), *drawn(4, "bar.sync"), *drawn(4, "return")]:
        fired |= (outcomes := judge(each))
        if machine == "gpu" and not outcomes & {ILL_DEFINED, BY_HAND}:
            assert_keeps_meaning_on_the_gpu(parse(each.script), each.args)
    assert fired >= AROUND_OBSTACLES.keys()


@pytest.mark.filterwarnings("ignore:.*only the barriers that you wrote")
@pytest.mark.parametrize(
    ("right", "wrong"),
    [('"release"', '"relaxed"'), ('"acquire"', '"relaxed"'), ('"bar.sync"', '"bar.arrive"')],
    ids=["release", "acquire", "named barrier"],
)
def test_the_simulator_finds_each_mutant(right, wrong):
    for each in drawn(2, right):
        with pytest.raises(ma.RaceError):
            ma.simulate(parse(each.script.replace(right, wrong)), TARGET, *each.args)
