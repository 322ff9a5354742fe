"""What the planner does with PyTorch's graphs: scatters, gradients, and memory."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tvm_memaccess.torch_backend.calls import Call

from .support import agrees, compiled, kernel_names, parts_of

pytestmark = pytest.mark.anywhere
HALF = {"rtol": 1e-2, "atol": 1e-2}


@pytest.fixture
def arenas(monkeypatch):
    """The bytes that each native call takes for its intermediate tensors."""
    sizes, allocate = [], Call.new_memory
    monkeypatch.setattr(
        Call, "new_memory", lambda c, sized: sizes.append(sized.arena_bytes) or allocate(c, sized)
    )
    return sizes


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_messages_are_computed_by_the_scatter_that_adds_them(reduce, arenas):
    def passed(x, sources, targets, weights):
        messages = torch.tanh(x[sources] - x[targets]) * weights[:, None]
        return x.scatter_reduce(0, targets[:, None].expand_as(messages), messages, reduce)

    agrees(passed, torch.randn(10, 8), *torch.randint(10, (2, 300)), torch.rand(300), rtol=1e-4, atol=1e-4)
    assert arenas[0] < 300 * 8 * 4


def test_a_scatter_reads_the_old_values_of_the_tensor_that_it_updates():
    def passed(x, sources, targets):
        x.index_add_(0, targets, x[sources] * 2)

    agrees(passed, torch.randn(10, 8), *torch.randint(10, (2, 300)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_bag_of_embeddings_stores_no_gathered_rows(mode, arenas):
    agrees(nn.EmbeddingBag(20, 32, mode=mode), torch.randint(20, (200,)), torch.tensor([0, 7, 7, 150]))
    assert arenas[0] < 200 * 32 * 4


def test_the_loss_of_a_linear_layer_holds_no_logits_in_float32(arenas):
    def loss(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels)

    x, w = (torch.randn(n, 16).div(4).half().requires_grad_() for n in (64, 512))
    labels, run, saved = torch.randint(512, (64,)), compiled(loss), []
    with torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            ours = run(x, w, labels)
        gradients = [torch.autograd.grad(each, (x, w)) for each in (ours, loss(x, w, labels))]
    torch.testing.assert_close(*gradients, **HALF)
    assert max(*saved, *arenas) < 64 * 512 * 4


def test_the_gradients_of_a_gated_layer():
    def layer(x, up, gate):
        return F.silu(x @ gate) * (x @ up)

    inputs = [torch.randn(shape).div(2).half().requires_grad_() for shape in ((24, 32), (32, 40), (32, 40))]
    with torch.enable_grad():
        gradients = [torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled(layer), layer)]
    torch.testing.assert_close(*gradients, rtol=2e-2, atol=2e-2)


def test_a_chain_of_layers_reuses_its_memory_and_borrows_its_result(arenas):
    def chain(x):
        for axis in 0, 1, 0, 1, 0, 1:
            x = x.softmax(axis).cumsum(1 - axis)
        return x

    run = agrees(chain, x := torch.randn(32, 64), rtol=1e-4, atol=1e-4)
    assert sum(kernel.calls for kernel in parts_of(run)[0].kernels) > 4 and arenas[0] <= 2 * x.nbytes


def test_constant_masks_that_depend_on_each_other():
    def masked(x):
        lower = torch.ones(12, 12, dtype=torch.bool).tril()
        return x.masked_fill(lower, 0) + x.masked_fill(~lower[None], 1) + x * lower.t()

    assert len(kernel_names(agrees(masked, torch.randn(12, 12)))) == 1
