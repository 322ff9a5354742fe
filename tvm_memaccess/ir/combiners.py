"""Builds reductions across threads, and tells which give the same bits in another order."""

from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from .foreign_calls import ALLREDUCE

_EXTREMA = tirx.Max, tirx.Min  # A GPU's skip a NaN, and put -0 below +0.
COMMUTATIVE = (
    *_EXTREMA,
    tirx.Add,
    tirx.Mul,
    tirx.And,
    tirx.Or,
    tirx.BitwiseAnd,
    tirx.BitwiseOr,
    tirx.BitwiseXor,
)


def allreduce(
    combiner: Any, values: Sequence[ir.Expr], results: Sequence[ir.Expr], axis: ir.Var
) -> tirx.Stmt:
    """TVM's reduction across the threads along one axis."""
    args = [tirx.const(len(values), "uint32"), *values, tirx.const(True), *results, axis]
    call = ir.Call(ALLREDUCE, args, ret_ty="void")
    return tirx.AttrStmt(combiner, "reduce_scope", tirx.const(0), tirx.Evaluate(call))


def is_associative(operation: ir.Expr) -> bool:
    """Whether one of the `COMMUTATIVE` operations is exact in any grouping, as a sum of floats is not."""
    return isinstance(operation, _EXTREMA) or "float" not in operation.ty.dtype


def commutes(combiner: Any) -> bool:
    return all(
        isinstance(result, COMMUTATIVE) and {result.a, result.b} == {left, right}
        for result, left, right in zip(combiner.result, combiner.lhs, combiner.rhs, strict=True)
    )


def is_exact(combiner: Any) -> bool:
    """Whether a reduction has the same bits in any order."""
    return commutes(combiner) and all(map(is_associative, combiner.result))
