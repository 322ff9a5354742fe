"""Functions of values alone, choices between values, and calls that have no effect here."""

import functools
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import ml_dtypes
import numpy as np
from tvm import ir

from ..compiler import Code, Compiler, arguments, either, label_of, operation
from ..faults import fault
from ..rounding import nearest_tf32
from ..threads import Threads
from ..values import Value, cast, is_float, numpy_type, side_by_side

_BESSEL_TERMS = 600  # enough for any result that float64 holds
_AS_IN_NUMPY = "cos cosh sin sinh tan tanh exp exp2 log log2 log10 log1p sqrt floor ceil trunc"
_AS_IN_NUMPY += " copysign fmod hypot nextafter isnan isinf isfinite"
_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{f}": getattr(np, f"arc{f}") for f in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2")},
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "fabs": np.abs,
    "pow": np.power,
    "round": np.rint,
    "nearbyint": np.rint,
    "ldexp": lambda x, n: np.ldexp(x, n.astype(np.int32)),
    "fma": lambda a, b, c: a.astype(np.float64) * b + c if is_float(a.dtype) else a * b + c,
    "cuda.fdividef": np.divide,
    "cuda.half2float": lambda x: x,
    "cuda.bfloat162float": lambda x: x,
}


def bits_of(x: Any) -> Any:
    """The bits of each element along a new last axis, lowest first."""
    return np.unpackbits(np.ascontiguousarray(x)[..., None].view(np.uint8), axis=-1, bitorder="little")


def leading_zeros(x: Any) -> Any:
    return (bits_of(x)[..., ::-1].cumsum(-1) == 0).sum(-1)


def _dot_of_bytes(a: Any, b: Any, total: Any) -> Any:
    a, b = (np.ascontiguousarray(x).view("u1" if x.dtype.kind == "u" else "i1").astype("i4") for x in (a, b))
    return total + (a * b).sum(1, keepdims=True)


def _for_each(function: Callable[[float], float]) -> Callable[..., Any]:
    return np.vectorize(lambda x: function(float(x)), otypes=[np.float64])


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _normal_quantile(p: float) -> float:
    if 0 < p < 1:
        return NormalDist().inv_cdf(p)
    return {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)


def _inverse_erf(x: float) -> float:
    if abs(x) < 1e-5:  # 1 - x would round x away.
        return x * math.sqrt(math.pi) / 2
    return math.copysign(_normal_quantile((1 - abs(x)) / 2) / math.sqrt(2), x)


def _scaled_erfc(x: float) -> float:
    if x > 25:  # The two factors leave float64's range, and the asymptotic series is exact enough.
        step = 1 / (2 * x * x)
        return (1 - step * (1 - 3 * step * (1 - 5 * step))) / (x * math.sqrt(math.pi))
    return float(np.exp(x * x)) * math.erfc(x)


def _digamma(x: float) -> float:
    if x == 0:
        return math.copysign(math.inf, -x)
    if x < 0:
        is_pole = math.isinf(x) or x.is_integer()
        return math.nan if is_pole else _digamma(1 - x) - math.pi / math.tan(math.pi * math.fmod(x, 1))
    far = x + 100
    series = math.log(far) - 0.5 / far - (1 - 0.1 / far / far) / 12 / far / far
    return series - sum(1 / (x + i) for i in range(100))


def _modified_bessel(order: int, x: float) -> float:
    """The modified Bessel function of the first kind, by its power series, whose terms all have one sign."""
    total = term = (x / 2) ** order
    for k in range(1, _BESSEL_TERMS):
        term *= x * x / (4 * k * (k + order))
        total += term
    return total


def _integer_power(base: Any, exponent: Any) -> Any:
    """An integer's power. A negative exponent gives 0 for any base but 1 and -1."""
    is_reciprocal = exponent < 0
    power = np.power(base, np.where(is_reciprocal, exponent & 1, exponent))
    return np.where(is_reciprocal & (np.abs(base) != 1), 0, power)


_OURS: dict[str, Callable[..., Any]] = {
    "maximum": np.maximum,
    "minimum": np.minimum,
    "wrapping_add": np.add,
    "wrapping_subtract": np.subtract,
    "wrapping_multiply": np.multiply,
    "divide": np.divide,
    "square_root": np.sqrt,
    "power": np.power,
    **{name: getattr(np, name) for name in ("log", "log2", "log10")},
    "flushing_exp2": lambda x: np.where(x < -126, 0, np.exp2(x)),
    "integer_power": _integer_power,
    "bessel_i0": _for_each(functools.partial(_modified_bessel, 0)),
    "bessel_i1": _for_each(functools.partial(_modified_bessel, 1)),
    "nearest_bfloat16": lambda x: x.astype(ml_dtypes.bfloat16).astype(x.dtype),
    "nearest_tf32": nearest_tf32,
    "gcd": np.gcd,
    "digamma": _for_each(_digamma),
    "expm1": np.expm1,
    "erfc": _for_each(math.erfc),
    "lgamma": _for_each(_log_gamma),
    "erfinv": _for_each(_inverse_erf),
    "erfcx": _for_each(_scaled_erfc),
    "normcdfinv": _for_each(_normal_quantile),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"tirx.memaccess.{name}": function for name, function in _OURS.items()},
    **{f"{space}.{name}": f for name, f in _FLOAT_FUNCTIONS.items() for space in ("tirx", "prim")},
    **dict.fromkeys(("tirx.popcount", "tirx.ctpop"), lambda x: bits_of(x).sum(-1)),
    "tirx.dp4a": _dot_of_bytes,
    "__dp4a": _dot_of_bytes,
    "prim.clz": leading_zeros,
    "tirx.cuda.ffs_u32": lambda x: (bits_of(x).argmax(-1) + 1) * (x != 0),
}


@operation(*_FUNCTIONS)
def _function(compiler: Compiler, call: ir.Call) -> Code:
    function = _FUNCTIONS[label_of(call)]
    dtype = numpy_type(call.ty.dtype)

    def run(*args: Any) -> Any:
        widened = (a.astype(np.float32) if is_float(a.dtype) and a.itemsize < 4 else a for a in args)
        return cast(function(*widened), dtype)

    code = compiler.compute(run, *arguments(call))
    return code if call.ty.dtype.lanes > 1 else lambda threads: _as_scalar(code(threads))


def _as_scalar(value: Value) -> Value:
    return value if value.taint is None else Value(value.data, value.taint.max(1, keepdims=True))


@operation("tirx.memaccess.checked_index")
def _checked_index(compiler: Compiler, call: ir.Call) -> Code:
    site = compiler.site
    index, length = map(compiler.value, call.args)

    def run(threads: Threads) -> Value:
        value = index(threads)
        given, end = np.broadcast_arrays(value.data, length(threads).data)
        for row, lane in np.argwhere((given < 0) | (given >= end)):
            what = f"index {given[row, lane]} is out of range for an axis of size {end[row, lane]}"
            raise fault("index", what, [threads.party(row, "looks it up", site)], "Correct the indices.")
        return value

    return run


@operation("prim.likely", "tirx.buffer_data", "tirx.tvm_thread_invariant", "tirx.ignore_loop_partition")
def _first_argument(compiler: Compiler, call: ir.Call) -> Code:
    return compiler.value(call.args[0])


@operation("tirx.assume", "tirx.cuda.nano_sleep", "tirx.prefetch", "tirx.cuda.printf")
@operation("tirx.memaccess.hold", "tirx.memaccess.prefetch_map", "tirx.cuda.wgmma_noop_barrier")
def _nothing(compiler: Compiler, call: ir.Call) -> Code:
    return lambda _: None


@operation("prim.if_then_else")
def _if_then_else(compiler: Compiler, call: ir.Call) -> Code:
    site = compiler.site
    test, then, orelse = map(compiler.value, call.args)

    def run(threads: Threads) -> Any:
        condition = test(threads)
        threads.require_defined(condition, "a branch", site)
        return either(threads, condition.data, then, orelse)

    return run


@operation("tirx.vectorlow", "tirx.vectorhigh", "tirx.vectorcombine", "tirx.memaccess.pack")
def _elements(compiler: Compiler, call: ir.Call) -> Code:
    parts = [compiler.value(arg) for arg in call.args]
    lanes = call.ty.dtype.lanes
    wanted = slice(-lanes, None) if label_of(call) == "tirx.vectorhigh" else slice(lanes)
    return lambda threads: side_by_side([part(threads) for part in parts]).map(lambda data: data[:, wanted])
