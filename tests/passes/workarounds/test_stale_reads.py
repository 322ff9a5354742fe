import re

from .stock import arrays, cuda, kernel


def test_a_vector_is_not_read_again_after_a_store():
    func = kernel(
        arrays("float32", 256),
        """
        L = T.alloc_buffer((4,), "float16", scope="local")
        for i in T.unroll(2):
            for v in T.vectorized(4):
                L[v] = T.Cast("float16", A[i * 128 + t * 4 + v])
            for v in T.vectorized(4):
                B[i * 128 + t * 4 + v] = T.Cast("float32", L[v])
        """,
    )
    accesses = re.findall(r"L_ptr\[0\] =|= L_ptr\[0\]", cuda(func))
    assert accesses == ["L_ptr[0] =", "= L_ptr[0]", "L_ptr[0] ="]
