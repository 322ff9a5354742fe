"""Uses of a float literal for which TVM writes CUDA that does not compile, or has another value."""

import math

import numpy as np
from tvm import ir, tirx

from ...ir.build import mapped
from ...ir.nodes import is_kernel, name_of
from ..context import Context

DOUBLE_OF_BITS = "__longlong_as_double"


def fold_literal_bits(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """TVM would take the literal's address. It needs the bits where a GPU lacks bfloat16."""

    def folded(call: ir.Call) -> ir.Expr:
        if name_of(call) != "tirx.reinterpret" or not isinstance(literal := call.args[0], tirx.FloatImm):
            return call
        if "int" not in (dtype := str(call.ty.dtype)) or call.ty.dtype.lanes > 1:
            return call
        return tirx.const(np.array(literal.value, str(literal.ty.dtype)).view(dtype).item(), dtype)

    return mapped(func, (ir.Call, folded))


def widen_infinities(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """TVM spells an infinity or a NaN of bfloat16 or fp8 as `inff` or `nanf`, so we give the bits."""

    def widened(literal: tirx.FloatImm) -> ir.Expr:
        dtype = str(literal.ty.dtype)
        if math.isfinite(literal.value) or not dtype.startswith(("bfloat16", "float8")):
            return literal
        bits = tirx.const(np.float32(literal.value).view("uint32").item(), "uint32")
        return tirx.Cast(dtype, tirx.call_pure_extern("float32", "__uint_as_float", bits))

    return mapped(func, (tirx.FloatImm, widened))


def exact_doubles(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """TVM spells a float64 with 15 decimal places, which makes 1e-20 zero, so we give the bits."""

    def exact(literal: tirx.FloatImm) -> ir.Expr:
        value = literal.value
        if literal.ty.dtype != "float64" or not math.isfinite(value) or float(f"{value:.15f}") == value:
            return literal
        bits = tirx.const(np.float64(value).view("int64").item(), "int64")
        return tirx.call_pure_extern("float64", DOUBLE_OF_BITS, bits)

    return mapped(func, (tirx.FloatImm, exact)) if is_kernel(func) else func
