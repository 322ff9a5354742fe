"""Gives each kernel the barriers that its hazards need, and no wider ones."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ...analysis.kernel import Barrier, Group, Kernel, Node, Scope, Step, walk
from ...analysis.travel import BUDGET
from ...decisions import Refusal
from ...errors import MemaccessError
from ...ir import ops
from ...ir.build import new_buffer
from ...ir.foreign_calls import ACTIVE_MASK
from ...ir.nodes import STORAGE_SYNC, calls_in, is_launch, name_of, nodes_in
from ..context import Context
from ..rewrite import Edit, rebuild, replace_kernel, warp_mask
from .barriers_plan import BarrierPlan, hazards_within_steps, plan_barriers
from .divergent_barriers import BarrierWriter
from .named_barriers_plan import Teams

_NAMES = {Scope.BLOCK: "__syncthreads", Scope.WARP: "__syncwarp"}


def mark_barriers(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Stands where stock TVM places its barriers, before reductions bring in more of their own."""
    if not context.keeps_stock_barriers:
        return _labelled(func, "user")
    if not context.arch.is_cuda:
        return _with_stock_barriers(func)

    def visit(stmt: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        """One kernel at a time, since TVM would count a branch on the host as a condition."""
        if not is_launch(stmt):
            return mutator.default_mutate(stmt)
        try:
            return _with_stock_barriers(func.with_body(stmt)).body
        except tvm.error.InternalError:  # It refuses barriers under conditions, so it has none to keep.
            if context.untouched:
                _without_any_added(context)
            return stmt

    return func.with_body(tvm_ffi.structural_mutate(func.body, (tirx.AttrStmt, visit)))


def _with_stock_barriers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    mod = tvm.IRModule({"main": func})
    return s_tir.transform.ThreadSync("shared.dyn")(s_tir.transform.ThreadSync("shared")(mod))["main"]


def _without_any_added(context: Context) -> None:
    """Neither TVM nor we can add a barrier. Only a kernel that synchronises by hand may go on."""
    why = context.stock_barriers
    assert why is not None
    if why.code != "hand-synchronised":
        raise MemaccessError(
            f"Cannot order the shared memory of {context.name}: {why.message}, and stock TVM places no "
            'barrier under a condition. Write T.tvm_storage_sync("shared") where threads exchange data.'
        )
    advice = "only the barriers that you wrote order its shared memory. Check it with ma.simulate"
    context.warn("barrier", "kernel", Refusal("unordered", advice))


def _labelled(func: tirx.PrimFunc, origin: str) -> tirx.PrimFunc:
    """Record where the barriers that have no label yet came from."""

    def mark(stmt: tirx.Evaluate) -> tirx.Stmt:
        if name_of(stmt.value) != STORAGE_SYNC:
            return stmt
        return ops.statement(ops.BARRIER, "warp" if stmt.value.args[0].value == "warp" else "block", origin)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.Evaluate, mark)))


def place_barriers(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Runs once shared buffers are merged, so that it sees the bytes that they have in common."""
    if context.untouched:
        code = context.stock_barriers and context.stock_barriers.code
        if code == "early-exit":
            _warn_of_missing(
                func, context, "threads that leave early could miss a barrier. Use a condition instead"
            )
        elif code == "hand-synchronised" and calls_in(func.body, ops.ASYNC_COPY):
            _warn_of_missing(
                func, context, "none is added to a kernel that synchronises by hand. Write the barrier"
            )
        return func
    if not context.options.barriers:
        context.declined("barrier", "stock barriers", Refusal("switched-off", "Options(barriers=False)"))
    func = _labelled(func, "tvm")
    for number, kernel in enumerate(context.kernels(func)):
        if overlapping := hazards_within_steps(kernel):
            func = replace_kernel(func, kernel, rebuild([kernel.root], _splitter(overlapping)))
            kernel = context.kernels(func)[number]
            for hazard in hazards_within_steps(kernel).values():
                why = Refusal(
                    "unordered", f"{hazard} inside one call. Load the operand in a statement before it"
                )
                context.warn("barrier", hazard.first.name, why)
        plan = plan_barriers(kernel, context.keeps_stock_barriers, context.arch.device)
        _record(context, kernel, plan)
        scopes: dict[Node, Scope] = {node: hazard.scope for node, hazard in plan.added.items()}
        scopes |= {barrier: scope for barrier, (scope, _) in plan.existing.items()}
        func = replace_kernel(
            func, kernel, BarrierWriter(kernel, scopes, plan.teams, _finisher(kernel)).write([kernel.root])
        )
    return func


def _warn_of_missing(func: tirx.PrimFunc, context: Context, advice: str) -> None:
    for kernel in context.kernels(func):
        hazards = [
            *plan_barriers(kernel, True, context.arch.device).added.values(),
            *hazards_within_steps(kernel).values(),
        ]
        for hazard in hazards[:1]:
            context.warn("barrier", hazard.first.name, Refusal("unordered", f"{hazard}, and {advice}"))


def _splitter(steps: Container[Node]) -> Edit:
    """An edit that makes each of the steps finish its loads in statements of their own."""

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node not in steps:
            return [stmt]
        stmts = []

        def loaded(expr: Any) -> Any:
            scopes = (load.source.scope() for load in nodes_in(expr, ir.TensorLoad))
            if not ir.is_prim_expr(expr) or not any(scope.startswith("shared") for scope in scopes):
                return expr
            held = new_buffer("held", 1, expr.ty.dtype)
            stmts.extend([tirx.AllocBuffer(held), tirx.BufferStore(held, expr, [0])])
            return held[0]

        if isinstance(stmt, tirx.BufferStore):
            stmt = tirx.BufferStore(stmt.buffer, loaded(stmt.value), [loaded(i) for i in stmt.indices])
        elif isinstance(stmt, tirx.Evaluate) and isinstance(call := stmt.value, ir.Call):
            stmt = tirx.Evaluate(ir.Call(call.op, [loaded(a) for a in call.args], call.attrs, ret_ty=call.ty))
        return [*stmts, stmt]

    return edit


def _finisher(kernel: Kernel) -> Edit:
    """An edit that drops what served only the analysis, and makes masks exact where whole warps run."""
    mask = warp_mask(kernel.launch)
    exact = (ir.Call, lambda call: mask if name_of(call) == ACTIVE_MASK else call)

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if isinstance(node, Barrier) or (isinstance(node, Step) and calls_in(stmt, ops.LANDED)):
            return []
        if isinstance(stmt, tirx.For | tirx.IfThenElse) and _only_marks(node):
            return []
        if isinstance(node, Step) and node.control >= Scope.WARP and not node.choices:
            return [tvm_ffi.structural_map(stmt, exact)]
        return [stmt]

    return edit


def _only_marks(node: Node) -> bool:
    """Whether it is a loop or a branch around nothing but the marks of where copies land."""
    leaves = [n for n in walk(node.children) if not isinstance(n, Group) and not getattr(n, "owner", None)]
    work = [n for n in leaves if not isinstance(n.stmt, tirx.Bind)]
    return bool(work) and all(calls_in(n.stmt, ops.LANDED) for n in work)


def _record(context: Context, kernel: Kernel, plan: BarrierPlan) -> None:
    if plan.over_budget:
        words = (
            f"after {BUDGET} comparisons, all other hazards count as crossing warps, and its barriers stay"
        )
        context.declined("barrier", "kernel", Refusal("budget", words))
    if not plan.added and not plan.existing:
        for name in dict.fromkeys(access.name for access in kernel.accesses if access.storage.shared):
            context.did("barrier", name, "not-needed", "no barrier: nothing in it passes between threads")
    for barrier, (scope, hazard) in plan.existing.items():
        subject = f"the {barrier.origin}'s barrier"
        if barrier.origin == "fixed":
            context.declined("barrier", "a fixed barrier", Refusal("kept", "it is kept as written"))
        elif barrier.origin == "tvm" or context.keeps_stock_barriers:
            continue
        elif barrier in plan.teams:
            context.did("barrier", subject, "narrowed", f"becomes {_named(plan.teams[barrier])}: {hazard}")
        elif scope == barrier.scope:
            context.declined(
                "barrier", subject, Refusal("kept", f"stays {_NAMES[scope]}: {hazard or 'not analysed'}")
            )
        elif hazard:
            context.did("barrier", subject, "narrowed", f"becomes {_NAMES[scope]}: {hazard}")
        else:
            context.did("barrier", subject, "removed", "nothing that passes between threads depends on it")
    for node, hazard in plan.added.items():
        name = _named(plan.teams[node]) if node in plan.teams else _NAMES[hazard.scope]
        context.did("barrier", hazard.second.name, hazard.code, f"{name}: {hazard}")


def _named(teams: Teams) -> str:
    return "a named barrier for warps " + " and for ".join(str(sorted(team)) for team in teams.sets)
