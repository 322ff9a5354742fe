"""Pooling, depthwise convolution, resizing, and any other reduction for which a thread of its own is best.

Each thread computes a small tile of results, and neighbouring threads take neighbouring tiles. It loads the
tile's inputs, halo included, once into registers, in vectors where they are aligned.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...ir.build import launch, mapped, new_buffer, sequence, serial, substitute, when
from ...ir.nodes import constant
from ..axes import in_memory_order, with_merged_axes
from ..computation import Axes, Computation, Formula, size_of, unravel, unsuited
from ..elementwise import aligned_outputs
from ..matmul.match import suits_dlight
from ..reducers import updated
from ..reduction.match import aligned_rows, in_batches, in_register_types
from ..scan.match import is_scan
from ..tile.vector_code import VectorCode, below, vector_code
from .config import Side, WindowConfig, choose_config, choose_planes
from .match import Offsets, Operand, plane_of, with_operands

_PLACE = ir.Var("place", "int32")  # Which of a thread's results is meant.


def window(computation: Computation) -> tirx.Stmt:
    if not any(formula.combine for formula in computation.formulas):
        formulas = with_merged_axes(aligned_outputs(computation.formulas))
        if (plane := plane_of(formulas)) is None:
            raise unsuited("it has no reduction")
        return _Kernel(computation, formulas, choose_planes(computation, formulas, plane)).launch([], [])
    formulas = in_register_types(aligned_rows(computation.formulas), computation.index)
    batch, *rest = in_batches(formulas)
    if any(formula.reduced for others in rest for formula in others):
        raise unsuited("it walks each row more than once")
    if suits_dlight(batch[0]) or any(map(is_scan, batch)):
        raise unsuited("it is a scan, or a matmul that our tiles do not take")
    output = next(formula for formula in formulas if formula.is_output)
    axes = in_memory_order(output.axes, output.target)
    formulas = with_merged_axes(
        [replace(formula, axes=axes) for group in (batch, *rest) for formula in group]
    )
    terms, operands = with_operands(formulas[: len(batch)])
    config = choose_config(computation, formulas, operands)
    return _Kernel(computation, formulas, config).launch(terms, operands)


class _Kernel:
    def __init__(self, computation: Computation, formulas: list[Formula], config: WindowConfig) -> None:
        self.computation, self.formulas, self.config = computation, formulas, config
        self.batch, self.axes = [formula for formula in formulas if formula.combine], formulas[0].axes
        self.block, self.thread = (ir.Var(name, computation.index) for name in ("block", "thread"))
        self.tiles: Axes = self.axes | {
            var: tirx.ceildiv(self.axes[var], s.count) for var, s in config.tile.items()
        }
        self.number, self.code = self.block * config.threads + self.thread, VectorCode()
        self.tile = self.code.named(unravel(self.number, self.tiles))
        self.lines = {var: self._line(var, side) for var, side in config.tile.items()}
        count = len(config.places)
        self.totals = {
            f.target.source: new_buffer(f"{f.target.source.name}_own", count, f.value.ty.dtype)
            for f in self.batch
        }

    def _line(self, var: ir.Var, side: Side) -> list[tuple[ir.Expr, Any]]:
        """Each of the tile's points along an axis, and the condition under which this thread stores it.

        All of them exist: a last tile that would overhang is moved back, or else repeats the last point.
        """
        tile, extent, length = self.tile[var], self.axes[var], constant(self.axes[var])
        if length is None or side.step > 1:
            first = tile if side.step > 1 else tile * side.count
            points = [
                (first + i * side.step, (i + 1) * side.step <= (length or 0)) for i in range(side.count)
            ]
            return [
                (i, True) if fits else (self.code.name(var.name, tirx.min(i, extent - 1)), i < extent)
                for i, fits in points
            ]
        if not (repeated := -length % side.count):
            return [(tile * side.count + i, True) for i in range(side.count)]
        first = self.code.name(var.name, tirx.min(tile * side.count, extent - side.count))
        return [(first + i, i >= repeated or tile < length // side.count) for i in range(side.count)]

    def _point(self, at: Offsets) -> dict[ir.Var, ir.Expr]:
        point = self.tile | {var: line[at[var]][0] for var, line in self.lines.items()}
        return point | {var: tirx.const(at[var], var.ty.dtype) for var in self.config.unrolled if var in at}

    def launch(self, terms: list[ir.Expr], operands: list[Operand]) -> tirx.Stmt:
        config, stmts = self.config, self.code.stmts
        for formula, total in zip(self.batch, self.totals.values(), strict=True):
            starts = (tirx.BufferStore(total, formula.start, [i]) for i in range(len(config.places)))
            stmts += [tirx.AllocBuffer(total), *starts]
        work = self._accumulate(terms, operands)
        for var, extent in reversed(self.formulas[0].reduced.items()):
            work = work if var in config.unrolled else serial(var, extent, work)
        count = size_of(self.tiles, self.computation.index)
        body = when(below(self.number, count, config.threads), sequence([*stmts, work, *self._stores()]))
        blocks = tirx.ceildiv(count, config.threads)
        return launch(
            {"blockIdx.x": (self.block, blocks), "threadIdx.x": (self.thread, config.threads)}, body
        )

    def _accumulate(self, terms: list[ir.Expr], operands: list[Operand]) -> tirx.Stmt:
        """Computes each distinct value of each operand, and then combines each result's terms in order."""
        config, apart = self.config, self.config.apart(self.axes)
        code, fills, held = vector_code(self.computation, self.axes | self.formulas[0].reduced), [], {}
        for x in operands:
            distinct = {
                x.key(place | tap, apart): place | tap for place in config.places for tap in config.taps
            }
            patch = new_buffer("patch", len(distinct), x.value.ty.dtype)
            values = code.values(x.value, list(map(self._point, distinct.values())))
            fills += [
                tirx.AllocBuffer(patch),
                *(tirx.BufferStore(patch, v, [i]) for i, v in enumerate(values)),
            ]
            held[x.stands_as] = {key: patch[i] for i, key in enumerate(distinct)}

        def terms_at(at: Offsets) -> list[ir.Expr]:
            values = {x.stands_as: held[x.stands_as][x.key(at, apart)] for x in operands}
            return list(substitute(terms, self._point(at) | values))

        for i, place in enumerate(config.places):
            totals = [total[i] for total in self.totals.values()]
            fills += updated(
                self.batch, totals, [terms_at(place | tap) for tap in config.taps], in_order=True
            )
        return sequence([*code.stmts, *fills])

    def _stores(self) -> list[tirx.Stmt]:
        def from_registers(load: ir.TensorLoad) -> ir.Expr:
            return (
                self.totals[load.source][_PLACE].astype(load.ty.dtype) if load.source in self.totals else load
            )

        outputs = [formula for formula in self.formulas if formula.is_output]
        work = [
            (f.target, mapped(f.target if f.combine else f.value, (ir.TensorLoad, from_registers)))
            for f in outputs
        ]
        groups = defaultdict(
            list
        )  # Points that are stored under the same conditions can be stored in vectors.
        for i, place in enumerate(self.config.places):
            tested = tuple(
                (var, place[var]) for var, line in self.lines.items() if line[place[var]][1] is not True
            )
            groups[tested].append(self._point(place) | {_PLACE: tirx.const(i)})
        stmts = []
        for tested, points in groups.items():
            stmt = vector_code(self.computation, self.axes).assign(work, points)
            stmts.append(when(not tested or tirx.all(*(self.lines[var][i][1] for var, i in tested)), stmt))
        return stmts
