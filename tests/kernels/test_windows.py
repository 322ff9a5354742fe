"""Pooling, depthwise convolution and resizing, and the floor under every other affine computation."""

import numpy as np
import pytest
from tvm import te, tirx, topi

import tvm_memaccess as ma
from tests.kernels.test_pairs import assert_as_on_the_cpu
from tests.support.compiled import TARGET, ptx
from tests.support.relax_graphs import normal, rules_of


def pool(kind, size, stride, margin, dilation=1, layout="NCHW"):
    rank = len(layout) - 2
    settings = [size] * rank, [stride] * rank, [dilation] * rank, [margin] * 2 * rank
    return lambda x: getattr(topi.nn, f"pool{rank}d")(x, *settings, kind, True, layout, False)


def depthwise(size, stride, margin):
    def function(x):
        w = te.compute((x.shape[1], 1, size, size), lambda c, _, i, j: x[0, c, i, j] * 2)
        return topi.nn.depthwise_conv2d_nchw(x, w, stride, margin, 1, "float32").astype("float16")

    return function


def gathered_sum(x):
    k = te.reduce_axis((0, 40))
    return te.compute(x.shape, lambda i, j: te.sum(tirx.abs(x[i, k] - x[k % 5, j]), k))


CASES = {
    "max pool": (pool("max", 3, 2, 1), (2, 9, 32, 32), "float16", "window"),
    "odd, dilated pool": (pool("avg", 3, 1, 1, 2), (3, 8, 19, 13), "float32", "window"),
    "channels last": (pool("max", 2, 2, 0, layout="NHWC"), (2, 23, 30, 24), "float32", "window"),
    "1-D pool of odd rows": (pool("avg", 4, 1, 2, layout="NCW"), (2, 9, 300), "float32", "window"),
    "1-D pool of many taps": (pool("max", 9, 1, 4, layout="NCW"), (2, 30, 101), "float32", "window"),
    "3-D pool": (pool("avg", 3, 2, 1, layout="NCDHW"), (1, 6, 15, 16, 16), "float32", "window"),
    "depthwise, and a cast": (depthwise(5, 1, 2), (2, 16, 14, 16), "float32", "window"),
    "resize": (lambda x: topi.image.resize2d(x, [0.0] * 4, (20, 24)), (2, 5, 9, 11), "float32", "window"),
    "pad": (lambda x: topi.nn.pad(x, (0, 0, 1, 2)), (2, 5, 9, 11), "float16", "window"),
    "distances": (gathered_sum, (70, 48), "float32", "window"),
    "outer and inner axes": (lambda x: topi.sum(x, (0, 2)), (9, 5, 100), "float32", "rows"),
    "strided rows": (lambda x: topi.max(topi.strided_slice(x, [0, 0], [3, 2000], [1, 2]), 1), (3, 2000), "float32", "rows"),
    "rows, then columns": (lambda x: x / topi.sum(x * x, 1, True) + topi.max(x, 0), (40, 72), "float32", "general"),
    "transpose, reshaped": (lambda x: topi.reshape(topi.transpose(x, (0, 2, 1)), (2, 3072)), (2, 48, 64), "float32", "transpose"),
    "any": (lambda x: topi.any(topi.greater(x, 2.5), 1), (30, 200), "float32", "rows"),
}  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("name", CASES)
def test_it_is_right_and_has_a_rule(name):
    function, shape, dtype, rule = CASES[name]
    assert rules_of(assert_as_on_the_cpu(lambda x: [function(x)], normal(*shape, dtype=dtype))) == {rule}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", ["max pool", "pad", "outer and inner axes"])
def test_the_same_with_symbolic_sizes(name):
    function, shape, dtype, rule = CASES[name]
    x = normal(*(n - n // 8 for n in shape), dtype=dtype)
    assert rules_of(assert_as_on_the_cpu(lambda x: [function(x)], x, symbolic=True)) == {rule}


def test_a_tile_and_its_halo_are_loaded_once_and_in_vectors():
    x = te.placeholder((64, 64, 56, 56))
    text = ptx(te.create_prim_func([x, topi.nn.pool2d(x, (3, 3), (1, 1), (1, 1), (1,) * 4, "max")]))
    rows = text.count("st.global.v4")
    assert rows > 1
    assert text.count("ld.global.nc.v4") == rows + 2


def test_concatenation_and_choices_load_vectors():
    x, y, mask = te.placeholder((4096, 64)), te.placeholder((4096, 64)), te.placeholder((4096, 128))
    joined = topi.concatenate([x, y], 1)
    func = te.create_prim_func(
        [x, y, mask, topi.where(topi.greater(mask, 0.0), mask, topi.exp(mask)) + joined]
    )
    assert ptx(func).count("ld.global") == ptx(func).count("ld.global.nc.v4") == 3


def test_a_load_that_data_keeps_in_bounds_is_not_made_early():
    x = te.placeholder((256,), name="X")
    y = te.compute((256,), lambda i: tirx.if_then_else(x[i] > 0, x[i + 4], 0.0))
    data = np.r_[np.ones(252), -np.ones(4)].astype("float32")
    ma.check(te.create_prim_func([x, y]), TARGET, data, reference=lambda x: np.r_[data[4:], np.zeros(4)])


def test_what_is_left_to_dlight_is_reported_with_its_share_of_the_gpu():
    a, b = (te.placeholder((64, 64), "float64") for _ in "ab")
    report = ma.explain(te.create_prim_func([a, b, topi.nn.matmul(a, b)]), TARGET)
    assert "of the GPU's threads" in next(d.message for d in report.decisions if d.code == "left-to-dlight")
