"""Schedules that MetaSchedule samples: deeply tiled, unrolled, and written with no thought of our passes."""

import numpy as np
import pytest
import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

import tvm_memaccess as ma

from .support.compiled import barriers, cuda, stock_cuda

LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152, "thread_warp_size": 32}
OPERATORS = {
    "matmul": (topi.nn.matmul, [(48, 96), (96, 64)], np.matmul),
    "GEMV": (topi.nn.dense, [(1, 512), (128, 512)], lambda x, w: x @ w.T),
    "sum of squares": (lambda x: topi.sum(x * x, (1, 2)), [(3, 50, 60)], lambda x: (x * x).sum((1, 2))),
}


def sampled(operator, shapes, count, arch):
    """Before sm_80, MetaSchedule adds no asynchronous pipeline."""
    inputs = [te.placeholder(shape) for shape in shapes]
    context = ms.TuneContext(
        te.create_prim_func([*inputs, operator(*inputs)]),
        target=tvm.target.Target({"kind": "cuda", "arch": arch, **LIMITS}),
        space_generator=ms.space_generator.PostOrderApply(None, "cuda", "cuda", "cuda"),
        search_strategy="replay-trace",
        rand_state=2,
        num_threads=1,
    )
    context.pre_tuning(count, count, context.generate_design_space())
    return [candidate.sch.mod for candidate in context.generate_measure_candidates()]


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


def test_the_report_says_why_tvms_own_pipeline_stays():
    mods = sampled(*OPERATORS["matmul"][:2], 6, "sm_90")
    mod = next(mod for mod in mods if "software_pipeline_async_stages" in mod.script())
    decisions = ma.explain(mod, {"kind": "cuda", "arch": "sm_90"}).decisions
    assert "remove the loop's software_pipeline annotations" in decisions[-1].message
