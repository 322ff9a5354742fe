"""Kernels that poll are run in several orders, and with no more blocks at once than the device holds."""

import numpy as np
import pytest

import tvm_memaccess as ma
from tests.support.compiled import TARGET, parse

ORDERS = (
    'ACQUIRE = T.meta_var(ma.Policy(order="acquire"))\n    RELEASE = T.meta_var(ma.Policy(order="release"))'
)


def queue(ahead, produces, blocks=2, threads=1):
    """Two slots, and a producer that may run `ahead` items before the consumer."""
    return parse(f"""
@T.prim_func(s_tir=True)
def main(X: T.Buffer((6,), "int32"), Counts: T.Buffer((2,), "int32"), Slots: T.Buffer((2,), "int32"),
         Y: T.Buffer((6,), "int32")):
    T.func_attr({{"tirx.noalias": True}})
    {ORDERS}
    for block in T.thread_binding({blocks}, "blockIdx.x"):
        for t in T.thread_binding({threads}, "threadIdx.x"):
            for i in range(6):
                seen = -999
                if t % 32 == 0:
                    if {produces}:
                        while i - seen >= {ahead}:
                            seen = ma.load(Counts[0], ACQUIRE)
                        Slots[i % 2] = X[i]
                        ma.store(Counts[1], i + 1, RELEASE)
                    else:
                        while seen <= i:
                            seen = ma.load(Counts[1], ACQUIRE)
                        Y[i] = Slots[i % 2]
                        ma.store(Counts[0], i + 1, RELEASE)
""")


@pytest.mark.parametrize("roles", [("block == 0",), ("block == 1",), ("t == 32", 1, 64)])
def test_a_producer_that_can_overrun_its_queue(roles):
    def run(ahead):
        return ma.simulate(queue(ahead, *roles), TARGET, np.arange(6, dtype="int32"), np.zeros(2, "int32"))

    assert run(2)[1].tolist() == list(range(6))
    with pytest.raises(ma.RaceError, match="Slots"):
        run(3)


def waiting(blocks, enough):
    """Each block counts itself, and waits for the count. With its 160 KB, an SM holds one."""
    return parse(f"""
@T.prim_func(s_tir=True)
def main(At: T.Buffer((1,), "int32"), Count: T.Buffer((1,), "int32"), Y: T.Buffer(({blocks},), "int32")):
    T.func_attr({{"tirx.noalias": True}})
    {ORDERS}
    for block in T.thread_binding({blocks}, "blockIdx.x"):
        for t in T.thread_binding(32, "threadIdx.x"):
            S = T.alloc_buffer((40960,), "int32", scope="shared.dyn")
            S[t] = block
            S[40959 - t] = block
            if t == 0:
                T.cuda.atomic_add(T.address_of(Count[0]), 1)
                seen = 0
                while seen < {enough}:
                    seen = ma.load(Count[0], ACQUIRE)
                Y[block] = S[At[0]]
""")


FOUR_SMS = ma.Options(device=ma.Device(sm_count=4, l2_bytes=1 << 20, shared_bytes_per_sm=228 << 10))


def run(func, options=FOUR_SMS):
    return ma.simulate(func, TARGET, np.zeros(1, "int32"), np.zeros(1, "int32"), options=options).tolist()


def warnings_of(func):
    return [
        d.message for d in ma.explain(func, TARGET, options=FOUR_SMS).decisions if d.code == "may-deadlock"
    ]


def test_a_wait_among_more_blocks_than_are_resident():
    assert run(waiting(4, 4)) == [0, 1, 2, 3] and not warnings_of(waiting(4, 4))
    with pytest.raises(ma.SimulationError, match="holds 132 of the 140 blocks at once") as caught:
        run(waiting(140, 140), None)
    assert caught.value.kind == "deadlock"
    assert "at most 4 of its 5 blocks at once" in warnings_of(waiting(5, 5))[0]


def test_blocks_may_wait_for_earlier_ones_in_any_grid():
    assert run(waiting(9, "block + 1")) == list(range(9))
