"""Keeps TVM from simplifying 0 * x to 0 where x may be NaN or infinite.

A schedule that computes a padded or masked value where it is used puts its zero into a product. TVM folds
that product wherever it knows the condition, which it never could in the source.
"""

from __future__ import annotations

from typing import Any

from tvm import ir, tirx

from ...ir.build import mapped, mutated
from ...ir.nodes import name_of
from ..context import Context


def hide_zero_factors(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def product(node: tirx.Mul | tirx.Div, _: Any) -> ir.Expr:
        return mapped(node, ((tirx.Select, ir.Call), _with_hidden_zeros))

    return mutated(func, ((tirx.Mul, tirx.Div), product)) if context.is_automatic else func


def _with_hidden_zeros(choice: Any) -> ir.Expr:
    if isinstance(choice, tirx.Select):
        return tirx.Select(choice.condition, _hidden(choice.true_value), _hidden(choice.false_value))
    if name_of(choice) == "prim.if_then_else":
        return ir.Call(choice.op, list(map(_hidden, choice.args)), ret_ty=choice.ty)
    return choice


def _hidden(arm: ir.Expr) -> ir.Expr:
    if not isinstance(arm, tirx.FloatImm) or arm.value:
        return arm
    return tirx.reinterpret("float32", tirx.const(0, "uint32")).astype(arm.ty.dtype)
