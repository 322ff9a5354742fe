import json
import re
import textwrap

import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from benchmarks.workloads import dlight_kernels
from schedules import convolution, pipelined_matmul
from tests.support.compiled import (
    TARGET,
    arguments,
    assert_keeps_meaning,
    assert_keeps_meaning_on_the_gpu,
    barriers,
    codes,
    cuda,
    kernel,
    ptx,
)
from tests.support.generator import SYNC
from tvm_memaccess.core.choices import KEY, Choice
from tvm_memaccess.demo.kernels import staged_loop
from tvm_memaccess.ir.requests import PipelineRequest

COPY = "for v in T.vectorized(4):\n    S[t * 4 + v] = A[b, k * 512 + t * 4 + v]"
USE = "for j in range(10):\n    acc[0] += S[(t * 4 + j * 131) % 512] * T.Cast(acc.dtype, k + 1)"
AT = "k * 512 + t * 4 + v"


def staged(*body, trips="n", before="", after="", **keywords):
    inner = "".join(f"    {line}\n" for part in body for line in part.splitlines())
    text = f"{before}\nfor k in range({trips}):\n{inner}{after}\nB[b, t] = acc[0]"
    return kernel(text, **{"size": 8704, "shared": 512} | keywords)


def scalar(value):
    return f"for v in range(4):\n    S[t * 4 + v] = {value}"


# name: (kernel, an instruction that it must have)
PIPELINED = {
    "vector": (lambda: staged(COPY, USE), r"cp\.async\.cg\S+ .*, 16;"),
    "loop of scalars": (lambda: staged(scalar(f"A[b, {AT}]"), USE), r"cp\.async\.cg\S+ .*, 16;"),
    "half of each sector": (
        lambda: staged(scalar("A[b, k % 8 * 4 + t * 32 + v]"), USE),
        r"cp\.async\.ca\S+ .*, 16;",
    ),
    "halves": (lambda: staged(scalar(f"A[b, {AT}]"), USE, dtype="int16"), r"cp\.async\.ca\S+ .*, 8;"),
    "offset source": (lambda: staged(scalar(f"A[b, {AT} + 2]"), USE), r"cp\.async\.ca\S+ .*, 8;"),
    "32-byte vector": (lambda: staged(COPY, USE, dtype="int64"), r"cp\.async\.ca\S+ .*, 16;"),
    "zero tail": (lambda: staged(scalar(f"T.if_then_else({AT} < 2200, A[b, {AT}], 0)"), USE), r", 16, %r"),
    "ragged zero tail": (
        lambda: staged(scalar(f"T.if_then_else({AT} < 2201, A[b, {AT}], 0)"), USE),
        r", 4, %r",
    ),
    "ragged select": (lambda: staged(scalar(f"T.Select({AT} < 2201, A[b, {AT}], 0)"), USE), r", 4, %r"),
    "ragged, through a scalar": (
        lambda: staged(
            f"for v in range(4):\n    e = A[b, {AT}]\n    S[t * 4 + v] = T.if_then_else({AT} < 2201, e, 0)",
            USE,
        ),
        r", 4, %r",
    ),
    "other fill": (lambda: staged(scalar(f"T.if_then_else({AT} < 2200, A[b, {AT}], 7)"), USE), r"st\.shared"),
    "skipped tail, not read": (
        lambda: staged(
            f"for v in range(4):\n    if {AT} < n * 500:\n        S[t * 4 + v] = A[b, {AT}]",
            "for j in range(10):\n    if k * 512 + (t + j * 131) % 512 < n * 500:\n        acc[0] += S[(t + j * 131) % 512]",
        ),
        r"cp\.async",
    ),
    "indirect source": (
        lambda: staged("page = A[b, k] % 16", scalar("A[b, page * 512 + t * 4 + v]"), USE),
        r"cp\.async",
    ),
    "user's barriers": (lambda: staged(COPY, SYNC, USE, SYNC), r"cp\.async"),
    "arguments may alias": (lambda: staged(COPY, USE, noalias=False), r"cp\.async"),
    "stores in the loop": (lambda: staged(COPY, USE, "B[b, k * 128 + 128 + t] = acc[0]"), r"cp\.async"),
    "last tile read afterwards": (
        lambda: staged(COPY, USE, after="if n > 0:\n    acc[0] += S[511 - t]"),
        r"cp\.async",
    ),
    "barrier orders the source": (lambda: staged(SYNC, COPY, USE, before="A[b, 511 - t] = t"), r"cp\.async"),
    "written back in place": (lambda: staged(COPY, USE, "A[b, k * 512 + t * 4] = acc[0]"), r"cp\.async"),
    "a word for each thread": (
        lambda: staged("S[t] = A[b, k * 128 + t]", "acc[0] += S[127 - t] * k"),
        r"cp\.async\.cg\S+ .*, 16;",
    ),
    "chosen in a scalar": (
        lambda: staged(
            "e = A[b, k * 128 + t]\nf = T.Select(t < 5, e, 0)\nS[t] = f", "acc[0] += S[127 - t] * (k + 1)"
        ),
        r", 4, %r",
    ),
    "swizzled": (
        lambda: staged(f"for v in range(4):\n    S[(t * 4 + v) ^ (t // 8 % 8 * 4)] = A[b, {AT}]", USE),
        r"cp\.async\.cg\S+ .*, 16;",
    ),
    "guarded look-up": (
        lambda: staged(scalar("T.if_then_else(k < 2, A[b, A[b, k * 8000] % 16 * 512 + t * 4 + v], 0)"), USE),
        r"cp\.async",
    ),
    "two sources": (
        lambda: staged(scalar(f"T.if_then_else(t < 50, A[b, {AT}], A[1 - b, {AT}])"), USE),
        r"cp\.async\.cg",
    ),
    "computed in one mode": (
        lambda: staged(scalar(f"T.if_then_else(n == 5, A[b, {AT}] * 3, A[b, {AT}])"), USE),
        r"cp\.async",
    ),
    "aligned for some sizes": (
        lambda: staged(f"for v in T.vectorized(4):\n    S[t * 4 + v] = A[b, {AT} + n]", USE, dtype="int16"),
        r"cp\.async\.ca\S+ .*, 8;",
    ),
    "computed": (lambda: staged(scalar(f"A[b, {AT}] * 2"), USE), r"ld\.global"),
    "hinted": (
        lambda: staged(scalar(f"ma.load(A[b, {AT}], ma.Policy(l1='no_allocate'))"), USE),
        "L1::no_allocate",
    ),
    "bytes at odd places": (lambda: staged(scalar(f"A[b, {AT} + 1]"), USE, dtype="int8"), r"ld\.global"),
    "by both routes": (
        lambda: staged(
            COPY,
            "U = T.alloc_buffer((128,), 'int32', scope='shared')",
            "U[t] = A[1 - b, k * 128 + t] + k",
            USE,
            "acc[0] += U[127 - t]",
        ),
        r"cp\.async",
    ),
}
REFUSED = {
    "the next tile is written": (
        lambda: staged(COPY, USE, "A[b, k * 512 + 512 + t * 4] = acc[0]"),
        "source-written",
    ),
    "its own tile is written first": (
        lambda: staged("A[b, k * 512 + t * 4] = k", COPY, USE),
        "source-written",
    ),
    "too much for registers": (
        lambda: staged(
            "for i in range(65):\n    S[i * 128 + t] = A[b, k + i * 128 + t] * 2",
            "acc[0] += S[8319 - t]",
            shared=8320,
        ),
        "not-a-copy",
    ),
    "aliased store in the loop": (
        lambda: staged(COPY, USE, "B[b, t] = acc[0]", noalias=False),
        "source-written",
    ),
    "index changed by the loop": (
        lambda: staged(scalar("A[b, (acc[0] & 7) * 512 + t * 4 + v]"), USE),
        "source-written",
    ),
    "skipped tail is read": (
        lambda: staged(f"for v in range(4):\n    if {AT} < 2200:\n        S[t * 4 + v] = A[b, {AT}]", USE),
        "stale-tile",
    ),
    "halo written before": (
        lambda: staged("S[t] = A[b, k * 128 + t]", USE, before=scalar("7")),
        "stale-tile",
    ),
    "read before the copy": (lambda: staged(USE, COPY, before=scalar("7")), "not-staging"),
    "two copies overlap": (
        lambda: staged(scalar("0"), "S[t] = A[b, k * 128 + t]", USE),
        "overlapping-copies",
    ),
    "trips differ by thread": (lambda: staged(COPY, USE, trips="t % 7 + 1"), "divergent"),
    "short": (lambda: staged(COPY, USE, trips=2), "unprofitable"),
}


@pytest.mark.parametrize("name", PIPELINED)
def test_staged_loops_are_pipelined(name):
    func = PIPELINED[name][0]()
    assert "pipelined" in codes(func, "pipeline")
    for n in (0, 1, 5, 16):
        assert_keeps_meaning(func, arguments(func, n))
    assert re.search(PIPELINED[name][1], ptx(func))
    loop = cuda(func).rpartition("for (int k = 0")[2].partition("\n  }\n")[0]
    assert barriers(loop) == (1, 0)


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_stay_synchronous(name):
    func = REFUSED[name][0]()
    assert codes(func, "pipeline") == [REFUSED[name][1]]
    assert "cp.async" not in cuda(func)
    assert_keeps_meaning(func, arguments(func, 6))


def test_a_warp_private_tile_needs_no_block_barrier():
    func = staged(COPY, "for j in range(128):\n    acc[0] += S[t // 32 * 128 + j] * (j + k)")
    assert codes(func, "pipeline") == ["pipelined"]
    assert barriers(cuda(func)) == (0, 1)
    assert_keeps_meaning(func, arguments(func, 12))


def test_another_warp_writes_back_only_after_the_copy_has_landed():
    own = "for j in range(128):\n    acc[0] += S[t // 32 * 128 + j] * (j + k)"
    func = staged(COPY, SYNC, own, "A[b, k * 512 + 511 - t * 4] = acc[0]", SYNC)
    assert codes(func, "pipeline") == ["pipelined"]
    assert_keeps_meaning(func, arguments(func, 9))


def test_negative_zero_is_not_a_zero_fill():
    func = staged(scalar(f"T.if_then_else({AT} < 2200, A[b, {AT}], T.float32(-0.0))"), USE, dtype="float32")
    assert "or_zeros" not in cuda(func)


@pytest.mark.parametrize("dtype", ["int8", "int16", "bfloat16", "float16", "float8_e4m3fn", "float64"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_type_assembles(dtype, arch):
    value = f'T.if_then_else(k * 2048 + t * 16 + v < 6400, A[b, k * 2048 + t * 16 + v], T.Cast("{dtype}", 1))'
    copy = f"for v in range(16):\n    S[t * 16 + v] = {value}"
    func = staged(copy, "B[b, k * 128 + 128 + t] = S[2047 - t]", dtype=dtype, shared=2048)
    if (dtype, arch) == ("float8_e4m3fn", "sm_80"):
        assert codes(func, "pipeline", arch) == ["architecture"]
    else:
        assert re.search(r"cp\.async\.c[ag]\S+ .*, 16[;,]", ptx(func, arch))


def test_stages_leave_room_for_a_reduction():
    reduce = """
        total = T.alloc_buffer((1,), "int32", scope="local")
        with T.attr(T.comm_reducer(lambda p, q: p + q, [0]), "reduce_scope", 0):
            T.tvm_thread_allreduce(T.uint32(1), acc[0], True, total[0], x)
        acc[0] = total[0]
    """
    func = staged(
        COPY.replace("512", "1024"),
        "acc[0] += S[1023 - t]",
        after=textwrap.dedent(reduce),
        threads=256,
        shared=1024,
    )
    assert "wait_group 14" in ptx(func) and "__shared__ alignas" not in cuda(func)
    assert "wait_group 9" in ptx(
        func, device=ma.Device(sm_count=99, l2_bytes=1 << 20, shared_bytes_per_sm=49 << 10)
    )


@pytest.mark.anywhere
def test_large_tiles_opt_in_to_more_shared_memory(machine):
    copy = "for i in range(100):\n    S[i * 128 + t] = A[b, k + i * 128 + t]"
    func = staged(copy, "acc[0] += S[12799 - t] + S[t]", shared=12800, size=13000)
    assert (codes(func, "pipeline"), codes(func, "pipeline", "sm_86")) == (["pipelined"], ["no-room"])
    assert "extern __shared__" in cuda(func)
    (assert_keeps_meaning if machine == "simulator" else assert_keeps_meaning_on_the_gpu)(
        func, arguments(func, 5)
    )


@pytest.mark.parametrize("outer", ["range(n)", "range(1, 4)"])
def test_nested_loops_are_one_pipeline(outer):
    inner = textwrap.indent("\n".join([COPY.replace("k *", "(o * 3 + k) *"), USE]), " " * 8)
    func = kernel(
        f"for o in {outer}:\n    for k in range(3):\n{inner}\nB[b, t] = acc[0]", size=8704, shared=512
    )
    assert "loop o_k" in str(ma.explain(func, TARGET))
    for n in (0, 1, 5):
        assert_keeps_meaning(func, arguments(func, n))


def test_a_request_on_the_outer_loop_covers_the_nest():
    report = str(ma.explain(convolution.main, TARGET))
    assert "loop r_s_c_0: 2 stages: Padded_shared by 16-byte cp.async, W_shared by 16-byte cp.async" in report
    assert "or_zeros" in cuda(convolution.main)


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("via", "text"), [("cp.async", "cp.async.cg"), ("bulk", "cp.async.bulk"), ("registers", "ld.global")]
)
def test_each_route_can_be_asked_for(via, text):
    sch = tvm.s_tir.Schedule(pipelined_matmul.matmul())
    ma.pipeline(sch, pipelined_matmul.tiled(sch), 3, via=via)
    found = set(re.findall(r"cp\.async\.cg|cp\.async\.bulk|ld\.global", ptx(sch.mod)))
    assert found == {text} and "L2::cache_hint" in ptx(sch.mod)
    ma.check(sch.mod, TARGET, *pipelined_matmul.inputs(), reference=pipelined_matmul.reference)


def test_routes_that_cannot_be_had():
    sch = convolution.schedule(pipelined=False)
    ma.pipeline(sch, loop := sch.get_loops("Y_update")[2], via="bulk")
    with pytest.raises(ma.MemaccessError, match=r'Padded_shared is not a plain copy.* Pass via="cp.async"'):
        cuda(sch.mod)
    assert codes(sch.mod, "hint", "sm_80") == ["architecture"] and "cp.async" in ptx(sch.mod, "sm_80")
    with pytest.raises(ma.MemaccessError, match="via must be one of"):
        ma.pipeline(sch, loop, via="tma")
    ma.pipeline(sch, loop, via="registers")
    assert codes(sch.mod, "pipeline", "sm_75") == ["pipelined"]


def in_bulk(**keywords):
    return staged(COPY, USE, **keywords).with_attr(KEY, Choice(via="bulk", stages=3).encode())


@pytest.mark.anywhere
@pytest.mark.parametrize("n", [0, 1, 2, 7])
def test_bulk_copies(n, machine):
    func = in_bulk(trips="2, n + 2", after="S[t] = acc[0]\nacc[0] = S[127 - t]")
    assert "cp.async.bulk" in cuda(func)
    (assert_keeps_meaning if machine == "simulator" else assert_keeps_meaning_on_the_gpu)(
        func, arguments(func, n)
    )


def test_a_stored_request_still_reads():
    assert PipelineRequest.decode('{"version": 1, "stages": 3}') == PipelineRequest(3, None, "user")


@pytest.mark.anywhere
@pytest.mark.parametrize(
    "value", ['T.Cast("float32", L[v])', 'T.Cast("float32", T.exp(L[v]))', 'T.Cast("float32", L[v] + L[v])']
)
def test_a_vector_is_read_again_after_it_changes(value):
    """TVM's code generator would reuse the first."""
    step = f"for v in T.vectorized(4):\n    L[v] = T.Cast('float16', A[b, AT + v])\nfor v in T.vectorized(4):\n    B[b, AT + v] = {value}\n"
    steps = "".join(step.replace("AT", f"{start} + t * 4") for start in (0, 512))
    func = kernel(f"L = T.alloc_buffer((4,), 'float16', scope='local')\n{steps}", dtype="float32", size=1024)
    assert all("L_ptr[0]" in part for part in cuda(func).split("L_ptr[0] =")[1:])
    a = np.random.default_rng(0).random((2, 1024), np.float32)
    ma.check(
        func,
        TARGET,
        a,
        0,
        reference=lambda a, _: np.exp(a) if "exp" in value else a * (1 + ("+" in value)),
        tolerance=1e-2,
    )


@pytest.mark.parametrize(
    ("arch", "options", "code"),
    [("sm_75", {}, "architecture"), ("sm_90", {"pipelines": False}, "switched-off")],
)
def test_no_pipeline_where_it_is_not_available(arch, options, code):
    assert codes(staged(COPY, USE), "pipeline", arch, **options) == [code]
    assert "cp.async" not in ptx(staged(COPY, USE), arch, **options)


def test_pipelines_with_stock_barriers():
    func = staged(COPY, USE)
    assert_keeps_meaning(func, arguments(func, 12), barriers=False)
    assert "cp.async" in ptx(func, barriers=False)


def test_a_fuller_device_gets_fewer_stages():
    def stages(**options):
        report = ma.explain(staged_loop(blocks=132).func, TARGET, options=ma.Options(**options))
        return int(re.search(r"(\d+) stages", str(report))[1])

    assert stages() == 16
    assert stages(device=ma.Device(sm_count=16, l2_bytes=1 << 20, shared_bytes_per_sm=228 << 10)) == 3


@pytest.mark.parametrize("size", [64, 72, 100])
def test_dlight_matmul(size):
    work = dlight_kernels.matmul(size, "float32")
    a, b = (np.round(x * 4) for x in work.inputs(np))
    ma.simulate(work.func, TARGET, a, b, c := np.zeros_like(a), options=ma.Options(rules=False))
    assert "pipelined" in codes(work.func, "pipeline", rules=False)
    np.testing.assert_array_equal(c, work.reference(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PIPELINED)
def test_on_the_gpu(name):
    func = PIPELINED[name][0]()
    assert_keeps_meaning_on_the_gpu(func, arguments(func, 16))


def test_a_hint_goes_with_the_copy():
    text = ptx(pipelined_matmul.main)
    assert all(word in text for word in ("L2::evict_first", "L2::evict_last", "wait_group 1;"))
    assert set(re.findall(r"cp\.async\.c[ag]\S+|ld\.global", text)) == {
        "cp.async.cg.shared.global.L2::cache_hint"
    }


def test_a_requested_pipeline_replays_and_beats_the_switch():
    sch = pipelined_matmul.schedule(stages=5)
    replayed = tvm.s_tir.Schedule(pipelined_matmul.matmul())
    tvm.s_tir.schedule.Trace.apply_json_to_schedule(
        json.loads(json.dumps(sch.trace.as_json(), default=int)), replayed
    )
    assert "wait_group 3;" in cuda(replayed.mod, pipelines=False)
    assert codes(sch.mod, "hint", "sm_75").count("architecture") == 2  # the loop, and KEEP


@pytest.mark.parametrize(
    ("loop", "stages", "message"),
    [
        (3, 1, "stages must be an integer of at least 2"),
        (0, 2, "its iterations do not run one after another"),
        (3, 29, r"pipeline\(k_0, stages=29\): 29 stages need 237568 bytes of shared memory"),
        (4, 2, r"pipeline\(k_1, stages=2\): it is not a loop that fills shared tiles"),
    ],
)
def test_a_pipeline_that_cannot_be_had_raises(loop, stages, message):
    sch = pipelined_matmul.schedule()
    with pytest.raises(ma.MemaccessError, match=message):
        ma.pipeline(sch, sch.get_loops("C_update")[loop], stages)
        cuda(sch.mod)
