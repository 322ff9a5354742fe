"""Diffusion and recommendation models, which torchvision, timm and transformers lack, in plain PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))
        self.last = nn.Sequential(nn.GroupNorm(32, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, 1, 1))
        self.time = nn.Linear(128, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time=None):
        y = self.first(x)
        if time is not None:
            y = y + self.time(F.silu(time))[:, :, None, None]
        return self.skip(x) + self.last(y)


class PixelAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(tokens).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.out(y).transpose(1, 2).reshape(x.shape)


def _waves(steps, width):
    angles = steps[:, None].float() * torch.exp(-9.2 * torch.arange(width // 2, device=steps.device) / width)
    return torch.cat([angles.cos(), angles.sin()], 1).to(steps.dtype)


class UNet(nn.Module):
    """A denoiser with one step down and one up."""

    def __init__(self):
        super().__init__()
        self.enter = nn.Conv2d(4, 128, 3, 1, 1)
        self.blocks = nn.ModuleList(
            Residual(*each) for each in [(128, 128), (128, 256), (256, 256), (384, 128)]
        )
        self.down = nn.Conv2d(128, 128, 3, 2, 1)
        self.attention = PixelAttention(256)
        self.up = nn.Conv2d(256, 256, 3, 1, 1)
        self.leave = nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 4, 3, 1, 1))

    def forward(self, x, steps):
        time = _waves(steps, 128)
        large = self.blocks[0](self.enter(x), time)
        small = self.blocks[2](self.attention(self.blocks[1](self.down(large), time)), time)
        grown = self.up(F.interpolate(small, scale_factor=2.0))
        return self.leave(self.blocks[3](torch.cat([grown, large], 1), time))


def latent_decoder():
    """The decoder of a latent diffusion model, which ends with an image four times as wide."""
    layers = [nn.Conv2d(4, 256, 3, 1, 1), Residual(256, 256)]
    for width in 256, 128:
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, 1, 1), Residual(width, width // 2)]
    return nn.Sequential(*layers, nn.GroupNorm(32, 64), nn.SiLU(), nn.Conv2d(64, 3, 3, 1, 1))


class DiffusionTransformer(nn.Module):
    """Its norms are scaled, shifted and gated by the step."""

    def __init__(self, width=768, layers=3):
        super().__init__()
        self.patches = nn.Conv2d(4, width, 2, 2)
        sizes = (1, 6), (1, 3), (1, 1), (1, 4), (4, 1)
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(a * width, b * width) for a, b in sizes) for _ in range(layers)
        )
        self.leave = nn.Linear(width, 16)

    def forward(self, image, steps):
        x = self.patches(image).flatten(2).transpose(1, 2)
        time = F.silu(_waves(steps, x.shape[2]))
        for modulate, qkv, out, up, down in self.layers:
            first, second = modulate(time)[:, None].unflatten(2, (2, 3, -1)).permute(2, 3, 0, 1, 4)
            y = F.layer_norm(x, x.shape[2:]) * (1 + first[0]) + first[1]
            q, k, v = qkv(y).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
            x = x + first[2] * out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            y = F.layer_norm(x, x.shape[2:]) * (1 + second[0]) + second[1]
            x = x + second[2] * down(F.gelu(up(y), approximate="tanh"))
        return F.pixel_shuffle(self.leave(x).transpose(1, 2).unflatten(2, (image.shape[2] // 2, -1)), 2)


class Dlrm(nn.Module):
    """Bags of embeddings, and the dot products of all their pairs."""

    def __init__(self, tables=8):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(100_000, 128, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 512), nn.ReLU(), nn.Linear(512, 128), nn.ReLU())
        pairs = tables * (tables + 1) // 2
        self.top = nn.Sequential(nn.Linear(128 + pairs, 512), nn.ReLU(), nn.Linear(512, 1), nn.Sigmoid())
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))

    def forward(self, dense, ids):
        x = self.bottom(dense)
        vectors = torch.stack([x, *(bag(own) for bag, own in zip(self.bags, ids, strict=True))], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], 1))


class DeepFm(nn.Module):
    """A factorisation machine beside a perceptron, over the same embeddings."""

    def __init__(self, fields=39):
        super().__init__()
        self.vectors = nn.Embedding(100_000, 32)
        self.weights = nn.Embedding(100_000, 1)
        hidden = nn.Linear(32 * fields, 400), nn.BatchNorm1d(400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU()
        self.deep = nn.Sequential(*hidden, nn.Linear(400, 1))

    def forward(self, ids):
        x = self.vectors(ids) / 8
        pairs = (x.sum(1).square() - x.square().sum(1)).sum(1, keepdim=True) / 2
        return (self.weights(ids).sum(1) + pairs + self.deep(x.flatten(1))).sigmoid()
