import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from tests.support import compiled
from tvm_memaccess.core.arch import cuda_target

from .stock import arrays, cuda, kernel

FUNC = kernel(
    arrays("bfloat16", 32),
    """
    x: T.let[T.bfloat16] = T.max(A[t], B[t])
    B[t] = x + x
    """,
)


def test_a_variable_of_bfloat16_raises_on_a_gpu_without_it():
    with pytest.raises(tvm.error.InternalError, match="value->ty, var->ty"):
        cuda(FUNC, "sm_75")


def test_ours_keeps_it_in_a_register():
    assert ".entry" in compiled.ptx(FUNC, "sm_75")
    a, b = np.arange(32).astype("bfloat16"), np.full(32, 7).astype("bfloat16")
    ma.simulate(FUNC, cuda_target("sm_75"), a, b)
    np.testing.assert_array_equal(b.astype(int), 2 * np.maximum(np.arange(32), 7))
