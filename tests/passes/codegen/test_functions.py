"""Functions mean on a GPU what they mean in the simulator, though TVM compiles with fast maths."""

import itertools
import re

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import tvm_memaccess as ma
from tests.support.compiled import TARGET, cuda, kernel, ptx
from tests.support.tensors import assert_gives, function, tensor
from tvm_memaccess.build import driver

SPECIAL = [0, 1, 2, 3, 0.5, 2.5, 1e-40, 1.2e-38, 1e5, 1e6, 2**24, 1e38, 3.4e38, np.inf, np.nan]
UNARY = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "sinh", "cosh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip
BINARY = {"pow": (tirx.pow, np.power), "divide": (tirx.div, np.divide), "fmod": (tirx.fmod, np.fmod)}


def in_a_kernel(expression, dtype="float32"):
    operands = {"x": "A[b, t]", "y": "A[b, t + 128]"}
    return kernel("B[b, t] = " + re.sub(r"\b[xy]\b", lambda name: operands[name[0]], expression), dtype=dtype)


@pytest.mark.parametrize(
    ("expression", "dtype", "helper"),
    [
        ("T.pow(x, T.float32(2))", "float32", "square"),
        ("T.pow(x, T.float16(2))", "float16", "square"),
        ("T.pow(x, y)", "float16", "pow"),
        ("T.sin(x) + T.tan(y)", "float32", "sin"),
        ("T.cos(x)", "bfloat16", "cos"),
        ("T.log(x) + T.tanh(y)", "float32", "log"),
        ("x / y", "float32", "divide"),
        ("T.floor(x / T.float32(3))", "float32", "divide_exactly"),
    ],
)
def test_what_fast_maths_gets_wrong_is_replaced(expression, dtype, helper):
    func = in_a_kernel(expression, dtype)
    assert f"ma_{helper}(" in cuda(func).partition("__launch_bounds__")[2]
    text = ptx(func)
    loaded = re.findall(r"ld\.global\S*\s+(%\w+)", text)
    assert loaded and not set(loaded) & set(re.findall(r"(?:sin|cos|tanh)\.approx\S*\s+%\w+, (%\w+)", text))


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("T.exp(x) + T.sigmoid(y) + T.rsqrt(x * x + T.float32(1e-5)) + x / T.float32(3)", "float32"),
        ("T.pow(T.float32(10000), x) + y / T.Cast('float32', n)", "float32"),
        ("T.tanh(x) + T.log(y) + T.sin(x) / y", "float16"),
        ("T.sin(x) + T.pow(x, y) / y", "float64"),
    ],
)
def test_a_fast_instruction_that_is_right_stays(expression, dtype):
    source = cuda(in_a_kernel(expression, dtype)).partition("__launch_bounds__")[2]
    assert not re.findall(r"\bma_(?!add|fma)\w+", source)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_an_infinity_or_a_nan_of_a_narrow_type_compiles(dtype):
    literals = f'T.Select(n > 0, T.{dtype}("-inf"), T.Select(n < 0, T.{dtype}("nan"), x))'
    assert "st.global" in ptx(in_a_kernel(literals, dtype))


def test_asking_tvm_for_fast_maths_keeps_it():
    with tvm.transform.PassContext(config={"tirx.enable_fast_math": True}):
        assert "__sinf(" in driver.cuda_source(ma.compile(in_a_kernel("T.sin(x)"), TARGET))


def vectorised(dtype):
    return kernel(
        "for v in T.vectorized(4):\n    B[b, t * 4 + v] = T.pow(A[b, t * 4 + v], A[b, t * 4 + v + 512]) / T.cos(A[b, t * 4 + v])",
        dtype=dtype,
        size=1024,
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_vectors_assemble(dtype):
    assert "ex2.approx" in ptx(vectorised(dtype))


@pytest.mark.gpu
def test_vectors_are_right():
    a = np.random.default_rng(0).integers(-4, 5, (2, 1024)).astype("float32")
    with np.errstate(all="ignore"):
        wanted = np.pad(a[:, :512] ** a[:, 512:] / np.cos(a[:, :512]), ((0, 0), (0, 512)))
    assert_gives(vectorised("float32"), [a, 0, np.zeros_like(a)], wanted)


def test_a_power_that_divides_in_a_loop_is_computed_once():
    for remap in (False, True):
        source = cuda(rotary(), remap=remap).partition("__launch_bounds__")[2]
        assert source.count("ma_pow(") == 1
        assert source.index("ma_pow(") < source.index("ma_divide(")


def rotary():
    angle = "A[b, k * 128 + t] / T.pow(T.Cast('float32', n), T.Cast('float32', t) / T.float32(128))"
    return kernel(f"for k in range(32):\n    B[b, k * 128 + t] = T.sin({angle})", dtype="float32")


@pytest.mark.anywhere
def test_a_rotary_embedding():
    a = np.arange(8192, dtype="float32").reshape(2, 32, 128) / 128
    assert_gives(rotary(), [a.reshape(2, -1), 100], np.sin(a / 100 ** (np.arange(128) / 128)).reshape(2, -1))


def domain(dtype):
    """Every exponent, with the neighbourhoods in which approximations fail."""
    if dtype != "float32":
        return np.arange(1 << 16, dtype="uint16").view(dtype)
    rng = np.random.default_rng(0)
    near_one = 1 + rng.uniform(-1, 1, 1 << 15) * 10 ** rng.uniform(-7, 0, 1 << 15)
    zeros = np.round(10 ** rng.uniform(0, 8, 1 << 15)) * np.pi / 2
    anything = rng.integers(0, 0x7F800000, 1 << 19, "uint32").view("float32")
    values = np.concatenate(
        [SPECIAL, near_one, zeros, anything, rng.uniform(0, 100, 1 << 15)], dtype="float32"
    )
    return np.concatenate([values, -values])


def assert_each_is_close(compute, reference, *arrays, slack=0):
    """Within `ma.check`'s tolerance of each value itself. Only a subnormal float32 result may be flushed."""
    dtype = str(arrays[0].dtype)
    inputs = [tensor(array.shape, dtype) for array in arrays]
    func = function(*inputs, te.compute(inputs[0].shape, lambda i: compute(*(x[i] for x in inputs))))
    args = [tvm.runtime.tensor(array, tvm.cuda()) for array in (*arrays, arrays[0])]
    ma.compile(func, TARGET)(*args)
    relative, least = {"float32": (1e-4, 1.2e-38), "float16": (1e-2, 1.2e-7), "bfloat16": (4e-2, 1.2e-38)}[
        dtype
    ]
    with np.errstate(all="ignore"):
        got = args[-1].numpy().astype("float64")
        wanted = reference(*(array.astype("float64") for array in arrays)).astype(dtype).astype("float64")
        wrong = np.flatnonzero(~np.isclose(got, wanted, relative, least + slack, equal_nan=True))
    assert not wrong.size, [
        ([array[i] for array in arrays], got[i], wanted[i]) for i in wrong[:: wrong.size // 4 + 1]
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", UNARY)
def test_a_function_over_its_whole_domain(name, dtype):
    values = domain(dtype)
    with np.errstate(invalid="ignore"):  # Near its other zeros, a sine is only as exact as its argument.
        slack = 1e-6 * (np.abs(values.astype("float32")) > 1) * (name in ("sin", "cos"))
    if (name, dtype) == ("sigmoid", "float16"):  # Its subnormal results are flushed.
        slack = np.finfo(dtype).smallest_normal
    assert_each_is_close(getattr(tirx, name), UNARY[name], values, slack=slack)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),  # TVM has no pow of bfloat16.
    [
        pair
        for pair in itertools.product(BINARY, ["float32", "float16", "bfloat16"])
        if pair != ("pow", "bfloat16")
    ],
)
def test_a_function_of_two_operands(name, dtype):
    rng, x, special = np.random.default_rng(1), domain(dtype), np.array([*SPECIAL, *np.negative(SPECIAL)])
    with np.errstate(all="ignore"):
        in_range = rng.uniform(-120, 120, x.size) / np.log2(np.abs(x.astype("float64")))
        ys = [rng.permutation(x), in_range, np.round(in_range), np.repeat(special, special.size)]
        xs = [x, x, x, np.tile(special, special.size)]
        arrays = [np.concatenate([part.astype(dtype) for part in parts]) for parts in (xs, ys)]
    assert_each_is_close(*BINARY[name], *arrays)


@pytest.mark.anywhere
def test_a_whole_quotient_is_not_floored_to_the_number_below():
    x, y = tensor((4096,)), tensor((4096,), name="Y")
    divisors = np.arange(1, 4097, dtype="float32")
    func = function(x, y, te.compute(x.shape, lambda i: tirx.floor(x[i] / y[i]).astype("int32")))
    assert_gives(func, [divisors * 7, divisors], np.full(4096, 7))
