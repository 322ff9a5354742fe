"""Rewrites a staged loop as a pipeline.

    for k in range(stages - 1):
        fetch(k); commit()
    for k in range(n):
        store(k)                # for copies that go through registers,
        load(k + depth)         # which have a prologue of their own
        wait(stages - 2)        # this thread's part of tile k has landed
        barrier()               # so has everyone's, and everyone is done with tile k - 1
        fetch(k + stages - 1); commit()
        compute(k)

Copies past the end are skipped but still committed, so the count in the wait holds to the last
iteration, and nothing is in flight after it.

Where the registers hold several tiles, the first two steps end the iteration before instead. That runs in the
same order and repeats the code of the stores, but the assembler then starts the loads earlier.
"""

from typing import Any

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Node
from ...ir import ops
from ...ir.build import (
    at_index,
    buffer_like,
    loop_like,
    mapped,
    sequence,
    serial,
    shifted,
    substitute,
    sync_block,
    unrolled,
)
from ...ir.nodes import ACCESS_PTR, buffer_of, name_of
from ..rewrite import rebuild
from .copies import Fetcher, Phase
from .loop_plan import StagingPlan


def _only_fills_registers(stmt: tirx.Stmt) -> bool:
    """Whether the statement only loads shared memory into registers. Those go before the fetch."""
    if isinstance(stmt, tirx.For):
        return _only_fills_registers(stmt.body)
    if not isinstance(stmt, tirx.BufferStore) or stmt.buffer.scope() != "local":
        return False
    value = stmt.value.args[0] if name_of(stmt.value) == ops.LOAD_MATRICES else stmt.value
    return isinstance(value, ir.TensorLoad) and value.source.scope().startswith("shared")


class Pipeline:
    def __init__(self, kernel: Kernel, plan: StagingPlan, stages: int, depth: int = 1) -> None:
        self.kernel, self.plan, self.stages = kernel, plan, stages
        self.loop = plan.loop.stmt
        self.fetcher = Fetcher(kernel, plan, depth)
        self.tiles = {tile.storage: tile for tile in plan.tiles}
        self.declarations: list[tirx.Stmt] = []

    def result(self) -> tirx.Stmt:
        grown = {}
        for old, storage in self.kernel.storages.items():
            if storage in self.tiles:
                size = self.stages * self.tiles[storage].size // old.dtype.itemsize
                grown[old] = buffer_like(old, (size,), old.scope())
        return substitute(sequence(rebuild([self.kernel.root], self._edit)), grown)

    def _edit(self, node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node is self.plan.loop:
            return [*self.declarations, *self.pipeline(stmt)]
        if self.plan.loop not in node.loops:
            return [stmt]
        if node in self.plan.nests:
            return []
        declares = isinstance(stmt, tirx.AllocBuffer | tirx.DeclBuffer)
        if declares and self.kernel.storages[stmt.buffer] in self.tiles:
            self.declarations.append(stmt)
            return []
        return [stmt]

    def pipeline(self, compute: tirx.For) -> list[tirx.Stmt]:
        k = self.loop.loop_var
        first = ir.Var(f"{k.name}_first", k.ty)
        in_flight = any(copy.piece for copy in self.plan.every_copy)
        commit = [ops.statement(ops.COMMIT)] if in_flight else []
        wait = [ops.statement(ops.WAIT, self.stages - 2)] if in_flight else []
        work = list(tirx.stmt_list(self.in_stage(compute.body, k)))
        leading = next((i for i, stmt in enumerate(work) if not _only_fills_registers(stmt)), 0)
        deep = self.fetcher.depth > 1
        body = [
            *([] if deep else self._store_and_load(k, exists=True)),
            *wait,
            *(self.in_stage(stmt, k) for stmt in self.fetcher.statements(k, Phase.LAND)),
            ops.statement(ops.BARRIER, "block", "fixed" if self.plan.writes_back else "pipeline"),
            *work[:leading],
            *self._phase(k + (self.stages - 1), Phase.FETCH),
            *commit,
            *work[leading:],
            *(self._store_and_load(k + 1) if deep else []),
        ]
        prologue = [*self._phase(self.loop.min + first, Phase.FETCH), *commit]
        notes = dict(compute.annotations)
        stmts = [tirx.AllocBuffer(buffer) for buffer in self.fetcher.registers.values()]
        if self.plan.fenced:
            stmts.append(sync_block())
        stmts.append(serial(first, self.stages - 1, sequence(prologue)))
        if self.fetcher.registers:
            filling = ir.Var(first.name, first.ty)
            fill = [*self.fetcher.advance(), *self._phase(self.loop.min + filling, Phase.LOAD)]
            stmts.append(unrolled(filling, self.fetcher.depth, sequence(fill)))
            if deep:
                stmts += self._store_and_load(self.loop.min)
                notes["pragma_unroll"] = tirx.const(self.fetcher.depth)
        return [*stmts, loop_like(compute, body=sequence(body), annotations=notes)]

    def _store_and_load(self, k: ir.Expr, exists: bool = False) -> list[tirx.Stmt]:
        """Stores tile `k` from registers to shared memory, and loads a later tile into the registers."""
        store, load = self._phase(k, Phase.STORE, exists), self._phase(k + self.fetcher.depth, Phase.LOAD)
        return [*store, *self.fetcher.advance(), *load]

    def exists(self, k: ir.Expr) -> ir.Expr:
        return k < self.loop.min + self.loop.extent

    def _phase(self, k: ir.Expr, phase: Phase, exists: bool = False) -> list[tirx.Stmt]:
        stmts = self.fetcher.statements(k, phase)
        if not stmts:
            return []
        body = self.in_stage(sequence(stmts), k)
        return [body if exists else tirx.IfThenElse(self.exists(k), body, None)]

    def in_stage(self, stmt: tirx.Stmt, k: ir.Expr) -> tirx.Stmt:
        """Moves every use of a tile to the stage of iteration `k`."""

        def moved(buffer: ir.Expr, index: ir.Expr, dtype: Any) -> ir.Expr | None:
            while isinstance(buffer, ir.Call):
                buffer = buffer.args[0] if name_of(buffer) == "tirx.buffer_data" else None
            tile = self.tiles.get(self.kernel.storages.get(buffer))  # type: ignore[arg-type]
            if tile is None:
                return None
            number = k - self.loop.min
            if tile.read_outside:  # Then the last iteration must use stage 0.
                number += (1 - self.loop.extent) % self.stages
            return shifted(index, number % self.stages * (tile.size // dtype.itemsize))

        def on_access(access: ir.TensorLoad | tirx.BufferStore) -> ir.TensorLoad | tirx.BufferStore:
            index = moved(buffer_of(access), access.indices[0], buffer_of(access).dtype)
            return access if index is None else at_index(access, index)

        def on_call(call: ir.Call) -> ir.Expr:
            if name_of(call) != ACCESS_PTR:
                return call
            kind, base, offset, *rest = call.args
            offset = moved(base, offset, kind.ty.dtype)
            return call if offset is None else ir.Call(call.op, [kind, base, offset, *rest], ret_ty=call.ty)

        return mapped(stmt, [((ir.TensorLoad, tirx.BufferStore), on_access), (ir.Call, on_call)])
