"""Spells out again, inside each `Let`, the common subexpressions that TVM has given names.

TVM does not look into a `Let` when it chooses where to define a name, but does use the name there. So the use
may come before the definition.
"""

from tvm import ir, tirx

from ...ir.build import mapped, sequence, without_variables
from ...ir.nodes import nodes_in
from ..context import Context


def spell_out_in_lets(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not nodes_in(func.body, tirx.Let):
        return func
    binds = (bind for bind in nodes_in(func.body, tirx.Bind) if ir.is_prim_expr(bind.var))
    arithmetic = sequence(bind for bind in binds if not nodes_in(bind.value, ir.TensorLoad, ir.Call))
    return mapped(func, (tirx.Let, lambda let: without_variables(let, arithmetic)))
