import numpy as np
import pytest
from tvm import s_tir

import tvm_memaccess as ma
from benchmarks.workloads.attention import Attention
from schedules import tile_transpose
from tests.fuzz_remap import assert_remapped, runner
from tests.support.compiled import TARGET, cuda, parse
from tests.support.streams import TINY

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


def wmma_tiles(stride=64):
    """A warp multiplies two 16 by 16 tiles of a shared buffer whose rows are 128 bytes long."""
    return parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((2048,), "float16"), C: T.Buffer((256,), "float32")):
    T.func_attr({{"tirx.noalias": True}})
    for x in T.thread_binding(32, "threadIdx.x"):
        S = T.alloc_buffer((2048,), "float16", scope="shared")
        a = T.alloc_buffer((256,), "float16", scope="wmma.matrix_a")
        b = T.alloc_buffer((256,), "float16", scope="wmma.matrix_b")
        c = T.alloc_buffer((256,), "float32", scope="wmma.accumulator")
        for i in range(8):
            for v in T.vectorized(8):
                S[i * 256 + x * 8 + v] = A[i * 256 + x * 8 + v]
        T.tvm_fill_fragment(c.data, 16, 16, 16, 0, T.float32(0))
        for k in range(2):
            T.tvm_load_matrix_sync(a.data, 16, 16, 16, 0, S.access_ptr("r", offset=1024 + k * 16), 64, "row_major")
            T.tvm_load_matrix_sync(b.data, 16, 16, 16, 0, S.access_ptr("r", offset=16), {stride}, "col_major")
            T.tvm_mma_sync(c.data, 0, a.data, 0, b.data, 0, c.data, 0)
        T.tvm_store_matrix_sync(c.data, 16, 16, 16, 0, C.access_ptr("w"), 16, "row_major")
""")


@pytest.mark.anywhere
def test_a_buffer_that_wmma_reads_is_padded(machine):
    args = [np.random.default_rng(0).standard_normal(2048).astype("float16"), np.zeros(256, "float32")]
    assert_remapped(TINY, wmma_tiles(), args, "padded", runner(machine))
    assert cuda(wmma_tiles()).count(", 72);") == 2


def test_tiles_with_two_strides_keep_their_layout():
    assert refusal(wmma_tiles(32), "S") == "no-layout"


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
