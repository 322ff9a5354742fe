"""Memory-bound operators as PyTorch users write them. `FURTHER` was listed before any of it was timed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional as nn

import tvm_memaccess as ma

HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Indices:
    below: int
    shape: tuple


class Operator(torch.nn.Module):
    def __init__(self, function: Callable, dtype, *shapes):
        super().__init__()
        self.function, self.dtype, self.shapes = function, dtype, shapes

    def forward(self, *inputs):
        return self.function(*inputs)

    def inputs(self, device):
        return [
            torch.randint(shape.below, shape.shape, device=device)
            if isinstance(shape, Indices)
            else torch.randn(shape, dtype=self.dtype, device=device)
            for shape in self.shapes
        ]


def imported(operator):
    return ma.from_torch(operator, *operator.inputs("meta"))


def rms(x, axis, epsilon=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + epsilon)


def llama_norm(x, weight):
    return weight * rms(x.float(), -1).to(x.dtype)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def residual_norm(x, y, weight, bias):
    total = x + y
    return total, nn.layer_norm(total, weight.shape, weight, bias)


def channel_norm(x, weight):
    centred = x - x.mean(1, keepdim=True)
    return rms(centred, 1) * weight[:, None, None]


def gate(x):
    left, right = x.chunk(2, -1)
    return nn.silu(left) * right


def depthwise(function, **settings):
    return lambda x, w: function(x, w, groups=x.shape[1], **settings)


def channels_last(function):
    return lambda x: function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


ROWS, IMAGES, SQUARE = (32, 1024, 2047), (16, 64, 256, 256), (8192, 8192)
# fmt: off
FIRST = {
    "reduce/argmax of logits": Operator(lambda x: x.argmax(1), FLOAT, (512, 128256)),
    "reduce/max and index, middle axis": Operator(lambda x: tuple(x.max(1)), FLOAT, ROWS),
    "reduce/sum, middle axis": Operator(lambda x: x.sum(1), FLOAT, ROWS),
    "reduce/softmax, long rows": Operator(lambda x: x.softmax(1), FLOAT, (512, 131072)),
    "reduce/log-softmax of logits": Operator(lambda x: x.log_softmax(1), FLOAT, (2048, 50257)),
    "reduce/group norm, SiLU": Operator(
        lambda x, w, b: nn.silu(nn.group_norm(x, 32, w, b)), HALF, (16, 320, 128, 128), (320,), (320,)),
    "reduce/instance norm": Operator(nn.instance_norm, FLOAT, IMAGES),
    "reduce/RMS norm over channels": Operator(lambda x: rms(x, 1, 1e-5), FLOAT, IMAGES),
    "reduce/RMS norm, spelled out": Operator(llama_norm, HALF, (16384, 4096), (4096,)),
    "reduce/squared error": Operator(lambda a, b: (a - b).pow(2).mean(), FLOAT, SQUARE, SQUARE),
    "reduce/GEMV, long rows": Operator(torch.matmul, FLOAT, (512, 262144), (262144, 1)),
    "scan/cumsum along rows": Operator(lambda x: x.cumsum(1), FLOAT, SQUARE),
    "scan/cumsum along columns": Operator(lambda x: x.cumsum(0), FLOAT, SQUARE),
    "scan/cumprod": Operator(lambda x: (1 + x / 64).cumprod(1), FLOAT, SQUARE),
    "scan/top 50 of logits": Operator(lambda x: x.topk(50)[0], FLOAT, (128, 128256)),
    "window/average pool 2-D": Operator(lambda x: nn.avg_pool2d(x, 7), FLOAT, (16, 64, 252, 252)),
    "window/average pool 3-D": Operator(lambda x: nn.avg_pool3d(x, 3, 2, 1), FLOAT, (8, 32, 64, 64, 64)),
    "window/max pool": Operator(lambda x: nn.max_pool2d(x, 3, 2, 1), HALF, (128, 64, 112, 112)),
    "window/global average pool": Operator(lambda x: nn.adaptive_avg_pool2d(x, 1), HALF, (512, 2048, 7, 7)),
    "window/depthwise 3x3": Operator(
        depthwise(nn.conv2d, padding=1), FLOAT, (64, 144, 56, 56), (144, 1, 3, 3)),
    "window/depthwise 7x7": Operator(depthwise(nn.conv2d, padding=3), HALF, (64, 96, 56, 56), (96, 1, 7, 7)),
    "window/depthwise 1-D": Operator(depthwise(nn.conv1d, padding=3), HALF, (8, 4096, 2048), (4096, 1, 4)),
    "window/bilinear upsampling": Operator(
        lambda x: nn.interpolate(x, scale_factor=2.0, mode="bilinear"), FLOAT, (16, 64, 128, 128)),
    "move/concatenate": Operator(lambda *xs: torch.cat(xs, 1), HALF, (64, 320, 64, 64), (64, 160, 64, 64)),
    "move/pad": Operator(lambda x: nn.pad(x, (1, 1, 1, 1)), HALF, (64, 128, 96, 96)),
    "move/embedding": Operator(nn.embedding, HALF, Indices(32000, (32768,)), (32000, 2048)),
    "move/channels last": Operator(lambda x: x.permute(0, 2, 3, 1).contiguous(), HALF, (128, 96, 56, 56)),
    "move/rotary embedding": Operator(rotated, HALF, (8, 32, 2048, 128), (2048, 128), (2048, 128)),
}
FURTHER = {
    "reduce/argmin of columns": Operator(lambda x: x.argmin(0), HALF, (16384, 4096)),
    "reduce/argmax of short rows": Operator(lambda x: x.argmax(-1), BRAIN, (1 << 20, 64)),
    "reduce/argmax of everything": Operator(torch.argmax, FLOAT, (4097, 8191)),
    "reduce/max and index of rows": Operator(lambda x: tuple(x.max(-1)), HALF, (65536, 1000)),
    "reduce/mean and variance": Operator(lambda x: (x.mean(-1), x.var(-1)), FLOAT, (32768, 2048)),
    "reduce/mean over batch and space": Operator(lambda x: x.mean((0, 2, 3)), HALF, (128, 96, 56, 56)),
    "reduce/sum over two outer axes": Operator(lambda x: x.sum((0, 1)), BRAIN, (64, 1024, 768)),
    "reduce/largest magnitude": Operator(lambda x: x.abs().max(-1)[0], BRAIN, (16384, 4096)),
    "reduce/softmax over channels": Operator(lambda x: x.softmax(1), HALF, (16, 21, 512, 512)),
    "reduce/scaled softmax, long rows": Operator(lambda x: (x * 0.7).softmax(-1), BRAIN, (512, 151936)),
    "reduce/masked softmax": Operator(
        lambda x, m: (x + m).softmax(-1), HALF, (32, 12, 384, 384), (32, 1, 384, 384)),
    "reduce/residual and layer norm": Operator(residual_norm, BRAIN, *[(32768, 1024)] * 2, *[(1024,)] * 2),
    "reduce/layer norm over channels": Operator(channel_norm, FLOAT, (64, 96, 56, 56), (96,)),
    "reduce/group norm, small groups": Operator(
        lambda x, w, b: nn.group_norm(x, 32, w, b), HALF, (64, 512, 28, 28), (512,), (512,)),
    "reduce/RMS norm of heads": Operator(llama_norm, BRAIN, (8, 2048, 32, 128), (128,)),
    "reduce/dot products of rows": Operator(lambda a, b: (a * b).sum(-1), HALF, *[(65536, 768)] * 2),
    "scan/cumsum of one row": Operator(lambda x: x.cumsum(0), FLOAT, (1 << 25,)),
    "scan/cumsum of short rows": Operator(lambda x: x.cumsum(1), FLOAT, (1 << 19, 64)),
    "scan/cumsum of odd rows": Operator(lambda x: x.exp().cumsum(-1), FLOAT, (1024, 50257)),
    "scan/cumsum, middle axis": Operator(lambda x: x.cumsum(1), FLOAT, (64, 1000, 513)),
    "scan/cumsum of few columns": Operator(lambda x: x.cumsum(0), FLOAT, (1 << 16, 96)),
    "scan/top 8 of experts": Operator(lambda x: x.topk(8)[0], BRAIN, (65536, 256)),
    "scan/least 100": Operator(lambda x: x.topk(100, largest=False)[0], HALF, (64, 151936)),
    "window/max pool 2x2": Operator(lambda x: nn.max_pool2d(x, 2), FLOAT, (64, 64, 112, 112)),
    "window/max pool, odd and dilated": Operator(
        lambda x: nn.max_pool2d(x, 3, 1, 1, 2).relu(), HALF, (64, 96, 75, 75)),
    "window/max pool 3-D": Operator(lambda x: nn.max_pool3d(x, 2), HALF, (8, 64, 32, 56, 56)),
    "window/max pool, channels last": Operator(
        channels_last(lambda x: nn.max_pool2d(x, 3, 2, 1)), HALF, (64, 112, 112, 64)),
    "window/average pool 3x3": Operator(lambda x: nn.avg_pool2d(x, 3, 1, 1), BRAIN, (128, 288, 35, 35)),
    "window/depthwise 5x5, stride 2": Operator(
        depthwise(nn.conv2d, stride=2, padding=2), HALF, (128, 144, 56, 56), (144, 1, 5, 5)),
    "window/depthwise 3x3, dilated": Operator(
        depthwise(nn.conv2d, padding=2, dilation=2), FLOAT, (16, 512, 65, 65), (512, 1, 3, 3)),
    "window/depthwise 1-D, 31 taps, SiLU": Operator(
        lambda x, w: nn.silu(nn.conv1d(x, w, padding=15, groups=512)), BRAIN, (64, 512, 1000), (512, 1, 31)),
    "window/nearest upsampling": Operator(
        lambda x: nn.interpolate(x, scale_factor=2.0), HALF, (16, 320, 64, 64)),
    "window/bilinear shrinking": Operator(
        lambda x: nn.interpolate(x, (224, 224), mode="bilinear"), FLOAT, (128, 3, 375, 500)),
    "move/concatenate along rows": Operator(
        lambda *xs: torch.cat(xs, -1), BRAIN, (65536, 512), (65536, 64), (65536, 200)),
    "move/concatenate odd rows": Operator(lambda *xs: torch.cat(xs, 1), FLOAT, (32768, 511), (32768, 258)),
    "move/split and gate": Operator(gate, BRAIN, (8192, 11008)),
    "move/split heads": Operator(
        lambda x: x.view(32, 1024, 12, 64).transpose(1, 2).contiguous(), HALF, (32, 1024, 768)),
    "move/pixel shuffle": Operator(lambda x: nn.pixel_shuffle(x, 2), HALF, (16, 256, 96, 96)),
    "move/every second pixel": Operator(lambda x: x[..., ::2, ::2].contiguous(), FLOAT, (64, 64, 128, 128)),
    "move/channels first, cast": Operator(
        lambda x: x.permute(0, 3, 1, 2).contiguous().half(), FLOAT, (256, 224, 224, 3)),
}
# fmt: on
