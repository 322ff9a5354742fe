"""Reads comparisons of indices."""

import tvm
from tvm import ir, tirx

from ...compute.axes import stride_of
from ...compute.computation import is_awkward
from ...ir.build import substitute
from ...ir.nodes import joined_by, nodes_in
from ..program import AXES, COLUMN, ROW, Map, Op, reads_in

_MONOTONIC = tirx.Add, tirx.Sub, tirx.Mul, tirx.Cast, tirx.Min, tirx.Max


def simplified(expr: ir.Expr, analyzer: tvm.sym.Analyzer | None = None) -> ir.Expr:
    return expr if is_awkward(expr) else (analyzer or tvm.sym.Analyzer()).simplify(expr)


def uses(exprs: object, *variables: ir.Var) -> bool:
    return not set(variables).isdisjoint(nodes_in(exprs, ir.Var))


def widened(expr: ir.Expr, dtype: str, values: dict[ir.Var, ir.Expr] | None = None) -> ir.Expr:
    """An index in another type, with the casts at its leaves, where they hide nothing from TVM's analyzer."""
    if isinstance(expr, ir.Var) and values and expr in values:
        return values[expr].astype(dtype)
    if isinstance(expr, tirx.Cast) and (str(expr.value.ty.dtype), str(expr.ty.dtype)) == ("int32", "int64"):
        return widened(expr.value, dtype, values)
    is_sum = isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul)
    is_other = isinstance(expr, tirx.FloorDiv | tirx.FloorMod | tirx.Min | tirx.Max)
    if is_sum or (is_other and (dtype == "int64" or expr.ty.dtype == "int32")):
        return type(expr)(widened(expr.a, dtype, values), widened(expr.b, dtype, values))
    if values and not reads_in(expr):
        expr = substitute(expr, {var: value.astype(var.ty.dtype) for var, value in values.items()})
    return expr.astype(dtype)


def margin(test: ir.Expr) -> ir.Expr | None:
    """For an inequality of indices, what is at least 0 just where it holds."""
    if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE) or test.a.ty.dtype not in (
        "int32",
        "int64",
    ):
        return None
    low, high = (test.a, test.b) if isinstance(test, tirx.LT | tirx.LE) else (test.b, test.a)
    return high - low - int(isinstance(test, tirx.LT | tirx.GT))


def column_slope(expr: ir.Expr) -> int | None:
    column = ir.Var("column", "int64")
    return stride_of(widened(expr, "int64", {COLUMN: column}), column)


def _is_monotonic(expr: ir.Expr, var: ir.Var) -> bool:
    if not uses(expr, var) or expr.same_as(var):
        return True
    if isinstance(expr, tirx.FloorDiv):
        return not uses(expr.b, var) and _is_monotonic(expr.a, var)
    if isinstance(expr, tirx.Cast):
        return expr.ty.dtype == "int64" and _is_monotonic(expr.value, var)
    if not isinstance(expr, _MONOTONIC) or (uses(expr.a, var) and uses(expr.b, var)):
        return False
    return _is_monotonic(expr.a, var) and _is_monotonic(expr.b, var)


def edge_margins(op: Op) -> list[ir.Expr]:
    """If the operation hides what lies past straight edges, as a causal mask does, each edge's margin.

    The corners of a tile then tell whether it hides anything.
    """
    value = op.args[0] if isinstance(op, Map) else None
    if not isinstance(value, tirx.Select) or reads_in([value.condition, value.false_value]):
        return []
    found = []
    for test in joined_by(tirx.And, value.condition):
        own = margin(test)
        if (
            own is None
            or not uses(own, *AXES)
            or not _is_monotonic(own, ROW)
            or column_slope(own) not in (-1, 0, 1)
        ):
            return []
        found.append(own)
    return found
