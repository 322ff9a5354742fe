import json
import re
import textwrap

import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from benchmarks import dlight_kernels
from schedules import pipelined_matmul
from tvm_memaccess.demo.kernels import staged_loop

from .support.compiled import (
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
from .support.generator import SYNC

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
    "halves": (lambda: staged(scalar(f"A[b, {AT}]"), USE, dtype="int16"), r"cp\.async\.ca\S+ .*, 8;"),
    "offset source": (lambda: staged(scalar(f"A[b, {AT} + 2]"), USE), r"cp\.async\.ca\S+ .*, 8;"),
    "32-byte vector": (lambda: staged(COPY, USE, dtype="int64"), r"cp\.async\.cg\S+ .*, 16;"),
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
}
REFUSED = {
    "aliased store in the loop": (
        lambda: staged(COPY, USE, "B[b, t] = acc[0]", noalias=False),
        "source-written",
    ),
    "index changed by the loop": (
        lambda: staged(scalar("A[b, (acc[0] & 7) * 512 + t * 4 + v]"), USE),
        "source-written",
    ),
    "barrier orders the source": (
        lambda: staged(SYNC, COPY, USE, before="A[b, 511 - t] = t"),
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
    "computed": (lambda: staged(scalar(f"A[b, {AT}] * 2"), USE), "not-a-copy"),
    "hinted": (lambda: staged(scalar(f"ma.load(A[b, {AT}], ma.Policy(l1='no_allocate'))"), USE), "hinted"),
    "bytes at odd places": (lambda: staged(scalar(f"A[b, {AT} + 1]"), USE, dtype="int8"), "unaligned"),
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
    loop = cuda(func).rpartition("wait_group")[2].partition("\n  }\n")[0]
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
        assert "cp.async.cg" in ptx(func, arch)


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
    assert "wait_group 9" in ptx(func)


def test_tiles_too_large_for_two_stages():
    copy = "for i in range(50):\n    S[i * 128 + t] = A[b, k + i * 128 + t]"
    assert codes(staged(copy, "acc[0] += S[6399 - t] + S[t]", shared=6400), "pipeline") == ["no-room"]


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

    assert stages() == 12
    assert stages(device=ma.Device(sm_count=16, l2_bytes=1 << 20, shared_bytes_per_sm=228 << 10)) == 3


@pytest.mark.parametrize("size", [64, 72, 100])
def test_dlight_matmul(size):
    work = dlight_kernels.matmul(size, "float32")
    a, b = (np.round(x * 4) for x in work.inputs(np))
    ma.simulate(work.func, TARGET, a, b, c := np.zeros_like(a))
    assert "pipelined" in codes(work.func, "pipeline")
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
        (3, 7, r"pipeline\(k_0, stages=7\): 7 stages need 57344 bytes of shared memory"),
        (4, 2, r"pipeline\(k_1, stages=2\): it is not a loop that fills shared tiles"),
    ],
)
def test_a_pipeline_that_cannot_be_had_raises(loop, stages, message):
    sch = pipelined_matmul.schedule()
    with pytest.raises(ma.MemaccessError, match=message):
        ma.pipeline(sch, sch.get_loops("C_update")[loop], stages)
        cuda(sch.mod)
