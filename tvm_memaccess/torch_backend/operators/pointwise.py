"""Element-wise operators. Each is a function of scalars, which are promoted and broadcast in one place."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from tvm import ir, tirx

from ...ir import arithmetic
from ...ir.nodes import HALVES
from .. import scalars
from ..scalars import Number, Unsupported, cast, is_float, like, select, type_name, type_of, widened
from ..table import Result, aten, prims, translates
from ..values import Index, Value, broadcast_at, computed, converted, elementwise, expanded

Scalar = Callable[..., ir.Expr]

_MOST_FACTORS = 8  # of a power that is written as a product


def _name(out: Result) -> str:
    return str(out.node.target.overloadpacket.__name__).strip("_")


def pointwise(*operators: Any, operands: int = 1, keeps_halves: bool = False) -> Callable[[Scalar], Scalar]:
    """Registers a function of the first `operands` arguments, as scalars, and of the others as they are.

    The scalars have the result's type, or float32 if that is a 16-bit float. With `keeps_halves` they stay
    16-bit where all are such tensors, which is for functions that round only once.
    """

    def register(function: Scalar) -> Scalar:
        def translate(out: Result, *args: Any, **named: Any) -> Value:
            given, rest = args[:operands], args[operands:]
            are_alike = all(isinstance(x, Value) and x.dtype == out.dtype for x in given)
            is_plain = all(isinstance(x, Number) and x == 1 for x in (*rest, *named.values()))
            dtype = out.dtype if keeps_halves and are_alike and is_plain else widened(out.dtype)

            def element(at: Index) -> ir.Expr:
                own = (x if x is None else _promoted(x, at, out.dtype, dtype) for x in given)
                return cast(function(*own, *rest, **named), out.dtype)

            return computed(_name(out), out.shape, element)

        translates(*operators)(translate)
        return function

    return register


def _promoted(x: Any, at: Index, common: str, dtype: str) -> ir.Expr:
    """An operand in `dtype`. ATen rounds a tensor to the common type first, but not a single number."""
    element = broadcast_at(x, at)
    return cast(cast(element, common) if isinstance(x, Value) and x.rank else element, dtype)


def common_type(node: fx.Node) -> str:
    examples = fx.node.map_arg(node.args[:2], lambda arg: arg.meta["val"])
    _, dtype = elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
    return type_name(dtype)


def _compared(compare: Scalar, out: Result, a: Any, b: Any) -> Value:
    common = common_type(out.node)
    dtype = "int32" if common == "bool" else common if common in HALVES else widened(common)

    def element(at: Index) -> ir.Expr:
        return compare(*(cast(cast(broadcast_at(x, at), common), dtype) for x in (a, b)))

    return computed(_name(out), out.shape, element)


for _word in ("eq", "ne", "lt", "le", "gt", "ge"):
    translates(getattr(aten, _word))(functools.partial(_compared, getattr(tirx, _word.upper())))


def _on_bits(on_bools: Scalar, on_integers: Scalar) -> Scalar:
    return lambda a, b: on_bools(a, b) if type_of(a) == "bool" else on_integers(a, b)


def _differ(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tirx.NE(cast(a, "int32"), cast(b, "int32"))


pointwise(aten.logical_and, aten.bitwise_and, operands=2)(_on_bits(tirx.And, tirx.bitwise_and))
pointwise(aten.logical_or, aten.bitwise_or, operands=2)(_on_bits(tirx.Or, tirx.bitwise_or))
pointwise(aten.logical_xor, aten.bitwise_xor, operands=2)(_on_bits(_differ, tirx.bitwise_xor))
pointwise(aten.mul, operands=2, keeps_halves=True)(scalars.multiply)
pointwise(aten.maximum, operands=2, keeps_halves=True)(scalars.maximum)
pointwise(aten.minimum, operands=2, keeps_halves=True)(scalars.minimum)
pointwise(aten.abs, keeps_halves=True)(scalars.absolute)


@pointwise(aten.logical_not, aten.bitwise_not)
def _inverted(x: ir.Expr) -> ir.Expr:
    return tirx.Not(x) if type_of(x) == "bool" else tirx.bitwise_xor(x, like(x, -1))


@pointwise(aten.add, operands=2, keeps_halves=True)
def _add(a: ir.Expr, b: ir.Expr, alpha: Any = 1) -> ir.Expr:
    return scalars.add(a, scalars.scaled(b, alpha))


@pointwise(aten.sub, operands=2, keeps_halves=True)
def _subtract(a: ir.Expr, b: ir.Expr, alpha: Any = 1) -> ir.Expr:
    return scalars.subtract(a, scalars.scaled(b, alpha))


@pointwise(aten.neg, keeps_halves=True)
def negated(x: ir.Expr) -> ir.Expr:
    return scalars.multiply(x, -1)


@pointwise(aten.relu, keeps_halves=True)
def _relu(x: ir.Expr) -> ir.Expr:
    return scalars.maximum(x, 0)


@pointwise(aten.clamp, aten.hardtanh, operands=3)
def _clamp(x: ir.Expr, low: ir.Expr | None, high: ir.Expr | None) -> ir.Expr:
    x = x if low is None else scalars.maximum(x, low)
    return x if high is None else scalars.minimum(x, high)


@pointwise(aten.fmax, operands=2)
def _fmax(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tirx.Max(a, b) if is_float(type_of(a)) else scalars.maximum(a, b)


@pointwise(aten.fmin, operands=2)
def _fmin(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tirx.Min(a, b) if is_float(type_of(a)) else scalars.minimum(a, b)


def _exact_quotient(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Divides with exact rounding, except by a constant, whose reciprocal ATen also multiplies by."""
    if type_of(a) == "float32" and not isinstance(b, tirx.FloatImm):
        return arithmetic.divide(a, b)
    return scalars.divide(a, b)


def _of_integers(node: Scalar, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """A quotient or a remainder, in a type in which C does not widen its operands."""
    if isinstance(b, tirx.IntImm) and not b.value:
        raise Unsupported("it divides an integer by zero")
    dtype = "int64" if type_of(a) == "int64" else "int32"
    return node(cast(a, dtype), cast(b, dtype))


def _has_other_sign(rest: ir.Expr, divisor: ir.Expr) -> ir.Expr:
    zero = like(rest, 0)
    return tirx.Select(tirx.LT(divisor, zero), tirx.GT(rest, zero), tirx.LT(rest, zero))


@pointwise(aten.fmod, operands=2)
def _fmod(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tirx.fmod(a, b) if is_float(type_of(a)) else _of_integers(tirx.Mod, a, b)


@pointwise(aten.remainder, operands=2)
def _remainder(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if not is_float(type_of(a)):
        return _of_integers(tirx.FloorMod, a, b)
    rest = tirx.fmod(a, b)
    return tirx.Add(rest, select(_has_other_sign(rest, b), b, 0))


@pointwise(aten.floor_divide, operands=2)
def _floor_divide(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """As Python's `//`, which takes off the exact remainder before it divides."""
    if not is_float(type_of(a)):
        return _of_integers(tirx.FloorDiv, a, b)
    rest, quotient = tirx.fmod(a, b), scalars.divide(a, b)
    whole = tirx.Sub(tirx.nearbyint(scalars.divide(tirx.Sub(a, rest), b)), like(a, _has_other_sign(rest, b)))
    return tirx.Select(tirx.EQ(b, like(b, 0)), quotient, tirx.copysign(whole, quotient))


@translates(aten.div, aten.true_divide, aten.reciprocal)
def _divide(out: Result, *operands: Any, rounding_mode: str | None = None) -> Value:
    """Divides. A quotient that is rounded to 16 bits anyway may be approximate."""

    def element(at: Index) -> ir.Expr:
        a, b = (_promoted(x, at, out.dtype, widened(out.dtype)) for x in (1, *operands)[-2:])
        if rounding_mode == "floor":
            return _floor_divide(a, b)
        if rounding_mode:
            return tirx.trunc(scalars.divide(a, b)) if is_float(out.dtype) else _of_integers(tirx.Div, a, b)
        return scalars.divide(a, b) if out.dtype in HALVES else _exact_quotient(a, b)

    return computed("divide", out.shape, lambda at: cast(element(at), out.dtype))


@pointwise(aten.sqrt)
def _square_root(x: ir.Expr) -> ir.Expr:
    return arithmetic.square_root(x) if type_of(x) == "float32" else tirx.sqrt(x)


def _product(x: ir.Expr, factors: int) -> ir.Expr:
    return functools.reduce(scalars.multiply, [x] * factors) if factors else like(x, 1)


@pointwise(aten.pow, operands=2)
def power(x: ir.Expr, y: ir.Expr) -> ir.Expr:
    dtype = type_of(x)
    exponent = getattr(y, "value", None)
    if isinstance(exponent, Number) and exponent in range(_MOST_FACTORS + 1):
        return _product(x, int(exponent))
    if not is_float(dtype):
        return arithmetic.integer_power(x, y) if dtype != "bool" else tirx.Or(x, tirx.Not(y))
    if isinstance(exponent, float) and exponent in (0.5, -0.5):
        return _square_root(x) if exponent > 0 else tirx.rsqrt(x)
    if isinstance(exponent, float) and exponent in (-1, -2):
        return _exact_quotient(like(x, 1), _product(x, int(-exponent)))
    return arithmetic.power(x, y) if dtype == "float32" else tirx.power(x, y)


def _is_valid_shift(x: ir.Expr, distance: ir.Expr) -> ir.Expr:
    return tirx.all(distance >= 0, distance < x.ty.dtype.bits)


@pointwise(aten.bitwise_left_shift, aten.__lshift__, operands=2)
def _shifted_left(x: ir.Expr, distance: ir.Expr) -> ir.Expr:
    if isinstance(distance, tirx.IntImm):
        return scalars.multiply(x, 1 << distance.value if distance.value in range(64) else 0)
    factor = tirx.const(1, "uint64") << (distance.astype("uint64") & 63)
    return select(_is_valid_shift(x, distance), scalars.multiply(x, factor), 0)


@pointwise(aten.bitwise_right_shift, aten.__rshift__, operands=2)
def _shifted_right(x: ir.Expr, distance: ir.Expr) -> ir.Expr:
    last = x.ty.dtype.bits - 1
    beyond = like(x, 0) if type_of(x) == "uint8" else x >> like(x, last)
    if isinstance(distance, tirx.IntImm):
        return x >> distance if distance.value in range(last + 1) else beyond
    return tirx.Select(_is_valid_shift(x, distance), x >> (distance & like(x, last)), beyond)


@pointwise(aten.sign, aten.sgn)
def _sign(x: ir.Expr) -> ir.Expr:
    if type_of(x) == "bool":
        return x
    zero = like(x, 0)
    return tirx.Select(tirx.GT(x, zero), like(x, 1), select(tirx.LT(x, zero), like(x, -1), 0))


def _rounded(function: Scalar) -> Scalar:
    return lambda x: function(x) if is_float(type_of(x)) else x


for _word in ("floor", "ceil", "trunc"):
    pointwise(getattr(aten, _word))(_rounded(getattr(tirx, _word)))


@pointwise(aten.round)
def _round(x: ir.Expr, decimals: int = 0) -> ir.Expr:
    if not decimals:
        return _rounded(tirx.nearbyint)(x)
    scale = like(x, 10.0 ** abs(decimals))
    divide = arithmetic.divide if type_of(x) == "float32" else tirx.Div
    if decimals < 0:
        return tirx.Mul(tirx.nearbyint(divide(x, scale)), scale)
    return divide(tirx.nearbyint(tirx.Mul(x, scale)), scale)


_AS_IN_TVM = "exp exp2 log1p rsqrt erf sigmoid sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
for _word in _AS_IN_TVM.split():
    pointwise(getattr(aten, _word))(getattr(tirx, _word))
for _word in ("atan2", "hypot", "copysign"):
    pointwise(getattr(aten, _word), operands=2)(getattr(tirx, _word))
for _word in ("expm1", "erfc", "erfinv", "lgamma", "digamma"):
    pointwise(getattr(aten, _word))(arithmetic.FUNCTIONS[_word])
pointwise(aten.special_erfcx)(arithmetic.erfcx)
pointwise(aten.special_ndtri)(arithmetic.normcdfinv)
pointwise(aten.gcd, operands=2)(arithmetic.gcd)


def _logarithm(word: str, x: ir.Expr) -> ir.Expr:
    """Uses CUDA's accurate logarithm, since programs round one to find a bucket or a number of bits."""
    return arithmetic.FUNCTIONS[word](x) if type_of(x) == "float32" else getattr(tirx, word)(x)


for _word in ("log", "log2", "log10"):
    pointwise(getattr(aten, _word))(functools.partial(_logarithm, _word))


def _nan_at_infinity(function: Scalar) -> Scalar:
    return lambda x: scalars.add(function(x), scalars.multiply(x, 0))


pointwise(aten.i0, aten.special_modified_bessel_i0)(_nan_at_infinity(arithmetic.bessel_i0))
pointwise(aten.special_i1, aten.special_modified_bessel_i1)(_nan_at_infinity(arithmetic.bessel_i1))


@pointwise(aten.lcm, operands=2)
def _least_common_multiple(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    divisor = arithmetic.gcd(a, b)
    divisor = tirx.Select(divisor.equal(like(a, 0)), like(a, 1), divisor)
    return scalars.absolute(scalars.multiply(like(a, _of_integers(tirx.Div, a, divisor)), b))


@translates(aten.nextafter.default)
def _next_after(out: Result, x: Value, goal: Value) -> Value:
    """Steps through a float's bits, which are in the order of its magnitude."""

    def element(at: Index) -> ir.Expr:
        a, b = (cast(broadcast_at(each, at), out.dtype) for each in (x, goal))
        kind = f"int{a.ty.dtype.bits}"
        bits, goal_bits = (tirx.reinterpret(kind, each) for each in (a, b))
        a, b = (cast(each, widened(out.dtype)) for each in (a, b))
        zero = like(a, 0)
        grows = tirx.Select(tirx.GT(a, zero), tirx.GT(b, a), tirx.LT(b, a))
        step = scalars.add(bits, tirx.Select(grows, like(bits, 1), like(bits, -1)))
        step = tirx.Select(tirx.EQ(a, zero), goal_bits & scalars.least(kind) | like(bits, 1), step)
        result = tirx.reinterpret(out.dtype, tirx.Select(tirx.EQ(a, b), goal_bits, step))
        return tirx.Select(tirx.Or(scalars.is_nan(a), scalars.is_nan(b)), like(result, math.nan), result)

    return computed("next_after", out.shape, element)


@pointwise(aten.silu)
def _silu(x: ir.Expr) -> ir.Expr:
    return tirx.Mul(x, tirx.sigmoid(x))


@pointwise(aten.gelu)
def _gelu(x: ir.Expr, approximate: str) -> ir.Expr:
    if approximate == "tanh":
        inner = tirx.Mul(x, tirx.Mul(x, x) * like(x, 0.044715) + like(x, 1))
        curve = tirx.tanh(inner * like(x, math.sqrt(2 / math.pi)))
    else:
        curve = tirx.erf(scalars.multiply(x, math.sqrt(0.5)))
    return tirx.Mul(x, curve * like(x, 0.5) + like(x, 0.5))


@translates(aten.frexp.Tensor)
def _mantissa_and_exponent(_: list[Result], x: Value) -> list[Value]:
    """Reads both from the bits of a float64, in which no narrower float is subnormal."""
    if x.dtype == "float64":
        raise Unsupported("it takes float64")

    def bits(element: ir.Expr) -> ir.Expr:
        return tirx.reinterpret("int64", cast(element, "float64"))

    def exponent(element: ir.Expr) -> ir.Expr:
        field = bits(element) >> 52 & 2047
        return cast(select(tirx.And(field > 0, field < 2047), field - 1022, 0), "int32")

    def mantissa(element: ir.Expr, exponent: ir.Expr) -> ir.Expr:
        return cast(tirx.reinterpret("float64", bits(element) - (cast(exponent, "int64") << 52)), x.dtype)

    exponents = elementwise("exponent", exponent, x)
    return [elementwise("mantissa", mantissa, x, exponents), exponents]


@translates(aten.isnan)
def _is_nan(_: Result, x: Value) -> Value:
    return elementwise("isnan", scalars.is_nan, x)


@translates(aten.isinf)
def _is_infinite(_: Result, x: Value) -> Value:
    def test(element: ir.Expr) -> ir.Expr:
        wide = cast(element, widened(x.dtype))
        return tirx.EQ(tirx.abs(wide), like(wide, math.inf)) if is_float(x.dtype) else tirx.const(False)

    return elementwise("isinf", test, x)


@translates(aten.signbit)
def _sign_bit(_: Result, x: Value) -> Value:
    def test(element: ir.Expr) -> ir.Expr:
        if not is_float(x.dtype):
            return cast(element, "int64") < 0
        wide = cast(element, widened(x.dtype))
        return tirx.reinterpret(f"int{wide.ty.dtype.bits}", wide) < 0

    return elementwise("signbit", test, x)


@translates(aten.where.self)
def _where(out: Result, test: Value, a: Value, b: Value) -> Value:
    def element(at: Index) -> ir.Expr:
        arms = (cast(broadcast_at(x, at), out.dtype) for x in (a, b))
        return tirx.Select(cast(broadcast_at(test, at), "bool"), *arms)

    return computed("where", out.shape, element)


@translates(aten._to_copy, aten.clone, aten.lift_fresh_copy, prims.convert_element_type, prims.copy_strided)
def _same(_: Result, x: Value, *_args: Any, **_named: Any) -> Value:
    return x


@translates(aten.copy.default)
def _copy(out: Result, _: Value, source: Any, _non_blocking: bool) -> Value:
    if not isinstance(source, Value):
        return computed("copy", out.shape, lambda _: cast(source, out.dtype))
    return expanded(converted(source, out.dtype), out.shape)
