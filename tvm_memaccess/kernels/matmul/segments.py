"""Matmuls whose rows come in *segments*, each with a right operand of its own, as a mixture's experts have.

Such a sum also runs over the segments, and its term is `if_then_else(start <= row and row < end, ..., 0)`.
The ends are data. A small kernel first lists the tiles that they make, so that no count goes to the host.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import ir, tirx

from ...compute.computation import SEGMENTS, Formula, unsuited
from ...compute.plans import Cost, Plan, allocating, in_sequence
from ...compute.reducers import assign
from ...compute.vector_code import VectorCode
from ...ir.build import in_register, launch, new_buffer, sequence, serial, when
from ...ir.nodes import name_of, nodes_in
from ...tile.parts.walk import clamped_index

_THREADS = 128


@dataclass(frozen=True)
class Segments:
    """Segment `number` has the rows from the end of the one before it up to `end`. The last has the rest."""

    number: ir.Var
    count: ir.Expr
    end: ir.Expr
    row: ir.Var
    rows: ir.Expr


def product_in(formula: Formula) -> ir.Expr:
    """The formula's term, without any test of its segment."""
    is_tested = SEGMENTS in formula.notes and name_of(formula.value) == "prim.if_then_else"
    return formula.value.args[1] if is_tested else formula.value


def as_batch(formula: Formula) -> tuple[Formula, Segments | None]:
    """The formula with its segments as a batch axis, and without their test."""
    if (value := product_in(formula)).same_as(formula.value):
        return formula, None
    test = getattr(formula.value.args[0], "b", None)
    row, end = (test.a, test.b) if isinstance(test, tirx.LT) else (None, None)
    row = row.value if isinstance(row, tirx.Cast) else row
    numbers = [var for var in formula.reduced if var in set(nodes_in(end, ir.Var))]
    if end is None or not isinstance(row, ir.Var) or len(numbers) != 1:
        raise unsuited("its segments are not ranges of one axis")
    (number,) = numbers
    segments = Segments(number, formula.reduced[number], end.astype(row.ty.dtype), row, formula.axes[row])
    reduced = {var: n for var, n in formula.reduced.items() if not var.same_as(number)}
    return replace(
        formula, value=value, axes={number: segments.count} | formula.axes, reduced=reduced
    ), segments


class Slot(NamedTuple):
    """A tile's segment, its first row, and where its segment ends. It is empty unless `top < end`."""

    number: ir.Expr
    top: ir.Expr
    end: ir.Expr


class Slots:
    """A workspace that lists tiles of `height` rows. It has room for any ends, and empty slots come last."""

    def __init__(self, segments: Segments, height: int) -> None:
        self.segments, self.height = segments, height
        self.count = tirx.min((segments.rows + segments.count * (height - 1)) // height, segments.rows)
        self.table = new_buffer("slots", self.count * len(Slot._fields), segments.row.ty.dtype, "global")

    def read(self, slot: ir.Expr, code: VectorCode) -> Slot:
        bounds = self.segments.count, self.segments.rows, self.segments.rows + 1
        fields = enumerate(zip(Slot._fields, bounds, strict=True))
        return Slot(
            *(clamped_index(n, name, self.table[slot + self.count * i], code) for i, (name, n) in fields)
        )

    def plan(self) -> Plan:
        return in_sequence([allocating(self.table), Plan((Cost(),), self._kernel)])

    def _kernel(self) -> tirx.Stmt:
        """A thread for each slot walks the segments. An end before its start counts as an empty segment."""
        segments, index = self.segments, self.segments.row.ty.dtype
        block, thread = (ir.Var(name, index) for name in ("block", "thread"))
        slot, zero = block * _THREADS + thread, tirx.const(0, index)
        first: list[tirx.Stmt] = []
        found = Slot(*(in_register(name, zero, first) for name in Slot._fields))
        start, tile = in_register("start", zero, first), in_register("tile", slot, first)
        step: list[tirx.Stmt] = []
        end = in_register("stop", tirx.max(segments.end, start), step)
        tiles = in_register("tiles", tirx.ceildiv(end - start, self.height), step)
        own = Slot(segments.number, start + tile * self.height, end)
        step.append(when(tirx.And(tile >= 0, tile < tiles), sequence(map(assign, found, own))))
        step += [assign(tile, tile - tiles), assign(start, end)]
        stores = (assign(self.table[slot + self.count * i], field) for i, field in enumerate(found))
        body = sequence([*first, serial(segments.number, segments.count, sequence(step)), *stores])
        grid = {"blockIdx.x": (block, tirx.ceildiv(self.count, _THREADS)), "threadIdx.x": (thread, _THREADS)}
        return launch(grid, when(slot < self.count, body))
