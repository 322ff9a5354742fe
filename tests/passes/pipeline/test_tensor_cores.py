"""wmma, dlight's use of it, and TVM's attention."""

import numpy as np
import pytest

import tvm_memaccess as ma
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.products import Matmul
from tests.support.compiled import TARGET, barriers, codes, cuda, parse, ptx, stock_cuda
from tvm_memaccess.runtime.check import compare


def wmma_matmul(read="y * 256 + i * 32 + x", scope="shared"):
    """C[64, 16] = A[64, 256] @ B[16, 256].T. Each of four warps makes 16 rows, by way of shared memory."""
    return parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64, 256), "float16"), B: T.Buffer((16, 256), "float16"), C: T.Buffer((1024,), "float32")):
    T.func_attr({{"tirx.noalias": True}})
    for y in T.thread_binding(4, "threadIdx.y"):
        for x in T.thread_binding(32, "threadIdx.x"):
            SA = T.alloc_buffer((1024,), "float16", scope="{scope}")
            SB = T.alloc_buffer((256,), "float16", scope="{scope}")
            SC = T.alloc_buffer((1024,), "float32", scope="{scope}")
            a = T.alloc_buffer((256,), "float16", scope="wmma.matrix_a")
            b = T.alloc_buffer((256,), "float16", scope="wmma.matrix_b")
            c = T.alloc_buffer((256,), "float32", scope="wmma.accumulator")
            T.tvm_fill_fragment(c.data, 16, 16, 16, 0, T.float32(0))
            for k in range(16):
                for v in T.vectorized(8):
                    SA[y * 256 + x * 8 + v] = A[y * 16 + x // 2, k * 16 + x % 2 * 8 + v]
                for v in T.vectorized(2):
                    SB[y * 64 + x * 2 + v] = B[y * 4 + x // 8, k * 16 + x % 8 * 2 + v]
                T.tvm_load_matrix_sync(a.data, 16, 16, 16, 0, SA.access_ptr("r", offset=y * 256), 16, "row_major")
                T.tvm_load_matrix_sync(b.data, 16, 16, 16, 0, SB.access_ptr("r"), 16, "col_major")
                T.tvm_mma_sync(c.data, 0, a.data, 0, b.data, 0, c.data, 0)
            T.tvm_store_matrix_sync(c.data, 16, 16, 16, 0, SC.access_ptr("w", offset=y * 256), 16, "row_major")
            for i in range(8):
                C[{read}] = SC[{read}]
""")


def test_a_tile_that_a_warp_stores_needs_only_a_warp_barrier():
    assert codes(wmma_matmul(), "pipeline") == ["pipelined"]
    assert barriers(cuda(wmma_matmul())) == (1, 1)
    assert "wmma.load" in ptx(wmma_matmul())


def test_a_dynamic_epilogue_of_another_type_compiles():
    assert "wmma.store" in ptx(wmma_matmul(scope="shared.dyn"))


def test_a_tile_read_by_another_warp_needs_a_block_barrier():
    assert barriers(cuda(wmma_matmul("i * 128 + y * 32 + x"))) == (2, 0)


@pytest.mark.anywhere
@pytest.mark.parametrize("scope", ["shared", "shared.dyn"])
def test_wmma_values(scope):
    a, b = (np.random.default_rng(n).integers(-9, 9, (n, 256)).astype("float16") for n in (64, 16))
    wanted = (a.astype("float32") @ b.T.astype("float32")).ravel()
    ma.check(wmma_matmul(scope=scope), TARGET, a, b, reference=lambda *_: wanted, tolerance=0)


def test_dlights_pipeline_through_registers_becomes_ours():
    source = cuda(Matmul(2048, 2048, 512).func, rules=False)
    assert "ma_cp_async_cg_shared_global_16(" in source and "_local" not in source


def test_it_is_kept_at_one_block_an_sm():
    func = Matmul(256, 256, 512).func
    assert "unprofitable" in codes(func, "pipeline", rules=False)
    assert "_local" in cuda(func, rules=False)


def test_it_is_kept_where_ours_cannot_be_had():
    func = Matmul(2048, 2048, 509).func
    assert "keeps TVM's pipeline through registers" in str(
        ma.explain(func, TARGET, options=ma.Options(rules=False))
    )
    assert "_local" in cuda(func, rules=False)


PAGED = [Attention("prefill", (70, 17), 1, 4, 64), Attention("decode", (150, 17, 1), 1, 4, 128)]
NARROW = Attention("decode", (40, 5), 2, 4, 64)
TVMS_OWN = ma.Options(rules=False)  # The kernels keep their bodies, and only our passes change them.


@pytest.mark.parametrize("work", PAGED, ids=str)
def test_paged_attention_is_pipelined(work):
    loops = [
        d for d in ma.explain(work.func(TARGET), TARGET, options=TVMS_OWN).decisions if d.lever == "pipeline"
    ]
    assert [d.code for d in loops] == ["divergent", "pipelined"][work.kind == "decode" :]
    assert "K_smem by" in loops[-1].message and "V_smem by" in loops[-1].message


def test_tiles_that_stay_in_a_warp_are_shuffled_instead():
    assert codes(NARROW.func(TARGET), "shuffle", rules=False).count("shuffled") == 2


@pytest.mark.anywhere
@pytest.mark.parametrize("rotary", [0, 1])
@pytest.mark.parametrize("work", [*PAGED, NARROW], ids=str)
def test_paged_attention_values(work, rotary, machine):
    xp = np if machine == "simulator" else pytest.importorskip("cupy")
    args, func = work.arguments(xp, rotary), work.func(TARGET)
    if machine == "simulator":
        ma.simulate(func, TARGET, *args.values(), options=TVMS_OWN)
    else:
        ma.compile(func, TARGET, options=TVMS_OWN)(*args.values())
    compare(xp, "the output", args["output"], work.reference(xp, args), None)


def attention():
    from tvm.relax.frontend.nn.llm.kv_cache import _attention_sequence_prefill

    return _attention_sequence_prefill(2, 2, 64, "float16", TARGET).with_attr("global_symbol", "main")


def test_attention_loses_barriers():
    assert barriers(cuda(attention()))[0] < barriers(stock_cuda(attention()))[0]


@pytest.mark.anywhere
def test_attention_values():
    q, k, v = (
        np.random.default_rng(n).standard_normal((1, n, 2, 64)).astype("float16") for n in (50, 70, 70)
    )
    scores = np.exp(np.einsum("bqhd,bkhd->bqhk", q, k, dtype="float32"))
    total = scores.sum(-1)
    wanted = np.einsum("bqhk,bkhd->bqhd", scores / total[..., None], v), np.log2(total)
    ma.check(attention(), TARGET, q, k, v, reference=lambda *_: wanted)
