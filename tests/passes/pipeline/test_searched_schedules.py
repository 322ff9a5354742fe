"""Schedules that MetaSchedule samples: deeply tiled, unrolled, and written with no thought of our passes."""

import numpy as np
import pytest
import tvm
from tvm import topi

import tvm_memaccess as ma
from benchmarks.workloads.searched import is_asynchronous, sampled
from tests.support.compiled import TARGET, assert_keeps_meaning, barriers, codes, cuda, parse, stock_cuda

OPERATORS = {
    "matmul": (topi.nn.matmul, [(24, 48), (48, 32)], np.matmul),
    "GEMV": (topi.nn.dense, [(1, 512), (128, 512)], lambda x, w: x @ w.T),
    "sum of squares": (lambda x: topi.sum(x * x, (1, 2)), [(3, 50, 60)], lambda x: (x * x).sum((1, 2))),
}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", OPERATORS)
def test_they_are_right_and_gain_no_barrier(name):
    operator, shapes, reference = OPERATORS[name]
    inputs = [np.random.default_rng(0).integers(-3, 4, shape).astype("float32") for shape in shapes]
    mods = sampled(operator, shapes, 2, "sm_75")
    assert mods
    for mod in mods:
        ma.check(mod, {"kind": "cuda", "arch": "sm_90"}, *inputs, reference=reference, tolerance=0)
        assert barriers(cuda(mod))[0] <= barriers(stock_cuda(mod))[0]


@pytest.mark.anywhere
def test_their_asynchronous_pipelines_become_ours():
    operator, shapes, reference = OPERATORS["matmul"]
    inputs = [np.random.default_rng(0).integers(-3, 4, shape).astype("float32") for shape in shapes]
    mods = list(filter(is_asynchronous, sampled(operator, shapes, 4, "sm_90")))[:2]
    assert mods
    for mod in mods:
        ma.check(mod, TARGET, *inputs, reference=reference, tolerance=0)
        assert "shared.global" in cuda(mod) and "shared.global" not in stock_cuda(mod)


def annotated(stage=2, source="A[i, t]", asynchronous=True):
    notes = {"software_pipeline_stage": [0, stage], "software_pipeline_order": [0, 1]}
    notes |= {"software_pipeline_async_stages": [0]} if asynchronous else {}
    return parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((16, 128), "int32"), C: T.Buffer((16, 128), "int32")):
    T.func_attr({{"tirx.noalias": True}})
    for t in T.thread_binding(128, "threadIdx.x"):
        for i in T.serial(16, annotations={notes}):
            with T.sblock("step"):
                S = T.sblock_alloc_buffer((128,), "int32", scope="shared")
                with T.sblock():
                    S[t] = {source}
                with T.sblock():
                    C[i, t] = S[127 - t]
""")


def arrays():
    return list(np.random.default_rng(0).integers(0, 1000, (2, 16, 128), "int32"))


@pytest.mark.parametrize("async_copy", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 4])
def test_the_annotated_number_of_stages_is_kept(stage, async_copy):
    func = annotated(stage)
    with tvm.transform.PassContext(config={"tirx.use_async_copy": async_copy}):
        assert f"{stage + 1} stages" in str(ma.explain(func, TARGET))
        assert barriers(cuda(func)) == (1, 0)
        assert_keeps_meaning(func, arrays())


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_request_replaces_the_annotations(asynchronous):
    sch = tvm.s_tir.Schedule(annotated(asynchronous=asynchronous))
    ma.pipeline(sch, sch.get_loops(sch.get_sblock("step"))[-1], stages=5)
    assert "5 stages" in str(ma.explain(sch.mod, TARGET))
    assert_keeps_meaning(sch.mod["main"], arrays())


def test_tvms_pipeline_stays_where_ours_cannot_replace_it():
    func = annotated(source="i + t")
    assert "keeps TVM's asynchronous pipeline" in str(ma.explain(func, TARGET))
    assert "pipelined" not in codes(func, "pipeline") + codes(annotated(), "pipeline", pipelines=False)
    assert_keeps_meaning(func, arrays())
