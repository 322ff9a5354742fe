"""The instructions of `T.ptx` that a warp runs together, against the layouts in PTX's manual."""

import ml_dtypes
import numpy as np
import pytest

import tvm_memaccess as ma
from tests.support.compiled import TARGET, kernel, parse

LANE = np.arange(32)[:, None]
GROUP, QUARTER = LANE // 4, LANE % 4
TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "s4": np.int8,
    "u4": np.uint8,
    "s32": np.int32,
}


def check(body, given, wanted):
    """Two warps run `body`. Each thread has a row of `given` in `A[t]`, and must leave one of `wanted` in `B[t]`."""
    lines = "\n        ".join(body.strip().splitlines())
    func = parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer({given.shape}, "{given.dtype}"), B: T.Buffer({wanted.shape}, "{wanted.dtype}")):
    for t in T.thread_binding(64, "threadIdx.x"):
        {lines}
""")
    ma.check(func, TARGET, given, reference=lambda _: wanted, tolerance=0)


def listed(pattern, count, first=0):
    return ", ".join(pattern.format(i) for i in range(first, first + count))


@pytest.mark.anywhere
def test_votes_reductions_and_elections():
    a = np.random.default_rng(0).integers(1 << 32, size=(2, 32), dtype="uint32")
    a[0] |= 1
    lanes = np.arange(32, dtype="uint32")
    odd, halves = a % 2 == 1, a.reshape(4, 16)
    cases = {
        'T.ptx["vote_sync.all.pred"](r, A[t, 0] % 2 == 1, everyone)': odd.all(1, keepdims=True),
        'T.ptx["vote_sync.any.pred"](r, A[t, 0] % 2 == 0, everyone)': ~odd.all(1, keepdims=True),
        'T.ptx["vote_sync.uni.pred"](r, A[t, 0] % 2 == 0, everyone)': (odd == odd[:, :1]).all(1, keepdims=True),
        'T.ptx["vote_sync.ballot.b32"](r, A[t, 0] % 2 == 1, everyone)': (odd << lanes).sum(1, keepdims=True),
        'T.ptx["redux_sync.add.u32"](r, A[t, 0], half)': halves.sum(1).repeat(16).reshape(2, 32),
        'T.ptx["redux_sync.xor.b32"](r, A[t, 0], everyone)': np.bitwise_xor.reduce(a, 1, keepdims=True),
        'T.ptx["redux_sync.min.s32"](s, T.Cast("int32", A[t, 0]), everyone); r = T.Cast("uint32", s)': a.view("i4").min(1, keepdims=True),
        'T.ptx["match.any.sync.b32"](r, A[t, 0] % 4, everyone)': ((a[..., None] % 4 == a[:, None] % 4) << lanes).sum(2),
        'T.ptx["match.all.sync.b32"](r, A[t, 0] % 2, everyone)': odd.all(1, keepdims=True) * 0xFFFFFFFF,
        'T.ptx["shfl_sync.up.b32"](r, p, A[t, 0], 3, 0, everyone); r = r * p': np.pad(a, ((0, 0), (3, 0)))[:, :32],
        'T.ptx["elect_sync"](r, p, half); r = p ^ T.Cast("uint32", r == T.Cast("uint32", t % 32))': 0,
        'T.ptx["redux_sync.add.u32"](r, p + T.cuda.elect_sync(), everyone)': 3,
        'r = T.Cast("uint32", T.cuda.mov_sreg(32, "lanemask_lt"))': (1 << lanes) - 1,
    }  # fmt: skip
    body = """
r = T.uint32(0); p = T.uint32(0); s = 0
everyone = T.uint32(0xFFFFFFFF)
half = T.uint32(0xFFFF) << T.Cast("uint32", t & 16)
""" + "\n".join(f"{line}; B[t, {i}] = r" for i, line in enumerate(cases))
    wanted = np.stack([np.broadcast_to(x, a.shape).astype("uint32").ravel() for x in cases.values()], 1)
    check(body, a.reshape(64, 1), wanted)


def registers(held, kind):
    """The registers of two warps, from each lane's elements."""
    held = np.ascontiguousarray(held.reshape(64, -1).astype(TYPES[kind]))
    if kind in ("s4", "u4"):
        held = np.ascontiguousarray(held[:, ::2] & 15 | held[:, 1::2] << 4)
    return held.view("uint64" if kind == "f64" else "uint32").astype("uint64")


def fragments(a, b, c, each):
    """The elements that each lane holds of stacks of A, B and C, where a register has `each` of A's."""
    m, k = a.shape[1:]
    i = np.arange(m * k // 32)
    step, part = divmod(i // each, m // 8)
    yield a[:, GROUP + 8 * part, (4 * step + QUARTER) * each + i % each]
    i = np.arange(k // 4)
    yield b[:, (i // each * 4 + QUARTER) * each + i % each, GROUP]
    i = np.arange(m // 4)
    yield c[:, GROUP + i // 2 * 8, 2 * QUARTER + i % 2]


FORMS = [
    (16, 8, "f32.f16.f16.f32"),
    (16, 16, "f32.f16.f16.f32"),
    (16, 16, "f16.f16.f16.f16"),
    (16, 16, "f32.bf16.bf16.f32"),
    (16, 4, "f32.tf32.tf32.f32"),
    (16, 8, "f32.tf32.tf32.f32"),
    (16, 32, "f32.e4m3.e5m2.f32"),
    (8, 16, "s32.s8.s8.s32"),
    (16, 16, "satfinite.s32.u8.s8.s32"),
    (16, 32, "s32.s8.u8.s32"),
    (16, 64, "s32.s4.u4.s32"),
    (8, 4, "f64.f64.f64.f64"),
    (16, 16, "f64.f64.f64.f64"),
]


@pytest.mark.anywhere
def test_mma():
    rng = np.random.default_rng(0)
    lines, given, wanted = [], np.zeros((64, 0), "uint64"), np.zeros((64, 0), "uint64")
    for number, (m, k, form) in enumerate(FORMS):
        kinds = form.split(".")[-3:]
        shapes = (2, m, k), (2, k, 8), (2, m, 8)
        a, b, c = (rng.integers(0 if kind[0] == "u" else -7, 8, shape) for kind, shape in zip(kinds, shapes, strict=True))  # fmt: skip
        if kinds[2] == "s32":
            c += 2**31 - 8  # Some sums overflow.
        d = np.minimum(a @ b + c, 2**31 - 1) if "satfinite" in form else a @ b + c
        each = 8 if kinds[0] == "s4" else max(4 // np.dtype(TYPES[kinds[0]]).itemsize, 1)
        total = {"f32": "float32", "f64": "float64"}.get(kinds[2], "uint32")
        word = "uint64" if total == "float64" else "uint32"
        factor = total if total == "float64" else word
        operands = []
        for held, kind, dtype in zip(fragments(a, b, c, each), kinds, (factor, factor, total), strict=True):
            words = registers(held, kind) | (0x1FFF if kind == "tf32" else 0)  # mma ignores those bits.
            operands.append(listed(f'T.reinterpret("{dtype}", T.Cast("{word}", A[t, {{}}]))', words.shape[1], given.shape[1]))  # fmt: skip
            given = np.hstack([given, words])
        words = registers(list(fragments(a, b, d, each))[2], kinds[2])
        lines += [
            f'd{number} = T.alloc_buffer((4,), "{total}", scope="local")',
            f'T.ptx["mma.sync.aligned.m{m}n8k{k}.row.col.{form}"]({listed(f"d{number}[{{}}]", words.shape[1])}, {", ".join(operands)})',
            f"for i in T.unroll({words.shape[1]}):",
            f'    B[t, {wanted.shape[1]} + i] = T.Cast("uint64", T.reinterpret("{word}", d{number}[i]))',
        ]
        wanted = np.hstack([wanted, words])
    check("\n".join(lines), given, wanted)


@pytest.mark.anywhere
def test_an_mma_accumulates_in_place_from_global_memory():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((16, 8), "uint32"), B: T.Buffer((8, 8), "uint32"), C: T.Buffer((16, 8), "float32")):
    for t in T.thread_binding(32, "threadIdx.x"):
        c = T.alloc_buffer((4,), "float32", scope="local")
        for i in T.unroll(4):
            c[i] = T.float32(0)
        row, k = T.meta_var(t // 4), T.meta_var(t % 4)
        T.ptx["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"](
            c[0], c[1], c[2], c[3], A[row, k], A[row + 8, k], A[row, k + 4], A[row + 8, k + 4], B[row, k], B[row, k + 4], c[0], c[1], c[2], c[3]
        )
        for i in T.unroll(4):
            C[row + i // 2 * 8, k * 2 + i % 2] = c[i]
""")
    a, b = (np.random.default_rng(n).integers(-4, 5, (n, 16)).astype("float16") for n in (16, 8))
    ma.check(func, TARGET, a.view("u4"), b.view("u4"), reference=lambda *_: a.astype("f4") @ b.T, tolerance=0)


@pytest.mark.anywhere
@pytest.mark.parametrize("count", [1, 2, 4])
def test_matrices_move_through_shared_memory(count):
    rows = np.random.default_rng(0).integers(1 << 16, size=(64, 8), dtype="uint16")
    matrices = rows.reshape(2, 4, 8, 8)[:, :count]
    i = np.arange(2 * count)
    straight = matrices[:, i // 2, GROUP, 2 * QUARTER + i % 2].reshape(64, -1)
    turned = matrices[:, i // 2, 2 * QUARTER + i % 2, GROUP].reshape(64, -1)
    stored = rows.reshape(2, 4, 8, 8).copy()
    stored[:, :count] = matrices.swapaxes(2, 3)
    form = f"sync.aligned.m8n8.x{count}"
    body = f"""
S = T.alloc_buffer((256,), "uint32", scope="shared")
r = T.alloc_buffer((9,), "uint32", scope="local")
for i in T.unroll(4):
    S[t * 4 + i] = A[t, i]
T.tvm_storage_sync("shared")
T.ptx["ldmatrix.{form}.shared.b16"]({listed("r[{}]", count)}, T.address_of(S[t * 4]))
T.ptx["ldmatrix.{form}.trans.shared.b16"]({listed("r[{}]", count, count)}, T.address_of(S[t * 4]))
T.ptx["movmatrix.sync.aligned.m8n8.trans.b16"](r[{2 * count}], r[0])
T.tvm_storage_sync("shared")
T.ptx["stmatrix.{form}.trans.shared.b16"](T.address_of(S[t * 4]), {listed("r[{}]", count)})
T.tvm_storage_sync("shared")
for i in T.unroll(4):
    B[t, i] = S[t * 4 + i]
for i in T.unroll({2 * count + 1}):
    B[t, 4 + i] = r[i]
"""
    wanted = np.ascontiguousarray(np.hstack([stored.reshape(64, 8), straight, turned, turned[:, :2]]))
    check(body, rows.view("uint32"), wanted.view("uint32"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('T.ptx["fma.rn.oob.f16x2"](r, r, r, r)', r"does not model the \.oob of fma\.rn\.oob\.f16x2"),
        ('d = T.Cast("float64", n); T.ptx["add.rz.f64"](d, d, d)', r"does not model the \.rz of add\.rz\.f64"),
        ('T.ptx["mul24.lo.u32"](r, r, r)', r"does not model tirx\.ptx\.mul24"),
        ('T.ptx["div.u32"](r, r, r)', r"does not model div\.u32 by zero"),
        ('if t < 8:\n    T.ptx["redux_sync.add.u32"](r, r, T.uint32(0xFFFF))', "a mask and the lanes that take part disagree"),
        ('T.ptx["not.b32"](r, r, pred=t < 8)', "an uninitialised value reaches a global store"),
    ],
)  # fmt: skip
def test_what_has_no_certain_result_raises(body, message):
    func = kernel(f'r = T.Cast("uint32", t)\n{body}\nB[b, t] = r', dtype="uint32", size=128)
    with pytest.raises(ma.MemaccessError, match=message):
        ma.simulate(func, TARGET, np.zeros((2, 128), "uint32"), 1)
