"""Keeps TVM from miscomputing a quotient or remainder of an index that is reversed or shifted.

TVM's flattening turns `(15 - i) % 16` into `-i % 16`, and `(i % 8 + 1) // 2` into `(i + 1) % 8 // 2`.
It raises on some divisors of more than 31 bits, and where a variable cancels, as in `(i + m) * n - i * n`.
It leaves alone an index that holds a call.
"""

from typing import Any

from tvm import ir, tirx

from ...ir.build import mapped
from ...ir.nodes import constant, name_of, nodes_in
from ..context import Context

_MARK = "ma_hidden"


def runs_backwards(index: Any) -> bool:
    """Whether a variable is negated in it."""
    subtracts = any(constant(difference.b) is None for difference in nodes_in(index, tirx.Sub))
    return subtracts or _has_negative_factor(index)


def is_reversed(node: tirx.FloorDiv | tirx.FloorMod) -> bool:
    """Whether its dividend runs backwards, or its divisor is negative, as TVM's wrong form has it."""
    return runs_backwards(node.a) or (constant(node.b) or 0) < 0 or _has_negative_factor(node.b)


def is_shifted(node: tirx.FloorDiv | tirx.FloorMod) -> bool:
    """Whether its dividend has a constant term. TVM may add that to the index's other digits too."""
    sums = nodes_in(node.a, tirx.Add, tirx.Sub)
    return any(constant(term) for total in sums for term in (total.a, total.b))


def _has_negative_factor(index: Any) -> bool:
    return any(
        (constant(f) or 0) < 0 for product in nodes_in(index, tirx.Mul) for f in (product.a, product.b)
    )


def hidden(value: ir.Expr) -> ir.Expr:
    """The value inside a call, until `reveal`."""
    return tirx.call_pure_extern(str(value.ty.dtype), _MARK, value)


def hide_reversed(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def guarded(node: Any) -> ir.Expr:
        if not (is_reversed(node) or is_shifted(node) or (constant(node.b) or 0) >= 1 << 31):
            return node
        return type(node)(hidden(node.a), node.b)

    def uncancelled(node: tirx.Sub) -> ir.Expr:
        is_product = (
            isinstance(node.b, tirx.Mul) and constant(node.b.a) is None and constant(node.b.b) is None
        )
        return (
            tirx.Sub(node.a, hidden(node.b)) if is_product and node.ty.dtype in ("int32", "int64") else node
        )

    return mapped(func, [((tirx.FloorDiv, tirx.FloorMod), guarded), (tirx.Sub, uncancelled)])


def reveal(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def revealed(call: ir.Call) -> ir.Expr:
        is_extern = name_of(call) == "tirx.call_pure_extern"
        return call.args[1] if is_extern and call.args[0].value == _MARK else call

    return mapped(func, (ir.Call, revealed))
