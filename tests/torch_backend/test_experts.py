"""Mixtures of experts: routing, grouped matmuls and the weighted sum are all ours."""

import pytest
import torch
from torch.nn import functional as F

import tvm_memaccess as ma
from tvm_memaccess.core.arch import cuda_target

from .support import compiled, compiles_of, parts_of

pytestmark = pytest.mark.anywhere
CLOSE = {"rtol": 2e-2, "atol": 2e-2}


def by_loops(x, w, ends):
    starts = [0, *ends.tolist()]
    return torch.cat(
        [x[a:b].float() @ each.float() for a, b, each in zip(starts, starts[1:], w, strict=False)]
    ).to(x.dtype)


def operands(counts, k, n, is_turned=True):
    x = torch.randn(sum(counts), k).bfloat16()
    w = torch.randn(len(counts), *((n, k) if is_turned else (k, n))).div(k**0.5).bfloat16()
    return x, w.mT if is_turned else w, torch.tensor(counts).cumsum(0).int()


def schedules(run):
    return " ".join(kernel.schedule for part in parts_of(run) for kernel in part.kernels)


@pytest.mark.parametrize("options", [{}, {"pipelines": False}])
@pytest.mark.parametrize(
    ("counts", "k", "n", "is_turned"),
    [([70, 0, 131, 55], 72, 80, True), ([0, 3, 0, 0, 9, 1], 128, 136, False), ([5, 4, 7], 1024, 64, True)],
)
def test_one_kernel_serves_empty_and_overfull_segments(counts, k, n, is_turned, options):
    x, w, ends = operands(counts, k, n, is_turned)
    run = compiled(lambda x, w, ends: torch._grouped_mm(x, w, ends), options=options)
    for each in ends, torch.full_like(ends, len(x)), F.pad(ends[-1:], (len(counts) - 1, 0)):
        torch.testing.assert_close(run(x, w, each), by_loops(x, w, each), **CLOSE)
    assert "matmul rule" in schedules(run) and len(compiles_of(run)) == 1


def test_an_expert_with_no_rows_is_not_read():
    for counts in [1, 0, 1], [20, 0, 30]:
        x, w, ends = operands(counts, 64, 32)
        wanted = by_loops(x, w, ends)
        w[1] = float("nan")
        run = compiled(lambda *xs: torch._grouped_mm(*xs), dynamic=False)
        torch.testing.assert_close(run(x, w, ends), wanted, **CLOSE)


def test_ends_that_make_no_sense_touch_nothing_outside():
    x, w, _ = operands([20, 10, 30, 4], 64, 32)
    got = compiled(lambda *xs: torch._grouped_mm(*xs))(x, w, torch.tensor([30, -5, 1 << 30, 2]).int())
    torch.testing.assert_close(got, by_loops(x, w, torch.tensor([30, 30, 64, 64])), **CLOSE)


def test_a_gated_pair_of_gathered_rows_whose_number_varies():
    def layer(product, x, order, w, ends):
        gate, up = product(x[order], w, ends).chunk(2, -1)
        return F.silu(gate) * up

    run = compiled(lambda *xs: layer(torch._grouped_mm, *xs))
    for counts in [30, 0, 11], [1, 150, 2], [0, 2, 1]:
        x, w, ends = operands(counts, 64, 128)
        torch._dynamo.mark_dynamic(x, 0), torch._dynamo.mark_dynamic(order := torch.randperm(len(x)), 0)
        torch.testing.assert_close(run(x, order, w, ends), layer(by_loops, x, order, w, ends), **CLOSE)
    assert len(compiles_of(run)) == 1


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_many_choices_of_experts_are_sorted_stably(is_dynamic):
    def routed(scores):
        return scores.topk(3).indices.reshape(-1).sort(stable=True)

    run = compiled(routed)
    scores = torch.randn(100, 7)
    scores[:, 2] = -9
    if is_dynamic:
        torch._dynamo.mark_dynamic(scores, 0)
    torch.testing.assert_close(tuple(run(scores)), tuple(routed(scores)))


@pytest.mark.parametrize(("dtype", "length"), [(torch.bfloat16, 136), (torch.bfloat16, 1), (torch.half, 12)])
def test_an_unmodified_mixtral_leaves_nothing_to_pytorch(dtype, length):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(**sizes, num_local_experts=4, experts_implementation="grouped_mm")
    block = transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config).to(dtype).eval()
    for weight in block.parameters():
        weight.normal_(0, 0.125)
    x = torch.randn(1, length, 64).to(dtype)
    torch.testing.assert_close(compiled(block, strict=True, fullgraph=True)(x), block(x), **CLOSE)


def test_rows_that_are_copied_back_may_miss_some_places():
    def unsorted(base, places, rows):
        return base.index_copy(0, places, rows).sum(1)

    base, places = torch.randn(6, 40), torch.tensor([4, 0, 4, 2, 5, 1])
    rows = torch.randn(6, 40)[torch.tensor([0, 1, 0, 3, 4, 5])]
    torch.testing.assert_close(compiled(unsorted)(base, places, rows), unsorted(base, places, rows))


@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", torch.half), ("sm_90a", torch.float32)])
def test_the_operator_of_transformers_gives_zeros_after_the_last_end(arch, dtype):
    pytest.importorskip("transformers.integrations.moe")

    class Layer(torch.nn.Module):
        def forward(self, x, w, ends):
            return torch.ops.transformers.grouped_mm_fallback(x, w.mT, ends)

    x, w, ends = operands([33, 0, 50, 9], 48, 40)
    inputs = x.to(dtype), w.mT.to(dtype), ends.clamp(max=80)
    mod, wanted = ma.from_torch(Layer(), *inputs), Layer()(*inputs).cpu().numpy()
    ma.check(mod, cuda_target(arch), *inputs, reference=lambda *_: wanted, tolerance=5e-3)
    assert any("matmul rule" in each.message for each in ma.explain(mod, cuda_target(arch)).decisions)
