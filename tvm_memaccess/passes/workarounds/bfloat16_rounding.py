"""Rounds bfloat16 results on a GPU that lacks the type.

TVM computes in float32 there, and rounds only what it stores to memory. It drops even a cast.
"""

from tvm import ir, tirx

from ...ir.arithmetic import nearest_bfloat16
from ...ir.build import mapped
from ..context import Context

_ROUNDING = tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Cast


def round_bfloat16(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    return mapped(func, (tirx.BufferStore, _with_rounding)) if context.arch.emulates("bfloat16") else func


def _with_rounding(store: tirx.BufferStore) -> tirx.BufferStore:
    def rounded(node: ir.Expr) -> ir.Expr:
        if node.ty.dtype != "bfloat16":
            return node
        return tirx.Cast("bfloat16", nearest_bfloat16(tirx.Cast("float32", node)))

    value = mapped(store.value, (_ROUNDING, rounded))
    if value.same_as(store.value):
        return store
    if (
        store.buffer.scope() == "global"
        and isinstance(store.value, _ROUNDING)
        and value.ty.dtype == "bfloat16"
    ):
        value = value.value.args[0].value  # The store rounds it, and may then be a vector's.
    return tirx.BufferStore(store.buffer, value, store.indices)
