from .stock import function, lines_of


def test_the_store_of_a_cross_thread_reduction_loses_its_guard():
    func = function(
        'A: T.Buffer((3, 64), "float32"), B: T.Buffer((3,), "float32")',
        """
        for i in T.thread_binding(4, "threadIdx.y"):
            for t in T.thread_binding(32, "threadIdx.x"):
                for k in range(2):
                    with T.sblock("sum"):
                        row = T.axis.spatial(3, i)
                        column = T.axis.reduce(64, k * 32 + t)
                        T.where(i < 3)
                        with T.init():
                            B[row] = T.float32(0)
                        B[row] = B[row] + A[row, column]
        """,
    )
    lines = lines_of(func)
    store = next(i for i, line in enumerate(lines) if line.startswith("B_ptr["))
    assert lines[store - 1] == "if (t == 0) {"
    assert sum("< 3" in line for line in lines) == 1  # around the loads alone
