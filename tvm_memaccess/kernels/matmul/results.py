"""Writes a matmul's outputs over the axes of its sums, with a variable in place of each sum."""

from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...compute.axes import at_point, simplified, split_axis
from ...compute.computation import Computation, Formula, equal, same_extents, size_of, unravel, unsuited
from ...ir.build import mapped
from ...ir.nodes import constant, loads_in, nodes_in
from ..elementwise import aligned_outputs
from .match import Matmul, own_axes

# Each stands for an element of an accumulator.
TOTALS = ir.Var("total", "float32"), ir.Var("gate", "float32")
INTEGER_TOTAL = ir.Var("total", "int32")
_LEAST_GROUP = 4  # channels of a grouped convolution's result


def sums_and_outputs(computation: Computation) -> tuple[list[Formula], list[Formula]]:
    """One sum, or the two of a gated pair, and the outputs. All are over the same axes."""
    reductions = [formula for formula in computation.formulas if formula.combine]
    others = [formula for formula in computation.formulas if not formula.combine]
    if len(reductions) not in (1, 2) or not all(isinstance(each.combine, type) for each in reductions):
        raise unsuited("it has neither one reduction nor a pair")
    first = _with_groups(reductions[0])
    results = {formula.target.source: formula for formula in reductions}
    own = replace(first, value=first.target, combine=None)
    size = size_of(own.axes, computation.index)
    if len(reductions) == 1 and all(equal(size, size_of(f.axes, computation.index)) for f in others):
        outputs = aligned_outputs([own, *others])[0 if first.is_output else 1 :]
        loads = _loads_of(results, outputs)
        if all(equal(load.indices[0], first.target.indices[0], first.axes) for load in loads):
            return [first], _with_totals(outputs, [loads])
    if any(formula.is_output for formula in reductions):
        raise unsuited("an output uses another element's result")
    # The outputs transpose the result, or pair two results or two halves of one. Sum where they are needed.
    outputs = aligned_outputs(others)
    loads = _loads_of(results, outputs)
    axes = outputs[0].axes
    sizes = [size_of(formula.axes, computation.index) for formula in (outputs[0], *reductions)]
    is_gathered = any(loads_in(load.indices) for load in loads)
    if len(loads) > len(TOTALS) or not equal(sizes[0] * len(loads), sum(sizes[1:])) or is_gathered:
        raise unsuited("an output uses another element's result")
    sums = []
    for load in loads:
        formula = results[load.source]
        if not same_extents(formula.reduced, first.reduced):
            raise unsuited("its two sums differ in length")
        point = {var: simplified(i, axes) for var, i in unravel(load.indices[0], formula.axes).items()}
        point |= dict(zip(formula.reduced, first.reduced, strict=True))
        sums.append(at_point(formula, point, axes, first.reduced))
    return sums, _with_totals(outputs, [[load] for load in loads])


def total_of(product: Matmul) -> ir.Var:
    return INTEGER_TOTAL if product.is_integer else TOTALS[0]


def _with_groups(formula: Formula) -> Formula:
    """Splits an axis of which one factor uses only the quotient, as a grouped convolution's input does."""
    if all(own_axes(formula)) or formula.combine is not tirx.Add:
        return formula
    quotients = {tvm_ffi.structural_hash(node): node for node in nodes_in(formula.value, tirx.FloorDiv)}
    for node in quotients.values():
        whole = constant(formula.axes.get(node.a)) if isinstance(node.a, ir.Var) else None
        size = constant(node.b)
        if whole and size and _LEAST_GROUP <= size < whole and whole % size == 0:
            split = at_point(formula, *split_axis(formula.axes, node.a, size), formula.reduced)
            if all(own_axes(split)):
                return split
    return formula


def _loads_of(results: dict[ir.Var, Formula], outputs: list[Formula]) -> list[ir.TensorLoad]:
    found: list[ir.TensorLoad] = []
    for load in loads_in([formula.value for formula in outputs]):
        if load.source in results and not any(tvm_ffi.structural_equal(load, other) for other in found):
            found.append(load)
    return found


def _with_totals(outputs: list[Formula], loads: list[list[ir.TensorLoad]]) -> list[Formula]:
    def swap(load: ir.TensorLoad) -> ir.Expr:
        for total, same in zip(TOTALS, loads, strict=False):
            if any(tvm_ffi.structural_equal(load, other) for other in same):
                return INTEGER_TOTAL if load.ty.dtype == "int32" else total.astype(load.ty.dtype)
        return load

    return [replace(formula, value=mapped(formula.value, (ir.TensorLoad, swap))) for formula in outputs]
