"""TF32. Results are compared with exact sums of rounded factors, so truncating or not rounding both fail."""

import numpy as np
import pytest
from tvm import relax

import tvm_memaccess as ma
from benchmarks.workloads.products import Matmul
from tests.support.attention import whole
from tests.support.compiled import codes, cuda
from tests.support.hopper import HOPPER, TWO_SMS, draws, graph_of, kernels_of, result_of
from tvm_memaccess.build import toolchain
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.core.choices import KEY, MMA_TILES, VALUES, Choice

from .test_hopper import CONVOLUTIONS, FIRST, LAST, convolved, silu

R, F32 = relax.op, "float32"
AMPERE = cuda_target("sm_80")
TF32 = ma.Options(tf32=True, device=TWO_SMS)


def rounded(x):
    """To 11 significant bits, with ties to even."""
    fraction, exponent = np.frexp(x.astype("f8"))
    return np.ldexp(np.rint(fraction * 2048), exponent - 11)


def without_ties(arrays):
    """Before sm_90 those go away from zero."""
    return [(x.view("u4") | 1).view(F32) for x in arrays]


def assert_near(got, wanted, tolerance=1e-5):
    np.testing.assert_allclose(got, wanted, 0, tolerance * abs(wanted).max())


def assert_right(work, target=HOPPER, **choice):
    func = work.func.with_attr(KEY, Choice(**choice).encode())
    inputs = without_ties(work.inputs(np))

    def reference(*arrays):
        a, b, *others = (x.get() if hasattr(x, "get") else x for x in arrays)
        return work.reference(rounded(a).astype(F32), rounded(b).astype(F32), *others)

    ma.check(func, target, *inputs, reference=reference, tolerance=3e-5, options=TF32)


def matmul(*sizes, **how):
    return Matmul(*sizes, F32, **how)


WORKS = {
    "both along K, in clusters": (matmul(256, 128, 256), {"tile": 11}),
    "the right one through registers": (matmul(72, 136, 100, layout="kt"), {}),
    "the left one, with a bias": (matmul(136, 72, 100, layout="tk", fused=True), {}),
    "neither along K": (matmul(72, 136, 100, layout="tt"), {}),
    "odd lines, in parts": (matmul(129, 131, 137), {"parts": 2}),
    "symbolic lines that TMA cannot fetch": (matmul(40, 72, 37, symbolic="k"), {}),
}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", WORKS)
def test_by_wgmma(name):
    assert_right(WORKS[name][0], **WORKS[name][1])


@pytest.mark.anywhere
@pytest.mark.parametrize("layout", ["kk", "kt", "tk", "tt"])
def test_by_mma(layout):
    assert_right(matmul(40, 72, 52, layout=layout), AMPERE)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", VALUES["tile"][::3])
def test_tiles_on_the_gpu(tile):
    assert_right(matmul(520, 328, 600, layout="tk" if tile < MMA_TILES + 10 else "kt"), tile=tile)


@pytest.mark.anywhere
@pytest.mark.parametrize("body", [R.linear, R.matmul])
def test_ties_go_to_even_and_special_values_stay(body):
    x = (draws(F32, (64, 64))[0].view("u4") >> 13 << 13 | 1 << 12).view(F32)
    x[0], x[1], x[2] = np.inf, np.uint32(0x7F800001).view(F32), 0
    arrays = [x, np.eye(64, dtype=F32)]
    got = result_of(graph_of(body, arrays), arrays, tf32=True)
    assert np.isnan(got[:2]).all()
    np.testing.assert_array_equal(got[2:], rounded(x[2:]))


@pytest.mark.parametrize("layout", ["kk", "kt"])
def test_a_large_one_is_one_kernel_with_no_spills(layout):
    source = cuda(matmul(4096, 4096, 4096, layout=layout).func, "sm_90a", tf32=True)
    sass = toolchain.to_sass(source, "sm_90a")
    assert "HGMMA.64x256x8.F32.TF32" in sass and "STL" not in sass and "packed" not in source


def test_it_is_off_unless_asked_for_and_is_reported():
    func = matmul(128, 128, 128).func
    assert "tf32" not in cuda(func, "sm_90a") + cuda(func, "sm_80")
    assert "tf32" in codes(func, "schedule", tf32=True)


@pytest.mark.anywhere
def test_a_gated_pair():
    arrays = draws(F32, (80, 128), (64, 128), (64, 128))
    mod = graph_of(lambda x, g, u: R.nn.silu(R.linear(x, g)) * R.linear(x, u), arrays)
    x, g, u = map(rounded, arrays)
    assert len(kernels_of(mod, tf32=True)) == 1
    assert_near(result_of(mod, arrays, tf32=True), silu(x @ g.T) * (x @ u.T))


@pytest.mark.anywhere
@pytest.mark.parametrize(
    "name", ["1 by 1", "a stem", "grouped", "dilated, channels last", "in three", "transposed"]
)
def test_convolutions(name):
    body, image, weights, reference = CONVOLUTIONS[name]
    mod = graph_of(body, arrays := draws(F32, image, weights))
    assert any("tf32" in source for source in kernels_of(mod, tf32=True).values())
    assert_near(result_of(mod, arrays, tf32=True), reference(*map(rounded, arrays)))


@pytest.mark.anywhere
def test_views_with_channels_last_are_read_where_they_lie():
    def body(x, w):
        return R.permute_dims(R.nn.conv2d(R.permute_dims(x, FIRST), R.permute_dims(w, FIRST), 1, 1), LAST)

    mod = graph_of(body, arrays := draws(F32, (2, 9, 9, 16), (32, 3, 3, 16)))
    assert len(kernels_of(mod, tf32=True)) == 1
    wanted = convolved(*(rounded(x).transpose(FIRST) for x in arrays), 1, 1).transpose(LAST)
    assert_near(result_of(mod, arrays, tf32=True), wanted)


@pytest.mark.anywhere
def test_only_the_kinds_of_operator_that_a_module_names():
    def body(x, w, v):
        return R.matmul(R.reshape(R.nn.conv2d(x, w), (32, 64)), v)

    x, w, v = arrays = draws(F32, (1, 32, 8, 8), (32, 32, 1, 1), (64, 32))
    mod = graph_of(body, arrays).with_attr("memaccess.tf32", ["convolutions"])
    assert_near(result_of(mod, arrays), convolved(rounded(x), rounded(w)).reshape(32, 64) @ v)


@pytest.mark.anywhere
@pytest.mark.parametrize("how", [{"width": 64, "mask": "TopLeft"}, {"width": 40, "heads": (4, 2)}], ids=str)
def test_attention(how):
    body, arrays, wanted = whole(70, 70, dtype=F32, **how)
    mod = graph_of(body, arrays)
    (source,) = kernels_of(mod, tf32=True).values()
    assert "m16n8k8" in source
    assert_near(result_of(mod, arrays, tf32=True), wanted, 1e-3)
