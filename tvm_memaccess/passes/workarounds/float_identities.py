"""Keeps TVM from applying to floats the identities that hold only for real numbers.

| TVM simplifies                                      | wrong for                | so we write      |
|-----------------------------------------------------|--------------------------|------------------|
| `x - x`, `(x + y) - x`, `select(c, x, y) - x`       | infinity, a rounded sum  | `a + b * -1`     |
| `x * 0`, `0 / x`, and `x / 0`, on which it raises   | infinity, NaN, zero      | an opaque zero   |
| `x == x`, `x != x`                                  | NaN                      | `b * -1 * -1`    |
| `not x < y`, `x < y or y <= x`, `x < y or y < x`    | NaN                      | `a != False`     |
| `y <= x`, of variables, in the `else` of `x < y`    | NaN                      | `a != False`     |
| `x + 0`                                             | a negative zero          | an opaque zero   |
| a cast of a constant, which it does not round       | narrow types             | the rounded one  |

Fusing brings such terms together, and more appear once TVM knows an index or a condition. TVM simplifies
again after our last pass, so what we write stays in the CUDA.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  # It gives NumPy the narrow floats.
import numpy as np
from tvm import ir, tirx

from ...ir.build import mapped
from ...ir.nodes import element_type, name_of, nodes_in
from ..context import Context

_ORDERS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
_BINARY = (*_ARITHMETIC, *_ORDERS, tirx.Min, tirx.Max, tirx.EQ, tirx.NE, tirx.And, tirx.Or)
_LITERALS = (tirx.IntImm, tirx.FloatImm)
_COMPOUND = (*_BINARY, tirx.Not, tirx.Cast, tirx.Broadcast, tirx.Select, ir.Call)


class _Needs(enum.IntEnum):
    """What TVM must know to fold a value to a constant."""

    NOTHING = 0
    SIZES = 1
    POSITION = 2  # an index or a condition, which it may learn
    DATA = 3


class _Value(NamedTuple):
    """What a node's parent needs to know of it, so that no node is visited twice.

    Attributes:
        form: A hash that ignores the indices of loads, which may be equal once simplified.
        leaves: A bit for each buffer, float variable and non-zero float in it.
        summands: Their forms, if it is a sum.
        may_change: Whether TVM may simplify it to another form.
        orders: Whether it is a condition on the order of floats.
        loads: Whether it has a load. TVM draws no conclusions from a condition that has one.
        nonzero: An equal value that TVM cannot fold to zero, if it might fold this one.
    """

    form: int
    leaves: int
    needs: _Needs
    summands: tuple[int, ...] = ()
    may_change: bool = False
    orders: bool = False
    loads: bool = False
    nonzero: ir.Expr | None = None

    def may_cancel(self, other: _Value) -> bool:
        if (self.may_change or other.may_change) and self.leaves & other.leaves:
            return True
        return self.form in (other.form, *other.summands) or other.form in self.summands


def block_float_identities(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    sizes = set(nodes_in([p.shape if tirx.is_buffer_var(p) else p for p in func.params], ir.Var))
    known: dict[ir.Expr, _Value] = {}
    bits: dict[Any, int] = {}

    def leaf(name: Any, needs: _Needs) -> _Value:
        return _Value(hash(name), 1 << bits.setdefault(name, len(bits)), needs)

    def value_of(node: Any) -> _Value:
        if value := known.get(node):
            return value
        if type(node) in _ARITHMETIC:  # of integers, which `rewritten` passes over
            known[node] = _summary(node, node, [value_of(node.a), value_of(node.b)])
            return known[node]
        if isinstance(node, tirx.IntImm):
            return _Value(node.value, 0, _Needs.NOTHING)
        if isinstance(node, tirx.FloatImm) and not node.value:
            return _Value(0, 0, _Needs.NOTHING, nonzero=_opaque_zero(node))
        if isinstance(node, tirx.FloatImm):
            return leaf(str(node.value), _Needs.NOTHING)
        if not isinstance(node, ir.Var):
            is_load = isinstance(node, ir.TensorLoad)
            return leaf(node.source if is_load else type(node), _Needs.DATA)._replace(loads=is_load)
        if isinstance(node.ty, ir.PrimType) and not _is_float(node):
            return _Value(hash(node), 0, _Needs.SIZES if node in sizes else _Needs.POSITION)
        return leaf(node, _Needs.DATA)

    def rewritten(node: ir.Expr) -> ir.Expr:
        if type(node) in _ARITHMETIC and not _is_float(node):
            return node
        if isinstance(node, tirx.Cast) and _is_float(node) and isinstance(node.value, _LITERALS):
            return _rounded(node.value, node.ty.dtype)
        operands = [value_of(operand) for operand in _operands(node)]
        result = _blocked(node, operands)
        known[result] = _summary(node, result, operands)
        return result

    def bound(bind: tirx.Bind) -> tirx.Bind:
        known[bind.var] = value_of(bind.value)._replace(nonzero=None, loads=False)
        return bind

    return mapped(func, [(tirx.FloatImm, _narrow_rounded), (_COMPOUND, rewritten), (tirx.Bind, bound)])


def _rounded(literal: tirx.IntImm | tirx.FloatImm, dtype: Any) -> ir.Expr:
    """The literal as its own type holds it, and then as the float type does."""
    if not {str(literal.ty.dtype), str(dtype)} <= np.sctypeDict.keys():
        return tirx.Cast(dtype, literal) if literal.ty.dtype != dtype else literal
    with np.errstate(over="ignore"):
        value = float(np.array(literal.value, str(literal.ty.dtype)).astype(str(dtype)))
    if dtype.startswith("float8") and not math.isfinite(value) and math.isfinite(literal.value):
        value = math.copysign(tirx.max_value(dtype).value, literal.value)  # CUDA saturates.
    return literal if literal.ty.dtype == dtype and value == literal.value else tirx.FloatImm(dtype, value)


def _narrow_rounded(literal: tirx.FloatImm) -> ir.Expr:
    return _rounded(literal, literal.ty.dtype) if literal.ty.dtype.bits < 32 else literal


def _blocked(node: Any, operands: list[_Value]) -> ir.Expr:
    if isinstance(node, tirx.Cast) and _may_skip_rounding(node, operands[0]):
        return tirx.Sub(node, _opaque_zero(node))
    if isinstance(node, tirx.Not) and operands[0].orders:
        return tirx.Not(tirx.NE(node.a, _like(node, False)))
    if type(node) not in _BINARY:
        return node
    a, b = operands
    if isinstance(node, tirx.Or) and a.orders and b.orders and a.leaves & b.leaves in (a.leaves, b.leaves):
        return tirx.Or(node.a, tirx.NE(node.b, _like(node, False)))
    if type(node) in _ORDERS and _is_float(node.a) and not (a.loads or b.loads):
        return tirx.NE(node, _like(node, False))
    if isinstance(node, tirx.Mul | tirx.Div):
        return _without_zeros(node, operands)
    if isinstance(node, tirx.Add) and any(x.needs == _Needs.NOTHING for x in operands):
        return _without_zeros(node, operands)
    if not (isinstance(node, tirx.Sub | tirx.EQ | tirx.NE) and _is_float(node.a) and a.may_cancel(b)):
        return node
    negated = tirx.Mul(node.b, _like(node.b, -1))
    if isinstance(node, tirx.Sub):
        return tirx.Add(node.a, negated)
    return type(node)(node.a, tirx.Mul(negated, _like(node.b, -1)))


def _may_skip_rounding(cast: tirx.Cast, operand: _Value) -> bool:
    """Whether it makes a narrow float of a number that TVM may come to know, such as a loop's counter."""
    is_narrowing = _is_float(cast) and cast.ty.dtype.bits < min(cast.value.ty.dtype.bits, 32)
    return is_narrowing and operand.needs < _Needs.DATA and not operand.loads


def _summary(node: Any, result: ir.Expr, operands: list[_Value]) -> _Value:
    """Describes `result`, which `_blocked` made of the node."""
    is_choice = isinstance(node, tirx.Select) or name_of(node) == "prim.if_then_else"
    forms = tuple(operand.form for operand in operands)
    needs = max((operand.needs for operand in operands), default=_Needs.DATA)
    if is_choice:
        needs = max(_Needs.POSITION, min(arm.needs for arm in operands[1:]))
    elif isinstance(node, ir.Call):
        needs = _Needs.DATA
    nonzero = None
    if needs in (_Needs.NOTHING, _Needs.POSITION) and isinstance(node.ty, ir.PrimType) and _is_float(node):
        keeps_zero = isinstance(node, tirx.Cast | tirx.Broadcast) and _is_float(node.value)
        if is_choice or keeps_zero:
            nonzero = None if (hidden := _without_zeros(node, operands)).same_as(node) else hidden
        elif not isinstance(node, tirx.Mul | tirx.Div):  # Their operands have no zeros left.
            nonzero = tirx.Sub(result, _opaque_zero(node))
    is_order = type(node) in _ORDERS and _is_float(node.a)
    passes_orders = is_choice or isinstance(node, tirx.And | tirx.Or | tirx.Broadcast | tirx.Cast)
    is_trivial = _may_be_an_operand(node, operands)
    return _Value(
        form=hash((type(node), name_of(node), forms)),
        leaves=functools.reduce(operator.or_, (operand.leaves for operand in operands), 0),
        needs=needs,
        summands=forms if isinstance(node, tirx.Add) else (),
        may_change=is_choice or is_trivial or any(operand.may_change for operand in operands),
        orders=is_order or (passes_orders and any(operand.orders for operand in operands)),
        loads=any(operand.loads for operand in operands),
        nonzero=nonzero,
    )


def _may_be_an_operand(node: Any, operands: list[_Value]) -> bool:
    """Whether TVM may drop the operation, as in `x + 0`, `x * 1` or `max(x, x)`."""
    if isinstance(node, tirx.Add | tirx.Sub):
        return any(operand.nonzero is not None for operand in operands)
    if isinstance(node, tirx.Mul | tirx.Div):
        return any(operand.form == hash("1.0") for operand in operands)
    return isinstance(node, tirx.Min | tirx.Max) and operands[0].form == operands[1].form


def _operands(node: Any) -> list[Any]:
    if type(node) in _BINARY:
        return [node.a, node.b]
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    if isinstance(node, ir.Call):
        return list(node.args)
    return [node.a if isinstance(node, tirx.Not) else node.value]


def _without_zeros(node: Any, operands: list[_Value]) -> ir.Expr:
    if all(operand.nonzero is None for operand in operands):
        return node
    pairs = zip(_operands(node), operands, strict=True)
    new = [old if value.nonzero is None else value.nonzero for old, value in pairs]
    if isinstance(node, ir.Call):
        return ir.Call(node.op, new, ret_ty=node.ty)
    if isinstance(node, tirx.Cast):
        return tirx.Cast(node.ty.dtype, *new)
    return tirx.Broadcast(*new, node.lanes) if isinstance(node, tirx.Broadcast) else type(node)(*new)


def _opaque_zero(like: ir.Expr) -> ir.Expr:
    is_negative = isinstance(like, tirx.FloatImm) and math.copysign(1, like.value) < 0
    return _like(like, tirx.reinterpret("float32", tirx.const(is_negative << 31, "uint32")))


def _like(expr: ir.Expr, scalar: Any) -> ir.Expr:
    scalar = tirx.convert(scalar).astype(element_type(expr))
    lanes = expr.ty.dtype.lanes
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def _is_float(expr: ir.Expr) -> bool:
    return "float" in expr.ty.dtype
