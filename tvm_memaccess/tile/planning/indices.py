"""Brings the indices of accesses into forms whose ranges can be compared."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, tirx

from ...ir.build import mapped, mutated, substitute
from ...ir.nodes import constant, loads_in, nodes_in
from ..program import reads_in
from .conditions import simplified, uses

Ranges = dict[ir.Var, ir.Expr]  # what each variable stays below


class Touch(NamedTuple):
    """An access in int64: each axis's index and bounds, what its conditions set to 0, and its variables."""

    axes: list[list[ir.Expr]]
    tests: list[ir.Expr]
    inner: Ranges


def loosened(kind: type[Any], expr: ir.Expr, var: ir.Var) -> ir.Expr:
    """Loosens a bound by dropping the side of each minimum, or maximum, that lacks the variable."""
    if isinstance(expr, tirx.Sub) and constant(expr.b) is not None:
        return loosened(kind, expr.a, var) - expr.b
    if isinstance(expr, kind) and uses(expr.a, var) != uses(expr.b, var):
        return loosened(kind, expr.a if uses(expr.a, var) else expr.b, var)
    return expr


class Symbols:
    """Names each part of an index that is no arithmetic, if it is the same for all accesses."""

    def __init__(self) -> None:
        self.known: list[tuple[ir.Expr, ir.Var]] = []

    def plain(self, expr: ir.Expr, varying: Ranges) -> ir.Expr | None:
        kinds = ir.TensorLoad, ir.Call, tirx.Cast, tirx.Select
        if reads_in(expr) or uses(nodes_in(expr, *kinds), *varying):
            return None

        def is_opaque(node: ir.Expr) -> bool:
            return constant(node.b) is None and not uses(node, *varying)

        def named(node: ir.Expr, _: Any) -> ir.Expr:
            if isinstance(node, tirx.Cast) and isinstance(node.value, ir.Var):
                return node
            if not any(tvm_ffi.structural_equal(node, other) for other, _ in self.known):
                self.known.append((node, ir.Var("unknown", node.ty)))
            return next(var for other, var in self.known if tvm_ffi.structural_equal(node, other))

        def quotient(node: ir.Expr, mutator: Any) -> ir.Expr:
            return named(node, mutator) if is_opaque(node) else mutator.default_mutate(node)

        return mutated(expr, [(kinds, named), ((tirx.FloorDiv, tirx.FloorMod), quotient)])


def with_wholes(touches: list[Touch], sizes: Sequence[ir.Var]) -> list[Touch]:
    """Where two axes have the quotient and the remainder of a number, that number stands for both."""
    for pair in itertools.permutations(range(len(touches[0].axes)), 2):
        indices = [[touch.axes[axis][0] for axis in pair] for touch in touches]
        if not all(isinstance(quotient, tirx.FloorDiv) for quotient, _ in indices):
            continue
        size = indices[0][0].b
        wanted = [[tirx.FloorDiv(x.a, size), tirx.FloorMod(x.a, size)] for x, _ in indices]
        if set(sizes).issuperset(nodes_in(size, ir.Var)) and tvm_ffi.structural_equal(indices, wanted):
            joined = []
            for touch, (quotient, _) in zip(touches, indices, strict=True):
                others = [axis for i, axis in enumerate(touch.axes) if i not in pair]
                joined.append(touch._replace(axes=[*others, [quotient.a, quotient.a, quotient.a + 1]]))
            return with_wholes(joined, sizes)
    return touches


def with_digits(touches: list[Touch], ranges: Ranges) -> tuple[list[Touch], Ranges]:
    """Replaces a variable that is divided by a size with its quotient and its remainder."""
    for node in nodes_in([touch.axes for touch in touches], tirx.FloorDiv, tirx.FloorMod):
        var, size = simplified(node.a), node.b
        if (
            not isinstance(var, ir.Var)
            or var not in ranges
            or (isinstance(size, tirx.IntImm) and int(size) < 2)
        ):
            continue
        if uses(size, *ranges, *(v for touch in touches for v in touch.inner)) or loads_in(size):
            continue
        high, low = ir.Var("high", "int64"), ir.Var("low", "int64")

        def digit(node: Any, var: ir.Var = var, size: ir.Expr = size, digits: Any = (high, low)) -> ir.Expr:
            is_it = simplified(node.a).same_as(var) and tvm_ffi.structural_equal(node.b, size)
            return digits[isinstance(node, tirx.FloorMod)] if is_it else node

        def split(exprs: Any, whole: Any = {var: high * size + low}) -> Any:  # noqa: B006
            return substitute(mapped(exprs, ((tirx.FloorDiv, tirx.FloorMod), digit)), whole)

        touches = [
            Touch(
                [list(split(axis)) for axis in x.axes],
                list(split(x.tests)),
                {v: split(n) for v, n in x.inner.items() if not v.same_as(var)},
            )
            for x in touches
        ]
        rest = {v: split(n) for v, n in ranges.items() if not v.same_as(var)}
        return with_digits(touches, rest | {high: tirx.ceildiv(ranges[var], size), low: size})
    return touches, ranges
