"""Operators for tensor cores, as PyTorch users write them: matmuls, convolutions and attention."""

import functools

import torch
from torch.nn import functional as nn

from .attention import Attention
from .torch_operators import BRAIN, FLOAT, HALF, Operator


def matmuls(linear, product):
    """With those two functions for the products themselves."""
    return {
        "4096 cubed": Operator(linear, HALF, (4096, 4096), (4096, 4096)),
        "bias and GELU": Operator(
            lambda x, w, b: nn.gelu(linear(x, w, b)), BRAIN, (8, 1024, 1024), (4096, 1024), (4096,)
        ),
        "gated pair": Operator(
            lambda x, g, u: nn.silu(linear(x, g)) * linear(x, u), BRAIN, (1024, 2048), *[(8192, 2048)] * 2
        ),
        "batch of 64": Operator(product, HALF, (64, 1024, 512), (64, 512, 1024)),
        "64 rows": Operator(linear, HALF, (64, 8192), (28672, 8192)),
    }


MATMULS = matmuls(nn.linear, torch.matmul)
CONVOLUTIONS = {
    "3x3": Operator(
        lambda x, w, b: nn.conv2d(x, w, b, padding=1).relu(),
        HALF,
        (64, 256, 28, 28),
        (256, 256, 3, 3),
        (256,),
    ),
    "1x1": Operator(nn.conv2d, HALF, (128, 256, 56, 56), (64, 256, 1, 1)),
    "7x7 stem": Operator(lambda x, w: nn.conv2d(x, w, None, 2, 3), HALF, (64, 3, 224, 224), (64, 3, 7, 7)),
    "grouped": Operator(
        lambda x, w: nn.conv2d(x, w, padding=1, groups=32), HALF, (64, 256, 28, 28), (256, 8, 3, 3)
    ),
    "transposed": Operator(
        lambda x, w: nn.conv_transpose2d(x, w, None, 2, 1), HALF, (32, 256, 32, 32), (256, 128, 4, 4)
    ),
}

TF32_MATMULS = {
    "4096 cubed": Operator(nn.linear, FLOAT, (4096, 4096), (4096, 4096)),
    "the same, B along N": Operator(torch.matmul, FLOAT, (4096, 4096), (4096, 4096)),
    "the same, A along M too": Operator(lambda a, b: a.T @ b, FLOAT, (4096, 4096), (4096, 4096)),
    "bias and GELU": Operator(
        lambda *xs: nn.gelu(nn.linear(*xs)), FLOAT, (16, 197, 768), (3072, 768), (3072,)
    ),
    "batch of 64": Operator(torch.matmul, FLOAT, (64, 1024, 512), (64, 512, 1024)),
    "128 rows": Operator(torch.matmul, FLOAT, (128, 8192), (8192, 8192)),
    "1000 x 1001 x 1003": Operator(nn.linear, FLOAT, (1000, 1003), (1001, 1003)),
}
TF32_CONVOLUTIONS = {
    name: Operator(each.function, FLOAT, *each.shapes) for name, each in CONVOLUTIONS.items()
} | {
    "3x3, channels last": Operator(
        lambda x, w: nn.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1),
        *(FLOAT, (32, 28, 28, 128), (128, 3, 3, 128)),
    ),
    "one dimension": Operator(lambda x, w: nn.conv1d(x, w, stride=2), FLOAT, (8, 512, 8000), (512, 512, 3)),
    "three dimensions": Operator(
        lambda x, w: nn.conv3d(x, w, padding=1), FLOAT, (4, 128, 8, 28, 28), (128, 128, 3, 3, 3)
    ),
}


def attention(sequences, heads, queries, keys, width, dtype=HALF, mask=(), **how):
    shapes = (sequences, heads[0], queries, width), *[(sequences, heads[1], keys, width)] * 2
    attend = functools.partial(nn.scaled_dot_product_attention, enable_gqa=heads[0] != heads[1], **how)
    return Operator(attend, dtype, *shapes, *mask)


ATTENTION = {
    "1 x 1024, width 64, causal": attention(1, (32, 8), 1024, 1024, 64, is_causal=True),
    "1 x 1024, width 128, causal": attention(1, (32, 8), 1024, 1024, 128, is_causal=True),
    "4 x 4096, width 128, causal": attention(4, (32, 8), 4096, 4096, 128, is_causal=True),
    "2 x 2048, width 128, causal": attention(2, (32, 32), 2048, 2048, 128, is_causal=True),
    "16 x 512, width 64": attention(16, (12, 12), 512, 512, 64),
    "8 x 1024, width 64, added mask": attention(8, (16, 16), 1024, 1024, 64, BRAIN, [(8, 1, 1024, 1024)]),
    "16 x 1 query, 2048 keys": attention(16, (32, 32), 1, 2048, 128),
}
# The zoo's sequences, heads, tokens and width; whether it is causal; and whether the mask is dense.
PADDED = {
    "BERT": (16, (12, 12), 384, 64, False, False),
    "BERT, dense mask": (16, (12, 12), 384, 64, False, True),
    "Qwen3": (4, (16, 4), 1024, 128, True, False),
    "Qwen3, dense mask": (4, (16, 4), 1024, 128, True, True),
}
DECODING = {
    f"{b} x {n}, width {d}": Attention("decode", (n,) * b, width=d)
    for b, n, d in ((1, 1024, 64), (16, 2048, 128), (128, 512, 128))
}
_THIN = [(rows, n, k) for rows in (1, 16) for n, k in ((8192, 28672), (28672, 8192))]
QUANTISED = {" x ".join(map(str, sizes)): ("4 bits", *sizes) for sizes in (*_THIN, (2048, 8192, 8192))}
EIGHT_BITS = {
    f"{form}, {' x '.join(map(str, sizes))}": (form, *sizes) for form in ("int8", "fp8") for sizes in _THIN
}
