"""Symbolic sizes and scalars are compiled once."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F

from .support import compiled, compiles_of, kernel_names, no_default_device

pytestmark = pytest.mark.anywhere


def compiles_for(function, calls, **how):
    run = compiled(function, **how)
    with no_default_device():
        for args in calls:
            torch.testing.assert_close(run(*args), function(*args), rtol=1e-4, atol=1e-4)
    return run, len(compiles_of(run))


def test_a_model_takes_any_batch_and_length():
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU())
    run, count = compiles_for(
        model, [[torch.randn(b, n, 16)] for b, n in ((3, 5), (2, 9), (7, 40))], dynamic=True
    )
    assert count == 1
    assert len(kernel_names(run)) == 2


def test_a_growing_cache_is_compiled_twice_as_under_inductor():
    def step(past, new):
        keys = torch.cat([past, new], 2)
        return keys, F.scaled_dot_product_attention(new, keys, keys)

    calls = [(torch.randn(1, 2, n, 16), torch.randn(1, 2, 1, 16)) for n in (3, 4, 5, 70)]
    run, count = compiles_for(step, calls)
    assert count == 2
    assert kernel_names(run).count("attention") == 2


def test_a_float_may_vary():
    calls = [(torch.randn(4, 9), temperature) for temperature in (0.5, 0.7, 0.9, -1.5)]
    assert compiles_for(lambda x, t: (x / t).softmax(-1), calls)[1] == 2


def test_an_integer_may_vary_and_sizes_may_be_values():
    def function(x, n):
        scaled = (x + n) * x.shape[0] ** -0.5
        return (
            scaled[n:].mean(0),
            torch.arange(len(x) // 2, device=x.device) * n,
            x[-2:].var(0),
            x.shape[0] * 2,
        )

    assert (
        compiles_for(
            function, [(torch.randn(rows, 4), n) for rows, n in ((9, 2), (12, 3), (30, 7))], dynamic=True
        )[1]
        == 1
    )


def test_an_image_may_have_any_size():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, 2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.AdaptiveAvgPool2d(2),
    )
    images = [[torch.randn(3, 2, h, w)] for h, w in ((13, 17), (20, 15))]
    count = compiles_for(model, images, dynamic=True)[1]
    peer = torch.compile(model, backend=(counter := CompileCounterWithBackend("aot_eager")), dynamic=True)
    for image in images:
        peer(*image)
    assert count <= counter.frame_count
