"""Waits with a limit on their time."""

import numpy as np
import pytest

import tvm_memaccess as ma
from tests.support.compiled import TARGET, parse

CLOCK, NANOSECONDS = "T.cuda.clock64()", 'T.cuda.mov_sreg(64, "globaltimer")'
SHORT_CLOCK = 'T.Cast("uint32", T.cuda.mov_sreg(32, "clock"))'


def waiting(timer, limit, beside="pass", meanwhile="pass"):
    """Block 0 waits for a flag, and block 1 runs `beside`."""
    return parse(f"""
@T.prim_func(s_tir=True)
def main(Flag: T.Buffer((1,), "int32"), Seen: T.Buffer((32,), "int32")):
    for b in T.thread_binding(2, "blockIdx.x"):
        for t in T.thread_binding(32, "threadIdx.x"):
            start = {timer}
            if b == 0:
                seen = 0
                while seen == 0 and {timer} - start < {limit}:
                    seen = ma.load(Flag[0], ma.Policy(order="acquire"))
                    {meanwhile}
                Seen[t] = seen
            else:
                {beside}
""")


@pytest.mark.anywhere
@pytest.mark.parametrize(("timer", "flag"), [(CLOCK, 0), (CLOCK, 7), (NANOSECONDS, 0), (SHORT_CLOCK, 0)])
def test_a_wait_ends_with_its_flag_or_its_time(timer, flag):
    ma.check(
        waiting(timer, 1_000_000), TARGET, np.full(1, flag, "int32"), reference=lambda flag: flag.repeat(32)
    )


@pytest.mark.parametrize("meanwhile", ["pass", "Seen[t] = seen"])
def test_a_long_limit_is_no_deadlock(meanwhile):
    func = waiting(NANOSECONDS, f"T.int64({60 * 10**9})", meanwhile=meanwhile)
    assert not ma.simulate(func, TARGET, np.zeros(1, "int32")).any()


def test_the_others_get_their_turn_before_the_time_is_up():
    func = waiting(CLOCK, 100_000, beside='ma.store(Flag[0], 7, ma.Policy(order="release"), when=t == 0)')
    assert (ma.simulate(func, TARGET, np.zeros(1, "int32")) == 7).all()
