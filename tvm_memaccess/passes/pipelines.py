"""Turns a loop that stages global data through shared memory into a cp.async pipeline.

    for k in range(stages - 1):
        copy(k); commit()
    for k in range(n):
        wait(stages - 2)        # this thread's part of tile k has landed
        barrier()               # so has everyone's, and everyone is done with tile k - 1
        copy(k + stages - 1); commit()
        compute(k)

Copies past the end are skipped but still committed, so the count in the wait holds to the last
iteration, and nothing is in flight after it.
"""

from __future__ import annotations

import math
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..analysis.copies import Copy, inline
from ..analysis.kernel import Branch, Group, Kernel, Loop, Node, Step, Storage
from ..analysis.occupancy import choose_stages
from ..analysis.staging import StagingPlan, plan_staging, staged_loops
from ..decisions import Refusal
from ..errors import MemaccessError
from ..intrinsics import ops
from ..intrinsics.requests import PIPELINE
from ..policy import FIRST_ASYNC_COPY
from .context import Context
from .portability import is_emulated
from .rewrite import (
    flattened,
    lane_of,
    loop_like,
    rebuild,
    replace_kernel,
    sequence,
    shifted,
    substitute,
    with_bodies,
)


def pipelines(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    requests = [stmt for stmt in ops.nodes_in(func.body, tirx.AttrStmt) if stmt.attr_key == PIPELINE]
    asked = {stmt.body.loop_var: int(stmt.value) for stmt in requests if isinstance(stmt.body, tirx.For)}
    unmet = {getattr(stmt.body, "loop_var", None): stmt for stmt in requests}
    why = context.stock_barriers
    for number, kernel in enumerate(() if why else context.kernels(func)):
        tried: set[ir.Var] = set()
        while todo := [(k, s) for k, s in staged_loops(kernel).items() if _identity(k) not in tried]:
            loop, storages = min(todo, key=lambda pair: _identity(pair[0]) not in asked)
            tried.add(identity := _identity(loop))
            subject = f"loop {loop.counter.name}"
            try:
                _require_available(context, storages, identity in asked)
                plan = plan_staging(kernel, loop, storages)
                wanted = asked.get(identity) or context.choice.stages
                wanted = asked.get(identity) if wanted in (None, 1) else wanted
                stages = choose_stages(kernel, plan, context.device, context.shared_limit, wanted)
            except Refusal as refusal:
                if identity in asked:
                    raise _not_pipelined(unmet[identity], refusal.message) from None
                context.declined("pipeline", subject, refusal)
                continue
            unmet.pop(identity, None)
            context.did("pipeline", subject, "pipelined", _describe(plan, stages))
            func = replace_kernel(func, kernel, [_Rewrite(kernel, plan, stages).result()])
            kernel = context.kernels(func)[number]
    for request in unmet.values():
        cause = "it is not a loop that fills shared tiles from global memory and then reads them. "
        raise _not_pipelined(
            request, why.message if why else f"{cause}Stage them with cache_read and compute_at"
        )
    unwrap = (tirx.AttrStmt, lambda stmt: stmt.body if stmt.attr_key == PIPELINE else stmt)
    return (
        func.with_body(tvm_ffi.structural_map(func.body, [unwrap, (tirx.SeqStmt, flattened)]))
        if requests
        else func
    )


def _not_pipelined(request: tirx.AttrStmt, cause: str) -> MemaccessError:
    return MemaccessError(f"pipeline({request.node}, stages={int(request.value) or None}): {cause}.")


def _require_available(context: Context, tiles: list[Storage], asked: bool) -> None:
    if not (asked or context.options.pipelines):
        raise Refusal("switched-off", "Options(pipelines=False)")
    if not asked and context.choice.stages == 1:
        raise Refusal("tuned", "it measured faster without")
    if context.sm < FIRST_ASYNC_COPY:
        raise Refusal("architecture", f"cp.async needs sm_80, and the target is sm_{context.sm}")
    for tile in tiles:
        if tile.root is not None and is_emulated(tile.root.dtype, context.sm):
            raise Refusal("architecture", f"before sm_89, TVM widens {tile.name} to float16 as it is copied")


def verify_room(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """TVM adds shared memory of its own after stages are chosen. Find out now if that is too much."""
    if ops.calls_in(func.body, ops.LANDED):
        for kernel in context.kernels(func):
            pipelined = ops.calls_in(kernel.root.stmt, ops.LANDED)
            if pipelined and sum(n for s, n in kernel.sizes.items() if s.shared) > context.shared_limit:
                raise RuntimeError("the pipeline's stages leave no room for TVM's own shared memory")
    return func


def _identity(loop: Loop) -> Any:
    """What still names the loop after another part of the kernel is rewritten."""
    return loop.stmt.loop_var if isinstance(loop.stmt, tirx.For) else loop.stmt.condition


def _describe(plan: StagingPlan, stages: int) -> str:
    copies = (copy for copy in plan.copies.values() if copy.source is not None)
    parts = (f"{c.store.storage.name} in {c.lanes * c.store.elements.width}-byte copies" for c in copies)
    return f"{stages} stages of cp.async: {', '.join(dict.fromkeys(parts))}"


def _is_zero(fill: ir.Expr) -> bool:
    """Whether all its bits are, which those of -0.0 are not."""
    if isinstance(fill, tirx.Broadcast | tirx.Cast):
        return _is_zero(fill.value)
    return bool(fill.value == 0 and math.copysign(1, fill.value) > 0)


class _Rewrite:
    def __init__(self, kernel: Kernel, plan: StagingPlan, stages: int) -> None:
        self.kernel, self.plan, self.stages = kernel, plan, stages
        self.loop = plan.loop.stmt
        self.tiles = {tile.storage: tile for tile in plan.tiles}
        self.merged = {copy.merged: copy for copy in plan.copies.values() if copy.merged}
        self.declarations: list[tirx.Stmt] = []

    def result(self) -> tirx.Stmt:
        grown = {}
        for storage, tile in self.tiles.items():
            old = self.kernel.allocations[storage].stmt.buffer
            size = self.stages * tile.size // old.ty.dtype.dtype.itemsize
            grown[old] = tirx.decl_buffer(
                (size,), old.ty.dtype, old.name, scope=old.scope(), data_alignment=old.data_alignment
            )
        return substitute(sequence(rebuild([self.kernel.root], self._edit)), grown)

    def _edit(self, node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node is self.plan.loop:
            return [*self.declarations, *self._pipeline(stmt)]
        if self.plan.loop not in node.loops:
            return [stmt]
        if node in self.plan.nests:
            return []
        declares = isinstance(stmt, tirx.AllocBuffer | tirx.DeclBuffer)
        if declares and self.kernel.storages[stmt.buffer] in self.tiles:
            self.declarations.append(stmt)
            return []
        return [stmt]

    def _pipeline(self, compute: tirx.For) -> list[tirx.Stmt]:
        k, ahead = self.loop.loop_var, self.stages - 1
        first = ir.Var(f"{k.name}_first", k.ty)
        start = tirx.const(0, k.ty.dtype)
        prologue = [self._fetch(self.loop.min + first), ops.commit()]
        body = [
            ops.wait(self.stages - 2),
            *self._nests(k, landed=True),
            ops.barrier("block", "pipeline"),
            self._fetch(k + ahead),
            ops.commit(),
            self._in_stage(compute.body, k),
        ]
        return [
            tirx.For(first, start, start + ahead, tirx.ForKind.SERIAL, sequence(prologue)),
            loop_like(compute, body=sequence(body)),
        ]

    def _fetch(self, k: ir.Expr) -> tirx.Stmt:
        return tirx.IfThenElse(
            k < self.loop.min + self.loop.extent, sequence(self._nests(k, landed=False)), None
        )

    def _nests(self, k: ir.Expr, landed: bool) -> list[tirx.Stmt]:
        stmts = self._clone(self.plan.nests, {self.loop.loop_var: k}, landed)
        return [self._in_stage(stmt, k) for stmt in stmts]

    def _clone(self, nodes: Any, values: dict[ir.Var, ir.Expr], landed: bool) -> list[tirx.Stmt]:
        """The copies among `nodes`, with variables of their own and no use of the loop's."""

        def written_out(expr: ir.Expr) -> ir.Expr:
            return substitute(inline(self.kernel, self.plan.loop, expr), values)

        result = []
        for node in nodes:
            if node in self.plan.copies:
                result += [substitute(stmt, values) for stmt in self._copy(self.plan.copies[node], landed)]
            elif isinstance(node, Loop):
                var, count = ir.Var(node.stmt.loop_var.name, node.stmt.loop_var.ty), 1
                if copy := self.merged.get(node):
                    count = copy.lanes // copy.index.ty.dtype.lanes
                inner = values | {node.stmt.loop_var: written_out(node.stmt.min) + var * count}
                body = sequence(self._clone(node.body, inner, landed))
                extent = written_out(node.stmt.extent) // count
                result.append(loop_like(node.stmt, loop_var=var, min=extent * 0, extent=extent, body=body))
            elif isinstance(node, Branch):
                then, orelse = (self._clone(arm, values, landed) for arm in (node.body, node.orelse))
                condition = written_out(node.stmt.condition)
                result.append(
                    tirx.IfThenElse(condition, sequence(then), sequence(orelse) if orelse else None)
                )
            elif isinstance(node, Group):
                result.append(with_bodies(node, self._clone(node.body, values, landed)))
            else:
                assert isinstance(node, Step)  # a definition, which is written out where it is used
        return result

    def _copy(self, copy: Copy, landed: bool) -> list[tirx.Stmt]:
        buffer = copy.store.buffer
        if copy.source is None:
            return [] if landed else [tirx.BufferStore(buffer, copy.fill, [copy.index])]
        stmts = []
        for offset in range(0, max(copy.index.ty.dtype.lanes, copy.lanes), copy.lanes):
            to, at = (_run(index, offset, copy.lanes) for index in (copy.index, copy.source.indices[0]))
            source = tirx.BufferLoad(copy.source.source, [at])
            if landed:
                stmts.append(tirx.BufferStore(buffer, ops.landed(source.ty), [to]))
            elif copy.condition is None or _is_zero(copy.fill):
                condition = tirx.const(True) if copy.condition is None else copy.condition
                stmts.append(tirx.BufferStore(buffer, ops.async_copy(source, condition, copy.policy), [to]))
            else:  # cp.async fills with zeros only. The stage is free, so an ordinary store does the rest.
                fetch = tirx.BufferStore(buffer, ops.async_copy(source, tirx.const(True), copy.policy), [to])
                element = copy.fill if buffer.dtype.lanes > 1 else lane_of(copy.fill, 0)
                fills = (tirx.BufferStore(buffer, element, [lane_of(to, i)]) for i in range(copy.lanes))
                stmts.append(tirx.IfThenElse(copy.condition, fetch, sequence(fills)))
        return stmts

    def _in_stage(self, stmt: tirx.Stmt, k: ir.Expr) -> tirx.Stmt:
        """Move every use of a tile to the stage of iteration `k`."""

        def moved(buffer: Any, index: ir.Expr, dtype: Any) -> ir.Expr | None:
            while isinstance(buffer, ir.Call):
                buffer = buffer.args[0] if ops.name_of(buffer) == "tirx.buffer_data" else None
            tile = self.tiles.get(self.kernel.storages.get(buffer))  # type: ignore[arg-type]
            if tile is None:
                return None
            number = k - self.loop.min
            if tile.read_outside:  # Then the last iteration must use stage 0.
                number += (1 - self.loop.extent) % self.stages
            return shifted(index, number % self.stages * (tile.size // dtype.itemsize))

        def on_load(load: ir.TensorLoad) -> ir.Expr:
            index = moved(load.source, load.indices[0], load.source.ty.dtype.dtype)
            return load if index is None else tirx.BufferLoad(load.source, [index])

        def on_store(store: tirx.BufferStore) -> tirx.Stmt:
            index = moved(store.buffer, store.indices[0], store.buffer.ty.dtype.dtype)
            return store if index is None else tirx.BufferStore(store.buffer, store.value, [index])

        def on_call(call: ir.Call) -> ir.Expr:
            if ops.name_of(call) != ops.ACCESS_PTR:
                return call
            kind, base, offset, *rest = call.args
            offset = moved(base, offset, kind.ty.dtype)
            return call if offset is None else ir.Call(call.op, [kind, base, offset, *rest], ret_ty=call.ty)

        callbacks = [(ir.TensorLoad, on_load), (tirx.BufferStore, on_store), (ir.Call, on_call)]
        return tvm_ffi.structural_map(stmt, callbacks)


def _run(index: ir.Expr, offset: int, lanes: int) -> ir.Expr:
    """`lanes` adjacent indices, starting `offset` after the first of `index`."""
    first = lane_of(index, 0) + offset
    return tirx.Ramp(first, tirx.const(1, first.ty.dtype), lanes) if lanes > 1 else first
