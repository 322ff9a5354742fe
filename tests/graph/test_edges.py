"""Relax's operators mean what NumPy's do for zeros, infinities, NaN and large values."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import tvm_memaccess as ma
from tests.support.attention import whole
from tests.support.edges import CHOICES, SUMS, assert_right_at_the_edges, rows
from tests.support.hopper import assert_close, graph_of, result_of
from tests.support.relax_graphs import assert_right

pytestmark = pytest.mark.anywhere
X = np.array([1, np.nan, 0, -np.inf], "float32")


@pytest.mark.parametrize("rules", [True, False])
def test_a_product_or_quotient_with_zero_may_be_nan(rules):
    def arithmetic(x, zero):
        return x * zero, zero / x, x / zero

    zero, options = relax.const(0.0), ma.Options(rules=rules)
    assert_right(lambda x: arithmetic(x, zero), lambda x: arithmetic(x, 0), X, options=options)


def test_a_tensor_may_be_filled_with_infinity_or_nan():
    def function(x):
        hidden = op.where(op.cumsum(x) > relax.const(1.5), op.full_like(x, relax.const(-np.inf)), x)
        return hidden, op.full((2,), relax.const(np.nan), "float16")

    assert_right(function, lambda _: (np.array([1, -np.inf]), np.full(2, np.nan)), np.ones(2, "float32"))


@pytest.mark.parametrize("rules", [True, False])
def test_a_choice_may_be_between_numbers(rules):
    def function(x):
        test = x < relax.const(0.5)
        return op.where(test, relax.const(np.inf), x), op.where(test, relax.const(-2.0), relax.const(np.nan))

    assert_right(
        function,
        lambda x: (np.where(x < 0.5, np.inf, x), np.where(x < 0.5, -2, np.nan)),
        X,
        options=ma.Options(rules=rules),
    )


def edge_rows(dtype, scale, length=40):
    return rows(np.random.default_rng(0), (4, 4, length), dtype, scale)


@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_is_exact(name):
    assert_right_at_the_edges(name, edge_rows("float32", "extreme"), 2)


@pytest.mark.parametrize("name", ["max", "argmin", "topk", "max_pool"])
def test_a_choice_is_exact_without_the_rules(name):
    assert_right_at_the_edges(name, edge_rows("float16", "usual"), 1, options=ma.Options(rules=False))


@pytest.mark.parametrize("name", ["variance", "layer_norm", "instance_norm", "group_norm", "log_add_exp"])
def test_far_from_zero(name):
    x = np.random.default_rng(0).standard_normal((2, 4, 64)).astype("float32") + 3000
    assert_right_at_the_edges(name, x, 2)


@pytest.mark.parametrize("name", ["avg_pool", "instance_norm", "group_norm", "batch_norm"])
def test_16_bit_values_are_summed_in_float32(name):
    x = np.random.default_rng(0).uniform(100, 900, (2, 4, 512)).astype("float16")
    assert_right_at_the_edges(name, x, 2)


@pytest.mark.parametrize("name", ["softmax", "softplus", "floor_mod", "selu"])
def test_special_values_in_arithmetic(name):
    assert name in SUMS
    assert_right_at_the_edges(name, edge_rows("float16", "offset") - np.float16(15), 2)


def test_argmax_of_the_least_integers_is_an_index():
    assert_right(lambda x: op.argmax(x, 1), lambda x: x.argmax(1), np.full((2, 5), -128, "int8"))


def test_a_median_over_several_axes():
    x = np.random.default_rng(0).standard_normal((3, 4, 5)).astype("float32")
    assert_right(lambda x: op.median(x, [0, 2]), lambda x: np.median(x, (0, 2)), x)


def test_a_sort_along_a_symbolic_first_axis():
    assert_right(
        lambda x: op.sort(x, 0),
        lambda x: np.sort(x, 0),
        edge_rows("float32", "usual", 3)[:3, 0, :2].copy(),
        symbolic=[3],
    )


def test_an_attention_that_is_not_fused_keeps_its_window_and_its_low_scores():
    body, arrays, wanted = whole(5, 9, 264, (4, 2), scale=-3.0, mask="BottomRight", window=2)
    assert_close(result_of(graph_of(body, arrays), arrays), wanted)
