"""Gives each kernel the barriers that its hazards need, and no wider ones."""

from collections.abc import Container

import tvm
from tvm import ir, s_tir, tirx

from ...analysis.kernel import Barrier, Group, Kernel, Node, Scope, Step, walk
from ...analysis.travel import BUDGET
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir import ops
from ...ir.build import in_register, mapped
from ...ir.foreign_calls import ACTIVE_MASK
from ...ir.nodes import RINGS, STORAGE_SYNC, attributes_in, calls_in, kernels_in, loads_in, name_of
from ..context import NO_NEW_BARRIERS, Context, Freedom
from ..rewrite import Edit, map_launches, rebuild, replace_kernel, warp_mask
from .barriers_plan import BarrierPlan, hazards_within_steps, plan_barriers
from .divergent_barriers import BarrierWriter
from .named_barriers_plan import Teams

_NAMES = {Scope.BLOCK: "__syncthreads", Scope.WARP: "__syncwarp"}


def _keeps_stock_barriers(launch: tirx.AttrStmt, context: Context) -> bool:
    return not context.options.barriers or bool(context.obstacle(launch))


def mark_barriers(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Labels the user's barriers, before reductions add more. An ineligible kernel gets stock TVM's."""

    def mark(launch: tirx.AttrStmt) -> tirx.Stmt:
        if not _keeps_stock_barriers(launch, context):
            return _labelled(launch, "user")
        try:  # One kernel at a time, since TVM would count a branch on the host as a condition.
            return with_stock_barriers(func.with_body(launch), bool(attributes_in(launch, RINGS))).body
        except tvm.error.InternalError:  # It refuses barriers under conditions, so it has none to keep.
            if (why := context.obstacle(launch)) and why.code in NO_NEW_BARRIERS:
                _warn_or_refuse(context, why)
            return launch

    if context.is_as_written:
        return func
    return map_launches(func, mark) if context.arch.is_cuda else with_stock_barriers(func)


def with_stock_barriers(func: tirx.PrimFunc, has_rings: bool = False) -> tirx.PrimFunc:
    mod = s_tir.transform.ThreadSync("shared")(tvm.IRModule({"main": func}))
    return (mod if has_rings else s_tir.transform.ThreadSync("shared.dyn")(mod))["main"]


def _warn_or_refuse(context: Context, why: Refusal) -> None:
    """Handles a kernel to which no barrier can be added: warns if it has its own, else raises."""
    if why.code != "hand-synchronised":
        advice = 'Write T.tvm_storage_sync("shared") where threads exchange data'
        cause = f"{why.message}, and stock TVM places no barrier under a condition"
        raise _cannot_order(context, f"{cause}. {advice}")
    warn_unordered(context)


def warn_unordered(context: Context) -> None:
    advice = "only the barriers that you wrote order its shared memory. Check it with ma.simulate"
    context.warn("barrier", "kernel", Refusal("unordered", advice))


def _labelled(launch: tirx.Stmt, origin: str) -> tirx.Stmt:
    """Replaces each plain barrier with a marker that records its origin."""

    def mark(stmt: tirx.Evaluate) -> tirx.Stmt:
        if name_of(stmt.value) != STORAGE_SYNC:
            return stmt
        return ops.statement(ops.BARRIER, "warp" if stmt.value.args[0].value == "warp" else "block", origin)

    return mapped(launch, (tirx.Evaluate, mark))


def place_barriers(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Places the barriers. It runs after shared buffers are merged, to see which use the same bytes."""
    if context.untouched:
        return func
    for launch in kernels_in(func.body):
        _check_for_missing(func, launch, context)
    if not context.options.barriers:
        context.declined("barrier", "stock barriers", Refusal("switched-off", "Options(barriers=False)"))
    func = map_launches(func, lambda launch: _labelled(launch, "tvm") if context.freedom(launch) else launch)
    for number, kernel in enumerate(context.kernels(func, Freedom.ADD_BARRIERS)):
        if overlapping := hazards_within_steps(kernel):
            func = replace_kernel(func, kernel, rebuild([kernel.root], _splitter(overlapping)))
            kernel = context.kernels(func, Freedom.ADD_BARRIERS)[number]
            for hazard in hazards_within_steps(kernel).values():
                advice = "Load the operand in a statement before it"
                raise _cannot_order(context, f"{hazard} inside one call. {advice}")
        keeps = _keeps_stock_barriers(kernel.root.stmt, context)
        plan = plan_barriers(kernel, keeps, context.arch.device)
        reasons = _record(context, kernel, plan, keeps)
        scopes: dict[Node, Scope] = {node: hazard.scope for node, hazard in plan.added.items()}
        scopes |= {barrier: scope for barrier, (scope, _) in plan.existing.items()}
        writer = BarrierWriter(kernel, scopes, plan.teams, _finisher(kernel), reasons)
        func = replace_kernel(func, kernel, writer.write([kernel.root]))
    return func


def _check_for_missing(func: tirx.PrimFunc, launch: tirx.AttrStmt, context: Context) -> None:
    """Reports a hazard where no barrier may be added. It only warns if hand-written waits may order it."""
    code = getattr(context.obstacle(launch), "code", None)
    if code != "early-exit" and not (code == "hand-synchronised" and calls_in(launch, ops.ASYNC_COPY)):
        return
    kernel = context.read(func, launch)
    added = plan_barriers(kernel, True, context.arch.device).added
    for hazard in [*added.values(), *hazards_within_steps(kernel).values()][:1]:
        if code == "early-exit":
            advice = "Use a condition in place of the jump, or write the barrier"
            cause = f"{hazard}, and threads that leave early could miss a barrier"
            raise _cannot_order(context, f"{cause}. {advice}")
        advice = "none is added to a kernel that synchronises by hand. Write the barrier"
        context.warn("barrier", hazard.first.name, Refusal("unordered", f"{hazard}, and {advice}"))


def _cannot_order(context: Context, why: str) -> MemaccessError:
    return MemaccessError(f"Cannot order the shared memory of {context.name}: {why}.")


def _splitter(steps: Container[Node]) -> Edit:
    """An edit that moves the steps' shared loads into earlier statements, so a barrier fits between."""

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node not in steps:
            return [stmt]
        stmts: list[tirx.Stmt] = []

        def loaded(expr: ir.Expr) -> ir.Expr:
            reads_shared = any(load.source.scope().startswith("shared") for load in loads_in(expr))
            return in_register("held", expr, stmts) if reads_shared and ir.is_prim_expr(expr) else expr

        if isinstance(stmt, tirx.BufferStore):
            stmt = tirx.BufferStore(stmt.buffer, loaded(stmt.value), [loaded(i) for i in stmt.indices])
        elif isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, ir.Call):
            call = stmt.value
            stmt = tirx.Evaluate(ir.Call(call.op, [loaded(a) for a in call.args], call.attrs, ret_ty=call.ty))
        return [*stmts, stmt]

    return edit


def _finisher(kernel: Kernel) -> Edit:
    """An edit that drops the analysis's markers, and replaces `__activemask()` where whole warps run."""
    mask = warp_mask(kernel.launch)
    exact = (ir.Call, lambda call: mask if name_of(call) == ACTIVE_MASK else call)

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if isinstance(node, Barrier) or (isinstance(node, Step) and calls_in(stmt, ops.LANDED)):
            return []
        if isinstance(stmt, tirx.For | tirx.IfThenElse) and _only_marks(node):
            return []
        if isinstance(node, Step) and node.control >= Scope.WARP and not node.choices:
            return [mapped(stmt, exact)]
        return [stmt]

    return edit


def _only_marks(node: Node) -> bool:
    """Whether the node is a loop or a branch that holds nothing but `ops.LANDED` markers."""
    leaves = [n for n in walk(node.children) if not isinstance(n, Group) and not getattr(n, "owner", None)]
    work = [n for n in leaves if not isinstance(n.stmt, tirx.Bind)]
    return bool(work) and all(calls_in(n.stmt, ops.LANDED) for n in work)


def _record(context: Context, kernel: Kernel, plan: BarrierPlan, keeps_stock: bool) -> dict[Node, int]:
    """Returns the value of the `REASON` for each barrier that has one."""
    reasons: dict[Node, int] = {}

    def count() -> int:
        return sum(d.lever == "barrier" and d.function == context.name for d in context.decisions)

    if plan.over_budget:
        words = f"after {BUDGET} comparisons, other hazards count as crossing warps, and its barriers stay"
        context.declined("barrier", "kernel", Refusal("budget", words))
    if not plan.added and not plan.existing:
        for name in dict.fromkeys(access.name for access in kernel.accesses if access.storage.shared):
            context.did("barrier", name, "not-needed", "no barrier: nothing in it passes between threads")
    for barrier, (scope, hazard) in plan.existing.items():
        subject = f"the {barrier.origin}'s barrier"
        if barrier.origin == "fixed" or not (barrier.origin == "tvm" or keeps_stock):
            reasons[barrier] = count()
        if barrier.origin == "fixed":
            context.declined("barrier", "a fixed barrier", Refusal("kept", "it is kept as written"))
        elif barrier.origin == "tvm" or keeps_stock:
            continue
        elif barrier in plan.teams:
            words = f"becomes {_describe(plan.teams[barrier])}: {hazard}"
            context.did("barrier", subject, "narrowed", words, expect="barrier.sync")
        elif scope == barrier.scope:
            words = f"stays {_NAMES[scope]}: {hazard or 'not analysed'}"
            context.declined("barrier", subject, Refusal("kept", words))
        elif hazard:
            context.did("barrier", subject, "narrowed", f"becomes {_NAMES[scope]}: {hazard}")
        else:
            context.did("barrier", subject, "removed", "nothing that passes between threads depends on it")
    for node, hazard in plan.added.items():
        teams = plan.teams.get(node)
        name, expect = (_describe(teams), "barrier.sync") if teams else (_NAMES[hazard.scope], None)
        reasons[node] = count()
        context.did("barrier", hazard.second.name, hazard.code, f"{name}: {hazard}", expect)
    return reasons


def _describe(teams: Teams) -> str:
    return "a named barrier for warps " + " and for ".join(str(sorted(team)) for team in teams.sets)
