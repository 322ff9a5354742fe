"""The matmul's one loop, in tiles. Its `Tiling` says which unit multiplies, and how operands get there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from ...compute.computation import Axes, Computation, Formula, pairs_of, size_of, unravel
from ...compute.vector_code import Point, VectorCode
from ...ir.build import substitute
from ...ir.nodes import constant
from ...tile import formulas as tile
from ...tile.language.functions import product
from ...tile.language.values import Tile, computed
from ...tile.parts.tiles import Window
from ...tile.parts.walk import BAND_ROWS, clamped_index, in_bands
from ...tile.planning.roles import Roles
from ...tile.program import Place, Settings
from .match import Matmul, Operand
from .norms import store_normed
from .results import TOTALS, total_of
from .segments import Slot, Slots

_WIDEST_BOX = 16  # results
_BAND = 8  # Without roles, so many tiles along M run together, and share B in L2.


@dataclass(frozen=True)
class Tiling:
    """A task computes `rows` by `columns` results, `k` along K at a time, for one of `splits` parts of K.

    Attributes:
        operands: The left one, and then each right one.
        routes: For each, the fields of its `Place` that the operand does not give.
        results: The outputs' two sides.
        swapped: Rows run along N.
    """

    operands: Sequence[Operand]
    routes: Sequence[dict[str, Any]]
    results: tuple[Axes, Axes]
    rows: int
    columns: int
    k: int
    splits: int
    settings: Settings
    swapped: bool = False

    @property
    def cluster(self) -> int:
        return self.settings.roles.cluster if isinstance(self.settings.roles, Roles) else 1

    @property
    def height(self) -> int:
        """A task's results along M."""
        return self.columns if self.swapped else self.rows


def matmul_kernel(
    computation: Computation,
    matmul: Matmul,
    tiling: Tiling,
    outputs: list[Formula],
    split: ir.Var,
    slots: Slots | None,
) -> tirx.Stmt:
    """`outputs` may use `split`, a task's part of K. With segments, `slots` has the tiles along M."""
    index, order = computation.index, -1 if tiling.swapped else 1
    shape, steps = (tiling.rows, tiling.columns), (tiling.rows * tiling.cluster, tiling.columns)
    _, *sides, depth = matmul.sizes
    down, across = map(tirx.ceildiv, sides[::order], steps)
    trips = tirx.ceildiv(depth, tiling.k * tiling.splits)
    flat = ir.Var("tile", index)
    grid = {split: tirx.const(tiling.splits, index)} | matmul.batch | {flat: down * across}
    band = max(BAND_ROWS // steps[0], 1)
    if slots:  # They are the outermost, so that the empty ones come last.
        down, across = slots.count, (down, across)[::order][1]
        band = min(-(-computation.usual(matmul.tiled_sizes[1]) // slots.height), band)
        others = {var: n for var, n in grid.items() if var not in {flat, slots.segments.number}}
        grid = {flat: down * across} | others
    count = size_of(grid, index)
    sums = [total_of(matmul), *TOTALS[1 : len(tiling.operands) - 1]]

    def results(number: ir.Expr, rank: ir.Expr) -> Window:
        code = VectorCode()
        if tiling.settings.roles or slots:
            number = clamped_index(count, "number", number, code)
            at = {
                var: clamped_index(grid[var], var.name, i, code) for var, i in unravel(number, grid).items()
            }
            row, column = in_bands(at.pop(flat), down, across, band, code)
            if slots:
                return in_a_segment(slots, slots.read(row, code), column, rank, at, code)
            row = row * tiling.cluster + rank
        else:  # TVM's own lowering, which may get this kernel, cannot take the registers of `in_bands`.
            at = {var: code.held(var.name, i) for var, i in unravel(number, grid).items()}
            own, height = at.pop(flat), math.gcd(constant(down) or 1, _BAND)
            row = code.held("row", own // height // across * height + own % height)
            column = code.held("column", own // height % across)
        corner = code.name("top", row * tiling.rows), code.name("left", column * tiling.columns)
        tile.define(code)
        return Window(tiling.results[::order], corner, steps, at)

    def in_a_segment(
        slots: Slots, slot: Slot, column: ir.Expr, rank: ir.Expr, at: Point, code: VectorCode
    ) -> Window:
        left = (column * tiling.cluster + rank if tiling.cluster > 1 else column) * shape[::order][1]
        corner, ends = (slot.top, code.name("left", left))[::order], (slot.end, None)[::order]
        tile.define(code, slot.top < slot.end)
        return Window(
            tiling.results[::order], corner, steps, {**at, slots.segments.number: slot.number}, ends
        )

    def operand(number: int, window: Window, trip: ir.Expr) -> Tile:
        own, side = tiling.operands[number], int(bool(number) != tiling.swapped)
        corner = window.corner[side], (window.fixed[split] * trips + trip) * tiling.k
        own_steps, ends = (steps[side], tiling.k * tiling.splits), (window.ends[side], None)
        window = Window((own.axes, own.k_axes), corner, own_steps, window.fixed, ends)
        place = Place(window, int(own.k_major), own.vector, across=own.across, is_load=own.is_load)
        name = ("left", "right", "gate")[number]
        return tile.load(name, own.value, replace(place, **tiling.routes[number]), (shape[side], tiling.k))

    def task(number: ir.Expr, rank: ir.Expr) -> None:
        window = results(number, rank)
        totals = [computed(shape, tirx.const(0, each.ty.dtype)) for each in sums]
        for trip in tile.loop(trips):
            left, *rights = (operand(i, window, trip) for i in range(len(tiling.operands)))
            pairs = ((left, right)[::order] for right in rights)
            totals = [product(a, b.T, total) for (a, b), total in zip(pairs, totals, strict=True)]
        box = math.gcd(_WIDEST_BOX, constant(list(tiling.results[1].values())[-1]) or 1)
        place = Place(window, int(not tiling.swapped), box)
        if any(formula.combine for formula in outputs):
            store_normed(outputs, totals[0], place)
        else:
            elements = {var: total.element for var, total in zip(sums, totals, strict=True)}
            tile.store(substitute(pairs_of(outputs), elements), place, shape)

    return tile.write_tasks(count, task, tiling.settings, computation.arch)
