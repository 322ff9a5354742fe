"""Pooling, depthwise convolution, resizing, and any other reduction for which a thread of its own is best.

Each thread computes a small tile of results, and neighbouring threads take neighbouring tiles. It loads the
tile's inputs, halo included, once into registers, in vectors where they are aligned.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import tvm
from tvm import ir, tirx

from ...compute.axes import in_memory_order, with_merged_axes
from ...compute.computation import Axes, Computation, Formula, size_of, unravel, unsuited
from ...compute.plans import Plan
from ...compute.vector_code import Point, VectorCode, vector_code
from ...ir.build import in_register, substitute
from ...ir.nodes import constant
from ...tile import formulas as tile
from ...tile.language.values import computed
from ...tile.parts.spreads import Box, Evaluate, Spread, plainly, row_layout
from ...tile.parts.tiles import Window
from ...tile.program import Place, Settings
from ..elementwise import aligned_outputs
from ..matmul.match import suits_dlight
from ..reduction.match import aligned_rows, in_batches, in_register_types
from ..scan.match import is_scan
from .config import Side, WindowConfig, choose_config, choose_planes, cost_of_planes, cost_of_windows
from .match import WindowOperand, plane_of, with_operands


def window(computation: Computation) -> Plan:
    if not any(formula.combine for formula in computation.formulas):
        formulas = with_merged_axes(aligned_outputs(computation.formulas))
        if (plane := plane_of(formulas)) is None:
            raise unsuited("it has no reduction")
        config = choose_planes(computation, formulas, plane)
        cost = cost_of_planes(computation, formulas, config)
        return Plan((cost,), lambda: _Kernel(computation, formulas, config).launch([], []))
    formulas = in_register_types(aligned_rows(computation.formulas), computation.index)
    batch, *rest = in_batches(formulas)
    if any(formula.reduced for others in rest for formula in others):
        raise unsuited("it walks each row more than once")
    if suits_dlight(batch[0]) or any(map(is_scan, batch)):
        raise unsuited("it is a scan, or a matmul that our tiles do not take")
    output = next(formula for formula in formulas if formula.is_output)
    axes = in_memory_order(output.axes, output.target)
    formulas = with_merged_axes([replace(f, axes=axes) for group in (batch, *rest) for f in group])
    terms, operands = with_operands(formulas[: len(batch)])
    config = choose_config(computation, formulas, operands)
    cost = cost_of_windows(computation, formulas, operands, config)
    return Plan((cost,), lambda: _Kernel(computation, formulas, config).launch(terms, operands))


class _Kernel:
    """A tile's rows are results, of which each thread has its config's places. Its columns are the taps."""

    def __init__(self, computation: Computation, formulas: list[Formula], config: WindowConfig) -> None:
        self.computation, self.formulas, self.config = computation, formulas, config
        self.axes, index = formulas[0].axes, computation.index
        place, self.tap = (ir.Var(name, index) for name in ("place", "tap"))
        counts = {var: tirx.ceildiv(self.axes[var], side.count) for var, side in config.tile.items()}
        self.tiles: Axes = self.axes | counts
        self.rows = self.tiles | {place: tirx.const(len(config.places), index)}
        offsets = unravel(place, {var: side.count for var, side in config.tile.items()})
        lines = {var: self._line(var, side, offsets[var]) for var, side in config.tile.items()}
        self.at = {var: point for var, (point, _) in lines.items()}
        self.is_own = tirx.all(True, *(test for _, test in lines.values()))

    def _line(self, var: ir.Var, side: Side, i: ir.Expr) -> tuple[ir.Expr, ir.Expr | bool]:
        """Point `i` along an axis of the tile that `var` then numbers, and whether this thread stores it.

        All points exist: a last tile that would overhang is moved back, or else repeats the last point.
        """
        extent = self.axes[var]
        length = constant(extent)
        if length is None or side.step > 1:
            at = (var if side.step > 1 else var * side.count) + i * side.step
            fits = (i + 1) * side.step <= (length or 0)
            return tirx.Select(fits, at, tirx.min(at, extent - 1)), tirx.any(fits, at < extent)
        if not (repeated := -length % side.count):
            return var * side.count + i, True
        is_own = tirx.any(i >= repeated, var < length // side.count)
        return tirx.min(var * side.count, extent - side.count) + i, is_own

    def _place(self, number: ir.Expr, taps: int, evaluate: Evaluate) -> Place:
        places, zero = len(self.config.places), number * 0
        layout = row_layout(self.config.threads, places, 1, taps, 1, True)
        window = Window(
            (self.rows, {self.tap: zero + taps}), (number * layout.shape[0], zero), layout.shape, {}
        )
        return Place(window, spread=Spread(layout, (places, taps), "guarded", evaluate))

    def launch(self, terms: list[ir.Expr], operands: list[WindowOperand]) -> tirx.Stmt:
        config, reduced = self.config, self.formulas[0].reduced
        shape = config.threads * len(config.places), 1
        reductions = (formula for formula in self.formulas if formula.combine)
        batch = [replace(formula, value=term) for formula, term in zip(reductions, terms, strict=True)]

        def task(number: ir.Expr, _: ir.Expr) -> None:
            totals = [computed(shape, formula.start) for formula in batch]
            if batch:
                for fixed in _loops({var: n for var, n in reduced.items() if var not in config.unrolled}):
                    place = self._place(
                        number, len(config.taps), functools.partial(self._terms, operands, fixed)
                    )
                    totals = tile.fold(batch, totals, place, in_order=True)
            tiles = {formula.target.source: total for formula, total in zip(batch, totals, strict=True)}
            outputs = (formula for formula in self.formulas if formula.is_output)
            pairs = [(f.target, tile.from_tiles(f.target if f.combine else f.value, tiles)) for f in outputs]
            tile.store(substitute(pairs, self.at), self._place(number, 1, plainly), shape, self.is_own)

        settings = Settings(threads=config.threads, code=vector_code(self.computation, self.axes | reduced))
        blocks = tirx.ceildiv(size_of(self.tiles, self.computation.index), config.threads)
        return tile.write_tasks(blocks, task, settings, self.computation.arch)

    def _terms(
        self,
        operands: list[WindowOperand],
        fixed: Point,
        code: VectorCode,
        terms: Sequence[ir.Expr],
        box: Box,
    ) -> list[list[ir.Expr]]:
        """Computes each distinct value of each operand once, for all the results that use it."""
        places, taps, apart = self.config.places, self.config.taps, self.config.apart(self.axes)
        analyzer = tvm.sym.Analyzer()
        rows = [
            {**x, **{v: analyzer.simplify(substitute(i, x)) for v, i in self.at.items()}}
            for x in box.points[: len(places)]
        ]
        columns = [{var: tirx.const(i, var.ty.dtype) for var, i in tap.items()} for tap in taps]
        points = [{**rows[row], **fixed, **columns[column]} for row, column in box.owns]
        for x in operands:
            keys = [x.key(places[row] | taps[column], apart) for row, column in box.owns]
            distinct = dict(zip(keys, points, strict=True))
            values = zip(distinct, code.values(x.value, list(distinct.values())), strict=True)
            held = {key: in_register("patch", value, code.stmts) for key, value in values}
            points = [point | {x.stands_as: held[key]} for point, key in zip(points, keys, strict=True)]
        return [[substitute(term, point) for point in points] for term in terms]


def _loops(axes: Axes) -> Iterator[Point]:
    if not axes:
        yield {}
        return
    (var, extent), *rest = axes.items()
    for i in tile.loop(extent):
        for inner in _loops(dict(rest)):
            yield {var: i, **inner}
