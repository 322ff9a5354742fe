"""Small tools for turning a kernel's tree back into TensorIR."""

from collections.abc import Callable, Iterable
from typing import Any

from tvm import ir, tirx

from ..analysis.kernel import Branch, Group, Kernel, Launch, Loop, Node, Step
from ..analysis.values import to_expr
from ..core.arch import WARP_SIZE
from ..ir import ops
from ..ir.build import FLATTEN, loop_like, mapped, mutated, sequence, with_body
from ..ir.nodes import calls_in, is_launch, kernels_in, name_of, nodes_in

Edit = Callable[[Node, tirx.Stmt], list[tirx.Stmt]]


def with_bodies(node: Group, body: list[tirx.Stmt], orelse: list[tirx.Stmt] | None = None) -> tirx.Stmt:
    stmt = node.stmt
    if isinstance(node, Branch):
        return tirx.IfThenElse(stmt.condition, sequence(body), sequence(orelse) if orelse else None)
    if isinstance(stmt, tirx.While):
        return tirx.While(stmt.condition, sequence(body))
    if isinstance(node, Loop):
        return loop_like(stmt, body=sequence(body))
    return with_body(stmt, sequence(body))


def rebuild(nodes: Iterable[Node], edit: Edit) -> list[tirx.Stmt]:
    """The nodes' statements, each replaced by what `edit` returns for it. Inner ones are edited first."""
    result = []
    for node in nodes:
        if isinstance(node, Group):
            orelse = rebuild(node.orelse, edit) if isinstance(node, Branch) else None
            result += edit(node, with_bodies(node, rebuild(node.body, edit), orelse))
        elif not (isinstance(node, Step) and node.owner):
            result += edit(node, node.stmt)
    return result


def prepend(group: tirx.AttrStmt, stmts: list[tirx.Stmt]) -> tirx.Stmt:
    return with_body(group, sequence([*stmts, group.body]))


def map_launches(func: tirx.PrimFunc, change: Callable[[tirx.AttrStmt], tirx.Stmt]) -> tirx.PrimFunc:
    """Replaces each kernel. `change` runs outside TVM's C++, so its exceptions keep their types."""
    changed = {launch: change(launch) for launch in kernels_in(func.body)}

    def swap(stmt: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        return changed[stmt] if is_launch(stmt) else mutator.default_mutate(stmt)

    if all(new.same_as(old) for old, new in changed.items()):
        return func
    return mutated(func, (tirx.AttrStmt, swap))


def replace_kernel(func: tirx.PrimFunc, kernel: Kernel, stmts: list[tirx.Stmt]) -> tirx.PrimFunc:
    return map_launches(func, lambda launch: sequence(stmts) if launch.same_as(kernel.root.stmt) else launch)


def replace_pins(func: tirx.PrimFunc, change: Callable[[ir.Var], list[tirx.Stmt]]) -> tirx.PrimFunc:
    """Each `ops.PIN` becomes what `change` gives for its buffer."""

    def swap(stmt: tirx.Evaluate) -> tirx.Stmt:
        return sequence(change(nodes_in(stmt, ir.Var)[-1])) if name_of(stmt.value) == ops.PIN else stmt

    return mapped(func, [(tirx.Evaluate, swap), FLATTEN]) if calls_in(func.body, ops.PIN) else func


def warp_mask(launch: Launch) -> ir.Expr:
    """The mask of the lanes that exist in the calling thread's warp."""
    whole, rest = divmod(launch.size, WARP_SIZE)
    full, partial = (tirx.const((1 << lanes) - 1, "uint32") for lanes in (WARP_SIZE, rest))
    if whole and rest:
        return tirx.Select(to_expr(launch.thread) < whole * WARP_SIZE, full, partial)
    return partial if rest else full
