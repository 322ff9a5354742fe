"""Keeps a reduction's result in every thread's registers, instead of passing it through shared memory."""

from collections import defaultdict
from typing import Any

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Loop, Node
from ...analysis.values import to_expr
from ...ir.build import loop_like, mutated, new_buffer, sequence, substitute, when, zero
from ..context import Context
from ..rewrite import prepend, rebuild, replace_kernel
from .broadcasts_plan import BroadcastPlan, plan_broadcast
from .reductions_plan import reductions_in


def broadcasts(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not context.options.barriers:
        return func
    for number, kernel in enumerate(context.kernels(func)):
        for root in [storage.root for storage in kernel.allocations if storage.shared]:
            if plan := plan_broadcast(kernel, kernel.storages[root], reductions_in(kernel)):
                message = "every thread keeps the reduction's result, so none need store it"
                context.did("reduction", plan.storage.name, "forwarded", message)
                func = replace_kernel(func, kernel, [_rewritten(kernel, plan)])
                kernel = context.kernels(func)[number]
    return func


def _rewritten(kernel: Kernel, plan: BroadcastPlan) -> tirx.Stmt:
    dtype = next(iter(plan.stores)).stmt.buffer.dtype
    registers = new_buffer(f"{plan.storage.name}_reg", plan.size, dtype)
    unrolled = {symbol for slot in plan.slots.values() for symbol in slot.symbols}
    first = {axis.expr: zero(axis.expr.ty.dtype) for axis in plan.axes}
    before: dict[Node, list[tirx.Stmt]] = defaultdict(list)
    for step, (anchor, condition, value) in plan.stores.items():
        store = tirx.BufferStore(registers, value, [to_expr(plan.slots[step.stmt])])
        before[anchor].append(store if condition is None else when(substitute(condition, first), store))

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node is kernel.body:
            return [prepend(stmt, [tirx.AllocBuffer(registers)])]
        if isinstance(node, Loop) and node.counter in unrolled:
            stmt = loop_like(stmt, kind=tirx.ForKind.UNROLLED)
        return before[node] + ([] if kernel.is_about(stmt, plan.storage) else [stmt])

    def swap(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
        return registers[to_expr(plan.slots[load])] if load in plan.slots else mutator.default_mutate(load)

    return mutated(sequence(rebuild([kernel.root], edit)), (ir.TensorLoad, swap))
