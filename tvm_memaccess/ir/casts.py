"""Hides from TVM the casts between integers that may wrap around.

TVM takes the range of a cast to be that of its operand, cut to the new type. So to TVM a uint8 that is cast
to int8 is never negative, and it simplifies comparisons and divisions accordingly.
"""

from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

from .arithmetic import function_of, wrapping_add
from .build import mapped
from .nodes import constant, nodes_in

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def may_wrap(cast: tirx.Cast) -> bool:
    """By its types alone."""
    new, old = str(cast.ty.dtype), str(cast.value.ty.dtype)
    return new in _INTEGERS and old in _INTEGERS and not np.can_cast(old, new)


def is_misjudged(cast: tirx.Cast, ranges: tvm.sym.Analyzer) -> bool:
    if not may_wrap(cast):
        return False
    new, old = str(cast.ty.dtype), str(cast.value.ty.dtype)
    if (old, new) == ("int64", "int32") and not _is_data(cast):  # A position is assumed to fit.
        return False
    limits, bound = np.iinfo(new), ranges.const_int_bound(cast.value)
    most = np.iinfo(old).max if bound.max_value == bound.POS_INF else bound.max_value
    return bool(bound.min_value < limits.min or limits.max < most)


def _is_data(expr: ir.Expr) -> bool:
    return bool(nodes_in(expr, ir.TensorLoad, ir.Call))


def _opaque(value: ir.Expr) -> ir.Expr:
    return wrapping_add(value, tirx.const(0, value.ty.dtype))


def hidden(cast: tirx.Cast) -> ir.Expr:
    """An operand that may become a constant is hidden too, since TVM raises for one that does not fit."""
    return _opaque(cast if _is_data(cast) else tirx.Cast(cast.ty.dtype, _opaque(cast.value)))


def revealed(expr: ir.Expr) -> ir.Expr:
    """What the expression hides, or else itself."""
    return expr.args[0] if function_of(expr) is wrapping_add and constant(expr.args[1]) == 0 else expr


def with_hidden_casts(node: Any, ranges: tvm.sym.Analyzer) -> Any:
    return mapped(node, (tirx.Cast, lambda cast: hidden(cast) if is_misjudged(cast, ranges) else cast))
