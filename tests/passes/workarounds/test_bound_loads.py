import pytest
import tvm

from .stock import arrays, cuda, kernel


def test_merging_shared_buffers_raises_for_a_variable_bound_to_a_load():
    func = kernel(
        arrays(),
        """
        S = T.alloc_buffer((32,), "int32", scope="shared.dyn")
        U = T.alloc_buffer((32,), "int32", scope="shared.dyn")
        L = T.alloc_buffer((1,), "int32", scope="local")
        L[0] = A[t]
        x: T.let[T.int32] = L[0]
        S[t] = x
        U[t] = x
        B[t] = S[31 - t] + U[31 - t]
        """,
    )
    with pytest.raises(tvm.error.InternalError, match="Load memory in places other than store"):
        cuda(func)
