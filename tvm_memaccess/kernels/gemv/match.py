"""Recognises products of matrices with a few vectors, and the statistics of a lone vector's norm."""

import itertools
import math
from dataclasses import dataclass, replace

from tvm import ir, tirx

from ...compute.axes import at_point, decided
from ...compute.computation import Axes, Computation, Formula, has_vectors, same_extents, unsuited
from ...compute.packed import Packing, read_packing
from ...compute.reducers import Pair
from ...core.decisions import Refusal
from ...ir.build import substitute
from ...ir.nodes import constant, loads_in, nodes_in
from ..matmul.results import sums_and_outputs
from ..reduction.match import aligned_rows

MOST_TOKENS = 16
_MOST_PARTS = 4
_LEAST_K = 64


@dataclass(frozen=True)
class Product:
    """A sum and its two factors. The matrix is one load, or has a `packing`.

    Attributes:
        tokens: The sum's axes that the matrix does not use. Without any there is one vector.
    """

    formula: Formula
    matrix: ir.Expr
    vector: ir.Expr
    packing: Packing | None
    tokens: Axes


@dataclass(frozen=True)
class Part:
    """One product or a pair, over the same axes. `outputs` have a variable for each one's sum."""

    products: list[Product]
    outputs: list[Formula]

    @property
    def tokens(self) -> Axes:
        return self.products[0].tokens

    @property
    def rows(self) -> Axes:
        return {var: n for var, n in self.products[0].formula.axes.items() if var not in self.tokens}


@dataclass(frozen=True)
class Products:
    """`norm` has the reductions of the vector alone, and any outputs of those. All share their `columns`."""

    norm: list[Formula]
    parts: list[Part]
    columns: Axes

    @property
    def all(self) -> list[Product]:
        return [product for part in self.parts for product in part.products]


def read_products(computation: Computation) -> Products:
    sums = [formula for formula in computation.formulas if formula.reduced and formula.axes]
    if not sums:
        raise unsuited("it has no product with a vector")
    if computation.may_alias or any(isinstance(formula.combine, Pair) for formula in computation.formulas):
        raise unsuited("its outputs may be its inputs, or it has an argmax")
    for formula in sums:
        _product_of(computation, formula)
    norm, groups = _grouped(computation.formulas, {formula.target.source for formula in sums})
    norm = aligned_rows(norm) if norm else []
    columns = next(formula.reduced for formula in (*norm, *sums) if formula.reduced)
    parts = []
    for group in groups:
        try:
            own, outputs = sums_and_outputs(replace(computation, formulas=group))
        except Refusal:
            own, outputs = sums_and_outputs(replace(computation, formulas=_in_pairs(group)))
        if not same_extents(own[0].reduced, columns):
            raise unsuited("its vectors differ in length")
        own = [at_point(f, dict(zip(f.reduced, columns, strict=True)), f.axes, columns) for f in own]
        parts.append(Part([_product_of(computation, formula) for formula in own], outputs))
    if not all(constant(n) for part in parts for n in part.products[0].formula.axes.values()):
        raise unsuited("its number of rows is symbolic")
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


def _in_pairs(group: list[Formula]) -> list[Formula]:
    """Writes outputs that mix results in pairs, as a rotary embedding does, as two for each pair."""
    total, *outputs = group
    firsts = decided([substitute(f.value, {var: var * 0 for var in f.axes}) for f in outputs], {})
    places = {constant(x.indices[0]) or 0 for x in loads_in(firsts) if x.source.same_as(total.target.source)}
    distance = max(places) - min(places) if len(places) == 2 else 0
    halves = [total]
    for formula in outputs:
        last = next(reversed(formula.axes), None)
        if (
            formula.combine
            or last is None
            or not distance
            or (constant(formula.axes[last]) or 1) % (2 * distance)
        ):
            raise unsuited("an output uses another element's result")
        sizes = {"run": int(formula.axes[last]) // (2 * distance), "within": distance}
        run, within = (
            ir.Var(name, last.ty) if n > 1 else tirx.const(0, last.ty.dtype) for name, n in sizes.items()
        )
        axes = {var: n for var, n in formula.axes.items() if not var.same_as(last)}
        axes |= {
            var: tirx.const(n, last.ty.dtype)
            for var, n in zip((run, within), sizes.values(), strict=True)
            if n > 1
        }
        for half in 0, 1:
            point = {last: (run * 2 + half) * distance + within}
            target, value = decided(substitute([formula.target, formula.value], point), axes)
            halves.append(replace(formula, target=target, value=value, axes=axes))
    return halves


def _widened(expr: ir.Expr) -> ir.Expr:
    """The operand of a cast to float32, or else the expression itself."""
    return expr.value if isinstance(expr, tirx.Cast) and expr.ty.dtype == "float32" else expr


def _product_of(computation: Computation, formula: Formula) -> Product:
    """The matrix is read just once, in whole vectors. The other factor is the same for neighbouring rows."""
    value = _widened(formula.value)
    is_product = formula.combine is tirx.Add and isinstance(value, tirx.Mul) and len(formula.reduced) == 1
    if not is_product or not formula.axes or formula.value.ty.dtype != "float32":
        raise unsuited("a reduction is no product of a matrix's rows with a vector")
    ((column, length),), row = formula.reduced.items(), list(formula.axes)[-1]
    size = constant(length) or 0
    for matrix, vector in itertools.permutations(map(_widened, (value.a, value.b))):
        used = set(nodes_in(matrix, ir.Var))
        tokens = {var: n for var, n in formula.axes.items() if var not in used}
        is_few = math.prod(constant(n) or math.inf for n in tokens.values()) <= MOST_TOKENS
        if size < _LEAST_K or not is_few or row in tokens or row in set(nodes_in(vector, ir.Var)):
            continue
        if isinstance(matrix, ir.TensorLoad):
            width = computation.widest(matrix.source)
            if size % width == 0 and has_vectors(matrix, column, width):
                return Product(formula, matrix, vector, None, tokens)
        elif packing := read_packing(matrix, column, formula.axes | formula.reduced):
            return Product(formula, matrix, vector, packing, tokens)
    raise unsuited("a reduction is no product of a matrix's rows with a few vectors")
