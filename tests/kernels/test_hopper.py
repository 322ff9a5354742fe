"""Matmuls and convolutions by TMA and wgmma, and what fuses into them."""

import itertools
import re

import numpy as np
import pytest
from tvm import relax

import tvm_memaccess as ma
from benchmarks.workloads.products import Matmul
from tests.support.compiled import codes, cuda
from tests.support.hopper import HOPPER, TWO_SMS, assert_close, draws, graph_of, kernels_of, result_of
from tvm_memaccess.build import toolchain
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.core.choices import KEY, MMA_TILES, VALUES, Choice
from tvm_memaccess.kernels.matmul.hopper_config import TILES

R, F16, BF16 = relax.op, "float16", "bfloat16"


def assert_right(work, **choice):
    func = work.func.with_attr(KEY, Choice(**choice).encode())
    ma.check(func, HOPPER, *work.inputs(np), reference=work.reference, options=ma.Options(device=TWO_SMS))


WORKS = {
    "in clusters, by multicast": (Matmul(256, 256, 512), {"tile": 8}),
    "both transposed, with a bias in float32": (Matmul(72, 136, 200, layout="tt", fused=True), {}),
    "rows along N": (Matmul(72, 136, 200, layout="kt"), {"tile": 18}),
    "symbolic rows": (Matmul(8, 64, 1024, symbolic="m"), {}),
    "lines that only cp.async can fetch": (Matmul(130, 70, 100), {}),
    "odd lines, in parts": (Matmul(129, 131, 137), {"parts": 2}),
    "symbolic lines that TMA can fetch": (Matmul(130, 72, 104, symbolic="nk"), {}),
    "symbolic lines that it cannot": (Matmul(40, 72, 37, symbolic="k"), {}),
    "an empty sum": (Matmul(40, 72, 0, symbolic="k"), {}),
}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", WORKS)
def test_values(name):
    assert_right(WORKS[name][0], **WORKS[name][1])


@pytest.mark.gpu
@pytest.mark.parametrize("tile", VALUES["tile"][MMA_TILES:])
@pytest.mark.parametrize("layout", ["kk", "tt"])
def test_every_tile_on_the_gpu(tile, layout):
    assert_right(Matmul(520, 328, 600, layout=layout), tile=tile)


def test_a_record_can_name_every_tile():
    assert len(VALUES["tile"]) == MMA_TILES + len(TILES)
    assert "wgmma" not in cuda(Matmul(64, 64, 64).func.with_attr(KEY, Choice(tile=5).encode()), "sm_90a")


def test_a_large_one_has_wgmma_and_multicast_and_no_spills():
    sass = toolchain.to_sass(cuda(Matmul(4096, 4096, 4096, BF16).func, "sm_90a"), "sm_90a")
    assert "HGMMA.64x256x16.F32.BF16" in sass and "UTMALDG.2D.MULTICAST" in sass and "STL" not in sass
    assert set(re.findall(r"STG\S*", sass)) == {"STG.E.128"}


def test_a_few_rows_get_a_ring_that_fills_an_sm_and_weights_that_leave_l2_first():
    mod = Matmul(16, 2048, 8192).func
    report = ma.explain(mod, HOPPER)
    assert any(d.message.startswith("12 stages") for d in report.decisions)
    assert "evict_first" in cuda(mod, "sm_90a")


def test_plain_sm_90_keeps_mma_and_the_report_says_why():
    func = Matmul(256, 256, 256).func
    assert codes(func, "schedule") == ["scheduled", "needs-sm_90a"]
    assert "wgmma" not in cuda(func) + cuda(func, "sm_90a", pipelines=False)


def silu(x):
    return x / (1 + np.exp(-x))


def swiglu(x, w):
    halves = relax.BlockBuilder.current().emit(R.split(R.linear(x, w), 2, -1))
    return R.nn.silu(halves[0]) * halves[1]


def to_heads(x, w):
    return R.permute_dims(R.reshape(R.linear(x, w), (2, 40, 2, 32)), [0, 2, 1, 3])


FUSED = {
    "a linear layer, past a reshape": (
        lambda x, w, b, r: R.nn.silu(R.reshape(R.linear(x, w, b), (2, 40, 64))) + r,
        draws(BF16, (80, 128), (64, 128), (64,), (2, 40, 64)),
        lambda x, w, b, r: silu(x @ w.T + b).reshape(2, 40, 64) + r,
    ),
    "a gated pair": (
        lambda x, g, u: R.nn.silu(R.linear(x, g)) * R.linear(x, u),
        draws(F16, (80, 128), (64, 128), (64, 128)),
        lambda x, g, u: silu(x @ g.T) * (x @ u.T),
    ),
    "a gated pair in one weight": (swiglu, draws(F16, (1, 80, 128), (128, 128)), lambda x, w: silu(x @ w[:64].T) * (x @ w[64:].T)),
    "results that go to heads": (to_heads, draws(F16, (2, 40, 128), (64, 128)), lambda x, w: (x @ w.T).reshape(2, 40, 2, 32).swapaxes(1, 2)),
    "a batch": (R.matmul, draws(F16, (3, 80, 128), (3, 128, 64)), np.matmul),
    "two kinds of fp8": (
        lambda a, b: R.astype(R.linear(a, b, out_dtype="float32"), F16),
        [*draws("float8_e4m3fn", (80, 256)), *draws("float8_e5m2", (64, 256))],
        lambda a, b: a @ b.T,
    ),
}  # fmt: skip


def wide(arrays):
    return [array.astype("f8") for array in arrays]


@pytest.mark.anywhere
@pytest.mark.parametrize("name", FUSED)
def test_one_kernel(name):
    body, arrays, reference = FUSED[name]
    (source,) = kernels_of(mod := graph_of(body, arrays)).values()
    assert "ma_wgmma_m64" in source and "ma_cp_async_bulk_tensor" in source
    assert_close(result_of(mod, arrays), reference(*wide(arrays)))


@pytest.mark.anywhere
def test_fp8_that_is_not_contiguous_along_k():
    arrays = draws("float8_e4m3fn", (80, 256), (256, 64))
    mod = graph_of(lambda a, b: R.matmul(a, b, out_dtype="float32"), arrays)
    assert_close(result_of(mod, arrays), np.matmul(*wide(arrays)))


@pytest.mark.parametrize(
    ("arch", "dtype", "rows"), [("sm_80", F16, 64), ("sm_80", "float32", 64), ("sm_90a", F16, 1)]
)
def test_no_weight_is_transposed_on_any_route(arch, dtype, rows):
    mod = graph_of(R.linear, draws(dtype, (rows, 128), (256, 128)))
    assert len(kernels_of(mod, arch)) == 1


@pytest.mark.anywhere
@pytest.mark.parametrize(("left", "right", "body"), [("int8", "int8", R.linear), ("uint8", "int8", R.matmul)])
def test_integers_are_exact(left, right, body):
    a, b = (
        np.random.default_rng(0).integers(0, 256, (n, 208)).astype(t) for n, t in ((70, left), (208, right))
    )
    mod = graph_of(
        lambda x, y: (
            body(R.astype(x, "int32"), R.astype(y, "int32"))
            if left != right
            else body(x, y, out_dtype="int32")
        ),
        [a, b],
    )
    assert any("m16n8k32" in source for source in kernels_of(mod, "sm_80").values())
    wanted = a.astype("i4") @ (b.T if body is R.linear else b).astype("i4")
    np.testing.assert_array_equal(result_of(mod, [a, b], cuda_target("sm_80")), wanted)


def convolved(x, w, stride=1, padding=0, dilation=1, groups=1):
    """Channels first, in any number of dimensions."""
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * rank)
    sizes = [
        (n - (r - 1) * dilation - 1) // stride + 1 for n, r in zip(x.shape[2:], w.shape[2:], strict=True)
    ]
    x, w, y = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:]), 0
    for tap in itertools.product(*map(range, w.shape[3:])):
        window = x[
            ...,
            *(
                slice(t * dilation, t * dilation + (n - 1) * stride + 1, stride)
                for t, n in zip(tap, sizes, strict=True)
            ),
        ]
        y = y + np.einsum("ngc...,goc->ngo...", window, w[..., *tap])
    return y.reshape(len(y), -1, *sizes)


def transposed(x, w, stride, padding, extra=0, dilation=1):
    rank = x.ndim - 2
    spread = np.zeros([*x.shape[:2], *((n - 1) * stride + 1 + extra for n in x.shape[2:])])
    spread[..., *(slice(0, (n - 1) * stride + 1, stride) for n in x.shape[2:])] = x
    flipped = np.flip(w, tuple(range(2, 2 + rank))).swapaxes(0, 1)
    return convolved(spread, flipped, 1, (w.shape[2] - 1) * dilation - padding, dilation)


LAST, FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
CONVOLUTIONS = {
    "3 by 3": (lambda x, w: R.nn.conv2d(x, w, 1, 1), (2, 16, 12, 12), (32, 16, 3, 3), lambda x, w: convolved(x, w, 1, 1)),
    "1 by 1": (R.nn.conv2d, (2, 64, 32, 32), (32, 64, 1, 1), convolved),
    "1 by 1, strided": (lambda x, w: R.nn.conv2d(x, w, 2), (2, 64, 14, 14), (32, 64, 1, 1), lambda x, w: convolved(x, w, 2)),
    "a stem": (lambda x, w: R.nn.conv2d(x, w, 2, 3), (1, 3, 20, 20), (32, 3, 7, 7), lambda x, w: convolved(x, w, 2, 3)),
    "grouped": (lambda x, w: R.nn.conv2d(x, w, 1, 1, groups=4), (1, 32, 10, 10), (32, 8, 3, 3), lambda x, w: convolved(x, w, 1, 1, groups=4)),
    "dilated, channels last": (
        lambda x, w: R.nn.conv2d(x, w, 1, 2, 2, data_layout="NHWC", kernel_layout="HWIO"), (2, 10, 10, 16), (3, 3, 16, 32),
        lambda x, w: convolved(x.transpose(FIRST), w.transpose(3, 2, 0, 1), 1, 2, 2).transpose(LAST),
    ),
    "dilated, in one dimension": (lambda x, w: R.nn.conv1d(x, w, 1, 2, 2), (2, 20, 50), (32, 20, 3), lambda x, w: convolved(x, w, 1, 2, 2)),
    "in three": (lambda x, w: R.nn.conv3d(x, w, 2, 1), (1, 8, 7, 8, 9), (16, 8, 3, 3, 3), lambda x, w: convolved(x, w, 2, 1)),
    "transposed": (lambda x, w: R.nn.conv2d_transpose(x, w, 2, 1), (2, 16, 8, 8), (16, 8, 4, 4), lambda x, w: transposed(x, w, 2, 1)),
    "transposed, channels last, with more at the end": (
        lambda x, w: R.nn.conv2d_transpose(x, w, 2, 1, 1, data_layout="NHWC"), (2, 6, 7, 16), (16, 8, 3, 3),
        lambda x, w: transposed(x.transpose(FIRST), w, 2, 1, 1).transpose(LAST),
    ),
    "transposed and dilated": (lambda x, w: R.nn.conv1d_transpose(x, w, 3, 4, 0, 2), (2, 16, 30), (16, 8, 5), lambda x, w: transposed(x, w, 3, 4, 0, 2)),
}  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    body, image, weights, reference = CONVOLUTIONS[name]
    mod = graph_of(body, arrays := draws(F16, image, weights))
    assert any("ma_wgmma_m64" in source for source in kernels_of(mod).values())
    assert_close(result_of(mod, arrays), reference(*wide(arrays)))


@pytest.mark.anywhere
def test_a_transposed_convolution_is_rounded_before_it_is_spread():
    arrays = x, w = draws(F16, (1, 16, 8, 8), (16, 8, 4, 4))
    mod = graph_of(lambda x, w: R.astype(R.nn.conv2d_transpose(x, w, 2, 1, out_dtype="float32"), F16), arrays)
    assert "float*" not in kernels_of(mod)["spread_kernel"].partition("{")[0]
    assert_close(result_of(mod, arrays), transposed(*wide([x, w]), 2, 1))
