"""Whole layers and models give PyTorch's results."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tvm_memaccess as ma

from .support import INF, agrees, compiled, is_simulated, kernel_names

pytestmark = pytest.mark.anywhere
HALF = {"rtol": 4e-3, "atol": 4e-3}
FLOAT = {"rtol": 1e-4, "atol": 1e-4}


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_takes_new_shapes_and_slices(dtype):
    model = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.LayerNorm(8)).to(dtype)
    run = compiled(model)
    for x in torch.randn(3, 16).to(dtype), torch.randn(6, 17).to(dtype)[1:, 1:]:
        torch.testing.assert_close(
            run(x), model(x), **FLOAT if dtype == torch.float32 else {"rtol": 3e-2, "atol": 3e-2}
        )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_with_batch_norm_and_changed_weights(layout):
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 16, 1)
    model = nn.Sequential(*layers, nn.SiLU(), nn.Conv2d(16, 8, 1)).eval().to(torch.half, memory_format=layout)
    run, x = compiled(model), torch.randn(1, 8, 10, 10).to(torch.half, memory_format=layout)
    torch.testing.assert_close(run(x), model(x), check_stride=True, **HALF)
    model[1].running_mean.uniform_(-1, 1)
    torch.testing.assert_close(run(x), model(x), **HALF)


@pytest.mark.parametrize("fill", [-INF, -65504.0])
def test_padded_attention_of_varying_length_has_gradients(fill):
    def attend(x, flags):
        return F.scaled_dot_product_attention(x, x, x, torch.where(flags, 0, fill).to(x.dtype)[:, None, None])

    run = compiled(attend, dynamic=True)
    with torch.enable_grad(), pytest.warns(ma.MemaccessWarning, match="_backward"):
        for length in 136, 264:
            x = torch.randn(2, 3, length, 32).half().requires_grad_()
            flags = torch.arange(length) < torch.tensor([[length], [9]])
            got, wanted = (
                (y := f(x, flags), *torch.autograd.grad(y.mean(3).sum(), x)) for f in (run, attend)
            )
            torch.testing.assert_close(got, wanted, rtol=2e-2, atol=2e-2)
    assert any("mask_words" in name for name in kernel_names(run))


def test_attention_keeps_its_scale_and_gives_zeros_for_a_row_that_is_all_masked():
    def attend(x, mask):
        q = x.view(1, 5, 2, 32).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q, mask, scale=0.05).transpose(1, 2).reshape(5, 64)

    x, mask = torch.randn(5, 64).half(), torch.full((5, 5), -INF).triu().half()
    got = (run := compiled(attend))(x, mask)
    torch.testing.assert_close(got[1:], attend(x, mask)[1:], **HALF)
    assert not got[0].any()
    assert kernel_names(run) == ["attention"]


def test_attention_that_pytorch_spells_out_stays_whole():
    """It does so for operands of three axes."""
    run = agrees(
        lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), torch.randn(2, 9, 16), **FLOAT
    )
    assert kernel_names(run) == ["attention"]


def test_attention_that_no_kernel_fuses_is_still_right():
    agrees(
        lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), torch.randn(1, 2, 5, 8).double()
    )


def test_left_padding_under_a_causal_mask_of_the_least_float():
    """The padded rows have a finite score, but not on the diagonal."""
    least = torch.finfo(torch.float32).min

    def attend(q, k, v, is_padding):
        scores = (q @ k.mT / 4).masked_fill(is_padding, -INF)
        added = torch.where(causal(24), 0.0, least) + torch.where(is_padding, least, 0.0)
        return scores.masked_fill(~causal(24), least).softmax(-1) @ v, (q @ k.mT / 4 + added).softmax(-1) @ v

    agrees(attend, *torch.randn(3, 1, 2, 24, 16).unbind(), torch.arange(24) < 5, **FLOAT)


def test_scores_may_be_masked_with_infinity():
    agrees(lambda x: x.masked_fill(x > 1, -INF).softmax(1), torch.randn(3, 40))


@pytest.mark.parametrize("how", [{}, {"norm_first": True, "activation": "gelu"}])
def test_pytorchs_own_encoder_layer(how):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **how).eval()
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    args = torch.randn(2, 5, 16), ~causal(5) if how else None, torch.arange(5) >= torch.tensor([[3], [5]])
    torch.testing.assert_close(compiled(layer)(*args), layer(*args), **FLOAT)


def test_pytorchs_own_multi_head_attention():
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    torch.testing.assert_close(compiled(layer)(x, x, x, padding), layer(x, x, x, padding), **FLOAT)


def test_a_pretrained_sentence_encoder():
    transformers = pytest.importorskip("transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:  # The simulator takes only the first layer.
        model = transformers.AutoModel.from_pretrained(name, num_hidden_layers=1 if is_simulated() else 6)
        words = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {str(error)[:80]}")
    inputs = words(["A cat sleeps.", "Prices rose"], padding=True, return_tensors="pt").to(
        torch.get_default_device()
    )
    model = model.to(torch.get_default_device()).eval()
    torch.testing.assert_close(
        compiled(model)(**inputs).last_hidden_state, model(**inputs).last_hidden_state, **FLOAT
    )
