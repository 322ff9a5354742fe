"""Puts back an unsigned value that TVM's elimination of common subexpressions has bound to a variable.

TVM may write `-i % 8` as `-(i % -8)`. The range that it finds for such a remainder has the wrong sign, and it
raises when it casts a variable's negative bound to an unsigned type.
"""

from tvm import ir, tirx

from ...ir.build import FLATTEN, mapped, sequence
from ...ir.nodes import constant, nodes_in
from ..context import Context


def inline_unsigned(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    values: dict[ir.Var, ir.Expr] = {}

    def bind(stmt: tirx.Bind) -> tirx.Stmt:
        if not _is_at_risk(stmt.value):
            return stmt
        values[stmt.var] = stmt.value
        return sequence([])

    if not any(_is_at_risk(stmt.value) for stmt in nodes_in(func.body, tirx.Bind)):
        return func
    return mapped(func, [(tirx.Bind, bind), (ir.Var, lambda var: values.get(var, var)), FLATTEN])


def _is_at_risk(value: ir.Expr) -> bool:
    """Whether it is arithmetic alone, with a remainder by a negative number inside an unsigned cast."""
    casts = [cast for cast in nodes_in(value, tirx.Cast) if cast.ty.dtype.startswith("uint")]
    is_negative = any((constant(remainder.b) or 0) < 0 for remainder in nodes_in(casts, tirx.FloorMod))
    return is_negative and not nodes_in(value, ir.TensorLoad, ir.Call)
