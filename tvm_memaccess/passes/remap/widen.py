"""Hands the work of independent threads out anew. `unroll` and `batch` then form the vectors."""

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Loop, Node
from ...analysis.terms import Symbol, term
from ...analysis.values import to_expr
from ...core.decisions import Refusal
from ...ir.build import serial, substitute, when
from ...ir.nodes import attributes_in
from ...ir.requests import COARSEN
from ..context import Context
from ..rewrite import rebuild, replace_kernel
from .launches import build_launch, packed_axis, split_launch
from .scope import remappable
from .widen_plan import WidenPlan, digits, plan_widening


def widen(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    for kernel in remappable(func, context):
        try:
            if attributes_in(kernel.root.stmt, COARSEN):
                raise Refusal("requested", "ma.coarsen chose what its blocks do")
            if plan := plan_widening(kernel, context.arch):
                func = replace_kernel(func, kernel, [_widened(kernel, plan)])
                words = f"blocks of {plan.threads} threads, each with {plan.width} adjacent bytes at a time"
                context.did("remap", "threads", "widened", words)
        except Refusal as refusal:
            context.declined("remap", "threads", Refusal(refusal.code, f"not widened: {refusal.message}"))
    return func


def _widened(kernel: Kernel, plan: WidenPlan) -> tirx.Stmt:
    def without_loops(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        is_pragma = isinstance(stmt, tirx.AttrStmt) and stmt.attr_key.startswith("pragma_")
        is_theirs = is_pragma and any(loop.stmt.loop_var.same_as(stmt.node) for loop in plan.loops)
        return [stmt.body if is_theirs or (isinstance(node, Loop) and node in plan.loops) else stmt]

    axes, body = split_launch(rebuild([kernel.root], without_loops)[0])
    thread, turn, place = (ir.Var(name, "int32") for name in ("thread", "turn", "place"))
    turns = -(-plan.slots // plan.threads)
    slot = thread % plan.slots if plan.blocks > 1 else turn * plan.threads + thread if turns > 1 else thread
    count = plan.slots * plan.length
    item = Symbol("item", 0, count - 1, expr=slot * plan.length + (place if plan.length > 1 else 0))
    values = {axis: to_expr(value) for axis, value in digits(plan.axes, term(item)).items()}
    mapping = {var: tirx.const(0, var.ty.dtype) for tag, (var, _) in axes.items() if tag.startswith("thread")}
    mapping |= {a.expr: values[a].astype(a.expr.ty.dtype) for a in kernel.launch.threads if a in values}
    for stmt, counter in ((loop.stmt, loop.counter) for loop in plan.loops):
        mapping[stmt.loop_var] = stmt.min + values[counter].astype(stmt.loop_var.ty.dtype)
    grid = {tag: axis for tag, axis in axes.items() if not tag.startswith("thread")}
    exists = slot < plan.slots if plan.blocks == 1 and plan.slots % plan.threads else True
    if plan.blocks > 1:
        axis = axes["blockIdx.x"]
        grid["blockIdx.x"], mapping[axis[0]], exists = packed_axis(axis, plan.blocks, thread // plan.slots)
    body = substitute(body, mapping)
    body = when(exists, serial(place, plan.length, body) if plan.length > 1 else body)
    body = serial(turn, turns, body) if turns > 1 else body
    return build_launch(grid | {"threadIdx.x": (thread, tirx.const(plan.threads))}, body)
