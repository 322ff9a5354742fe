import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from tests.support.compiled import TARGET

from .stock import after, arrays, function, kernel

# An index of `t`, and what TVM computes in its place.
MISCOMPUTED = {
    "(15 - t) % 16": lambda t: -(t % -16),
    "(t % 8 + 1) // 2": lambda t: (t + 1) % 8 // 2,
}


@pytest.mark.parametrize("index", MISCOMPUTED)
def test_an_index_is_miscomputed(index):
    t = np.arange(32, dtype="int32")
    got = ma.simulate(kernel(arrays(size=32), f"B[t] = A[{index}]"), TARGET, t, stock=True)
    np.testing.assert_array_equal(got, MISCOMPUTED[index](t))


def test_flattening_raises_on_a_divisor_of_32_bits():
    func = function(arrays(), "for i in range(T.int64(1 << 33)):\n    B[i // T.int64(1 << 31)] = 0")
    with pytest.raises(ValueError, match="exceeds range of int32"):
        after(tvm.tirx.transform.FlattenBuffer(), func)
