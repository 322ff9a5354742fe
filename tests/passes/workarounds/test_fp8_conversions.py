import numpy as np

import tvm_memaccess as ma
from tvm_memaccess.core.arch import cuda_target

from .stock import arrays, kernel, lines_of

WIDENING = arrays("float8_e4m3fn", 32, "float32")


def test_a_zero_loads_as_a_normal_number():
    func = kernel(WIDENING, 'B[t] = T.Cast("float32", A[t])')
    loaded = ma.simulate(func, cuda_target("sm_80"), np.zeros(32, "float8_e4m3fn"), stock=True)
    assert (loaded == 2**-7).all()


def test_a_bound_value_is_converted_as_an_integer():
    func = kernel(WIDENING, 'x: T.let[T.float32] = T.Cast("float32", A[t])\nB[t] = x * x')
    lines = lines_of(func, "sm_80")
    assert "uchar* __restrict__ A_ptr" in lines[0]
    assert "float x = ((float)A_ptr[t]);" in lines
