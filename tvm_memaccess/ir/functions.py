"""CUDA for the float32 functions that `--use_fast_math` gets wrong somewhere in their domain.

Each is within 5e-5 of the true value, relative to it, unless that value is subnormal; away from 0, sin and
cos are within 1e-6 of it. They build on the same hardware approximations. PTX without .ftz takes
subnormal operands, which fast maths would flush.
"""

from .ptx import C_TYPES, Helper, helper


def _instruction(spelled: str, *operands: str) -> list[str]:
    numbers = ", ".join(f"%{i}" for i in range(len(operands) + 1))
    inputs = ", ".join(f'"f"({operand})' for operand in operands)
    return ["float r;", f'asm("{spelled} {numbers};" : "=f"(r) : {inputs});']


# sin.approx and cos.approx are right for an angle within one turn. These take off the whole turns.
_NEAR = [
    "float turns = __fadd_rn(fmaf(x, 0.159154943f, 12582912.f), -12582912.f);",
    "return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x));",
]
_FAR = [
    "if (!(fabsf(x) > 1e7f && fabsf(x) <= 3.4028235e38f)) return ma_near_angle(x);",
    "// x / pi modulo 2 in fixed point, from the 128 bits of 1 / pi that matter at this exponent.",
    "unsigned bits = __float_as_uint(x), shift = 254 - (bits >> 23 & 255), s = shift & 63;",
    "unsigned long long a = 0x10e4107f9458eaf7, b = 0x4d377036d8a5664f, c = 0x91054a7f09d5f47d;",
    "if (shift >= 64) a = b, b = c, c = 0x28be60db93;",
    "unsigned long long m = (bits & 0x7fffff) | 0x800000;",
    "unsigned long long high = b >> s | c << 1 << (63 - s), low = a >> s | b << 1 << (63 - s);",
    "return (long long)(m * high + __umul64hi(m, low)) * (x < 0 ? -3.40612158e-19f : 3.40612158e-19f);",
]
_ANGLES = [
    "const int n = sizeof(V) / 4;",
    "float xs[n], angles[n], most = 0.f;",
    "memcpy(xs, &x, sizeof(V));",
    "for (int i = 0; i < n; ++i) angles[i] = ma_near_angle(xs[i]), most = fmaxf(most, fabsf(xs[i]));",
    "if (__builtin_expect(most > 1e7f, 0))",
    '  _Pragma("unroll") for (int i = 0; i < n; ++i) angles[i] = ma_far_angle(xs[i]);',
    "memcpy(&x, angles, sizeof(V));",
    "return x;",
]
# lg2.approx has an absolute error, which swamps the result near 1.
_LOG2 = [
    *_instruction("lg2.approx.f32", "x"),
    "float s = __fdividef(x - 1.f, x + 1.f), u = s * s;",
    "float series = s * fmaf(fmaf(fmaf(0.41219858f, u, 0.57707802f), u, 0.96179669f), u, 2.88539008f);",
    "return fabsf(x - 1.06f) < 0.36f ? series : r;",
]
_POWER = [
    "unsigned bits = __float_as_uint(x);",
    "float a = __uint_as_float(bits & 0x7fffffff), log = ma_log2(a), r = exp2f(y * log);",
    "if (__builtin_expect(x > 0.f && x != 1.f && x <= 3.4028235e38f, 1)) return r;",
    "if (y == 0.f && __float_as_uint(y) << 1) y = copysignf(1e-37f, y), r = exp2f(y * log);  // subnormal",
    "if (y == 0.f || x == 1.f || (a == 1.f && y == y)) r = 1.f;",
    "if (bits < 0x80000000) return r;",
    "if (truncf(y) == y) return truncf(0.5f * y) == 0.5f * y ? r : -r;",
    "return bits == 0x80000000 || bits == 0xff800000 ? r : __uint_as_float(0x7fffffff);",
]
# The square keeps a subnormal result, in two instructions fewer than expf takes for that.
_EXP = [*_instruction("ex2.approx.ftz.f32", "x * 0.721347520f"), "return __fmul_rn(r, r);"]
# tanh.approx has 11 bits.
_TANH = [
    "float r = 1.f - __fdividef(2.f, __expf(2.f * x) + 1.f);",
    "return fabsf(x) < 0.0625f ? x * fmaf(x * x, -0.33333333f, 1.f) : r;",
]

# name: (parameters, the functions that it calls, its lines)
_FUNCTIONS: dict[str, tuple[str, tuple[str, ...], list[str]]] = {
    "near_angle": ("float x", (), _NEAR),
    "far_angle": ("float x", ("near_angle",), _FAR),
    "sin": ("float x", (), ["return fabsf(x) < 0.015f ? x : __sinf(x);"]),
    "cos": ("float x", (), ["return __cosf(x);"]),
    "tan": ("float x", (), ["return tan((double)x);"]),
    "exp": ("float x", (), _EXP),
    "tanh": ("float x", (), _TANH),
    "log2": ("float x", (), _LOG2),
    "log": ("float x", ("log2",), ["return 0.693147181f * ma_log2(x);"]),
    "log10": ("float x", ("log2",), ["return 0.301029996f * ma_log2(x);"]),
    "pow": ("float x, float y", ("log2",), _POWER),
    "fmod": ("float x, float y", (), ["return y == 0.f && __float_as_uint(y) << 1 ? x * 0.f : fmodf(x, y);"]),
    "square": ("float x", (), ["return x * x;"]),
    "cube": ("float x", (), ["return x * x * x;"]),
    "sqrt": ("float x", (), [*_instruction("sqrt.approx.f32", "x"), "return r;"]),
    "rsqrt": ("float x", (), [*_instruction("rsqrt.approx.f32", "x"), "return r;"]),
    "hypot": ("float x, float y", (), ["return hypot((double)x, (double)y);"]),
    "reciprocal": ("float x", (), [*_instruction("rcp.approx.f32", "x"), "return r;"]),
    "divide": ("float x, float y", (), [*_instruction("div.full.f32", "x", "y"), "return r;"]),
    "divide_exactly": ("float x, float y", (), [*_instruction("div.rn.f32", "x", "y"), "return r;"]),
    "sqrt_exactly": ("float x", (), [*_instruction("sqrt.rn.f32", "x"), "return r;"]),
}
NAMES = frozenset(_FUNCTIONS)


def function(name: str, length: int = 1) -> Helper:
    """The CUDA helper for a function. TVM emits helpers in any order, so each includes its callees."""
    parameters, callees, lines = _FUNCTIONS[name]
    own = _defined(f"float ma_{name}({parameters})", lines)
    if name == "far_angle":  # It is long and rarely runs.
        own = own.replace("__forceinline__", "__noinline__ __attribute__((const))")
    source = "".join(function(callee).source for callee in callees)
    source += f"\n#ifndef MA_{name.upper()}\n#define MA_{name.upper()}\n{own}#endif\n"
    if length == 1:
        return Helper(f"ma_{name}", source)
    names = [parameter.split()[1] for parameter in parameters.split(", ")]
    vector = f"ma_{name}_x{length}"
    lines = [
        *(f"float {n}s[{length}]; memcpy({n}s, &{n}, sizeof(V));" for n in names),
        f"for (int i = 0; i < {length}; ++i) xs[i] = ma_{name}({', '.join(f'{n}s[i]' for n in names)});",
        "memcpy(&x, xs, sizeof(V));",
        "return x;",
    ]
    wrapper = _defined(f"V {vector}({', '.join(f'V {n}' for n in names)})", lines)
    return Helper(vector, f"{source}\ntemplate <class V>\n{wrapper}")


def angles() -> Helper:
    """A helper that reduces a float, or a vector, to about [-pi, pi]. A vector takes only one branch."""
    own = _defined("V ma_angles(V x)", _ANGLES)
    return Helper("ma_angles", f"{function('far_angle').source}\ntemplate <class V>\n{own}")


def narrow_extremum(word: str, element: str, lanes: int) -> Helper:
    """A helper for the "max" or "min" of 16-bit floats or their vectors. Like float32's, it skips a NaN."""
    step, suffix = (2, "2") if lanes % 2 == 0 else (1, "")
    kind, function = C_TYPES[element] + suffix, f"__h{word}{suffix}"
    if lanes == 1:
        return helper(word, [element], f"{kind} {{}}({kind} a, {kind} b)", [f"return {function}(a, b);"])
    lines = [
        *(f"{kind} {name}s[{lanes // step}]; memcpy({name}s, &{name}, sizeof {name}s);" for name in "ab"),
        f"for (int i = 0; i < {lanes // step}; ++i) as[i] = {function}(as[i], bs[i]);",
        "memcpy(&a, as, sizeof as);",
        "return a;",
    ]
    return helper(word, [element, f"x{lanes}"], "template <class V>\nV {}(V a, V b)", lines)


def wrap(dtype: str) -> Helper:
    """A helper that truncates an `int` to a smaller integer type."""
    return helper("wrap", [dtype], f"{dtype}_t {{}}(int x)", ["return x;"])


def _defined(signature: str, lines: list[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"__device__ __forceinline__ {signature} {{\n{body}}}\n"
