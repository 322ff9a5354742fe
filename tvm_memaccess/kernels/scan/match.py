"""Recognises a scan, which is written as the reduction of all terms up to each place along an axis."""

from dataclasses import dataclass, replace

from tvm import ir, tirx

from ...compute.axes import with_merged_axes
from ...compute.computation import Formula, equal, unsuited
from ...ir.build import substitute
from ...ir.nodes import name_of, nodes_in
from ..reduction.match import aligned_rows


@dataclass(frozen=True)
class Scan:
    """In all its formulas, `reduced` holds the axis that is scanned, and `axes` the others.

    Attributes:
        total: Its value is the term at each place.
        is_exclusive: A place's own term is left out of its total.
        is_interleaved: The scanned axis is not the last.
    """

    total: Formula
    outputs: list[Formula]
    is_exclusive: bool
    is_interleaved: bool


def read_scan(formulas: list[Formula]) -> Scan:
    reductions = [formula for formula in formulas if formula.combine]
    if len(reductions) != 1 or len(reductions[0].reduced) != 1 or not (found := _triangle(reductions[0])):
        raise unsuited("it is no scan")
    total = reductions[0]
    axis, term, is_exclusive = found
    outputs = [replace(f, value=f.target) if f.combine else f for f in aligned_rows(formulas) if f.is_output]
    if any(formula.reduced and not formula.combine for formula in outputs):
        raise unsuited("an output has more axes than the scan")
    rows = {var: n for var, n in total.axes.items() if not var.same_as(axis)}
    work = [replace(total, value=term), *(replace(formula, combine=None) for formula in outputs)]
    scanned = {axis: total.axes[axis]}
    total, *outputs = with_merged_axes([replace(f, axes=rows, reduced=scanned) for f in work])
    return Scan(total, outputs, is_exclusive, not axis.same_as(list(reductions[0].axes)[-1]))


def _triangle(formula: Formula) -> tuple[ir.Var, ir.Expr, bool] | None:
    """For the value `term if k <= j else start`: the axis j, the term at j, and whether the test is `<`."""
    value = formula.value
    ((k, length),) = formula.reduced.items()
    choice = value.value if isinstance(value, tirx.Cast) else value
    if name_of(choice) != "prim.if_then_else" or formula.combine not in (tirx.Add, tirx.Mul):
        return None
    test, term, otherwise = choice.args
    is_start = isinstance(otherwise, tirx.IntImm | tirx.FloatImm) and otherwise.value == formula.start.value  # type: ignore[union-attr]
    if not is_start or not isinstance(test, tirx.LE | tirx.LT) or not test.a.same_as(k):
        return None
    axis = test.b
    is_exclusive = isinstance(test, tirx.LT)
    if not isinstance(axis, ir.Var) or axis not in formula.axes or axis in set(nodes_in(term, ir.Var)):
        return None
    if not equal(formula.axes[axis], length):
        return None
    if is_exclusive:  # The source never computes the last term.
        term = tirx.if_then_else(k < length - 1, term, otherwise)
    return axis, substitute(term, {k: axis}).astype(value.ty.dtype), is_exclusive


def is_scan(formula: Formula) -> bool:
    return len(formula.reduced) == 1 and _triangle(formula) is not None
