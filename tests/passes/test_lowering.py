import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from tests.support.compiled import TARGET, barriers, cuda, kernel, parse
from tvm_memaccess.core.decisions import Refusal
from tvm_memaccess.passes import order
from tvm_memaccess.passes.context import Mode, Retry
from tvm_memaccess.passes.pipeline import shared_limit

STAGED = """
    for k in range(8):
        S[t] = A[b, k * 128 + t]
        acc[0] += S[127 - t]
    B[b, t] = acc[0]
"""


def test_an_obstacle_in_one_kernel_leaves_the_other_to_the_passes():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "int32"), B: T.Buffer((64,), "int32")):
    for t in T.thread_binding(64, "threadIdx.x"):
        S = T.alloc_buffer((64,), "int32", scope="shared")
        S[t] = A[t]
        T.ptx.bar.sync(0)
        B[t] = S[t ^ 1]
        T.ptx.bar.sync(0)
    for t in T.thread_binding(64, "threadIdx.x"):
        S = T.alloc_buffer((64,), "int32", scope="shared")
        S[t] = B[t]
        A[t] = S[t ^ 2]
""")
    found = [
        (d.subject, d.code) for d in ma.explain(func, TARGET).decisions if d.lever not in ("alias", "remap")
    ]
    assert found == [("kernel 1 of 2", "hand-synchronised"), ("S", "shuffled")]
    assert barriers(cuda(func)) == (1, 0)
    ma.simulate(func, TARGET, a := np.arange(64, dtype="int32"))
    np.testing.assert_array_equal(a, np.arange(64) ^ 3)


def test_a_retry_lowers_only_its_own_function_again(monkeypatch):
    def verify_room(func, context):
        seen.append(context.name)
        if context.name == "a" and not context.retries:
            raise Retry(Mode.NO_PIPELINES, Refusal("no-room", "planted"))
        return func

    seen = []
    monkeypatch.setattr(order, "verify_room", verify_room)
    mod = tvm.IRModule(
        {
            name: kernel(STAGED, size=size).with_attr("global_symbol", name)
            for name, size in (("a", 1024), ("b", 2048))
        }
    )
    found = {(d.function, d.code) for d in ma.explain(mod, TARGET).decisions if d.lever == "pipeline"}
    assert (found, sorted(seen)) == ({("a", "no-room"), ("b", "pipelined")}, ["a", "a", "b"])


@pytest.mark.parametrize(("body", "runs"), [(STAGED, True), ("B[b, t] = A[b, t]", False)])
def test_a_pass_runs_only_where_its_needs_are_met(body, runs):
    names = set()

    @tvm.instrument.pass_instrument
    class Recorder:
        def run_before_pass(self, mod, info):
            names.add(info.name)

    with tvm.transform.PassContext(instruments=[Recorder()]):
        cuda(kernel(body))
    assert ("memaccess.place_barriers" in names) == runs
    assert "memaccess.emit" in names and "memaccess.lower_rings" not in names


def test_stages_that_no_longer_fit_are_reported_as_no_room(monkeypatch):
    monkeypatch.setattr(shared_limit, "allocated_bytes", lambda *_: 1 << 20)
    (decision,) = (d for d in ma.explain(kernel(STAGED), TARGET).decisions if d.lever == "pipeline")
    assert (decision.code, "needs 1048576 bytes of shared memory" in decision.message) == ("no-room", True)
    assert "cp_async" not in cuda(kernel(STAGED))
