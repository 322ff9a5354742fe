"""Reductions along the rows of some tensors together with sums down their columns, as a norm's gradients are.

A block takes rows in turns, and keeps its part of each column's sum in registers. So all is read once. A
second kernel adds up the blocks' parts, in a fixed order.
"""

from dataclasses import replace

from tvm import ir, tirx

from ...compute.axes import at_point, renumbering, with_merged_axes
from ...compute.computation import Axes, Computation, Formula, advances, ravel, size_of, unsuited
from ...compute.plans import Plan, allocating, cost_of, in_sequence
from ...compute.traffic import traffic_of
from ...compute.vector_code import vector_code
from ...ir.build import new_buffer
from ...ir.nodes import constant, loads_in
from ...tile import formulas as tile
from ...tile.language.values import computed
from ...tile.program import Settings
from ..window.match import lead_of
from .config import RowConfig, choose_configs
from .kernel import RowKernel, rows
from .match import aligned_rows, in_batches, in_register_types
from .pieces import Rows

_THREADS_PER_SM = 768
_LEAST_TURNS = 4  # With fewer, the parts would be as large as the tensors.
_MOST_SUMS = 64  # in a thread's registers
_TURN_TRIPS = 4  # A turn's loads, shuffles and stores wait for each other.


def crossed(computation: Computation) -> Plan:
    along, sums, after = _read(computation)
    first = next(formula for formula in along if formula.combine)
    (test, config), *_ = choose_configs(computation, along, first)
    is_held = config.chunks and config.chunks * config.vector * len(sums) <= _MOST_SUMS
    if test is not True or not is_held or config.interleaved or config.peeled or config.parts > 1:
        raise unsuited("a block cannot hold its rows and their columns' sums")
    index, device = computation.index, computation.arch.device
    threads = config.threads_per_row * config.groups_per_block
    turns = -(-computation.count(first.axes) // config.rows)
    blocks = max(min(device.sm_count * max(_THREADS_PER_SM // threads, 1), turns // _LEAST_TURNS), 1)
    slots = {ir.Var("slot", index): tirx.const(blocks * config.rows, index)}
    size, place = size_of(slots | first.reduced, index), ravel(slots | first.reduced, index)
    parts = [
        new_buffer(f"{f.target.source.name}_parts", size, f.value.ty.dtype, "global")[place] for f in sums
    ]
    adding = [
        replace(f, value=x, axes=first.reduced, reduced=slots) for f, x in zip(sums, parts, strict=True)
    ]
    second = rows(replace(computation, formulas=[*adding, *after]))

    stored = [formula.target for formula in along if formula.is_output]
    work = [*(formula.value for formula in (*along, *sums)), *stored]
    traffic = traffic_of(computation, work, first.axes | first.reduced, config.vector)
    traffic = replace(traffic, memory=traffic.memory + sum(int(size) * x.ty.dtype.itemsize for x in parts))
    cost = cost_of(traffic, device, blocks, threads, turns / blocks * _TURN_TRIPS)
    kernel = _Kernel(along, computation, config, {})
    both = Plan((cost,), lambda: kernel.with_sums(sums, parts, slots, blocks))
    return in_sequence([*(allocating(part.source) for part in parts), both, second])


def _read(computation: Computation) -> tuple[list[Formula], list[Formula], list[Formula]]:
    """The formulas along rows, the sums down columns over the same axes, and the outputs from those sums."""
    reductions = [formula for formula in computation.formulas if formula.reduced]
    sums = [formula for formula in reductions if not _runs_along(formula)]
    if not 0 < len(sums) < len(reductions) or any(formula.combine is not tirx.Add for formula in sums):
        raise unsuited("it does not both reduce rows and sum columns")
    if computation.may_alias:
        raise unsuited("its outputs may be its inputs")
    totals = {formula.target.source for formula in sums}
    results = {formula.target.source for formula in reductions}
    along: list[Formula] = []
    after: list[Formula] = []
    for formula in computation.formulas:
        used = {load.source for load in loads_in(formula.value)} & results
        is_sum = formula.target.source in totals
        if (is_sum and used) or (used & totals and (formula.reduced or used - totals)):
            raise unsuited("its rows and its columns use each other's results")
        if not is_sum:
            (after if used & totals else along).append(formula)
    along = in_register_types(aligned_rows(along), computation.index)
    first = next(formula for formula in along if formula.combine)
    if any(not isinstance(formula.combine, type) for formula in along if formula.combine):
        raise unsuited("it has an argmax")
    turned = []
    for formula in sums:
        columns, lines = renumbering(formula.axes, first.reduced), renumbering(formula.reduced, first.axes)
        if not columns or not lines or not constant(size_of(first.reduced, computation.index)):
            raise unsuited("its columns' sums have other sizes than its rows")
        turned.append(at_point(formula, columns | lines, first.axes, first.reduced))
    merged = with_merged_axes([*along, *turned])
    return merged[: len(along)], merged[len(along) :], after


def _runs_along(formula: Formula) -> bool:
    lead = lead_of(formula)
    return lead is None or not formula.axes or not advances(lead, list(formula.axes)[-1], 1)


class _Kernel(RowKernel):
    def with_sums(
        self, sums: list[Formula], parts: list[ir.TensorLoad], slots: Axes, blocks: int
    ) -> tirx.Stmt:
        config: RowConfig = self.config
        reductions = [batch for batch in in_batches(self.formulas) if batch[0].combine]
        turns = tirx.ceildiv(size_of(self.axes, self.index), config.rows)

        def task(number: ir.Expr, _: ir.Expr) -> None:
            own = Rows(config, slots, number * config.rows, number * 0, 1, None, self.evaluate, False)
            places = [piece.place for piece in own.pieces(self.columns)]
            shape = config.layout(config.vector, 1).shape
            totals = [[computed(shape, formula.start) for _ in places] for formula in sums]
            for turn in tile.loop(tirx.ceildiv(turns - number, blocks)):
                taken = replace(own, axes=self.axes, top=(turn * blocks + number) * config.rows)
                self.totals = {}
                for batch in reductions:
                    self.reduce(batch, taken.pieces(self.columns))
                for formula, row in zip(sums, totals, strict=True):
                    terms = (
                        tile.load("terms", formula.value, x.place, shape) for x in taken.pieces(self.columns)
                    )
                    row[:] = [total + more for total, more in zip(row, terms, strict=True)]
                for formula in (formula for formula in self.formulas if formula.is_output):
                    self.output(formula, taken)
            for part, row in zip(parts, totals, strict=True):
                for place, total in zip(places, row, strict=True):
                    tile.store([(part, total.element)], place, shape)

        threads = config.threads_per_row * config.groups_per_block
        code = vector_code(self.computation, self.axes | self.columns)
        settings = Settings(threads=threads, has_barriers=True, code=code)
        return tile.write_tasks(tirx.const(blocks, self.index), task, settings, self.computation.arch)
