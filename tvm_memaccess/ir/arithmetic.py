"""Scalar functions that TensorIR lacks, or that TVM would simplify or approximate.

They are pure calls, so rules and passes move them like any arithmetic, and TVM's simplifier cannot see into
them. Any pipeline can lower them for CUDA, and most of them for a CPU too.
"""

import functools
import math
from collections.abc import Callable

from tvm import ir, tirx

from .nodes import name_of
from .ops.definition import PREFIX
from .ptx import C_TYPES, Helper, helper

Function = Callable[..., ir.Expr]

LOG2_E = math.log2(math.e)
FUNCTIONS: dict[str, Function] = {}
_PURE = 1  # TVM's code for a call's effect


def _define(
    word: str, lines: Callable[[str], list[str]], on_cpu: Function | None = None, declaration: str = ""
) -> Function:
    """Registers a function whose operands `a` and `b` have its result's type.

    Args:
        lines: Gives its CUDA for that type, in which `T` is the C type.
        on_cpu: Gives the same in plain TensorIR.
        declaration: CUDA that must come before the function.
    """
    name = PREFIX + word

    def call(*args: ir.Expr) -> ir.Expr:
        return ir.Call(name, list(args), ret_ty=args[0].ty)

    def in_cuda(node: ir.Call) -> ir.Expr:
        dtype = str(node.ty.dtype)
        kind = C_TYPES[dtype]
        parameters = ", ".join(f"{kind} {operand}" for operand in "ab"[: len(node.args)])
        body = [f"using T = {kind};", *lines(dtype)]
        function = helper(word, [dtype], f"{kind} {{}}({parameters})", body)
        return Helper(function.name, declaration + function.source)(*node.args, dtype=dtype)

    ir.register_op_attr(name, "TCallEffectKind", _PURE)
    ir.register_op_attr(name, "TScriptPrinterName", name.removeprefix("tirx."))
    if on_cpu:
        tirx.register_intrin_lowering(name, "default", f=lambda node: on_cpu(*node.args))
    tirx.register_intrin_lowering(name, "cuda", f=in_cuda)
    FUNCTIONS[word] = call
    return call


def function_of(expr: ir.Expr) -> Function | None:
    """The function of this module that the expression calls, if any."""
    return FUNCTIONS.get((name_of(expr) or "").removeprefix(PREFIX))


def is_nan(value: ir.Expr) -> ir.Expr:
    """Tests for NaN. `tirx.isnan` refuses bfloat16, and TVM would simplify `x != x` away."""
    return tirx.isnan(value.astype("float32") if value.ty.dtype.bits < 32 else value)


def order_key(value: ir.Expr) -> ir.Expr:
    """Maps a value to an integer that sorts the same way. NaN is the largest, and the two zeros are equal."""
    dtype = value.ty.dtype
    if "float" not in dtype:
        return value.astype("int32") if dtype.bits < 32 else value
    wide = value.astype("float32") if dtype.bits < 32 else value
    kind = f"int{wide.ty.dtype.bits}"
    largest = tirx.max_value(kind)
    bits = tirx.reinterpret(kind, wide)
    size = bits & largest
    return tirx.Select(is_nan(wide), largest, tirx.Select(bits < 0, 0 - size, size))


def _extremum_lines(word: str, dtype: str) -> list[str]:
    if dtype in ("float16", "bfloat16"):
        return [f"return __h{word}_nan(a, b);"]
    by_comparison = f"return a {'>' if word == 'max' else '<'} b || a != a ? a : b;"
    if dtype == "float64":
        return [by_comparison]
    instruction = f'asm("{word}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));'
    return ["#if __CUDA_ARCH__ >= 800", instruction, "return a;", "#else", by_comparison, "#endif"]


def _extremum(word: str, beats: type) -> Function:
    def on_cpu(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return tirx.Select(tirx.Or(beats(a, b), tirx.isnan(a.astype("float64"))), a, b)

    return _define(word, functools.partial(_extremum_lines, word[:3]), on_cpu)


def _wrapping(word: str, symbol: str, node: type) -> Function:
    def lines(dtype: str) -> list[str]:
        unsigned = "unsigned long long" if dtype.endswith("64") else "unsigned"
        return [f"return (T)(({unsigned})a {symbol} ({unsigned})b);"]

    def on_cpu(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return node(a.astype("uint64"), b.astype("uint64")).astype(a.ty.dtype)

    return _define(f"wrapping_{word}", lines, on_cpu)


def _c_name(word: str, dtype: str) -> str:
    return f"{word}f" if dtype == "float32" else word


def _calling(word: str) -> Callable[[str], list[str]]:
    return lambda dtype: [f"return {_c_name(word, dtype)}(a);"]


def _from_the_library(word: str) -> Function:
    """Registers a function that CUDA and the C library both have, for float32 and float64."""
    return _define(
        word, _calling(word), lambda a: tirx.call_pure_extern(a.ty.dtype, _c_name(word, a.ty.dtype), a)
    )


def _accurate(word: str, in_c: str, operands: str, on_cpu: Function) -> Function:
    """Registers a float32 function that calls libdevice by name, which fast maths does not replace."""
    parameters = ", ".join(f"float {operand}" for operand in operands)
    declaration = f'\nextern "C" __device__ float __nv_{in_c}f({parameters});'
    return _define(word, lambda _: [f"return __nv_{in_c}f({', '.join(operands)});"], on_cpu, declaration)


def clamped(index: ir.Expr, length: ir.Expr) -> ir.Expr:
    return tirx.max(tirx.min(index, length - 1), 0)


_CHECK_INDEX = [
    "if (__builtin_expect((unsigned long long)a >= (unsigned long long)b, 0))",
    '  __assertfail("index out of range", "tvm-memaccess", 0, "a kernel", 1);',
    "return a;",
]

_EX2_FTZ = ['asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));', "return a;"]
_NEAREST_BFLOAT16 = [
    "unsigned bits = __float_as_uint(a);",
    "return a != a ? a : __uint_as_float((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);",
]
_NEAREST_TF32 = [
    "unsigned bits;",
    "#if __CUDA_ARCH__ >= 900",
    'asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(a));',
    "#else",
    'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(a));',
    "#endif",
    "return __uint_as_float(bits);",
]
_INTEGER_POWER = [
    "unsigned long long result = 1, base = a;",
    "if (b < 0) return a == 1 || a == (T)-1 ? (b & 1 ? a : 1) : 0;",
    "for (; b; b /= 2, base *= base) result *= b & 1 ? base : 1;",
    "return (T)result;",
]
_GCD = [
    "a = a < 0 ? -a : a, b = b < 0 ? -b : b;",
    "while (a) { T rest = b % a; b = a, a = rest; }",
    "return b;",
]
# It reflects a negative number, steps up to 10, and there takes the asymptotic series.
_DIGAMMA = [
    "double x = a, sum = 0;",
    "if (x == 0) return copysign(1.0 / x, -x);",
    "if (x < 0 && x == floor(x)) return sqrt(x);",
    "if (x < 0) sum = -3.141592653589793 * cospi(x) / sinpi(x), x = 1 - x;",
    "for (; x < 10; x += 1) sum -= 1 / x;",
    "double z = 1 / (x * x);",
    "double tail = 1.0 / 240 - z * (1.0 / 132 - z * (691.0 / 32760 - z / 12));",
    "return sum + log(x) - 0.5 / x - z * (1.0 / 12 - z * (1.0 / 120 - z * (1.0 / 252 - z * tail)));",
]

# Of floats. Unlike TVM's, they return a NaN if either operand is one.
maximum = _extremum("maximum", tirx.GT)
minimum = _extremum("minimum", tirx.LT)
# Of integers. TVM and C both assume that a signed result never overflows, and C widens a narrow one.
wrapping_add = _wrapping("add", "+", tirx.Add)
wrapping_subtract = _wrapping("subtract", "-", tirx.Sub)
wrapping_multiply = _wrapping("multiply", "*", tirx.Mul)
# Of float32, in place of the approximations that TVM's `--use_fast_math` selects.
divide = _define("divide", lambda _: ["return __fdiv_rn(a, b);"], tirx.Div)
square_root = _define("square_root", lambda _: ["return __fsqrt_rn(a);"], tirx.sqrt)
power = _accurate("power", "pow", "ab", tirx.power)
log, log2, log10 = (_accurate(word, word, "a", getattr(tirx, word)) for word in ("log", "log2", "log10"))
# Of float32, in one instruction, which gives 0 in place of a subnormal result.
flushing_exp2 = _define("flushing_exp2", lambda _: _EX2_FTZ, tirx.exp2)
expm1, erfc, lgamma = map(_from_the_library, ("expm1", "erfc", "lgamma"))
# The next ones have no form for a CPU.
erfinv, erfcx, normcdfinv = (_define(word, _calling(word)) for word in ("erfinv", "erfcx", "normcdfinv"))
bessel_i0 = _define("bessel_i0", _calling("cyl_bessel_i0"))
bessel_i1 = _define("bessel_i1", _calling("cyl_bessel_i1"))
digamma = _define("digamma", lambda _: _DIGAMMA)
nearest_bfloat16 = _define("nearest_bfloat16", lambda _: _NEAREST_BFLOAT16)  # of a float32, as one
nearest_tf32 = _define("nearest_tf32", lambda _: _NEAREST_TF32)  # Before sm_90, a tie goes away from zero.
integer_power = _define("integer_power", lambda _: _INTEGER_POWER)
gcd = _define("gcd", lambda _: _GCD)
# The index `a`, if it is from 0 to below `b`. Otherwise a kernel fails an assertion, and a CPU clamps it.
checked_index = _define("checked_index", lambda _: _CHECK_INDEX, clamped)
