import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from tests.support import compiled

from .stock import cuda, kernel

FUNC = kernel(
    'A: T.Buffer((n,), "uint32"), B: T.Buffer((2, 32), "uint32")',
    """
    B[0, t] = A[t] >> T.Cast("uint32", (n + t) % -8 * -4)
    B[1, t] = A[31 - t] >> T.Cast("uint32", (n + t) % -8 * -4)
    """,
)


def test_a_common_shift_that_depends_on_a_size_raises():
    with pytest.raises(tvm.error.InternalError, match="cannot make uint from negative value"):
        cuda(FUNC)


def test_ours_computes_it():
    assert ".entry" in compiled.ptx(FUNC)
    a = np.arange(37, dtype="uint32") * 0x1234567
    shifts = ((37 + np.arange(32)) % -8 * -4).astype("uint32")
    np.testing.assert_array_equal(
        ma.simulate(FUNC, compiled.TARGET, a), [a[:32] >> shifts, a[31::-1] >> shifts]
    )
