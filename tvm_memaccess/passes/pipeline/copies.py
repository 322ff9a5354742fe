"""Generates a pipeline's copies for a given iteration: as cp.async, or as loads to registers and stores."""

import itertools
import math
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from tvm import ir, tirx

from ...analysis.definitions import inline
from ...analysis.kernel import Branch, Group, Kernel, Loop, Node
from ...ir import ops
from ...ir.build import element_of, loop_like, mutated, new_buffer, ramp, sequence, substitute, twin, when
from ...ir.nodes import loads_in, name_of, nodes_in
from ..rewrite import with_bodies
from .copy_plan import Copy, choice_in, is_constant, source_of
from .loop_plan import StagingPlan
from .route_plan import inner_loops
from .width_plan import Piece

Values = dict[ir.Var, ir.Expr]
Guarded = tuple[tuple[ir.Expr, ...], tirx.Stmt]  # a statement under conditions, the outermost first


class Phase(Enum):
    FETCH = auto()  # starts each cp.async
    LOAD = auto()  # loads into registers what cp.async cannot copy
    STORE = auto()  # stores from those registers to shared memory
    LAND = auto()  # marks, for the placing of barriers, the wait at which each cp.async arrives


def _is_zero(fill: ir.Expr) -> bool:
    """Whether the value is a constant with all bits zero, unlike -0.0."""
    if isinstance(fill, tirx.Broadcast | tirx.Cast):
        return _is_zero(fill.value)
    return is_constant(fill) and bool(fill.value == 0 and math.copysign(1, fill.value) > 0)


def _is_load_or_constant(value: ir.Expr) -> bool:
    choice = choice_in(value)
    return bool(choice and source_of(choice[1]) and is_constant(choice[2]))


def _with_own_lets(stmt: tirx.Stmt) -> tirx.Stmt:
    return substitute(stmt, {let.var: twin(let.var) for let in nodes_in(stmt, tirx.Let)})


class Fetcher:
    """Generates the copies of one staged loop.

    Attributes:
        registers: A queue of `depth` tiles for each load of a copy, by its position and the load's number.
            A tile is loaded at the back, and stored from the front.
    """

    def __init__(self, kernel: Kernel, plan: StagingPlan, depth: int) -> None:
        self.kernel, self.plan, self.depth = kernel, plan, depth
        copies = plan.every_copy
        self.merged = {c.piece.merged: c.piece.length // c.index.ty.dtype.lanes for c in copies if c.piece}
        self.unrolled = {loop for copy in copies if copy.obstacle for loop in inner_loops(plan, copy)}
        self.registers: dict[tuple[int, int], ir.Var] = {}
        self.length: dict[ir.Var, int] = {}

    def statements(self, k: ir.Expr, phase: Phase) -> list[tirx.Stmt]:
        return self._clone(self.plan.nests, {self.plan.loop.stmt.loop_var: k}, tirx.const(0), phase)

    def advance(self) -> list[tirx.Stmt]:
        """Shifts each register queue by a tile. Unrolling the loop `depth` times removes these moves."""
        if self.depth == 1:
            return []
        stmts = []
        for buffer, length in self.length.items():
            size = int(buffer.shape[0]) // self.depth
            i = ir.Var("i", "int32")
            to, source = (ramp(i * length + offset, length) for offset in (0, size))
            move = tirx.BufferStore(buffer, tirx.BufferLoad(buffer, [source]), [to])
            stmts.append(tirx.For(i, 0, (self.depth - 1) * size // length, tirx.ForKind.UNROLLED, move))
        return stmts

    def inlined(self, expr: ir.Expr, values: Values) -> ir.Expr:
        return substitute(inline(self.kernel, self.plan.loop, expr), values)

    def _clone(self, nodes: Iterable[Node], values: Values, slot: ir.Expr, phase: Phase) -> list[tirx.Stmt]:
        """The copies among `nodes`, with fresh loop variables and with definitions inlined."""
        result = []
        for node in nodes:
            if node in self.plan.copies:
                stmts = (stmt for copy in self.plan.copies[node] for stmt in self._copy(copy, slot, phase))
                result += [_with_own_lets(substitute(stmt, values)) for stmt in stmts]
            elif isinstance(node, Loop):
                result += self._loop(node, values, slot, phase)
            elif isinstance(node, Branch):
                then, orelse = (self._clone(arm, values, slot, phase) for arm in (node.body, node.orelse))
                if then or orelse:
                    condition = self.inlined(node.stmt.condition, values)
                    other = sequence(orelse) if orelse else None
                    result.append(tirx.IfThenElse(condition, sequence(then), other))
            elif isinstance(node, Group) and (body := self._clone(node.body, values, slot, phase)):
                result.append(with_bodies(node, body))
        return result

    def _loop(self, node: Loop, values: Values, slot: ir.Expr, phase: Phase) -> list[tirx.Stmt]:
        loop = node.stmt
        count = self.merged.get(node, 1)
        var = twin(loop.loop_var)
        extent = self.inlined(loop.extent, values) // count
        if node in self.unrolled:
            extent = tirx.const(node.constant_trips, var.ty.dtype)
            slot = slot * node.constant_trips + var.astype("int32")
        inner = values | {loop.loop_var: self.inlined(loop.min, values) + var * count}
        body = self._clone(node.body, inner, slot, phase)
        kind = tirx.ForKind.UNROLLED if node in self.unrolled else loop.kind
        changes = {"loop_var": var, "min": extent * 0, "extent": extent, "kind": kind, "body": sequence(body)}
        return [loop_like(loop, **changes)] if body else []

    def _copy(self, copy: Copy, slot: ir.Expr, phase: Phase) -> list[tirx.Stmt]:
        buffer, piece = copy.store.buffer, copy.piece
        if copy.obstacle:
            loads, value = self._through_registers(copy, slot)
            stores = [tirx.BufferStore(buffer, value, [copy.index])]
            return {Phase.LOAD: loads, Phase.STORE: stores}.get(phase, [])
        if piece is None:
            return [tirx.BufferStore(buffer, copy.value, [copy.index])] if phase is Phase.FETCH else []
        if phase in (Phase.LOAD, Phase.STORE):
            return []
        if phase is Phase.LAND:
            dtype = buffer.dtype.with_lanes(buffer.dtype.lanes * piece.length)
            targets = _piece_indices(copy.index, copy, piece)
            stmt = sequence(tirx.BufferStore(buffer, ops.call(ops.LANDED, dtype=dtype), [i]) for i in targets)
        else:
            stmt = _cp_async(copy, piece, copy.value)
        if piece.team > 1:
            stmt = when((self.kernel.launch.threads[0].expr % piece.team).equal(0), stmt)
        return [stmt]

    def _through_registers(self, copy: Copy, slot: ir.Expr) -> tuple[list[tirx.Stmt], ir.Expr]:
        """The statements that load the copy's inputs into registers, and its value from those."""
        loads: list[Guarded] = []
        slots = math.prod(loop.constant_trips or 1 for loop in inner_loops(self.plan, copy))
        bound = {let.var for let in nodes_in(copy.value, tirx.Let)}

        def held(expr: ir.Expr, conditions: tuple[ir.Expr, ...]) -> ir.Expr:
            def on_load(load: ir.Expr, _: Any) -> ir.Expr:
                is_load = source_of(load) or _is_load_or_constant(load)
                if not is_load or bound.intersection(nodes_in([load, *conditions], ir.Var)):
                    return load
                length = load.ty.dtype.lanes
                size = self.depth * slots * length
                fresh = new_buffer(f"{copy.store.storage.name}_ahead", size, load.ty.dtype.with_lanes(1))
                buffer = self.registers.setdefault((copy.store.step.position, len(loads)), fresh)
                self.length[buffer] = length
                back = ((self.depth - 1) * slots + slot) * length
                loads.append((conditions, tirx.BufferStore(buffer, load, [ramp(back, length)])))
                return tirx.BufferLoad(buffer, [ramp(slot * length, length)])

            def on_call(call: ir.Call, mutator: Any) -> ir.Expr:
                if name_of(call) != "prim.if_then_else":
                    return on_load(call, None) if name_of(call) == ops.LOAD else mutator.default_mutate(call)
                if _is_load_or_constant(call):  # Choosing at the load saves a second test at the store.
                    return on_load(call, None)
                test, x, y = call.args
                if test.ty.dtype.lanes > 1:
                    return call
                arms = held(x, (*conditions, test)), held(y, (*conditions, tirx.Not(test)))
                return ir.Call(call.op, [test, *arms], ret_ty=call.ty)

            lazy = ((tirx.And, tirx.Or, tirx.Select), lambda node, _: node)
            return mutated(expr, [(ir.TensorLoad, on_load), (ir.Call, on_call), lazy])

        value = held(copy.value, ())
        return _nested(loads), value


def _nested(stmts: list[Guarded]) -> list[tirx.Stmt]:
    """The statements under their conditions. Neighbours with the same condition share one branch."""
    result = []
    for _, run in itertools.groupby(stmts, lambda guarded: [id(test) for test in guarded[0][:1]]):
        group = list(run)
        inner = [(conditions[1:], stmt) for conditions, stmt in group]
        tests = group[0][0]
        result += [when(tests[0], sequence(_nested(inner)))] if tests else [stmt for _, stmt in inner]
    return result


def _piece_indices(index: ir.Expr, copy: Copy, piece: Piece) -> list[ir.Expr]:
    """The vector index of each cp.async of the copy, in the source or target that starts at `index`."""
    offsets = range(0, max(copy.index.ty.dtype.lanes, piece.length), piece.length)
    return [ramp(element_of(index, 0) + offset, piece.length) for offset in offsets]


def _cp_async(copy: Copy, piece: Piece, value: ir.Expr, wanted: ir.Expr | None = None) -> tirx.Stmt:
    """Starts a copy of `value`, or of zeros unless `wanted`. A plain store does what cp.async cannot."""
    buffer = copy.store.buffer
    targets = _piece_indices(copy.index, copy, piece)
    if found := source_of(value):
        load, policy = found
        test = tirx.const(True) if wanted is None else wanted
        sources = (tirx.BufferLoad(load.source, [at]) for at in _piece_indices(load.indices[0], copy, piece))
        values = (ops.call(ops.ASYNC_COPY, source, test, policy, False) for source in sources)
        stmt = sequence(tirx.BufferStore(buffer, x, [to]) for to, x in zip(targets, values, strict=True))
        if piece.checked:
            aligned = (element_of(load.indices[0], 0) % piece.length).equal(0)
            return tirx.IfThenElse(aligned, stmt, tirx.BufferStore(buffer, value, [copy.index]))
        return stmt
    if choice := choice_in(value):
        condition, x, y = choice
        if not piece.checked and _fills_with_zeros(value):
            return _cp_async(copy, piece, x, condition if wanted is None else tirx.And(wanted, condition))
        return tirx.IfThenElse(condition, _cp_async(copy, piece, x), _cp_async(copy, piece, y))
    if piece.length <= copy.index.ty.dtype.lanes:
        return tirx.BufferStore(buffer, value, [copy.index])
    element = value if buffer.dtype.lanes > 1 else element_of(value, 0)
    stores = (tirx.BufferStore(buffer, element, [element_of(targets[0], i)]) for i in range(piece.length))
    return sequence(stores)


def _fills_with_zeros(value: ir.Expr) -> bool:
    """Whether cp.async's zero fill can give the value: a load or else zeros, with a safe address."""
    _, x, y = choice_in(value) or (None, None, None)
    if x is None or not _is_zero(y):
        return False
    found = source_of(x)
    eager = found[0].indices if found else (choice_in(x) or [x])[0]
    looks_up = any(load.source.scope() != "local" for load in loads_in(eager))
    return not looks_up and (bool(found) or _fills_with_zeros(x))
