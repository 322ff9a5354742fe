"""Recognises products of matrices with a vector, and the statistics of that vector's norm."""

from dataclasses import dataclass, replace

from tvm import ir, tirx

from ...compute.axes import at_point
from ...compute.computation import Axes, Computation, Formula, has_vectors, same_extents, unsuited
from ...compute.reducers import Pair
from ...ir.nodes import constant, loads_in, nodes_in
from ..matmul.results import sums_and_outputs
from ..reduction.match import aligned_rows

_MOST_PARTS = 4
_LEAST_K = 64


@dataclass(frozen=True)
class Part:
    """One sum or a gated pair, with the load of each one's matrix. `outputs` have a variable for each sum."""

    sums: list[Formula]
    matrices: list[ir.TensorLoad]
    outputs: list[Formula]

    @property
    def axes(self) -> Axes:
        return self.sums[0].axes


@dataclass(frozen=True)
class Products:
    """`norm` has the reductions of the vector alone, and any outputs of those. All share their `columns`."""

    norm: list[Formula]
    parts: list[Part]
    columns: Axes


def read_products(computation: Computation) -> Products:
    sums = [formula for formula in computation.formulas if formula.reduced and formula.axes]
    if not sums:
        raise unsuited("it has no product with a vector")
    if computation.may_alias or any(isinstance(formula.combine, Pair) for formula in computation.formulas):
        raise unsuited("its outputs may be its inputs, or it has an argmax")
    for formula in sums:
        _matrix_of(computation, formula)
    norm, groups = _grouped(computation.formulas, {formula.target.source for formula in sums})
    norm = aligned_rows(norm) if norm else []
    columns = next(formula.reduced for formula in (*norm, *sums) if formula.reduced)
    parts = []
    for group in groups:
        own, outputs = sums_and_outputs(replace(computation, formulas=group))
        if not same_extents(own[0].reduced, columns):
            raise unsuited("its vectors differ in length")
        own = [at_point(f, dict(zip(f.reduced, columns, strict=True)), f.axes, columns) for f in own]
        parts.append(Part(own, [_matrix_of(computation, formula) for formula in own], outputs))
    if not norm and sum(len(part.sums) for part in parts) < 2:
        raise unsuited("it is one plain product with a vector")
    return Products(norm, parts, columns)


def _grouped(formulas: list[Formula], sums: set[ir.Var]) -> tuple[list[Formula], list[list[Formula]]]:
    """The formulas that need no sum, and the others in groups that share none."""
    norm = []
    groups: list[list[Formula]] = []
    for formula in formulas:
        used = {load.source for load in loads_in(formula.value)} & sums
        if used and formula.reduced:
            raise unsuited("it reduces the results of a product")
        if not used and formula.target.source not in sums:
            norm.append(formula)
            continue
        met = [group for group in groups if any(each.target.source in used for each in group)]
        groups = [group for group in groups if not any(group is other for other in met)]
        groups.append([*(each for group in met for each in group), formula])
    if len(groups) > _MOST_PARTS:
        raise unsuited("it has too many products")
    return norm, groups


def _matrix_of(computation: Computation, formula: Formula) -> ir.TensorLoad:
    """The factor that is read just once, in whole vectors. The other is the same for neighbouring results."""
    value = formula.value.value if isinstance(formula.value, tirx.Cast) else formula.value
    is_product = formula.combine is tirx.Add and isinstance(value, tirx.Mul) and len(formula.reduced) == 1
    if is_product and formula.axes and formula.value.ty.dtype == "float32":
        ((column, length),), row = formula.reduced.items(), list(formula.axes)[-1]
        for matrix, vector in (value.a, value.b), (value.b, value.a):
            matrix = matrix.value if isinstance(matrix, tirx.Cast) else matrix
            if not isinstance(matrix, ir.TensorLoad) or row in set(nodes_in(vector, ir.Var)):
                continue
            width, size = computation.widest(matrix.source), constant(length) or 0
            is_once = set(nodes_in(matrix.indices, ir.Var)) >= formula.axes.keys()
            if is_once and size >= _LEAST_K and size % width == 0 and has_vectors(matrix, column, width):
                return matrix
    raise unsuited("a reduction is no product of a matrix's rows with a vector")
