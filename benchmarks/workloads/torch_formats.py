"""Quantised weights in the layouts that checkpoints have, unpacked as a PyTorch program would.

Each entry takes N and K. It gives a function for the weights, which are N by K, and its random arguments.
"""

import torch

GROUP = 128
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of eight neighbours
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def _integers(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def _scales(dtype, *shape):
    return ((torch.rand(shape) + 0.5) / 256).to(dtype)


def _shifts(like):
    return torch.arange(0, 32, 4, dtype=torch.int32, device=like.device)


def _along_rows(words, shifts):
    return (words[..., None] >> shifts).to(torch.int8).flatten(1) & 15


def _along_columns(words, shifts):
    return (words[:, None] >> shifts[:, None]).to(torch.int8).flatten(0, 1) & 15


def _gptq_arrays(n, k, dtype):
    words, zeros = _integers(torch.int32, k // 8, n), _integers(torch.int32, k // GROUP, n // 8)
    return [words, zeros, _scales(dtype, k // GROUP, n)]


def gptq(n, k, dtype):
    def weights(words, zeros, scales):
        numbers = _along_columns(words, _shifts(words)).view(-1, GROUP, n)
        points = _along_rows(zeros, _shifts(words)) + 1
        return ((numbers - points[:, None]) * scales[:, None]).view(k, n).T

    return weights, _gptq_arrays(n, k, dtype)


def gptq_in_any_order(n, k, dtype):
    """An array says which group each step along K is in. The shifts are an argument too."""

    def weights(words, zeros, scales, groups, shifts):
        points = _along_rows(zeros, shifts) + 1
        return (scales[groups.long()] * (_along_columns(words, shifts) - points[groups.long()])).T

    groups = (torch.randperm(k) // GROUP).int()
    return weights, [*_gptq_arrays(n, k, dtype), groups, _shifts(groups)]


def awq(n, k, dtype):
    def weights(words, zeros, scales):
        order = torch.arange(n, dtype=torch.int32, device=words.device).view(-1, 8)[:, AWQ_ORDER].flatten()
        numbers, points = (_along_rows(x, _shifts(x))[:, order] for x in (words, zeros))
        return ((numbers - points.repeat_interleave(GROUP, 0)) * scales.repeat_interleave(GROUP, 0)).T

    return weights, [_integers(torch.int32, k, n // 8), *_gptq_arrays(n, k, dtype)[1:]]


def q4_0(n, k, dtype):
    """A block's 16 bytes have its first 16 weights in their low nibbles, and the rest in the high ones."""

    def weights(blocks, scales):
        return ((torch.cat([blocks & 15, blocks >> 4], -1).to(dtype) - 8) * scales).view(n, k)

    return weights, [_integers(torch.uint8, n, k // 32, 16), _scales(dtype, n, k // 32, 1)]


def hqq(n, k, dtype):
    """The high nibbles are the matrix's upper half. Its zero points are no integers."""

    def weights(pairs, zeros, scales):
        return ((torch.cat([pairs >> 4, pairs & 15]).to(dtype) - zeros) * scales).view(n, k)

    zeros, scales = (_scales(dtype, n * k // 64, 1) for _ in range(2))
    return weights, [_integers(torch.uint8, n * k // 128, 64), zeros * 2048, scales]


def in_halves(n, k, dtype):
    def weights(pairs, scales):
        numbers = torch.cat([pairs & 15, pairs >> 4], -1).view(n, -1, GROUP)
        return ((numbers.to(dtype) - 8) * scales).view(n, k)

    return weights, [_integers(torch.uint8, n, k // 2), _scales(dtype, n, k // GROUP, 1)]


def from_a_table(n, k, dtype):
    """As NF4 is stored, but with any 16 values."""

    def weights(pairs, table, scales):
        values = table[torch.stack([pairs >> 4, pairs & 15], -1).long()]
        return (values.view(n, -1, 64) * scales).view(n, k).to(dtype)

    return weights, [
        _integers(torch.uint8, n, k // 2),
        torch.randn(16),
        _scales(torch.float32, n, k // 64, 1),
    ]


def mxfp4(n, k, dtype):
    def weights(blocks, exponents):
        table = torch.tensor([*E2M1, *(-x for x in E2M1)], dtype=dtype, device=blocks.device)
        values = table[torch.stack([blocks & 15, blocks >> 4], -1).long()].flatten(2)
        return (values * torch.exp2(exponents.float() - 127).to(dtype)).view(n, k)

    exponents = torch.randint(118, 123, (n, k // 32, 1), dtype=torch.uint8)
    return weights, [_integers(torch.uint8, n, k // 32, 16), exponents]


def int8_along_n(n, k, dtype):
    def weights(numbers, scales):
        return (numbers.to(dtype) * scales).T

    return weights, [_integers(torch.int8, k, n), _scales(dtype, n) / 16]


FORMATS = {
    "GPTQ": gptq,
    "GPTQ with g_idx": gptq_in_any_order,
    "AWQ": awq,
    "Q4_0": q4_0,
    "HQQ": hqq,
    "nibbles in halves of a row": in_halves,
    "NF4": from_a_table,
    "MXFP4": mxfp4,
    "int8 along N": int8_along_n,
}
