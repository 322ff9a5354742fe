"""What users may have stored must still open. Files in `stored/` are added to, and never written again."""

import json
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.s_tir import dlight

import tvm_memaccess as ma
from benchmarks.workloads.products import Matmul
from benchmarks.workloads.sweep import Entry
from tests.support import tensors
from tests.support.compiled import TARGET, codes, cuda, parse
from tvm_memaccess.build import driver

STORED = Path(__file__).parents[1] / "stored"

# script: what its CUDA must have
SCRIPTS = {
    "pipeline": ["cp.async.wait_group 1", "L2::evict_first", "L2::evict_last"],
    "residency": ["createpolicy.fractional.L2::evict_last"],
    "handover": ["ld.acquire.gpu", "ld.relaxed.gpu", "st.release.gpu"],
    "warp_stage": ["= __shfl_sync("],
    "intrinsics": ["cp.async.cg", "prefetch.global", "discard.global", "ld.global.cs", "st.global.cs", "__shfl_xor_sync", "__syncwarp"],
    "matmul_rule": ["ldmatrix", "mma.sync", "cp.async.cg"],
    "ring": ["cp.async.bulk.tensor.2d", "mbarrier.try_wait", "L2::evict_first", "L2::evict_last"],
    "tensor_pipeline": ["cp.async.bulk.tensor.2d", "L2::evict_last", "__launch_bounds__(288)"],
}  # fmt: skip


def opened(name):
    return parse((STORED / f"{name}.txt").read_text())


@pytest.mark.parametrize("name", SCRIPTS)
def test_printed_scripts(name):
    source = driver.cuda_source(ma.compile(opened(name), TARGET))  # `cuda` would replace its stored options.
    assert [words for words in SCRIPTS[name] if words not in source] == []


@pytest.mark.parametrize(
    "work",
    [
        Entry("bias", 9, 1000, "float16", "mn"),
        Entry("transpose", 127, 100, "float16"),
        Entry("softmax", 5, 1000, "float32", "m"),
        Entry("column sum", 200, 100, "float32"),
        Matmul(40, 64, 128, symbolic="m"),
        Matmul(64, 64, 64, "float32"),
    ],
    ids=str,
)
def test_what_a_rule_writes_can_be_printed_and_read(work):
    with TARGET:
        mod = dlight.ApplyDefaultSchedule(*ma.rules())(tvm.IRModule({"main": work.func}))
    reference = getattr(work, "operator", work).reference
    ma.check(parse(mod.script()), TARGET, *work.inputs(np), reference=reference)


def test_a_model_from_pytorch():
    """It adds the ReLU of some rows to those rows, and has them attend to each other."""
    x, ids = np.random.default_rng(0).standard_normal((6, 8), "float32"), np.array([5, 1])
    q = x.copy()
    q[ids] += np.maximum(x[ids], 0)
    weights = np.exp(q @ q.T / 8**0.5)
    wanted = weights / weights.sum(1, keepdims=True) @ q
    np.testing.assert_allclose(ma.simulate(opened("from_torch"), TARGET, x, ids)[0, 0], wanted, atol=1e-4)


def test_a_request_to_forward():
    assert codes(opened("forward"), "shuffle", shuffles=False) == ["forwarded"]


@pytest.mark.parametrize(("name", "code"), [("coarsen", "merged"), ("swizzle", "padded")])
def test_requests_to_remap(name, code):
    assert code in codes(opened(name), "remap", remap=False)


@pytest.mark.parametrize("prefix", ["", "tensor_"])
def test_a_trace(prefix):
    sch = tvm.s_tir.Schedule(opened(f"{prefix}unscheduled"))
    trace = json.loads((STORED / f"{prefix}trace.json").read_text())
    tvm.s_tir.schedule.Trace.apply_json_to_schedule(trace, sch)
    assert cuda(sch.mod) == cuda(opened(f"{prefix}pipeline"))


def test_tuning_records():
    assert "cp.async" in cuda(opened("unscheduled"))
    assert "cp.async" not in cuda(opened("unscheduled"), records=STORED / "records")


def test_a_tuning_record_of_a_function_that_relax_fused():
    """Its buffers were in another order, and its ReLU dropped a NaN."""
    kinds = [(shape, "float16") for shape in ((256, 512), (512, 512), (512,))]
    mod = tensors.graph(lambda x, w, b: relax.op.nn.relu(relax.op.linear(x, w, b)), *kinds)
    report = ma.explain(mod, TARGET, options=ma.Options(records=STORED / "fused_records"))
    assert "tuned" in {decision.code for decision in report.decisions}
