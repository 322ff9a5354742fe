from tests.support.compiled import cuda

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


def test_a_buffer_that_is_known_only_by_its_address_keeps_its_bytes():
    func = kernel(
        arrays(),
        """
        First = T.alloc_buffer((32,), "int32", scope="shared", align=1024)
        address = T.cuda.cvta_generic_to_shared(T.address_of(First[t]))
        First[t] = A[t]
        Second = T.alloc_buffer((32,), "int32", scope="shared")
        Second[t] = t
        x = 0
        T.ptx["ld.shared.b32"](x, address)
        B[t] = Second[31 - t] + x
        """,
    )
    assert "First_ptr[t] = t;" in lines_of(func)
    assert "alignas(1024) int First_ptr[32]" in cuda(func) and "Second_ptr[32]" in cuda(func)
