"""Inserts barriers, and splits any branch or loop in which only some threads would reach one.

if c:                       p = c
    S[t] = x                if p: S[t] = x
    <barrier>       =>      barrier()
    y = S[t ^ 32]           if p: y = S[t ^ 32]
"""

import itertools

from tvm import ir, tirx
from tvm.backend.cuda import op as cuda

from ...analysis.kernel import Branch, Group, Kernel, Loop, Node, Scope
from ...analysis.terms import Term, apply
from ...analysis.values import to_expr
from ...core.arch import WARP_SIZE
from ...ir import ops
from ...ir.build import bound_if, new_buffer, only_if, sequence, sync_block
from ...ir.nodes import REASON
from ..rewrite import Edit, rebuild, warp_mask, with_bodies
from .named_barriers_plan import Teams


class BarrierWriter:
    """Rebuilds a kernel with its planned barriers.

    Args:
        scopes: The barrier to put before each node; for a Barrier node, the one to put in its place.
        teams: For a block barrier that is to be a named one, the sets of warps that wait together.
        edit: Applied to all other statements.
        reasons: The `REASON` for each barrier that has one.
    """

    def __init__(
        self,
        kernel: Kernel,
        scopes: dict[Node, Scope],
        teams: dict[Node, Teams],
        edit: Edit,
        reasons: dict[Node, int],
    ) -> None:
        self.reasons = reasons
        self.warp = to_expr(apply("div", kernel.launch.thread, Term(WARP_SIZE))).astype("uint32")
        self.teams, self.edit = teams, edit
        self.size = kernel.launch.size
        self.numbers = list(dict.fromkeys(team for each in teams.values() for team in each.sets))
        self.mask = warp_mask(kernel.launch)
        self.scopes = {node: scope for node, scope in scopes.items() if scope >= Scope.WARP}
        self.inside: dict[Node, Scope] = {}
        for node, scope in self.scopes.items():
            stays = node in teams and len(teams[node].present) * WARP_SIZE < self.size
            for outer in node.ancestors:
                needed = Scope.WARP if stays and isinstance(outer, Branch) else scope
                self.inside[outer] = max(needed, self.inside.get(outer, Scope.NONE))

    def write(self, nodes: list[Node], active: ir.Expr | None = None) -> list[tirx.Stmt]:
        """The nodes' statements, run only where `active` holds; their barriers run everywhere."""
        parts = [part for node in nodes for part in self._parts(node, active)]
        result: list[tirx.Stmt] = []
        for guarded, run in itertools.groupby(parts, lambda part: part[0] and active is not None):
            stmts = [stmt for _, stmt in run]
            result += [tirx.IfThenElse(active, sequence(stmts), None)] if guarded else stmts
        return result

    def _parts(self, node: Node, active: ir.Expr | None) -> list[tuple[bool, tirx.Stmt]]:
        """The node's statements, each with whether it still needs the guard `active`."""
        parts = []
        if scope := self.scopes.get(node):
            barrier = self._barrier_sync(scope, self.teams.get(node), active)
            if node in self.reasons:
                barrier = tirx.AttrStmt(0, REASON, tirx.const(self.reasons[node]), barrier)
            parts.append((False, barrier))
        if isinstance(node, Group) and node in self.inside:
            return parts + [(False, stmt) for stmt in self._around_barrier(node, active)]
        for stmt in rebuild([node], self.edit):
            if isinstance(stmt, tirx.Bind) and active is not None and ir.is_prim_expr(stmt.var):
                stmt = bound_if(active, stmt.var, stmt.value)
            parts.append((not isinstance(stmt, tirx.Bind | tirx.AllocBuffer | tirx.DeclBuffer), stmt))
        return parts

    def _barrier_sync(self, scope: Scope, teams: Teams | None, active: ir.Expr | None) -> tirx.Stmt:
        if not teams:
            return sync_block() if scope == Scope.BLOCK else ops.statement(ops.SYNC_WARP, self.mask)
        *others, last = teams.sets
        number, count = self.numbers.index(last) + 1, len(last) * WARP_SIZE
        for team in reversed(others):
            number = tirx.Select(self._among(team), self.numbers.index(team) + 1, number)
            same = isinstance(count, int) and count == len(team) * WARP_SIZE
            count = count if same else tirx.Select(self._among(team), len(team) * WARP_SIZE, count)
        wait = ops.statement(ops.SYNC_NAMED, number, count)
        waiting = last.union(*others)
        if len(waiting) * WARP_SIZE == self.size or (waiting == teams.present and active is None):
            return wait
        return tirx.IfThenElse(self._among(waiting), wait, ops.statement(ops.SYNC_WARP, self.mask))

    def _among(self, warps: frozenset[int]) -> ir.Expr:
        return (tirx.const(sum(1 << warp for warp in warps), "uint32") >> self.warp & 1) != 0

    def _around_barrier(self, node: Group, active: ir.Expr | None) -> list[tirx.Stmt]:
        if isinstance(node, Branch | Loop) and (active is not None or node.agreement < self.inside[node]):
            if isinstance(node, Branch):
                return self._branch(node, active)
            if not all(isinstance(getattr(node.stmt, end, None), tirx.IntImm) for end in ("min", "extent")):
                return self._loop(node, active)
        orelse = self.write(node.orelse) if isinstance(node, Branch) else None
        return [with_bodies(node, self.write(node.body, active), orelse)]

    def _branch(self, branch: Branch, active: ir.Expr | None) -> list[tirx.Stmt]:
        taken = ir.Var("taken", "bool")
        stmts = [tirx.Bind(taken, only_if(active, branch.stmt.condition.astype("bool")))]
        skipped = tirx.Not(taken) if active is None else tirx.And(active, tirx.Not(taken))
        return stmts + self.write(branch.body, taken) + self.write(branch.orelse, skipped)

    def _loop(self, loop: Loop, active: ir.Expr | None) -> list[tirx.Stmt]:
        """Rewrites a divergent loop so that all threads iterate until none has work left."""
        stmt = loop.stmt
        running = ir.Var("running", "bool")
        alive = new_buffer("alive", 1, "int32")
        setup = [tirx.AllocBuffer(alive)]
        enter = [tirx.Bind(running, alive[0] != 0)]
        advance = []
        if isinstance(stmt, tirx.For):
            done = new_buffer(f"{stmt.loop_var.name}_done", 1, stmt.loop_var.ty.dtype)
            setup += [tirx.AllocBuffer(done), tirx.BufferStore(done, tirx.const(0, done.dtype), [0])]
            enter.append(tirx.Bind(stmt.loop_var, only_if(running, stmt.min + done[0])))
            advance.append(tirx.BufferStore(done, done[0] + 1, [0]))
        condition = done[0] < stmt.extent if isinstance(stmt, tirx.For) else stmt.condition.astype("bool")

        def test(guard: ir.Expr | None) -> tirx.Stmt:
            return tirx.BufferStore(alive, only_if(guard, condition).astype("int32"), [0])

        if self.inside[loop] == Scope.BLOCK:
            anyone = cuda.cuda_syncthreads_or(alive[0])
        else:
            anyone = cuda.cuda_any_sync(self.mask, alive[0])
        body = [*enter, *self.write(loop.body, running), *advance, test(running)]
        return [*setup, test(active), tirx.While(anyone != 0, sequence(body))]
