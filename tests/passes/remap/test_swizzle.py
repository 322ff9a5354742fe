import pytest
from tvm import s_tir

import tvm_memaccess as ma
from benchmarks.workloads.attention import Attention
from schedules import tile_transpose
from tests.support.compiled import TARGET, cuda

from .support import applied, assert_keeps_meaning, decisions, grid, refusal


def column_reads(rows=32, read="S[t * 32 + k]", request=False):
    """Each of 32 threads reads `rows` values that lie in one bank."""
    note = {"memaccess.swizzle.0": '{"version": 1, "buffer": "S"}'} if request else {}
    func = grid(
        f"""
        S = T.alloc_buffer(({rows * 32},), "float32", scope="shared")
        for k in range({rows}):
            S[k * 32 + t] = A[(k * 32 + t) % 8192]
        for k in range(32):
            B[k * 32 + t] = {read}
        """,
        blocks=1,
        threads=32,
    )
    block = s_tir.SBlock([], [], [], "root", func.body, annotations=note)
    return func.with_body(s_tir.SBlockRealize([], True, block)) if request else func


def worst_conflict(mod, **options):
    kernel = ma.explain(mod, TARGET, options=ma.Options(**options)).kernels[0]
    return max(access.ways for access in kernel.shared_accesses if access.ways)


def test_a_column_is_spread_over_the_banks():
    func = column_reads(read="S[t * 32 + k * 5 % 32]")
    assert (worst_conflict(func, remap=False), worst_conflict(func)) == (32, 1)
    assert_keeps_meaning(func)


def test_a_buffer_with_no_room_for_padding_is_permuted():
    func = column_reads(384, "S[t * 384 + k]")  # 48 KB
    assert "swizzled" in applied(func)
    assert worst_conflict(func) < worst_conflict(func, remap=False)
    assert_keeps_meaning(func)


def test_the_ragged_prefill_kernel_loses_its_worst_conflict():
    mod = Attention("ragged prefill", (64,)).func(TARGET)
    assert worst_conflict(mod, rules=False, remap=False) >= 16
    assert worst_conflict(mod, rules=False) <= 4


def test_a_request_applies_with_the_lever_off():
    assert applied(tile_transpose.schedule().mod, remap=False) == {"padded"}
    assert applied(tile_transpose.schedule(swizzle=False).mod, remap=False) == set()


def test_a_buffer_that_is_used_through_a_pointer_keeps_its_layout():
    read = "S[t * 32 + k]\n        T.cuda.atomic_add(T.address_of(S[t]), T.float32(0))"
    assert refusal(column_reads(read=read), "S") == "not-plain"
    with pytest.raises(ma.MemaccessError, match=r"swizzle on S: .*pointer.*Drop the request"):
        cuda(column_reads(read=read, request=True))


def test_a_kernel_that_lives_in_local_memory_is_left_alone():
    read = """S[t * 32 + k * 5 % 32]
        L = T.alloc_buffer((512,), "float32", scope="local")
        for k in range(512):
            L[k] = A[t * 64 + k]
        B[1024 + t] = L[n % 512]"""
    assert applied(column_reads(read=read)) == set()
    assert refusal(column_reads(read=read), "S") == "unprofitable"
    assert applied(column_reads(read=read, request=True)) == {"padded"}


def test_a_request_for_a_buffer_without_conflicts_is_reported():
    func = column_reads(read="S[(k * 32 + t + n * 33) % 1024]", request=True)
    assert [d.code for d in decisions(func) if d.subject == "S"] == ["no-conflicts"]


def test_a_request_needs_a_shared_buffer():
    sch = tile_transpose.schedule(swizzle=False)
    before = sch.mod.script()
    with pytest.raises(ma.MemaccessError, match="shared buffer of that name"):
        ma.swizzle(sch, "Y", "X")
    assert sch.mod.script() == before
