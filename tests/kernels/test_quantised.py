"""Quantised weights are unpacked in registers, to exactly the values that the source gives them."""

import numpy as np
import pytest
from tvm.relax import op

from tests.support.compiled import cuda
from tests.support.hopper import HOPPER, assert_close, draws, graph_of, kernels_of, result_of
from tests.support.quantised import FORMS, quantised
from tvm_memaccess.build import toolchain
from tvm_memaccess.core.arch import cuda_target

pytestmark = pytest.mark.anywhere
F16, BF16 = "float16", "bfloat16"


def layer(weights, x):
    return graph_of(lambda x, *arrays: op.linear(x, weights.unpacked(*arrays)), [x, *weights.arrays])


def assert_weights_are_exact(form, tokens, rows, depth, dtype, group, instruction):
    """Each row of `x` is one at a single step along K, so each result is one weight."""
    weights = quantised(form, rows, depth, dtype, group)
    mod = layer(weights, np.zeros((tokens, depth), dtype))
    (source,) = kernels_of(mod).values()
    assert instruction in source
    assert "ma_masked" in source or form in ("fp8 by block", "a difference that wraps")
    steps = np.arange(tokens) * 37 % depth
    got = result_of(mod, [np.eye(depth, dtype=dtype)[steps], *weights.arrays])
    np.testing.assert_array_equal(got.astype("f8"), weights.values[:, steps].T)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("form", [form for form in FORMS if "along N" not in form])
def test_the_weights_of_mma(form, dtype):
    assert_weights_are_exact(form, 16, 24, 192, dtype, 64, "ma_mma_sync")


@pytest.mark.parametrize(("form", "dtype"), list(zip(FORMS, [F16, BF16] * 6, strict=True)))
def test_the_weights_of_wgmma(form, dtype):
    assert_weights_are_exact(form, 24, 160 if "packed" in form else 72, 512, dtype, 64, "ma_wgmma")


@pytest.mark.parametrize(
    ("form", "rows", "depth", "dtype", "arch"),
    [
        ("words", 37, 2048, F16, "sm_90a"),
        ("signed nibbles", 16, 1056, BF16, "sm_80"),
        ("bytes, through float32", 9, 17 * 1024 + 32, F16, "sm_90a"),
        ("uint8 with zero points", 20, 3072, BF16, "sm_80"),
        ("fp8 by block", 40, 512, F16, "sm_90a"),
    ],
)
def test_one_vector(form, rows, depth, dtype, arch):
    weights, (x,) = quantised(form, rows, depth, dtype), draws(dtype, (1, depth))
    (source,) = kernels_of(mod := layer(weights, x), arch).values()
    assert "ma_mma_sync" in source
    got = result_of(mod, [x, *weights.arrays], HOPPER if arch == "sm_90a" else cuda_target(arch))
    assert_close(got, x.astype("f8") @ weights.values.T)


def test_an_infinite_weight_spoils_only_its_own_row():
    weights, x = quantised("words", 8, 1056), np.ones((1, 1056), F16)
    weights.arrays[0][3, -4:], weights.arrays[1][3, -1] = 0xFFFFFFFF, np.inf
    got = result_of(layer(weights, x), [x, *weights.arrays])[0]
    assert got[3] == np.inf and np.isfinite(np.delete(got, 3)).all()


@pytest.mark.parametrize(("tokens", "form"), [(1, "words"), (40, "words"), (40, "int8 by row")])
def test_on_sm_80_they_are_not_written_out_either(tokens, form):
    weights, (x,) = quantised(form, 256, 256), draws(F16, (tokens, 256))
    mod = layer(weights, x)
    assert len(kernels_of(mod, "sm_80")) == 1
    assert_close(
        result_of(mod, [x, *weights.arrays], cuda_target("sm_80")), x.astype("f8") @ weights.values.T
    )


@pytest.mark.parametrize("tokens", [1, 4, 40])
def test_by_mma_they_do_not_spill_and_pass_no_single_halves(tokens):
    mod = layer(quantised("words", 256, 1024), np.zeros((tokens, 1024), F16))
    sass = toolchain.to_sass(cuda(mod, "sm_90"), "sm_90")
    assert "HMMA" in sass and "STL" not in sass and "STS.U16" not in sass
