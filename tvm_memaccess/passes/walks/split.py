"""Shares a walk among several threads, which then combine their results."""

import math

import numpy as np
import tvm
from tvm import ir, tirx

from ...analysis.kernel import Control, Node, Step, walk
from ...ir.arithmetic import is_nan
from ...ir.build import in_register, sequence, serial, substitute, when
from ...ir.combiners import allreduce
from ..remap.launches import build_launch
from ..rewrite import rebuild
from .pieces import in_pieces
from .split_plan import SplitPlan


def split_walk(plan: SplitPlan) -> tirx.Stmt:
    """Each part reduces its share. Part 0 then runs the old thread, with the total in place of the walk."""
    item, part = ir.Var("item", "int32"), ir.Var("part", "int32")
    stmts: list[tirx.Stmt] = []
    operations = [update.operation for update in plan.updates]
    partials = [in_register("partial", _identity(operation), stmts) for operation in operations]
    totals = [in_register("total", _identity(operation), stmts) for operation in operations]
    pieces = in_pieces(plan.walk.kernel, plan.items, item)
    stmts.append(when(pieces.exists, pieces.body_of(_share(plan, part, partials))))

    left, right = ([ir.Var(name, operation.ty) for operation in operations] for name in "ab")
    results = [type(operation)(a, b) for operation, a, b in zip(operations, left, right, strict=True)]
    combiner = tvm.te.CommReducer(left, right, results, [_identity(operation) for operation in operations])
    stmts.append(allreduce(combiner, partials, totals, part))
    stmts.append(when(part.equal(0), when(pieces.exists, pieces.body_of(_finished(plan, totals)))))

    axes = [(item, tirx.const(plan.items)), (part, tirx.const(plan.parts))]
    x, y = reversed(axes) if plan.walk.is_along_rows else axes
    return build_launch(pieces.grid | {"threadIdx.y": y, "threadIdx.x": x}, sequence(stmts))


def _identity(operation: ir.Expr) -> ir.Expr:
    """For floats it is NaN, which a maximum skips. So a walk over nothing but NaN still gives NaN."""
    dtype = operation.ty.dtype
    if "float" in dtype:
        return tirx.const(math.nan, dtype)
    if isinstance(operation, tirx.Max | tirx.Min):
        return tirx.min_value(dtype) if isinstance(operation, tirx.Max) else tirx.max_value(dtype)
    if isinstance(operation, tirx.BitwiseAnd) and dtype != "bool":
        return tirx.const(int(~np.zeros((), str(dtype))), dtype)
    return tirx.const(isinstance(operation, tirx.Mul | tirx.And | tirx.BitwiseAnd), dtype)


def _share(plan: SplitPlan, part: ir.Var, partials: list[ir.Expr]) -> tirx.Stmt:
    """The kernel with only what the walk needs, and with the walk cut down to one part's iterations."""
    loop = plan.walk.loop
    updates = {update.step: (update, own) for update, own in zip(plan.updates, partials, strict=True)}
    registers = {step.stmt.buffer for step in plan.inputs if isinstance(step.stmt, tirx.BufferStore)}
    kept = {*loop.ancestors, *walk([loop]), *plan.inputs} - plan.starts

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node in updates:
            update, own = updates[node]
            return [tirx.BufferStore(own.source, type(update.operation)(own, update.operand), [0])]
        if node is loop:
            return [_strided(stmt, plan, part)]
        if isinstance(stmt, tirx.AllocBuffer):
            return [stmt] if stmt.buffer in registers else []
        is_work = isinstance(node, Step | Control) and not isinstance(stmt, tirx.DeclBuffer)
        return [] if is_work and node not in kept else [stmt]

    return rebuild([plan.walk.kernel.root], edit)[0]


def _strided(loop: tirx.For, plan: SplitPlan, part: ir.Var) -> tirx.Stmt:
    turn, place = (ir.Var(name, loop.loop_var.ty) for name in ("turn", "place"))
    step = plan.parts * plan.run
    at = (turn * plan.parts + part.astype(turn.ty.dtype)) * plan.run
    at = at + place if plan.run > 1 else at
    analyzer = tvm.sym.Analyzer()
    body = substitute(loop.body, {loop.loop_var: loop.min + at})
    body = when(bool(analyzer.can_prove(loop.extent % step == 0)) or at < loop.extent, body)
    body = serial(place, plan.run, body) if plan.run > 1 else body
    return serial(turn, analyzer.simplify((loop.extent + (step - 1)) // step), body)


def _finished(plan: SplitPlan, totals: list[ir.Expr]) -> tirx.Stmt:
    """A total that changes nothing is not stored, since the walk may never have touched its place."""
    loop = plan.walk.loop
    stores = []
    if plan.starts:
        updates = {update.step for update in plan.updates}
        first = rebuild(loop.body, lambda node, stmt: [] if node in updates else [stmt])
        stores.append(substitute(sequence(first), {loop.stmt.loop_var: loop.stmt.min}))
    for update, total in zip(plan.updates, totals, strict=True):
        store, operation = update.step.stmt, update.operation
        old = operation.b if operation.a.same_as(update.operand) else operation.a
        value = type(operation)(old, total).astype(store.value.ty.dtype)
        stores.append(when(_changes(total, operation), tirx.BufferStore(store.buffer, value, store.indices)))
    return rebuild([plan.walk.kernel.root], lambda node, stmt: stores if node is loop else [stmt])[0]


def _changes(total: ir.Expr, operation: ir.Expr) -> ir.Expr:
    if "float" in total.ty.dtype:
        return tirx.Not(is_nan(total))
    return tirx.NE(total, _identity(operation))
