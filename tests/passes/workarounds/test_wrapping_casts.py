import numpy as np
import pytest

import tvm_memaccess as ma
from tests.support import compiled

from .stock import arrays, function, kernel, lines_of

T = np.arange(32)
# An input's type, an expression of int32, and its value.
CASES = [
    ("uint32", 'T.max(T.Cast("int32", A[t]), 0)', lambda a: np.maximum(a.astype("i4"), 0)),
    ("int8", 'T.Cast("int32", T.Cast("uint8", A[t])) // 128', lambda a: a.astype("u1") // 128),
    (
        "int32",
        'T.max(T.Cast("int32", T.Cast("int8", A[t] & 255)), 0)',
        lambda a: np.maximum(a.astype("i1"), 0),
    ),
    ("int32", 'T.Cast("int32", T.Cast("uint8", t - 20)) // 16', lambda _: (T - 20).astype("u1") // 16),
    (
        "int64",
        'T.if_then_else(A[t] >= T.int64(0), T.max(T.Cast("int32", A[t]), 0), 0)',
        lambda a: np.maximum(a.astype("i4"), 0) * (a >= 0),
    ),
]


def test_a_cast_is_taken_to_keep_its_operands_sign():
    dtype, expression, _ = CASES[0]
    assert "B_ptr[t] = ((int)A_ptr[t]);" in lines_of(
        kernel(arrays(dtype, 32, "int32"), f"B[t] = {expression}")
    )


@pytest.mark.parametrize(("dtype", "expression", "wanted"), CASES)
def test_ours_wraps_it_with_or_without_a_schedule(dtype, expression, wanted):
    params = arrays(dtype, 32, "int32")
    nest = (
        f'for i in range(32):\n  with T.sblock("B"):\n    t = T.axis.spatial(32, i)\n    B[t] = {expression}'
    )
    a = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 32, dtype)
    for func in kernel(params, f"B[t] = {expression}"), function(params, nest):
        np.testing.assert_array_equal(ma.simulate(func, compiled.TARGET, a), wanted(a))


def test_a_cast_that_fits_or_is_only_stored_stays():
    body = 'B[t] = T.Cast("uint8", A[t])\nB[t + 32] = T.Cast("uint8", t) // T.Cast("uint8", A[t] & 15)'
    assert "wrapping" not in compiled.cuda(kernel(arrays("int32", 64, "uint8"), body))


def test_a_hidden_cast_to_any_type_assembles():
    kinds = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    casts = (f'T.Cast("{kind}", A[t])' for kind in kinds)
    terms = (f'T.Cast("int64", T.max({cast}, T.{kind}(3)))' for cast, kind in zip(casts, kinds, strict=True))
    func = kernel(
        arrays("uint64", 32, "int64"),
        f"B[t] = {' + '.join(terms)} + T.Cast('int64', T.Cast('uint64', B[t]) % T.uint64(7))",
    )
    assert all(f"wrapping_add_{kind}(" in compiled.cuda(func) for kind in kinds)
    assert "st.global" in compiled.ptx(func)
