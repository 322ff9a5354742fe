"""A race between blocks names the access that has to change."""

import re

import numpy as np
import pytest
import tvm
from tvm import te

import tvm_memaccess as ma
from tests.support.compiled import TARGET, parse

SYNC = 'T.tvm_storage_sync("shared")'
RELAXED, RELEASE, ACQUIRE = (f'ma.Policy(order="{order}")' for order in ("relaxed", "release", "acquire"))


def advice(store=RELEASE, load=ACQUIRE, before=SYNC, after="T.evaluate(0)"):
    """Block 0 hands `Data` to block 1. None for a policy makes the access a plain one."""
    func = parse(f"""
@T.prim_func(s_tir=True)
def main(Flag: T.Buffer((1,), "int32"), Data: T.Buffer((64,), "int32"), Out: T.Buffer((64,), "int32")):
    for b in T.thread_binding(2, "blockIdx.x"):
        for t in T.thread_binding(64, "threadIdx.x"):
            if b == 0:
                Data[t] = t
                {before}
                if t == 0:
                    {f"ma.store(Flag[0], 1, {store})" if store else "Flag[0] = 1"}
            else:
                seen = 0
                while seen == 0:
                    seen = {f"ma.load(Flag[0], {load})" if load else "Flag[0]"}
                {after}
                Out[t] = Data[63 - t]
""")
    try:
        ma.simulate(func, TARGET, np.zeros(1, "int32"), np.zeros(64, "int32"))
    except ma.RaceError as error:
        return "\n".join(str(error).splitlines()[3:])
    return ""


def test_a_complete_handover_needs_none():
    assert advice() == advice(RELAXED, RELAXED, f"ma.fence(); {SYNC}", "ma.fence()") == ""


@pytest.mark.parametrize(
    ("changes", "wanted", "unwanted"),
    [
        ({"store": RELAXED}, "This store must release: .*Flag", "acquire"),
        ({"load": RELAXED}, "This load must acquire: .*Flag", "release"),
        ({"store": RELAXED, "load": RELAXED, "after": "ma.fence()"}, "must release", "must acquire"),
        ({"load": None}, "This load is not: .*Flag", "This store"),
        ({"store": None}, "This store is not: .*Flag", "This load"),
        ({"load": 'ma.Policy(order="acquire", scope="cta")'}, 'scope="gpu"', "is not"),
        ({"before": "T.evaluate(0)"}, "tvm_storage_sync.* before .*Flag", "must"),
    ],
    ids=["release", "acquire", "fenced", "plain load", "plain store", "scope", "barrier"],
)
def test_the_advice_names_what_is_missing(changes, wanted, unwanted):
    text = advice(**changes)
    assert re.search(wanted, text) and unwanted not in text


def test_a_schedule_whose_blocks_read_each_others_results():
    x = te.placeholder((64,), "int32", "X")
    y = te.compute((64,), lambda i: x[i] + 1, "Y")
    z = te.compute((64,), lambda i: y[63 - i], "Z")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, y, z]))
    splits = [sch.split(sch.get_loops(name)[0], [2, 32]) for name in "YZ"]
    sch.bind(sch.merge(*(outer for outer, _ in splits)), "blockIdx.x")
    for name in "YZ":
        sch.bind(sch.get_loops(name)[1], "threadIdx.x")
    with pytest.raises(ma.RaceError, match=r"(?s)Declare ma.concurrent for Y.*two kernels"):
        ma.simulate(sch.mod, TARGET, np.zeros(64, "int32"))
