"""Generated kernels must keep their lockstep meaning, and be free of races."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_memaccess as ma

from .support import interpreter
from .support.compiled import TARGET, assert_keeps_meaning, copies, lowered, parse
from .support.generator import random_kernel


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1 << 32))
def test_on_the_cpu(seed):
    script, args = random_kernel(random.Random(seed))
    assert_keeps_meaning(parse(script), args)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(200))
def test_on_the_gpu(seed):
    import cupy

    script, args = random_kernel(random.Random(seed))
    func, wanted = parse(script), copies(args)
    defined = interpreter.run(lowered(func)[0], wanted)
    results = [arg if isinstance(arg, int) else cupy.asarray(arg) for arg in args]
    ma.compile(func, TARGET)(*results)
    assert ((results[-1].get() == wanted[-1]) | ~defined[-1]).all()
