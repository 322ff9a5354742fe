from .stock import arrays, cuda, kernel


def test_four_bools_are_moved_as_eight_bytes():
    source = cuda(kernel(arrays("bool"), "for v in T.vectorized(4):\n    B[t * 4 + v] = A[t * 4 + v]"))
    assert "*(ushort4*)(B_ptr" in source
