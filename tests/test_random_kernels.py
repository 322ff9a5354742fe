"""Generated kernels must keep their lockstep meaning, and be free of races."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_memaccess.passes.triage import triage

from .support import interpreter
from .support.compiled import (
    arguments,
    assert_keeps_meaning,
    assert_keeps_meaning_on_the_gpu,
    kernel,
    lowered,
    parse,
)
from .support.generator import random_global_exchange, random_kernel


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1 << 32))
def test_on_the_cpu(seed):
    script, args = random_kernel(random.Random(seed))
    assert_keeps_meaning(parse(script), args)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1 << 32))
def test_global_memory_stays_as_ordered_as_the_user_made_it(seed):
    func = kernel(random_global_exchange(random.Random(seed)))
    source, ours = lowered(func, triage)[0], lowered(func)[0]
    for n in (0, 3, 4):
        try:
            interpreter.run(source, arguments(func, n), watch=("global",))
        except interpreter.KernelError:
            continue  # It is racy as written.
        interpreter.run(ours, arguments(func, n), watch=("global",))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100))
def test_on_the_gpu(seed):
    script, args = random_kernel(random.Random(seed))
    assert_keeps_meaning_on_the_gpu(parse(script), args)
