"""A slice of `python -m tests.fuzz_rules`."""

import pytest

from tests.fuzz_rules import NO_REFERENCE, judge

SEEDS = [
    *range(10, 30),
    32,  # an empty workspace
    201,  # fp8 in a reduction
    1327,  # a long bfloat16 sum under rules=False
    6010,  # packed weights in symbolic rows
    6166,  # an argmax of fp8
    12261,  # dlight's reduction in both arms of a call in place
    30303,  # a constant that is rounded to bfloat16 on sm_75
    30836,  # a divisor of 32 bits
    32285,  # a vector at a symbolic offset
    40361,  # a loop of 2**31 statements
    41306,  # bools in a cluster
    61350,  # a stream of bfloat16 on sm_75
    61637,  # a call in place whose one element all threads read
]


@pytest.mark.anywhere
@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_computation(seed):
    assert judge(seed) != {NO_REFERENCE}
