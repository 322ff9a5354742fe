"""Pooling, depthwise convolution, resizing, and any other reduction for which a thread of its own is best.

Each thread computes a small tile of results, and neighbouring threads take neighbouring tiles. It loads the
tile's inputs, halo included, once into registers, in vectors where they are aligned.
"""

from collections import defaultdict
from dataclasses import replace

from tvm import ir, tirx

from ...compute.axes import in_memory_order, with_merged_axes
from ...compute.computation import Axes, Computation, Formula, size_of, unravel, unsuited
from ...compute.reducers import updated
from ...compute.vector_code import VectorCode, below, vector_code
from ...ir.build import launch, mapped, new_buffer, sequence, serial, substitute, when
from ...ir.nodes import constant
from ..elementwise import aligned_outputs
from ..matmul.match import suits_dlight
from ..reduction.match import aligned_rows, in_batches, in_register_types
from ..scan.match import is_scan
from .config import Side, WindowConfig, choose_config, choose_planes
from .match import Offsets, WindowOperand, plane_of, with_operands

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
    formulas = with_merged_axes([replace(f, axes=axes) for group in (batch, *rest) for f in group])
    terms, operands = with_operands(formulas[: len(batch)])
    config = choose_config(computation, formulas, operands)
    return _Kernel(computation, formulas, config).launch(terms, operands)


class _Kernel:
    def __init__(self, computation: Computation, formulas: list[Formula], config: WindowConfig) -> None:
        self.computation = computation
        self.formulas = formulas
        self.config = config
        self.batch = [formula for formula in formulas if formula.combine]
        self.axes = formulas[0].axes
        self.block, self.thread = (ir.Var(name, computation.index) for name in ("block", "thread"))
        counts = {var: tirx.ceildiv(self.axes[var], side.count) for var, side in config.tile.items()}
        self.tiles: Axes = self.axes | counts
        self.number = self.block * config.threads + self.thread
        self.code = VectorCode()
        self.tile = self.code.named(unravel(self.number, self.tiles))
        self.lines = {var: self._line(var, side) for var, side in config.tile.items()}
        count = len(config.places)
        self.totals = {
            f.target.source: new_buffer(f"{f.target.source.name}_own", count, f.value.ty.dtype)
            for f in self.batch
        }

    def _line(self, var: ir.Var, side: Side) -> list[tuple[ir.Expr, ir.Expr | bool]]:
        """Each of the tile's points along an axis, and the condition under which this thread stores it.

        All of them exist: a last tile that would overhang is moved back, or else repeats the last point.
        """
        tile, extent = self.tile[var], self.axes[var]
        length = constant(extent)
        if length is None or side.step > 1:
            first = tile if side.step > 1 else tile * side.count
            line: list[tuple[ir.Expr, ir.Expr | bool]] = []
            for i in range(side.count):
                at = first + i * side.step
                fits = (i + 1) * side.step <= (length or 0)
                point = at if fits else self.code.name(var.name, tirx.min(at, extent - 1))
                line.append((point, fits or at < extent))
            return line
        if not (repeated := -length % side.count):
            return [(tile * side.count + i, True) for i in range(side.count)]
        first = self.code.name(var.name, tirx.min(tile * side.count, extent - side.count))
        return [(first + i, i >= repeated or tile < length // side.count) for i in range(side.count)]

    def _point(self, at: Offsets) -> dict[ir.Var, ir.Expr]:
        point = self.tile | {var: line[at[var]][0] for var, line in self.lines.items()}
        return point | {var: tirx.const(at[var], var.ty.dtype) for var in self.config.unrolled if var in at}

    def launch(self, terms: list[ir.Expr], operands: list[WindowOperand]) -> tirx.Stmt:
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
        grid = {"blockIdx.x": (self.block, blocks), "threadIdx.x": (self.thread, config.threads)}
        return launch(grid, body)

    def _accumulate(self, terms: list[ir.Expr], operands: list[WindowOperand]) -> tirx.Stmt:
        """Computes each distinct value of each operand, and then combines each result's terms in order."""
        config = self.config
        apart = config.apart(self.axes)
        code = vector_code(self.computation, self.axes | self.formulas[0].reduced)
        points = [place | tap for place in config.places for tap in config.taps]
        fills = []
        held = {}
        for x in operands:
            distinct = {x.key(point, apart): point for point in points}
            patch = new_buffer("patch", len(distinct), x.value.ty.dtype)
            values = code.values(x.value, list(map(self._point, distinct.values())))
            fills.append(tirx.AllocBuffer(patch))
            fills += (tirx.BufferStore(patch, v, [i]) for i, v in enumerate(values))
            held[x.stands_as] = {key: patch[i] for i, key in enumerate(distinct)}

        def terms_at(at: Offsets) -> list[ir.Expr]:
            values = {x.stands_as: held[x.stands_as][x.key(at, apart)] for x in operands}
            return list(substitute(terms, self._point(at) | values))

        for i, place in enumerate(config.places):
            totals = [total[i] for total in self.totals.values()]
            own = [terms_at(place | tap) for tap in config.taps]
            fills += updated(self.batch, totals, own, in_order=True)
        return sequence([*code.stmts, *fills])

    def _stores(self) -> list[tirx.Stmt]:
        def from_registers(x: ir.TensorLoad) -> ir.Expr:
            return self.totals[x.source][_PLACE].astype(x.ty.dtype) if x.source in self.totals else x

        swap = (ir.TensorLoad, from_registers)
        outputs = [formula for formula in self.formulas if formula.is_output]
        work = [(f.target, mapped(f.target if f.combine else f.value, swap)) for f in outputs]
        groups = defaultdict(list)  # Points that are stored under the same conditions can form vectors.
        for i, place in enumerate(self.config.places):
            tested = tuple((var, n) for var, n in place.items() if self.lines[var][n][1] is not True)
            groups[tested].append(self._point(place) | {_PLACE: tirx.const(i)})
        stmts = []
        for tested, points in groups.items():
            stmt = vector_code(self.computation, self.axes).assign(work, points)
            stmts.append(when(not tested or tirx.all(*(self.lines[var][i][1] for var, i in tested)), stmt))
        return stmts
