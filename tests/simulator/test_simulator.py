"""The judge itself: one small kernel for each fault, and for each kind of order that excuses one."""

import math

import ml_dtypes
import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from benchmarks.workloads import dlight_kernels
from tests.support.compiled import TARGET, arguments, kernel, parse
from tests.support.generator import SYNC

BY_HAND = 'T.ptx["cp.async.commit_group"]()\n'  # It keeps our passes from mending a kernel.
WARP_SYNC = "T.cuda.warp_sync()"


def ptx(instruction, *operands):
    return f'T.ptx["{instruction}"]({", ".join(map(str, operands))})'


def shared_store(index, value="t"):
    """Through a pointer, so that TVM does not see it and add a barrier."""
    return ptx("st.shared.b32", f"T.address_of(S[{index}])", value)


def copy(to, source):
    return ptx("cp.async.ca.shared.global", f"T.address_of(S[{to}])", f"T.address_of({source})", 4)


COMMIT = ptx("cp.async.commit_group")


def wait(pending):
    return ptx("cp.async.wait_group", pending)


def shuffle(mask, lane="0"):
    return f"T.tvm_warp_shuffle(T.uint32({mask}), t, {lane}, 32, 32)"


def handover(
    store="st.release.gpu",
    load="ld.acquire.gpu",
    fence="T.evaluate(0)",
    consumer=0,
    loop="while acc[0] == 0:",
):
    """Block `consumer` waits for the other's flag, and then reads its data."""
    flag = "T.address_of(B[0, 4000])"
    return f"""
if b != {consumer}:
    B[0, t] = t + 1
    {SYNC}
    if t == 0:
        {fence}
        {ptx(f"{store}.global.b32", flag, "T.int32(1)")}
else:
    if t == 0:
        {loop}
            {ptx(f"{load}.global.b32", "acc[0]", flag)}
        {fence}
    {SYNC}
    B[1, t] = B[0, 127 - t]
"""


RELAXED = {"store": "st.relaxed.gpu", "load": "ld.relaxed.gpu"}
LAST_BLOCK = f"""
B[b, t] = t
{SYNC}
if t == 0:
    FENCE
    S[0] = T.cuda.atomic_add(T.address_of(B[0, 4000]), 1)
    FENCE
{SYNC}
acc[0] = S[0]
if acc[0] == 1:
    B[0, 128 + t] = B[0, t] + B[1, t]
"""
HALF_SYNC = 'T.call_extern("void", "__syncwarp", T.uint32(0xFFFF) << T.Cast("uint32", t & 16))'
PRODUCER = f"""
if t < 64:
    {ptx("bar.sync", 1, 128)}
    B[b, t] = S[t]
else:
    {{}}
    {{}}
"""

# name: (body, the kind of fault or None[, keywords for the kernel])
KERNELS = {
    "read after write": (f"{shared_store('t')}\nB[b, t] = S[t ^ 64]", "race"),
    "write after read": (f"{shared_store('t')}\n{SYNC}\nB[b, t] = S[t ^ 64]\n{shared_store('t')}", "race"),
    "one of many readers is late": (f"{shared_store('t')}\n{SYNC}\nB[b, t] = S[0]\n{WARP_SYNC}\nif t == 127:\n    {shared_store(0)}", "race"),
    "lanes are not in lockstep": (f"{shared_store('t')}\nB[b, t] = S[t ^ 1]", "race"),
    "a shuffle orders nothing": (f"{shared_store('t')}\nacc[0] = {shuffle('0xFFFFFFFF')}\nB[b, t] = S[t ^ 1]", "race"),
    "a warp barrier": (f"{shared_store('t')}\n{WARP_SYNC}\nB[b, t] = S[t ^ 1]", None),
    "a warp barrier across warps": (f"{shared_store('t')}\n{WARP_SYNC}\nB[b, t] = S[t ^ 32]", "race"),
    "half a warp's barrier": (f"{shared_store('t')}\n{HALF_SYNC}\nB[b, t] = S[t ^ 15]", None),
    "half a warp's barrier across halves": (f"{shared_store('t')}\n{HALF_SYNC}\nB[b, t] = S[t ^ 16]", "race"),
    "a byte of a word": (f"{shared_store('t')}\n{ptx('ld.shared.u8', 'acc[0]', 'T.address_of(S[t ^ 1])')}", "race"),
    "different values in one statement": ("S[t // 2] = t\nB[b, t] = S[t // 2]", "race"),
    "one value in one statement": ("S[t // 2] = t // 2\nB[b, t] = S[t // 2]", None),
    "one value from every block": ("B[0, 0] = n", None),
    "one value, and a reader": ("B[0, 0] = n\nif b == 1 and t == 127:\n    B[1, 0] = B[0, 0]", "race"),
    "global, between threads": ("B[b, t] = t\nB[b, 128 + t] = B[b, t ^ 1]", "race"),
    "a barrier does not order blocks": (f"B[b, t] = t\n{SYNC}\nB[b, 128 + t] = B[1 - b, t]", "race"),
    "atomics": ("T.cuda.atomic_add(T.address_of(B[0, t % 3]), t)", None),
    "an atomic and a plain load": ("T.cuda.atomic_add(T.address_of(B[0, 0]), t)\nB[b, 1 + t] = B[0, 0]", "race"),
    "atomics of one block's scope": ('T.call_extern("int32", "atomicAdd_block", T.address_of(B[0, 0]), 1)', "race"),
    "release and acquire": (handover(), None),
    "the consumer is the later block": (handover(consumer=1), None),
    "a bounded spin": (handover(loop="for i in range(50):"), None),
    "no release": (handover(store="st.relaxed.gpu"), "race"),
    "no acquire": (handover(load="ld.relaxed.gpu"), "race"),
    "fences": (handover(**RELAXED, fence="T.cuda.thread_fence()"), None),
    "fences of one block's scope": (handover(**RELAXED, fence=ptx("fence.acq_rel.cta")), "race"),
    "a weak flag": (handover(load="ld.weak"), "race"),
    "the last block": (LAST_BLOCK.replace("FENCE", "T.cuda.thread_fence()"), None),
    "the last block, unfenced": (LAST_BLOCK.replace("FENCE", "T.evaluate(0)"), "race"),
    "a flag that never comes": (f"while acc[0] == 0:\n    {ptx('ld.acquire.gpu.global.b32', 'acc[0]', 'T.address_of(B[0, 0])')}", "deadlock"),
    "a long loop that rereads a coherent word": ("for k in range(2500):\n    acc[0] += ma.load(A[0, 0], ma.COHERENT)\nB[b, t] = acc[0]", None),
    "a lock": (
        "if t % 32 == 0:\n    while T.cuda.atomic_cas(T.address_of(B[0, 0]), 0, 1) == 1:\n        acc[0] = 0\n"
        "    T.cuda.thread_fence()\n    B[0, 1] += 1\n    T.cuda.thread_fence()\n"
        f"    acc[0] = T.cuda.atomic_cas(T.address_of(B[0, 0]), 1, 0)\n{WARP_SYNC}",
        None,
    ),
    "arrive and wait": (PRODUCER.format(shared_store("t - 64"), ptx("bar.arrive", 1, 128)), None),
    "arrive too early": (PRODUCER.format(ptx("bar.arrive", 1, 128), shared_store("t - 64")), "race"),
    "never arrive": (PRODUCER.format(shared_store("t - 64"), "acc[0] = 1"), "deadlock"),
    "two teams, one number": (ptx("bar.sync", 1, 64), "divergent-barrier"),
    "a barrier under a condition": (f"if t < 64:\n    {ptx('bar.sync', 0)}\nB[b, t] = t", "deadlock"),
    "a barrier that data makes divergent": ("if A[b, t] > 50:\n    T.cuda.cta_sync()\nB[b, t] = t", "divergent-barrier"),
    "a copy, awaited": (f"{copy('t', 'A[b, t]')}\n{COMMIT}\n{wait(0)}\nB[b, t] = S[t]\n{wait(1)}", None),
    "a copy, not committed": (f"{copy('t', 'A[b, t]')}\n{wait(0)}\nB[b, t] = S[t]\n{wait(1)}", "in-flight"),
    "a copy, overwritten": (f"{copy('t', 'A[b, t]')}\n{COMMIT}\nS[t] = 0\n{wait(0)}", "in-flight"),
    "a copy's source, overwritten": (f"{copy('t', 'B[b, t]')}\n{COMMIT}\nB[b, t] = 1\n{wait(0)}", "in-flight"),
    "a barrier before the wait": (f"{copy('t', 'A[b, t]')}\n{COMMIT}\n{SYNC}\n{wait(0)}\nB[b, t] = S[t ^ 1]", "race"),
    "a mask too wide": (f"if t % 32 < 16:\n    B[b, t] = {shuffle('0xFFFFFFFF')}", "mask"),
    "a mask too narrow": (f"B[b, t] = {shuffle('0xFFFF')}", "mask"),
    "a mask of missing lanes": (f"B[b, t] = {shuffle('0xFFFFFFFF')}", "mask", {"threads": 48}),
    "a lane outside the mask": (f"if t < 16:\n    B[b, t] = {shuffle('0xFFFF', '20')}", "uninitialised"),
    "past the end": ("B[b, t] = A[1, 4000 + t]", "out-of-bounds"),
    "before the start": ("B[b, t] = A[0, t - n]", "out-of-bounds"),
    "past the end, guarded": ("B[b, t] = T.if_then_else(t < 96, A[1, 4000 + t], 0)", None),
    "a misaligned vector store": ("for v in T.vectorized(4):\n    B[b, t * 4 + v + 1] = t", "misaligned"),
    "a vector load that TVM splits": ("for v in T.vectorized(4):\n    B[b, t * 4 + v] = A[b, t * 4 + v + 1]", None),
    "uninitialised, stored": ("if t < n:\n    S[t] = 1\nB[b, t] = S[t] * 2", "uninitialised"),
    "uninitialised, as an address": ("if t < n:\n    S[t] = 1\nB[b, t] = A[b, S[t] & 1]", "uninitialised"),
    "uninitialised, as a condition": ("if t < n:\n    S[t] = 1\nacc[0] = S[t]\nif acc[0] > 0:\n    B[b, t] = 1", "uninitialised"),
    "uninitialised, not chosen": ("if t < n:\n    S[t] = 1\nacc[0] = S[t]\nB[b, t] = T.Select(t < n, acc[0], 0)", None),
    ".nc, then a store": (f"{ptx('ld.global.nc.b32', 'acc[0]', 'T.address_of(B[b, t])')}\nB[b, t] = 1", "stale-read"),
    "a store, then .nc": (f"B[b, t] = 1\n{SYNC}\n{ptx('ld.global.nc.b32', 'acc[0]', 'T.address_of(B[b, t])')}", "stale-read"),
    ".nc of other bytes": (f"{ptx('ld.global.nc.b32', 'acc[0]', 'T.address_of(B[b, 128 + t])')}\nB[b, t] = 1", None),
    "break": ("for k in range(9):\n    if k == t:\n        break\n    acc[0] += 1\nB[b, t] = acc[0]", None),
}  # fmt: skip


def fault_in(func, args, **keywords):
    try:
        ma.simulate(func, TARGET, *args, **keywords)
    except ma.SimulationError as error:
        assert isinstance(error, ma.RaceError) == (error.kind in ("race", "in-flight", "stale-read"))
        return error
    return None


@pytest.mark.parametrize("name", KERNELS)
def test_verdicts(name):
    body, kind, *keywords = KERNELS[name]
    func = kernel(BY_HAND + body, **(keywords[0] if keywords else {}))
    error = fault_in(func, arguments(func))
    assert (error and error.kind) == kind, error


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("release and acquire", {(0, 0): np.arange(1, 129), (1, 0): np.arange(128, 0, -1), (0, 4000): [1]}),
        ("a lock", {(0, 1): [8]}),
        ("atomics", {(0, 0): [2 * sum(range(i, 128, 3)) for i in range(3)]}),
        ("break", {(b, 0): np.minimum(np.arange(128), 9) for b in (0, 1)}),
    ],
)
def test_values(name, values):
    args = arguments(func := kernel(BY_HAND + KERNELS[name][0]))
    wanted = np.zeros_like(args[2])
    for (row, start), run in values.items():
        wanted[row, start : start + len(run)] = run
    ma.check(func, TARGET, *args, reference=lambda *_: wanted)


def test_a_report_names_the_place_the_threads_and_the_statements():
    args = arguments(func := kernel("S[t] = 0\nS[127 - t] = A[b, t]\nB[b, t] = S[t]"))
    error = fault_in(func, args, stock=True)
    assert (error.buffer, error.byte, error.threads) == ("S", 508, (((0, 0, 0), 127), ((0, 0, 0), 0)))
    assert error.statements[0] == "S[threadIdx_x] = 0"
    assert error.statements[1].startswith("S[127 - threadIdx_x] = A[")
    assert all(text in str(error) for text in ("byte 508 of S", "thread 127 of block 0", *error.statements))
    assert not args[2].any()
    assert fault_in(func, args) is None


def three_stages(pending=1, barrier=SYNC):
    """Two groups are committed before each wait, so at most one may still be pending."""
    return kernel(
        f"""
        for k in range(2):
            {copy("k * 128 + t", "A[b, k * 128 + t]")}
            {COMMIT}
        for k in range(8):
            {wait(pending)}
            {SYNC}
            acc[0] += S[k % 3 * 128 + 127 - t]
            if k > 0:
                acc[0] += S[(k + 2) % 3 * 128 + 127 - t]
            {barrier}
            if k < 6:
                {copy("(k + 2) % 3 * 128 + t", "A[b, (k + 2) * 128 + t]")}
            {COMMIT}
        B[b, t] = acc[0]
        """,
        shared=384,
    )


def warp_reverse(place):
    return kernel(
        f"for r in range(4):\n    S[r * 4 + t] = A[b, r * 32 + t]\n    B[{place}] = S[r * 4 + 31 - t]",
        32,
        shared=128,
    )


@pytest.mark.parametrize(
    ("right", "wrong", "kind", "buffer"),
    [
        (three_stages, lambda: three_stages(pending=2), "in-flight", "S"),
        (three_stages, lambda: three_stages(barrier="T.evaluate(0)"), "race", "S"),
        (lambda: warp_reverse("b, r * 32 + t"), lambda: warp_reverse("0, r * 4 + t"), "race", "B"),
    ],
    ids=["waits for too few groups", "refills a stage too early", "every block stores to one place"],
)
def test_published_mistakes(right, wrong, kind, buffer):
    assert fault_in(right(), arguments(right())) is None
    error = fault_in(wrong(), arguments(wrong()))
    assert (error.kind, error.buffer) == (kind, buffer)


def test_stock_pipelines_run():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((16, 128), "float32"), C: T.Buffer((16, 128), "float32")):
    for t in T.thread_binding(128, "threadIdx.x"):
        for i in T.serial(16, annotations={"software_pipeline_stage": [0, 2], "software_pipeline_order": [0, 1], "software_pipeline_async_stages": [0]}):
            with T.sblock():
                S = T.sblock_alloc_buffer((128,), "float32", scope="shared")
                with T.sblock():
                    S[t] = T.if_then_else(i * 128 + t < 2000, A[i, t], T.float32(0))
                with T.sblock():
                    C[i, t] = S[127 - t]
""")
    a = np.random.default_rng(0).random((16, 128), np.float32)
    with tvm.transform.PassContext(config={"tirx.use_async_copy": True}):
        ma.simulate(func, TARGET, a, c := np.empty_like(a), stock=True)
    a.ravel()[2000:] = 0
    np.testing.assert_array_equal(c, a[:, ::-1])


TWO_KERNELS = """
@T.prim_func(s_tir=True)
def main(a: T.handle, rounds: T.int32, b: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (n,), "{0}")
    B = T.match_buffer(b, (n,), "{0}")
    W = T.alloc_buffer((n,), "{0}")
    for i in T.thread_binding(T.ceildiv(n, 64), "blockIdx.x"):
        for t in T.thread_binding(64, "threadIdx.x"):
            if i * 64 + t < n:
                W[i * 64 + t] = A[i * 64 + t]
    for r in range(rounds):
        for i in T.thread_binding(T.ceildiv(n, 64), "blockIdx.x"):
            for t in T.thread_binding(64, "threadIdx.x"):
                if i * 64 + t < n:
                    B[i * 64 + t] = T.Cast("{0}", T.Cast("float32", W[n - 1 - i * 64 - t]) + T.Cast("float32", r))
"""
DTYPES = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_several_kernels_symbolic_shapes_and_every_type(dtype):
    a = (np.arange(150) % 6).astype(getattr(ml_dtypes, dtype, dtype))
    ma.simulate(parse(TWO_KERNELS.format(dtype)), TARGET, a, 3, b := np.zeros_like(a))
    np.testing.assert_array_equal(b.astype(int), a[::-1].astype(int) + 2)


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("T.erf(a) + T.tanh(a) * T.sigmoid(a)", lambda a: np.vectorize(math.erf)(a) + np.tanh(a) / (1 + np.exp(-a))),
        ("T.pow(T.abs(a), T.float32(1.5)) + T.floor(a) + T.round(a)", lambda a: abs(a) ** 1.5 + np.floor(a) + np.rint(a)),
        ('T.Cast("float32", T.Cast("int32", a * T.float32(1e10)))', lambda a: np.clip(a * 1e10, -(2**31), 2**31)),
        ('T.Cast("float32", T.truncdiv(T.Cast("int32", a * 9), 4) + T.Cast("int32", a * 9) // 4)', lambda a: np.trunc(a * 9 / 4) + np.trunc(a * 9) // 4),
        ('T.cuda.warp_reduce(a, "max", 8)', lambda a: a.reshape(-1, 8).max(1).repeat(8).reshape(2, -1)),
        ("T.tvm_warp_shuffle_up(T.uint32(0xFFFFFFFF), a, 2, 8, 32)", lambda a: a[:, np.where(np.arange(128) % 8 < 2, np.arange(128), np.arange(128) - 2)]),
        ('T.Cast("float32", T.popcount(T.cuda.ballot_sync(T.uint32(0xFFFFFFFF), a > 0)))', lambda a: (a > 0).reshape(-1, 32).sum(1).repeat(32).reshape(2, -1)),
    ],
    ids=lambda x: x[:14] if isinstance(x, str) else "",
)  # fmt: skip
def test_functions(expression, reference):
    a = np.random.default_rng(0).standard_normal((2, 128), np.float32)
    func = kernel(f"a = A[b, t]\nB[b, t] = {expression}", dtype="float32", size=128)
    ma.check(func, TARGET, a, 0, reference=lambda *_: reference(a))


def test_overlapping_arguments():
    func, data = kernel("B[b, t] = A[b, t] + 1", size=128, noalias=False), np.zeros((3, 128), "int32")
    ma.simulate(func, TARGET, data[:2], 0, data[:2])
    assert data.sum() == 256
    assert fault_in(func, [data[:2], 0, data[1:]]).kind == "race"
    assert fault_in(func, [data[:2], 0, data[:2]], stock=True).kind == "stale-read"


def test_a_block_may_wait_for_one_of_a_later_wave():
    func = parse("""
@T.prim_func(s_tir=True)
def main(Flag: T.Buffer((600,), "int32")):
    for b in T.thread_binding(599, "blockIdx.x"):
        for t in T.thread_binding(1, "threadIdx.x"):
            seen = 0
            while seen == 0:
                T.ptx["ld.acquire.gpu.global.b32"](seen, T.address_of(Flag[b + 1]))
            T.ptx["st.release.gpu.global.b32"](T.address_of(Flag[b]), seen + 1)
""")
    ma.simulate(func, TARGET, flags := (np.arange(600) == 599).astype("int32"))
    np.testing.assert_array_equal(flags, np.arange(600, 0, -1))


def test_a_large_launch_is_refused_but_its_corners_run():
    work = dlight_kernels.matmul(1000, "float32")
    a, b = (np.round(x) for x in work.inputs(np))
    c = np.full_like(a, np.nan)
    with pytest.raises(ma.MemaccessError, match=r'too large to simulate whole.*blocks="corners"'):
        ma.simulate(work.func, TARGET, a, b, c, options=ma.Options(rules=False))
    ma.simulate(work.func, TARGET, a, b, c, blocks="corners", options=ma.Options(rules=False))
    ran = ~np.isnan(c)
    assert ran[0, ::999, ::999].all()
    assert ran.mean() < 0.01
    np.testing.assert_array_equal(c[ran], work.reference(a, b)[ran])


def test_chosen_blocks_may_read_what_the_others_would_write():
    a = np.arange(256, dtype="int32")
    ma.simulate(parse(TWO_KERNELS.format("int32")), TARGET, a, 1, b := np.full_like(a, -1), blocks=[1, (-1,)])
    assert ((b >= 0) == np.repeat([False, True, False, True], 64)).all()


@pytest.mark.parametrize(
    ("body", "change", "keywords", "message"),
    [
        ('T.call_extern("void", "mystery")', None, {}, "does not model mystery"),
        ("B[b, t] = T.cuda.mov_sreg(32, 'smid')", None, {}, "does not model the register %smid"),
        ("B[b, t] = t", lambda args: args * 2, {}, r"takes \(A, n, B\), and 6 arguments"),
        ("B[b, t] = t", lambda args: [args[0][:1], *args[1:]], {}, r"A must be a NumPy array of int32 of shape \(2, 4096\)"),
        ("B[b, t] = t", lambda args: [args[0], 1.5, args[2]], {}, "n is int32, which cannot hold 1.5"),
        ("B[b, t] = t", None, {"blocks": [2]}, "has no block 2: its grid is"),
        ("B[b, t] = t", None, {"blocks": "first"}, 'blocks must be "corners" or a list'),
    ],
)  # fmt: skip
def test_refusals(body, change, keywords, message):
    args = arguments(func := kernel(body))
    with pytest.raises(ma.MemaccessError, match=message) as caught:
        ma.simulate(func, TARGET, *(change(args) if change else args), **keywords)
    assert not isinstance(caught.value, ma.SimulationError)
