import re

import pytest
import tvm

from .stock import arrays, kernel, lines_of

# An expression of floats, and what the CUDA has in its place.
SIMPLIFIED = {
    "x - x": "0x0p+0f",
    "(x + y) - x": "y",
    "T.Select(t < 8, x, y) - x": "((t < 8) ? 0x0p+0f : (y - x))",
    "T.Mul(x, T.float32(0))": "0x0p+0f",
    "T.Div(T.float32(0), x)": "0x0p+0f",
    "T.Select(T.EQ(x, x), x, y)": "x",
    "T.Select(T.NE(x, x), x, y)": "y",
    "T.Select(T.Not(x < y), x, y)": "((y <= x) ? x : y)",
    "T.Select(x < y or y <= x, x, y)": "x",
    "T.Select(x < y or y < x, x, y)": "((x != y) ? x : y)",
    "T.Add(x, T.float32(0))": "x",
    "T.Cast('float32', T.Cast('float16', T.int32(2049)))": "0x1.002p+11f",  # 2049, which float16 lacks
}


def statements_of(body):
    func = kernel(f"{arrays('float32')}, x: T.float32, y: T.float32", body)
    return [re.sub(r"/\*.*?\*/", "", line) for line in lines_of(func)]


@pytest.mark.parametrize("expression", SIMPLIFIED)
def test_an_identity_of_real_numbers_is_applied(expression):
    assert f"B_ptr[t] = {SIMPLIFIED[expression]};" in statements_of(f"B[t] = {expression}")


def test_the_opposite_order_is_assumed_in_an_else():
    assert "B_ptr[t] = x;" in statements_of(
        "if x < y:\n    A[t] = y\nelse:\n    B[t] = T.Select(y <= x, x, y)"
    )


def test_a_division_by_zero_raises():
    with pytest.raises(tvm.error.InternalError, match="Divide by zero"):
        statements_of("B[t] = T.Div(x, T.float32(0))")
