"""Recognises reductions that share their rows, with the outputs that are computed from them."""

from __future__ import annotations

from dataclasses import replace

from tvm import ir

from ...ir.build import substitute
from ...ir.nodes import loads_in
from ..computation import Formula, equal, same_extents, unsuited


def aligned_rows(formulas: list[Formula]) -> list[Formula]:
    """The formulas over the first reduction's axes, if each row uses only its own results."""
    reductions = [formula for formula in formulas if formula.reduced]
    if not reductions:
        raise unsuited("it has no reduction")
    results = {formula.target.source for formula in reductions}
    return [_over(formula, reductions[0], results) for formula in formulas]


def _over(formula: Formula, first: Formula, results: set[ir.Var]) -> Formula:
    """The formula over the first one's axes. For an output too, `reduced` then holds the row's columns."""
    own, row = {**formula.axes, **formula.reduced}, first.axes
    columns = first.reduced if len(own) > len(row) else {}
    positions = range(len(row), -1 if columns and not formula.reduced else len(row) - 1, -1)
    for position in positions if not formula.reduced or len(formula.axes) == len(row) else ():
        pairs = list(row.items())
        common = dict([*pairs[:position], *columns.items(), *pairs[position:]])
        if same_extents(own, common):
            target, value = substitute([formula.target, formula.value], dict(zip(own, common, strict=True)))
            used = (load for load in loads_in(value) if load.source in results)
            if all(equal(load.indices[0], first.target.indices[0], common) for load in used):
                return replace(formula, target=target, value=value, axes=row, reduced=columns)
    raise unsuited("its formulas do not share their rows and columns, or a row uses another's result")


def in_batches(formulas: list[Formula]) -> list[list[Formula]]:
    """Groups the reductions that one walk along the row can compute. Each output is its own batch."""
    batches: list[list[Formula]] = []
    for formula in formulas:
        needs = {load.source for load in loads_in(formula.value)}
        fits = batches and all(other.combine and other.target.source not in needs for other in batches[-1])
        if formula.combine and fits:
            batches[-1].append(formula)
        else:
            batches.append([formula])
    return batches
