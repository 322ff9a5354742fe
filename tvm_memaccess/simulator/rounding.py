"""Floating-point arithmetic that rounds once, in any of PTX's modes.

Numbers are held as float64. A result that float64 cannot hold is rounded to odd, which keeps all that a later
rounding to a narrower format depends on.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

TO_INTEGER: dict[str, Callable[[Any], Any]] = {
    "rn": np.rint,
    "rna": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}
DIRECTED = ("rz", "rm", "rp")
TF32_SPARE_BITS = 13  # of a float32


def widened(data: Any) -> Any:
    return data.astype(np.float64)


def without_subnormals(x: Any, dtype: np.dtype[Any]) -> Any:
    return np.where(np.abs(x) < float(ml_dtypes.finfo(dtype).tiny), np.copysign(0.0, x), x)


def rounded(x: Any, dtype: np.dtype[Any], mode: str, spare_bits: int = 0, saturates: bool = False) -> Any:
    """Rounds to a value of `dtype` whose last `spare_bits` are zero. It is finite if it `saturates`."""
    if dtype == np.float64:
        return x
    limits = ml_dtypes.finfo(dtype)
    fraction = limits.nmant - spare_bits
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, limits.minexp) - fraction)
    result = TO_INTEGER[mode](x / step) * step
    last_step = 2.0 ** (limits.maxexp - 1 - fraction)
    largest = float(limits.max) // last_step * last_step
    is_inward = {"rz": True, "rm": x > 0, "rp": x < 0}.get(mode, False)
    beyond = np.where(is_inward & np.isfinite(x) | saturates, largest, np.inf)
    return np.where(np.abs(result) > largest, np.copysign(beyond, x), result)


def nearest_tf32(x: Any) -> Any:
    return narrowed(rounded(widened(x), x.dtype, "rn", TF32_SPARE_BITS), x.dtype)


def truncated_to_tf32(x: Any) -> Any:
    """What tensor cores make of a float32 operand. Any other is unchanged."""
    if x.dtype != np.float32:
        return x
    return (x.view(np.uint32) >> TF32_SPARE_BITS << TF32_SPARE_BITS).view(x.dtype)


def narrowed(x: Any, dtype: np.dtype[Any]) -> Any:
    """Numbers that `dtype` holds, in that type. Below 64 bits, a NaN gets all bits but the sign."""
    if dtype == np.float64:
        return x
    bits = x.astype(np.float32).astype(dtype).view(f"u{dtype.itemsize}")
    return np.where(np.isnan(x), np.iinfo(bits.dtype).max >> 1, bits).view(dtype)


def total(a: Any, b: Any, dtype: np.dtype[Any], mode: str) -> Any:
    """`a + b`, ready to be rounded to `dtype`."""
    near = -(-a - b) if mode == "rm" else a + b  # Only that mode gives -0 for x - x.
    if dtype == np.float64:
        return near
    part = near - a
    error = (a - (near - part)) + (b - part)
    must_move = (np.abs(error) > 0) & (near.view(np.int64) & 1 == 0)
    return np.where(must_move, np.nextafter(near, np.copysign(np.inf, error)), near)


def _fused_double(a: float, b: float, c: float) -> float:
    if not np.isfinite([a, b]).all() or a == 0 or b == 0:
        return a * b + c
    if not np.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return np.inf if exact > 0 else -np.inf


def arithmetic(name: str, dtype: np.dtype[Any], mode: str = "rn") -> Callable[..., Any]:
    """The function for add, sub, mul or fma, whose result is ready to be rounded to `dtype`."""
    if name == "fma" and dtype == np.float64:
        return np.vectorize(_fused_double, otypes=[np.float64])
    functions: dict[str, Callable[..., Any]] = {
        "add": lambda a, b: total(a, b, dtype, mode),
        "sub": lambda a, b: total(a, -b, dtype, mode),
        "mul": np.multiply,
        "fma": lambda a, b, c: total(a * b, c, dtype, mode),
    }
    return functions[name]
