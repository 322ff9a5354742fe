"""Proves that every access to a ring's tile starts and completes while its warps hold the stage.

Each role is followed along every path, with loops repeated until nothing new comes up. A state says which
rings are being filled, how many stages of each are in use, and which of those a wgmma still reads.
The proof does not count trips: a ring that is used more often than it is filled is for the simulator to find.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tvm import ir, tirx

from ...core.arch import REGISTER_BYTES_PER_SM, WARP_SIZE, WARPGROUP
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.foreign_calls import ALLREDUCE, Effect, effect_of
from ...ir.nodes import ACCESS_PTR, NOALIAS, STORAGE_SYNC, allocated_in, calls_in, constant, name_of, nodes_in

_MOST_GROUPS = 4  # of wgmma that are told apart; older ones count as one
_REGISTER_STEP, _FEWEST_REGISTERS, _MOST_REGISTERS = 8, 24, 256  # that setmaxnreg takes
_BLOCK_WIDE = STORAGE_SYNC, ALLREDUCE, "tirx.cuda.cta_sync"


class Role(NamedTuple):
    first: int
    warps: int
    registers: int = 0


@dataclass(eq=False)
class RingPlan:
    """One ring. `writes` has "tensor", "cp.async" or "store", and `reads` has "wgmma" or "load"."""

    tiles: list[ir.Var]
    stages: int
    cluster: int
    producer: Role | None = None
    consumer: Role | None = None
    writes: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return str(self.tiles[0].name)


@dataclass
class RingsPlan:
    """A kernel's rings.

    Attributes:
        of_tile: Each tile's ring.
        roles: The role of each branch that starts one. Empty if the block's warps all do the same.
        held: For each release, how many stages may be in use before it.
        filling: The statements in which a tile means the stage that is being filled.
    """

    warps: int
    of_tile: dict[ir.Var, RingPlan] = field(default_factory=dict)
    roles: dict[tirx.Stmt, Role] = field(default_factory=dict)
    held: dict[tirx.Stmt, set[int]] = field(default_factory=dict)
    filling: dict[tirx.Stmt, frozenset[RingPlan]] = field(default_factory=dict)

    @property
    def rings(self) -> list[RingPlan]:
        return list(dict.fromkeys(self.of_tile.values()))

    @property
    def registers_at_launch(self) -> int:
        """The registers that each thread starts with, if a role sets its own number."""
        share = REGISTER_BYTES_PER_SM // 4 // (-(-self.warps * WARP_SIZE // WARPGROUP) * WARPGROUP)
        return min(share // _REGISTER_STEP * _REGISTER_STEP, _MOST_REGISTERS - _REGISTER_STEP)

    def named_by(self, pointer: ir.Expr) -> RingPlan:
        tile = buffer_at(pointer)
        if tile not in self.of_tile:
            raise _unsafe(f"{tile.name} is in no ring. Declare one over it with ma.ring")
        return self.of_tile[tile]


def buffer_at(pointer: ir.Expr) -> ir.Var:
    return pointer.args[0].source


def _unsafe(words: str) -> Refusal:
    return Refusal("ring", words)


Reads = frozenset[tuple[RingPlan, int]]  # a ring, and how many stages were taken after the one that is read


@dataclass(frozen=True)
class _State:
    filling: frozenset[RingPlan] = frozenset()
    held: Reads = frozenset()
    groups: tuple[Reads, ...] = (frozenset(),)  # oldest first; the last is not yet committed

    def count(self, ring: RingPlan) -> int:
        return sum(its is ring for its, _ in self.held)


def plan_rings(body: tirx.Stmt, threads: int, thread_vars: Iterable[ir.Var]) -> RingsPlan:
    """Plans the rings in `body`, which each thread runs. Raises Refusal unless they order all accesses."""
    if threads % WARP_SIZE:
        raise _unsafe(f"rings need whole warps, and a block has {threads} threads. Use a multiple of 32")
    plan = RingsPlan(threads // WARP_SIZE)
    own = set(allocated_in(body))
    for call in calls_in(body, ops.RING):
        o = ops.operands_of(ops.RING, call.args)
        ring = RingPlan(list(map(buffer_at, o.rest)), o.stages, o.cluster)
        for tile in ring.tiles:
            is_fit = tile in own and tile.scope().startswith("shared") and all(map(constant, tile.shape))
            if not is_fit or plan.of_tile.setdefault(tile, ring) is not ring:
                raise _unsafe(f"{tile.name} must be a shared buffer of constant shape, in one ring only")
    stmts = tirx.stmt_list(body)
    prover = _Prover(plan, _varying(body, set(thread_vars)))
    first = next((i for i, stmt in enumerate(stmts) if calls_in(stmt, ops.ROLE, ops.EXTRA_WARP)), None)
    if first is None:
        prover.follow(Role(0, plan.warps), body)
    else:
        if calls_in(list(stmts[:first]), ops.RING_STEP):
            raise _unsafe("a ring is used before the roles start. Move that into a role")
        for stmt in stmts[:first]:
            prover.follow(Role(0, plan.warps), stmt)
        for role, work in _roles(plan, stmts[first:], body):
            prover.follow(role, work)
    for ring in plan.rings:
        if not ring.writes or not ring.consumer:
            raise _unsafe(f"the ring of {ring.name} is never {'used' if ring.writes else 'filled'}. Drop it")
    return plan


def require_read_only(launch: tirx.Stmt, noalias: bool) -> None:
    """Refuses a kernel that may write a tensor copy's source: the copy is not ordered with stores."""
    written = {store.buffer for store in nodes_in(launch, tirx.BufferStore)}
    for source in (buffer_at(call.args[1]) for call in calls_in(launch, ops.TENSOR_COPY)):
        if source in written or not noalias:
            words = f"the kernel may write {source.name}, and tensor copies are not ordered with stores"
            raise _unsafe(f"{words}. Only read it, and set {NOALIAS}")


def _roles(plan: RingsPlan, stmts: Sequence[tirx.Stmt], body: tirx.Stmt) -> list[tuple[Role, tirx.Stmt]]:
    branch = stmts[0]
    if name_of(getattr(branch, "condition", None)) == ops.EXTRA_WARP:
        plan.roles[branch] = Role(plan.warps, 1)
        return [(plan.roles[branch], branch.then_case), (Role(0, plan.warps), branch.else_case)]
    pending = list(stmts)
    while pending:
        branch = pending.pop(0)
        if name_of(getattr(branch, "condition", None)) != ops.ROLE:
            raise _unsafe("roles must end the kernel, each as `if ma.role(...):`. Move the rest into a role")
        plan.roles[branch] = Role(*map(int, branch.condition.args))
        pending += [] if branch.else_case is None else tirx.stmt_list(branch.else_case)
    taken = [warp for role in plan.roles.values() for warp in range(role.first, role.first + role.warps)]
    if len(set(taken)) < len(taken) or max(taken) >= plan.warps:
        raise _unsafe(f"roles overlap, or name a warp beyond the block's {plan.warps}. Give each its own")
    if any(role.registers for role in plan.roles.values()):
        _require_registers(plan, len(taken))
    for buffer in allocated_in(body):
        if buffer.scope().startswith("shared") and buffer not in plan.of_tile:
            raise _unsafe(f"no barrier may order {buffer.name} in a kernel with roles. Put it in a ring")
    if calls_in(list(stmts), *_BLOCK_WIDE):
        raise _unsafe("a role has a barrier or a reduction of the whole block, which would hang. Use a ring")
    return [(role, branch.then_case) for branch, role in plan.roles.items()]


def _require_registers(plan: RingsPlan, warps: int) -> None:
    """Checks the roles' registers. A warpgroup that asks for more waits until others have given them up."""
    roles = plan.roles.values()
    group = WARPGROUP // WARP_SIZE
    whole = all(r.first % group == r.warps % group == r.registers % _REGISTER_STEP == 0 for r in roles)
    in_all = sum(role.registers * role.warps for role in roles)
    in_range = all(_FEWEST_REGISTERS <= role.registers <= _MOST_REGISTERS for role in roles)
    if not whole or not in_range or in_all > plan.registers_at_launch * plan.warps or warps < plan.warps:
        raise _unsafe("roles that set their registers must be whole warpgroups, and share the block's")


def _varying(body: tirx.Stmt, found: set[ir.Var]) -> set[ir.Var]:
    """The variables and buffers whose values may differ between the threads of a role."""
    calls = nodes_in(body, ir.Call)
    pointers = [arg for call in calls for arg in call.args if name_of(arg) in ("tirx.address_of", ACCESS_PTR)]
    found |= {v for v in nodes_in(pointers, ir.Var) if tirx.is_buffer_var(v) and v.scope() != "global"}

    def visit(stmt: tirx.Stmt | None, diverged: bool) -> None:
        match stmt:
            case tirx.SeqStmt():
                for inner in stmt.seq:
                    visit(inner, diverged)
            case tirx.Bind() if stmt.var not in found and _differs(stmt.value, found):
                found.add(stmt.var)
            case tirx.BufferStore() if stmt.buffer not in found:
                if diverged or stmt.buffer.scope() != "local" or _differs([stmt.value, stmt.indices], found):
                    found.add(stmt.buffer)
            case tirx.For() if _differs(_control_of(stmt), found):
                found.add(stmt.loop_var)
                visit(stmt.body, True)
            case tirx.For() | tirx.While() | tirx.AttrStmt() | tirx.IfThenElse():
                for arm in _arms_of(stmt):
                    visit(arm, diverged or _differs(_control_of(stmt), found))

    before = -1
    while before < len(found):
        before = len(found)
        visit(body, False)
    return found


def _differs(exprs: Any, varying: set[ir.Var]) -> bool:
    nodes = nodes_in(exprs, ir.Var, ir.Call)
    calls = (n for n in nodes if isinstance(n, ir.Call) and name_of(n) not in (ops.ROLE, ops.EXTRA_WARP))
    impure = any(name_of(c) != "prim.if_then_else" and effect_of(c) is not Effect.PURE for c in calls)
    return impure or not varying.isdisjoint(nodes)


def _control_of(stmt: tirx.Stmt) -> list[ir.Expr]:
    if isinstance(stmt, tirx.For):
        return [stmt.min, stmt.extent]
    return [] if isinstance(stmt, tirx.AttrStmt) else [stmt.condition]


def _arms_of(stmt: tirx.Stmt) -> list[tirx.Stmt | None]:
    return [stmt.then_case, stmt.else_case] if isinstance(stmt, tirx.IfThenElse) else [stmt.body]


class _Prover:
    def __init__(self, plan: RingsPlan, varying: set[ir.Var]) -> None:
        self.plan, self.varying = plan, varying

    def follow(self, role: Role, body: tirx.Stmt) -> None:
        self.role = role
        jumps = [call for call in nodes_in(body, ir.Call) if effect_of(call) is Effect.JUMPS]
        if jumps or nodes_in(body, tirx.Break, tirx.Continue, tirx.Return):
            raise _unsafe("threads that leave early could miss a step of a ring. Use a condition instead")
        for state in self._after(body, {_State()}):
            for ring in (*state.filling, *(ring for group in state.groups for ring, _ in group)):
                cause = f"warps may end while they fill or read a stage of {ring.name}"
                raise _unsafe(f"{cause}. Finish it first")

    def _after(self, stmt: tirx.Stmt | None, states: set[_State]) -> set[_State]:
        if stmt is None:
            return states
        if isinstance(stmt, tirx.SeqStmt):
            for inner in stmt.seq:
                states = self._after(inner, states)
            return states
        if not isinstance(stmt, tirx.For | tirx.While | tirx.AttrStmt | tirx.IfThenElse):
            return {self._step(stmt, state) for state in states}
        control = _control_of(stmt)
        if not self.plan.of_tile.keys().isdisjoint(nodes_in(control, ir.Var)):
            for state in states:
                self._access(stmt, control, state)
        if _differs(control, self.varying):
            for call in calls_in(stmt, ops.RING_STEP, ops.TENSOR_COPY):
                words = "stands under a condition or loop that may differ between threads. Move it out"
                raise _unsafe(f"a step on the ring of {buffer_at(call.args[0]).name} {words}")
        if isinstance(stmt, tirx.AttrStmt | tirx.IfThenElse):
            return {state for arm in _arms_of(stmt) for state in self._after(arm, states)}
        trips = constant(getattr(stmt, "extent", None)) or 0
        new = states = self._after(stmt.body, states) if trips > 0 else states
        while new and trips != 1:
            new = self._after(stmt.body, new) - states
            states = states | new
        return states

    def _step(self, stmt: tirx.Stmt, state: _State) -> _State:
        name = name_of(stmt.value) if isinstance(stmt, tirx.Evaluate) else None
        if name == ops.RING or isinstance(stmt, tirx.AllocBuffer):
            return state
        if name == ops.RING_STEP:
            o = ops.operands_of(name, stmt.value.args)
            return getattr(self, f"_{o.step}")(self.plan.named_by(o.ring), state, stmt)
        if name == ops.WGMMA_STEP:
            o = ops.operands_of(name, stmt.value.args)
            *closed, last = state.groups
            if o.step == "wait":
                return replace(state, groups=(*closed[max(len(closed) - o.pending, 0) :], last))
            groups = [*state.groups, frozenset()] if o.step == "commit" else list(state.groups)
            if len(groups) > _MOST_GROUPS:
                groups[:2] = [groups[0] | groups[1]]
            return replace(state, groups=tuple(groups))
        rings = self._access(stmt, stmt, state)
        if name != ops.WGMMA:
            return state
        return replace(state, groups=(*state.groups[:-1], state.groups[-1] | {(ring, 0) for ring in rings}))

    def _access(self, stmt: tirx.Stmt, nodes: Any, state: _State) -> set[RingPlan]:
        """Checks and notes the statement's accesses to tiles, and returns their rings."""
        tiles = [var for var in nodes_in(nodes, ir.Var) if var in self.plan.of_tile]
        name = name_of(getattr(stmt, "value", None))
        if name == ops.TENSOR_COPY:
            ring = self.plan.named_by(stmt.value.args[0])
            if _differs(stmt.value.args[5:], self.varying):
                raise _unsafe(f"the corner of a copy to {ring.name} may differ between threads. Make it one")
        if not tiles:
            return set()
        if self.plan.filling.setdefault(stmt, state.filling) != state.filling:
            cause = f"{tiles[0].name} is accessed where a fill may or may not be open"
            raise _unsafe(f"{cause}. Commit on all paths")
        if name in (ops.TENSOR_COPY, ops.STORE_MATRICES):
            written = buffer_at(stmt.value.args[0])
        else:
            written = stmt.buffer if isinstance(stmt, tirx.BufferStore) else None
        if written in self.plan.of_tile:
            tiles.remove(written)
            ring = self.plan.of_tile[written]
            if ring not in state.filling:
                raise _unsafe(f"{written.name} is written outside a fill. Put that between fill and commit")
            ring.writes.add({ops.TENSOR_COPY: "tensor", ops.ASYNC_COPY: "cp.async"}.get(name or "", "store"))
        for tile in tiles:
            ring = self.plan.of_tile[tile]
            if not state.count(ring) or ring in state.filling:
                cause = f"{tile.name} may be read while no stage is in use"
                raise _unsafe(f"{cause}. Read it between use and release")
            ring.reads.add("wgmma" if name == ops.WGMMA else "load")
        if tiles and name not in (ops.WGMMA, ops.TENSOR_COPY, ops.STORE_MATRICES):
            self._require_only_read(nodes)
        return {self.plan.of_tile[tile] for tile in tiles}

    def _require_only_read(self, nodes: Any) -> None:
        """Refuses a pointer into a tile, unless it goes to a warp's load of a matrix."""
        loading = calls_in(nodes, "tirx.tvm_load_matrix_sync", "tirx.ptx_legacy.ldmatrix")
        known = {call for call in nodes_in(loading, ir.Call) if name_of(call) != "tirx.address_of"}
        for call in calls_in(nodes, "tirx.address_of", "tirx.buffer_data"):
            tile = getattr(call.args[0], "source", call.args[0])
            if tile in self.plan.of_tile and call not in known:
                raise _unsafe(f"a pointer into {tile.name} could outlive its stage. Index the tile directly")

    def _one_role(self, ring: RingPlan, side: str) -> None:
        if getattr(ring, side) not in (None, self.role):
            raise _unsafe(f"two roles are the {side} of the ring of {ring.name}. Make them one")
        setattr(ring, side, self.role)

    def _fill(self, ring: RingPlan, state: _State, _: tirx.Stmt) -> _State:
        self._one_role(ring, "producer")
        if ring in state.filling:
            raise _unsafe(f"a fill of {ring.name} may start before the last is committed. Commit each")
        return replace(state, filling=state.filling | {ring})

    def _commit(self, ring: RingPlan, state: _State, _: tirx.Stmt) -> _State:
        if ring not in state.filling:
            raise _unsafe(f"{ring.name} may be committed with no fill. Start each with fill")
        return replace(state, filling=state.filling - {ring})

    def _use(self, ring: RingPlan, state: _State, _: tirx.Stmt) -> _State:
        self._one_role(ring, "consumer")
        if state.count(ring) == ring.stages:
            cause = f"all {ring.stages} stages of {ring.name} may be in use at a wait for one"
            raise _unsafe(f"{cause}. Release them")

        def older(reads: Reads) -> Reads:
            return frozenset((its, age + 1 if its is ring else age) for its, age in reads)

        return replace(state, held=older(state.held) | {(ring, 0)}, groups=tuple(map(older, state.groups)))

    def _release(self, ring: RingPlan, state: _State, stmt: tirx.Stmt) -> _State:
        self._one_role(ring, "consumer")
        self.plan.held.setdefault(stmt, set()).add(state.count(ring))
        freed = {(its, age) for its, age in state.held if its is ring and age >= int(stmt.value.args[2])}
        if any(freed & group for group in state.groups):
            cause = f"a stage of {ring.name} is released while a wgmma may read it"
            raise _unsafe(f"{cause}. Wait for that first")
        return replace(state, held=state.held - freed)
