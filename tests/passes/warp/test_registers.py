"""`ma.warp_stage`, `ma.forward`, warp scope, and round trips by cp.async."""

import re

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import te

import tvm_memaccess as ma
from benchmarks.workloads.scheduled import asynchronous_split_k
from schedules import split_k_reduce
from tests.support.compiled import TARGET, arguments, codes, cuda, kernel, parse, ptx, stock_cuda

IN_REGISTERS = r"\.shared|\.local|\bbar(rier)?\.|activemask"


def permuted(source, dtype="float32", length=1024, threads=128, each=1, layout="blocked", vector=False):
    """B[i] = A[source(i)], with `each` elements a thread."""
    a = te.placeholder((length,), dtype, name="A")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, te.compute(a.shape, lambda i: a[source(i)], name="B")]))
    factors = [None, threads, each] if layout == "blocked" else [None, each, threads]
    block, *inner = sch.split(sch.get_loops("B")[0], factors)
    thread, serial = inner if layout == "blocked" else inner[::-1]
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    if vector:
        sch.vectorize(serial)
    ma.warp_stage(sch, "B", "A")
    return sch


def reverse(width):
    return lambda i: i // width * width + width - 1 - i % width


def rotate(width):
    return lambda i: i // width * width + (i + 1) % width


# name: (source, keywords, shuffles a thread)
STAGED = {
    "broadcast": (lambda i: i // 32 * 32 + 3, {}, 0),
    "broadcast in groups": (lambda i: i // 8 * 8, {}, 0),
    "reverse": (reverse(32), {}, 0),
    "one table for all warps": (lambda i: i * 5 % 16, {}, None),
    "rotate": (rotate(32), {}, 1),
    "butterfly": (lambda i: i ^ 9, {}, 1),
    "sub-warp groups": (rotate(8), {}, 1),
    "partial warp": (rotate(16), {"threads": 48, "length": 960}, 1),
    "ragged end": (lambda i: i ^ 3, {"length": 1000}, 1),
    "four a lane, reversed": (reverse(128), {"each": 4}, 4),
    "four a lane, rotated": (rotate(128), {"each": 4}, 4),
    "four a lane, in turn": (rotate(128), {"each": 4, "threads": 32, "layout": "cyclic"}, 8),
    "three a lane": (reverse(96), {"each": 3, "length": 768}, 3),
    "vectors": (lambda i: i ^ 20, {"each": 4, "vector": True}, 4),
    **{
        dtype: (rotate(32), {"dtype": dtype}, None)
        for dtype in ("int8", "uint8", "float8_e4m3fn", "int16", "float16", "bfloat16", "int64", "float64")
    },
}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", STAGED)
def test_warp_stage(name):
    source, keywords, _ = STAGED[name]
    mod, length, dtype = (
        permuted(source, **keywords).mod,
        keywords.get("length", 1024),
        keywords.get("dtype", "float32"),
    )
    a = np.random.default_rng(0).integers(0, 100, length).astype(getattr(ml_dtypes, dtype, dtype))
    ma.check(mod, TARGET, a, reference=lambda _: a[source(np.arange(length))], tolerance=0)


@pytest.mark.parametrize("name", STAGED)
def test_warp_stage_uses_registers_and_shuffles(name):
    source, keywords, shuffles = STAGED[name]
    text = ptx(permuted(source, **keywords).mod)
    assert not re.search(IN_REGISTERS, text)
    assert not shuffles or text.count("shfl.sync") == shuffles


def convolution():
    a, k = te.placeholder((8, 516), name="A"), te.reduce_axis((0, 5), "k")
    sch = tvm.s_tir.Schedule(
        te.create_prim_func([a, te.compute((8, 512), lambda i, j: te.sum(a[i, j + k], k), name="B")])
    )
    ma.warp_stage(sch, "B", "A")  # Before the loops are bound.
    ma.cache_hint(sch, "B", "A", ma.STREAM)
    row, column, taps = sch.get_loops("B")
    block, thread = sch.split(column, [None, 64])
    for loop, axis in ((row, "blockIdx.y"), (block, "blockIdx.x"), (thread, "threadIdx.x")):
        sch.bind(loop, axis)
    sch.decompose_reduction("B", taps)
    return sch


@pytest.mark.anywhere
def test_a_staged_run_is_loaded_once_and_keeps_its_hint():
    a = np.random.default_rng(0).standard_normal((8, 516), np.float32)
    ma.check(convolution().mod, TARGET, a, reference=lambda a: sum(a[:, k : k + 512] for k in range(5)))
    assert ptx(convolution().mod).count("ld.global.cs.nc") == 2


@pytest.mark.anywhere
def test_warp_stage_with_lanes_chosen_by_data():
    a, index = te.placeholder((256,), name="A"), te.placeholder((256,), "int32", name="Index")
    b = te.compute(a.shape, lambda i: a[i // 32 * 32 + (index[i] & 31)], name="B")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, index, b]))
    sch.bind(sch.get_loops("B")[0], "threadIdx.x")
    ma.warp_stage(sch, "B", "A")
    rng, first = np.random.default_rng(0), np.arange(256) // 32 * 32
    a, index = rng.standard_normal(256, np.float32), rng.integers(0, 999, 256, np.int32)
    ma.check(sch.mod, TARGET, a, index, reference=lambda *_: a[first + index % 32], tolerance=0)


@pytest.mark.parametrize("make", [convolution, split_k_reduce.schedule])
def test_requests_are_stored_whole(make):
    sch = make()
    for stored in (parse(sch.mod.script()), tvm.ir.load_json(tvm.ir.save_json(sch.mod))):
        assert ma.explain(stored, TARGET) == ma.explain(sch.mod, TARGET)
    assert re.search(r'"memaccess\.(warp_stage|forward)\.0"', str(sch.trace))


def test_other_targets_fall_back():
    a = te.placeholder((64,), name="A")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, te.compute(a.shape, lambda i: a[63 - i], name="B")]))
    ma.warp_stage(sch, "B", "A")
    assert [d.code for d in ma.explain(sch.mod, "llvm").decisions] == ["architecture"]


def transposed():
    a = te.placeholder((64, 64), name="A")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, te.compute(a.shape, lambda i, j: a[j, i], name="B")]))
    row, column = sch.get_loops("B")
    sch.bind(column, "threadIdx.x")
    return sch, row


def forward_across_warps():
    sch, _ = transposed()
    copy = sch.cache_read("B", 0, "shared")
    block, _ = sch.split(sch.get_loops("B")[0], [1, None])
    sch.bind(block, "blockIdx.x")
    sch.compute_at(copy, block)
    sch.bind(sch.get_loops(copy)[-1], "threadIdx.x")
    ma.forward(sch, copy)
    return sch


def forward_of_a_lost_buffer():
    sch, _ = transposed()
    ma.forward(sch, copy := sch.cache_read("B", 0, "shared"))
    sch.compute_inline(copy)
    return sch


def in_place():
    sch = tvm.s_tir.Schedule(
        parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "int32")):
    for t in T.thread_binding(32, "threadIdx.x"):
        with T.sblock("B"):
            i = T.axis.spatial(32, t)
            A[32 + i] = A[31 - i]
""")
    )
    ma.warp_stage(sch, "B", "A")
    return sch


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (in_place, "warp_stage on A: the kernel writes it"),
        (forward_across_warps, "forward on A_shared: a thread may read what another warp wrote"),
        (forward_of_a_lost_buffer, "forward on A_shared: no kernel has a shared buffer of that name"),
    ],
)
def test_a_request_that_cannot_be_met_raises(make, message):
    mod = make().mod
    with pytest.raises(ma.MemaccessError, match=message):
        ma.compile(mod, TARGET)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sch: ma.warp_stage(sch, "B", "B"), r"no load of a buffer of that name. It loads \['A'\]"),
        (lambda sch: ma.warp_stage(sch, "C", "A"), "exactly one block must be named 'C'"),
        (lambda sch: ma.forward(sch, "B"), "block B has no access to shared memory"),
        (lambda sch: ma.forward(sch.mod, "B"), "it takes a tvm.s_tir.Schedule"),
    ],
)
def test_a_bad_call_leaves_the_schedule(call, message):
    sch, _ = transposed()
    before = sch.mod.script(), str(sch.trace)
    with pytest.raises(ma.MemaccessError, match=message):
        call(sch)
    assert (sch.mod.script(), str(sch.trace)) == before


def test_forward_beats_the_switch():
    assert codes(split_k_reduce.main, "shuffle", shuffles=False) == ["forwarded"]
    assert not re.search(IN_REGISTERS, ptx(split_k_reduce.main))


@pytest.mark.anywhere
@pytest.mark.parametrize("forwarded", [True, False])
def test_a_copy_that_is_awaited_at_once_goes_to_registers(forwarded):
    func, options = asynchronous_split_k(4, 7), ma.Options(shuffles=forwarded)
    inputs = split_k_reduce.inputs(4, 7, 4096)
    ma.check(func, TARGET, *inputs, reference=split_k_reduce.reference, options=options)
    assert ("shared" not in cuda(func, shuffles=forwarded)) == forwarded


COPY = 'T.ptx["cp.async.ca.shared.global"](T.address_of(S[t]), T.address_of(A[b, t]), 4)\nT.ptx["cp.async.commit_group"]()'
WAIT = 'T.ptx["cp.async.wait_group"](0)'


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (f"{COPY}\nacc[0] = A[b, 128 + t]\n{WAIT}\nB[b, t] = S[t] + acc[0]", "overlapped"),
        (f"{COPY}\n{WAIT}\nT.cuda.warp_sync()\nB[b, t] = S[t ^ 1]", "not-private"),
    ],
)
def test_other_copies_stay_asynchronous(body, code):
    assert codes(kernel(body), "shuffle") == [code]
    assert "cp.async" in cuda(kernel(body))


def test_an_annotated_copy_that_is_awaited_at_once():
    func = kernel("""
        with T.attr(0, "async_commit_queue_scope", 0):
            with T.attr(0, "async_scope", 1):
                S[t] = A[b, t]
        with T.attr(0, "async_wait_queue_scope", 0):
            with T.attr(0, "async_wait_inflight_count", 0):
                B[b, t] = S[t]
    """)
    with tvm.transform.PassContext(config={"tirx.use_async_copy": True}):
        assert "cp.async" in stock_cuda(func)
        assert not re.search(r"cp\.async|shared", cuda(func))


# name: (threads, elements, store, load, the thread whose value it is)
WARP_SCOPE = {
    "a warp": (32, 32, "x", "31 - x", lambda t: 31 - t),
    "rows of a warp each": ((32, 4, 1), 32, "x", "(x + 1) % 32", lambda t: t // 32 * 32 + (t + 1) % 32),
    "sub-warp rows": ((8, 8, 1), 8, "x", "x ^ 5", lambda t: t ^ 5),
    "a copy for each warp of a row": (128, 32, "x % 32", "31 - x % 32", lambda t: t ^ 31),
    "one for a row of warps": (128, 128, "x", "127 - x", lambda t: 127 - t),
}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", WARP_SCOPE)
def test_warp_scope(name):
    threads, size, store, load, source = WARP_SCOPE[name]
    body = f'W = T.alloc_buffer(({size},), "int32", scope="warp")\nW[{store}] = A[b, t]\nB[b, t] = W[{load}]'
    func = kernel(body, threads, size=int(np.prod(threads)))
    a = arguments(func)[0]
    ma.check(func, TARGET, a, 0, reference=lambda *_: a[:, source(np.arange(a.shape[1]))])
    source = cuda(func)
    assert "__activemask" not in source
    assert ("__shared__" in source) == (name == "one for a row of warps")


@pytest.mark.anywhere
def test_a_schedule_that_caches_in_warp_scope():
    a = te.placeholder((8, 128), name="A")
    sch = tvm.s_tir.Schedule(
        te.create_prim_func([a, te.compute(a.shape, lambda i, j: a[i, reverse(64)(j)], name="B")])
    )
    row, column = sch.get_loops("B")
    warp, lane, _ = sch.split(column, [None, 32, 2])
    for loop, axis in ((row, "blockIdx.x"), (warp, "threadIdx.y"), (lane, "threadIdx.x")):
        sch.bind(loop, axis)
    sch.compute_at(copy := sch.cache_read("B", 0, "warp"), warp)
    sch.bind(sch.split(sch.get_loops(copy)[-1], [32, None])[0], "threadIdx.x")
    data = np.random.default_rng(0).standard_normal((8, 128), np.float32)
    ma.check(sch.mod, TARGET, data, reference=lambda _: data[:, reverse(64)(np.arange(128))], tolerance=0)
    assert not re.search(IN_REGISTERS, ptx(sch.mod))
