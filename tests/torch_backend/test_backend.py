"""The back end as a part of PyTorch: modes, threads, streams, packaging, and what `ma.explain` says of it."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from torch import nn

import tvm_memaccess as ma
from tvm_memaccess.torch_backend import devices
from tvm_memaccess.torch_backend.backend import backend

from .support import compiled, is_simulated, kernel_names


def in_mode(function, mode):
    """`torch.compile` takes a mode or options, but not both."""
    options = {"simulate": is_simulated()}
    return torch.compile(function, backend=lambda *args: backend(*args, mode=mode, options=options))


@pytest.mark.anywhere
def test_pytorchs_modes_are_accepted():
    for mode in torch._inductor.list_mode_options():
        assert in_mode(lambda x: x + 1, mode)(torch.ones(1)) == 2


@pytest.mark.parametrize(
    ("how", "words"),
    [({"mode": "fastest"}, "no mode 'fastest'"), ({"options": {"fast": 1}}, "no option 'fast'")],
)
def test_other_settings_are_refused(how, words):
    with pytest.raises(RuntimeError, match=words):
        torch.compile(lambda x: x + 1, backend=backend, **how)(torch.ones(1))


@pytest.mark.anywhere
def test_threads_may_compile_and_call_at_once():
    model, device = compiled(lambda x: x.softmax(0) * 2 + x.sum()), torch.empty(0).device

    def serve(size):
        x = torch.randn(size, device=device)
        return all(torch.allclose(model(x), x.softmax(0) * 2 + x.sum(), atol=1e-5) for _ in range(3))

    # In PyTorch 2.11, Dynamo's settings and its flag for tracing are global, and threads race on them.
    settings = torch._dynamo.config.patch(automatic_dynamic_shapes=False, error_on_nested_fx_trace=False)
    with settings, ThreadPoolExecutor(4) as threads:
        assert all(threads.map(serve, [2, 3, 2, 3]))
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.compiler.is_compiling()


def test_the_torch_extra_admits_no_version_that_cannot_be_installed():
    """The wheels of torch 2.10 for Linux need cuda-bindings 12.9.4."""
    requirements = list(map(Requirement, metadata.requires("tvm-memaccess")))

    def admits(name, version):
        applying = (r for r in requirements if not r.marker or r.marker.evaluate({"extra": "torch"}))
        return all(version in r.specifier for r in applying if r.name == name)

    assert admits("torch", "2.11.0") and not admits("torch", "2.10.0")


class Broken(nn.Module):
    def forward(self, x):
        y = x.softmax(-1)
        torch._dynamo.graph_break()
        return torch.special.airy_ai(y)


def test_explain_lists_graphs_compiles_kernels_and_pytorchs_operators():
    run, other = compiled(Broken()), compiled(nn.Sequential(nn.Tanh()))
    with pytest.raises(ma.MemaccessError, match="run the result once"):
        ma.explain(run)
    with pytest.warns(ma.MemaccessWarning):
        for rows in (2, 3, 4):
            run(torch.randn(rows, 8))
    other(torch.randn(4))
    text, data = str(report := ma.explain(run)), json.loads(report.to_json())
    assert f"graph 1, forward at {__file__}:{Broken.forward.__code__.co_firstlineno}: 2 compiles" in text
    start = "compile 1, for (float32[2, 8])\n    inference: 1 kernel in 1 native call, about "
    assert start in text and " µs\n      1 x  softmax" in text
    assert f"PyTorch runs aten.special_airy_ai at {__file__}" in text
    assert [len(graph["compiles"]) for graph in data["graphs"]] == [2, 2]
    assert kernel_names(other) == ["tanh"]


def test_explain_finds_a_compiled_method_and_a_model_that_shares_anothers_code():
    gc.collect()  # Code that Dynamo has dropped is remembered until then.
    models = [nn.Sequential(nn.Tanh()) for _ in range(2)]
    for model in models:
        compiled(model)(torch.randn(4))
    third = nn.Sigmoid()
    third.forward = compiled(third.forward)
    third(torch.randn(4))
    assert [kernel_names(each) for each in (models[1], third, third.forward)] == [
        ["tanh"],
        ["sigmoid"],
        ["sigmoid"],
    ]


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.LayerNorm(64)).half()


@pytest.mark.gpu
def test_it_plans_for_the_card():
    card = torch.cuda.get_device_properties(0)
    assert devices.card_of(torch.device("cuda", 0))[1].sm_count == card.multi_processor_count


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_it_can_be_captured_in_a_cuda_graph(mode):
    run, x = in_mode(model := network(), mode), torch.randn(100, 64).half()
    run(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, model(x), rtol=4e-3, atol=4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 20_000])
def test_reduce_overhead_replays_graphs_and_keeps_earlier_results(rows):
    model, calls = network(), torch.zeros(())

    def step(x):
        calls.add_(1)
        return model(x)

    run, inputs = in_mode(step, "reduce-overhead"), [torch.randn(rows, 64).half() for _ in range(5)]
    torch.testing.assert_close([*map(run, inputs)], [*map(model, inputs)], rtol=4e-3, atol=4e-3)
    with torch.profiler.profile() as profiler:
        for _ in range(6):
            last = run(inputs[0]).clone()
    torch.testing.assert_close(last, model(inputs[0]), rtol=4e-3, atol=4e-3)
    assert calls == 11
    assert sum("GraphLaunch" in event.name for event in profiler.events()) >= 3


@pytest.mark.gpu
def test_a_result_may_be_recorded_on_another_stream():
    run, x, stream = compiled(lambda x: x + 1), torch.zeros(1 << 22), torch.cuda.Stream()
    y = run(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        late = run(y)
    y.record_stream(stream)
    del y
    run(x + 5)
    torch.cuda.synchronize()
    assert (late == 2).all()


@pytest.mark.gpu
def test_a_loop_of_calls_holds_one_result():
    run, x = compiled(lambda x: x.relu()), torch.randn(1 << 22)
    run(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(100):
        run(x)
    assert torch.cuda.max_memory_allocated() - before == x.nbytes
