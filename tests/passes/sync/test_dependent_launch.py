"""A kernel of a Relax function may start while the one before it drains."""

import re

import numpy as np
import pytest
from tvm import ir, relax, tirx

import tvm_memaccess as ma
from tests.support.compiled import cuda, parse, ptx
from tests.support.hopper import HOPPER, TWO_SMS, assert_close, draws, graph_of, kernels_of, result_of
from tests.support.tensors import graph
from tvm_memaccess.build import driver
from tvm_memaccess.build.kernel import Goal
from tvm_memaccess.core.decisions import DEPENDENT
from tvm_memaccess.ir import ops
from tvm_memaccess.ir.build import mapped
from tvm_memaccess.ir.nodes import is_kernel, name_of, nodes_in, prim_funcs
from tvm_memaccess.runtime.relax import run_relax
from tvm_memaccess.runtime.simulate import final_form
from tvm_memaccess.simulator.function import Simulator

WAIT, FLAG = "griddepcontrol.wait", "tirx.use_programtic_dependent_launch"


def softmax(x):
    return (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


def two_layers(x, u, v):
    return relax.op.linear(relax.op.linear(x, u), v)


# name: (the function, NumPy's, dtype, the shapes of the inputs)
MODELS = {
    "products with a vector": (two_layers, lambda x, u, v: x @ u.T @ v.T, "float16", [(1, 512), (256, 512), (64, 256)]),
    "wgmma": (two_layers, lambda x, u, v: x @ u.T @ v.T, "float16", [(64, 64), (64, 64), (32, 64)]),
    "a function with two kernels": (lambda x: relax.op.nn.softmax(relax.op.sum(x, 0)), lambda x: softmax(x.sum(0)), "float32", [(2048, 32)]),
    "dlight's schedule": (lambda x: relax.op.nn.softmax(relax.op.nn.softmax(x), 0), lambda x: softmax(softmax(x).T).T, "float32", [(8, 100)]),
}  # fmt: skip


def model(name):
    body, _, dtype, shapes = MODELS[name]
    return graph_of(body, arrays := draws(dtype, *shapes)), arrays


def lowered(mod):
    """The module for the virtual machine, and its functions for the simulator."""
    options = ma.Options(device=TWO_SMS)
    mod, builts = driver.build_for_the_machine(mod, Goal(HOPPER, is_simulated=True), options)
    return mod, final_form(builts)


@pytest.mark.anywhere
@pytest.mark.parametrize("name", MODELS)
def test_results_are_right(name):
    mod, arrays = model(name)
    assert_close(result_of(mod, arrays), MODELS[name][1](*(array.astype("f8") for array in arrays)))


@pytest.mark.parametrize("name", MODELS)
def test_each_kernel_waits_before_it_stores_or_copies_and_nothing_is_nc(name):
    text = ptx(model(name)[0], "sm_90a", device=TWO_SMS)
    kernels = text.split(".entry")[1:]
    assert len(kernels) > 1
    for kernel in kernels:
        before, after = kernel.split(WAIT)
        assert not re.search(r"\b(st|atom|red)\.\S*global|cp\.async\.(?!bulk\.prefetch)", before)
        assert "griddepcontrol.launch_dependents" in after
    assert ".nc" not in text


@pytest.mark.parametrize("name", MODELS)
def test_each_kernel_is_launched_with_the_flag(name):
    kernels = [func for _, func in prim_funcs(lowered(model(name)[0])[1]) if is_kernel(func)]
    assert [FLAG in func.attrs["tirx.kernel_launch_params"] for func in kernels] == [True] * len(kernels)
    assert len(kernels) > 1


def early(mod):
    decisions = ma.explain(mod, HOPPER).decisions
    return {(each.function, each.subject) for each in decisions if each.code == "early"}


def test_the_first_kernel_prefetches_its_weights_and_the_next_loads_them():
    mod = model("products with a vector")[0]
    starts = (source.split("ma_griddep")[0] for source in kernels_of(mod).values())
    prefetched = [re.findall(r"ma_prefetch_bytes_\d+\(\(&\((\w+)_ptr", start) for start in starts]
    assert sorted(prefetched) == [[], ["input1", "input0"]]
    assert [subject for _, subject in early(mod)] == ["input0"]


def test_nothing_is_loaded_early_after_a_kernel_that_may_not_launch():
    def body(x, w, v, rows):
        first = relax.BlockBuilder.current().emit(relax.op.nn.softmax(rows))
        return first, relax.op.linear(x, w) + v

    shapes = (1, 512), (256, 512), (256,)
    for count, is_early in (5, True), (ir.Var("n", "int64"), False):
        assert bool(early(graph(body, *((shape, "float16") for shape in (*shapes, (count, 64)))))) == is_early


def test_the_simulator_reports_an_early_load_of_an_earlier_result(monkeypatch):
    monkeypatch.setenv("TVM_MEMACCESS_CACHE", "off")
    monkeypatch.setattr("tvm_memaccess.graph.launches._given", lambda func: set(nodes_in(func, ir.Var)))
    with pytest.raises(ma.RaceError, match="comes before the wait"):
        result_of(*model("products with a vector"))


def test_a_small_weight_is_prefetched_whole_in_a_grid_of_any_size():
    def body(x, gain):
        return relax.op.nn.softmax(relax.op.nn.rms_norm(x, gain), 0)

    mod = graph(body, ((ir.Var("rows", "int64"), 256), "float32"), ((256,), "float32"))
    assert "ma_prefetch_bytes_1024((&(input1_ptr[0])))" in cuda(mod, "sm_90a")


@pytest.mark.parametrize(
    ("arch", "options"), [("sm_80", {}), ("sm_90a", {"dependent_launch": False}), ("sm_90a", {"safe": True})]
)
def test_launches_are_ordinary_on_older_targets_or_on_request(arch, options):
    assert "griddepcontrol" not in cuda(model("products with a vector")[0], arch, **options)


def test_a_lone_call_is_ordinary():
    assert "griddepcontrol" not in cuda(graph_of(relax.op.exp, draws("float32", (64,))), "sm_90a")


def simulate_changed(name, change):
    """Runs the model with `change` applied to each kernel."""
    mod, arrays = model(name)
    machine, final = lowered(mod)
    for key, func in prim_funcs(final):
        final[key] = change(func) if is_kernel(func) else func
    return run_relax(machine, "main", Simulator(final), arrays)


def without_waits(func):
    return mapped(func, (ir.Call, lambda call: tirx.const(0) if name_of(call) == ops.GRID_WAIT else call))


@pytest.mark.parametrize("name", MODELS)
def test_the_simulator_reports_an_access_before_the_wait(name):
    with pytest.raises(ma.RaceError, match=r"comes before the wait for .*, which may still write it"):
        simulate_changed(name, without_waits)


def test_an_ordinary_launch_needs_no_wait():
    def ordinary(func):
        tags = [tag for tag in func.attrs["tirx.kernel_launch_params"] if tag != FLAG]
        return without_waits(func).with_attr("tirx.kernel_launch_params", tags)

    simulate_changed("products with a vector", ordinary)


def test_the_simulator_reports_a_restricted_pointer_to_an_earlier_result():
    with pytest.raises(ma.SimulationError, match=r"a \.nc load may move above the wait") as caught:
        simulate_changed("products with a vector", lambda func: func.with_attr("tirx.noalias", True))
    assert caught.value.kind == "stale-read"


def marked(outside="T.evaluate(0)", value="A[b, t]"):
    return parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((2, 512), "float32"), B: T.Buffer((2, 512), "float32")):
    T.func_attr({{"tirx.noalias": True, "{DEPENDENT}": [0]}})
    for b in T.thread_binding(2, "blockIdx.x"):
        {outside}
        for t in T.thread_binding(512, "threadIdx.x"):
            B[b, t] = {value}
""")


def test_the_wait_comes_before_a_load_between_the_bindings():
    before, after = ptx(marked("first: T.let[T.float32] = A[b, 0]", "A[b, t] + first")).split(WAIT)
    assert "ld.global" not in before and "ld.global" in after


@pytest.mark.parametrize(
    "value", ["ma.load(A[b, t], ma.Policy(nc=True))", 'T.cuda.ldg(T.address_of(A[b, t]), "float32")']
)
def test_a_kernel_that_asks_for_nc_is_launched_as_usual(value):
    text = ptx(marked(value=value))
    assert ".nc" in text and WAIT not in text


def test_a_block_may_have_any_number_of_threads():
    func = parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((4, 8), "float32"), B: T.Buffer((32,), "float32"), n: T.int32):
    T.func_attr({{"tirx.noalias": True, "{DEPENDENT}": [0]}})
    for t in T.thread_binding(n, "threadIdx.x"):
        B[t] = A[t // 8, t % 8]
""")
    assert "cp.async.bulk.prefetch" in ptx(func).split(WAIT)[0]


@pytest.mark.parametrize(("rows", "share"), [(100, 1), (200, 2), (500, 4), (5000, 8)])
def test_an_sm_holds_only_its_share_of_a_small_grid(rows, share):
    mod = graph(lambda x: relax.op.nn.softmax(relax.op.cumsum(x, 0)), ((rows, 2048), "float32"))
    (kernel,) = (each for each in ma.explain(mod, HOPPER).kernels if "softmax" in each.name)
    assert (kernel.blocks, kernel.resources.blocks_per_sm) == (rows, share)


def few_tokens():
    """Two products by wgmma, of which the second follows a kernel of ours."""
    arrays = [x / 4 for x in draws("float16", (16, 256), (320, 256), (256, 320))]
    return graph_of(two_layers, arrays), arrays


def test_a_ring_fills_with_weights_before_the_wait():
    mod, (x, u, v) = few_tokens()
    report = ma.explain(mod, HOPPER, options=ma.Options(device=TWO_SMS))
    assert sum(each.code == "early" for each in report.decisions) == 1
    assert sum(each.code == "ring" for each in report.decisions) >= 4
    assert_close(result_of(mod, [x, u, v]), x.astype("f8") @ u.T @ v.T)


def test_the_simulator_reports_a_ring_that_fills_early_with_a_result(monkeypatch):
    monkeypatch.setenv("TVM_MEMACCESS_CACHE", "off")
    monkeypatch.setattr("tvm_memaccess.graph.launches._given", lambda func: set(nodes_in(func, ir.Var)))
    arrays = draws("float16", (16, 64), (256, 64), (64, 64))
    mod = graph_of(lambda x, u, v: relax.op.linear(x, relax.op.linear(u, v)), arrays)
    with pytest.raises(ma.RaceError, match="comes before the wait"):
        result_of(mod, arrays)


def test_only_a_functions_later_kernels_let_the_next_start_at_once():
    kernels = kernels_of(model("a function with two kernels")[0]).values()
    starts = [re.search(r"ma_griddepcontrol_(\w+)", source)[1] for source in kernels]
    assert sorted(starts) == ["launch_dependents", *["wait"] * (len(starts) - 1)]


def test_large_weights_leave_l2_first():
    def streamed(rows):
        mod = graph(two_layers, *((shape, "float16") for shape in ((1, 2048), (2048, 2048), (rows, 2048))))
        return sum(each.code == "protects-reuse" for each in ma.explain(mod, HOPPER).decisions)

    assert (streamed(4096), streamed(64)) == (2, 1)
