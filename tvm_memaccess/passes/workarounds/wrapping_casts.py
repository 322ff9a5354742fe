"""Keeps TVM from simplifying what follows a cast between integers that wraps around.

`ir/casts.py` describes the fault. A hidden cast cannot be vectorised, so one is hidden only where TVM would
use its range.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ...ir.build import mutated
from ...ir.casts import hidden, is_misjudged, may_wrap
from ...ir.nodes import attributes_in, nodes_in
from ..context import Context

_COMPARISONS = tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE, tirx.Min, tirx.Max
_DIVISIONS = tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod


def hide_wrapping_casts(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    operands = [node.value for node in nodes_in(func.body, tirx.Bind, tirx.Let)]
    operands += (
        side for node in nodes_in(func.body, *_COMPARISONS, *_DIVISIONS) for side in (node.a, node.b)
    )
    casts = nodes_in([x for x in operands if ir.is_prim_expr(x) and "int" in x.ty.dtype], tirx.Cast)
    if not (used := {tvm_ffi.structural_hash(cast) for cast in casts if may_wrap(cast)}):
        return func
    ranges = _ranges(func.body)

    def visit(cast: tirx.Cast, mutator: Any) -> ir.Expr:
        is_used = tvm_ffi.structural_hash(cast) in used
        cast = mutator.default_mutate(cast)
        return hidden(cast) if is_used and is_misjudged(cast, ranges) else cast

    return mutated(func, (tirx.Cast, visit))


def _ranges(body: tirx.Stmt) -> tvm.sym.Analyzer:
    """Knows the ranges of loops, of threads, of blocks' axes, and of the integers made from those."""
    ranges = tvm.sym.Analyzer()
    known = [(x.node.var, ir.Range(x.value)) for x in attributes_in(body, "thread_extent")]
    known += ((x.loop_var, ir.Range.from_min_extent(x.min, x.extent)) for x in nodes_in(body, tirx.For)[::-1])
    known += ((x.var, x.dom) for block in nodes_in(body, s_tir.SBlock) for x in block.iter_vars)
    for var, values in known:
        ranges.bind(var, values, allow_override=True)
    for step in nodes_in(body, tirx.Bind):
        if ir.is_prim_expr(step.value) and step.value.ty.dtype in ("int32", "int64"):
            ranges.update(step.var, ranges.const_int_bound(step.value), override=True)
    return ranges
