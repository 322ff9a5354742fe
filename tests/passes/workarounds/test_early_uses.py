import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from tests.support.compiled import TARGET, parse, stock_cuda
from tvm_memaccess.ir.build import mapped

SCRIPT = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((256,), "int32"), B: T.Buffer((256,), "int32")):
    for t in T.thread_binding(32, "threadIdx.x"):
        B[t] = A[t * 7 + 1] - A[t]
        B[t * 7 + 32] = A[t * 7 + 2] + A[t * 7 + 3]
"""


def with_a_let():
    """The script, with its difference made a `Let`."""
    x = tvm.ir.Var("x", "int32")
    return mapped(parse(SCRIPT), (tvm.tirx.Sub, lambda both: tvm.tirx.Let(x, both.b, both.a + x * x)))


def test_stock_tvm_still_has_the_fault():
    with pytest.raises(tvm.error.InternalError, match="used before definition"):
        stock_cuda(with_a_let())


def test_a_let_may_share_an_index_with_later_statements():
    a, t = np.arange(256, dtype="int32"), np.arange(32)
    assert (ma.simulate(with_a_let(), TARGET, a)[:32] == t * 7 + 1 + t * t).all()
