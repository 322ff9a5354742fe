"""A slice of `python -m tests.fuzz_rules`."""

import pytest

from tests.fuzz_rules import NO_CPU_BUILD, judge

SEEDS = [*range(10, 30), 32, 201]  # The last two have an empty workspace, and fp8 in a reduction.


@pytest.mark.parametrize("seed", SEEDS)
def test_in_the_simulator(seed):
    assert judge(seed) != {NO_CPU_BUILD}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_gpu(seed):
    assert judge(seed, on_gpu=True) != {NO_CPU_BUILD}
