"""The decoder of `llama.py` in PyTorch, with the same weights and a cache of fixed size."""

import torch
from torch.nn import functional as nn


class TorchLlama:
    def __init__(self, shape, weights, sequences, context):
        """`weights` are by name."""
        self.shape, self.weights = shape, {name: torch.from_dlpack(w) for name, w in weights.items()}
        size = sequences, shape.kv_heads, context + 1, shape.width
        self.cache = [[torch.zeros(size, device="cuda").half() for _ in "kv"] for _ in range(shape.layers)]
        turns = 500000 ** -(torch.arange(shape.width) % (shape.width // 2) / (shape.width // 2))
        angles = (torch.arange(context + 1)[:, None] * turns).cuda()
        self.cos, self.sin = angles.cos(), angles.sin()

    def layer(self, x, weights, cache, cos, sin, start):
        (first_norm, second_norm, qkv, out, up, down), shape = weights, self.shape
        end = start + x.shape[1]
        heads = nn.linear(nn.rms_norm(x, x.shape[2:], first_norm, 1e-5), qkv).unflatten(2, (-1, shape.width))
        q, k, v = heads.transpose(1, 2).split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        q, k = ((y * cos + torch.cat([-y.chunk(2, 3)[1], y.chunk(2, 3)[0]], 3) * sin).half() for y in (q, k))
        for kept, new in zip(cache, (k, v), strict=True):
            kept[: len(x), :, start:end] = new
        k, v = (kept[: len(x), :, :end] for kept in cache) if start else (k, v)
        mixed = nn.scaled_dot_product_attention(q, k, v, is_causal=not start, enable_gqa=True)
        x = x + nn.linear(mixed.transpose(1, 2).flatten(2), out)
        gate, value = nn.linear(nn.rms_norm(x, x.shape[2:], second_norm, 1e-5), up).chunk(2, 2)
        return x + nn.linear(nn.silu(gate) * value, down)

    def logits(self, tokens, start, layer=None):
        """Of the last token. `layer` is that method compiled: one layer compiles sooner than all."""
        x, at = nn.embedding(tokens, self.weights["embedding"]), slice(start, start + tokens.shape[1])
        for number, cache in enumerate(self.cache):
            names = "first_norm.weight", "second_norm.weight", "qkv", "out", "up", "down"
            weights = [self.weights[f"layers.{number}.{name}"] for name in names]
            x = (layer or self.layer)(x, weights, cache, self.cos[at], self.sin[at], start)
        last = nn.rms_norm(x[:, -1:], x.shape[2:], self.weights["norm.weight"], 1e-5)
        return nn.linear(last, self.weights["embedding"])
