"""Turns `break`, `continue` and `return` into conditions, which the analysis can follow.

if c: return                if not c:
A                 =>            A
"""

from tvm import ir, tirx

from ...analysis.kernel import Control, Kernel, Scope, Step, walk
from ...core.decisions import Refusal
from ...ir import build, ops
from ...ir.foreign_calls import ALLREDUCE, POINTER_OPS, Effect, effect_of, label_of
from ...ir.nodes import STORAGE_SYNC, allocated_in, calls_in, constant, innermost, loads_in, name_of, nodes_in
from ..remap.independence import is_arithmetic
from ..remap.launches import replace_body

_KINDS = {
    tirx.Break: "done",
    tirx.Continue: "skipped",
    tirx.Return: "returned",
    "tirx.break_loop": "done",
    "tirx.continue_loop": "skipped",
    "tirx.thread_return": "returned",
}
_SHORT = 64  # iterations, up to which a loop runs to its end with nothing to do

Flags = dict[str, ir.Var]  # for each kind of jump, the register that says that it was taken


def without_jumps(launch: tirx.AttrStmt) -> tirx.Stmt:
    inner = innermost(launch)
    flags = {"returned": _flag("returned")}
    body = build.sequence([*_cleared(flags["returned"]), _structured(inner.body, flags)])
    if returns(launch):
        body = build.mapped(body, (tirx.Evaluate, _for_all_threads))
    unread = set(allocated_in(body)).difference(allocated_in(launch), (x.source for x in loads_in(body)))

    def drop(stmt: tirx.AllocBuffer | tirx.BufferStore) -> tirx.Stmt:
        return tirx.Evaluate(0) if stmt.buffer in unread else stmt

    def trim(stmt: tirx.IfThenElse) -> tirx.Stmt:
        is_empty = isinstance(stmt.else_case, tirx.Evaluate) and constant(stmt.else_case.value) is not None
        return tirx.IfThenElse(stmt.condition, stmt.then_case, None) if is_empty else stmt

    edits = [((tirx.AllocBuffer, tirx.BufferStore), drop), (tirx.IfThenElse, trim), build.FLATTEN]
    return replace_body(launch, inner, build.mapped(body, edits))


def returns(stmt: tirx.Stmt) -> bool:
    return "returned" in _leaving(stmt)


def require_no_wait_for_the_returned(kernel: Kernel) -> None:
    """A thread that has returned is not waited for. One that now skips ahead to a barrier would be."""
    nodes = [node for node in walk([kernel.root]) if isinstance(node, Step | Control)]
    for node in nodes:
        code = node.stmt if isinstance(node, Step) and not node.owner else getattr(node.stmt, "condition", [])
        for call in nodes_in(code, ir.Call):
            if node.control < _scope_of(call):
                raise Refusal("early-exit", f"threads that have returned take no part in {label_of(call)}")


def _scope_of(call: ir.Call) -> Scope:
    """The threads that may have to make the call together."""
    effect = effect_of(call)
    if is_arithmetic(call) or name_of(call) in POINTER_OPS or effect in (Effect.ATOMIC, Effect.FENCE):
        return Scope.NONE
    is_in_a_warp = effect in (Effect.REGISTERS, Effect.TILE) or ops.definition_of(call)
    return Scope.WARP if is_in_a_warp and name_of(call) != ALLREDUCE else Scope.BLOCK


def _for_all_threads(stmt: tirx.Evaluate) -> tirx.Stmt:
    """The threads that have returned count as having arrived at a block barrier."""
    is_for_block = name_of(stmt.value) == STORAGE_SYNC and stmt.value.args[0].value.startswith("shared")
    return (
        ops.statement(ops.BARRIER, "all", "user")
        if is_for_block or calls_in(stmt, "tirx.cuda.cta_sync")
        else stmt
    )


def _flag(kind: str) -> ir.Var:
    return build.new_buffer(kind, 1, "int32")


def _cleared(flag: ir.Var) -> list[tirx.Stmt]:
    return [tirx.AllocBuffer(flag), tirx.BufferStore(flag, 0, [0])]


def _none_set(flags: Flags, kinds: set[str]) -> ir.Expr:
    return tirx.all(*(tirx.EQ(flags[kind][0], 0) for kind in sorted(kinds)))


def _kind_of(stmt: tirx.Stmt | None) -> str | None:
    return _KINDS.get(name_of(stmt.value) if isinstance(stmt, tirx.Evaluate) else type(stmt))


def _leaving(stmt: tirx.Stmt | None) -> set[str]:
    """The kinds of jump that may leave the statement."""
    match stmt:
        case tirx.SeqStmt():
            return set().union(*map(_leaving, stmt.seq))
        case tirx.IfThenElse():
            return _leaving(stmt.then_case) | _leaving(stmt.else_case)
        case tirx.For() | tirx.While():
            return _leaving(stmt.body) & {"returned"}
        case tirx.AttrStmt():
            return _leaving(stmt.body)
    return {kind} if (kind := _kind_of(stmt)) else set()


def _always_leaves(stmt: tirx.Stmt | None) -> bool:
    return stmt is not None and any(map(_kind_of, tirx.stmt_list(stmt)))


def _structured(body: tirx.Stmt, flags: Flags) -> tirx.Stmt:
    stmts = list(tirx.stmt_list(body))
    done: list[tirx.Stmt] = []
    while stmts:
        stmt = stmts.pop(0)
        if kind := _kind_of(stmt):
            return build.sequence([*done, tirx.BufferStore(flags[kind], 1, [0])])
        if stmts and (kinds := _leaving(stmt)):
            return build.sequence([*done, *_followed(stmt, build.sequence(stmts), flags, kinds)])
        done.append(_inside(stmt, flags))
    return build.sequence(done)


def _followed(stmt: tirx.Stmt, rest: tirx.Stmt, flags: Flags, kinds: set[str]) -> list[tirx.Stmt]:
    """A statement that may jump, and the rest of its sequence."""
    if isinstance(stmt, tirx.IfThenElse):
        arms = [stmt.then_case, stmt.else_case]
        for condition, (leaves, stays) in (tirx.Not(stmt.condition), arms), (stmt.condition, arms[::-1]):
            if _always_leaves(leaves):
                onward = rest if stays is None else build.sequence([stays, rest])
                return [tirx.IfThenElse(condition, *(_structured(s, flags) for s in (onward, leaves)))]
    return [_inside(stmt, flags), build.when(_none_set(flags, kinds), _structured(rest, flags))]


def _inside(stmt: tirx.Stmt, flags: Flags) -> tirx.Stmt:
    match stmt:
        case tirx.IfThenElse():
            orelse = None if stmt.else_case is None else _structured(stmt.else_case, flags)
            return tirx.IfThenElse(stmt.condition, _structured(stmt.then_case, flags), orelse)
        case tirx.AttrStmt():
            return build.with_body(stmt, _structured(stmt.body, flags))
        case tirx.For() | tirx.While():
            return _loop(stmt, flags)
    return stmt


def _loop(loop: tirx.For | tirx.While, outer: Flags) -> tirx.Stmt:
    flags = outer | {kind: _flag(kind) for kind in ("done", "skipped")}
    kinds = _leaving(loop.body)
    body = _structured(loop.body, flags)
    if "skipped" in kinds:
        body = build.sequence([*_cleared(flags["skipped"]), body])
    if not (ends := kinds - {"skipped"}):
        return (
            tirx.While(loop.condition, body)
            if isinstance(loop, tirx.While)
            else build.loop_like(loop, body=body)
        )
    start, goes_on = _cleared(flags["done"]), _none_set(flags, ends)
    if isinstance(loop, tirx.While):
        return build.sequence(
            [*start, tirx.While(build.only_if(goes_on, loop.condition.astype("bool")), body)]
        )
    if (
        loop.kind != tirx.ForKind.SERIAL
        or (constant(loop.extent) or _SHORT + 1) <= _SHORT
        or loop.step is not None
    ):
        return build.sequence([*start, build.loop_like(loop, body=build.when(goes_on, body))])
    count = build.in_register(f"{loop.loop_var.name}_count", build.zero(loop.loop_var.ty.dtype), start)
    advance = tirx.BufferStore(count.source, count + 1, [0])
    body = build.sequence([tirx.Bind(loop.loop_var, loop.min + count), body, advance])
    return build.sequence([*start, tirx.While(build.only_if(goes_on, count < loop.extent), body)])
