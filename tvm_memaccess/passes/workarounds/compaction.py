"""Keeps TVM from shrinking buffers whose use it misjudges.

CompactBufferAllocation takes an index or a bound that is read from a register, such as `t` after
`t = y * 32 + x` in a script, to be the same in every thread and iteration. It also overlooks loads in the
index of a store, and takes `address_of(S[i])` for one element. Each way it can cut a buffer down to less
than is used. So the buffer's allocation is hidden from it. One that a block allocates cannot be, but is
left whole if its pointer is mentioned. The workspaces of our own schedules are hidden too, since their
sizes are exact and their indices are often in registers. A rule sizes its buffers exactly, so its whole
function is hidden, which saves seconds on a large kernel.
"""

from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ...core.arch import MOST_SHARED_BYTES_PER_SM
from ...ir import ops
from ...ir.build import block_like, mapped, sequence
from ...ir.nodes import allocated_in, buffer_of, bytes_of, calls_in, name_of, nodes_in
from ..context import Context
from ..rewrite import replace_pins


def _misjudged(body: tirx.Stmt) -> set[ir.Var]:
    found: set[ir.Var] = set()
    loaded: set[ir.Var] = set()  # Variables bound to something that was loaded from a non-global buffer.

    def sources(expr: Any) -> list[ir.Var]:
        used = nodes_in(expr, ir.Var)
        return [v for v in used if v in loaded or (tirx.is_buffer_var(v) and v.scope() != "global")]

    def on_load(load: ir.TensorLoad) -> None:
        if load.source.scope() != "global" and sources(load.indices):
            found.add(load.source)

    def on_store(store: tirx.BufferStore) -> None:
        if used := sources(store.indices):
            found.update([store.buffer, *used])

    def on_bind(bind: tirx.Bind) -> None:
        loaded.update([bind.var] if sources(bind.value) else [])

    def on_control(stmt: tirx.For | tirx.IfThenElse) -> None:
        bounds = stmt.condition if isinstance(stmt, tirx.IfThenElse) else [stmt.min, stmt.extent]
        if sources(bounds):
            bounded = {getattr(stmt, "loop_var", None), *nodes_in(bounds, ir.Var)}
            for access in nodes_in(stmt, ir.TensorLoad, tirx.BufferStore):
                if bounded.intersection(nodes_in(access.indices, ir.Var)):
                    found.add(buffer_of(access))

    callbacks = [(ir.TensorLoad, on_load), (tirx.BufferStore, on_store), (tirx.Bind, on_bind)]
    tvm_ffi.structural_walk(body, [*callbacks, ((tirx.For, tirx.IfThenElse), on_control)])
    return {var for var in found if tirx.is_buffer_var(var)}


def _addressed(body: tirx.Stmt) -> set[ir.Var]:
    """The buffers whose addresses a script uses. One too large for an SM is a schedule's, and must shrink."""
    elements = (call.args[0] for call in calls_in(body, "tirx.address_of", ops.LOAD))
    buffers = {element.source for element in elements if isinstance(element, ir.TensorLoad)}
    stores = nodes_in(body, tirx.BufferStore)
    buffers |= {store.buffer for store in stores if name_of(store.value) in (ops.STORE, ops.ASYNC_COPY)}
    return {b for b in buffers if b.scope() != "global" and bytes_of(b) <= MOST_SHARED_BYTES_PER_SM}


class Hidden(dict[ir.Var, tirx.AllocBuffer]):
    """The allocations that are out of the function while TVM compacts buffers."""

    body: tirx.Stmt | None = None  # if all of it is


def pin_sizes(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    context.put(hidden := Hidden())
    if context.by_a_rule and not any(block.alloc_buffers for block in nodes_in(func.body, s_tir.SBlock)):
        hidden.body = func.body
        return func.with_body(sequence([]))
    buffers = _misjudged(func.body) | _addressed(func.body) if context.arch.is_cuda else set()
    if context.is_automatic:
        buffers |= {buffer for buffer in allocated_in(func.body) if buffer.scope() == "global"}
    if not buffers:
        return func

    def hide(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        if stmt.buffer not in buffers:
            return stmt
        hidden[stmt.buffer] = stmt
        return ops.statement(ops.PIN, stmt.buffer.data)

    def in_block(block: s_tir.SBlock) -> s_tir.SBlock:
        pins = [ops.statement(ops.PIN, buffer.data) for buffer in block.alloc_buffers if buffer in buffers]
        return block_like(block, body=sequence([*pins, block.body])) if pins else block

    return mapped(func, [(tirx.AllocBuffer, hide), (s_tir.SBlock, in_block)])


def unpin_sizes(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if (body := context.get(Hidden).body) is not None:
        return func.with_body(body)
    hidden = Hidden(context.get(Hidden))
    return replace_pins(func, lambda buffer: [hidden.pop(buffer)] if buffer in hidden else [])
