"""Restores the predicate that TVM drops from a cross-thread reduction's store, which is then out of bounds.

LowerCrossThreadReduction guards that store with the operands of each `and` in the block's predicate, and
finds none in a single condition. The block that accumulates each thread's part still has the condition.
"""

from tvm import ir, s_tir, tirx

from ...ir.build import mapped
from ...ir.nodes import nodes_in
from ..context import Context


def guard_write_backs(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    return mapped(func, (tirx.SeqStmt, _guarded))


def _guarded(stmts: tirx.SeqStmt) -> tirx.Stmt:
    *earlier, store = stmts.seq
    if not isinstance(store, s_tir.SBlockRealize) or not store.block.name_hint.endswith("_write_back"):
        return stmts
    name = store.block.name_hint.removesuffix("_write_back")
    for part in nodes_in(earlier, s_tir.SBlockRealize):
        if part.block.name_hint == f"{name}_in_thread" and _guards_results(part, stmts):
            predicate = tirx.all(store.predicate, part.predicate)
            return tirx.SeqStmt([*earlier, s_tir.SBlockRealize(store.iter_values, predicate, store.block)])
    return stmts


def _guards_results(part: s_tir.SBlockRealize, stmts: tirx.SeqStmt) -> bool:
    """Whether the predicate is one condition, which does not depend on the reduction's loops."""
    axes = zip(part.block.iter_vars, part.iter_values, strict=True)
    reduced = nodes_in(
        [value for axis, value in axes if int(axis.iter_type) == tirx.IterVar.CommReduce], ir.Var
    )
    inner = {*reduced, *(loop.loop_var for loop in nodes_in(stmts, tirx.For))}
    is_single = not isinstance(part.predicate, tirx.And | tirx.IntImm)
    return is_single and inner.isdisjoint(nodes_in(part.predicate, ir.Var))
