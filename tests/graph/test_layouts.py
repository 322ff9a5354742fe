"""Images between convolutions have their channels last, and the results stay the same."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import tvm_memaccess as ma
from tests.support.hopper import HOPPER, assert_close, draws, graph_of, result_of
from tests.support.relax_graphs import graph, on_the_cpu, planned_shapes
from tvm_memaccess.graph.automatic import fused

IMAGE, FILTER, POINT, CHANNELS = (2, 8, 6, 4), (8, 8, 3, 3), (8, 8, 1, 1), (8, 1, 1)


def conv(x, w, **settings):
    return op.nn.conv2d(x, w, padding=int(w.ty.shape.values[2]) // 2, **settings)


def residual(x, u, v, bias):
    y = op.nn.relu(conv(x, u) + bias)
    return conv(op.nn.relu(conv(y, u) * relax.const(0.125, "float16") + y), v, strides=(2, 1))


def pooled(x, u, v):
    y = op.nn.max_pool2d(conv(x, u), (3, 2), (2, 1), (1, 0), ceil_mode=True)
    return conv(op.nn.avg_pool2d(y, (2, 3), padding=(0, 1), count_include_pad=False), v)


def joined(axis):
    return lambda x, u, v: conv(op.concat([y := conv(x, u), op.nn.relu(conv(y, u))], axis), v)


def gated(x, u, v):
    y = conv(conv(conv(x, u), v), v)
    return conv(y * op.sigmoid(op.mean(y, [2, 3], keepdims=True)), v)


def separable(x, u, v, w):
    return conv(op.nn.relu(conv(conv(conv(x, u), v), w, groups=8)), v)


def normed(x, u, v, w):
    return conv(op.nn.group_norm(conv(conv(x, u), v), w, w, 2, 1, [2, 3]), v)


def with_other_broadcasts(x, u, v, row, column):
    return conv(conv(conv(x, u) * row + column, v), v)


def with_two_results(x, u, v):
    return (y := conv(conv(x, u), v)), conv(y, v, dilation=(1, 2))


def with_an_image_as_filter(x, u, v):
    return op.nn.conv2d(y := conv(conv(conv(x, u), v), v), y, out_dtype="float32")


# name: (the function, the shapes after the image's and the filter's)
GRAPHS = {
    "residual": (residual, POINT, CHANNELS),
    "pooled": (pooled, POINT),
    "joined channels": (joined(1), (8, 16, 1, 1)),
    "joined columns": (joined(-1), POINT),
    "separable": (separable, POINT, (8, 1, 3, 3)),
    "normed": (normed, POINT, (8,)),
    "gated": (gated, POINT),
    "other broadcasts": (with_other_broadcasts, POINT, (4,), (6, 1)),
    "two results": (with_two_results, POINT),
    "an image as a filter": (with_an_image_as_filter, POINT),
}


def signs(*shapes):
    """Their sums are exact in any order, and stay within float16's range."""
    return [(np.sign(x) * (abs(x) > 1)).astype("float16") for x in draws("float32", IMAGE, FILTER, *shapes)]


@pytest.fixture
def always(monkeypatch):
    """Images this small gain nothing, so every region is made to change."""
    monkeypatch.setattr("tvm_memaccess.graph.planning.layouts._LEAST_GAIN", -1e9)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_results_stay(name, always):
    function, *shapes = GRAPHS[name]
    before = graph(function, *(arrays := signs(*shapes)), symbolic=[2] * (name == "residual"))
    after = fused(before, HOPPER)
    assert any(shape[1:] == (6, 4, 8) for shape in planned_shapes(after))
    for got, wanted in zip(on_the_cpu(after, arrays), on_the_cpu(before, arrays), strict=True):
        assert_close(got, wanted.astype("f8"))


@pytest.mark.anywhere
@pytest.mark.parametrize("name", ["residual", "pooled", "separable", "joined channels"])
def test_the_kernels_are_right(name, always):
    function, *shapes = GRAPHS[name]
    mod = graph_of(function, arrays := signs(*shapes))
    assert_close(result_of(mod, arrays), on_the_cpu(mod, arrays)[0].astype("f8"))


def chain(convolve, count):
    def function(x, w):
        for _ in range(count):
            x = op.nn.relu(convolve(x, w, padding=1))
        return x

    return function


@pytest.mark.parametrize(
    ("convolve", "pixels", "dtype"),
    [
        (op.nn.conv1d, (3000,), "bfloat16"),
        (op.nn.conv2d, (56, 60), "float16"),
        (op.nn.conv2d, (56, 60), "float32"),
        (op.nn.conv3d, (10, 20, 30), "float16"),
    ],
)
def test_channels_go_last_between_convolutions_and_not_for_one_alone(convolve, pixels, dtype):
    arrays = draws(dtype, (16, 64, *pixels), (64, 64, *[3] * len(pixels)))
    for count in 1, 4:
        mod = ma.Options(tf32=True).attach(graph(chain(convolve, count), *arrays))
        assert ((16, *pixels, 64) in planned_shapes(fused(mod, HOPPER))) == (count > 1)


def test_a_filter_that_is_a_constant_is_transposed_when_compiling():
    x, w = draws("float16", (16, 64, 56, 56), (64, 64, 3, 3))
    mod = fused(graph(lambda x: chain(op.nn.conv2d, 4)(x, relax.const(w)), x), HOPPER)
    assert (16, 56, 56, 64) in planned_shapes(mod) and (64, 3, 3, 64) not in planned_shapes(mod)


def test_transposes_around_a_convolution_cancel_ours_and_its_softmax_joins_it():
    def function(x, w):
        y = chain(op.nn.conv2d, 1)(op.permute_dims(x, (0, 3, 1, 2)), op.permute_dims(w, (0, 3, 1, 2)))
        return op.nn.softmax(op.permute_dims(y, (0, 2, 3, 1)))

    mod = fused(graph(function, *draws("float16", (16, 56, 60, 64), (64, 3, 3, 64))), HOPPER)
    assert planned_shapes(mod) == [(16, 56, 60, 64)]


def test_an_image_gets_its_channels_back_before_it_is_enlarged():
    def function(x, w):
        y = chain(op.nn.conv2d, 4)(x, w)
        return op.repeat(op.repeat(y, 4, 2), 4, 3) * relax.const(2, "float16")

    shapes = planned_shapes(
        fused(graph(function, *draws("float16", (16, 64, 56, 56), (64, 64, 3, 3))), HOPPER)
    )
    assert (16, 56, 56, 64) in shapes and (16, 224, 224, 64) not in shapes
