"""The three entry points, on real schedules, and the pipeline's manners."""

import json
import re

import numpy as np
import pytest
import tvm
from tvm import relax, te

import tvm_memaccess as ma
from benchmarks.workloads import dlight_kernels
from tests.support.compiled import TARGET, barriers, cuda, kernel, parse, ptx, stock_cuda
from tvm_memaccess.build import driver
from tvm_memaccess.build.kernel import bound
from tvm_memaccess.core.options import as_module
from tvm_memaccess.demo.kernels import warp_exchange
from tvm_memaccess.passes import order
from tvm_memaccess.passes.lowering import lower
from tvm_memaccess.passes.warp import shuffles

TEN, DLIGHT = dlight_kernels.small(), ma.Options(rules=False)
EXCHANGE = "S[t] = A[b, t]\nB[b, t] = S[t ^ 1]"


def test_the_dlight_kernels_have_fewer_block_barriers():
    counts = [
        (barriers(stock_cuda(w.func))[0], barriers(cuda(w.func, rules=False))[0])
        for w in dlight_kernels.full_size()
    ]
    assert counts == [(0, 0), (6, 3), (6, 0), (3, 1), (3, 0), (2, 0), (1, 1), (1, 1), (2, 1), (5, 2)]


@pytest.mark.parametrize(
    "work",
    [
        *TEN[:-1],
        dlight_kernels.matmul(128, "float16"),  # the same schedule as the last, with an eighth of the work
        dlight_kernels.softmax(3, 100),
        dlight_kernels.row_sum(3, 24),
        dlight_kernels.rms_norm(3, 1000),
    ],
    ids=lambda work: work.name,
)
def test_dlight_kernels_in_the_simulator(work):
    inputs = work.inputs(np)
    wanted = work.reference(*inputs)
    got = np.zeros(wanted.shape, inputs[0].dtype)
    ma.simulate(work.func, TARGET, *inputs, got, options=DLIGHT)
    assert np.linalg.norm(got - wanted) < 1e-2 * np.linalg.norm(wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("work", TEN, ids=lambda work: work.name)
def test_dlight_kernels_on_the_gpu(work):
    ma.check(
        work.func,
        TARGET,
        *work.inputs(np),
        reference=work.reference,
        tolerance=work.tolerance,
        options=DLIGHT,
    )


def relax_model():
    builder = relax.BlockBuilder()
    x, w = (relax.Var(name, relax.TensorType((128, 128), "float32")) for name in "xw")
    with builder.function("main", [x, w]):
        with builder.dataflow():
            result = builder.emit_output(relax.op.nn.softmax(relax.op.matmul(x, w)))
        builder.emit_func_output(result)
    return builder.get()


def test_relax_through_both_entry_points():
    source = driver.cuda_source(tvm.compile(relax_model(), TARGET, tir_pipeline="memaccess"))
    ours = cuda(relax_model(), rules=False, dependent_launch=False)  # It renames Relax's buffers.
    assert re.sub(r"\w+_ptr", "buffer", source) == re.sub(r"\w+_ptr", "buffer", ours)
    assert barriers(source)[0] < barriers(stock_cuda(relax_model()))[0]
    assert ma.explain(relax_model(), TARGET).functions == ("matmul", "softmax")


def test_options_reach_the_functions_that_relax_generates():
    assert barriers(cuda(relax_model(), rules=False, barriers=False, pipelines=False)) == barriers(
        stock_cuda(relax_model())
    )


@pytest.mark.anywhere
def test_relax_gives_the_right_values():
    def reference(x, w):
        e = np.exp(x @ w)
        return e / e.sum(1, keepdims=True)

    args = np.random.default_rng(0).random((2, 128, 128), np.float32) / 4
    ma.check(relax_model(), TARGET, *args, reference=reference)


@pytest.mark.gpu
def test_relax_can_be_timed():
    args = np.random.default_rng(0).random((2, 128, 128), np.float32)
    assert ma.benchmark(relax_model(), TARGET, *args, rounds=2).ours.micros > 0


def test_options_travel_as_an_attribute():
    func = ma.Options(shuffles=False).attach(kernel(EXCHANGE))
    for stored in (func, parse(func.script()), tvm.IRModule({"main": func})):
        assert barriers(driver.cuda_source(tvm.compile(stored, TARGET, tir_pipeline="memaccess"))) == (0, 1)


def test_the_module_is_left_as_it_was():
    mod = tvm.IRModule({"main": TEN[1].func})
    before = mod.script()
    ma.compile(mod, TARGET, options=ma.Options(strict=True))
    ma.explain(mod, TARGET)
    assert mod.script() == before


def test_stock_compilation_is_unchanged_by_the_import():
    assert barriers(driver.cuda_source(tvm.compile(kernel(EXCHANGE), TARGET))) == (1, 0)


@pytest.mark.parametrize(
    "config",
    [{}, {"tirx.use_async_copy": True, "tirx.disable_cse_tir": True, "tirx.disable_storage_rewrite": True},
     {"tirx.instrument_bound_checkers": True, "tirx.instrument_lwp": True, "tirx.s_tir.ldg32": True}],
)  # fmt: skip
def test_the_stock_passes_run_in_the_installed_order(config):
    def passes_of(pipeline):
        mod = bound(as_module(kernel("B[b, t] = A[b, t]"), None), TARGET)
        names = []

        @tvm.instrument.pass_instrument
        class Recorder:
            def run_before_pass(self, mod, info):
                names.append(info.name)

        with tvm.transform.PassContext(config=config, instruments=[Recorder()]):
            pipeline(mod)
        return [name for name in names if name.startswith(("tirx.", "s_tir."))]

    stock = passes_of(lambda mod: tvm.tirx.get_tir_pipeline("s_tir")[0](mod))
    first = stock.index("s_tir.ThreadSync")
    ours = passes_of(lambda mod: lower(mod, last=order.identifiers))
    ours.remove("tirx.backend.cuda.LowerIket")  # which only the default style's pipeline has
    assert ours == stock[:first] + stock[first + 2 :]


def test_other_targets_are_lowered_as_stock():
    mod = bound(as_module(kernel(EXCHANGE, noalias=False), None), tvm.target.Target("opencl"))
    ours, stock = (tvm.tirx.get_tir_pipeline(name)[0](mod).script() for name in ("memaccess", "s_tir"))
    assert ours == stock


def test_a_failure_in_our_passes_falls_back_to_stock(monkeypatch):
    def broken(kernel, storage, registers):
        if storage.name == "Fragile":
            raise ZeroDivisionError("planted")
        return plan(kernel, storage, registers)

    plan = shuffles.plan_exchange
    monkeypatch.setattr(shuffles, "plan_exchange", broken)
    fragile = parse(kernel(EXCHANGE).script().replace("S = ", "Fragile = ").replace("S[", "Fragile["))
    mod = tvm.IRModule(
        {name: f.with_attr("global_symbol", name) for name, f in [("a", fragile), ("b", kernel(EXCHANGE))]}
    )
    with pytest.warns(ma.MemaccessWarning, match="a: kernel: .*lowered as stock.*planted"):
        source = cuda(mod)
    assert (barriers(source), source.count("= __shfl_sync")) == ((1, 0), 1)


def test_a_function_with_two_kernels():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "int32"), B: T.Buffer((64,), "int32")):
    for t in T.thread_binding(64, "threadIdx.x"):
        S = T.alloc_buffer((64,), "int32", scope="shared")
        S[t] = A[t]
        B[t] = S[t ^ 1]
    for t in T.thread_binding(64, "threadIdx.x"):
        S = T.alloc_buffer((64,), "int32", scope="shared")
        S[t] = B[t]
        A[t] = S[63 - t]
""")
    source = cuda(func)
    assert (barriers(source), source.count("= __shfl_sync"), "__restrict__" in source) == ((1, 0), 1, False)


def test_the_report_as_text_and_json():
    report = ma.explain(warp_exchange().func, TARGET)
    assert str(report).startswith("main:\n  + shuffle  S: its values stay in a warp")
    data = json.loads(report.to_json())
    assert data["version"] == 1
    assert [(d["lever"], d["subject"], d["applied"], d["code"]) for d in data["decisions"]] == [
        ("shuffle", "S", True, "shuffled"),
        ("remap", "threads", False, "cooperates"),
        ("remap", "blocks", False, "unprofitable"),
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ma.compile("kernel", TARGET), "Expected a PrimFunc or an IRModule"),
        (lambda: ma.compile(tvm.s_tir.Schedule(TEN[0].func), TARGET), "Pass sch.mod"),
        (lambda: ma.explain(TEN[0].func, "cuda -arch=sm_90"), "Cannot use 'cuda -arch=sm_90' as a target"),
        (lambda: ma.compile(TEN[0].func, TARGET, options={"strict": True}), "must be an ma.Options"),
        (lambda: ma.Options(shuffles="no"), "shuffles must be True or False"),
        (lambda: ma.Device(sm_count=0, l2_bytes=1, shared_bytes_per_sm=1), "sm_count must be a positive"),
        (lambda: ma.compile(TEN[0].func.with_attr("memaccess.options", '{"version": 9}'), TARGET), "a newer"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ma.MemaccessError, match=message):
        call()


@pytest.mark.anywhere
def test_subnormal_numbers_are_kept():
    x, tiny = te.placeholder((8,)), np.full(8, 1e-39, "float32")
    func = te.create_prim_func([x, te.compute((8,), lambda i: x[i] * 2)])
    ma.check(func, TARGET, tiny, reference=lambda _: 2 * tiny)
    assert ".ftz" not in ptx(func)
    assert not ma.simulate(func, TARGET, tiny, stock=True).any()


@pytest.mark.anywhere
def test_any_names_give_valid_cuda():
    x = te.placeholder((8,), name="class")
    func = te.create_prim_func([x, te.compute((8,), lambda this: x[this] * 2, name="new")])
    names = "<lambda>", "a-b", "a_b", "größe", "1st"
    mod = tvm.IRModule({name: func.with_attr("global_symbol", name) for name in names})
    assert driver.cuda_source(ma.compile(mod, TARGET)).count("__global__") == 2 * len(names)
    ma.check(mod, TARGET, np.ones(8, "float32"), reference=lambda a: 2 * a, function="a-b")
    assert ma.explain(mod, TARGET).diff("<lambda>")
