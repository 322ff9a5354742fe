"""Stages a walk's loads through shared memory. The pass that makes pipelines then overlaps the stages."""

import functools
from typing import Any

import tvm
from tvm import ir, tirx

from ...analysis.kernel import Access, Node
from ...analysis.space import axes_of
from ...analysis.terms import Symbol, Term, apply, slack, term
from ...analysis.values import to_index
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...ir.build import mutated, new_buffer, sequence, serial, substitute, unrolled, when, zero
from ..remap.launches import build_launch
from ..rewrite import rebuild
from .feed_plan import FeedPlan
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
        self.tiles = []
        self.places: dict[tuple[Node, ir.TensorLoad | tirx.BufferStore], ir.TensorLoad] = {}
        step = self.step.astype("int32")
        for loads, is_along in plan.tiles:
            buffer = loads[0].buffer
            self.tiles.append(
                new_buffer(f"{buffer.name}_tile", WARP_SIZE * plan.depth, buffer.dtype, "shared")
            )
            place = self.tiles[-1][
                self.lane * plan.depth + step if is_along else step * WARP_SIZE + self.lane
            ]
            self.places |= {(load.step, load.node): place for load in loads}
        self.registers = [new_buffer(f"{each.name}_total", 1, each.buffer.dtype) for each in plan.totals]
        for total, register in zip(plan.totals, self.registers, strict=True):
            uses = (access for access in total.step.accesses if access.storage is total.storage)
            self.places |= {(access.step, access.node): register[0] for access in uses}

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
            rest = ir.Var("step", self.step.ty)
            tail = serial(rest, loop.extent - self.stage * plan.depth, substitute(body, {self.step: rest}))
            work = tirx.IfThenElse(self.stage < loop.extent // plan.depth, work, tail)
        copies = (
            self._copy(tile, loads[0], along)
            for tile, (loads, along) in zip(self.tiles, plan.tiles, strict=True)
        )
        stages = analyzer.simplify((loop.extent + (plan.depth - 1)) // plan.depth)
        before: list[tirx.Stmt] = [*map(tirx.AllocBuffer, [*self.tiles, *self.registers])]
        after = []
        for total, register in zip(plan.totals, self.registers, strict=True):
            guards = [guard for guard in total.pattern.guards if guard not in self.loop.body_guards]
            runs = _all_hold([*guards, apply("nonneg", self.loop.trips - 1)])
            index = [to_index(total.pattern.address.exact_div(total.pattern.width))]
            before.append(when(runs, tirx.BufferStore(register, total.buffer[index[0]], [0])))
            after.append(when(runs, tirx.BufferStore(total.buffer, register[0], index)))
        return [*before, serial(self.stage, stages, sequence([*copies, work])), *after]

    def _copy(self, tile: ir.Var, load: Access, is_along: bool) -> tirx.Stmt:
        """Each lane copies 16 adjacent bytes at a time. What no thread would have loaded becomes zero."""
        depth = self.plan.depth
        run = MAX_ACCESS_BYTES // load.pattern.width
        turn, place = ir.Var("turn", "int32"), ir.Var("place", "int32")
        digits = (turn, depth // run), (self.lane, WARP_SIZE), (place, run)
        position = Term()
        for var, count in digits:
            position = position * count + term(Symbol(var.name, 0, count - 1, expr=var))
        slow, fast = (
            apply(name, position, Term(depth if is_along else WARP_SIZE)) for name in ("div", "mod")
        )
        item, step = (slow, fast) if is_along else (fast, slow)
        counter = term(Symbol("stage", 0, self.loop.trips.hi // depth, expr=self.stage)) * depth + step
        mapping = axes_of(self.plan.walk.kernel.launch, self.pieces.first + item) | {
            self.loop.counter: counter
        }
        pattern = load.pattern.substitute(mapping)
        value = load.buffer[to_index(pattern.address.exact_div(pattern.width))]
        is_loaded = _all_hold([*pattern.guards, apply("nonneg", self.loop.trips - counter - 1)])
        value = value if is_loaded is True else tirx.if_then_else(is_loaded, value, zero(value.ty.dtype))
        return serial(
            turn, depth // run, serial(place, run, tirx.BufferStore(tile, value, [to_index(position)]))
        )


def _all_hold(conditions: list[Term]) -> ir.Expr | bool:
    open_ones = (condition for condition in dict.fromkeys(conditions) if condition.lo < 1)
    tests = [
        to_index(each) > 0 if (margin := slack(each)) is None else to_index(margin) >= 0 for each in open_ones
    ]
    return functools.reduce(tirx.And, tests) if tests else True
