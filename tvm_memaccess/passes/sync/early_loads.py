"""Moves a dependent launch's loads of weights ahead of its wait, so that they overlap the kernel before it.

A load moves if every thread makes it, into a register that nothing else writes, from an address that depends
on no memory. A role that only fetches weights into a ring does not wait at all. The weights are those that no
kernel in flight writes.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from tvm import ir, tirx

from ...ir import ops
from ...ir.build import sequence
from ...ir.nodes import bytes_of, calls_in, name_of, nodes_in

_DEFINITIONS = tirx.Bind, tirx.AllocBuffer, tirx.DeclBuffer
_MOST_BYTES = 160  # in each thread's registers, unless the kernel starts with those loads anyway


def with_early_loads(
    body: tirx.Stmt,
    wait: Sequence[tirx.Stmt],
    weights: Collection[ir.Var],
    blocks: set[ir.Var],
    moved: set[ir.Var],
) -> tirx.Stmt:
    """The kernel's body after the statements that `wait`. Adds to `moved` the weights that it loads first.

    `blocks` are the grid's variables. Where ranges of blocks do different work, each waits by itself.
    """
    *first, last = stmts = tirx.stmt_list(body)
    if weights and _is_by_block(last, blocks) and all(map(_only_defines, first)):
        arms = (with_early_loads(x, wait, weights, blocks, moved) for x in (last.then_case, last.else_case))
        return sequence([*first, tirx.IfThenElse(last.condition, *arms)])
    early = _early(stmts, weights)
    moved.update(_loaded(stmts[i]).source for i in early if isinstance(stmts[i], tirx.BufferStore))
    late = (stmt for i, stmt in enumerate(stmts) if i not in early)
    return sequence([*(stmts[i] for i in sorted(early)), *wait, *late])


def with_early_roles(
    stmts: Sequence[tirx.Stmt], wait: Sequence[tirx.Stmt], weights: set[ir.Var], moved: set[ir.Var]
) -> tirx.Stmt:
    """The same for a kernel with rings. Its roles are one chain of branches, and each waits by itself."""
    touching = [i for i, stmt in enumerate(stmts) if _global_buffers(stmt)]
    found: set[ir.Var] = set()

    def each_role(stmt: tirx.Stmt) -> tirx.Stmt:
        if isinstance(stmt, tirx.IfThenElse) and stmt.else_case and not _global_buffers(stmt.condition):
            return tirx.IfThenElse(stmt.condition, each_role(stmt.then_case), each_role(stmt.else_case))
        if (used := _global_buffers(stmt)) and used <= weights:
            found.update(used)
            return stmt
        return sequence([*wait, stmt])

    if (
        len(touching) == 1
        and (roles := each_role(stmts[touching[0]]))
        and found
        and calls_in(roles, ops.GRID_WAIT)
    ):
        moved.update(found)
        return sequence([*stmts[: touching[0]], roles, *stmts[touching[0] + 1 :]])
    return sequence([*wait, *stmts])


def _global_buffers(node: tirx.Stmt | ir.Expr) -> set[ir.Var]:
    return {var for var in nodes_in(node, ir.Var) if tirx.is_buffer_var(var) and var.scope() == "global"}


def _is_by_block(stmt: tirx.Stmt, blocks: set[ir.Var]) -> bool:
    is_choice = isinstance(stmt, tirx.IfThenElse) and stmt.else_case is not None
    return is_choice and blocks.issuperset(nodes_in(stmt.condition, ir.Var, ir.Call))


def _only_defines(stmt: tirx.Stmt) -> bool:
    if isinstance(stmt, tirx.Bind):
        return not nodes_in(stmt.value, ir.TensorLoad, ir.Call)
    return isinstance(stmt, tirx.AllocBuffer | tirx.DeclBuffer)


def _early(stmts: Sequence[tirx.Stmt], weights: Collection[ir.Var]) -> set[int]:
    """The positions of the loads that move, and of the statements that define what they use."""
    writes = Counter(store.buffer for store in nodes_in(stmts, tirx.BufferStore))
    aliased = set(nodes_in([x.data for x in nodes_in(stmts, tirx.DeclBuffer)], ir.Var))
    defines = {
        x.var if isinstance(x, tirx.Bind) else x.buffer: i
        for i, x in enumerate(stmts)
        if isinstance(x, _DEFINITIONS)
    }
    early: set[int] = set()
    size = 0.0
    for position, stmt in enumerate(stmts):
        if not isinstance(stmt, tirx.BufferStore) or getattr(_loaded(stmt), "source", None) not in weights:
            continue
        register = stmt.buffer
        is_own = register.scope() == "local" and writes[register] == 1 and register not in aliased
        needs = _needs(stmt, stmts, defines)
        if (
            is_own
            and len(nodes_in([stmt.indices, _loaded(stmt)], ir.TensorLoad, ir.Call)) == 1
            and all(_only_defines(stmts[i]) for i in needs)
        ):
            size += bytes_of(register)
            early |= (
                {position, *needs} if size <= _MOST_BYTES or _is_leading(stmts, position, early) else set()
            )
    return early


def _loaded(stmt: tirx.BufferStore) -> ir.Expr:
    """The value, without its cache hint."""
    return stmt.value.args[0] if name_of(stmt.value) == ops.LOAD else stmt.value


def _is_leading(stmts: Sequence[tirx.Stmt], position: int, early: set[int]) -> bool:
    return all(i in early or _only_defines(stmt) for i, stmt in enumerate(stmts[:position]))


def _needs(stmt: tirx.Stmt, stmts: Sequence[tirx.Stmt], defines: dict[ir.Var, int]) -> set[int]:
    found: set[int] = set()
    pending = [stmt]
    while pending:
        new = {defines[var] for var in nodes_in(pending.pop(), ir.Var) if var in defines} - found
        found |= new
        pending += (stmts[i] for i in new)
    return found
