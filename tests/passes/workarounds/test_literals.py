import numpy as np
import pytest

import tvm_memaccess as ma
from tests.support import compiled
from tvm_memaccess.build import toolchain

from .stock import arrays, cuda, kernel


def test_the_address_of_a_literal_is_taken():
    source = cuda(kernel(arrays("bfloat16"), "B[t] = T.bfloat16(1)"), "sm_75")
    with pytest.raises(ma.MemaccessError, match="must be an lvalue"):
        toolchain.to_ptx(source, "sm_75")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
@pytest.mark.parametrize("value", ["inf", "nan"])
def test_an_infinity_or_a_nan_gets_the_suffix_of_a_number(dtype, value):
    assert f"({value}f/*" in cuda(kernel(arrays(dtype), f'B[t] = T.{dtype}("{value}")'))


@pytest.mark.anywhere
def test_a_float64_loses_its_digits():
    func = kernel(arrays("float64", 32), "B[t] = A[t] * T.float64(1e-20)")
    assert "* 0.000000000000000)" in cuda(func) and "0.000000000000000" not in compiled.cuda(func)
    ma.check(func, compiled.TARGET, np.ones(32), reference=lambda a: a * 1e-20, tolerance=0)
