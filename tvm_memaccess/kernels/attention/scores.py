"""Turns a tile of dot products into scores, and masks those."""

from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import Axes
from ...compute.reducers import assign
from ...ir.build import mapped, new_buffer, sequence, substitute, unrolled
from ...ir.nodes import constant
from ...tile import formulas as tile
from ...tile.language.values import Tile, computed
from ...tile.parts.fetch import Matrix, as_matrix
from ...tile.parts.tiles import Coordinates, Fragment, Window
from ...tile.program import COLUMN, ROW, Place
from .problem import HIDDEN, RAW, Attention, TileWork, mask_bit


def route_of(problem: Attention, value: ir.Expr, sides: tuple[Axes, Axes]) -> Matrix | None:
    """The load as TMA sees it, if it is contiguous along its second side."""
    others = {
        problem.axes.sequence: problem.sequences,
        problem.axes.head: tirx.const(problem.heads, problem.index),
    }
    matrix = None if problem.known else as_matrix(value, sides, others)
    return matrix if matrix and matrix.contiguous and not matrix.conditions else None


def scores_of(work: TileWork, raw: Tile, first: ir.Expr, has_tma: bool) -> Tile:
    """The scores of the keys from `first` on. With TMA, the score's own arrays come as tiles too."""
    problem, axes = work.problem, work.problem.axes
    at = work.at_row(ROW)
    query, key = at[axes.query], first + COLUMN.astype(problem.index)
    at |= {
        axes.query: tirx.min(query, work.queries - 1),
        axes.key: tirx.min(key, work.keys - 1),
        RAW: raw.element,
    }
    score = _with_tiles(work, first) if has_tma else problem.score
    scores = computed(raw.shape, substitute(score, at))
    if problem.kept is not None:
        hidden = computed(raw.shape, substitute(problem.hidden, at))
        scores = tile.by_thread(
            lambda *args: _by_bits(work, first, *args), scores, [scores.element, hidden.element]
        )
    tests = [key < work.keys] if (constant(work.keys) or 1) % work.depth or work.overshoots else []
    if work.high is not None:
        tests.append(key <= query + work.high)
    if work.low is not None:
        tests.append(key >= query + work.low)
    return computed(raw.shape, tirx.Select(tirx.all(*tests), scores.element, HIDDEN)) if tests else scores


def _with_tiles(work: TileWork, first: ir.Expr) -> ir.Expr:
    problem = work.problem
    sides = {problem.axes.query: problem.queries}, {problem.axes.key: problem.keys}
    shape = work.rows, work.depth
    window = Window(sides, (work.top, first), shape, work.for_keys())
    made: list[tuple[ir.Expr, ir.Expr]] = []

    def as_tile(load: ir.TensorLoad) -> ir.Expr:
        if load.ty.dtype == "bool" or not (route := route_of(problem, load, sides)):
            return load
        if not any(tvm_ffi.structural_equal(load, other) for other, _ in made):
            place = Place(window, 1, 1 if (constant(problem.keys) or 1) % 2 else 2, route)
            made.append((load, tile.load(load.source.name, load, place, shape).element))
        return next(element for other, element in made if tvm_ffi.structural_equal(load, other))

    return mapped(problem.score, (ir.TensorLoad, as_tile))


def _by_bits(
    work: TileWork,
    first: ir.Expr,
    result: Fragment,
    thread: ir.Expr,
    given: Callable[[int, Coordinates], ir.Expr],
) -> tuple[tirx.Stmt, tirx.Stmt]:
    """One word of the mask has all of a thread's keys in a row, and in most steps they are all kept."""
    problem, layout = work.problem, result.layout
    rows, columns = layout.own_shape
    own_first = first + layout.own_element(thread, (0, 0))[1].astype(problem.index)
    words = new_buffer("kept", rows, "uint32")
    q, r = (ir.Var(name, "int32") for name in "qr")
    at = work.at_row(layout.own_element(thread, (q, 0))[0])
    at[problem.axes.query] = tirx.min(at[problem.axes.query], work.queries - 1)
    at[problem.axes.key] = tirx.min(own_first, work.keys - 1)
    loading = sequence(
        [tirx.AllocBuffer(words), unrolled(q, rows, assign(words[q], substitute(problem.kept, at)))]
    )

    def bit_of(c: ir.Expr | int) -> ir.Expr:
        return mask_bit(layout.own_element(0, (0, c))[1])

    def scoring(is_masked: bool) -> tirx.Stmt:
        c = ir.Var("c", "int32")
        value = given(0, (r, c))
        if is_masked:
            bit = tirx.const(1, "uint32") << bit_of(c).astype("uint32")
            value = tirx.Select((words[r] & bit).equal(0), given(1, (r, c)), value)
        return unrolled(c, columns, assign(result.load((r, c)), value))

    every = tirx.const(sum(1 << bit_of(c) for c in range(columns)), "uint32")
    shift = assign(words[r], words[r] >> mask_bit(own_first).astype("uint32") & every)
    choice = tirx.IfThenElse(tirx.NE(words[r], every), scoring(True), scoring(False))
    return loading, unrolled(r, rows, sequence([shift, choice]))
