import pytest
import tvm

from .stock import arrays, cuda, kernel


def test_pointers_to_buffers_of_two_types_that_share_storage_are_rejected():
    func = kernel(
        arrays("float32"),
        """
        Halves = T.alloc_buffer((64,), "float16", scope="shared")
        Floats = T.alloc_buffer((32,), "float32", scope="shared")
        T.call_extern("int32", "fill", Halves.access_ptr("w"))
        A[t] = T.Cast("float32", Halves[t])
        T.call_extern("int32", "fill", Floats.access_ptr("w"))
        B[t] = Floats[t]
        """,
    )
    with pytest.raises(tvm.error.InternalError, match="tvm_access_ptr element type must match"):
        cuda(func)
