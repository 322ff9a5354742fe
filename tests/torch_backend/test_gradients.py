"""Graphs that need gradients are compiled, forward and backward."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tvm_memaccess as ma

from .support import compiled, no_default_device, parts_of

pytestmark = pytest.mark.anywhere


def trains_alike(model, *inputs, tolerance=1e-4, **how):
    """Compares the result, the gradients and the buffers. Returns the backward graph's operators in PyTorch."""
    twin, results = copy.deepcopy(model), []
    run = compiled(model, **how)
    for each, own in (run, model), (twin, twin):
        with torch.enable_grad(), no_default_device():
            y = each(*inputs)
            weights = torch.arange(y.numel()).view(y.shape).sin().to(y)
            results.append([y, torch.autograd.grad(y, own.parameters(), weights), list(own.buffers())])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    forward, backward = parts_of(run)
    assert (forward.kind, backward.kind) == ("forward", "backward")
    assert forward.kernels and backward.kernels and not forward.fallbacks
    return {each.operator for each in backward.fallbacks}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_backward_graph_is_ours(dynamic):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32))
    assert not trains_alike(model, torch.randn(3, 5, 16), dynamic=dynamic)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8, padding_idx=0)

    def forward(self, ids):
        return F.cross_entropy(self.table(ids) @ self.table.weight.T, ids.flip(0), ignore_index=3)


def test_an_embedding_and_a_cross_entropy():
    assert not trains_alike(Classifier(), torch.arange(12) % 5)


def test_batch_norm_updates_its_statistics_and_pools_have_gradients():
    pools = nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AdaptiveAvgPool2d(2)
    with (
        pytest.warns(ma.MemaccessWarning, match="convolution_backward"),
        torch.backends.cudnn.flags(True, allow_tf32=False),
    ):
        theirs = trains_alike(
            nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), *pools), torch.randn(3, 2, 13, 13)
        )
    assert theirs == {"aten.convolution_backward"}


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 3 * 64)

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return (
            F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2).flatten(2)
        )


@pytest.mark.parametrize(
    ("dtype", "is_masked"), [(torch.float32, True), (torch.float16, False), (torch.float16, True)]
)
def test_attention_gives_pytorchs_backward_operator_its_logarithms(dtype, is_masked):
    mask = [(torch.rand(2, 1, 70, 70) < 0.7)] if is_masked else []
    with pytest.warns(ma.MemaccessWarning, match="attention.*backward"):
        tolerance = 1e-4 if dtype == torch.float32 else 2e-2
        theirs = trains_alike(
            Attending().to(dtype), torch.randn(2, 70, 16, dtype=dtype), *mask, tolerance=tolerance
        )
    assert len(theirs) == 1


def test_a_result_may_be_changed_in_place_before_the_backward_pass():
    x = torch.randn(2, 3, 4, requires_grad=True)
    with torch.enable_grad():
        compiled(lambda x: x @ x.new_ones(4, 5))(x).mul_(2).sum().backward()
    assert (x.grad == 10).all()


def test_a_graph_may_turn_gradients_off_or_on():
    def double(x):
        torch.set_grad_enabled(False)
        return x * 2

    def forces(x):
        with torch.enable_grad():
            y = x.detach().requires_grad_()
            return torch.autograd.grad((y * y).sum(), y)[0]

    def energy(x):
        with torch.enable_grad():
            return (x * x).sum(), x.detach()

    x, modes = torch.randn(4, requires_grad=True), []
    for run in compiled(double), torch.compile(double, backend="aot_eager"):  # Dynamo 2.11 restores the mode.
        with torch.enable_grad():
            modes.append((run(x).requires_grad, torch.is_grad_enabled()))
    assert modes[0] == modes[1]
    torch.testing.assert_close(compiled(forces)(x), 2 * x)
    assert [y.requires_grad for y in compiled(energy)(x)] == [True, False]
