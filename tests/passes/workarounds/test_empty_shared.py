import pytest
import tvm

from tests.support import compiled

from .stock import cuda, function

FUNC = function(
    'A: T.Buffer((n, 32), "int32"), B: T.Buffer((32,), "int32")',
    """
    if n < 1:
        for t in T.thread_binding(32, "threadIdx.x"):
            S = T.alloc_buffer((32,), "int32", scope="shared.dyn")
            U = T.alloc_buffer((32,), "int32", scope="shared.dyn")
            B[t] = 0
            for k in range(T.max(n, 0)):
                S[t] = A[k, t]
                U[t] = A[k, 31 - t]
                B[t] += S[31 - t] * U[t ^ 1]
    """,
)


def test_shared_memory_that_only_a_removed_loop_used_raises():
    with pytest.raises(tvm.error.InternalError, match="placeholder extent"):
        cuda(FUNC)


def test_ours_drops_it():
    assert "__shared__" not in compiled.cuda(FUNC, shuffles=False, pipelines=False)
