"""Recognises reductions that share their rows, with the outputs that are computed from them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...compute.axes import at_point, in_memory_order, renumbering
from ...compute.computation import Axes, Formula, equal, ravel, unsuited
from ...compute.reducers import Extremum, OnlineSoftmax, members
from ...ir.nodes import loads_in, name_of, nodes_in

_MOST_ORDERS = 24  # in which the axes of rows and columns are tried as those of an output


def aligned_rows(formulas: list[Formula]) -> list[Formula]:
    """The formulas over the first reduction's axes, if each row uses only its own results."""
    reductions = [formula for formula in formulas if formula.reduced]
    if not reductions:
        raise unsuited("it has no reduction")
    results = {formula.target.source for formula in reductions}
    return [_over(formula, reductions[0], results) for formula in formulas]


def _over(formula: Formula, first: Formula, results: set[ir.Var]) -> Formula:
    """The formula over the first one's axes. For an output too, `reduced` then holds the row's columns."""
    for point, columns in _placements(formula, first):
        placed = at_point(formula, point, first.axes, columns)
        used = (load for load in loads_in(placed.value) if load.source in results)
        if all(equal(load.indices[0], first.target.indices[0], first.axes | columns) for load in used):
            return placed
    raise unsuited("its formulas do not share their rows and columns, or a row uses another's result")


def _placements(formula: Formula, first: Formula) -> Iterator[tuple[dict[ir.Var, ir.Expr], Axes]]:
    """Each way to write the formula's axes in the first one's, and the columns that it then has."""
    row = renumbering(formula.axes, first.axes)
    if formula.reduced:
        if row is not None and (columns := renumbering(formula.reduced, first.reduced)):
            yield row | columns, first.reduced
        return
    if row is not None:
        yield row, {}
    for load in loads_in(formula.value):  # It may transpose the results.
        is_result = load.source.same_as(first.target.source)
        if is_result and (row := renumbering(in_memory_order(formula.axes, load), first.axes)):
            yield row, {}
        used = set(nodes_in(load.indices, ir.Var)) if is_result else set()
        own = {var: n for var, n in formula.axes.items() if var in used}
        if own and len(own) < len(formula.axes):
            row = renumbering(in_memory_order(own, load), first.axes)
            columns = renumbering({v: n for v, n in formula.axes.items() if v not in own}, first.reduced)
            if row and columns:
                yield row | columns, first.reduced
    count = len(first.axes) + len(first.reduced)
    orders = list(itertools.combinations(range(count), len(first.reduced)))[::-1]
    for places in orders[:_MOST_ORDERS]:
        sides = iter(first.axes.items()), iter(first.reduced.items())
        if point := renumbering(formula.axes, dict(next(sides[i in places]) for i in range(count))):
            yield point, first.reduced


def in_batches(formulas: list[Formula]) -> list[list[Formula]]:
    """Groups the reductions that one walk along the row can compute. Each output is its own batch."""
    batches: list[list[Formula]] = []
    reductions = [formula for formula in formulas if formula.combine]
    for own in (reductions[span] for span in members(reductions)):
        needs = {load.source for load in loads_in([formula.value for formula in own])}
        earlier = [i for i, batch in enumerate(batches) if any(f.target.source in needs for f in batch)]
        if (place := max(earlier, default=-1) + 1) == len(batches):
            batches.append([])
        batches[place] += own
    return [*batches, *([formula] for formula in formulas if not formula.combine)]


def _retyped(formula: Formula, dtype: str) -> Formula:
    start = tirx.const(formula.start.value, dtype)  # type: ignore[union-attr]
    return replace(formula, value=formula.value.astype(dtype), start=start)


def _widened(formula: Formula) -> Formula:
    dtype = formula.value.ty.dtype
    return _retyped(formula, "float32") if "float" in str(dtype) and dtype.bits < 32 else formula


def in_register_types(formulas: list[Formula], index: str) -> list[Formula]:
    """Keeps an argmax's index in the type of all indices, and a narrower float in float32."""
    result = list(formulas)
    for i in [i for i, formula in enumerate(formulas) if isinstance(formula.combine, Extremum)][::2]:
        position = replace(formulas[i + 1], value=ravel(formulas[i].reduced, index))
        result[i : i + 2] = _widened(formulas[i]), _retyped(position, index)
    return result


def with_online_softmax(formulas: list[Formula]) -> list[Formula]:
    """Makes one reduction of a maximum and the sum of `exp(x - maximum)`, which saves a walk."""
    for top, total in itertools.combinations(formulas, 2):
        if top.combine is not tirx.Max or total.combine is not tirx.Add:
            continue
        power = total.value.value if isinstance(total.value, tirx.Cast) else total.value
        if name_of(power) != "tirx.exp" or not isinstance(difference := power.args[0], tirx.Sub):
            continue
        uses_top = isinstance(difference.b, ir.TensorLoad) and difference.b.source.same_as(top.target.source)
        is_finite = abs(top.start.value) < float("inf")  # type: ignore[union-attr]
        wide = _widened(top)
        dtype = total.value.ty.dtype
        same_terms = wide.value.ty.dtype == dtype and tvm_ffi.structural_equal(difference.a, top.value)
        if uses_top and is_finite and same_terms:
            ones = replace(total, value=tirx.const(1, dtype))
            pair = [replace(f, combine=OnlineSoftmax()) for f in (wide, ones)]
            at = next(i for i, formula in enumerate(formulas) if formula is top)
            rest = [formula for formula in formulas[at + 1 :] if formula is not total]
            return [*formulas[:at], *pair, *with_online_softmax(rest)]
    return formulas
