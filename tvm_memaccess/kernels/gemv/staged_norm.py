"""A block computes the norm of one vector together, and leaves the products' vectors in shared memory."""

import functools
from collections.abc import Sequence

from tvm import ir, tirx

from ...compute.computation import Formula
from ...compute.reducers import assign, merged, updated
from ...compute.vector_code import Point, VectorCode
from ...ir.build import mapped, new_buffer, ramp, sequence, sync_block, when
from ...tile.parts.across import across_threads, shared_buffer
from ...tile.parts.spreads import row_layout
from ...tile.parts.tiles import fragment
from ..reduction.match import in_batches
from .match import Products

PIECE = 8  # elements of the vector that a thread takes together


class StagedNorm:
    """Its loads go to `code`, and all else to `stmts`. A product's chunk has `length` elements."""

    def __init__(
        self, products: Products, thread: ir.Var, threads: int, length: int, code: VectorCode
    ) -> None:
        self.formulas, self.thread, self.threads, self.length, self.code = (
            products.norm,
            thread,
            threads,
            length,
            code,
        )
        ((self.k, size),) = products.columns.items()
        self.size = int(size)
        layout = row_layout(1, 1, threads, 1, 1, False).along((0, None))
        self._totals = {
            f.target.source: fragment(f.target.source.name, f.value.ty.dtype, layout)
            for f in self.formulas
            if f.combine
        }
        self.buffers = [total.buffer for total in self._totals.values()]
        self.stmts: list[tirx.Stmt] = []
        self._pieces: list[tuple[ir.Expr, ir.Expr | bool]] = []
        count = self.size // PIECE
        for first in range(0, count, threads):
            piece = first + thread
            is_whole = first + threads <= count
            self._pieces.append(
                (piece, True) if is_whole else (code.name("piece", tirx.min(piece, count - 1)), piece < count)
            )

    def with_totals(self, value: ir.Expr) -> ir.Expr:
        """The value with a register in place of each load of the norm's reductions."""

        def swap(load: ir.TensorLoad) -> ir.Expr:
            total = self._totals.get(load.source)
            return total.buffer[0].astype(load.ty.dtype) if total else load

        return mapped(value, (ir.TensorLoad, swap))

    def _points(self, piece: ir.Expr) -> list[Point]:
        return [{self.k: piece * PIECE + i} for i in range(PIECE)]

    def _values(self, value: ir.Expr, piece: ir.Expr) -> list[ir.Expr]:
        return self.code.values(self.with_totals(value), self._points(piece))

    def reduce(self) -> None:
        bits = [1 << bit for bit in range(self.threads.bit_length() - 1)]
        for batch in (batch for batch in in_batches(self.formulas) if batch[0].combine):
            totals = [self._totals[formula.target.source] for formula in batch]
            registers = [total.buffer[0] for total in totals]
            self.stmts += (assign(x, formula.start) for x, formula in zip(registers, batch, strict=True))
            for piece, exists in self._pieces:
                terms = zip(*(self._values(formula.value, piece) for formula in batch), strict=True)
                self.stmts.append(when(exists, sequence(updated(batch, registers, list(terms)))))
            merge = functools.partial(merged, batch)
            self.stmts.append(across_threads(totals, bits, merge, self.thread, self._exchange))

    def _exchange(self, buffers: Sequence[ir.Var], write: tirx.Stmt, read: tirx.Stmt) -> tirx.Stmt:
        self.buffers += buffers
        return sequence([write, sync_block(), read])

    def store(self, condition: ir.Expr) -> None:
        """Stores what other kernels need of the norm."""
        self.stmts += (
            when(condition, self._stored(formula)) for formula in self.formulas if formula.is_output
        )

    def _stored(self, formula: Formula) -> tirx.Stmt:
        if formula.combine or not formula.reduced:
            (value,) = self.code.values(
                self.with_totals(formula.target if formula.combine else formula.value), [{}]
            )
            return when(self.thread.equal(0), assign(formula.target, value))
        return sequence(
            self.code.stores(formula.target, self._points(piece), self._values(formula.value, piece), exists)
            for piece, exists in self._pieces
        )

    def _place(self, chunk: ir.Expr, piece: ir.Expr | int) -> ir.Expr:
        """Where a chunk's piece lies. Those that a warp reads at once are adjacent."""
        return ramp((piece * (self.size // self.length) + chunk) * PIECE, PIECE)

    def stage(self, vector: ir.Expr) -> ir.Var:
        """Gives the shared buffer that will hold the vector."""
        shared, each = shared_buffer("vector", self.size, vector.ty.dtype), self.length // PIECE
        self.buffers.append(shared)
        for piece, exists in self._pieces:
            held = new_buffer("piece", PIECE, shared.dtype)
            fills = (assign(held[i], value) for i, value in enumerate(self._values(vector, piece)))
            store = assign(shared[self._place(piece // each, piece % each)], held[ramp(0, PIECE)])
            self.stmts += [tirx.AllocBuffer(held), *fills, when(exists, store)]
        self.stmts.append(sync_block())
        return shared

    def chunk_of(self, shared: ir.Var, chunk: ir.Expr) -> list[ir.Expr]:
        held = new_buffer("vector", self.length, shared.dtype)
        loads = (
            assign(held[ramp(i * PIECE, PIECE)], shared[self._place(chunk, i)])
            for i in range(self.length // PIECE)
        )
        self.stmts += [tirx.AllocBuffer(held), *loads]
        return [held[i] for i in range(self.length)]
