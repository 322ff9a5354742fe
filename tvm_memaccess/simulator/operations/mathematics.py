"""Functions of values alone, and choices between values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir

from ..compiler import Code, Compiler, arguments, either, label_of, operation
from ..threads import Threads
from ..values import Value, cast, is_float, numpy_type, side_by_side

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


def _bits(x: Any) -> Any:
    """The bits of each element along a new last axis, lowest first."""
    return np.unpackbits(np.ascontiguousarray(x)[..., None].view(np.uint8), axis=-1, bitorder="little")


def _dot_of_bytes(a: Any, b: Any, total: Any) -> Any:
    a, b = (np.ascontiguousarray(x).view("u1" if x.dtype.kind == "u" else "i1").astype("i4") for x in (a, b))
    return total + (a * b).sum(1, keepdims=True)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"{space}.{name}": f for name, f in _FLOAT_FUNCTIONS.items() for space in ("tirx", "prim")},
    **dict.fromkeys(("tirx.popcount", "tirx.ctpop"), lambda x: _bits(x).sum(-1)),
    "tirx.dp4a": _dot_of_bytes,
    "__dp4a": _dot_of_bytes,
    "prim.clz": lambda x: (_bits(x)[..., ::-1].cumsum(-1) == 0).sum(-1),
    "tirx.cuda.ffs_u32": lambda x: (_bits(x).argmax(-1) + 1) * (x != 0),
}


@operation(*_FUNCTIONS)
def _function(compiler: Compiler, call: ir.Call) -> Code:
    function, dtype = _FUNCTIONS[label_of(call)], numpy_type(call.ty.dtype)

    def run(*args: Any) -> Any:
        widened = (a.astype(np.float32) if is_float(a.dtype) and a.itemsize < 4 else a for a in args)
        return cast(function(*widened), dtype)

    code = compiler.apply(run, *arguments(call))
    return code if call.ty.dtype.lanes > 1 else lambda threads: _as_scalar(code(threads))


def _as_scalar(value: Value) -> Value:
    return value if value.taint is None else Value(value.data, value.taint.max(1, keepdims=True))


@operation("prim.likely", "tirx.tvm_thread_invariant", "tirx.ignore_loop_partition")
def _unchanged(compiler: Compiler, call: ir.Call) -> Code:
    return compiler.value(call.args[0])


@operation("tirx.assume", "tirx.cuda.nano_sleep", "tirx.prefetch", "tirx.cuda.printf")
def _nothing(compiler: Compiler, call: ir.Call) -> Code:
    return lambda _: None


@operation("prim.if_then_else")
def _if_then_else(compiler: Compiler, call: ir.Call) -> Code:
    site, (test, then, orelse) = compiler.site, map(compiler.value, call.args)

    def run(threads: Threads) -> Any:
        condition = test(threads)
        threads.require_defined(condition, "a branch", site)
        return either(threads, condition.data, then, orelse)

    return run


@operation("tirx.vectorlow", "tirx.vectorhigh", "tirx.vectorcombine", "tirx.memaccess.pack")
def _elements(compiler: Compiler, call: ir.Call) -> Code:
    parts, lanes = [compiler.value(arg) for arg in call.args], call.ty.dtype.lanes
    wanted = slice(-lanes, None) if label_of(call) == "tirx.vectorhigh" else slice(lanes)
    return lambda threads: side_by_side([part(threads) for part in parts]).map(lambda data: data[:, wanted])
