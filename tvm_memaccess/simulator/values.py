"""What an expression gives in many threads at once, and its arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx

from .faults import unsupported

_TYPES = {
    str(np.dtype(kind)): np.dtype(kind)
    for kind in (
        *(f"{name}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)),
        *("bool", "float16", "float32", "float64"),
        *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    )
}


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """The NumPy type of one element."""
    name = str(dtype.with_lanes(1))
    if name not in _TYPES:
        raise unsupported(f"the type {name}")
    return _TYPES[name]


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iub"


def flushed(data: Any) -> Any:
    """Replaces each subnormal float32 by a zero of the same sign."""
    if data.dtype != np.float32:
        return data
    return np.where(np.abs(data) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), data), data)


def flushing(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as an instruction with .ftz computes it."""
    return lambda *args: flushed(function(*map(flushed, args)))


class Value:
    """The value of an expression in some threads.

    Attributes:
        data: An array of shape (threads, vector elements). An axis of length 1 is broadcast.
        taint: None if all is defined. Otherwise a nonzero entry says where an undefined element came from.
    """

    __slots__ = ("data", "taint")

    def __init__(self, data: Any, taint: Any = None) -> None:
        self.data, self.taint = data, taint

    def map(self, move: Callable[[Any], Any]) -> Value:
        """Rearranges the elements, and their taints in the same way."""
        taint = None if self.taint is None else move(np.broadcast_to(self.taint, self.data.shape))
        return Value(move(self.data), taint)

    def take(self, rows: Any) -> Value:
        return self if len(self.data) == 1 else self.map(lambda array: array[rows])

    def spread(self, count: int) -> Value:
        """The value with a row for each of `count` threads."""
        if len(self.data) == count:
            return self
        return self.map(lambda array: np.repeat(array, count, 0))

    def put(self, rows: Any, into: Value | None, count: int) -> Value:
        """A copy of `into`, a value of `count` threads, with these rows replaced."""
        data = np.zeros((count, self.data.shape[1]), self.data.dtype)
        taint = None
        if self.taint is not None or (into and into.taint is not None):
            taint = np.zeros(data.shape, np.int64)
        for where, part in ((slice(None), into), (rows, self)):
            if part:
                data[where] = part.data
                if taint is not None:
                    taint[where] = 0 if part.taint is None else part.taint
        return Value(data, taint)

    def reinterpreted(self, dtype: np.dtype[Any]) -> Value:
        data = np.ascontiguousarray(self.data).view(dtype)
        if self.taint is None:
            return Value(data)
        by_byte = np.repeat(np.broadcast_to(self.taint, self.data.shape), self.data.itemsize, 1)
        return Value(data, by_byte.reshape(*data.shape, -1).max(2))


def constant(number: Any, dtype: Any) -> Value:
    return Value(np.array([[number]]).astype(dtype))


def computed(function: Callable[..., Any], *args: Value) -> Value:
    """Applies a NumPy function. An element of the result is undefined if that of any argument is."""
    taints = [arg.taint for arg in args if arg.taint is not None]
    taint = functools.reduce(np.maximum, taints) if taints else None
    return Value(function(*(arg.data for arg in args)), taint)


def side_by_side(parts: list[Value]) -> Value:
    rows = max(len(part.data) for part in parts)
    parts = [part.spread(rows) for part in parts]
    data = np.concatenate([part.data for part in parts], 1)
    if all(part.taint is None for part in parts):
        return Value(data)
    taints = (np.broadcast_to(0 if p.taint is None else p.taint, p.data.shape) for p in parts)
    return Value(data, np.concatenate(list(taints), 1))


def selected(condition: Value, then: Value, orelse: Value) -> Value:
    """Chooses between two values. The one that is not chosen may be undefined."""
    data = np.where(condition.data, then.data, orelse.data)
    if condition.taint is None and then.taint is None and orelse.taint is None:
        return Value(data)
    doubt, a, b = (0 if value.taint is None else value.taint for value in (condition, then, orelse))
    return Value(data, np.maximum(doubt, np.where(condition.data, a, b)).astype(np.int64))


def cast(data: Any, dtype: np.dtype[Any]) -> Any:
    """Converts as CUDA does: floats saturate on their way to integers and to fp8."""
    if is_float(data.dtype) and dtype.kind in "iu":
        limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
        wide = np.nan_to_num(data.astype(np.float64))
        whole = np.maximum(wide, limits.min).astype(limits.dtype)
        return np.where(wide >= limits.max, limits.max, whole).astype(dtype)
    if is_float(dtype) and dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        data = np.clip(data.astype(np.float32), -largest, largest)
    elif is_float(data.dtype) and data.dtype.itemsize < 4:
        data = data.astype(np.float32)
    return data.astype(dtype, copy=False)


def _truncated(a: Any, b: Any) -> Any:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def maximum(a: Any, b: Any) -> Any:
    """CUDA's passes over a NaN, and puts +0 above -0."""
    return np.where((a == 0) & (b == 0), a + b, np.fmax(a, b)) if is_float(a.dtype) else np.maximum(a, b)


def minimum(a: Any, b: Any) -> Any:
    return -maximum(-a, -b) if is_float(a.dtype) else np.minimum(a, b)


ARITHMETIC: dict[type, Callable[..., Any]] = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.Div: _truncated,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.remainder,
    tirx.Min: minimum,
    tirx.Max: maximum,
    tirx.BitwiseAnd: np.bitwise_and,
    tirx.BitwiseOr: np.bitwise_or,
    tirx.BitwiseXor: np.bitwise_xor,
    tirx.BitwiseNot: np.invert,
    tirx.LShift: lambda a, b: a << b.astype(a.dtype),
    tirx.RShift: lambda a, b: a >> b.astype(a.dtype),
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.Not: np.logical_not,
}
