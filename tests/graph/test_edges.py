"""Zeros, infinities and NaN that a Relax module has as constants mean what they do in NumPy."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import tvm_memaccess as ma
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
