import pytest
from tvm import s_tir

from tvm_memaccess.ir.nodes import allocated_in

from .stock import after, arrays, kernel

# Statements that use more of `S[64]` than TVM leaves, and how much it leaves.
SHRUNK = {
    "an index in a register": ("i = t\nS[i] = A[t]\nB[t] = S[i]", 1),
    "a bound in a register": ("i = t\nfor j in range(i, i + 2):\n    S[j] = A[t]\n    B[t] = S[j]", 2),
    "a load in a store's index": ("S[0] = A[t]\nB[S[7]] = S[0]", 1),
    "an address": ('T.call_extern("int32", "fill_64", T.address_of(S[0]))\nB[t] = S[0]', 1),
}


@pytest.mark.parametrize("name", SHRUNK)
def test_a_buffer_is_cut_to_less_than_is_used(name):
    body, size = SHRUNK[name]
    func = kernel(arrays(), f'S = T.alloc_buffer((64,), "int32", scope="shared")\n{body}')
    compacted = after(s_tir.transform.CompactBufferAllocation(), func)
    assert [int(b.shape[0]) for b in allocated_in(compacted.body) if b.name == "S"] == [size]
