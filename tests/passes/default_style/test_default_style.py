"""Kernels with `T.device_entry`, `T.thread_id` and tile primitives."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.backend.cuda.iket import IketProfiler
from tvm.script import tirx as T
from tvm.script.tirx import tile

import tvm_memaccess as ma
from tests.support.compiled import TARGET, barriers, codes, cuda, ptx, stock_cuda

DATA = np.random.default_rng(0).integers(-9, 9, 1024).astype("float32")


def exchange(partner, is_synced=True):
    @T.prim_func
    def main(A: T.Buffer((1024,), "float32"), B: T.Buffer((1024,), "float32")):
        T.func_attr({"tirx.noalias": True})
        T.device_entry()
        block = T.cta_id([8])
        t = T.thread_id([128])
        S = T.alloc_buffer((128,), "float32", scope="shared")
        S[t] = ma.load(A[block * 128 + t], ma.STREAM)
        if is_synced:
            T.cuda.cta_sync()
        B[block * 128 + t] = S[t ^ partner]

    return main


def tile_copies(is_synced=True):
    @T.prim_func
    def main(A: T.Buffer((32, 32), "float32"), B: T.Buffer((16, 32), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([128])
        S = T.alloc_buffer((32, 32), "float32", scope="shared")
        tile.cta.copy(S[:, :], A[:, :])
        if is_synced:
            T.cuda.cta_sync()
        tile.cta.copy(B[:, :], S[8:24, :])

    return main


@T.prim_func
def two_block_sums(A: T.Buffer((8, 128), "float32"), B: T.Buffer((8, 128), "float32")):
    T.device_entry()
    block = T.cta_id([8])
    warp = T.warp_id([4])
    lane = T.lane_id([32])
    scratch = T.alloc_buffer((4,), "float32", scope="shared")
    x = A[block, warp * 32 + lane]
    top = T.cuda.cta_max(x, 4, scratch.ptr_to([0]))
    total = T.cuda.cta_sum(x, 4, scratch.ptr_to([0]))
    B[block, warp * 32 + lane] = top + total + T.cuda.warp_sum(x)


def test_an_exchange_within_warps_becomes_a_shuffle():
    source = cuda(exchange(31))
    assert "shfl" in source and "__shared__" not in source and barriers(source) == (0, 0)
    assert "ld.global.cs" in ptx(exchange(31))
    assert "__shared__" in stock_cuda(exchange(31))


def test_through_tvms_compile():
    executable = tvm.compile(exchange(31), TARGET, tir_pipeline="memaccess")
    assert "shfl" in executable.mod.imports[0].inspect_source("cuda")


@pytest.mark.anywhere
@pytest.mark.parametrize("is_synced", [True, False])
def test_an_exchange_between_warps_has_its_barrier(is_synced):
    assert barriers(cuda(exchange(64, is_synced))) == (1, 0)
    ma.check(exchange(64, is_synced), TARGET, DATA, reference=lambda a: a[np.arange(1024) ^ 64], tolerance=0)


def test_a_barrier_that_the_author_left_out_is_reported():
    assert "missing" in codes(exchange(64, is_synced=False), "barrier")
    assert "missing" not in codes(exchange(64), "barrier")


def test_stock_tvm_adds_no_barrier():
    with pytest.raises(ma.RaceError, match="S"):
        ma.simulate(exchange(64, is_synced=False), TARGET, DATA, stock=True)


@pytest.mark.anywhere
def test_block_reductions_may_share_their_scratch():
    """TVM's helper has no barrier after its last read."""

    def reference(a):
        by_warp = a.reshape(8, 4, 32).sum(2).repeat(32, 1)
        return a.max(1, keepdims=True) + a.sum(1, keepdims=True) + by_warp

    assert "as-written" not in codes(two_block_sums, "compile")
    ma.check(two_block_sums, TARGET, DATA.reshape(8, 128), reference=reference, tolerance=0)


@pytest.mark.anywhere
def test_tile_primitives_are_lowered_as_written():
    assert codes(tile_copies(), "compile") == ["as-written"]
    ma.check(tile_copies(), TARGET, DATA.reshape(32, 32), reference=lambda a: a[8:24], tolerance=0)


def test_the_simulator_finds_a_barrier_that_such_a_kernel_lacks():
    with pytest.raises(ma.RaceError, match="S"):
        ma.simulate(tile_copies(is_synced=False), TARGET, DATA.reshape(32, 32))


@pytest.mark.anywhere
def test_a_pool_of_shared_memory():
    @T.prim_func
    def main(A: T.Buffer((1024,), "float32"), B: T.Buffer((1024,), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([1024])
        pool = T.SMEMPool()
        first = pool.alloc([1024], "float32")
        second = pool.alloc([1024], "float32")
        pool.commit()
        first[t] = A[t]
        second[t] = A[t] * A[t]
        T.cuda.cta_sync()
        B[t] = first[1023 - t] + second[t]

    ma.check(main, TARGET, DATA, reference=lambda a: a[::-1] + a * a, tolerance=0)


def test_warps_that_wait_for_each_other_get_no_barrier():
    @T.prim_func
    def main(A: T.Buffer((32,), "float32"), B: T.Buffer((32,), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([64])
        S = T.alloc_buffer((32,), "float32", scope="shared")
        if t < 32:
            S[t] = A[t]
            T.cuda.cta_sync()
        if t >= 32:
            T.cuda.cta_sync()
            B[t - 32] = S[63 - t]

    assert codes(main, "compile") == ["as-written"]
    assert cuda(main).count("cta_sync();") == stock_cuda(main).count("cta_sync();")
    assert cuda(main).count("__syncthreads") == stock_cuda(main).count("__syncthreads")


@pytest.mark.anywhere
def test_in_a_relax_function():
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((1024,), "float32"))
    with builder.function("main", [x]):
        kernel = builder.add_func(exchange(64).without_attr("global_symbol"), "exchange")
        moved = builder.emit(relax.call_tir(kernel, [builder.emit(x + x)], x.ty))
        builder.emit_func_output(moved - x)
    ma.check(builder.get(), TARGET, DATA, reference=lambda a: 2 * a[np.arange(1024) ^ 64] - a, tolerance=0)


@T.prim_func
def marked(B: T.Buffer((32,), "int32")):
    T.device_entry()
    profiler = IketProfiler()
    t = T.thread_id([32])
    profiler.mark("start")
    B[t] = t + 1


@pytest.mark.anywhere
def test_a_profilers_marks_are_dropped():
    ma.check(marked, TARGET, reference=lambda: np.arange(1, 33, dtype="int32"))


def test_a_module_that_is_to_be_profiled_is_refused():
    mod = tvm.IRModule({"main": marked}).with_attr("tirx.iket.enabled", True)
    with pytest.raises(ma.MemaccessError, match="IKET"):
        tvm.compile(mod, TARGET, tir_pipeline="memaccess")


@pytest.mark.anywhere
def test_a_tiles_cast_rounds_in_pairs():
    @T.prim_func
    def main(A: T.Buffer((128, 8), "float32"), B: T.Buffer((128, 8), "float16")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([128])
        wide = T.alloc_buffer((8,), "float32", scope="local")
        narrow = T.alloc_buffer((8,), "float16", scope="local")
        for i in range(8):
            wide[i] = A[t, i]
        tile.cast(narrow, wide)
        for i in range(8):
            B[t, i] = narrow[i]

    assert "tvm_builtin_cast_float32x2_float16x2" in cuda(main)
    ma.check(main, TARGET, DATA.reshape(128, 8) / 7, reference=lambda a: a.astype("float16"), tolerance=0)
