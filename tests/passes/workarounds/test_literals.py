import pytest

import tvm_memaccess as ma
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
