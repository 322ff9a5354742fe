"""Each script intrinsic: its PTX, its values, its printed form, and its refusals."""

import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from schedules import pipelined_matmul
from tests.support.compiled import TARGET, arguments, barriers, codes, cuda, kernel, parse, ptx
from tests.support.generator import SYNC
from tvm_memaccess.build import toolchain
from tvm_memaccess.core.arch import cuda_target

DTYPES = ["int8", "float8_e4m3fn", "int16", "float16", "bfloat16", "int32", "float32", "int64", "float64"]
SHAPES = {1: "u8", 2: "b16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
T = np.arange(128)


def every_width(dtype):
    """For each width, a run goes from A to shared memory, to the next lane, and to B. Thread 0 gets ones."""
    size, lines = tvm.DataType(dtype).itemsize, []
    widths = [width for width in SHAPES if width >= size]
    for number, width in enumerate(widths):
        at = f"{number} * 2048 + t * {width // size}"
        lines += [
            f"ma.store(S[t * {width // size}], ma.load(A[b, {at}], ma.L2_ONLY, width={width}, when=t > 0, otherwise=1), width={width})",
            f"moved{width} = ma.shuffle(ma.load(S[t * {width // size}], width={width}), xor=1)",
            f"ma.store(B[b, {at}], moved{width}, ma.STREAM, width={width}, when=t < 100)",
        ]
    return kernel("\n".join(lines), dtype=dtype, size=10240, shared=2048), widths


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_explicit_width_is_one_instruction(dtype):
    func, widths = every_width(dtype)
    forms = ("ld.global.cg.nc", "st.shared", "ld.shared", "st.global.cs")
    found = re.findall(r"\b(?:ld|st)\.(?:global|shared)\S*", ptx(func))
    assert sorted(found) == sorted(f"{form}.{SHAPES[width]}" for width in widths for form in forms)


@pytest.mark.anywhere
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_width_and_type_moves_the_right_bytes(dtype):
    func, widths = every_width(dtype)
    a = np.random.default_rng(0).integers(2, 16, (2, 10240)).astype(getattr(ml_dtypes, dtype, dtype))
    wanted = np.zeros_like(a)
    for number, width in enumerate(widths):
        lanes = width // a.itemsize
        runs = a[:, number * 2048 :][:, : 128 * lanes].reshape(2, 128, lanes).copy()
        runs[:, 0] = 1
        wanted[:, number * 2048 :][:, : 100 * lanes] = runs[:, T ^ 1][:, :100].reshape(2, -1)
    ma.check(func, TARGET, a, 0, np.zeros_like(a), reference=lambda *_: wanted, tolerance=0)


@pytest.mark.anywhere
@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_a_computed_scalar_fills_a_wide_store(dtype):
    lanes = 16 // np.dtype(dtype).itemsize
    func = kernel(f"ma.store(B[b, t * {lanes}], A[b, t] + A[b, t], width=16)", dtype=dtype, size=128 * lanes)
    a = arguments(func)[0]
    ma.check(func, TARGET, a, 0, reference=lambda *_: (a + a)[:, :128].repeat(lanes, 1))
    assert "st.global.v4.b32" in ptx(func)


def loading(policy):
    return f"B[b, t] = ma.load(A[b, t], ma.Policy({policy}))"


def copying(how, first=""):
    """The barrier before the last statement is ours to place."""
    return f"{first}\nma.copy_async(S[t * 4], A[b, t * 4], {how})\nma.commit()\nma.wait()\nB[b, t] = S[508 - t * 4]"


def same(a):
    return a[:, T]


def copied(a):
    return a[:, 508 - T * 4]


def grouped(reduce, width):
    return lambda a: reduce(a[:, T].reshape(2, -1, width), axis=2).repeat(width, 1)


# name: (body, its PTX, the first 128 elements of each row of B from A)
INTRINSICS = {
    "last use": (loading('cache="lu"'), r"ld\.global\.lu\.b32", same),
    "fetch again": (loading('cache="cv"'), r"ld\.global\.cv\.b32", same),
    "L1 and prefetch": (loading('l1="no_allocate", prefetch=256'), r"ld\.global\.nc\.L1::no_allocate\.L2::256B", same),
    "no .nc": (loading("nc=False"), r"ld\.global\.b32", same),
    "fraction": (
        loading('l2="evict_last", fraction=0.25, rest="evict_first"'),
        r"createpolicy\.fractional\.L2::evict_last\.L2::evict_first\.b64 \S+ 0\.25",
        same,
    ),
    "span": (loading('l2="evict_last", span=(1024, 4096)'), r"createpolicy\.range\.L2::evict_last\.b64", same),
    "volatile": (loading('order="volatile"'), r"ld\.volatile\.global\.b32", same),
    "acquire": (loading('order="acquire", scope="sys"'), r"ld\.acquire\.sys\.global\.b32", same),
    "release": ('ma.store(B[b, t], A[b, t], ma.Policy(order="release", scope="cta"))', r"st\.release\.cta\.global", same),
    "write through": ('ma.store(B[b, t], A[b, t], ma.Policy(cache="wt"))', r"st\.global\.wt\.b32", same),
    "ordered in shared memory": (
        'ma.store(S[t], A[b, t], ma.Policy(order="volatile"))\nB[b, t] = ma.load(S[t], ma.Policy(order="acquire", scope="cta"))',
        r"(?s)st\.volatile\.shared\.b32.*ld\.acquire\.cta\.shared\.b32",
        same,
    ),
    "predicated load": ("B[b, t] = ma.load(A[b, t + 3996], ma.STREAM, when=t < 100)", r"@!?%p", lambda a: np.pad(a[:, 3996:], ((0, 0), (0, 28)))),
    "predicated in shared memory": (
        "ma.store(S[t], A[b, t], width=4, when=t % 2 == 0)\nB[b, t] = ma.load(S[t], width=4, when=t % 2 == 0, otherwise=-1)",
        r"ld\.shared\.b32",
        lambda a: np.where(T % 2, -1, a[:, T]),
    ),
    "fence": ('B[b, t] = A[b, t]\nma.fence("sys", "sc")', r"fence\.sc\.sys", same),
    "prefetch": ("ma.prefetch(A[b, t * 32], ma.KEEP)\nB[b, t] = A[b, t]", r"prefetch\.global\.L2::evict_last", same),
    "copy": (copying("width=16"), r"(?s)cp\.async\.cg\.shared\.global .*16;.*commit_group.*wait_group 0.*bar", copied),
    "copy through L1": (copying('ma.Policy(cache="ca"), width=16'), r"cp\.async\.ca\.shared\.global .*16;", copied),
    "copy of one element": (copying("ma.Policy(prefetch=128)"), r"cp\.async\.ca\.shared\.global\.L2::128B .*4;", copied),
    "streamed copy": (copying("ma.STREAM, width=8"), r"(?s)L2::evict_first.*cp\.async\.ca\S+cache_hint .*8, %rd", copied),
    "skipping copy": (copying("width=16, when=t < n", "S[t * 4] = -1"), r"cp\.async\S+ .*16;", lambda a: np.where(T > 122, copied(a), -1)),
    "zero-filling copy": (
        copying("ma.KEEP, width=16, when=t < n, zero_fill=True", "S[t * 4] = -1"),
        r"cp\.async\S+ .*16, %r\d+, %rd",
        lambda a: np.where(T > 122, copied(a), 0),
    ),
    "stage counter": ("for k in range(t % 8):\n    acc[0] = ma.next_stage(acc[0], 3)\nB[b, t] = acc[0]", "selp", lambda a: np.tile(T % 8 % 3, (2, 1))),
    "lane id": ("B[b, t] = A[b, ma.lane_id()]", "%laneid", lambda a: a[:, T % 32]),
    "warp barrier": ("ma.store(S[t], A[b, t], width=4)\nma.sync_warp()\nB[b, t] = S[t ^ 1]", r"bar\.warp\.sync", lambda a: a[:, T ^ 1]),
    "barrier of some lanes": ("if t % 32 < 4:\n    ma.sync_warp(0xF)\nB[b, t] = A[b, t]", r"bar\.warp\.sync\s+15", same),
    "shuffle": ("B[b, t] = ma.shuffle(A[b, t], n, width=8)", r"shfl\.sync\.idx", lambda a: a[:, T // 8 * 8 + 5]),
    "shuffle up": ("B[b, t] = ma.shuffle(A[b, t], up=3)", r"shfl\.sync\.up", lambda a: a[:, np.where(T % 32 < 3, T, T - 3)]),
    "shuffle down": ("B[b, t] = ma.shuffle(A[b, t], down=1, width=4)", r"shfl\.sync\.down", lambda a: a[:, np.minimum(T + 1, T | 3)]),
    "shuffle in some lanes": (
        "B[b, t] = A[b, t]\nif t % 32 < 16:\n    B[b, t] = ma.shuffle(A[b, t], xor=15, mask=0xFFFF)",
        r"shfl\.sync\.bfly",
        lambda a: a[:, np.where(T % 32 < 16, T ^ 15, T)],
    ),
    "sum": ("B[b, t] = ma.warp_reduce(A[b, t])", r"redux\.sync\.add", grouped(np.sum, 32)),
    "xor": ('B[b, t] = ma.warp_reduce(A[b, t], "xor")', r"redux\.sync\.xor", grouped(np.bitwise_xor.reduce, 32)),
    "min of a group": ('B[b, t] = ma.warp_reduce(A[b, t], "min", width=8)', r"shfl\.sync\.bfly", grouped(np.min, 8)),
    "max of halves": ('B[b, t] = T.Cast("int32", ma.warp_reduce(T.Cast("float16", A[b, t]), "max"))', r"shfl\.sync\.bfly", grouped(np.max, 32)),
}  # fmt: skip


def build(name):
    return kernel(INTRINSICS[name][0], shared=512)


def check(name, target=TARGET):
    args = arguments(func := build(name))
    wanted = np.zeros_like(args[2])
    wanted[:, :128] = INTRINSICS[name][2](args[0])
    ma.check(func, target, *args, reference=lambda *_: wanted)


@pytest.mark.parametrize("name", INTRINSICS)
def test_ptx(name):
    assert re.search(INTRINSICS[name][1], ptx(build(name)))


@pytest.mark.anywhere
@pytest.mark.parametrize("name", INTRINSICS)
def test_values(name):
    check(name)


@pytest.mark.parametrize("name", INTRINSICS)
def test_printed_and_saved_forms_compile_alike(name):
    func = build(name)
    assert cuda(parse(func.script())) == cuda(tvm.ir.load_json(tvm.ir.save_json(func))) == cuda(func)


@pytest.mark.parametrize("name", INTRINSICS)
def test_the_default_pipeline_works_or_names_the_missing_argument(name):
    try:
        source = tvm.compile(build(name), TARGET).mod.imports[0].inspect_source("cuda")
    except ma.MemaccessError as error:
        assert 'tir_pipeline="memaccess"' in str(error)
    else:
        assert "memaccess" not in source


@pytest.mark.parametrize("name", ["fraction", "prefetch", "skipping copy", "zero-filling copy"])
def test_turing_falls_back_with_the_same_values(name, monkeypatch):
    monkeypatch.setattr("tvm_memaccess.runtime.gpu.why_no_gpu", lambda: "the GPU is no Turing")
    check(name, cuda_target("sm_75"))
    assert not re.search(r"cp\.async|createpolicy|evict_last", ptx(build(name), "sm_75"))
    assert "architecture" in codes(build(name), "hint", "sm_75")
    with pytest.raises(ma.MemaccessError, match=r"sm_75 has .*strict=False"):
        cuda(build(name), "sm_75", strict=True)


@pytest.mark.parametrize(("dtype", "arch"), [("bfloat16", "sm_75"), ("float8_e4m3fn", "sm_80")])
def test_types_that_tvm_emulates(dtype, arch):
    func = kernel(copying("width=4 * A.dtype.itemsize"), dtype=dtype, shared=512)
    a = (np.arange(8192) % 13).astype(getattr(ml_dtypes, dtype)).reshape(2, -1)
    ma.simulate(func, cuda_target(arch), a, 0, b := np.zeros_like(a))
    assert (b[:, :128] == copied(a)).all()
    assert not re.search(r"cp\.async\.c[ag]", ptx(func, arch))
    with pytest.raises(ma.MemaccessError, match=f"TVM widens {dtype} on {arch}. Declare the buffer as uint"):
        cuda(kernel("ma.store(B[b, t * 4], 1, width=4)", dtype=dtype), arch)


ON_A_CPU = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((8,), "int32"), B: T.Buffer((8,), "int32")):
    S = T.alloc_buffer((8,), "int32", scope="shared")
    ma.prefetch(A[0])
    for i in range(2):
        ma.copy_async(S[i * 4], A[i * 4], width=16, when=i == 0, zero_fill=True)
    ma.commit()
    ma.wait()
    for i in range(2):
        ma.store(B[i * 4], ma.load(S[i * 4], width=16) + 1, ma.STREAM)
    {}
"""


def test_a_cpu_falls_back_with_the_same_values():
    func = parse(ON_A_CPU.format(""))
    a, b = tvm.runtime.tensor(np.arange(8, dtype="int32")), tvm.runtime.empty((8,), "int32")
    ma.compile(func, "llvm")(a, b)
    np.testing.assert_array_equal(b.numpy(), [1, 2, 3, 4, 1, 1, 1, 1])
    assert [d.subject for d in ma.explain(func, "llvm").decisions] == [
        "prefetch of A",
        "copy of A",
        "store of B",
    ]


@pytest.mark.parametrize(
    "line",
    ["B[0] = ma.load(A[0], ma.COHERENT)", "ma.fence()", "ma.concurrent(A)", "B[0] = ma.shuffle(A[0], 1)"],
)
def test_order_and_warps_have_no_fallback(line):
    with pytest.raises(ma.MemaccessError, match=r"no safe substitute|never falls back"):
        ma.compile(parse(ON_A_CPU.format(line)), "llvm")


def discarding(last="B[b, t] = A[b, 4000]"):
    func = kernel(f"if t < 8:\n    ma.discard(A[b, t * 32])\n{SYNC}\n{last}")
    return parse(
        func.script().replace('A: T.Buffer((2, 4096), "int32"', 'A: T.Buffer((2, 4096), "int32", align=128')
    )


def test_discarded_bytes_are_undefined():
    assert "discard.global.L2" in ptx(discarding())
    ma.simulate(discarding(), TARGET, *arguments(discarding()))
    with pytest.raises(
        ma.SimulationError, match="uninitialised value reaches a global store, at byte 0 of A"
    ):
        ma.simulate(discarding("B[b, t] = A[b, t]"), TARGET, *arguments(discarding()))
    assert "discard" not in cuda(discarding(), safe=True) + cuda(discarding(), "sm_75")


@pytest.mark.gpu
def test_discard_on_the_gpu():
    import cupy

    a, n, b = (x if isinstance(x, int) else cupy.asarray(x) for x in arguments(discarding()))
    kept = a[:, 256:].copy()
    ma.compile(discarding(), TARGET)(a, n, b)
    assert (a[:, 256:] == kept).all()
    assert (b[:, :128] == a[:, 4000:4001]).all()


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "intrinsics" / f"{name}.py"))["main"]


def test_a_pipeline_by_hand_gets_one_barrier():
    assert barriers(cuda(example("pipelined_matmul"))) == (1, 0)


def test_the_simulator_rejects_a_wait_that_is_one_short():
    func = parse(example("pipelined_matmul").script().replace("wait(1)", "wait(2)"))
    args = [np.ones(shape, "float32") for shape in ((96, 200), (200, 64), (96, 64))]
    with pytest.raises(ma.RaceError, match="a copy still in flight is read"):
        ma.simulate(func, TARGET, *args)


def test_a_buffer_with_a_copy_in_flight_is_not_reused():
    func = kernel("""
        First = T.alloc_buffer((128,), "int32", scope="shared.dyn")
        Second = T.alloc_buffer((128,), "int32", scope="shared.dyn")
        ma.copy_async(First[t], A[b, t])
        ma.commit()
        Second[t] = t
        B[b, t] = Second[(t + 1) % 128]
        ma.wait()
    """)
    ma.simulate(func, TARGET, *(args := arguments(func)))
    assert args[2][0, 0] == 1


def test_a_private_copy_that_is_awaited_at_once_is_forwarded():
    assert "shared" not in cuda(kernel(copying("width=16").replace("508 - t * 4", "t * 4 + 1"), shared=512))


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_a_hinted_copy_reads_only_descriptors_that_were_written(arch):
    """ptxas 13.0 has such a fault where the shared address has a uniform part, as a stage's has."""
    sass = toolchain.to_sass(cuda(pipelined_matmul.main, arch), arch)
    used = set(re.findall(r"LDGSTS.* desc\[UR(\d+)\]", sass))
    assert used
    assert all(
        int(number) % 2 == 0 and re.search(rf"[A-Z] UR{number},|\.\w+ UR{number},", sass) for number in used
    )


@pytest.mark.parametrize("form", ["{}", "T.if_then_else(k * 128 + t < n * 77, {}, T.float32(0))"])
def test_hinted_loads_are_unrolled_and_batched_as_plain_ones(form):
    def longest_run(load):
        body = f"for k in range(n):\n    acc[0] += {form.format(load)}\nB[b, t] = acc[0]"
        sass = toolchain.to_sass(cuda(kernel(body, dtype="float32"), remap=False), "sm_90")
        return max(part.count("LDG") for part in sass.split("FADD"))

    assert longest_run("ma.load(A[b, k * 128 + t], ma.STREAM)") >= longest_run("A[b, k * 128 + t]") >= 4


WRITING = [
    (
        "B[b, t] = ma.load(A[b, t], width=3)",
        "Cannot move 3 bytes of A in one instruction: for int32, width must be one of [4, 8, 16]",
    ),
    ("B[b, t] = ma.load(acc[0], width=4)", "load of acc: it is in local memory"),
    ("B[b, t] = ma.load(A[b, t], when=t)", "The `when` of an access to A must be a condition"),
    ("B[b, t] = ma.load(A[b, t], when=t < 3, otherwise=T.float32(1))", "Cannot put float32 for A"),
    (
        'B[b, t] = ma.load(A[b, t], ma.Policy(order="release"))',
        "load of A: PTX has no order='release' on a load",
    ),
    (
        "ma.copy_async(B[b, t], A[b, t])",
        "Cannot copy A to B asynchronously: cp.async goes from global to shared",
    ),
    ("ma.copy_async(S[t], A[b, t], width=2)", "width must be one of [4, 8, 16]"),
    ("ma.copy_async(S[t], A[b, t], ma.L2_ONLY)", "only a copy of 16 bytes can bypass L1"),
    ("ma.copy_async(S[t], A[b, t], ma.COHERENT)", "copy of A: PTX has no order='relaxed' on a copy"),
    ("ma.copy_async(S[t], A[b, t], zero_fill=True)", "Give `when` too"),
    (
        'H = T.alloc_buffer((8,), "float32", scope="shared")\nma.copy_async(H[0], A[b, t])',
        "it cannot convert int32 to float32",
    ),
    ("ma.wait(n)", "the count must be a constant"),
    ("acc[0] = ma.next_stage(acc[0], 0)", "stages must be a constant of at least 1"),
    ("ma.prefetch(S[t])", "Cannot prefetch S: it is in shared memory"),
    ('ma.prefetch(A[b, t], ma.Policy(l2="evict_first"))', "PTX has no l2='evict_first' on a prefetch"),
    ('ma.fence("world")', "scope must be one of"),
    ('ma.fence(order="acquire")', 'order must be "acq_rel" or "sc"'),
    ("B[b, t] = ma.shuffle(t, 1, xor=1)", "exactly one of lane, up, down and xor"),
    ("B[b, t] = ma.shuffle(t, 1, width=12)", "width counts lanes"),
    ("B[b, t] = ma.shuffle(t, 0.5)", "lane must be an integer"),
    ("B[b, t] = ma.shuffle(t, 1, mask=0)", "mask must be a 32-bit integer"),
    ("B[b, t] = ma.shuffle(A, 1)", "takes a number or a vector of 1 to 16 bytes"),
    ('B[b, t] = ma.warp_reduce(t, "1); exit(")', "operation must be one of"),
    ("B[b, t] = ma.warp_reduce(ma.load(A[b, 0], width=8))", "has no arithmetic for int32x2"),
    ("ma.concurrent(S)", "concurrent on S: it is in shared memory"),
    ('ma.concurrent("A")', "takes a buffer in a script, or a schedule and a name"),
]
COMPILING = [
    ("ma.store(B[b, t * 4], ma.load(A[b, t * 4 + 2], width=16))", "Cannot move 16 bytes of A in one instruction: the address must be a multiple of 16, and is only sure to be one of 8"),
    ("ma.store(B[b, t * n], 1, width=8)", "Cannot move 8 bytes of B in one instruction"),
    (copying("width=16").replace("S[t * 4],", "S[t],"), "Cannot move 16 bytes of S in one instruction"),
    ("ma.discard(A[b, t * 32])", "Cannot discard a line of A: its address must be a multiple of 128"),
    ("if t < 5:\n    B[b, t] = ma.shuffle(t, 1)", "ma.shuffle stands under a condition that only some lanes"),
    ("B[b, t] = ma.warp_reduce(t)", "combines 32 lanes, and the last warp of a block of 48 threads has 16"),
    (loading('order="relaxed", scope="cluster"'), "needs sm_90, and the target is sm_80. An order never falls back"),
    ('ma.fence("cluster")', "needs sm_90, and the target is sm_80"),
]  # fmt: skip


@pytest.mark.parametrize(("body", "message"), WRITING, ids=[message[:30] for _, message in WRITING])
def test_refusals_in_a_script(body, message):
    with pytest.raises(tvm.error.DiagnosticError, match=re.escape(message)):
        kernel(body)


@pytest.mark.parametrize(("body", "message"), COMPILING, ids=[message[:30] for _, message in COMPILING])
def test_refusals_in_compilation(body, message):
    func = kernel(body, threads=48, shared=512)
    with pytest.raises(ma.MemaccessError, match=re.escape(message)):
        cuda(func, "sm_80")
