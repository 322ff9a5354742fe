"""What follows a matmul is loaded once in vectors, and computed without branches."""

import re

import numpy as np
import pytest
from tvm import relax

import tvm_memaccess as ma
from tests.support.compiled import cuda
from tests.support.hopper import HOPPER, TWO_SMS, assert_close, draws, graph_of, kernels_of, result_of
from tvm_memaccess.build import toolchain

R, F16 = relax.op, "float16"


def clamped(x, w, scale, residual):
    y = R.matmul(x, w, out_dtype="float32").astype(F16) * scale + residual
    for bound, is_past in ((0, R.less), (6, R.greater)):
        y = relax.BlockBuilder.current().emit(R.where(is_past(y, limit := relax.const(bound, F16)), limit, y))
    return y


def clamped_model():
    arrays = draws(F16, (250, 32), (32, 120), (120,), (250, 120))
    arrays[3][249, 119] = np.nan
    return graph_of(clamped, arrays), arrays


@pytest.mark.anywhere
def test_a_clamp_keeps_nan_in_a_ragged_tile():
    mod, arrays = clamped_model()
    x, w, scale, residual = (array.astype("f8") for array in arrays)
    np.testing.assert_allclose(result_of(mod, arrays), np.clip(x @ w * scale + residual, 0, 6), atol=0.05)


def test_a_clamp_is_computed_once_from_vectors():
    mod = clamped_model()[0]
    sass = toolchain.to_sass(cuda(mod, "sm_90a", device=TWO_SMS), "sm_90a")
    assert set(re.findall(r"\bLDG\.E(\.\w+)?", sass)) == {".128"}
    (source,) = kernels_of(mod).values()
    assert len(uses := re.findall(r"\bresult_ptr\w*\[\d\] \*", source)) == len(set(uses)) > 0


@pytest.mark.parametrize(("k", "warps"), [(64, 8), (2048, 3)])
def test_a_short_sum_gets_more_warps_to_finish_it(k, warps):
    arrays = draws(F16, (512, k), (k, 128), (128,), (512, 128))
    report = ma.explain(graph_of(clamped, arrays), HOPPER, options=ma.Options(device=TWO_SMS))
    ((first, last),) = re.findall(
        r"by stores .* for warps (\d+) to (\d+)", "\n".join(d.message for d in report.decisions)
    )
    assert int(last) - int(first) + 1 == warps


@pytest.mark.anywhere
def test_a_result_may_choose_what_is_loaded():
    def looked_up(x, w, table):
        y = R.matmul(x, w, out_dtype="float32").astype(F16)
        found = R.take(table, y.astype("int32") - relax.const(32), 0)
        return R.where(found > relax.const(0, F16), found, y)

    arrays = [np.ones((70, 32), F16), np.ones((32, 72), F16), np.full(1, 5, F16)]
    assert_close(result_of(graph_of(looked_up, arrays), arrays), np.full((70, 72), 5))
