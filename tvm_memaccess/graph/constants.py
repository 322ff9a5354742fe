"""Legalizes the operators whose constant operand TVM would fold wrongly, or fail on.

It takes `0 * x` and `0 / x` for 0 even where they are NaN, refuses `x / 0`, and cannot fill with infinity.
It also leaves a number that `where` chooses in global memory, to be loaded in a branch.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
from tvm import ir, relax, te, tirx, topi

from ..ir.nodes import name_of, nodes_in
from .elements import is_ours, shape_of

_BY_ZERO = {"relax.multiply": topi.multiply, "relax.divide": topi.divide}
_FILLS = "relax.full", "relax.full_like"


def with_special_values_kept(mod: tvm.IRModule) -> tvm.IRModule:
    legalizer = _Legalizer(mod)
    for name, func in mod.functions_items():
        if is_ours(func) and any(map(_is_special, nodes_in(func.body, ir.Call))):
            legalizer.builder_.update_func(name, legalizer.visit_expr(func))
    return legalizer.builder_.get()


def _float_in(operand: Any) -> float | None:
    is_scalar = isinstance(operand, ir.GenericConst) and getattr(operand.ty, "ndim", None) == 0
    return float(operand.value.numpy()) if is_scalar and "float" in operand.ty.dtype.dtype else None


def _is_special(call: ir.Call) -> bool:
    if name_of(call) in _BY_ZERO:
        return 0 in map(_float_in, call.args) and None not in map(shape_of, call.args)
    if name_of(call) == "relax.where":
        return any(_float_in(x) is not None for x in call.args) and None not in map(shape_of, call.args)
    is_fill = name_of(call) in _FILLS and shape_of(call) is not None
    return is_fill and not math.isfinite(_float_in(call.args[1]) or 0)


def _where(test: te.Tensor, *arms: Any) -> te.Tensor:
    tensors = (x if isinstance(x, te.Tensor) else te.compute((), lambda: x, "number") for x in arms)  # noqa: B023
    return topi.where(test, *tensors)


@relax.expr_functor.mutator
class _Legalizer(relax.PyExprMutator):
    def visit_call_(self, old: ir.Call) -> ir.Expr:
        call, name = self.visit_expr_post_order(old), name_of(old)
        if not _is_special(old):
            return call
        if name in _BY_ZERO:  # As a tensor, the zero is not folded.
            return self.builder_.call_te(_BY_ZERO[name], *call.args)
        if name == "relax.where":
            arms = (
                x if (n := _float_in(x)) is None else tirx.const(n, x.ty.dtype.dtype) for x in call.args[1:]
            )
            return self.builder_.call_te(_where, call.args[0], *arms)
        return self.builder_.call_te(topi.full, shape_of(old), old.ty.dtype.dtype, _float_in(call.args[1]))
