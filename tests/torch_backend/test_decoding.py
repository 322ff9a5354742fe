"""A step with a static cache. Its rotary embedding and appends are inside the products for q, k and v."""

import pytest
import torch
import transformers
from torch.nn import functional as F

from .support import agrees, compiled, kernel_names, parts_of

pytestmark = pytest.mark.anywhere
WIDTH, HEADS, HEAD = 64, 2, 16
LOOSE = {"rtol": 2e-2, "atol": 2e-2}


def halves(x, angles):
    angles = torch.cat([angles, angles])
    low, high = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-high, low], -1) * angles.sin().to(x.dtype)


def neighbours(x, angles):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def partly(x, angles):
    return torch.cat([halves(x[..., : HEAD // 2], angles[::2]), x[..., HEAD // 2 :]], -1)


@pytest.mark.parametrize(
    ("rotate", "tokens", "dtype"),
    [
        (halves, 1, torch.float32),
        (neighbours, 1, torch.bfloat16),
        (partly, 1, torch.float16),
        (halves, 11, torch.float16),
    ],
)
def test_queries_keys_and_values_are_one_kernel(rotate, tokens, dtype):
    def step(x, q, k, v, keys, values, position, rates):
        y = F.rms_norm(x, [WIDTH]) if tokens == 1 else x
        q, k, v = (F.linear(y, w).view(tokens, 1, -1, HEAD).transpose(1, 2) for w in (q, k, v))
        keys.index_copy_(2, position + 1, rotate(k, position * rates))
        values.index_copy_(2, position + 1, v)
        return rotate(q, position * rates).contiguous()

    weights = [torch.randn(n * HEAD, WIDTH, dtype=dtype) / 8 for n in (2 * HEADS, HEADS, HEADS)]
    caches = [torch.randn(tokens, HEADS, 9, HEAD, dtype=dtype) for _ in range(2)]
    x = torch.randn(tokens, 1, WIDTH, dtype=dtype)
    run = agrees(step, x, *weights, *caches, torch.tensor([6]), torch.rand(HEAD // 2), **LOOSE)
    assert len(kernel_names(run)) == 1 or rotate is partly


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_an_append_along_any_axis_changes_nothing_else(dim):
    def step(cache, position, x):
        cache.index_copy_(dim, position, x.select(dim, 0).unsqueeze(dim).softmax(-1) * 2)
        return cache.sum()

    agrees(step, torch.randn(5, 6, 24), torch.tensor([3]), torch.randn(5, 6, 24), rtol=1e-4, atol=1e-4)


def test_an_append_may_go_where_a_reduction_says():
    def step(cache, x):
        cache.index_copy_(0, x.argmax().view(1), x.softmax(0).view(1, -1))

    agrees(step, torch.randn(24, 24), torch.randn(24))


def test_a_cache_that_is_read_first_is_written_after():
    def step(cache, position, x):
        old = cache.sum(1)
        cache.index_copy_(1, position, x * 2)
        return old

    agrees(step, torch.randn(2, 6, 16), torch.tensor([3]), torch.randn(2, 1, 16))


def test_counters_are_copied_back_in_one_launch():
    def step(x, *counters):
        for counter in counters:
            after = counter + 1
            x = x.index_select(0, (torch.arange(len(x), device=x.device) + counter) % len(x)).softmax(0)
            counter.copy_(after)
        return x

    run = agrees(step, torch.randn(8, 40), *(torch.tensor(i) for i in range(3)))
    assert sum(name.startswith("cop") for name in kernel_names(run)) <= 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Gemma2"])
def test_a_model_of_transformers_takes_several_steps(name):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "vocab_size": 96,
        "head_dim": 16,
    }
    config = getattr(transformers, f"{name}Config")(
        **sizes, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0
    )
    model = getattr(transformers, f"{name}ForCausalLM")(config).half().eval()
    run, tokens = compiled(model), torch.randint(1, 96, (1, 8))
    caches = [transformers.StaticCache(config, 12) for _ in range(2)]
    with torch.no_grad():
        for cache in caches:
            model(tokens[:, :5], past_key_values=cache)
        for token in tokens[:, 5:].split(1, 1):
            ours, theirs = (
                f(token.clone(), past_key_values=cache).logits
                for f, cache in zip((run, model), caches, strict=True)
            )
            torch.testing.assert_close(ours, theirs, **LOOSE)
    torch.testing.assert_close(*([x.keys for x in cache.layers] for cache in caches), **LOOSE)
    kernels = parts_of(run)[-1].kernels
    assert sum(each.calls for each in kernels if each.name.startswith("attention")) == 2
    assert not any(each.name.startswith(("copy", "scatter")) for each in kernels)


def divided(x, numbers, scales):
    return F.linear(x, (numbers.view(len(numbers), -1, 8).half() / scales[..., None]).flatten(1))


def in_nibbles(x, numbers, scales):
    both = torch.stack([numbers << 4 >> 4, numbers >> 4], -1)[:, : x.shape[1] // 2]
    return F.linear(x, (both.reshape(len(numbers), -1, 8) / scales[..., None]).flatten(1))


@pytest.mark.parametrize("linear", [divided, in_nibbles])
def test_quantised_weights_add_nothing_past_the_end_of_k(linear):
    numbers, scales = torch.randint(-128, 128, (72, 320), dtype=torch.int8), torch.rand(72, 40).half() + 50
    run = agrees(linear, torch.randn(20, 320).half(), numbers, scales, **LOOSE)
    assert len(kernel_names(run)) == 1
