"""Small tools for turning a kernel's tree back into TensorIR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..analysis.kernel import WARP_SIZE, Branch, Group, Kernel, Launch, Loop, Node, Step
from ..analysis.reader import is_launch
from ..analysis.values import to_expr

Edit = Callable[[Node, tirx.Stmt], list[tirx.Stmt]]


def sequence(stmts: Iterable[tirx.Stmt]) -> tirx.Stmt:
    flat = [inner for stmt in stmts for inner in tirx.stmt_list(stmt)]
    return tirx.stmt_seq(*flat) if flat else tirx.Evaluate(0)


def flattened(stmts: tirx.SeqStmt) -> tirx.Stmt:
    return sequence(stmts.seq)


def with_bodies(node: Group, body: list[tirx.Stmt], orelse: list[tirx.Stmt] | None = None) -> tirx.Stmt:
    stmt = node.stmt
    if isinstance(node, Branch):
        return tirx.IfThenElse(stmt.condition, sequence(body), sequence(orelse) if orelse else None)
    if isinstance(stmt, tirx.While):
        return tirx.While(stmt.condition, sequence(body))
    if isinstance(node, Loop):
        return loop_like(stmt, body=sequence(body))
    return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, sequence(body))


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


def rebuild(nodes: Iterable[Node], edit: Edit) -> list[tirx.Stmt]:
    """The nodes' statements, inner ones first, each replaced by what `edit` makes of it."""
    result = []
    for node in nodes:
        if isinstance(node, Group):
            orelse = rebuild(node.orelse, edit) if isinstance(node, Branch) else None
            result += edit(node, with_bodies(node, rebuild(node.body, edit), orelse))
        elif not (isinstance(node, Step) and node.owner):
            result += edit(node, node.stmt)
    return result


def prepend(group: tirx.AttrStmt, stmts: list[tirx.Stmt]) -> tirx.Stmt:
    return tirx.AttrStmt(group.node, group.attr_key, group.value, sequence([*stmts, group.body]))


def replace_kernel(func: tirx.PrimFunc, kernel: Kernel, stmts: list[tirx.Stmt]) -> tirx.PrimFunc:
    def swap(stmt: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        if stmt.same_as(kernel.root.stmt):
            return sequence(stmts)
        return stmt if is_launch(stmt) else mutator.default_mutate(stmt)

    return func.with_body(tvm_ffi.structural_mutate(func.body, (tirx.AttrStmt, swap)))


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
    """`lane` counts from the start of each group of `width` lanes; in the mode "down", from the caller."""
    dtype, make = value.ty.dtype, tirx.op.tvm_warp_shuffle_down if mode else tirx.op.tvm_warp_shuffle
    if not dtype.startswith("float8"):
        return make(mask, value, lane, width, WARP_SIZE)
    return make(mask, value.astype("float16"), lane, width, WARP_SIZE).astype(dtype)


def zero(dtype: Any) -> ir.Expr:
    scalar = tirx.const(0, dtype.with_lanes(1))
    return tirx.Broadcast(scalar, dtype.lanes) if dtype.lanes > 1 else scalar


def new_buffer(name: str, size: Any, dtype: Any, scope: str = "local") -> ir.Var:
    return tirx.decl_buffer((size,), dtype, name, scope=scope)


def warp_mask(launch: Launch) -> ir.Expr:
    """The lanes that exist in the calling thread's warp."""
    whole, rest = divmod(launch.size, WARP_SIZE)
    full, partial = (tirx.const((1 << lanes) - 1, "uint32") for lanes in (WARP_SIZE, rest))
    if whole and rest:
        return tirx.Select(to_expr(launch.thread) < whole * WARP_SIZE, full, partial)
    return partial if rest else full
