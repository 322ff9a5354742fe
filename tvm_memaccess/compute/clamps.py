"""Keeps a clamped value in a register. A clamp compares it and chooses it, which would double its code."""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..ir.build import in_register, mutated, unless_lazy
from ..ir.nodes import COMPARISONS


def with_clamps_in_steps(expr: ir.Expr, stmts: list[tirx.Stmt]) -> ir.Expr:
    """Moves each value that a Select compares and chooses to a register. CUDA then needs no branch."""

    def on_select(select: tirx.Select, _: Any) -> ir.Expr:
        compared = _compared(select.condition)
        for arm in select.true_value, select.false_value:
            is_computed = "float" in str(arm.ty) and not isinstance(arm, tirx.FloatImm | ir.TensorLoad)
            if is_computed and any(tvm_ffi.structural_equal(arm, side) for side in compared):
                register = in_register("compared", with_clamps_in_steps(arm, stmts), stmts)
                return _replaced(select, arm, register)
        return select

    return mutated(expr, [(tirx.Select, on_select), ((ir.Call, tirx.And, tirx.Or), unless_lazy)])


def _compared(test: ir.Expr) -> list[ir.Expr]:
    if isinstance(test, tirx.Cast):
        return _compared(test.value)
    if not isinstance(test, COMPARISONS):
        return []
    return [test.a, *_compared(test.a), test.b, *_compared(test.b)]


def _replaced(expr: ir.Expr, old: ir.Expr, new: ir.Expr) -> ir.Expr:
    def swap(node: ir.Expr, mutator: Any) -> ir.Expr:
        return new if tvm_ffi.structural_equal(node, old) else mutator.default_mutate(node)

    return mutated(expr, (type(old), swap))
