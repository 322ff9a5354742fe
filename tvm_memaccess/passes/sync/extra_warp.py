"""Gives a pipeline's copies a warp of their own.

Until barriers are placed, that warp's work stands in the kernel under an attribute, and the block has only
the threads that the user gave it. Then it grows, and its barriers become ones among those threads.
"""

import functools
import math

from tvm import ir, tirx

from ...core.arch import WARP_SIZE
from ...core.errors import MemaccessError
from ...ir import ops
from ...ir.build import mapped, sequence, substitute, when, without_attributes
from ...ir.nodes import RINGS, STORAGE_SYNC, allocated_in, attributes_in, is_launch, name_of, thread_axes
from ..context import Context
from ..rewrite import map_launches

EXTRA_WARP = "memaccess.extra_warp"


def flat_thread(axes: list[tirx.AttrStmt]) -> ir.Expr:
    return functools.reduce(lambda n, a: n * int(a.value) + a.node.var.astype("int32"), axes, tirx.const(0))


def add_extra_warps(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def finished(launch: tirx.AttrStmt) -> tirx.Stmt:
        if not (marks := attributes_in(launch, RINGS)):
            return launch
        alignment = int(marks[0].value)  # TVM forgot it when it merged the tiles.
        for old in (buffer for buffer in allocated_in(launch) if buffer.scope() == "shared.dyn"):
            new = tirx.decl_buffer(old.shape, old.dtype, "rings", scope=old.scope(), data_alignment=alignment)
            launch = substitute(launch, {old: new})
        if attributes_in(launch, EXTRA_WARP):
            launch = _grow_block(launch, context)
        return without_attributes(launch, RINGS)

    return map_launches(func, finished)


def _grow_block(launch: tirx.AttrStmt, context: Context) -> tirx.Stmt:
    axes = thread_axes(launch)
    threads = math.prod(int(axis.value) for axis in axes)
    thread = flat_thread(axes)
    outer = next(axis for axis in axes if int(axis.value) > 1)
    each = threads // int(outer.value)
    extent = int(outer.value) + -(-WARP_SIZE // each)
    if extent * each > context.arch.threads:
        raise MemaccessError(
            f"Cannot give the copies of {context.name} a warp of their own: its blocks would have "
            f"{extent * each} threads, and {context.arch.threads} are allowed. Use smaller blocks."
        )

    def named(call: ir.Call) -> ir.Expr:
        is_block = name_of(call) == STORAGE_SYNC and call.args[0].value != "warp"
        if is_block or name_of(call) == "tirx.cuda.cta_sync":
            return ops.call(ops.SYNC_NAMED, 0, threads)
        return call

    def split(stmts: tirx.SeqStmt) -> tirx.Stmt:
        for i, own in enumerate(stmts.seq):
            if getattr(own, "attr_key", None) == EXTRA_WARP:
                rest = mapped(sequence(stmts.seq[i + 1 :]), (ir.Call, named))
                extra = when(extent * each == threads + WARP_SIZE or thread < threads + WARP_SIZE, own.body)
                return sequence([*stmts.seq[:i], tirx.IfThenElse(thread < threads, rest, extra)])
        return stmts

    def widened(stmt: tirx.AttrStmt) -> tirx.Stmt:
        if not is_launch(stmt) or stmt.node.thread_tag != outer.node.thread_tag:
            return stmt
        old = stmt.node
        count = tirx.const(extent, stmt.value.ty.dtype)
        axis = tirx.IterVar(ir.Range(count), old.var, old.iter_type, old.thread_tag)
        return tirx.AttrStmt(axis, stmt.attr_key, count, stmt.body)

    return mapped(launch, [(tirx.SeqStmt, split), (tirx.AttrStmt, widened)])
