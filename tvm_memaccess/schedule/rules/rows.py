"""Reductions along rows, with what is fused around them: softmax, normalisations, sums and GEMV.

Some lanes share each row. If it is used again and fits in their registers, it is read once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ...analysis.calls import ALLREDUCE
from ...intrinsics import ops
from ...options import Device
from ...passes.rewrite import new_buffer, sequence, substitute
from .layout import Layout, choose_layout
from .patch import Patch, Point, below, launch, when
from .stages import (
    Axes,
    Computation,
    Stage,
    constant,
    equal,
    loads_in,
    same_extents,
    size_of,
    unravel,
    unsuited,
)

_UNROLLED = 4  # chunks in flight for each thread, where a row is walked in a loop

# Adds the work on some points, which counts only where its last argument holds.
Use = Callable[[Patch, list[Point], Any], None]


def rows(computation: Computation, device: Device) -> tirx.Stmt:
    first = next((stage for stage in computation.stages if stage.combine), None)
    if first is None:
        raise unsuited("it has no reduction")
    totals = {
        s.target.source: new_buffer(s.target.source.name + "_total", 1, s.value.ty.dtype)
        for s in computation.stages
        if s.combine
    }
    stages = [_over(stage, first, totals) for stage in computation.stages]
    return _Kernel(
        stages, totals, computation.index, choose_layout(stages, first, computation.index, device)
    ).code()


def _over(stage: Stage, first: Stage, totals: dict[ir.Var, ir.Var]) -> Stage:
    """The stage over the first one's axes, with a row's results in registers. `reduced` has its columns."""
    own, row = {**stage.axes, **stage.reduced}, first.axes
    columns = first.reduced if len(own) > len(row) else {}
    common = {**row, **columns}
    if not same_extents(own.values(), common.values()) or (stage.combine and len(stage.axes) != len(row)):
        raise unsuited("its stages do not share their rows and columns")
    target, value = substitute([stage.target, stage.value], dict(zip(own, common, strict=True)))
    if not all(
        equal(load.indices[0], first.target.indices[0], common)
        for load in loads_in(value)
        if load.source in totals
    ):
        raise unsuited("a row uses another's result")
    held = (ir.TensorLoad, lambda load: totals[load.source][0] if load.source in totals else load)
    return replace(stage, target=target, value=tvm_ffi.structural_map(value, held), axes=row, reduced=columns)


class _Kernel:
    def __init__(self, stages: list[Stage], totals: dict[ir.Var, ir.Var], index: str, layout: Layout) -> None:
        self.stages, self.totals, self.index, self.layout = stages, totals, index, layout
        self.block, self.member, self.lane = (
            ir.Var(name, index) for name in ("block", "row_in_block", "lane")
        )
        self.columns: Axes = next(stage.reduced for stage in stages if stage.reduced)
        self.rows_a_block, self.count = (
            layout.rows,
            size_of(stages[0].axes, index),
        )
        self.patch = Patch()
        # Threads past the last row repeat it, so that every lane reaches the reductions.
        row = self.block * self.rows_a_block + self.member
        self.is_real = True if self.rows_a_block == 1 else below(row, self.count, self.rows_a_block)
        self.flat_row = row = self.patch.name(
            "row", row if self.is_real is True else tirx.min(row, self.count - 1)
        )
        self.row = {var: self.patch.name(var.name, i) for var, i in unravel(row, stages[0].axes).items()}

    def code(self) -> tirx.Stmt:
        todo = list(self.stages)
        while todo:
            batch = [todo.pop(0)]
            while batch[0].combine and todo and todo[0].combine and not self._needs(todo[0], batch):
                batch.append(todo.pop(0))
            self._reduce(batch) if batch[0].combine else self._output(batch[0])
        grid = {
            "blockIdx.x": (self.block, tirx.ceildiv(self.count, self.rows_a_block)),
            "threadIdx.y": (self.member, self.rows_a_block),
            "threadIdx.x": (self.lane, self.layout.lanes),
        }
        return launch(grid, self.patch.body)

    def _needs(self, stage: Stage, batch: list[Stage]) -> bool:
        results = {self.totals[other.target.source] for other in batch}
        return any(load.source in results for load in loads_in(stage.value))

    def _reduce(self, batch: list[Stage]) -> None:
        stmts, totals = self.patch.stmts, [self.totals[stage.target.source] for stage in batch]
        own = [new_buffer(f"{stage.target.source.name}_own", 1, stage.value.ty.dtype) for stage in batch]
        for stage, buffer, total in zip(batch, own, totals, strict=True):
            stmts += [
                tirx.AllocBuffer(buffer),
                tirx.AllocBuffer(total),
                tirx.BufferStore(buffer, stage.start, [0]),
            ]

        def use(patch: Patch, points: list[Point], counts: Any) -> None:
            for stage, buffer in zip(batch, own, strict=True):
                values = patch.values(stage.value, points)
                updates = (tirx.BufferStore(buffer, stage.combine(buffer[0], value), [0]) for value in values)
                patch.stmts.append(when(counts, sequence(updates)))

        self._along_the_row(use)
        if self.layout.lanes == 1:
            stmts += [
                tirx.BufferStore(total, buffer[0], [0]) for total, buffer in zip(totals, own, strict=True)
            ]
        else:
            left, right = ([ir.Var(name, stage.value.ty) for stage in batch] for name in "ab")
            results = [stage.combine(a, b) for stage, a, b in zip(batch, left, right, strict=True)]
            combiner = tvm.te.CommReducer(left, right, results, [stage.start for stage in batch])
            args = *(buffer[0] for buffer in own), True, *(total[0] for total in totals), self.lane
            call = ops.call(ALLREDUCE, tirx.const(len(batch), "uint32"), *args, dtype="void")
            stmts.append(tirx.AttrStmt(combiner, "reduce_scope", tirx.const(0), tirx.Evaluate(call)))
        for stage, total in zip(batch, totals, strict=True):
            if stage.is_output:
                self._output(replace(stage, value=total[0], reduced={}))

    def _output(self, stage: Stage) -> None:
        def use(patch: Patch, points: list[Point], counts: Any) -> None:
            stores = patch.stores(stage.target, points, patch.values(stage.value, points))
            patch.stmts.append(when(self.is_real, when(counts, stores)))

        self._along_the_row(use) if stage.reduced else use(self.patch, [self.row], self.lane.equal(0))

    def _along_the_row(self, use: Use) -> None:
        layout, length = self.layout, size_of(self.columns, self.index)
        if layout.chunks:
            self._chunks(self.patch, use, self.lane, length // layout.vector, layout.vector, layout.chunks)
        elif layout.peeled:
            self.patch.stmts.append(self._peeled(use, length))
        elif constant(length) is not None:
            self.patch.stmts.append(self._loop(use, length // layout.vector, layout.vector))
        else:
            self.patch.stmts.append(self._aligned_or_not(use, length))

    def _aligned_or_not(self, use: Use, length: ir.Expr) -> tirx.Stmt:
        """In the first arm the length is written as a multiple, of a number that TVM cannot simplify away."""
        vector, variable = self.layout.vector, getattr(length, "value", length)
        narrow = self._peeled(use, length)
        if not isinstance(variable, ir.Var):
            return narrow
        chunks, held = ir.Var("chunks", self.index), new_buffer("chunks", 1, self.index)
        wide = substitute(self._loop(use, chunks, vector, {variable: chunks * vector}), {chunks: held[0]})
        wide = sequence([tirx.AllocBuffer(held), tirx.BufferStore(held, length // vector, [0]), wide])
        return tirx.IfThenElse((length % vector).equal(0), wide, narrow)

    def _peeled(self, use: Use, length: ir.Expr) -> tirx.Stmt:
        """Rows that start anywhere: vectors from the first aligned element on, and the two ends singly."""
        (column,), vector, patch, ends = self.columns, self.layout.vector, Patch(), Patch()
        start = self.flat_row * length
        first = patch.name("first_chunk", tirx.ceildiv(start, vector))
        head = patch.name("head", tirx.min(first * vector - start, length))
        chunks = patch.name("chunks", (length - head) // vector)

        def shifted(inner: Patch, points: list[Point], counts: Any) -> None:
            use(inner, [{**p, column: first * vector + p[column] - start} for p in points], counts)

        edge = patch.name("edge", tirx.Select(self.lane < head, self.lane, self.lane + chunks * vector))
        use(ends, [self.row | {column: edge}], True)
        return sequence([*patch.stmts, self._loop(shifted, chunks, vector), when(edge < length, ends.body)])

    def _loop(self, use: Use, chunks: ir.Expr, vector: int, sizes: Point | None = None) -> tirx.Stmt:
        step, patch, stride = ir.Var("step", self.index), Patch(), self.layout.lanes * _UNROLLED
        self._chunks(patch, use, step * stride + self.lane, chunks, vector, _UNROLLED, sizes)
        return tirx.For(
            step, tirx.const(0, self.index), tirx.ceildiv(chunks, stride), tirx.ForKind.SERIAL, patch.body
        )

    def _chunks(
        self,
        patch: Patch,
        use: Use,
        first: ir.Expr,
        end: ir.Expr,
        vector: int,
        count: int,
        sizes: Point | None = None,
    ) -> None:
        """Chunks past the end load the last one again, so that no load waits behind a branch."""
        lanes, known = self.layout.lanes, constant(end)
        *_, last = self.columns
        axes = self.columns | {last: self.columns[last] // vector}
        for number in range(count):
            chunk = first + number * lanes
            inside = known is not None and (
                known % (lanes * count) == 0 or (first.same_as(self.lane) and (number + 1) * lanes <= known)
            )
            at = unravel(patch.name("chunk", chunk if inside else tirx.min(chunk, end - 1)), axes)
            at = {var: patch.name(var.name, i) for var, i in at.items()}
            resized = {var: size.astype(var.ty.dtype) for var, size in (sizes or {}).items()}
            points: list[Point] = [
                self.row | resized | at | {last: at[last] * vector + v} for v in range(vector)
            ]
            use(patch, points, True if inside else chunk < end)
