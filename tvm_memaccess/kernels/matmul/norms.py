"""A norm or a softmax over the columns of a product, which follows in its kernel if a tile has them all."""

from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...compute.axes import at_point, simplified
from ...compute.computation import Computation, Formula, equal, has_vectors, size_of, unravel, unsuited
from ...compute.vector_code import certain_loads
from ...ir import arithmetic
from ...ir.build import mapped, substitute
from ...ir.nodes import constant, loads_in, nodes_in
from ...tile import formulas as tile
from ...tile.language.functions import reduce
from ...tile.language.values import Tile, computed
from ...tile.parts.tiles import Window
from ...tile.program import COLUMN, Place
from ..reduction.match import aligned_rows
from .match import own_axes
from .results import TOTALS

MOST_COLUMNS = 128  # A thread has registers for its part of such a tile several times over.

_KINDS = {tirx.Add: "sum", tirx.Max: "max", arithmetic.maximum: "max"}


def has_a_norm(computation: Computation) -> bool:
    """Whether a product comes first, and other kinds of reduction follow."""
    products = [all(own_axes(formula)) for formula in computation.formulas if formula.combine]
    return len(products) > 1 and products[0] and not any(products[1:])


def sum_and_norm(computation: Computation) -> tuple[Formula, list[Formula]]:
    """The product's sum, and the reductions and outputs after it, all over rows and then columns."""
    product = next(formula for formula in computation.formulas if formula.combine)
    rest = aligned_rows([formula for formula in computation.formulas if formula is not product])
    first = next(formula for formula in rest if formula.combine)
    axes = first.axes | first.reduced
    if (constant(size_of(first.reduced, computation.index)) or MOST_COLUMNS + 1) > MOST_COLUMNS:
        raise unsuited("a tile cannot hold the rows that its norm reduces")
    kinds = (
        f.combine in _KINDS and f.value.ty.dtype == "float32" and not f.is_output for f in rest if f.combine
    )
    if (
        product.is_output
        or product.target.ty.dtype != "float32"
        or not all(kinds)
        or not all(f.reduced for f in rest)
    ):
        raise unsuited("it stores its sums, or its norm is no sum or maximum in float32")
    loads = loads_in([formula.value for formula in rest])
    places = [load.indices[0] for load in loads if load.source.same_as(product.target.source)]
    is_whole = equal(size_of(axes, computation.index), size_of(product.axes, computation.index))
    if not places or not is_whole or not all(equal(places[0], x, axes) for x in places):
        raise unsuited("an output uses another element's result")
    bare = mapped([formula.value for formula in rest], (ir.TensorLoad, lambda x: ir.Var("element", x.ty)))
    is_plain = not computation.routines and len(certain_loads([f.value for f in rest])) == len(loads)
    if not is_plain or loads_in([x.indices for x in loads]) or axes.keys() & set(nodes_in(bare, ir.Var)):
        raise unsuited("its norm looks elements up, or chooses among them")
    point = {var: simplified(i, axes) for var, i in unravel(places[0], product.axes).items()}
    product = at_point(product, point, axes, product.reduced)
    if not any(own.keys() == first.reduced.keys() for own in own_axes(product)):
        raise unsuited("its norm is not over the columns of its product")
    swap = (ir.TensorLoad, lambda load: TOTALS[0] if load.source.same_as(product.target.source) else load)
    return product, [replace(f, value=mapped(f.value, swap), axes=axes, reduced={}) for f in rest]


def store_normed(formulas: list[Formula], total: Tile, place: Place) -> None:
    """Each array that the formulas read is loaded once, as a tile."""
    results: dict[ir.Var, Tile] = {}
    loaded: dict[int, Tile] = {}
    columns = size_of(place.window.sides[1], "int32").astype("int32")

    def as_tile(load: ir.TensorLoad) -> ir.Expr:
        if load.source in results:
            return results[load.source].element
        if (key := tvm_ffi.structural_hash(load)) not in loaded:
            loaded[key] = _tile_of(load, place, total.shape)
        return loaded[key].element

    for formula in formulas:
        value = substitute(mapped(formula.value, (ir.TensorLoad, as_tile)), {TOTALS[0]: total.element})
        if formula.combine:
            terms = computed(total.shape, tirx.Select(tirx.LT(COLUMN, columns), value, formula.start))
            row = reduce(terms, _KINDS[formula.combine], keepdims=True)
            results[formula.target.source] = computed(row.shape, formula.combine(formula.start, row.element))
        else:
            tile.store([(formula.target, value)], place, total.shape)


def _tile_of(load: ir.TensorLoad, place: Place, shape: tuple[int, ...]) -> Tile:
    """It has one row or one column where the load is the same for all."""
    window = place.window
    used = set(nodes_in(load.indices, ir.Var))
    sides, corner, steps, own = map(list, (window.sides, window.corner, window.steps, shape))
    for axis in (axis for axis in (0, 1) if used.isdisjoint(sides[axis])):
        corner[axis] *= 0
        sides[axis] = {ir.Var("unit", corner[axis].ty): corner[axis] + 1}
        steps[axis] = own[axis] = 1
    is_paired = own[1] > 1 and place.vector > 1 and has_vectors(load, list(window.sides[1])[-1], 2)
    at = Place(Window(sides, corner, steps, window.fixed), 1, 2 if is_paired else 1)
    return tile.load(load.source.name, load, at, tuple(own))
