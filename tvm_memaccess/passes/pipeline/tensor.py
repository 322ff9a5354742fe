"""Rewrites a staged loop that asks for `via="tensor"` as a ring that tensor copies fill.

    for k in range(stages - 1):
        fill(k)                 # by the block's first warp
    for k in range(n):
        fill(k + stages - 1)
        use(); compute(k); release()

With a warp of their own, the fills stand in a copy of the loops around them, which only that warp runs.
"""

from __future__ import annotations

from typing import Any

from tvm import ir, tirx

from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir import ops
from ...ir.build import loop_like, mapped, renewed, sequence, serial, substitute, twin, when, with_body
from ...ir.nodes import attributes_in, bytes_of, innermost
from ...ir.requests import PIPELINE, PipelineRequest
from ...ir.rings import Ring, start_of, tensor_copy
from ..context import Context
from ..rewrite import map_launches
from .tensor_plan import TensorPlan, plan_tensor_copies

_STAGES = 4  # unless they would take more than half of a block's shared memory


def tensor_pipelines(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def rewritten(launch: tirx.AttrStmt) -> tirx.Stmt:
        marks = ((mark, PipelineRequest.decode(mark.value.value)) for mark in attributes_in(launch, PIPELINE))
        asked = {mark: request for mark, request in marks if request.via == "tensor"}
        if not asked:
            return launch
        plans = {}
        for mark, request in asked.items():
            try:
                plans[mark] = plan_tensor_copies(func, launch, mark.body)
            except Refusal as why:
                raise MemaccessError(f'pipeline({mark.node}, via="tensor"): {why.message}.') from None
            room = (
                context.arch.opt_in_shared
                // 2
                // sum(int(bytes_of(copy.tile)) for copy in plans[mark].copies)
            )
            asked[mark] = PipelineRequest(
                request.stages or max(min(_STAGES, room), 2), own_warp=request.own_warp
            )
        body = _with_rings(innermost(launch).body, plans, asked)
        inner = innermost(launch)
        return mapped(
            launch, (tirx.AttrStmt, lambda stmt: with_body(stmt, body) if stmt.same_as(inner) else stmt)
        )

    return map_launches(func, rewritten) if attributes_in(func.body, PIPELINE) else func


def _with_rings(
    body: tirx.Stmt, plans: dict[Any, TensorPlan], asked: dict[Any, PipelineRequest]
) -> tirx.Stmt:
    rings = {
        mark: Ring([copy.tile for copy in plan.copies], asked[mark].stages or 0)
        for mark, plan in plans.items()
    }

    def fill(mark: Any, k: ir.Expr) -> tirx.Stmt:
        copies = (
            tensor_copy(start_of(c.tile), start_of(c.source), c.axes, c.policy) for c in plans[mark].copies
        )
        return substitute(rings[mark].filled(copies), {mark.body.loop_var: k})

    def consuming(mark: tirx.AttrStmt) -> tirx.Stmt:
        if mark not in plans:
            return mark
        loop, ring = mark.body, rings[mark]
        work, first, ahead = (
            [ring.use(), *plans[mark].compute, ring.release()],
            twin(loop.loop_var),
            ring.stages - 1,
        )
        if asked[mark].own_warp:
            return loop_like(loop, body=sequence(work))
        prologue = serial(first, tirx.min(loop.extent, ahead), fill(mark, loop.min + first))
        later = when(loop.loop_var + ahead < loop.min + loop.extent, fill(mark, loop.loop_var + ahead))
        return sequence([prologue, loop_like(loop, body=sequence([later, *work]))])

    def producing(stmt: Any) -> tirx.Stmt:
        """Only the loops and conditions around the fills."""
        if not any(mark in plans and asked[mark].own_warp for mark in attributes_in(stmt, PIPELINE)):
            return sequence([])
        if stmt in plans:
            return loop_like(stmt.body, body=fill(stmt, stmt.body.loop_var), kind=tirx.ForKind.SERIAL)
        if isinstance(stmt, tirx.SeqStmt):
            return sequence(map(producing, stmt.seq))
        if isinstance(stmt, tirx.IfThenElse):
            return tirx.IfThenElse(
                stmt.condition, *map(producing, (stmt.then_case, stmt.else_case or sequence([])))
            )
        return (
            loop_like(stmt, body=producing(stmt.body)) if isinstance(stmt, tirx.For) else producing(stmt.body)
        )

    work = mapped(body, (tirx.AttrStmt, consuming))
    if any(request.own_warp for request in asked.values()):
        work = tirx.IfThenElse(ops.call(ops.EXTRA_WARP), renewed(producing(body)), work)
    return sequence([*(ring.allocated() for ring in rings.values()), work])
