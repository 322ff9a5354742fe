"""Evaluates a formula's indices and conditions at a few runs of adjacent points. Only heuristics use it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx

from ..ir.ops.definition import PREFIX

RUNS, RUN = 12, 512  # how many runs there are, and the points in each

_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples fall evenly, and in step with no axis.
_LOOKED_UP = 1 << 16  # a bound on the integers that are assumed to be in memory


def _quotient(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else a // b


_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.Div: _quotient,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}
_CALLS: dict[str, Callable[..., Any]] = {
    "if_then_else": np.where,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.round,
    "nearbyint": np.round,
    "fabs": np.abs,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "divide": np.divide,
    "wrapping_add": np.add,
    "wrapping_subtract": np.subtract,
    "wrapping_multiply": np.multiply,
    "checked_index": np.mod,
}


def sample_points(extents: Mapping[ir.Var, int]) -> dict[ir.Var, Any]:
    """For each axis, an array of `RUNS` by `RUN` values. Fewer points than that are repeated."""
    total = min(math.prod(extents.values()), 1 << 60)
    starts = [int(run * _GOLDEN % 1 * total) // RUN * RUN for run in range(RUNS)]
    flat = (np.array(starts)[:, None] + np.arange(RUN)) % total
    points = {}
    for var, extent in reversed(list(extents.items())):
        flat, points[var] = np.divmod(flat, extent)
    return points


def looked_up(index: Any) -> Any:
    """Stands for the data at these indices: equal where they are, and else scattered."""
    return (index + 1) * 2654435761 % 4294967291 % _LOOKED_UP


def operands_of(node: ir.Expr) -> list[ir.Expr]:
    kind = type(node)
    if kind in _BINARY:
        return [node.a, node.b]
    if kind is tirx.Cast:
        return [node.value]
    if kind is tirx.Select:
        return [node.condition, node.true_value, node.false_value]
    if kind is ir.TensorLoad:
        return list(node.indices)
    if kind is ir.Call:
        return list(node.args)
    return [getattr(node, name) for name in ("a", "b") if hasattr(node, name)]


def short_name(call: ir.Call) -> str:
    return str(call.op.name).removeprefix(PREFIX).rpartition(".")[2]


def applied(node: ir.Expr, operands: Sequence[Any]) -> Any:
    """The node's values, given its operands'. Of an operation that it does not know, the first operand's."""
    kind = type(node)
    with np.errstate(all="ignore"):
        if kind in _BINARY:
            return _BINARY[kind](*operands)
        if kind is tirx.Cast:
            return operands[0].astype("float64" if "float" in str(node.ty) else "int64")
        if kind is tirx.Select:
            return np.where(*operands)
        if kind is tirx.Not:
            return np.logical_not(*operands)
        if kind is ir.Call and short_name(node) in _CALLS:
            return _CALLS[short_name(node)](*operands)
    return operands[0] if operands else np.array(0)
