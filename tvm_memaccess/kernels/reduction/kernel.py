"""Reductions, with what is fused around them: softmax, normalisations, sums and GEMV, along any axis.

A group of threads shares each row. If the row is used again and fits in their registers, it is read once.
Blocks that share a row combine their results within a cluster. Or each stores its own in a workspace, and the
next kernel starts by combining those.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...compute.axes import with_merged_axes
from ...compute.computation import (
    Axes,
    Computation,
    Formula,
    may_be_one_array,
    ravel,
    size_of,
    unravel,
    unsuited,
)
from ...compute.plans import Plan
from ...compute.reducers import assign, members, updated
from ...compute.vector_code import VectorCode, vector_code
from ...ir.build import first_of, in_register, new_buffer, sequence, serial, substitute, when
from ...ir.nodes import constant, loads_in
from ...tile import formulas as tile
from ...tile.language.values import Tile
from ...tile.parts.across import for_each
from ...tile.parts.spreads import Box
from ...tile.parts.tiles import Coordinates, Fragment
from ...tile.program import Settings
from ..window.match import lead_of
from .config import RowConfig, choose_configs, costs_of
from .match import aligned_rows, in_batches, in_register_types, with_online_softmax
from .pieces import Piece, Rows, totals_over


def rows(computation: Computation) -> Plan:
    formulas = with_merged_axes(in_register_types(aligned_rows(computation.formulas), computation.index))
    configs = choose_configs(computation, formulas, next(formula for formula in formulas if formula.combine))

    def write() -> tirx.Stmt:
        return first_of([(test, _aligned_or_not(formulas, computation, config)) for test, config in configs])

    return Plan(costs_of(computation, formulas, computation.usual_arm(configs)), write)


def _aligned_or_not(formulas: list[Formula], computation: Computation, config: RowConfig) -> tirx.Stmt:
    """Rows of a symbolic length get one kernel for when they are whole vectors, and one that peels them."""
    length = list(next(formula.reduced for formula in formulas if formula.reduced).values())[-1]
    if config.vector == 1 or config.peeled or constant(length) is not None:
        return _kernels(formulas, computation, config)
    peeled = _kernels(formulas, computation, replace(config, peeled=True))
    if not isinstance(size := getattr(length, "value", length), ir.Var):
        return peeled
    whole = functools.partial(substitute, mapping={size: size // config.vector * config.vector})
    aligned = []
    for formula in formulas:
        reduced = {var: whole(extent) for var, extent in formula.reduced.items()}
        aligned.append(
            replace(formula, target=whole(formula.target), value=whole(formula.value), reduced=reduced)
        )
    return tirx.IfThenElse((size % config.vector).equal(0), _kernels(aligned, computation, config), peeled)


def _kernels(formulas: list[Formula], computation: Computation, config: RowConfig) -> tirx.Stmt:
    if config.chunks is None or config.is_cluster:
        formulas = with_online_softmax(formulas)
    reductions = [batch for batch in in_batches(formulas) if batch[0].combine]
    if config.parts == 1 or config.is_cluster:
        return RowKernel(formulas, computation, config, {}).written([], reductions, config.parts)
    size = size_of(formulas[0].axes, computation.index) * config.parts
    dtypes = {formula.target.source: formula.value.ty.dtype for formula in formulas if formula.combine}
    workspaces = {b: new_buffer(f"{b.name}_parts", size, dtype, "global") for b, dtype in dtypes.items()}
    kernel = RowKernel(formulas, computation, config, workspaces)
    stmts = [tirx.AllocBuffer(workspace) for workspace in workspaces.values()]
    stmts += (kernel.written(reductions[:i], [batch], config.parts) for i, batch in enumerate(reductions))
    has_rows = any(formula.reduced for formula in formulas if not formula.combine)
    return sequence([*stmts, kernel.written(reductions, [], config.parts if has_rows else 1)])


class RowKernel:
    def __init__(
        self,
        formulas: list[Formula],
        computation: Computation,
        config: RowConfig,
        workspaces: dict[ir.Var, ir.Var],
    ) -> None:
        self.formulas, self.computation, self.config, self.workspaces = (
            formulas,
            computation,
            config,
            workspaces,
        )
        self.index = index = computation.index
        self.axes = formulas[0].axes or {ir.Var("row", index): tirx.const(1, index)}
        self.columns: Axes = next(formula.reduced for formula in formulas if formula.reduced)
        self.totals: dict[ir.Var, Tile] = {}
        # In a call in place, a thread that repeats another's work must not load what that one overwrites.
        self.overwritten = set()
        if computation.may_alias:
            outputs = [formula.target.source for formula in formulas if formula.is_output]
            inputs = (load.source for load in loads_in([formula.value for formula in formulas]))
            self.overwritten = {x for x in inputs if any(may_be_one_array(x, y) for y in outputs)}

    def written(self, done: list[list[Formula]], own: list[list[Formula]], parts: int) -> tirx.Stmt:
        """A kernel that combines the parts that earlier ones left of `done`, and reduces its `own` batches.

        It leaves its part of those in the workspaces if there are any, and else stores the outputs.
        """
        config = self.config
        lead = lead_of(next(formula for formula in self.formulas if formula.combine))

        def task(number: ir.Expr, _: ir.Expr) -> None:
            self.totals = {}
            top = number // parts * config.rows
            rows = Rows(
                config, self.axes, top, number % parts, parts, lead, self.evaluate, not self.overwritten
            )
            for batch in done:
                self._gather(batch, rows)
                self._after_the_last_nan(batch, rows)
            for batch in own:
                self.reduce(batch, rows.pieces(self.columns))
                if self.workspaces:
                    pairs = [(self._slot(f, rows.part), self.totals[f.target.source].element) for f in batch]
                    tile.store(pairs, rows.once(), (config.rows, 1))
                    return
                self._after_the_last_nan(batch, rows)
            for formula in (formula for formula in self.formulas if formula.is_output):
                self.output(formula, rows)

        settings = Settings(
            threads=config.threads_per_row * config.groups_per_block,
            cluster=config.parts if config.is_cluster else 1,
            has_barriers=True,
            code=vector_code(self.computation, self.axes | self.columns),
        )
        count = tirx.ceildiv(size_of(self.axes, self.index), config.rows) * parts
        return tile.write_tasks(count, task, settings, self.computation.arch)

    def reduce(self, batch: list[Formula], pieces: Iterable[Piece]) -> None:
        self.totals |= totals_over(pieces, batch, self.config, self.totals)

    def _gather(self, batch: list[Formula], rows: Rows) -> None:
        part, parts, zero = ir.Var("part", self.index), self.config.parts, rows.top * 0
        place = replace(rows, parts=1).place(
            {part: zero + parts}, zero, 1, -(-parts // self.config.threads_per_row)
        )
        self.reduce([replace(f, value=self._slot(f, part)) for f in batch], [Piece(place, {})])

    def output(self, formula: Formula, rows: Rows) -> None:
        pair = (
            formula.target,
            tile.from_tiles(formula.target if formula.combine else formula.value, self.totals),
        )
        if formula.combine or not formula.reduced:
            tile.store([pair], rows.once(), (self.config.rows, 1), rows.part.equal(0))
            return
        for piece in rows.pieces(self.columns):
            tile.store([substitute(pair, piece.at)], piece.place, piece.shape)

    def _slot(self, formula: Formula, part: ir.Expr) -> ir.TensorLoad:
        workspace, row = self.workspaces[formula.target.source], ravel(self.axes, self.index)
        if self.config.interleaved:
            return workspace[part * size_of(self.axes, self.index) + row]
        return workspace[row * self.config.parts + part]

    def evaluate(self, code: VectorCode, values: Sequence[ir.Expr], box: Box) -> list[list[ir.Expr]]:
        guards = {} if box.exists is True else dict.fromkeys(self.overwritten, box.exists)
        return [code.values(value, box.points, guards) for value in values]

    def _after_the_last_nan(self, batch: list[Formula], rows: Rows) -> None:
        """Rescans a row from its last NaN, where TVM's argmax restarts. That is rare, so each thread does."""
        for pair in (batch[own] for own in members(batch)):
            restarts = getattr(pair[0].combine, "nan", "") == "restarts"
            if not restarts or "float" not in str(pair[0].value.ty.dtype):
                continue
            if self.overwritten:
                raise unsuited("an argmax may have to read again what an output overwrites")
            totals = [self.totals[formula.target.source] for formula in pair]
            args = [
                *(total.element for total in totals),
                *(tile.from_tiles(f.value, self.totals) for f in pair),
            ]
            for number, formula in enumerate(pair):
                write = functools.partial(self._rescanned, pair, number, rows.top)
                self.totals[formula.target.source] = tile.by_thread(write, totals[number], args)

    def _rescanned(
        self,
        pair: list[Formula],
        number: int,
        top: ir.Expr,
        result: Fragment,
        thread: ir.Expr,
        given: Callable[..., Any],
    ) -> tuple[tirx.Stmt, tirx.Stmt]:
        def row(own: Coordinates) -> tirx.Stmt:
            stmts: list[tirx.Stmt] = []
            totals = [in_register("total", given(i, own), stmts) for i in range(2)]
            first, step, code = (
                in_register("first", totals[1] + 1, stmts),
                ir.Var("step", self.index),
                VectorCode(),
            )
            place = tirx.min(
                top + result.layout.own_element(thread, own)[0], size_of(self.axes, self.index) - 1
            )
            at = unravel(place, self.axes) | unravel(first + step, self.columns)
            point = {var: code.held(var.name, i) for var, i in at.items()}
            term = [code.values(given(2 + i, own), [point])[0] for i in range(2)]
            body = sequence([*code.stmts, *updated(pair, totals, [term], in_order=True)])
            stmts.append(
                when(tirx.isnan(totals[0]), serial(step, size_of(self.columns, self.index) - first, body))
            )
            return sequence([*stmts, assign(result.load(own), totals[number])])

        return sequence([]), for_each(result.layout.own_shape, row)
