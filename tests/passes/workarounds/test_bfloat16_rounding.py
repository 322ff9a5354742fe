import numpy as np

import tvm_memaccess as ma
from tests.support import compiled
from tvm_memaccess.core.arch import cuda_target

from .stock import arrays, kernel

FUNC = kernel(
    arrays("float32", 32),
    """B[t] = T.Cast("float32", T.Cast("bfloat16", A[t]) + T.bfloat16(256))""",
)
DATA = np.linspace(-3, 3, 32, dtype="float32")
ROUNDED = (DATA.astype("bfloat16") + np.array(256, "bfloat16")).astype("float32")


def test_nothing_is_rounded_on_a_gpu_without_the_type():
    np.testing.assert_array_equal(ma.simulate(FUNC, cuda_target("sm_75"), DATA, stock=True), DATA + 256)


def test_ours_rounds_as_a_later_gpu_does():
    assert ".entry" in compiled.ptx(FUNC, "sm_75")
    for arch in "sm_75", "sm_80":
        np.testing.assert_array_equal(ma.simulate(FUNC, cuda_target(arch), DATA), ROUNDED)
