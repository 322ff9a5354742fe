import pytest
import tvm

from .stock import cuda, kernel


def from_the_last_row(dtype, lanes):
    """Two vectors share the offset `n * 2048`, which TVM therefore computes on the host."""
    return kernel(
        f'A: T.Buffer((n, 2048), "{dtype}"), B: T.Buffer((2, 1024), "{dtype}")',
        f"""
        for v in T.vectorized({lanes}):
            B[0, t * {lanes} + v] = A[n - 1, t * {lanes} + v]
        for v in T.vectorized({lanes}):
            B[1, t * {lanes} + v] = A[n - 1, 1024 + t * {lanes} + v]
        """,
    )


def test_a_vector_is_loaded_an_element_at_a_time():
    func = from_the_last_row("float32", 4)
    assert "make_float4(A_ptr[" in cuda(func)
    with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
        assert "*(float4*)(A_ptr" in cuda(func)


def test_a_vector_of_eight_raises():
    func = from_the_last_row("float16", 8)
    with pytest.raises(tvm.error.InternalError, match="type_name"):
        cuda(func)
