"""Applies `ma.warp_stage`: a warp loads a range of a buffer into registers, and reads it by shuffles."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...analysis.kernel import Access, Branch, Kernel, Loop, Node, Step
from ...analysis.terms import Term, apply, substitute, symbols_of
from ...analysis.values import is_expressible, to_expr
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir import ops
from ...ir.build import element_of, in_register, loop_like, mutated, new_buffer, ramp, shuffle, zero
from ...ir.nodes import calls_in, kernels_in, name_of
from ..context import NO_NEW_BARRIERS, Context, Freedom
from ..rewrite import rebuild, replace_kernel, warp_mask
from .warp_stage_plan import Read, SharingPlan, index_of, plan_sharing


def warp_stages(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    while markers := calls_in(func.body, ops.STAGED):
        name = _load_in(markers[0]).source.name
        try:
            for why in (context.obstacle(k) for k in kernels_in(func.body) if calls_in(k, ops.STAGED)):
                if why and why.code in NO_NEW_BARRIERS and why.code != "hand-synchronised":
                    raise why
            kernel, loads = _marked_loads(context.kernels(func, Freedom.NONE), markers)
            plans = plan_sharing(kernel, loads)
            name = loads[0].name
        except Refusal as refusal:
            raise MemaccessError(f"warp_stage on {name}: {refusal.message}.") from None
        for plan in plans:
            words = f"groups of {plan.lanes} lanes load it, {plan.size * loads[0].elements.width} bytes each"
            context.did("shuffle", name, "warp-staged", words, expect="shfl.sync")
        func = replace_kernel(func, kernel, rebuild([kernel.root], _Rewrite(kernel, plans, markers).edit))
    return func


def _load_in(marker: ir.Call) -> ir.TensorLoad:
    inner = marker.args[0]
    return inner if isinstance(inner, ir.TensorLoad) else _load_in(inner)


def _marked_loads(kernels: list[Kernel], markers: list[ir.Call]) -> tuple[Kernel, list[Access]]:
    """The marked loads of the first buffer that has any, innermost first, and their kernel."""
    nodes = set(map(_load_in, markers))
    for kernel in kernels:
        marked = [access for access in kernel.accesses if access.node in nodes]
        loads = {}
        for load in (access for access in marked if access.storage is marked[0].storage):
            if (load.step, load.node) in loads:  # It may stand under other conditions there.
                load = replace(load, elements=replace(load.elements, guards=load.step.guards))
            loads[load.step, load.node] = load
        if loads:
            return kernel, list(loads.values())
    raise Refusal("not-plain", "it is read outside any kernel. Bind the block's loops to threads")


class _Rewrite:
    def __init__(self, kernel: Kernel, plans: list[SharingPlan], markers: list[ir.Call]) -> None:
        self.launch = kernel.launch
        self.markers = {_load_in(marker): marker for marker in markers}
        self.before: dict[Node, list[tirx.Stmt]] = defaultdict(list)
        self.values: dict[Step, dict[ir.TensorLoad, ir.Expr]] = defaultdict(dict)
        self.unrolled = symbols_of(slot for plan in plans for read in plan.reads for slot in read.slots)
        held = [self._fill(plan) for plan in plans]
        for plan, registers in zip(plans, held, strict=True):
            for read in plan.reads:
                self.values[read.load.step][read.load.node] = self._receive(plan, read, registers)

    def _fill(self, plan: SharingPlan) -> ir.Var:
        load = plan.reads[0].load
        buffer = load.buffer
        inner = self.markers[load.node].args[0]
        registers = new_buffer(f"{buffer.name}_warp", plan.size, buffer.dtype)
        kind = load.node.indices[0].ty.dtype.with_lanes(1)
        stmts = self.before[plan.anchor]
        stmts.append(tirx.AllocBuffer(registers))
        lane = apply("mod", self.launch.thread, Term(plan.lanes))
        apart = plan.lanes if plan.chunk < plan.size else 1
        indices = [plan.start + (lane * plan.chunk + slot * apart) * plan.step for slot in range(plan.size)]
        length = buffer.shape[0]
        inside = isinstance(length, tirx.IntImm) and indices[0].lo >= 0 and indices[-1].hi < int(length)
        fits = plan.chunk in (2, 4, 8) and 2 <= buffer.dtype.itemsize <= 16 // plan.chunk
        vector = plan.size if inside and plan.step == 1 and fits else 1
        for slot, index in enumerate(indices[::vector]):
            at = to_expr(index, kind)
            value = tirx.BufferLoad(buffer, [ramp(at, vector)])
            if isinstance(inner, ir.Call):  # A cache hint goes with the load.
                value = ops.call(ops.LOAD, value, inner.args[1], dtype=value.ty)
            if not inside:
                exists = tirx.And(at >= 0, at < length.astype(kind))
                value = tirx.if_then_else(exists, value, zero(buffer.dtype))
            stmts.append(tirx.BufferStore(registers, value, [ramp(slot, vector)]))
        return registers

    def _receive(self, plan: SharingPlan, read: Read, registers: ir.Var) -> ir.Expr:
        load, count = read.load, read.load.length
        stmts = self.before[read.anchor]
        received = new_buffer(f"{load.name}_value", count, registers.dtype)
        stmts.append(tirx.AllocBuffer(received))
        for element in range(count):
            here: dict[Any, Term] = {load.element: Term(element)}
            offset = substitute(index_of(load), here) - plan.start
            if is_expressible(offset):
                position = to_expr(apply("div", offset, Term(plan.step)))
            else:
                index = element_of(self._swap(load.step, load.node.indices[0]), element)
                position = (index - to_expr(plan.start, index.ty.dtype)).astype("int32") // plan.step
            wanted = position // plan.lanes if plan.chunk < plan.size else position % plan.size
            for number, slot in enumerate(to_expr(substitute(slot, here)) for slot in read.slots):
                value = registers[slot]
                if not read.own:
                    fetched = shuffle(warp_mask(self.launch), value, position // plan.chunk, plan.lanes)
                    value = in_register(f"{load.name}_other", fetched, stmts)
                value = tirx.Select(wanted.equal(slot), value, received[element]) if number else value
                stmts.append(tirx.BufferStore(received, value, [element]))
        return tirx.BufferLoad(received, [ramp(0, count)])

    def _swap(self, step: Step, node: ir.Expr | tirx.Stmt) -> ir.Expr | tirx.Stmt:
        def swap(call: ir.Call, mutator: Any) -> ir.Expr:
            value = self.values[step].get(_load_in(call)) if name_of(call) == ops.STAGED else None
            return mutator.default_mutate(call) if value is None else value

        return mutated(node, (ir.Call, swap))

    def edit(self, node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if isinstance(node, Loop) and node.counter in self.unrolled:
            stmt = loop_like(stmt, kind=tirx.ForKind.UNROLLED)
        elif isinstance(node, Branch):
            stmt = tirx.IfThenElse(self._swap(node.header, stmt.condition), stmt.then_case, stmt.else_case)
        elif isinstance(node, Step) and node in self.values:
            stmt = self._swap(node, stmt)
        return [*self.before[node], stmt]
