"""ATen's arithmetic on single numbers, as TensorIR.

Nodes are made by their constructors, since TVM's own operators fold `x * 0` and refuse `x / 0`.
"""

import math

import ml_dtypes  # noqa: F401  # It gives NumPy the narrow floats.
import numpy as np
import torch
from tvm import ir, tirx

from ..ir import arithmetic
from ..ir.nodes import FP8, HALVES, constant, loads_in

COMPUTED_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", *HALVES, "float32", "float64")

Number = bool | int | float
_SMALL = 1 << 31


class Unsupported(Exception):
    """The operator has no translation for these arguments. The message says why."""


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_of(x: ir.Expr) -> str:
    return str(x.ty.dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def widened(dtype: str) -> str:
    """The type in which ATen computes with this one."""
    return "float32" if dtype in (*HALVES, *FP8) else dtype


def index(x: ir.Expr | Number) -> ir.Expr:
    return cast(x, "int64")


def number(value: Number, dtype: str) -> ir.Expr:
    """The constant, rounded or wrapped around as a cast to that type does."""
    if isinstance(value, complex):
        raise Unsupported("it takes a complex number")
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return tirx.FloatImm(dtype, float(np.float64(value).astype(dtype)))
    if dtype == "bool":
        return tirx.const(bool(value))
    limits = np.iinfo(dtype)
    whole = int(value) if math.isfinite(value) else 0
    return tirx.IntImm(dtype, (whole - limits.min) % (1 << limits.bits) + limits.min)


def cast(x: ir.Expr | Number, dtype: str) -> ir.Expr:
    if not isinstance(x, ir.Expr):
        return number(x, dtype)
    if (old := type_of(x)) == dtype:
        return x
    if isinstance(x, tirx.IntImm | tirx.FloatImm):
        return number(x.value, dtype)
    if "float32" not in (old, dtype) and (widened(old) != old or widened(dtype) != dtype):
        return cast(cast(x, "float32"), dtype)
    if dtype == "bool":
        return tirx.NE(x, number(0, old))
    if is_float(old) and dtype in ("uint8", "int8", "int16"):  # ATen wraps these, where CUDA would saturate.
        return tirx.Cast(dtype, tirx.Cast("int64", x))
    return tirx.Cast(dtype, x)


def like(x: ir.Expr, other: ir.Expr | Number) -> ir.Expr:
    return cast(other, type_of(x))


def least(dtype: str) -> ir.Expr:
    return number(-math.inf if is_float(dtype) else np.iinfo(dtype).min, dtype)


def largest(dtype: str) -> ir.Expr:
    return number(math.inf if is_float(dtype) else np.iinfo(dtype).max, dtype)


def _may_wrap(a: ir.Expr, b: ir.Expr) -> bool:
    """Whether integers may overflow. Sums and products of positions cannot, so TVM may simplify them."""
    is_large = any(abs(constant(x) or 0) >= _SMALL for x in (a, b))
    return not is_float(type_of(a)) and (type_of(a) != "int64" or is_large or bool(loads_in([a, b])))


def add(a: ir.Expr, b: ir.Expr | Number) -> ir.Expr:
    b = like(a, b)
    if type_of(a) == "bool":
        return tirx.Or(a, b)
    return arithmetic.wrapping_add(a, b) if _may_wrap(a, b) else tirx.Add(a, b)


def subtract(a: ir.Expr, b: ir.Expr | Number) -> ir.Expr:
    b = like(a, b)
    return arithmetic.wrapping_subtract(a, b) if _may_wrap(a, b) else tirx.Sub(a, b)


def multiply(a: ir.Expr, b: ir.Expr | Number) -> ir.Expr:
    b = like(a, b)
    if type_of(a) == "bool":
        return tirx.And(a, b)
    return arithmetic.wrapping_multiply(a, b) if _may_wrap(a, b) else tirx.Mul(a, b)


def scaled(a: ir.Expr, factor: ir.Expr | Number) -> ir.Expr:
    return a if isinstance(factor, Number) and factor == 1 else multiply(a, factor)


def divide(a: ir.Expr, b: ir.Expr | Number) -> ir.Expr:
    """Divides floats. In float32 the result is within two units of the last place."""
    b = like(a, b)
    if isinstance(b, tirx.FloatImm) and not b.value:  # On meeting that quotient, TVM may end the process.
        return multiply(a, math.copysign(math.inf, b.value))
    return tirx.Div(a, b)


def maximum(a: ir.Expr, b: ir.Expr | Number) -> ir.Expr:
    b = like(a, b)
    if type_of(a) == "bool":
        return tirx.Or(a, b)
    return arithmetic.maximum(a, b) if is_float(type_of(a)) else tirx.Max(a, b)


def minimum(a: ir.Expr, b: ir.Expr | Number) -> ir.Expr:
    b = like(a, b)
    if type_of(a) == "bool":
        return tirx.And(a, b)
    return arithmetic.minimum(a, b) if is_float(type_of(a)) else tirx.Min(a, b)


def is_nan(x: ir.Expr) -> ir.Expr:
    return tirx.isnan(cast(x, widened(type_of(x)))) if is_float(type_of(x)) else tirx.const(False)


def absolute(x: ir.Expr) -> ir.Expr:
    if is_float(type_of(x)):
        return tirx.abs(x)
    if type_of(x) in ("bool", "uint8"):
        return x
    return tirx.Max(x, subtract(like(x, 0), x))


def select(test: ir.Expr, a: ir.Expr, b: ir.Expr | Number) -> ir.Expr:
    return tirx.Select(test, a, like(a, b))
