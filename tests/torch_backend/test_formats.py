"""Quantised weights in checkpoints' layouts are unpacked inside the product, to PyTorch's very values."""

import pytest
import torch
from torch.nn import functional as F

import tvm_memaccess as ma
from benchmarks.workloads.torch_formats import FORMATS
from tests.support.hopper import kernels_of

from .support import agrees, kernel_names

pytestmark = pytest.mark.anywhere
F16, BF16 = torch.float16, torch.bfloat16
SINGLY, IN_PAIRS = ["ma_wgmma"], ["ma_wgmma", "ma_masked"]


class Layer(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights

    def forward(self, x, *arrays):
        return F.linear(x, self.weights(*arrays))


def assert_exact(make, tokens, rows, depth, dtype, instructions):
    """Each row of `x` is one at a single step along K, so each result is one weight."""
    weights, arrays = make(rows, depth, dtype)
    args = [torch.eye(depth, dtype=dtype)[(torch.arange(tokens) * 37 - 1) % depth], *arrays]
    layer = Layer(weights)
    run = agrees(layer, *args, rtol=0, atol=0)
    if instructions:
        source = "".join(kernels_of(ma.from_torch(layer, *args)).values())
        assert len(kernel_names(run)) == 1 and all(word in source for word in instructions)


@pytest.mark.parametrize(
    ("name", "tokens", "rows", "depth", "dtype", "instructions"),
    [
        ("GPTQ with g_idx", 24, 96, 384, F16, ()),
        ("AWQ", 24, 160, 384, F16, IN_PAIRS),
        ("AWQ", 1, 256, 512, BF16, IN_PAIRS),
        ("Q4_0", 16, 24, 192, BF16, ["ma_mma_sync", "ma_masked"]),
        ("Q4_0", 24, 72, 320, F16, IN_PAIRS),
        ("HQQ", 24, 384, 128, F16, IN_PAIRS),
        ("nibbles in halves of a row", 24, 40, 512, BF16, IN_PAIRS),
        ("NF4", 24, 72, 320, F16, SINGLY),
        ("int8 along N", 24, 80, 320, BF16, IN_PAIRS),
    ],
)
def test_a_format(name, tokens, rows, depth, dtype, instructions):
    assert_exact(FORMATS[name], tokens, rows, depth, dtype, instructions)


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def octets(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def with_shifts_as_an_argument(n, k, dtype):
    def weights(q, shifts, scales):
        return (q[..., None] >> shifts & 15).flatten(1).to(dtype) * scales

    return weights, [
        words(n, k // 8),
        torch.tensor([4, 0, 31, 8, 40, -1, 16, 30]).int(),
        torch.rand(n, 1).to(dtype),
    ]


def with_shifts_in_a_list(n, k, dtype):
    def weights(q, scales):
        shifts = torch.tensor([4, 0], dtype=torch.uint8, device=q.device).view(2, 1)
        return (((q >> shifts & 15).to(torch.int8) - 8).flatten(2) * scales).view(n, k)

    return weights, [octets(n, k // 32, 1, 16), torch.rand(n, k // 32, 1).to(dtype)]


def signed_along_n_and_divided(n, k, dtype):
    def weights(q, scales):
        numbers = torch.stack([q << 4 >> 4, q >> 4], -1).view(-1, 64, n)
        return (numbers.to(dtype) / scales).view(k, n).T

    return weights, [octets(k, n // 2).view(torch.int8), (torch.rand(k // 64, 1, n) + 1).to(dtype)]


def fp8_along_n(n, k, dtype):
    def weights(q, scales):
        return (q.float() * scales).to(dtype).T

    return weights, [torch.randn(k, n).to(torch.float8_e4m3fn), torch.rand(n)]


def rows_in_a_word_and_a_scale_for_each_step(n, k, dtype):
    def weights(q, zeros, scales):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=q.device)[:, None]
        return ((q[:, None] >> shifts & 15).flatten(0, 1) - zeros) * scales

    return weights, [words(n // 8, k), octets(k) % 16, torch.rand(k).to(dtype)]


def with_scales_from_a_table_too(n, k, dtype):
    def weights(q, table, codes, scales):
        values = table[torch.stack([q >> 4, q & 15], -1).long()].view(n, -1, 64)
        return (values * scales[codes.long()]).view(n, k).to(dtype)

    return weights, [octets(n, k // 2), torch.randn(16), octets(n, k // 64, 1), torch.rand(256)]


def from_a_short_table(n, k, dtype):
    """It has no element for the zeros that TMA gives past the end."""

    def weights(q, table):
        return table[q.long() - 20]

    return weights, [octets(n, k) % 4 + 20, torch.randn(4).to(dtype)]


def padded_along_k(n, k, dtype):
    def weights(q, scales):
        return F.pad(q.to(dtype) * scales, [0, 128])

    return weights, [octets(n, k - 128).view(torch.int8), torch.rand(n, 1).to(dtype)]


def of_two_matrices(n, k, dtype):
    def weights(a, b):
        return torch.cat([a.to(dtype), b.to(dtype) / 4])

    return weights, [octets(n - 32, k), octets(32, k)]


@pytest.mark.parametrize(
    ("make", "instructions"),
    [
        (with_shifts_as_an_argument, IN_PAIRS),
        (with_shifts_in_a_list, ()),
        (signed_along_n_and_divided, SINGLY),
        (fp8_along_n, SINGLY),
        (rows_in_a_word_and_a_scale_for_each_step, IN_PAIRS),
        (with_scales_from_a_table_too, SINGLY),
        (from_a_short_table, ()),
        (padded_along_k, ()),
        (of_two_matrices, ()),
    ],
)
def test_another_formula_with_tiles_that_overhang(make, instructions):
    assert_exact(make, 24, 96, 320, F16, instructions)
