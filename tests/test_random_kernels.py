"""Generated kernels must keep their lockstep meaning, and be free of races."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from .support.compiled import assert_keeps_meaning, assert_keeps_meaning_on_the_gpu, parse
from .support.generator import random_kernel


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1 << 32))
def test_on_the_cpu(seed):
    script, args = random_kernel(random.Random(seed))
    assert_keeps_meaning(parse(script), args)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100))
def test_on_the_gpu(seed):
    script, args = random_kernel(random.Random(seed))
    assert_keeps_meaning_on_the_gpu(parse(script), args)
