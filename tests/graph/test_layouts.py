"""Images between convolutions have their channels last, and the results stay the same."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

from tests.support.hopper import assert_close, draws, graph_of, result_of
from tests.support.relax_graphs import graph
from tvm_memaccess.graph.layouts import with_channels_last
from tvm_memaccess.ir.nodes import calls_in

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


def with_other_broadcasts(x, u, v, row, column):
    return conv(conv(conv(x, u) * row + column, v), v)


def with_two_results(x, u, v):
    return (y := conv(conv(x, u), v)), conv(y, v, dilation=(1, 2))


def with_an_image_as_filter(x, u, v):
    return op.nn.conv2d(y := conv(conv(conv(x, u), v), v), y)


# name: (the function, the shapes after the image's and the filter's)
GRAPHS = {
    "residual": (residual, POINT, CHANNELS),
    "pooled": (pooled, POINT),
    "joined channels": (joined(1), (8, 16, 1, 1)),
    "joined columns": (joined(-1), POINT),
    "gated": (gated, POINT),
    "other broadcasts": (with_other_broadcasts, POINT, (4,), (6, 1)),
    "two results": (with_two_results, POINT),
    "an image as a filter": (with_an_image_as_filter, POINT),
}


def layouts(mod):
    return [str(call.attrs.data_layout) for call in calls_in(mod["main"].body, "relax.nn.conv2d")]


def on_the_cpu(mod, arrays):
    machine = relax.VirtualMachine(relax.build(mod, "llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, arrays))
    return [x.numpy() for x in ([results] if hasattr(results, "numpy") else results)]


def signs(*shapes):
    """Their sums are exact in any order, and stay within float16's range."""
    return [(np.sign(x) * (abs(x) > 1)).astype("float16") for x in draws("float32", IMAGE, FILTER, *shapes)]


@pytest.mark.parametrize("name", GRAPHS)
def test_the_results_stay(name):
    function, *shapes = GRAPHS[name]
    before = graph(function, *(arrays := signs(*shapes)), symbolic=[2] * (name == "residual"))
    after = with_channels_last(before)
    assert "NHWC" in layouts(after) and set(layouts(before)) == {"NCHW"}
    for got, wanted in zip(on_the_cpu(after, arrays), on_the_cpu(before, arrays), strict=True):
        assert_close(got, wanted.astype("f8"))


@pytest.mark.anywhere
@pytest.mark.parametrize("name", ["residual", "pooled"])
def test_the_kernels_are_right(name):
    function, *shapes = GRAPHS[name]
    mod = graph_of(function, arrays := signs(*shapes))
    assert_close(result_of(mod, arrays), on_the_cpu(mod, arrays)[0].astype("f8"))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x, u: conv(x, u), "float16"),
        (lambda x, u: conv(conv(x, u), u), "float32"),
        (lambda x, u: conv(op.nn.softmax(conv(x, u), 1), u), "float16"),
    ],
)
def test_channels_stay_first_where_nothing_is_gained(function, dtype):
    assert set(layouts(with_channels_last(graph_of(function, draws(dtype, IMAGE, FILTER))))) == {"NCHW"}
