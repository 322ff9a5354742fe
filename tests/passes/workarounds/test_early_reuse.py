from .stock import arrays, kernel, lines_of


def test_another_buffer_gets_the_bytes_of_a_copy_in_flight():
    func = kernel(
        arrays(),
        """
        First = T.alloc_buffer((128,), "int32", scope="shared.dyn")
        Second = T.alloc_buffer((128,), "int32", scope="shared.dyn")
        T.ptx["cp.async.cg.shared.global"](T.address_of(First[t * 4]), T.address_of(A[t * 4]), 16)
        T.ptx["cp.async.commit_group"]()
        Second[t] = t
        B[t] = Second[31 - t]
        T.ptx["cp.async.wait_group"](0)
        """,
    )
    assert "First_ptr[t] = t;" in lines_of(func)
