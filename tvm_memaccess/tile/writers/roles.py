"""Writes a kernel that multiplies by wgmma. Resident blocks walk the tasks, and their warps have roles.

Some fetch tiles into rings, in the order in which the others use them. A product runs on until its result is
needed. In a loop, the last product is put off until the next trip's first has been started, so that the work
between the two overlaps with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, tirx

from ...compute.computation import unsuited
from ...core.arch import WARP_SIZE
from ...ir import ops
from ...ir.build import in_register, launch, renewed, sequence, substitute, when
from ...ir.nodes import constant
from ...ir.rings import Ring, role
from ..parts.across import from_shared, to_shared
from ..parts.epilogue import Handover, cut, uncut
from ..parts.panels import fence_registers, warpgroup_of
from ..parts.tiles import BlockThreads, Fragment
from ..parts.unpacking import Unpacker
from ..parts.walk import rolled, unrolled_by_cuda
from ..planning.plan import Plan, as_outputs, starts_at_zero
from ..planning.roles import Roles
from ..program import Assign, Dot, Load, Loop, Op, Scalars, Store, of_kind, reads_in
from .rings import Rings
from .writer import WORK, Writer

_FETCH, _FINISH, _RUN = "fetch", "finish", "run"


@dataclass
class _Pending:
    """A product that has been started, the registers that it uses, and the rings to release after it."""

    dot: Dot
    registers: list[ir.Var]
    rings: list[Ring] = field(default_factory=list)


class RolesWriter(Writer):
    def __init__(self, plan: Plan, roles: Roles) -> None:
        super().__init__(plan, BlockThreads(ir.Var("thread", "int32"), plan.threads))
        self.threads = BlockThreads(self.thread.astype(plan.walk.vars[0].ty.dtype), plan.threads)
        self.roles = roles
        self.pending: list[_Pending] = []
        self.late: list[Load] = []  # what only a loop reads, and is fetched once its first trip needs it
        self.rings = Rings(plan, roles, self.scopes)
        self.operands: dict[tuple[Dot, int], Any] = {}  # of the factors that are computed
        for unit in plan.units.values():
            unit.widest = roles.widest

    def kernel(self) -> tirx.Stmt:
        walk, roles = self.plan.walk, self.roles
        self.write_body(walk.body)
        self.code[WORK][:0] = self.allocations
        block, rank = (ir.Var(name, walk.vars[0].ty) for name in ("block", "rank"))
        clusters = tirx.min(walk.args[0], max(self.plan.arch.device.sm_count // roles.cluster, 1))
        start: list[tirx.Stmt] = []
        group = warpgroup_of(self.thread, start)
        stmts = [ring.allocated() for ring in self.rings.with_stages()]
        first = 0
        counts = {
            WORK: 4 * roles.groups,
            _FINISH: roles.finishers,
            _FETCH: roles.fetchers,
            _RUN: roles.runners,
        }
        for (name, warps), registers in zip(counts.items(), (*roles.registers, 0), strict=True):
            if warps:
                tasks = renewed(self._each_task(sequence(self.code[name]), block, clusters))
                if name == WORK:
                    tasks = sequence([*start, substitute(tasks, {self.plan.group: group})])
                stmts.append(role(first, warps, tasks, registers))
                first += warps
        axes = {"blockIdx.x": (block, clusters * roles.cluster)}
        if roles.cluster > 1:
            axes["clusterCtaIdx.x"] = rank, roles.cluster
        return launch(axes | {"threadIdx.x": (self.thread, roles.warps * WARP_SIZE)}, sequence(stmts))

    def _each_task(self, body: tirx.Stmt, block: ir.Var, clusters: ir.Expr) -> tirx.Stmt:
        walk, cluster = self.plan.walk, self.roles.cluster
        turn, own, count = ir.Var("turn", block.ty), block // cluster, walk.args[0]
        stmts: list[tirx.Stmt] = []
        if walk.settings.alternates:
            own = tirx.Select((turn % 2).equal(0), own, clusters - 1 - own)
            number = in_register("number", turn * clusters + own, stmts)
            body, turns = when(number < count, body), tirx.ceildiv(count, clusters)
        else:
            number, turns = turn * clusters + own, (count - 1 - own) // clusters + 1
        stmts.append(substitute(body, dict(zip(walk.vars, (number, block % cluster), strict=True))))
        return rolled(turn, turns, unrolled_by_cuda(self.thread, sequence(stmts)))

    def exchange(self, buffers: Sequence[ir.Var], write: tirx.Stmt, read: tirx.Stmt) -> tirx.Stmt:
        self.rings.others.append(ring := Ring(buffers, 1))
        return sequence([ring.filled([write]), ring.use(), read, ring.release()])

    def _acquire(self, op: Op) -> None:
        loads = [load for load, users in self.rings.users.items() if users[0] is op and load not in self.late]
        if not isinstance(op, Loop):
            due = [load for load in self.late if load.result in set(op.sources)]
            loads, self.late = loads + due, [load for load in self.late if load not in due]
        for load in loads:
            self.code[_FETCH].append(self.rings.of[load].filled([self.rings.copy(load, self.thread)]))
            self.emit(self.rings.of[load].use())

    def _last_used_by(self, op: Op) -> list[Load]:
        return [load for load, users in self.rings.users.items() if users[-1] is op]

    def _release(self, loads: Sequence[Load]) -> None:
        """Each ring is released once the products that were started so far are done."""
        for load in loads:
            reading = [
                x for x in self.pending if any(load is factor.load for factor in self.plan.factors[x.dot])
            ]
            if reading:
                reading[-1].rings.append(self.rings.of[load])
            else:
                self.emit(self.rings.of[load].release())

    def _wait_for(self, op: Op | None = None) -> None:
        """Waits for the products whose registers the operation touches, or else for all."""
        done = len(self.pending)
        if op is not None:
            touched = {self.fragments[x].buffer for x in (*op.sources, op.result) if x in self.fragments}
            done = max(
                (i + 1 for i, x in enumerate(self.pending) if not touched.isdisjoint(x.registers)), default=0
            )
        finished, self.pending = self.pending[:done], self.pending[done:]
        if finished:
            unit = self.plan.units[finished[0].dot]
            self.emit(unit.wait(len(self.pending), *(buffer for x in finished for buffer in x.registers)))
            self.emit(*(ring.release() for x in finished for ring in x.rings))

    def write_all(self, ops: Sequence[Op]) -> None:
        first = next((i for i, op in enumerate(ops) if isinstance(op, Scalars)), len(ops))
        super().write_all(ops[:first])
        self._wait_for()
        super().write_all(ops[first:])

    def write(self, op: Op) -> None:
        if isinstance(op, Load) and op in self.rings.tiles:
            return
        self._wait_for(None if isinstance(op, Loop) else op)
        if isinstance(op, Loop) and self._overlap(op):
            self.late = [load for load, users in self.rings.users.items() if users == [op]]
            self.late = [
                load for load in self.late if load.result not in set(of_kind(op.body, Dot)[-1].sources)
            ]
        if not isinstance(op, Dot):
            self._acquire(op)
        super().write(op)
        self._release(self._last_used_by(op))

    def load(self, op: Load, result: Fragment) -> None:
        if op in self.rings.tiles:
            self.emit(from_shared(result, self.rings.tiles[op], self.thread))
        else:
            super().load(op, result)

    def _operand(self, op: Dot, side: int) -> Any:
        factor = self.plan.factors[op][side]
        if not factor.load:
            return self.operands[op, side]
        tile = self.rings.tiles[factor.load]
        return tile.turned() if factor.is_turned else tile

    def _prepare(self, op: Dot) -> None:
        """Puts the start of the total, and the factors that are computed, where wgmma takes them."""
        unit, total = self.plan.units[op], self.registers(op)
        if {load.result for load in self.rings.tiles} & {x.source for x in reads_in(op.args[2])}:
            raise unsuited(f"the product at {op.line} starts from a tile that a ring holds")
        if not starts_at_zero(op):
            self.set(total, op.args[2])
        for side, factor in enumerate(self.plan.factors[op]):
            if factor.load:
                continue
            if factor.is_held:
                words, fill = unit.hold(self.factor(op, side)[1], factor.dtype)
                if (op, side) not in self.operands:
                    self.operands[op, side] = words
                    self.allocations.append(tirx.AllocBuffer(words.buffer))
                self.emit(substitute(fill, {words.buffer: self.operands[op, side].buffer}))
                continue
            if (op, side) not in self.operands:
                self.operands[op, side] = unit.tile(
                    side, "factor_tile", factor.dtype, (op.shape[side], op.depth)
                )
                self.rings.others.append(Ring([self.operands[op, side].buffer], 1))
            tile = self.operands[op, side]
            ring = Ring([tile.buffer], 1)
            stores = (
                to_shared(tile, *self.factor(op, side), self.thread),
                ops.statement(ops.PROXY_FENCE, True),
            )
            self.emit(ring.filled(stores), ring.use())

    def _start(self, op: Dot) -> None:
        self._acquire(op)
        total, operands = self.registers(op), [self._operand(op, side) for side in (0, 1)]
        self.emit(self.plan.units[op].start(total, *operands, self.threads, not starts_at_zero(op)))
        pending = _Pending(op, [total.buffer])
        for factor, operand in zip(self.plan.factors[op], operands, strict=True):
            if factor.is_held:
                pending.registers.append(operand.buffer)
            elif not factor.load:
                pending.rings.append(Ring([operand.buffer], 1))
        self.pending.append(pending)

    def multiply(self, op: Dot) -> None:
        self._prepare(op)
        self._start(op)

    def repeat(self, loop: Loop) -> None:
        if self.plan.is_product_loop(loop):
            self._products(loop)
        elif (split := self._overlap(loop)) is not None:
            self._overlapped(loop, *split)
        else:
            with self.looping(loop, lambda var, body: rolled(var, loop.args[0], body)):
                self.write_body(loop.body)
                self._wait_for()

    def _products(self, loop: Loop) -> None:
        dots = of_kind(loop.body, Dot)
        unit = self.plan.units[dots[0]]
        loads = {
            role: own for role, own in zip((_RUN, _FETCH), self.rings.by_fetcher(loop), strict=True) if own
        }
        rings = [self.rings.of[own[0]] for own in loads.values()]
        products = [(self.registers(dot), self._operand(dot, 0), self._operand(dot, 1)) for dot in dots]
        rows = self.plan.factors[dots[0]][0].load
        assert rows
        if rows.placed.is_unrounded or isinstance(self.rings.tiles[rows], Unpacker):
            before, trip, after = unit.through_registers(products, rings, rows.placed.window, self.thread)
        else:
            before, trip, after = unit.overlapped(products, rings)
        self.emit(before, *(fence_registers(total.buffer) for total, _, _ in products))
        with self.looping(loop, lambda var, body: rolled(var, loop.args[0], body)):
            for (name, own), ring in zip(loads.items(), rings, strict=True):
                self.code[name].append(ring.filled(self.rings.copy(load, self.thread) for load in own))
            self.emit(trip)
        self.emit(after)

    def _overlap(self, loop: Loop) -> tuple[list[Op], list[Op], Dot] | None:
        """If its last product can be put off: the body up to its first, the rest, and that last one."""
        dots = [op for op in loop.body if isinstance(op, Dot)]
        if len(dots) < 2 or any(isinstance(op, Loop | Scalars) for op in loop.body):
            return None
        last = dots[-1]
        cut_at = loop.body.index(dots[0]) + 1
        head, tail = loop.body[:cut_at], loop.body[cut_at:]
        after = tail[tail.index(last) + 1 :]
        a, b = self.plan.factors[last]
        own = [x.load for x in (a, b) if x.load in loop.body]
        is_carried = self.scopes[self.starts[last.result]] is not loop
        is_apart = not any(last.result in set(op.sources) for op in (*head, *after))
        is_direct = (
            b.load and (a.load or a.is_held) and all(self.rings.users[load] == [last] for load in own if load)
        )
        is_last = all(isinstance(op, Assign) for op in after)
        return (head, tail, last) if is_carried and is_apart and is_direct and is_last else None

    def _overlapped(self, loop: Loop, head: list[Op], tail: list[Op], last: Dot) -> None:
        trips = loop.args[0]

        def at(trip: ir.Expr) -> Any:
            return self.inside(lambda stmt: substitute(stmt, {loop.var: trip}))

        def rest() -> None:
            for op in tail:
                if op is not last:
                    self.write(op)
                    continue
                held = self.fragments.get(self.plan.factors[last][0].element.source)
                if held and held.buffer.dtype == "float32" and self.pending and self.pending[-1].dot is last:
                    self.emit(fence_registers(held.buffer))  # Its work must not sink below the wait.
                self._wait_for(last)
                self._prepare(last)
            self._wait_for()

        def put_off() -> None:
            self._start(last)
            self._release(self._last_used_by(last))

        with self.inside(lambda stmt: when((constant(trips) or 0) > 0 or trips > 0, stmt)):
            with at(trips * 0), self.with_a_start():
                for op in head:
                    self.write(op)
                rest()
            with (
                self.looping(loop, lambda var, body: rolled(var, trips - 1, body)),
                at(loop.var + 1),
                self.with_a_start(),
            ):
                for op in head:
                    self.write(op)
                with at(loop.var - 1):
                    put_off()
                rest()
            read = {factor.load for factor in self.plan.factors[last]}
            self._release([load for load in self._last_used_by(loop) if load not in read])
            with at(trips - 1):
                put_off()
                self._wait_for()

    def store(self, op: Store) -> None:
        if not self.roles.finishers:
            super().store(op)
            return
        place = op.placed
        totals = {ir.Var("total", tile.dtype): tile for tile in dict.fromkeys(op.sources)}
        outputs = as_outputs(op, totals)
        parts = cut(outputs, totals) or uncut(outputs, totals)
        assert parts
        handover = Handover(parts, op.shape, place.contiguous, place.vector, self.roles)
        self.rings.others.append(handover.ring)
        early, fills = handover.filled(
            {var: self.fragments[tile] for var, tile in totals.items()}, place.window, self.thread
        )
        self.early.append(early)
        self.emit(fills)
        self.code[_FINISH].append(handover.finished(place.window, self.thread - self.threads.extent))
