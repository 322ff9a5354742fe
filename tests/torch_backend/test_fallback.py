"""An operator that we lack runs in PyTorch, and the rest of its graph is still ours."""

import json

import pytest
import torch

import tvm_memaccess as ma
from tvm_memaccess.torch_backend import compiling, devices
from tvm_memaccess.torch_backend.backend import backend

from .support import agrees, compiled, finished, kernel_names, parts_of


def spectrum(x):
    y = torch.fft.rfft(x * 2).real
    return torch.special.airy_ai(y).softmax(-1)


@pytest.mark.anywhere
def test_one_warning_names_each_operator_and_its_line():
    run, x = compiled(spectrum), torch.randn(3, 8)
    with pytest.warns(ma.MemaccessWarning) as caught:
        results = [run(x) for _ in range(2)]
    torch.testing.assert_close(results[1], spectrum(x))
    (message,) = (str(each.message) for each in caught if each.category is ma.MemaccessWarning)
    first = spectrum.__code__.co_firstlineno
    assert f"aten._fft_r2c at {__file__}:{first + 1}" in message
    assert f"aten.special_airy_ai at {__file__}:{first + 2}" in message
    assert kernel_names(run) == ["mul", "softmax"]


def test_strict_makes_that_an_error():
    run = compiled(spectrum, strict=True)
    for _ in range(2):
        with pytest.raises(ma.MemaccessError, match=r"(?s)aten\._fft_r2c.*strict"):
            run(torch.randn(3, 8))


@torch.library.custom_op("memaccess_tests::transposed", mutates_args=())
def transposed(x: torch.Tensor) -> torch.Tensor:
    return x.T.clone()


@transposed.register_fake
def _(x):
    return x.T.contiguous()  # Its real result has other strides.


@torch.library.custom_op("memaccess_tests::append", mutates_args=["cache"])
def append(cache: torch.Tensor, row: torch.Tensor) -> None:
    append.addresses.append(cache.data_ptr())
    cache[-1] = row


@pytest.mark.anywhere
def test_a_custom_operator_gives_no_warning_and_may_return_any_strides():
    run = agrees(lambda x: transposed(x + 1).cumsum(1), torch.randn(3, 5))
    assert [each.operator for each in parts_of(run)[0].fallbacks] == ["memaccess_tests.transposed"]


@pytest.mark.anywhere
def test_a_custom_operator_updates_the_callers_own_tensor():
    def step(cache, x):
        append(cache, x * 2)
        return cache.sum(0)

    append.addresses = []
    agrees(step, cache := torch.randn(4, 8), torch.randn(8))
    assert append.addresses[0] == cache.data_ptr()


@pytest.mark.anywhere
def test_random_numbers_are_those_of_eager_pytorch():
    def noisy(x):
        return (x * 2 + torch.randn_like(x)).relu() * torch.rand(8, device=x.device)

    x, results = torch.randn(4, 8), []
    with pytest.warns(ma.MemaccessWarning, match="randn_like"):
        for run in (compiled(noisy), noisy):
            torch.manual_seed(1)
            results.append([run(x), run(x)])
    torch.testing.assert_close(*results)


@pytest.mark.anywhere
def test_sizes_may_depend_on_data_and_be_zero():
    def function(x):
        kept = x[x > 0] * 2
        return kept, kept.sum() + 1

    run = compiled(function, fullgraph=True)
    with pytest.warns(ma.MemaccessWarning, match="aten.index"):
        for x in torch.randn(9), -torch.ones(9), torch.eye(9)[0]:
            torch.testing.assert_close(run(x), function(x))


COLLECTIVES = """
import json, sys, warnings, torch, torch.distributed as dist
import tvm_memaccess as ma
from tvm_memaccess.torch_backend.backend import backend

def step(x):
    y = x * 2
    dist.all_reduce(y)
    return y.relu() + 1

def work(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    run = torch.compile(step, backend=backend, options={"simulate": True}, fullgraph=True)
    with warnings.catch_warnings(record=True) as caught:
        result = run(torch.tensor([1.0, -4.0]) * (rank + 1)).tolist()
    (part,) = ma.explain(run).graphs[0].compiles[0].parts
    print(json.dumps([result, part.segments, "all_reduce" in str([each.message for each in caught])]) + "\\n", end="")
    dist.destroy_process_group()

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_collectives_run_between_our_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = finished(tmp_path, COLLECTIVES, str(tmp_path / "store"))
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[[")]
    assert lines == [[[7, 1], 2, True]] * 2, done.stderr[-2000:]


@pytest.mark.anywhere
def test_a_graph_that_fails_to_build_runs_in_pytorch(monkeypatch):
    def failing(*_):
        raise ValueError("no kernels today")

    monkeypatch.setattr(compiling, "_library", failing)
    with pytest.warns(ma.MemaccessWarning, match="runs in PyTorch instead. ValueError: no kernels today"):
        agrees(lambda x: x.add_(1) * torch.arange(4, device=x.device).cumsum(0), torch.randn(4))


def test_tensors_on_the_cpu_run_in_pytorch_unless_simulated():
    with pytest.warns(ma.MemaccessWarning, match="None of its tensors is on a GPU"):
        assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2


def test_a_driver_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "driver_version", lambda: 12040)
    with pytest.raises(ma.MemaccessError, match=r"supports CUDA 12\.4.*driver 580"):
        devices.card_of(torch.device("cuda", 0))


@pytest.mark.gpu
def test_with_such_a_driver_a_graph_runs_in_pytorch(monkeypatch):
    monkeypatch.setattr(devices, "driver_version", lambda: 12040)
    with pytest.warns(ma.MemaccessWarning, match="driver"):
        agrees(lambda x: x + 1, torch.ones(4))


@pytest.mark.gpu
def test_tensors_may_be_on_both_devices():
    def mixed(x, number, row):
        return x * number + (row * 2).to(x.device)

    with pytest.warns(ma.MemaccessWarning, match="not on cuda:0"):
        run = agrees(mixed, torch.randn(3, 4), torch.tensor(3, device="cpu"), torch.randn(4, device="cpu"))
    assert kernel_names(run)
