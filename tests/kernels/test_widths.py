"""Integers keep their width, and sums of narrow floats are kept in float32."""

import numpy as np
import pytest
from tvm import te, tirx, topi

import tvm_memaccess as ma
from tests.support.compiled import cuda, ptx
from tests.support.tensors import assert_gives, function, normal, over, tensor
from tvm_memaccess.core.arch import cuda_target

IDS = np.random.default_rng(1).integers(0, 1 << 40, 64)


@pytest.mark.anywhere
@pytest.mark.parametrize("index", [lambda i: i % 1000, lambda i: i // (1 << 32), lambda i: (i * 3 + 1) % 997])
def test_arithmetic_on_64_bit_ids(index):
    table, ids, values = tensor((1000, 8)), tensor((64,), "int64", "ids"), normal(1000, 8)
    rows = te.compute(over(64, 8), lambda i, j: table[index(ids[i]), j])
    assert_gives(function(table, ids, rows), [values, IDS], values[index(IDS)])


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("count", "index"), [(44100, lambda i: i * 96001 // 44100), (5003, lambda i: i * i * 1000003 % 5003)]
)
def test_a_small_index_may_pass_through_large_values(count, index):
    x, values = tensor((96002,)), normal(96002)
    y = te.compute(over(count), lambda i: x[index(i)])
    assert_gives(function(x, y), [values], values[index(np.arange(count))])


def test_an_index_that_is_proved_to_fit_is_narrowed():
    x = tensor((512, 512))
    assert "int64_t)" not in cuda(function(x, topi.flip(x, 0))).partition("__launch_bounds__")[2]


def test_over_2_to_the_31_terms_are_counted():
    x, (j, k) = tensor((140000,), name="Signal"), (te.reduce_axis(over(0, n)) for n in (49152, 65536))
    assert "Signal" in cuda(function(x, te.compute(over(4), lambda i: te.sum(x[i + j + k], [j, k]))))


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("shape", "axes"),
    [(("batch", 500, 63), 1), ((2, 500, 63), (1, 2)), ((2, 500, "n"), (1, 2))],
    ids=["by a rule", "in long rows", "by dlight"],
)
def test_a_bfloat16_sum_does_not_stall(shape, axes):
    x, values = (
        tensor(shape, "bfloat16"),
        np.random.default_rng(0).uniform(0.5, 1, (2, 500, 63)).astype("bfloat16"),
    )
    assert_gives(function(x, topi.sum(x, axes)), [values], values.astype("float32").sum(axes), tolerance=4e-3)


@pytest.mark.anywhere
def test_a_float16_sum_may_pass_through_large_values():
    x, values = tensor((3, 4), "float16"), np.array([[6e4, 6e4, -6e4, -59968]] * 3, "float16")
    assert_gives(function(x, topi.sum(x, 1)), [values], np.full(3, 32))


@pytest.mark.anywhere
def test_fp8_maxima_and_comparisons():
    x, values = tensor((64, 256), "float8_e4m3fn"), normal(64, 256, dtype="float8_e4m3fn")
    largest = topi.max(x, 1, keepdims=True)
    func, wide = function(x, largest, topi.equal(x, largest)), values.astype("float32")
    assert "ld.global" in ptx(func)
    assert_gives(func, [values], (wide.max(1, keepdims=True), wide == wide.max(1, keepdims=True)))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_is_converted_exactly_where_the_gpu_lacks_it(dtype):
    """TVM's own conversions take a zero for 2**-7."""
    every = np.arange(256, dtype="uint8").view(dtype)
    x, wide = tensor((256,), dtype), every.astype("float32")
    decode = function(x, topi.cast(x, "float32"))
    np.testing.assert_array_equal(ma.simulate(decode, cuda_target("sm_80"), every), wide)
    finite = np.sort(wide[np.isfinite(wide)])
    values = np.concatenate(
        [finite, (finite[1:] + finite[:-1]) / 2, finite * 1.01, [1e9, -np.inf, np.nan]], dtype="f4"
    )
    x = tensor(values.shape)
    encode = function(x, topi.cast(x, dtype))
    wanted = np.clip(values, finite[0], finite[-1]).astype(dtype).astype("float32")
    np.testing.assert_array_equal(ma.simulate(encode, cuda_target("sm_80"), values).astype("float32"), wanted)
    assert "st.global" in ptx(encode, "sm_80") and "st.global" in ptx(decode, "sm_80")


@pytest.mark.anywhere
def test_padding_times_infinity_is_nan():
    x, scale, values = tensor((5, 33)), tensor((), name="S"), np.ones((5, 33), "float32")
    padded = topi.nn.pad(x, (1, 0))
    y = te.compute(padded.shape, lambda i, j: tirx.Mul(padded[i, j], scale[()]))
    wanted = np.pad(values * np.inf, ((1, 1), (0, 0)), constant_values=np.nan)
    assert_gives(function(x, scale, y), [values, np.array(np.inf, "float32")], wanted)
