"""Generated kernels must keep their lockstep meaning, and be free of races."""

import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tvm_memaccess as ma
from tests.fuzz import REWRITES, judge
from tests.support.compiled import TARGET, arguments, assert_keeps_meaning_on_the_gpu, kernel, meaning, parse
from tests.support.generator import kernels, random_global_exchange, random_kernel

SEEDED = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}


@settings(max_examples=15, **SEEDED)
@given(kernels())
def test_kernels_that_shrink(generated):
    judge(generated)


def test_each_rewrite_is_exercised(record_property):
    count = 150
    fired = Counter(name for seed in range(count) for name in judge(random_kernel(random.Random(seed))))
    record_property("rewrites", dict(fired))
    assert {
        name: fired[name] for name in REWRITES if fired[name] < count / (50 if "pipeline " in name else 10)
    } == {}


@settings(max_examples=100, **SEEDED)
@given(st.integers(0, 1 << 32))
def test_global_memory_stays_as_ordered_as_the_user_made_it(seed):
    func = kernel(random_global_exchange(random.Random(seed)))
    for n in (0, 3, 4):
        try:
            wanted = meaning(func, arguments(func, n))
        except ma.RaceError:
            continue  # It is racy as written.
        ma.simulate(func, TARGET, *(args := arguments(func, n)))
        assert (args[-1] == wanted[-1]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100))
def test_on_the_gpu(seed):
    generated = random_kernel(random.Random(seed))
    if not all(outcome in REWRITES for outcome in judge(generated)):
        pytest.skip("its source has a fault, or is synchronised by hand")
    assert_keeps_meaning_on_the_gpu(parse(generated.script), generated.args)
