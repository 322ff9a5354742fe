"""The C++ types and literals of TVM's values."""

import math
from typing import Any

import numpy as np
from tvm import ir, tirx

from .code import Unwritable

_SCALARS = {
    "bool": "bool",
    "int32": "int",
    "uint32": "unsigned",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 64)},
    "int128": "__int128_t",
    "uint128": "__uint128_t",
    "float16": "half",
    "bfloat16": "nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
}
# The vectors for which TVM too has one of CUDA's own types.
_VECTORS = {
    **{
        f"{dtype}x{n}": f"{name}{n}"
        for dtype, name in [("float32", "float"), ("int32", "int"), ("uint32", "uint")]
        for n in (2, 3, 4)
    },
    **{f"{sign}int16x{n}": f"{sign}short{n}" for sign in ("", "u") for n in (2, 4)},
    **{f"{sign}int64x2": f"{sign}longlong2" for sign in ("", "u")},
    **{"int8x4": "int", "int8x8": "int2", "int8x16": "int4", "int16x8": "int4"},
    **{"float16x2": "half2", "bfloat16x2": "nv_bfloat162", "float64x2": "double2"},
}
_BY_BYTES = {2: "uint16_t", 4: "unsigned", 8: "uint2", 16: "uint4", 32: "ulonglong4_16a"}
SMALL_INTEGERS = ("int8", "uint8", "int16", "uint16")


def c_type(dtype: Any) -> str:
    name = _SCALARS.get(str(dtype)) or _VECTORS.get(str(dtype))
    if not name and dtype.lanes > 1 and dtype.bits % 8 == 0:
        name = _BY_BYTES.get(dtype.itemsize)
    if not name:
        raise Unwritable(f"it has values of type {dtype}")
    return name


def element_name(dtype: Any) -> str:
    """The type that a launcher's pointer points to. Elements of under a byte have none."""
    return _SCALARS.get(str(dtype.with_lanes(1)), "void")


def pointer_type(ty: ir.PointerType) -> str:
    element = ty.element_type
    if isinstance(element, tirx.TensorMapType):
        return "const CUtensorMap*"
    is_typed = isinstance(element, ir.PrimType) and str(element.dtype) not in ("", "void")
    return f"{c_type(element.dtype.with_lanes(1)) if is_typed else 'void'}*"


def float_literal(value: float, dtype: Any) -> str:
    """The shortest spelling of the value."""
    is_double = dtype == "float64"
    with np.errstate(over="ignore"):
        number = np.float64(value) if is_double else np.float32(value)
    if math.isnan(number):
        text = "CUDART_NAN" if is_double else "CUDART_NAN_F"
    elif math.isinf(number):
        text = ("-" if number < 0 else "") + ("CUDART_INF" if is_double else "INFINITY")
    else:
        text = str(number).replace("e-0", "e-").replace("e+0", "e").replace("e+", "e") + (
            "" if is_double else "f"
        )
    return text if is_double or dtype == "float32" else f"{c_type(dtype)}({text})"


def integer_literal(value: int, dtype: Any) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if dtype == "int32":
        return f"⟨={value}⟩" if value > -(1 << 31) else "INT32_MIN"
    if dtype == "int64":
        return f"int64_t(⟨={value}⟩)" if value > -(1 << 63) else "INT64_MIN"
    digits = str(value) if value < 1 << 16 else hex(value)
    return f"{digits}u" if dtype == "uint32" else f"{c_type(dtype)}({digits})"
