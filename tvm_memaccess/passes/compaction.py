"""Keeps TVM from shrinking buffers whose use it misjudges.

CompactBufferAllocation takes an index that is read from a register, such as `t` after `t = y * 32 + x`
in a script, to be the same in every thread and iteration. It also overlooks loads in the index of a
store. Either way it can cut a buffer down to less than is used. It leaves a buffer whole if its
pointer is mentioned, so that is done around it.
"""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..intrinsics import ops
from .context import Context
from .rewrite import flattened, sequence, with_block_body


def _misjudged(body: tirx.Stmt) -> set[ir.Var]:
    found: set[ir.Var] = set()
    loaded: set[ir.Var] = set()  # Variables bound to something that was loaded from a non-global buffer.

    def sources(expr: Any) -> list[ir.Var]:
        used = ops.nodes_in(expr, ir.Var)
        return [v for v in used if v in loaded or (tirx.is_buffer_var(v) and v.scope() != "global")]

    def on_load(load: ir.TensorLoad) -> None:
        if load.source.scope() != "global" and sources(load.indices):
            found.add(load.source)

    def on_store(store: tirx.BufferStore) -> None:
        if used := sources(store.indices):
            found.update([store.buffer, *used])

    def on_bind(bind: tirx.Bind) -> None:
        loaded.update([bind.var] if sources(bind.value) else [])

    tvm_ffi.structural_walk(
        body, [(ir.TensorLoad, on_load), (tirx.BufferStore, on_store), (tirx.Bind, on_bind)]
    )
    return {var for var in found if tirx.is_buffer_var(var) and var.scope() != "global"}


def pin_sizes(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    buffers = _misjudged(func.body) if not context.untouched else set()
    if not buffers:
        return func

    def after_allocation(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        return sequence([stmt, ops.pin(stmt.buffer)]) if stmt.buffer in buffers else stmt

    def in_block(block: s_tir.SBlock) -> s_tir.SBlock:
        pins = [ops.pin(buffer) for buffer in block.alloc_buffers if buffer in buffers]
        return with_block_body(block, sequence([*pins, block.body])) if pins else block

    callbacks = [(tirx.AllocBuffer, after_allocation), (s_tir.SBlock, in_block), (tirx.SeqStmt, flattened)]
    return func.with_body(tvm_ffi.structural_map(func.body, callbacks))


def unpin_sizes(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not ops.calls_in(func.body, ops.PIN):
        return func
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.SeqStmt, _without_pins)))


def _without_pins(stmts: tirx.SeqStmt) -> tirx.Stmt:
    return sequence(
        s for s in stmts.seq if not (isinstance(s, tirx.Evaluate) and ops.name_of(s.value) == ops.PIN)
    )
