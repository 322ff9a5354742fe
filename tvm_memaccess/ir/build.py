"""Builds TensorIR statements and expressions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..arch import WARP_SIZE
from .nodes import STORAGE_SYNC


def sequence(stmts: Iterable[tirx.Stmt]) -> tirx.Stmt:
    flat = [inner for stmt in stmts for inner in tirx.stmt_list(stmt)]
    return tirx.stmt_seq(*flat) if flat else tirx.Evaluate(0)


def flattened(stmts: tirx.SeqStmt) -> tirx.Stmt:
    return sequence(stmts.seq)


def with_block_body(block: s_tir.SBlock, body: tirx.Stmt, notes: Any = None) -> s_tir.SBlock:
    rest = (
        block.init,
        block.alloc_buffers,
        block.match_buffers,
        block.annotations if notes is None else notes,
    )
    return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, body, *rest)


def loop_like(loop: tirx.For, **changes: Any) -> tirx.For:
    fields = ("loop_var", "min", "extent", "kind", "body", "thread_binding", "annotations", "step")
    return tirx.For(**{name: getattr(loop, name) for name in fields} | changes)


def substitute(node: Any, mapping: Mapping[ir.Var, ir.Expr]) -> Any:
    return tvm_ffi.structural_map(node, (ir.Var, lambda var: mapping.get(var, var)))


def lane_of(vector: ir.Expr, lane: int) -> ir.Expr:
    """One lane of a vector expression, as a scalar one."""
    dtype = vector.ty.dtype
    if dtype.lanes == 1:
        return vector
    if isinstance(vector, tirx.Ramp):
        return vector.base + vector.stride * lane
    if isinstance(vector, tirx.Broadcast):
        return vector.value
    if isinstance(vector, tirx.Cast):
        return lane_of(vector.value, lane).astype(dtype.with_lanes(1))
    if isinstance(vector, ir.TensorLoad) and vector.indices[0].ty.dtype.lanes == dtype.lanes:
        return tirx.BufferLoad(vector.source, [lane_of(vector.indices[0], lane)])
    if hasattr(vector, "a") and hasattr(vector, "b"):
        return type(vector)(lane_of(vector.a, lane), lane_of(vector.b, lane))
    return tirx.Shuffle([vector], [lane])


def run_of(first: ir.Expr, lanes: int) -> ir.Expr:
    """The index of that many adjacent elements."""
    return tirx.Ramp(first, tirx.const(1, first.ty.dtype), lanes) if lanes > 1 else first


def shifted(index: ir.Expr, offset: ir.Expr) -> ir.Expr:
    offset = offset.astype(index.ty.dtype.with_lanes(1))
    return (
        tirx.Ramp(index.base + offset, index.stride, index.lanes)
        if type(index) is tirx.Ramp
        else index + offset
    )


def shuffle(mask: ir.Expr, value: ir.Expr, lane: Any, width: int = WARP_SIZE, mode: str = "") -> ir.Expr:
    """A warp shuffle. `lane` counts from the start of a group of `width`, or for "down" from the caller."""
    dtype, make = value.ty.dtype, tirx.op.tvm_warp_shuffle_down if mode else tirx.op.tvm_warp_shuffle
    if not dtype.startswith("float8"):
        return make(mask, value, lane, width, WARP_SIZE)
    return make(mask, value.astype("float16"), lane, width, WARP_SIZE).astype(dtype)


def zero(dtype: Any) -> ir.Expr:
    scalar = tirx.const(0, dtype.with_lanes(1))
    return tirx.Broadcast(scalar, dtype.lanes) if dtype.lanes > 1 else scalar


def new_buffer(name: str, size: Any, dtype: Any, scope: str = "local") -> ir.Var:
    return tirx.decl_buffer((size,), dtype, name, scope=scope)


def launch(axes: Mapping[str, tuple[ir.Var, Any]], body: tirx.Stmt) -> tirx.Stmt:
    """`body` inside a loop bound to each of the thread axes, which come outermost first."""
    for tag, (var, extent) in reversed(list(axes.items())):
        extent, first = (
            tirx.const(extent, var.ty.dtype) if isinstance(extent, int) else extent,
            tirx.const(0, var.ty.dtype),
        )
        binding = tirx.IterVar(None, ir.Var(tag, var.ty), tirx.IterVar.ThreadIndex, tag)
        body = tirx.For(var, first, extent, tirx.ForKind.THREAD_BINDING, body, binding)
    return body


def serial(var: ir.Var, extent: Any, body: tirx.Stmt, kind: Any = tirx.ForKind.SERIAL) -> tirx.Stmt:
    first = tirx.const(0, var.ty.dtype)
    return tirx.For(var, first, first + extent, kind, body)


def unrolled(var: ir.Var, extent: Any, body: tirx.Stmt) -> tirx.Stmt:
    return serial(var, extent, body, tirx.ForKind.UNROLLED)


def when(condition: Any, stmt: tirx.Stmt) -> tirx.Stmt:
    return stmt if condition is True else tirx.IfThenElse(condition, stmt, None)


def sync_block() -> tirx.Stmt:
    return tirx.Evaluate(ir.Call(STORAGE_SYNC, [ir.StringImm("shared")], ret_ty="int32"))


def with_body(attribute: tirx.AttrStmt, body: tirx.Stmt) -> tirx.AttrStmt:
    return tirx.AttrStmt(attribute.node, attribute.attr_key, attribute.value, body)


def without_attributes(stmt: tirx.Stmt, key: str) -> tirx.Stmt:
    unwrap = (tirx.AttrStmt, lambda inner: inner.body if inner.attr_key == key else inner)
    return tvm_ffi.structural_map(stmt, [unwrap, (tirx.SeqStmt, flattened)])


def buffer_like(old: ir.Var, shape: Any, scope: str) -> ir.Var:
    return tirx.decl_buffer(shape, old.ty.dtype, old.name, scope=scope, data_alignment=old.data_alignment)
