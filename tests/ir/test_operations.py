import pytest

import tvm_memaccess as ma
from tests.support.compiled import cuda, kernel
from tvm_memaccess.core.arch import Feature, arch_of, cuda_target
from tvm_memaccess.ir import ops
from tvm_memaccess.simulator.compiler import OPERATIONS


def test_the_simulator_models_every_instruction():
    instructions = {name for name, op in ops.TABLE.items() if op.ptx}
    assert len(instructions) > 15
    assert instructions - OPERATIONS.keys() == set()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.call(ops.WAIT, -1), r"T.memaccess.wait\(pending\): -1 is not a constant"),
        (lambda: ops.call(ops.WAIT), r"T.memaccess.wait\(pending\)"),
        (lambda: ops.call(ops.SHUFFLE, 1, 2, 3, 32, 'xor"); evil("'), "is not one of"),
    ],
)
def test_a_bad_operand_names_the_call(call, message):
    with pytest.raises(ma.MemaccessError, match=message):
        call()


def test_an_instruction_that_the_target_lacks_raises():
    body = """
        h = T.alloc_buffer((8,), "float16", scope="local")
        c = T.alloc_buffer((4,), "float32", scope="local")
        h[0:8] = T.Broadcast(A[b, t], 8)
        c[0:4] = T.memaccess.multiply(h[0:8], h[0:4], T.Broadcast(T.float32(0), 4))
        B[b, t] = T.Cast("float16", c[0])
    """
    func = kernel(body, dtype="float16")
    assert "mma.sync" in cuda(func, "sm_80")
    with pytest.raises(ma.MemaccessError, match="multiply, which sm_75 lacks"):
        cuda(func, "sm_75")


def test_an_architecture_keeps_its_suffix_and_takes_the_nearest_older_row():
    hopper, newer = (arch_of(cuda_target(name)) for name in ("sm_90a", "sm_103"))
    assert (hopper.name, hopper.sm, hopper.has(Feature.BULK_COPY)) == ("sm_90a", 90, True)
    assert newer.device == arch_of(cuda_target("sm_100")).device


def test_any_operation_on_the_whole_warp_must_be_reached_by_all_of_it():
    func = kernel("if t % 32 < 16:\n    T.memaccess.sync_warp(T.memaccess.whole_warp())")
    with pytest.raises(ma.MemaccessError, match=r"T\.memaccess\.sync_warp stands under a condition"):
        cuda(func)
