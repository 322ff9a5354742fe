from .stock import arrays, function, lines_of


def test_a_kernel_overwrites_the_workspace_that_it_reads_through_a_view():
    func = function(
        arrays(),
        """
        First = T.alloc_buffer((32,), "int32")
        View = T.decl_buffer((32,), "int32", data=First.data)
        Second = T.alloc_buffer((32,), "int32")
        for t in T.thread_binding(32, "threadIdx.x"):
            First[t] = A[t]
        for t in T.thread_binding(32, "threadIdx.x"):
            Second[t] = First[t] + View[31 - t]
        for t in T.thread_binding(32, "threadIdx.x"):
            B[t] = Second[t]
        """,
    )
    assert "B_ptr[t] = First_ptr[t];" in lines_of(func)  # So the second kernel reverses it in place.
