"""Reductions, with what is fused around them: softmax, normalisations, sums and GEMV, along any axis.

A group of threads shares each row. If the row is used again and fits in their registers, it is read once.
Blocks that share a row combine their results within a cluster. Or each stores its own in a workspace, and the
next kernel starts by combining those.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from tvm import ir, tirx

from ...compute.axes import stride_of, with_merged_axes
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
from ...compute.reducers import members, updated
from ...compute.vector_code import Point, VectorCode, as_multiple_or_not, below, vector_code
from ...ir.build import first_of, in_register, launch, mapped, new_buffer, sequence, serial, substitute, when
from ...ir.nodes import constant, loads_in
from ...tile.parts.reduce import leave_cluster, reduce, reduce_over_cluster
from ...tile.parts.tiles import BlockThreads, Fragment, fragment
from ..window.match import lead_of
from .config import RowConfig, choose_configs
from .match import aligned_rows, in_batches, in_register_types, with_online_softmax

# Adds the work on some columns, which counts only where its last argument holds.
Use = Callable[[VectorCode, list[Point], ir.Expr | bool], None]

_OWN_ROW = ir.Var("own_row", "int32")  # Which of a thread's rows a result belongs to.


def rows(computation: Computation) -> tirx.Stmt:
    formulas = with_merged_axes(in_register_types(aligned_rows(computation.formulas), computation.index))
    configs = choose_configs(computation, formulas, next(formula for formula in formulas if formula.combine))
    return first_of([(test, _kernels(formulas, computation, config)) for test, config in configs])


def _kernels(formulas: list[Formula], computation: Computation, config: RowConfig) -> tirx.Stmt:
    if config.chunks is None or config.is_cluster:
        formulas = with_online_softmax(formulas)
    reductions = [batch for batch in in_batches(formulas) if batch[0].combine]
    outputs = [formula for formula in formulas if not formula.combine]
    if config.parts == 1 or config.is_cluster:
        kernel = _Kernel(formulas, computation, config, is_split=config.is_cluster)
        for batch in reductions:
            kernel.reduce(batch)
        kernel.finish(formulas)
        return kernel.launch()
    size = size_of(formulas[0].axes, computation.index) * config.parts
    dtypes = {formula.target.source: formula.value.ty.dtype for formula in formulas if formula.combine}
    workspaces = {b: new_buffer(f"{b.name}_parts", size, dtype, "global") for b, dtype in dtypes.items()}
    stmts = [tirx.AllocBuffer(workspace) for workspace in workspaces.values()]
    for number, batch in enumerate([*reductions, outputs]):
        kernel = _Kernel(formulas, computation, config, is_split=any(formula.reduced for formula in batch))
        for earlier in reductions[:number]:
            kernel.gather(earlier, workspaces)
        if batch is outputs:
            kernel.finish(formulas)
        else:
            kernel.reduce(batch)
            kernel.leave(batch, workspaces)
        stmts.append(kernel.launch())
    return sequence(stmts)


class _Kernel:
    """One kernel under construction. Its public methods append the steps of the algorithm."""

    def __init__(
        self, formulas: list[Formula], computation: Computation, config: RowConfig, is_split: bool = False
    ) -> None:
        self.index = index = computation.index
        self.config = config
        self.parts = config.parts if is_split else 1
        outputs = [formula.target for formula in formulas if formula.is_output]
        # In a call in place, a thread that repeats another's work must not load what that one overwrites.
        self.overwritten = set()
        if computation.may_alias:
            inputs = (load.source for load in loads_in([formula.value for formula in formulas]))
            self.overwritten = {x for x in inputs if any(may_be_one_array(x, y.source) for y in outputs)}
        # `position` is the thread's place among those that share its rows.
        self.block, group, self.position = (ir.Var(name, index) for name in ("block", "group", "position"))
        pairs = (self.position, config.threads_per_row), (group, config.groups_per_block)
        self.x, self.y = pairs[::-1] if config.interleaved else pairs
        block = self.block
        self.part = ir.Var("part", index) if is_split else tirx.const(0, index)
        if config.is_cluster:
            self.part, block = self.block % config.parts, self.block // config.parts
        self.place = self.part * config.threads_per_row + self.position
        self.exchanged: list[ir.Var] = []
        self.columns: Axes = next(formula.reduced for formula in formulas if formula.reduced)
        self.totals: dict[ir.Var, Fragment] = {}
        self.new_code = functools.partial(vector_code, computation, formulas[0].axes | self.columns)
        self.code = self.new_code()
        self.walks = 0
        self.lead = lead_of(next(formula for formula in formulas if formula.combine))
        self.axes = formulas[0].axes
        own_rows = config.rows_per_thread
        groups = self.axes | {var: self.axes[var] // own_rows for var in list(self.axes)[-1:]}
        self.count = size_of(groups, index)
        # Threads past the last row repeat it, so that every thread reaches the reductions.
        row = block * config.groups_per_block + group
        self.is_real = config.groups_per_block == 1 or below(row, self.count, config.groups_per_block)
        self.group = self.code.name("row", row if self.is_real is True else tirx.min(row, self.count - 1))
        at = self.code.named(unravel(self.group, groups))
        self.rows: list[Point] = [
            at | {var: at[var] * own_rows + v for var in list(self.axes)[-1:]} | {_OWN_ROW: tirx.const(v)}
            for v in range(own_rows)
        ]

    def launch(self) -> tirx.Stmt:
        blocks = tirx.ceildiv(self.count, self.config.groups_per_block)
        if self.config.is_cluster:
            rank = ir.Var("rank", self.index), self.parts
            grid = {"blockIdx.x": (self.block, blocks * self.parts), "clusterCtaIdx.x": rank}
        else:
            grid = {"blockIdx.y": (self.part, self.parts)} if self.parts > 1 else {}
            grid["blockIdx.x"] = self.block, blocks
        return launch(grid | {"threadIdx.y": self.y, "threadIdx.x": self.x}, self.code.body)

    def reduce(self, batch: list[Formula]) -> None:
        self._combine(batch, self._along_the_row)
        if self.config.is_cluster:
            totals = [self.totals[formula.target.source].buffer for formula in batch]
            shared, stmts = reduce_over_cluster(batch, totals, self.parts, self.position.equal(0))
            self.exchanged += shared
            self.code.stmts += stmts
        if self.parts == 1 or self.config.is_cluster:
            self._after_the_last_nan(batch)

    def leave(self, batch: list[Formula], workspaces: dict[ir.Var, ir.Var]) -> None:
        for source in (formula.target.source for formula in batch):
            total = self.totals[source].buffer[_OWN_ROW]
            self._store_once(self._slot(workspaces[source], self.part), total, self.position.equal(0))

    def gather(self, batch: list[Formula], workspaces: dict[ir.Var, ir.Var]) -> None:
        """Combines the partial results that the blocks of an earlier kernel stored."""
        part = ir.Var("part", self.index)
        parts, threads = self.config.parts, self.config.threads_per_row

        def over_parts(use: Use) -> None:
            for start in range(0, parts, threads):
                own = self.position + start
                point = {part: self.code.name("part", tirx.min(own, tirx.const(parts - 1, self.index)))}
                use(self.code, [point], start + threads <= parts or own < parts)

        slots = (replace(s, value=self._slot(workspaces[s.target.source], part)) for s in batch)
        self._combine(list(slots), over_parts)
        self._after_the_last_nan(batch)

    def finish(self, formulas: list[Formula]) -> None:
        """Stores the outputs."""
        arrive, wait = leave_cluster(self.exchanged)
        if self.exchanged:
            self.code.stmts.append(arrive)
        for formula in (formula for formula in formulas if formula.is_output):
            self._output(replace(formula, value=formula.target, reduced={}) if formula.combine else formula)
        if self.exchanged:
            self.code.stmts.append(wait)

    def _after_the_last_nan(self, batch: list[Formula]) -> None:
        """Rescans a row from its last NaN, where TVM's argmax restarts. That is rare, so each thread does."""
        for pair in (batch[own] for own in members(batch)):
            restarts = getattr(pair[0].combine, "nan", "") == "restarts"
            if not restarts or "float" not in str(pair[0].value.ty.dtype):
                continue
            if self.overwritten:
                raise unsuited("an argmax may have to read again what an output overwrites")
            for row in self.rows:
                totals = [self.totals[formula.target.source].load((row[_OWN_ROW], 0)) for formula in pair]
                code = VectorCode()
                step = ir.Var("step", self.index)
                stmts: list[tirx.Stmt] = []
                first = in_register("first", totals[1] + 1, stmts)
                column = {v: code.held(v.name, i) for v, i in unravel(first + step, self.columns).items()}
                point = {**row, **column}
                term = [self._values(code, formula.value, [point], True)[0] for formula in pair]
                body = sequence([*code.stmts, *updated(pair, totals, [term], in_order=True)])
                stmts.append(serial(step, size_of(self.columns, self.index) - first, body))
                self.code.stmts.append(when(tirx.isnan(totals[0]), sequence(stmts)))

    def _output(self, formula: Formula) -> None:
        def use(code: VectorCode, columns: list[Point], counts: ir.Expr | bool) -> None:
            points = self._points(columns)
            stores = code.stores(formula.target, points, self._values(code, formula.value, points, counts))
            code.stmts.append(when(self.is_real, when(counts, stores)))

        if formula.reduced:
            self._along_the_row(use)
        else:
            self._store_once(formula.target, formula.value, self.place.equal(0))

    def _store_once(self, target: ir.TensorLoad, value: ir.Expr, condition: ir.Expr) -> None:
        stores = self.code.stores(target, self.rows, self._values(self.code, value, self.rows, condition))
        self.code.stmts.append(when(self.is_real, when(condition, stores)))

    def _slot(self, workspace: ir.Var, part: ir.Expr) -> ir.TensorLoad:
        row = ravel(self.axes, self.index)
        if self.config.interleaved:
            return workspace[part * size_of(self.axes, self.index) + row]
        return workspace[row * self.config.parts + part]

    def _values(
        self, code: VectorCode, value: ir.Expr, points: list[Point], counts: ir.Expr
    ) -> list[ir.Expr]:
        """`value` at each point, with totals read from registers. It is used only where `counts` holds."""
        totals = self.totals

        def swap(x: ir.TensorLoad) -> ir.Expr:
            return totals[x.source].buffer[_OWN_ROW].astype(x.ty.dtype) if x.source in totals else x

        conditions = [condition for condition in (self.is_real, counts) if condition is not True]
        guards = dict.fromkeys(self.overwritten, tirx.all(*conditions)) if conditions else {}
        return code.values(mapped(value, (ir.TensorLoad, swap)), points, guards)

    def _points(self, columns: list[Point]) -> list[Point]:
        return [{**row, **column} for column in columns for row in self.rows]

    def _combine(self, batch: list[Formula], walk: Callable[[Use], None]) -> None:
        """Each thread combines the columns that `walk` gives it. Then the row's threads combine theirs."""
        layout = self.config.partials
        partials = [fragment(f"{f.target.source.name}_own", f.value.ty.dtype, layout) for f in batch]
        self.code.stmts += [partial.allocate(f.start) for f, partial in zip(batch, partials, strict=True)]

        def use(code: VectorCode, columns: list[Point], counts: ir.Expr | bool) -> None:
            values = (self._values(code, formula.value, self._points(columns), counts) for formula in batch)
            terms = list(zip(*values, strict=True))
            count = len(self.rows)
            updates = []
            for row in range(count):
                updates += updated(batch, [partial.load((row, 0)) for partial in partials], terms[row::count])
            is_real = self.is_real if self.overwritten else True
            code.stmts.append(when(is_real, when(counts, sequence(updates))))

        walk(use)
        totals, stmts = reduce(batch, partials, BlockThreads(*self.x, self.y[0]))
        self.code.stmts += stmts
        self.totals |= {formula.target.source: total for formula, total in zip(batch, totals, strict=True)}

    def _along_the_row(self, use: Use) -> None:
        """Walks a row. A symbolic last axis goes inside loops over the others, so nothing divides by it."""
        *outer, last = whole = self.columns
        self.walks += 1
        if not outer or constant(whole[last]) is not None:
            self._along_a_line(self.code, use, {})
            return
        fixed: Point = {var: ir.Var(var.name, self.index) for var in outer}

        def within(code: VectorCode, columns: list[Point], counts: ir.Expr | bool) -> None:
            use(code, [{**fixed, **column} for column in columns], counts)

        self.columns = {last: whole[last]}
        code = self.new_code()
        self._along_a_line(code, within, fixed)
        self.columns = whole
        loops = code.body
        for var in reversed(outer):
            loops = serial(fixed[var], whole[var], loops)
        self.code.stmts.append(loops)

    def _along_a_line(self, code: VectorCode, use: Use, fixed: Point) -> None:
        config = self.config
        length = size_of(self.columns, self.index)
        if config.peeled:
            self._peeled(code, use, length, fixed)
        elif config.chunks:
            self._chunks(code, use, self.place, length // config.vector, config.chunks)
        elif config.vector == 1 or constant(list(self.columns.values())[-1]) is not None:
            code.stmts.append(self._loop(use, length // config.vector))
        else:
            narrow = self.new_code()
            self._peeled(narrow, use, length, fixed)
            wide = functools.partial(self._loop, use)
            code.stmts.append(as_multiple_or_not(length, config.vector, wide, narrow.body))

    def _peeled(self, code: VectorCode, use: Use, length: ir.Expr, fixed: Point) -> None:
        """Walks unaligned rows: in vectors from the first aligned element, and the two ends singly."""
        (column,) = self.columns
        vector, held = self.config.vector, self.config.chunks
        start = tirx.const(0, self.index)
        if self.lead is not None and stride_of(self.lead.indices[0], column) == 1:
            start = substitute(self.lead.indices[0], {**self.rows[0], **fixed, column: start})
        first = code.name("first_chunk", tirx.ceildiv(start, vector))
        head = code.name("head", tirx.min(first * vector - start, length))
        chunks = code.name("chunks", (length - head) // vector)
        edge = code.name("edge", tirx.Select(self.place < head, self.place, self.place + chunks * vector))

        def shifted(inner: VectorCode, columns: list[Point], counts: ir.Expr | bool) -> None:
            use(inner, [{column: first * vector + p[column] - start} for p in columns], counts)

        if held:
            self._chunks(code, shifted, self.place, chunks, held, least=int(length) // vector - 1)
            use(code, [{column: code.name("last", tirx.min(edge, length - 1))}], edge < length)
        else:
            ends = VectorCode()
            use(ends, [{column: edge}], True)
            code.stmts += [self._loop(shifted, chunks), when(edge < length, ends.body)]

    def _loop(self, use: Use, chunks: ir.Expr, sizes: Point | None = None) -> tirx.Stmt:
        """Walks the row in a loop. Every second walk goes backwards, to start with data that is cached."""
        step = ir.Var("step", self.index)
        stride = self.config.threads_per_row * self.config.unrolled
        steps = tirx.ceildiv(chunks, stride * self.parts)
        code = self.new_code()
        first = ((step if self.walks % 2 else steps - 1 - step) * self.parts + self.part) * stride
        self._chunks(code, use, first + self.position, chunks, self.config.unrolled, sizes)
        return serial(step, steps, code.body)

    def _chunks(
        self,
        code: VectorCode,
        use: Use,
        first: ir.Expr,
        end: ir.Expr,
        count: int,
        sizes: Point | None = None,
        least: int = 0,
    ) -> None:
        """Handles `count` chunks. One past the end reloads the last, so that no load is behind a branch."""
        threads, vector = self.config.threads_per_row, self.config.vector
        known = constant(end)
        *_, last = self.columns
        is_held = first.same_as(self.place)
        stride = threads * (self.parts if is_held else 1)
        axes = self.columns | {last: self.columns[last] // vector}
        is_exact = known is not None and known % (threads * count * self.parts) == 0
        for number in range(count):
            chunk = first + number * stride
            inside = is_exact or (is_held and (number + 1) * stride <= (known or least))
            at = code.named(unravel(code.name("chunk", chunk if inside else tirx.min(chunk, end - 1)), axes))
            columns = ({**(sizes or {}), **at, last: at[last] * vector + v} for v in range(vector))
            use(code, list(columns), True if inside else chunk < end)
