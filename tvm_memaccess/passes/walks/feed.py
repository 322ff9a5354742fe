"""Stages a walk's loads through shared memory. The pass that makes pipelines then overlaps the stages."""

import functools
from typing import Any

import tvm
from tvm import ir, tirx

from ...analysis.kernel import Access, Node, Pattern
from ...analysis.space import axes_of
from ...analysis.terms import Symbol, Term, apply, flat_index, slack, term
from ...analysis.values import to_index
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...ir.build import mutated, new_buffer, renewed, sequence, serial, substitute, unrolled, when, zero
from ..remap.launches import build_launch
from ..rewrite import rebuild
from .feed_plan import FeedPlan, Tile
from .pieces import in_pieces


def fed_walk(plan: FeedPlan) -> tirx.Stmt:
    writer = _Writer(plan)
    body = writer.pieces.body_of(rebuild([plan.walk.kernel.root], writer.edit)[0])
    return build_launch(writer.pieces.grid | {"threadIdx.x": (writer.lane, tirx.const(WARP_SIZE))}, body)


class _Writer:
    def __init__(self, plan: FeedPlan) -> None:
        self.plan = plan
        self.loop = plan.walk.loop
        self.lane = ir.Var("lane", "int32")
        self.stage, self.step = (ir.Var(name, self.loop.stmt.loop_var.ty) for name in ("stage", "step"))
        self.pieces = in_pieces(plan.walk.kernel, WARP_SIZE, self.lane)
        self.tiles = {tile: self._buffer_for(tile) for tile in plan.tiles}
        self.places: dict[tuple[Node, ir.TensorLoad | tirx.BufferStore], ir.TensorLoad] = {}
        step = self.step.astype("int32")
        for tile, buffer in self.tiles.items():
            index = self.lane * plan.depth + step if tile.is_along_rows else step * WARP_SIZE + self.lane
            self.places |= {(load.step, load.node): buffer[index] for load in tile.loads}
        self.registers = [new_buffer(f"{each.name}_total", 1, each.buffer.dtype) for each in plan.totals]
        for total, register in zip(plan.totals, self.registers, strict=True):
            uses = (access for access in total.step.accesses if access.storage is total.storage)
            self.places |= {(access.step, access.node): register[0] for access in uses}

    def _buffer_for(self, tile: Tile) -> ir.Var:
        source = tile.loads[0].buffer
        return new_buffer(f"{source.name}_tile", WARP_SIZE * self.plan.depth, source.dtype, "shared")

    def edit(self, node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node is self.loop:
            return self._staged(stmt)
        if not any(step is node for step, _ in self.places):
            return [stmt]

        def swap(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
            return self.places[node, load] if (node, load) in self.places else mutator.default_mutate(load)

        value = mutated(stmt.value, (ir.TensorLoad, swap))
        if isinstance(stmt, tirx.Bind):
            return [tirx.Bind(stmt.var, value)]
        register = self.places.get((node, stmt))
        buffer, indices = (stmt.buffer, stmt.indices) if register is None else (register.source, [0])
        return [tirx.BufferStore(buffer, value, indices)]

    def _staged(self, loop: tirx.For) -> list[tirx.Stmt]:
        plan = self.plan
        at = self.stage * plan.depth + self.step
        body = substitute(loop.body, {loop.loop_var: loop.min + at})
        work = unrolled(self.step, plan.depth, body)
        analyzer = tvm.sym.Analyzer()
        if not analyzer.can_prove(loop.extent % plan.depth == 0):
            tail = renewed(serial(self.step, loop.extent - self.stage * plan.depth, body))
            work = tirx.IfThenElse(self.stage < loop.extent // plan.depth, work, tail)
        stages = analyzer.simplify((loop.extent + (plan.depth - 1)) // plan.depth)
        before: list[tirx.Stmt] = [*map(tirx.AllocBuffer, [*self.tiles.values(), *self.registers])]
        after = []
        for total, register in zip(plan.totals, self.registers, strict=True):
            guards = [guard for guard in total.pattern.guards if guard not in self.loop.body_guards]
            runs = _all_hold([*guards, apply("nonneg", self.loop.trips - 1)], total)
            index = _index(total.pattern, total)
            before.append(when(runs, tirx.BufferStore(register, total.buffer[index], [0])))
            after.append(when(runs, tirx.BufferStore(total.buffer, register[0], [index])))
        return [*before, serial(self.stage, stages, sequence([*map(self._copy, plan.tiles), work])), *after]

    def _copy(self, tile: Tile) -> tirx.Stmt:
        """Each lane copies 16 adjacent bytes at a time. What no thread would have loaded becomes zero."""
        load = tile.loads[0]
        depth = self.plan.depth
        run = MAX_ACCESS_BYTES // load.pattern.width
        turn, place = ir.Var("turn", "int32"), ir.Var("place", "int32")
        digits = (turn, depth // run), (self.lane, WARP_SIZE), (place, run)
        position = flat_index(Symbol(var.name, 0, count - 1, expr=var) for var, count in digits)
        row = Term(depth if tile.is_along_rows else WARP_SIZE)
        slow, fast = apply("div", position, row), apply("mod", position, row)
        item, step = (slow, fast) if tile.is_along_rows else (fast, slow)
        counter = term(Symbol("stage", 0, expr=self.stage)) * depth + step
        threads = axes_of(self.plan.walk.kernel.launch, self.pieces.first + item)
        pattern = load.pattern.substitute(threads | {self.loop.counter: counter})
        value = load.buffer[_index(pattern, load)]
        conditions = list(pattern.guards)
        if self.loop.trips.divisor % depth:
            conditions.append(apply("nonneg", self.loop.trips - counter - 1))
        if (is_loaded := _all_hold(conditions, load)) is not True:
            value = tirx.if_then_else(is_loaded, value, zero(value.ty.dtype))
        store = tirx.BufferStore(self.tiles[tile], value, [to_index(position)])
        return serial(turn, depth // run, serial(place, run, store))


def _like_index(value: Term, access: Access) -> ir.Expr:
    return to_index(value, access.node.indices[0].ty.dtype)


def _index(pattern: Pattern, access: Access) -> ir.Expr:
    return _like_index(pattern.address.exact_div(pattern.width), access)


def _all_hold(conditions: list[Term], access: Access) -> ir.Expr | bool:
    tests = []
    for condition in (each for each in dict.fromkeys(conditions) if each.lo < 1):
        margin = slack(condition)
        tests.append(_like_index(condition - 1 if margin is None else margin, access) >= 0)
    return functools.reduce(tirx.And, tests) if tests else True
