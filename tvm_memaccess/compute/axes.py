"""Merges, splits and renumbers a formula's axes, so that a rule sees through reshapes."""

import functools
import itertools
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..ir.build import at_index, mapped, mutated, substitute
from ..ir.nodes import constant, loads_in, nodes_in
from .computation import (
    Axes,
    Formula,
    analyzer_over,
    equal,
    is_awkward,
    ravel,
    same_extents,
    size_of,
    unravel,
)
from .vector_code import choice_parts

_DIVISIONS = tirx.FloorDiv, tirx.FloorMod
_LEAST_RUN = 8  # elements, below which an axis is not worth splitting off, or keeping apart


def _count(index: ir.Expr, axes: Axes) -> ir.Expr | None:
    """An `n` with `0 <= index < n`, if the index is an axis, a remainder, or `a * m + b` of such parts."""
    if isinstance(index, tirx.FloorMod):
        return index.b
    if digits := _digits(index, axes):
        high = _count(digits[0], axes)
        return None if high is None else high * digits[1]
    return axes.get(index) if isinstance(index, ir.Var) else None


def _digits(index: ir.Expr, axes: Axes) -> tuple[ir.Expr, ir.Expr, ir.Expr] | None:
    """`(a, n, b)` if the index is `a * n + b`, with `b` from 0 to below `n`."""
    if isinstance(index, tirx.Add) and isinstance(index.a, tirx.Mul):
        low = _count(index.b, axes)
        return (index.a.a, low, index.b) if low is not None and equal(low, index.a.b) else None
    return None


def simplified(index: ir.Expr, axes: Axes) -> ir.Expr:
    """The index without the divisions that its axes' ranges decide. TVM finds only those by constants."""
    if not nodes_in(index, *_DIVISIONS) or loads_in(index):
        return index

    def divided(node: tirx.FloorDiv | tirx.FloorMod) -> ir.Expr:
        if (digits := _digits(node.a, axes)) and equal(digits[1], node.b):
            return digits[0] if isinstance(node, tirx.FloorDiv) else digits[2]
        whole, scale = node.a, node.b
        while isinstance(whole, tirx.FloorDiv):
            whole, scale = whole.a, scale * whole.b
        if (count := _count(whole, axes)) is not None and equal(count, scale):
            return node.a if isinstance(node, tirx.FloorMod) else tirx.const(0, node.ty.dtype)
        by_constants = all(constant(inner.b) for inner in nodes_in(node, *_DIVISIONS))
        return analyzer.simplify(node) if by_constants else node

    analyzer = analyzer_over(axes)
    index = mapped(index, [(_DIVISIONS, divided), (tirx.Add, _recombined)])
    return index if is_awkward(index) else analyzer.simplify(index)


def _recombined(total: tirx.Add) -> ir.Expr:
    """Rewrites `x // n * n + x % n` as `x`."""
    if not isinstance(rest := total.b, tirx.FloorMod):
        return total
    multiple = tirx.Mul(tirx.FloorDiv(rest.a, rest.b), rest.b)
    return rest.a if tvm_ffi.structural_equal(total.a, multiple) else total


def in_divisions(index: ir.Expr) -> ir.Expr:
    """The index with divisions for its right shifts and masks, which TVM's simplifier cannot see through."""

    def divided(node: tirx.RShift | tirx.BitwiseAnd) -> ir.Expr:
        b = constant(node.b)
        if b is None or not 0 <= b < 1 << 30 or node.ty.dtype.bits < 32 or loads_in(node):
            return node
        if isinstance(node, tirx.BitwiseAnd):
            return node.a % (b + 1) if (b + 1).bit_count() == 1 else node
        return node.a // (1 << b) if b < 31 else node

    return mapped(index, ((tirx.RShift, tirx.BitwiseAnd), divided))


def decided(exprs: Any, axes: Axes) -> Any:
    """The expressions with their arithmetic on axes simplified, and without the choices that this decides.

    Arithmetic on data stays as it is.
    """
    analyzer = analyzer_over(axes)

    def visit(node: Any, mutator: Any) -> Any:
        if not ir.is_prim_expr(node) or isinstance(node, ir.Var):
            return node
        is_integer = "float" not in node.ty.dtype and not nodes_in(
            node, ir.TensorLoad, ir.Call, tirx.FloatImm
        )
        if is_integer and not is_awkward(node):
            return analyzer.simplify(in_divisions(analyzer.simplify(in_divisions(node))))
        node = mutator.default_mutate(node)
        test, *arms = choice_parts(node) or [node]
        return arms[0 if constant(test) else 1] if arms and constant(test) is not None else node

    return mutated(exprs, (ir.Expr, visit))


def at_point(formula: Formula, point: dict[ir.Var, ir.Expr], axes: Axes, reduced: Axes) -> Formula:
    """The formula over new axes, where `point` gives the old ones."""
    tidy = (ir.TensorLoad, lambda load: at_index(load, simplified(load.indices[0], axes | reduced)))
    work = substitute([formula.target, formula.value], point)
    target, value = work if all(isinstance(i, ir.Var) for i in point.values()) else mapped(work, tidy)
    return replace(formula, target=target, value=value, axes=axes, reduced=reduced)


def renumbering(old: Axes, new: Axes) -> dict[ir.Var, ir.Expr] | None:
    """The old axes in terms of the new, at the same row-major position. None if their sizes differ."""
    if same_extents(old, new):
        return dict(zip(old, new, strict=True))
    olds, news = list(old.items()), list(new.items())
    index = next(iter(old | new)).ty.dtype
    for i, j in sorted(itertools.product(range(1, len(old) + 1), range(1, len(new) + 1)), key=sum):
        if equal(size_of(dict(olds[:i]), index), size_of(dict(news[:j]), index)):
            rest = renumbering(dict(olds[i:]), dict(news[j:]))
            return None if rest is None else unravel(ravel(dict(news[:j]), index), dict(olds[:i])) | rest
    return None


def uses_of(exprs: Any, *variables: ir.Var) -> list[ir.Expr]:
    """Each whole integer expression that is computed from any of the variables, and from no data."""
    found = []

    def visit(node: ir.Expr) -> tvm_ffi.WalkResult:
        if not isinstance(node, ir.Var) and (node.ty.dtype not in ("int32", "int64") or loads_in(node)):
            return tvm_ffi.WalkResult.ADVANCE
        if not set(variables).isdisjoint(nodes_in(node, ir.Var)):
            found.append(node)
        return tvm_ffi.WalkResult.SKIP

    kinds = ir.Var, tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *_DIVISIONS
    tvm_ffi.structural_walk(exprs, (kinds, visit), order="pre")
    return found


def stride_of(index: ir.Expr, var: ir.Var) -> int | None:
    """How much the index grows with each step of the variable, if that is a constant."""
    step = substitute(index, {var: var + 1}) - index
    return None if is_awkward(step) else constant(tvm.sym.Analyzer().simplify(step))


def in_memory_order(axes: Axes, access: ir.TensorLoad) -> Axes:
    """The axes from the one with the longest stride in the access to the one with the shortest."""
    others = (var for var in nodes_in(access.indices, ir.Var) if var not in axes and ir.is_prim_expr(var))
    index = substitute(access.indices[0], {var: tirx.const(_LEAST_RUN, var.ty.dtype) for var in others})
    strides = {var: abs(stride_of(index, var) or 0) for var in axes}
    if not all(strides.values()):
        return axes
    return {var: axes[var] for var in sorted(axes, key=lambda var: -strides[var])}


def with_merged_axes(formulas: list[Formula]) -> list[Formula]:
    """Merges neighbouring axes that appear only as `outer * n + inner`. The formulas share their axes."""
    axes = formulas[0].axes
    reduced = next((formula.reduced for formula in formulas if formula.reduced), {})
    for outer, inner in (*itertools.pairwise(axes), *itertools.pairwise(reduced)):
        if _are_one([[f.target, f.value] for f in formulas], outer, inner, axes | reduced):
            zero = {outer: tirx.const(0, outer.ty.dtype)}
            merge = functools.partial(_merged, outer, inner)
            return with_merged_axes([at_point(f, zero, merge(f.axes), merge(f.reduced)) for f in formulas])
    return formulas


def _merged(outer: ir.Var, inner: ir.Var, axes: Axes) -> Axes:
    return {v: axes[outer] * n if v.same_as(inner) else n for v, n in axes.items() if not v.same_as(outer)}


def _are_one(exprs: Any, outer: ir.Var, inner: ir.Var, known: Axes) -> bool:
    if (length := constant(known[inner])) and length % _LEAST_RUN == 0 and constant(known[outer]) is None:
        return False  # The product would no longer be known to be whole vectors.
    as_one = {outer: tirx.const(0, outer.ty.dtype), inner: outer * known[inner] + inner}
    uses = uses_of(exprs, outer, inner)
    return all(not is_awkward(use) and equal(use, substitute(use, as_one), known) for use in uses)


def merged_within(exprs: Any, axes: Axes, others: Axes) -> tuple[Any, Axes]:
    """`with_merged_axes` for expressions, and for only some of their axes."""
    for outer, inner in itertools.pairwise(axes):
        if _are_one(exprs, outer, inner, others | axes):
            fewer = _merged(outer, inner, axes)
            return merged_within(substitute(exprs, {outer: tirx.const(0, outer.ty.dtype)}), fewer, others)
    return exprs, axes


def split_axis(axes: Axes, var: ir.Var, length: int) -> tuple[dict[ir.Var, ir.Expr], Axes]:
    """Splits `var` as `high * length + low`. Returns that substitution and the new axes."""
    high, low = (ir.Var(f"{var.name}_{part}", var.ty) for part in ("high", "low"))
    parts = {high: tirx.ceildiv(axes[var], length), low: tirx.const(length, var.ty.dtype)}
    new = functools.reduce(dict.__or__, (parts if v.same_as(var) else {v: n} for v, n in axes.items()))
    return {var: high * length + low}, new


def with_split_axes(formulas: list[Formula]) -> list[Formula]:
    """Splits each axis that an index takes modulo a constant, as a transpose followed by a reshape does."""
    axes = formulas[0].axes
    indices = [load.indices for load in loads_in([formula.value for formula in formulas])]
    for node in nodes_in(indices, tirx.FloorMod):
        whole = constant(axes.get(node.a)) if isinstance(node.a, ir.Var) else None
        length = constant(node.b)
        if whole and length and _LEAST_RUN <= length < whole and whole % length == 0:
            point, new = split_axis(axes, node.a, length)
            return with_split_axes([at_point(f, point, new, {}) for f in formulas])
    return formulas
