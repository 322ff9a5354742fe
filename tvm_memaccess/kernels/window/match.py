"""Finds the operands of a reduction's term, and which of their values neighbouring results share."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, tirx

from ...compute.axes import stride_of, uses_of
from ...compute.computation import Axes, Formula, size_of
from ...core.arch import MAX_ACCESS_BYTES
from ...ir.nodes import calls_in, constant, loads_in, name_of, nodes_in

Offsets = dict[ir.Var, int]

_MOST_TERMS = 1024  # of a window
_RADIX = 1 << 64  # in which a key is written as one number
_SHORT = 16  # terms in a line, along which threads are not worth spreading


@dataclass(frozen=True)
class WindowOperand:
    """A part of a term that is computed from one load.

    Attributes:
        strides: For each index and test in it, how it grows with each axis that it uses. None if unevenly.
    """

    stands_as: ir.Var
    value: ir.Expr
    strides: list[dict[ir.Var, int | None]]

    def key(self, at: Offsets, apart: Collection[ir.Var]) -> tuple[int, ...]:
        """A key that two offsets from a point share only if the operand has the same value at both."""
        key: list[int] = []
        for strides in self.strides:
            even = {var: n for var, n in strides.items() if n is not None and var not in apart}
            key += [sum(at.get(var, 0) * n for var, n in even.items())]
            key += [at.get(var, 0) for var in strides if var not in even]
        return tuple(key)

    def count(self, offsets: Offsets, apart: Collection[ir.Var]) -> int:
        """How many keys there are among all the points below these offsets. A key is linear in its point."""
        keys = {0}
        for var, end in offsets.items():
            step = sum(n * _RADIX**place for place, n in enumerate(self.key({var: 1}, apart)))
            keys = {key + step * i for key in keys for i in range(end)}
        return len(keys)


def with_operands(batch: list[Formula]) -> tuple[list[ir.Expr], list[WindowOperand]]:
    """Each formula's term, with a variable in place of each operand, and the operands."""
    axes = [*batch[0].axes, *batch[0].reduced]
    operands: dict[ir.Expr, WindowOperand] = {}

    def visit(node: ir.Expr) -> tvm_ffi.WalkResult:
        distinct = {tvm_ffi.structural_hash(load) for load in loads_in(node)}
        is_lazy = isinstance(node, tirx.Select | tirx.And | tirx.Or) or name_of(node) == "prim.if_then_else"
        if len(distinct) > 1 and not is_lazy and not isinstance(node, ir.TensorLoad):
            return tvm_ffi.WalkResult.ADVANCE
        if distinct:
            uses = ((use, set(nodes_in(use, ir.Var))) for use in uses_of(node, *axes))
            strides = [{var: stride_of(use, var) for var in axes if var in used} for use, used in uses]
            operands[node] = WindowOperand(ir.Var("operand", node.ty), node, strides)
        return tvm_ffi.WalkResult.SKIP

    terms = [formula.value for formula in batch]
    tvm_ffi.structural_walk(terms, (ir.Expr, visit), order="pre")
    swap = (ir.Expr, lambda node: operands[node].stands_as if node in operands else node)
    return list(tvm_ffi.structural_map(terms, swap, order="pre")), list(operands.values())


def lead_of(formula: Formula) -> ir.TensorLoad | None:
    """The load that changes with the most axes. It brings most of the data."""
    axes = {*formula.axes, *formula.reduced}
    loads = [load for load in loads_in(formula.value) if not loads_in(load.indices)]
    return max(loads, key=lambda load: len(axes.intersection(nodes_in(load.indices, ir.Var))), default=None)


def plane_of(formulas: list[Formula]) -> ir.Var | None:
    """For outputs whose indices are costly, an outer axis along which a thread can use them again.

    Resizing computes them from floats. Padding and concatenation test them, for each element of an odd row.
    """
    axes = formulas[0].axes
    values = [formula.value for formula in formulas]
    *outer, last = axes
    indices = [load.indices[0] for load in loads_in(values)]
    tests = [call.args[0] for call in calls_in(values, "prim.if_then_else")]
    is_odd = (constant(axes[last]) or 1) * formulas[0].target.ty.dtype.itemsize % MAX_ACCESS_BYTES
    floats = [cast for cast in nodes_in(indices, tirx.Cast) if "float" in str(cast.value.ty.dtype)]
    if loads_in([indices, tests]) or last not in set(nodes_in([floats, tests if is_odd else []], ir.Var)):
        return None
    costly = set(nodes_in([floats, tests], ir.Var))
    return next((var for var in outer if var not in costly and (constant(axes[var]) or _SHORT) >= 4), None)


def is_window(formula: Formula, index: str) -> bool:
    """Whether each result has few terms, which lie in short lines or which its neighbours use too."""
    terms = constant(size_of(formula.reduced, index))
    lead = lead_of(formula)
    if not terms or terms > _MOST_TERMS or lead is None or not formula.axes:
        return False

    def strides_and_counts(axes: Axes) -> list[tuple[int, float]]:
        strides = {var: stride_of(lead.indices[0], var) for var in axes}
        return [(abs(stride), constant(axes[var]) or math.inf) for var, stride in strides.items() if stride]

    steps, taps = strides_and_counts(formula.axes), strides_and_counts(formula.reduced)
    overlaps = any(step <= tap * (n - 1) and tap < step * count for tap, n in taps for step, count in steps)
    return overlaps or (len(formula.reduced) > 1 and int(list(formula.reduced.values())[-1]) < _SHORT)
