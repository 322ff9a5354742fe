"""Unrolls loops over global memory, whole or in part. The order of every thread's statements stays."""

import contextlib
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from ...analysis.kernel import Node
from ...analysis.terms import Symbol, Term, term
from ...analysis.values import to_index
from ...core.decisions import Refusal
from ...ir.build import loop_like, renewed, sequence, serial, substitute, unrolled, when
from ..context import Context
from ..rewrite import rebuild, replace_kernel
from .independence import require_unordered
from .scope import remappable
from .unroll_plan import UnrollPlan, is_all_or_none, least_margins, plan_unrolling


def unroll_loads(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    for kernel in remappable(func, context):
        with contextlib.suppress(Refusal):  # `batch_accesses` reports it.
            if plans := {plan.loop: plan for plan in plan_unrolling(kernel, context.arch)}:
                require_unordered(kernel)
                func = replace_kernel(func, kernel, _rebuilt([kernel.root], plans, {}))
    return func


def _rebuilt(nodes: list[Node], plans: dict[Any, UnrollPlan], known: dict[Any, bool]) -> list[tirx.Stmt]:
    """The statements with their loops unrolled, and with one arm of each branch whose outcome is known."""

    def body_if(plan: UnrollPlan, passes: bool) -> tirx.Stmt:
        return sequence(_rebuilt(plan.loop.children, plans, dict.fromkeys(plan.tests, passes)))

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if plan := plans.get(node):
            fast = body_if(plan, True) if plan.tests else stmt.body
            slow = body_if(plan, False) if is_all_or_none(plan) else stmt.body
            return [_unrolled(plan, loop_like(stmt, body=slow), fast)]
        if node not in known:
            return [stmt]
        arm = stmt.then_case if known[node] else stmt.else_case
        return [] if arm is None else [arm]

    return rebuild(nodes, edit)


def _unrolled(plan: UnrollPlan, loop: tirx.For, fast: tirx.Stmt) -> tirx.Stmt:
    """Unrolls the loop as planned. `fast` is its body without the plan's tests."""
    var = loop.loop_var
    depth, trips = plan.depth, plan.loop.constant_trips

    def batch(first: Term, count: int, guarded: bool = False) -> tirx.Stmt:
        def run(body: tirx.Stmt, make: Callable[..., tirx.Stmt], in_range: bool) -> tirx.Stmt:
            step = ir.Var(var.name, var.ty)
            at = to_index(first, var.ty.dtype).astype(var.ty.dtype) + step
            body = when(in_range or at < loop.extent, renewed(substitute(body, {var: loop.min + at})))
            return make(step, count, body)

        if not plan.tests and not (guarded and plan.joins):
            return run(loop.body, unrolled, not guarded)
        margins = [m for test in plan.tests for m in least_margins(test, plan.loop, first, count) or ()]
        conditions = [to_index(margin) >= 0 for margin in dict.fromkeys(margins)]
        if guarded:
            conditions.append(to_index(first + count) <= loop.extent)
        arms = run(fast, unrolled, True), run(loop.body, serial, not guarded)
        return tirx.IfThenElse(tirx.all(*conditions), *arms)

    if plan.is_whole:
        return batch(Term(), depth)
    outer = ir.Var(f"{var.name}_batch", var.ty)
    first = term(Symbol(outer.name, 0, expr=outer)) * depth
    if trips is None:
        return serial(outer, (loop.extent + (depth - 1)) // depth, batch(first, depth, guarded=True))
    rest = [batch(Term(trips - trips % depth), trips % depth)] if trips % depth else []
    return sequence([serial(outer, trips // depth, batch(first, depth)), *rest])
