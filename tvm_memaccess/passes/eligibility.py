"""Decides whether a function is understood well enough for its barriers to be placed from scratch."""

from __future__ import annotations

from tvm import tirx

from ..decisions import Refusal
from ..ir.foreign_calls import ALLREDUCE
from ..ir.nodes import calls_in
from .context import Context
from .sync.barriers_plan import unordered_global_exchange

# An added barrier could deadlock these, or be missed by some threads.
_LEAVE_ALONE = ("hand-synchronised", "unmodelled", "early-exit")
_BUDGET = 50_000


def triage(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if context.untouched:
        return func
    try:
        for kernel in context.kernels(func):
            for code, cause in sorted(kernel.obstacles.items(), key=lambda item: item[0] not in _LEAVE_ALONE):
                if code in _LEAVE_ALONE:
                    raise Refusal(code, cause)
                context.stock_barriers = Refusal(code, cause)
            buffers = sum(storage.shared for storage in kernel.allocations)
            if buffers * len(kernel.accesses) > _BUDGET:  # Each buffer's rewrite reads the kernel again.
                cause = f"its shared buffers times its accesses exceed the budget of {_BUDGET}"
                context.stock_barriers = Refusal("budget", cause)
            has_barriers = any(a.storage.shared for a in kernel.accesses) or calls_in(
                kernel.root.stmt, ALLREDUCE
            )
            if has_barriers and (hazard := unordered_global_exchange(kernel)):
                cause = f'{hazard}, with no T.tvm_storage_sync("shared") to order it'
                context.stock_barriers = Refusal("global-exchange", cause)
    except Refusal as refusal:
        if context.is_by_a_rule:
            raise
        context.stock_barriers, context.untouched = refusal, True
    if why := context.stock_barriers:
        context.declined(
            "compile",
            "kernel",
            Refusal(why.code, f"keeps stock TVM's barriers, buffers and loops: {why.message}"),
        )
    return func
