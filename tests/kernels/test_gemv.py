"""A norm of one row is computed by the products that read it, and those share a launch."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import tvm_memaccess as ma
from tests.fuzz_decoders import judge
from tests.support.quantised import quantised
from tests.support.relax_graphs import assert_right, calls, normal, rules_of

pytestmark = pytest.mark.anywhere


def emit(value):
    return relax.BlockBuilder.current().emit(value)


def rms(x, gain):
    return x / np.sqrt((x * x).mean() + 1e-5) * gain


def silu(x):
    return x / (1 + np.exp(-x))


def gated(x, gain, w):
    halves = emit(op.split(op.linear(op.nn.rms_norm(x, gain), w), 2, -1))
    return op.nn.silu(halves[0]) * halves[1]


def gated_in_numpy(x, gain, w):
    gate, value = np.split(rms(x, gain) @ w.T, 2, -1)
    return silu(gate) * value


def three(x, gain, *matrices):
    y = emit(op.nn.rms_norm(x, gain))
    return tuple(op.linear(y, w) for w in matrices)


def with_its_row(x, gain, w, bias):
    y = emit(op.nn.layer_norm(x + gain, gain, gain, -1))
    return y, op.linear(y, w, bias)


def with_its_row_in_numpy(x, gain, w, bias):
    y = rms(x + gain - (x + gain).mean(), gain) + gain
    return y, y @ w.T + bias


# name: (function, reference, the rows of each matrix, further shapes)
CASES = {
    "halves of one matrix": (gated, gated_in_numpy, [48], []),
    "two matrices": (lambda x, g, u, v: op.nn.silu(op.linear(y := emit(op.nn.rms_norm(x, g)), u)) * op.linear(y, v), lambda x, g, u, v: silu(rms(x, g) @ u.T) * (rms(x, g) @ v.T), [20, 20], []),
    "queries, keys and values": (three, lambda x, g, *ws: tuple(rms(x, g) @ w.T for w in ws), [32, 7, 8], []),
    "a norm that is also a result": (with_its_row, with_its_row_in_numpy, [40], [(40,)]),
}  # fmt: skip


@pytest.mark.parametrize(("width", "dtype"), [(72, "float32"), (2048, "float16"), (2304, "bfloat16")])
@pytest.mark.parametrize("name", CASES)
def test_one_kernel(name, width, dtype):
    function, reference, rows, more = CASES[name]
    matrices = [normal(n + i, width)[i:] / width**0.5 for i, n in enumerate(rows)]
    arrays = [normal(1, 1, width), 1 + normal(width) / 8, *matrices, *(normal(*shape) for shape in more)]
    tolerance = 4e-2 if dtype == "bfloat16" else 5e-3
    mod = assert_right(function, reference, *(x.astype(dtype) for x in arrays), tolerance=tolerance)
    assert (calls(mod), rules_of(mod)) == (1, {"gemv"})


def test_a_product_of_a_product_waits_for_all_of_it():
    arrays = normal(1, 64), normal(64, 64) / 8, normal(65, 64)[1:] / 8
    mod = assert_right(lambda x, u, v: op.linear(op.linear(x, u), v), lambda x, u, v: x @ u.T @ v.T, *arrays)
    assert calls(mod) == 2


@pytest.mark.parametrize("seed", range(4))
def test_a_drawn_layer(seed):
    judge(seed)


@pytest.mark.parametrize(
    ("name", "width", "form"),
    [
        ("halves of one matrix", 2048, "words"),
        ("two matrices", 320, "int8 by row"),
        ("queries, keys and values", 4608, "bytes, through float32"),
        ("a norm that is also a result", 1088, "words"),
    ],
)
def test_one_kernel_with_quantised_weights(name, width, form):
    function, reference, rows, more = CASES[name]
    weights = [quantised(form, n, width, seed=i) for i, n in enumerate(rows)]
    vectors = [
        x.astype("float16")
        for x in (normal(1, 1, width), 1 + normal(width) / 8, *(normal(*shape) for shape in more))
    ]

    def unpacking(*tensors):
        packed = iter(tensors[len(vectors) :])
        matrices = [each.unpacked(*(next(packed) for _ in each.arrays)) for each in weights]
        return function(*tensors[:2], *matrices, *tensors[2 : len(vectors)])

    def wanted(*arrays):
        return reference(*arrays[:2], *(each.values for each in weights), *arrays[2 : len(vectors)])

    mod = assert_right(
        unpacking,
        wanted,
        *vectors,
        *(x for each in weights for x in each.arrays),
        tolerance=5e-3,
        options=None,
    )
    assert (calls(mod, ma.Options()), rules_of(mod, ma.Options())) == (1, {"gemv"})


@pytest.mark.parametrize(
    ("tokens", "width", "dtype"),
    [((2, 8), 2048, "float16"), ((3,), 200, "bfloat16"), ((9,), 1064, "float16")],
)
def test_products_of_a_few_tokens_share_a_launch(tokens, width, dtype):
    def function(x, u, v, w, bias):
        return op.linear(x, u, bias), op.nn.silu(op.linear(x, v)) * op.linear(x, w)

    matrices = (normal(n + i, width)[i:] / width**0.5 for i, n in enumerate((40, 17, 17)))
    arrays = (x.astype(dtype) for x in (normal(*tokens, width), *matrices, normal(40)))
    mod = assert_right(
        function,
        lambda x, u, v, w, b: (x @ u.T + b, silu(x @ v.T) * (x @ w.T)),
        *arrays,
        tolerance=4e-2 if dtype == "bfloat16" else 5e-3,
        options=None,
    )
    assert (calls(mod, ma.Options()), rules_of(mod, ma.Options())) == (1, {"gemv"})
