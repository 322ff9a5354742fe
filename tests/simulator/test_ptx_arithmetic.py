"""The instructions of `T.ptx` that only compute, bit for bit against references in exact arithmetic."""

import math
import operator
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import tvm_memaccess as ma
from tests.support.compiled import TARGET, parse

THREADS = 64
FLOATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "tf32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
OTHERS = {"count": np.uint32, "pred": np.uint32}


class Case(NamedTuple):
    """`signature` has the results' types and the sources'. A number is an immediate, and "!" means finite."""

    instruction: str
    signature: str
    reference: object


def element(kind):
    name = kind.rstrip("!").removesuffix("x2")
    return np.dtype((FLOATS | OTHERS).get(name) or f"{name[0].replace('s', 'i')}{int(name[1:]) // 8}")


def halves(kind):
    return 2 if "x2" in kind else 1


def register(kind):
    if halves(kind) == 2 or kind.rstrip("!") in ("f16", "bf16", "tf32"):
        return f"uint{8 * element(kind).itemsize * halves(kind)}"
    return str(element(kind))


def drawn(rng, kind):
    dtype, shape = element(kind), (THREADS, halves(kind))
    if kind in OTHERS:
        return rng.integers(2 if kind == "pred" else 70, size=shape, dtype=dtype)
    anything = np.frombuffer(rng.bytes(dtype.itemsize * math.prod(shape)), dtype).reshape(shape)
    if dtype.kind in "iu":
        ordinary = anything >> rng.integers(8 * dtype.itemsize, size=shape).astype(dtype)
        edges = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        limits = ml_dtypes.finfo(dtype)
        ordinary = (rng.standard_normal(shape) * 2.0 ** rng.integers(-3, 9, shape)).astype(dtype)
        edges = [0, 1, 2.5, 1 + 2**-8, 1 + 2**-11, limits.smallest_subnormal, limits.max, np.inf, np.nan]
        edges = [sign * float(edge) for edge in edges for sign in (1, -1)]
    data = np.choose(rng.integers(3, size=shape), [x.view(f"u{dtype.itemsize}") for x in (anything, ordinary, rng.choice(np.array(edges, dtype), shape))]).view(dtype)  # fmt: skip
    if kind.endswith("!"):
        data[~np.isfinite(data) | (data == 0) & (dtype.kind in "iu")] = 3
    return data


def value_of(bits, dtype):
    return float(np.array(bits, f"u{dtype.itemsize}").view(dtype))


def float_bits(x, dtype, modifiers):
    """Rounds by comparing `x` with the two bit patterns around it."""
    sign = 1 << 8 * dtype.itemsize - 1
    if "sat" in modifiers:
        x = min(x, 1) if x > 0 else 0
    if "relu" in modifiers and x <= 0:
        x = 0
    if x != x:
        return sign - 1
    is_negative = x < 0 or (x == 0 and math.copysign(1, x) < 0)
    size, step = abs(x), 1 << 13 if "tf32" in modifiers else 1
    top = int(np.array(ml_dtypes.finfo(dtype).max).view(f"u{dtype.itemsize}")) // step * step
    bits = int(np.array(float(min(size, value_of(top, dtype)))).astype(dtype).view(f"u{dtype.itemsize}"))
    bits = bits // step * step
    bits -= step * (value_of(bits, dtype) > size)
    below = Fraction(value_of(bits, dtype))
    gap = Fraction(value_of(bits + (step if bits < top else -step), dtype)) - below
    middle = below + abs(gap) / 2
    if size == math.inf or ("rm" if is_negative else "rp") in modifiers:
        bits += step * (size > below)
    elif not {"rz", "rm", "rp"} & modifiers:
        bits += step * (size > middle or (size == middle and ("rna" in modifiers or bits // step % 2)))
    if "satfinite" in modifiers:
        bits = min(bits, top)
    if "ftz" in modifiers and value_of(bits, dtype) < ml_dtypes.finfo(dtype).tiny:
        bits = 0
    return bits | sign * is_negative


def word(elements, kind, modifiers):
    dtype, result = element(kind), 0
    for x in reversed(elements):
        if dtype.kind not in "iu":
            x = float_bits(x, dtype, modifiers)
        elif "sat" in modifiers:
            x = clamp(x, np.iinfo(dtype).min, np.iinfo(dtype).max)
        result = result << 8 * dtype.itemsize | int(x) % (1 << 8 * dtype.itemsize)
    return result


def numbers(data, modifiers):
    if data.dtype.kind in "iu":
        return data.tolist()
    tiny = float(ml_dtypes.finfo(data.dtype).tiny) if "ftz" in modifiers else 0
    return [[x * 0 if abs(x) < tiny else x for x in row] for row in data.astype("f8").tolist()]


def expected(case, kinds, operands):
    """For each thread, the bits of each result. The reference runs on each half of a pair."""
    modifiers = set(case.instruction.split("."))
    for row in zip(*(numbers(data, modifiers) for data in operands), strict=True):
        found = [case.reference(*args) for args in zip(*row, strict=True)]
        found = found[0] if isinstance(found[0], tuple) else found
        yield [
            word([x] if len(kinds) > 1 else found, k, modifiers) for x, k in zip(found, kinds, strict=False)
        ]


def check(cases):
    """Runs all cases in one kernel. An error's first index counts their results."""
    rng = np.random.default_rng(0)
    lines, inputs, wanted = [], [], []
    for case in cases:
        results, sources = (side.split() for side in case.signature.split("="))
        operands = [drawn(rng, kind) for kind in sources if not kind.isdigit()]
        names = [f"r{len(wanted) + i}" for i in range(len(results))]
        args, unread = [], iter(operands)
        for kind in sources:
            if kind.isdigit():
                args.append(kind)
                continue
            data = next(unread)
            size = data.itemsize * halves(kind)
            bits = f'T.Cast("uint{8 * size}", A[{len(inputs)}, t])'
            args.append(f"{bits} != 0" if kind == "pred" else f'T.reinterpret("{register(kind)}", {bits})')
            inputs.append(data.view(f"u{size}")[:, 0].astype("uint64"))
        lines += [f'{name} = T.alloc_buffer((1,), "{register(k)}", scope="local")' for name, k in zip(names, results, strict=True)]  # fmt: skip
        lines.append(f'T.ptx["{case.instruction}"]({", ".join([*(f"{name}[0]" for name in names), *args])})')
        for name, kind in zip(names, results, strict=True):
            bits = f'T.reinterpret("uint{8 * np.dtype(register(kind)).itemsize}", {name}[0])'
            lines.append(f'B[{name[1:]}, t] = T.Cast("uint64", {bits})')
        wanted += zip(*expected(case, results, operands), strict=True)
    body = "\n        ".join(lines)
    func = parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer(({len(inputs)}, {THREADS}), "uint64"), B: T.Buffer(({len(wanted)}, {THREADS}), "uint64")):
    for t in T.thread_binding({THREADS}, "threadIdx.x"):
        {body}
""")
    ma.check(func, TARGET, np.stack(inputs), reference=lambda _: np.array(wanted, "uint64"))


def clamp(x, low, high):
    return max(low, min(x, high))


def from_bits(bit, count=32):
    return sum(int(bit(i)) << i for i in range(count))


def permuted(a, b, indices):
    pool = (b << 32 | a).to_bytes(8, "little")
    return int.from_bytes([255 * (pool[i - 8] > 127) if i > 7 else pool[i] for i in indices], "little")


def field(bits, is_signed):
    def extract(a, start, length):
        sign = is_signed and length and a >> min(start + length - 1, bits - 1) & 1
        return from_bits(lambda i: a >> start + i & 1 if i < length and start + i < bits else sign, bits)

    return extract


def inserted(a, b, start, length):
    return from_bits(lambda i: (a >> i - start if start <= i < start + length else b >> i) & 1, 64)


def parts(word, size, is_signed):
    data = (word % (1 << 32)).to_bytes(4, "little")
    return [int.from_bytes(data[i : i + size], "little", signed=is_signed) for i in range(0, 4, size)]


BYTE_MODES = {
    "f4e": lambda n, i: n + i,
    "b4e": lambda n, i: (n - i) % 8,
    "rc8": lambda n, i: n,
    "ecl": max,
    "ecr": min,
    "rc16": lambda n, i: n % 2 * 2 + i % 2,
}
BITS = [
    Case("lop3.b32", "u32 = u32 u32 u32 234", lambda a, b, c: a & b | c),
    Case("lop3.or.b32", "u32 pred = u32 u32 u32 26 pred", lambda a, b, c, q: ((a & b | c) ^ a, q or (a & b | c) != a)),
    Case("prmt.b32", "u32 = u32 u32 u32", lambda a, b, c: permuted(a, b, [c >> 4 * i & 15 for i in range(4)])),
    *(Case(f"prmt.b32.{mode}", "u32 = u32 u32 u32", lambda a, b, c, f=f: permuted(a, b, [f(c % 4, i) for i in range(4)])) for mode, f in BYTE_MODES.items()),
    Case("bfe.u32", "u32 = u32 count count", field(32, False)),
    Case("bfe.s32", "s32 = s32 count count", field(32, True)),
    Case("bfe.s64", "s64 = s64 count count", field(64, True)),
    Case("bfi.b32", "u32 = u32 u32 count count", inserted),
    Case("bfi.b64", "u64 = u64 u64 count count", inserted),
    Case("shf.l.wrap.b32", "u32 = u32 u32 count", lambda a, b, n: b << n % 32 | a >> 32 - n % 32),
    Case("shf.r.clamp.b32", "u32 = u32 u32 count", lambda a, b, n: b << 32 - min(n, 32) | a >> min(n, 32)),
    Case("shl.b64", "u64 = u64 count", operator.lshift),
    Case("shr.s16", "s16 = s16 count", operator.rshift),
    Case("popc.b64", "u32 = u64", int.bit_count),
    Case("clz.b32", "u32 = u32", lambda a: 32 - a.bit_length()),
    Case("brev.b32", "u32 = u32", lambda a: int(f"{a:032b}"[::-1], 2)),
    Case("bfind.s32", "u32 = s32", lambda a: max(a, ~a).bit_length() - 1),
    Case("bfind.shiftamt.u64", "u32 = u64", lambda a: 64 - a.bit_length() if a else -1),
    Case("szext.wrap.s32", "s32 = s32 count", lambda a, n: field(32, True)(a, 0, n % 32)),
    Case("bmsk.clamp.b32", "u32 = count count", lambda a, n: from_bits(lambda i: a <= i < a + n)),
    Case("xor.b16", "u16 = u16 u16", operator.xor),
    Case("not.pred", "pred = pred", operator.not_),
    Case("mov.b64", "u64 = u16 u16 u16 u16", lambda a, b, c, d: a | b << 16 | c << 32 | d << 48),
    Case("mov.b32", "u16 u16 = u32", lambda a: (a, a >> 16)),
    Case("selp.b32", "u32 = u32 u32 pred", lambda a, b, p: a if p else b),
    Case("add.sat.s32", "s32 = s32 s32", operator.add),
    Case("add.s16x2", "s16x2 = s16x2 s16x2", operator.add),
    Case("max.relu.s16x2", "s16x2 = s16x2 s16x2", lambda a, b: max(a, b, 0)),
    Case("mul.hi.u32", "u32 = u32 u32", lambda a, b: a * b >> 32),
    Case("mad.hi.s64", "s64 = s64 s64 s64", lambda a, b, c: (a * b >> 64) + c),
    Case("mad.wide.s32", "s64 = s32 s32 s64", lambda a, b, c: a * b + c),
    Case("div.s32", "s32 = s32! s32!", lambda a, b: math.trunc(Fraction(a, b))),
    Case("rem.u64", "u64 = u64 u64!", operator.mod),
    Case("dp4a.u32.s32", "s32 = u32 s32 s32", lambda a, b, c: c + int(np.dot(parts(a, 1, False), parts(b, 1, True)))),
    Case("dp2a.hi.s32.u32", "s32 = s32 u32 s32", lambda a, b, c: c + int(np.dot(parts(a, 2, True), parts(b, 1, False)[2:]))),
]  # fmt: skip


def exactly(function):
    """The function on fractions, except where IEEE 754 has a rule for infinities and zeros."""

    def run(*args):
        rough = float(function(*map(np.float64, args)))
        if not all(map(math.isfinite, args)) or (function is operator.truediv and args[1] == 0):
            return rough
        return function(*map(Fraction, args)) or rough

    return run


def extreme(choose):
    return lambda *args: choose((x for x in args if x == x), key=lambda x: (x, math.copysign(1, x)), default=math.nan)  # fmt: skip


def signed_smaller(a, b):
    return extreme(min)(abs(a), abs(b)) * math.copysign(1, a) * math.copysign(1, b)


def whole(round_, dtype, for_nan=0):
    limits = np.iinfo(dtype)
    return lambda x: for_nan if x != x else round_(clamp(x, limits.min, limits.max))


def same(x):
    return x


def swapped(high, low):
    return low, high


ADD, SUB, MUL, DIV = map(exactly, (operator.add, operator.sub, operator.mul, operator.truediv))
FMA = exactly(lambda a, b, c: a * b + c)
ARITHMETIC = [
    Case("add.f16", "f16 = f16 f16", ADD),
    Case("add.ftz.sat.f16x2", "f16x2 = f16x2 f16x2", ADD),
    Case("sub.bf16x2", "bf16x2 = bf16x2 bf16x2", SUB),
    Case("mul.ftz.f16x2", "f16x2 = f16x2 f16x2", MUL),
    Case("fma.rn.f16x2", "f16x2 = f16x2 f16x2 f16x2", FMA),
    Case("fma.rn.relu.bf16x2", "bf16x2 = bf16x2 bf16x2 bf16x2", FMA),
    Case("neg.bf16x2", "bf16x2 = bf16x2!", operator.neg),
    Case("abs.f16", "f16 = f16!", abs),
    Case("max.f16x2", "f16x2 = f16x2 f16x2", extreme(max)),
    Case("min.xorsign.abs.bf16x2", "bf16x2 = bf16x2 bf16x2", signed_smaller),
    Case("min.NaN.f32", "f32 = f32 f32", lambda a, b: extreme(min)(a, b) if a == a and b == b else math.nan),
    Case("add.rz.f32", "f32 = f32 f32", ADD),
    Case("add.rm.f32", "f32 = f32 f32", exactly(lambda a, b: -(-a - b))),
    Case("mul.rp.f32", "f32 = f32 f32", MUL),
    Case("fma.rp.f32", "f32 = f32 f32 f32", FMA),
    Case("fma.rn.ftz.f32", "f32 = f32 f32 f32", FMA),
    Case("fma.rn.f64", "f64 = f64! f64! f64!", FMA),
    Case("div.rm.f32", "f32 = f32 f32", DIV),
    Case("rcp.rn.f32", "f32 = f32", lambda x: DIV(1.0, x)),
    Case("copysign.f32", "f32 = f32! f32!", lambda a, b: math.copysign(b, a)),
    Case("setp.ltu.f32", "pred pred = f32 f32", lambda a, b: (not a >= b, a >= b)),
    Case("setp.ne.f16x2", "pred pred = f16x2 f16x2", lambda a, b: a < b or a > b),
    Case("setp.hs.xor.u32", "pred = u32 u32 pred", lambda a, b, c: (a >= b) ^ c),
    Case("set.gt.u32.bf16x2", "u16x2 = bf16x2 bf16x2", lambda a, b: -(a > b)),
    # For a result of type f32 that is then read as bits, ptxas 13 may give 1 in place of 1.0.
    Case("set.le.f16x2.f16x2", "f16x2 = f16x2 f16x2", lambda a, b: float(a <= b)),
]  # fmt: skip
CONVERSIONS = [
    *(Case(f"cvt.{mode}.f16.f32", "f16 = f32", same) for mode in ("rn", "rz", "rm", "rp", "rn.sat", "rn.satfinite")),
    Case("cvt.rn.bf16.f64", "bf16 = f64!", same),
    Case("cvt.rp.f32.f64", "f32 = f64!", same),
    Case("cvt.f32.bf16", "f32 = bf16!", same),
    Case("cvt.rn.f16x2.f32", "f16x2 = f32 f32", swapped),
    Case("cvt.rz.relu.bf16x2.f32", "bf16x2 = f32 f32", swapped),
    Case("cvt.rna.tf32.f32", "tf32 = f32!", same),
    Case("cvt.rn.satfinite.e4m3x2.f32", "e4m3x2 = f32 f32", swapped),
    Case("cvt.rn.satfinite.relu.e5m2x2.f16x2", "e5m2x2 = f16x2", same),
    Case("cvt.rn.f16x2.e4m3x2", "f16x2 = e4m3x2", same),
    Case("cvt.rni.s32.f32", "s32 = f32", whole(round, "i4")),
    Case("cvt.rzi.u8.f16", "u16 = f16", whole(math.trunc, "u1")),
    Case("cvt.rpi.s8.f32", "s32 = f32", whole(math.ceil, "i1")),
    Case("cvt.rmi.s64.f32", "s64 = f32", whole(math.floor, "i8", 1 << 63)),
    Case("cvt.rzi.u64.f64", "u64 = f64", whole(math.trunc, "u8", 1 << 63)),
    Case("cvt.rmi.f32.f32", "f32 = f32!", lambda x: float(np.floor(x))),
    Case("cvt.rn.f16.s32", "f16 = s32", same),
    Case("cvt.rz.f32.u64", "f32 = u64", same),
    Case("cvt.rm.f32.s64", "f32 = s64", same),
    Case("cvt.sat.u16.s64", "u16 = s64", same),
    Case("cvt.s32.s8", "s32 = u32", lambda a: parts(a, 1, True)[0]),
    Case("cvt_pack.sat.s16.s32", "s16x2 = s32 s32", swapped),
    Case("cvt_pack.sat.u4.s32.b32", "u32 = s32 s32 u32", lambda a, b, c: (c << 8 | clamp(a, 0, 15) << 4 | clamp(b, 0, 15)) % 2**32),
]  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("cases", [BITS, ARITHMETIC, CONVERSIONS], ids=["bits", "arithmetic", "conversions"])
def test_results_have_the_right_bits(cases):
    with np.errstate(all="ignore"):
        check(cases)


@pytest.mark.anywhere
def test_approximate_functions():
    functions = {
        "ex2": np.exp2,
        "lg2": np.log2,
        "rcp": np.reciprocal,
        "sqrt": np.sqrt,
        "rsqrt": lambda x: x**-0.5,
    }
    functions |= {"sin": np.sin, "cos": np.cos, "tanh": np.tanh}
    lines = [f'T.ptx["{name}.approx.f32"](r, A[t]); B[{i}, t] = r' for i, name in enumerate(functions)]
    func = parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((32,), "float32"), B: T.Buffer((10, 32), "float32")):
    for t in T.thread_binding(32, "threadIdx.x"):
        r = T.float32(0)
        {"; ".join(lines)}
        T.ptx["div.approx.f32"](r, T.float32(3), A[t])
        B[8, t] = r
        pair = T.uint32(0)
        half = T.float16(0)
        T.ptx["cvt.rn.f16x2.f32"](pair, A[t], T.float32(0))
        T.ptx["ex2.approx.f16x2"](pair, pair)
        T.ptx["mov.b32"](T.ptx.SINK, half, pair)
        B[9, t] = T.Cast("float32", half)
""")
    a = np.random.default_rng(0).uniform(0.1, 3, 32).astype("float32")
    wanted = np.stack([*(function(a) for function in functions.values()), 3 / a, np.exp2(a)])
    ma.check(func, TARGET, a, reference=lambda _: wanted, tolerance=2e-3)


@pytest.mark.anywhere
def test_nibbles_and_bytes_are_unpacked_into_halves():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((32,), "uint32"), B: T.Buffer((32, 2), "uint32")):
    for t in T.thread_binding(32, "threadIdx.x"):
        r = T.uint32(0)
        T.ptx["lop3.b32"](r, A[t], T.uint32(0x000F000F), T.uint32(0x64006400), 0xEA)
        B[t, 0] = r
        T.ptx["prmt.b32"](r, A[t], T.uint32(0x64646464), T.uint32(0x5150))
        B[t, 1] = r
""")
    a = np.random.default_rng(0).integers(1 << 32, size=32, dtype="uint32")
    wanted = np.stack([a & 0x000F000F, a & 0xFF | (a & 0xFF00) << 8], 1) | 0x64006400
    ma.check(func, TARGET, a, reference=lambda _: wanted)
