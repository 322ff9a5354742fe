"""Reductions, with what is fused around them: softmax, normalisations, sums and GEMV, along any axis.

Some lanes share each row. If it is used again and fits in their registers, it is read once. Where blocks
share a row, each leaves its part of a result in a workspace, and the next kernel starts by combining those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...ir.build import launch, new_buffer, sequence, serial, substitute, when
from ...ir.nodes import constant, loads_in
from ..computation import (
    Axes,
    Computation,
    Stage,
    equal,
    may_be_one_array,
    same_extents,
    size_of,
    unravel,
    unsuited,
)
from ..tile.reduce import through_shared, with_shuffles
from ..tile.vector_code import Patch, Point, as_multiple_or_not, below
from .config import Layout, choose_layouts

# Adds the work on some columns, which counts only where its last argument holds.
Use = Callable[[Patch, list[Point], Any], None]

_PLACE = ir.Var("place", "int32")  # Which of a thread's rows a result belongs to.


def rows(computation: Computation) -> tirx.Stmt:
    stages, code = aligned_rows(computation.stages), None
    first = next(stage for stage in stages if stage.combine)
    for condition, layout in reversed(choose_layouts(computation, stages, first)):
        arm = _kernels(_batches(stages), computation, layout)
        code = arm if code is None else tirx.IfThenElse(condition, arm, code)
    return code


def aligned_rows(stages: list[Stage]) -> list[Stage]:
    """The stages over the first reduction's axes, if each row uses only its own results."""
    reductions = [stage for stage in stages if stage.reduced]
    if not reductions:
        raise unsuited("it has no reduction")
    results = {stage.target.source for stage in reductions}
    return [_over(stage, reductions[0], results) for stage in stages]


def _over(stage: Stage, first: Stage, results: set[ir.Var]) -> Stage:
    """The stage over the first one's axes. `reduced` has its columns, wherever an output has them."""
    own, row = {**stage.axes, **stage.reduced}, first.axes
    columns = first.reduced if len(own) > len(row) else {}
    positions = range(len(row), -1 if columns and not stage.reduced else len(row) - 1, -1)
    for position in positions if not stage.reduced or len(stage.axes) == len(row) else ():
        pairs = list(row.items())
        common = dict([*pairs[:position], *columns.items(), *pairs[position:]])
        if same_extents(own.values(), common.values()):
            target, value = substitute([stage.target, stage.value], dict(zip(own, common, strict=True)))
            used = (load for load in loads_in(value) if load.source in results)
            if all(equal(load.indices[0], first.target.indices[0], common) for load in used):
                return replace(stage, target=target, value=value, axes=row, reduced=columns)
    raise unsuited("its stages do not share their rows and columns, or a row uses another's result")


def _batches(stages: list[Stage]) -> list[list[Stage]]:
    """Reductions that one walk along the row can serve, and each output by itself."""
    batches: list[list[Stage]] = []
    for stage in stages:
        needs = {load.source for load in loads_in(stage.value)}
        if stage.combine and batches and all(s.combine and s.target.source not in needs for s in batches[-1]):
            batches[-1].append(stage)
        else:
            batches.append([stage])
    return batches


def _kernels(batches: list[list[Stage]], computation: Computation, layout: Layout) -> tirx.Stmt:
    stages, index = [stage for batch in batches for stage in batch], computation.index
    if layout.parts == 1:
        kernel = _Kernel(stages, computation, layout)
        for batch in batches:
            kernel.reduce(batch) if batch[0].combine else kernel.output(batch[0])
            kernel.output_totals(batch)
        return kernel.code()
    reductions, size = [b for b in batches if b[0].combine], size_of(stages[0].axes, index) * layout.parts
    workspaces = {
        s.target.source: new_buffer(f"{s.target.source.name}_parts", size, s.value.ty.dtype, "global")
        for batch in reductions
        for s in batch
    }
    stmts = [tirx.AllocBuffer(workspace) for workspace in workspaces.values()]
    outputs = [stage for stage in stages if not stage.combine]
    for number, batch in enumerate([*reductions, outputs]):
        kernel = _Kernel(stages, computation, layout, is_split=any(stage.reduced for stage in batch))
        for earlier in reductions[:number]:
            kernel.gather(earlier, workspaces)
        if batch is outputs:
            kernel.output_totals(stages)
            for stage in outputs:
                kernel.output(stage)
        else:
            kernel.reduce(batch)
            kernel.leave(batch, workspaces)
        stmts.append(kernel.code())
    return sequence(stmts)


class _Kernel:
    def __init__(
        self, stages: list[Stage], computation: Computation, layout: Layout, is_split: bool = False
    ) -> None:
        index, outputs = computation.index, [stage.target for stage in stages if stage.is_output]
        # In a call in place, a thread that repeats another's work must not load what that one overwrites.
        self.overwritten = {
            load.source
            for load in (loads_in([stage.value for stage in stages]) if computation.may_alias else ())
            if any(may_be_one_array(load.source, output.source) for output in outputs)
        }
        self.index, self.layout, self.parts = index, layout, layout.parts if is_split else 1
        self.block, self.member, self.lane = (ir.Var(n, index) for n in ("block", "row_in_block", "lane"))
        self.part = ir.Var("part", index) if is_split else tirx.const(0, index)
        self.columns: Axes = next(stage.reduced for stage in stages if stage.reduced)
        self.totals: dict[ir.Var, ir.Var] = {}
        self.patch, self.walks = Patch(), 0
        self.axes, across = stages[0].axes, layout.across
        groups = self.axes | {var: self.axes[var] // across for var in list(self.axes)[-1:]}
        self.count = size_of(groups, index)
        # Threads past the last row repeat it, so that every lane reaches the reductions.
        row = self.block * layout.members + self.member
        self.is_real = True if layout.members == 1 else below(row, self.count, layout.members)
        self.group = self.patch.name("row", row if self.is_real is True else tirx.min(row, self.count - 1))
        at = {var: self.patch.name(var.name, i) for var, i in unravel(self.group, groups).items()}
        self.rows: list[Point] = [
            at | {var: at[var] * across + v for var in list(self.axes)[-1:]} | {_PLACE: tirx.const(v)}
            for v in range(across)
        ]

    def code(self) -> tirx.Stmt:
        layout = self.layout
        lanes, members = (self.lane, layout.lanes), (self.member, layout.members)
        grid = {"blockIdx.y": (self.part, self.parts)} if self.parts > 1 else {}
        grid["blockIdx.x"] = self.block, tirx.ceildiv(self.count, layout.members)
        grid["threadIdx.y"], grid["threadIdx.x"] = (
            (lanes, members) if layout.interleaved else (members, lanes)
        )
        return launch(grid, self.patch.body)

    def reduce(self, batch: list[Stage]) -> None:
        self._combine(batch, self._along_the_row)

    def leave(self, batch: list[Stage], workspaces: dict[ir.Var, ir.Var]) -> None:
        for stage in batch:
            slot = self._slot(workspaces[stage.target.source], self.part)
            self._store_once(slot, stage.target, self.lane.equal(0))

    def gather(self, batch: list[Stage], workspaces: dict[ir.Var, ir.Var]) -> None:
        """Combine what the blocks of an earlier kernel left."""
        part, parts, lanes = ir.Var("part", self.index), self.layout.parts, self.layout.lanes

        def over_parts(use: Use) -> None:
            for start in range(0, parts, lanes):
                own = self.lane + start
                point = {part: self.patch.name("part", tirx.min(own, tirx.const(parts - 1, self.index)))}
                use(self.patch, [point], start + lanes <= parts or own < parts)

        slots = (replace(s, value=self._slot(workspaces[s.target.source], part)) for s in batch)
        self._combine(list(slots), over_parts)

    def output_totals(self, stages: list[Stage]) -> None:
        for stage in stages:
            if stage.combine and stage.is_output:
                self.output(replace(stage, value=stage.target, reduced={}))

    def output(self, stage: Stage) -> None:
        def use(patch: Patch, columns: list[Point], counts: Any) -> None:
            points = self._points(columns)
            stores = patch.stores(stage.target, points, self._values(patch, stage.value, points, counts))
            patch.stmts.append(when(self.is_real, when(counts, stores)))

        if stage.reduced:
            self._along_the_row(use)
        else:
            self._store_once(stage.target, stage.value, (self.lane + self.part).equal(0))

    def _store_once(self, target: ir.TensorLoad, value: ir.Expr, condition: Any) -> None:
        stores = self.patch.stores(target, self.rows, self._values(self.patch, value, self.rows, condition))
        self.patch.stmts.append(when(self.is_real, when(condition, stores)))

    def _slot(self, workspace: ir.Var, part: ir.Expr) -> ir.TensorLoad:
        row = tirx.const(0, self.index)
        for var, extent in self.axes.items():
            row = row * extent + var
        if self.layout.interleaved:
            return workspace[part * size_of(self.axes, self.index) + row]
        return workspace[row * self.layout.parts + part]

    def _values(self, patch: Patch, value: ir.Expr, points: list[Point], counts: Any) -> list[ir.Expr]:
        """With the rows' results taken from registers. They are used only where `counts` holds."""
        swap = (ir.TensorLoad, lambda x: self.totals[x.source][_PLACE] if x.source in self.totals else x)
        conditions = [condition for condition in (self.is_real, counts) if condition is not True]
        guards = dict.fromkeys(self.overwritten, tirx.all(*conditions)) if conditions else {}
        return patch.values(tvm_ffi.structural_map(value, swap), points, guards)

    def _points(self, columns: list[Point]) -> list[Point]:
        return [{**row, **column} for column in columns for row in self.rows]

    def _combine(self, batch: list[Stage], walk: Callable[[Use], None]) -> None:
        layout, stmts = self.layout, self.patch.stmts
        own, totals = (
            [new_buffer(f"{s.target.source.name}_{kind}", layout.across, s.value.ty.dtype) for s in batch]
            for kind in ("own", "total")
        )
        for stage, buffer, total in zip(batch, own, totals, strict=True):
            starts = (tirx.BufferStore(buffer, stage.start, [v]) for v in range(layout.across))
            stmts += [tirx.AllocBuffer(buffer), tirx.AllocBuffer(total), *starts]

        def use(patch: Patch, columns: list[Point], counts: Any) -> None:
            points = self._points(columns)
            for stage, buffer in zip(batch, own, strict=True):
                values = zip(self._values(patch, stage.value, points, counts), points, strict=True)
                updates = (
                    tirx.BufferStore(buffer, stage.combine(buffer[p[_PLACE]], value), [p[_PLACE]])
                    for value, p in values
                )
                is_real = self.is_real if self.overwritten else True
                patch.stmts.append(when(is_real, when(counts, sequence(updates))))

        walk(use)
        if layout.lanes == 1:
            totals = own
        elif layout.interleaved:
            stmts += through_shared(batch, own, totals, layout, self.lane, self.member)
        else:
            stmts.append(with_shuffles(batch, own, totals, self.lane))
        self.totals |= {stage.target.source: total for stage, total in zip(batch, totals, strict=True)}

    def _along_the_row(self, use: Use) -> None:
        layout, length = self.layout, size_of(self.columns, self.index)
        self.walks += 1
        if layout.peeled:
            self._peeled(self.patch, use, length)
        elif layout.chunks:
            self._chunks(self.patch, use, self.lane, length // layout.vector, layout.chunks)
        elif layout.vector == 1 or constant(list(self.columns.values())[-1]) is not None:
            self.patch.stmts.append(self._loop(use, length // layout.vector))
        else:
            self._peeled(narrow := Patch(), use, length)
            wide = functools.partial(self._loop, use)
            self.patch.stmts.append(as_multiple_or_not(length, layout.vector, wide, narrow.body))

    def _peeled(self, patch: Patch, use: Use, length: ir.Expr) -> None:
        """Rows that start anywhere: vectors from the first aligned element on, and the two ends singly."""
        (column,), vector, held = self.columns, self.layout.vector, self.layout.chunks
        start, thread = self.group * length, self.part * self.layout.lanes + self.lane
        first = patch.name("first_chunk", tirx.ceildiv(start, vector))
        head = patch.name("head", tirx.min(first * vector - start, length))
        chunks = patch.name("chunks", (length - head) // vector)
        edge = patch.name("edge", tirx.Select(thread < head, thread, thread + chunks * vector))

        def shifted(inner: Patch, columns: list[Point], counts: Any) -> None:
            use(inner, [{column: first * vector + p[column] - start} for p in columns], counts)

        if held:
            self._chunks(patch, shifted, self.lane, chunks, held, least=int(length) // vector - 1)
            use(patch, [{column: patch.name("last", tirx.min(edge, length - 1))}], edge < length)
        else:
            use(ends := Patch(), [{column: edge}], True)
            patch.stmts += [self._loop(shifted, chunks), when(edge < length, ends.body)]

    def _loop(self, use: Use, chunks: ir.Expr, sizes: Point | None = None) -> tirx.Stmt:
        """Every other walk goes backwards, so that it starts with what the caches hold most freshly."""
        step, patch, stride = ir.Var("step", self.index), Patch(), self.layout.lanes * self.layout.unrolled
        steps = tirx.ceildiv(chunks, stride * self.parts)
        first = ((step if self.walks % 2 else steps - 1 - step) * self.parts + self.part) * stride + self.lane
        self._chunks(patch, use, first, chunks, self.layout.unrolled, sizes)
        return serial(step, steps, patch.body)

    def _chunks(
        self,
        patch: Patch,
        use: Use,
        first: ir.Expr,
        end: ir.Expr,
        count: int,
        sizes: Point | None = None,
        least: int = 0,
    ) -> None:
        """Chunks past the end load the last one again, so that no load waits behind a branch."""
        lanes, vector, known = self.layout.lanes, self.layout.vector, constant(end)
        *_, last = self.columns
        axes = self.columns | {last: self.columns[last] // vector}
        for number in range(count):
            chunk = first + number * lanes
            inside = (known is not None and known % (lanes * count * self.parts) == 0) or (
                first.same_as(self.lane) and (number + 1) * lanes <= (known or least)
            )
            at = unravel(patch.name("chunk", chunk if inside else tirx.min(chunk, end - 1)), axes)
            at = {var: patch.name(var.name, i) for var, i in at.items()}
            columns: list[Point] = [
                {**(sizes or {}), **at, last: at[last] * vector + v} for v in range(vector)
            ]
            use(patch, columns, True if inside else chunk < end)
