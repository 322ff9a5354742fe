"""Reductions, with what is fused around them: softmax, normalisations, sums and GEMV, along any axis.

A group of threads shares each row. If the row is used again and fits in their registers, it is read once.
Where several blocks share a row, each stores a partial result in a workspace, and the next kernel starts by
combining those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...ir.build import first_of, launch, mapped, new_buffer, sequence, serial, when
from ...ir.nodes import constant, loads_in
from ..computation import Axes, Computation, Formula, may_be_one_array, ravel, size_of, unravel
from ..tile.reduce import reduce
from ..tile.tiles import Fragment, Threads, fragment
from ..tile.vector_code import Point, VectorCode, as_multiple_or_not, below
from .config import RowConfig, choose_configs
from .match import aligned_rows, in_batches

# Adds the work on some columns, which counts only where its last argument holds.
Use = Callable[[VectorCode, list[Point], Any], None]

_OWN_ROW = ir.Var("own_row", "int32")  # Which of a thread's rows a result belongs to.


def rows(computation: Computation) -> tirx.Stmt:
    formulas = aligned_rows(computation.formulas)
    configs = choose_configs(computation, formulas, next(formula for formula in formulas if formula.combine))
    return first_of([(test, _kernels(in_batches(formulas), computation, config)) for test, config in configs])


def _kernels(batches: list[list[Formula]], computation: Computation, config: RowConfig) -> tirx.Stmt:
    formulas, index = [formula for batch in batches for formula in batch], computation.index
    if config.parts == 1:
        kernel = _Kernel(formulas, computation, config)
        for batch in batches:
            kernel.reduce(batch) if batch[0].combine else kernel.output(batch[0])
            kernel.output_totals(batch)
        return kernel.launch()
    reductions, size = [b for b in batches if b[0].combine], size_of(formulas[0].axes, index) * config.parts
    dtypes = {formula.target.source: formula.value.ty.dtype for formula in formulas if formula.combine}
    workspaces = {b: new_buffer(f"{b.name}_parts", size, dtype, "global") for b, dtype in dtypes.items()}
    stmts = [tirx.AllocBuffer(workspace) for workspace in workspaces.values()]
    outputs = [formula for formula in formulas if not formula.combine]
    for number, batch in enumerate([*reductions, outputs]):
        kernel = _Kernel(formulas, computation, config, is_split=any(formula.reduced for formula in batch))
        for earlier in reductions[:number]:
            kernel.gather(earlier, workspaces)
        if batch is outputs:
            kernel.output_totals(formulas)
            for formula in outputs:
                kernel.output(formula)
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
        index, outputs = computation.index, [formula.target for formula in formulas if formula.is_output]
        # In a call in place, a thread that repeats another's work must not load what that one overwrites.
        loads = loads_in([formula.value for formula in formulas]) if computation.may_alias else ()
        self.overwritten = {x.source for x in loads for y in outputs if may_be_one_array(x.source, y.source)}
        self.index, self.config, self.parts = index, config, config.parts if is_split else 1
        # `position` is the thread's place among those that share its rows.
        self.block, group, self.position = (ir.Var(name, index) for name in ("block", "group", "position"))
        pairs = (self.position, config.threads_per_row), (group, config.groups_per_block)
        self.x, self.y = pairs[::-1] if config.interleaved else pairs
        self.part = ir.Var("part", index) if is_split else tirx.const(0, index)
        self.columns: Axes = next(formula.reduced for formula in formulas if formula.reduced)
        self.totals: dict[ir.Var, Fragment] = {}
        self.code, self.walks = VectorCode(), 0
        self.axes, own_rows = formulas[0].axes, config.rows_per_thread
        groups = self.axes | {var: self.axes[var] // own_rows for var in list(self.axes)[-1:]}
        self.count = size_of(groups, index)
        # Threads past the last row repeat it, so that every thread reaches the reductions.
        row = self.block * config.groups_per_block + group
        self.is_real = config.groups_per_block == 1 or below(row, self.count, config.groups_per_block)
        self.group = self.code.name("row", row if self.is_real is True else tirx.min(row, self.count - 1))
        at = self.code.named(unravel(self.group, groups))
        self.rows: list[Point] = [
            at | {var: at[var] * own_rows + v for var in list(self.axes)[-1:]} | {_OWN_ROW: tirx.const(v)}
            for v in range(own_rows)
        ]

    def launch(self) -> tirx.Stmt:
        grid = {"blockIdx.y": (self.part, self.parts)} if self.parts > 1 else {}
        grid["blockIdx.x"] = self.block, tirx.ceildiv(self.count, self.config.groups_per_block)
        return launch(grid | {"threadIdx.y": self.y, "threadIdx.x": self.x}, self.code.body)

    def reduce(self, batch: list[Formula]) -> None:
        self._combine(batch, self._along_the_row)

    def leave(self, batch: list[Formula], workspaces: dict[ir.Var, ir.Var]) -> None:
        for formula in batch:
            slot = self._slot(workspaces[formula.target.source], self.part)
            self._store_once(slot, formula.target, self.position.equal(0))

    def gather(self, batch: list[Formula], workspaces: dict[ir.Var, ir.Var]) -> None:
        """Combines the partial results that the blocks of an earlier kernel stored."""
        part, parts, threads = ir.Var("part", self.index), self.config.parts, self.config.threads_per_row

        def over_parts(use: Use) -> None:
            for start in range(0, parts, threads):
                own = self.position + start
                point = {part: self.code.name("part", tirx.min(own, tirx.const(parts - 1, self.index)))}
                use(self.code, [point], start + threads <= parts or own < parts)

        slots = (replace(s, value=self._slot(workspaces[s.target.source], part)) for s in batch)
        self._combine(list(slots), over_parts)

    def output_totals(self, formulas: list[Formula]) -> None:
        for formula in formulas:
            if formula.combine and formula.is_output:
                self.output(replace(formula, value=formula.target, reduced={}))

    def output(self, formula: Formula) -> None:
        def use(code: VectorCode, columns: list[Point], counts: Any) -> None:
            points = self._points(columns)
            stores = code.stores(formula.target, points, self._values(code, formula.value, points, counts))
            code.stmts.append(when(self.is_real, when(counts, stores)))

        if formula.reduced:
            self._along_the_row(use)
        else:
            self._store_once(formula.target, formula.value, (self.position + self.part).equal(0))

    def _store_once(self, target: ir.TensorLoad, value: ir.Expr, condition: Any) -> None:
        stores = self.code.stores(target, self.rows, self._values(self.code, value, self.rows, condition))
        self.code.stmts.append(when(self.is_real, when(condition, stores)))

    def _slot(self, workspace: ir.Var, part: ir.Expr) -> ir.TensorLoad:
        row = ravel(self.axes, self.index)
        if self.config.interleaved:
            return workspace[part * size_of(self.axes, self.index) + row]
        return workspace[row * self.config.parts + part]

    def _values(self, code: VectorCode, value: ir.Expr, points: list[Point], counts: Any) -> list[ir.Expr]:
        """`value` at each point, with totals read from registers. It is used only where `counts` holds."""
        totals = self.totals
        swap = (ir.TensorLoad, lambda x: totals[x.source].buffer[_OWN_ROW] if x.source in totals else x)
        conditions = [condition for condition in (self.is_real, counts) if condition is not True]
        guards = dict.fromkeys(self.overwritten, tirx.all(*conditions)) if conditions else {}
        return code.values(mapped(value, swap), points, guards)

    def _points(self, columns: list[Point]) -> list[Point]:
        return [{**row, **column} for column in columns for row in self.rows]

    def _combine(self, batch: list[Formula], walk: Callable[[Use], None]) -> None:
        """Each thread combines the columns that `walk` gives it. Then the row's threads combine theirs."""
        layout = self.config.partials
        partials = [(f, fragment(f"{f.target.source.name}_own", f.value.ty.dtype, layout)) for f in batch]
        self.code.stmts += [partial.allocate(formula.start) for formula, partial in partials]

        def use(code: VectorCode, columns: list[Point], counts: Any) -> None:
            points = self._points(columns)
            for formula, partial in partials:
                values = self._values(code, formula.value, points, counts)
                pairs = zip((partial.load((p[_OWN_ROW], 0)) for p in points), values, strict=True)
                updates = (tirx.BufferStore(a.source, formula.combine(a, x), a.indices) for a, x in pairs)
                is_real = self.is_real if self.overwritten else True
                code.stmts.append(when(is_real, when(counts, sequence(updates))))

        walk(use)
        totals, stmts = reduce(partials, Threads(*self.x, self.y[0]))
        self.code.stmts += stmts
        self.totals |= {formula.target.source: total for formula, total in zip(batch, totals, strict=True)}

    def _along_the_row(self, use: Use) -> None:
        config, length = self.config, size_of(self.columns, self.index)
        self.walks += 1
        if config.peeled:
            self._peeled(self.code, use, length)
        elif config.chunks:
            self._chunks(self.code, use, self.position, length // config.vector, config.chunks)
        elif config.vector == 1 or constant(list(self.columns.values())[-1]) is not None:
            self.code.stmts.append(self._loop(use, length // config.vector))
        else:
            self._peeled(narrow := VectorCode(), use, length)
            wide = functools.partial(self._loop, use)
            self.code.stmts.append(as_multiple_or_not(length, config.vector, wide, narrow.body))

    def _peeled(self, code: VectorCode, use: Use, length: ir.Expr) -> None:
        """Walks unaligned rows: in vectors from the first aligned element, and the two ends singly."""
        (column,), vector, held = self.columns, self.config.vector, self.config.chunks
        start, thread = self.group * length, self.part * self.config.threads_per_row + self.position
        first = code.name("first_chunk", tirx.ceildiv(start, vector))
        head = code.name("head", tirx.min(first * vector - start, length))
        chunks = code.name("chunks", (length - head) // vector)
        edge = code.name("edge", tirx.Select(thread < head, thread, thread + chunks * vector))

        def shifted(inner: VectorCode, columns: list[Point], counts: Any) -> None:
            use(inner, [{column: first * vector + p[column] - start} for p in columns], counts)

        if held:
            self._chunks(code, shifted, self.position, chunks, held, least=int(length) // vector - 1)
            use(code, [{column: code.name("last", tirx.min(edge, length - 1))}], edge < length)
        else:
            use(ends := VectorCode(), [{column: edge}], True)
            code.stmts += [self._loop(shifted, chunks), when(edge < length, ends.body)]

    def _loop(self, use: Use, chunks: ir.Expr, sizes: Point | None = None) -> tirx.Stmt:
        """Walks the row in a loop. Every second walk goes backwards, to start with data that is cached."""
        step, stride = ir.Var("step", self.index), self.config.threads_per_row * self.config.unrolled
        steps, code = tirx.ceildiv(chunks, stride * self.parts), VectorCode()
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
        threads, vector, known = self.config.threads_per_row, self.config.vector, constant(end)
        *_, last = self.columns
        axes = self.columns | {last: self.columns[last] // vector}
        for number in range(count):
            chunk = first + number * threads
            inside = (known is not None and known % (threads * count * self.parts) == 0) or (
                first.same_as(self.position) and (number + 1) * threads <= (known or least)
            )
            at = code.named(unravel(code.name("chunk", chunk if inside else tirx.min(chunk, end - 1)), axes))
            columns = ({**(sizes or {}), **at, last: at[last] * vector + v} for v in range(vector))
            use(code, list(columns), True if inside else chunk < end)
