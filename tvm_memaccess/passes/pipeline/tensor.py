"""Rewrites a staged loop that asks for `via="tensor"` as a ring that tensor copies fill.

    for k in range(stages - 1):
        fill(k)                 # by the block's first warp
    for k in range(n):
        fill(k + stages - 1)
        use(); compute(k); release()

With a warp of their own, the fills stand in a copy of the loops around them, which only that warp runs.
"""

from tvm import ir, tirx

from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir import ops
from ...ir.build import loop_like, mapped, renewed, sequence, serial, substitute, twin, when
from ...ir.nodes import attributes_in, bytes_of, innermost
from ...ir.requests import PIPELINE, PipelineRequest
from ...ir.rings import Ring, start_of, tensor_copy
from ..context import Context
from ..remap.launches import replace_body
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
            stage_bytes = sum(int(bytes_of(copy.tile)) for copy in plans[mark].copies)
            fitting = context.arch.opt_in_shared // 2 // stage_bytes
            stages = request.stages or max(min(_STAGES, fitting), 2)
            asked[mark] = PipelineRequest(stages, own_warp=request.own_warp)
        inner = innermost(launch)
        return replace_body(launch, inner, _with_rings(inner.body, plans, asked))

    return map_launches(func, rewritten) if attributes_in(func.body, PIPELINE) else func


def _with_rings(
    body: tirx.Stmt, plans: dict[tirx.AttrStmt, TensorPlan], asked: dict[tirx.AttrStmt, PipelineRequest]
) -> tirx.Stmt:
    tiles = {mark: [copy.tile for copy in plan.copies] for mark, plan in plans.items()}
    rings = {mark: Ring(tiles[mark], asked[mark].stages or 0) for mark in plans}

    def fill(mark: tirx.AttrStmt, k: ir.Expr) -> tirx.Stmt:
        copies = plans[mark].copies
        stmts = (tensor_copy(start_of(c.tile), start_of(c.source), c.axes, c.policy) for c in copies)
        return substitute(rings[mark].filled(stmts), {mark.body.loop_var: k})

    def consuming(mark: tirx.AttrStmt) -> tirx.Stmt:
        if mark not in plans:
            return mark
        loop = mark.body
        work = [rings[mark].use(), *plans[mark].compute, rings[mark].release()]
        if asked[mark].own_warp:
            return loop_like(loop, body=sequence(work))
        first = twin(loop.loop_var)
        ahead = rings[mark].stages - 1
        prologue = serial(first, tirx.min(loop.extent, ahead), fill(mark, loop.min + first))
        later = when(loop.loop_var + ahead < loop.min + loop.extent, fill(mark, loop.loop_var + ahead))
        return sequence([prologue, loop_like(loop, body=sequence([later, *work]))])

    def producing(stmt: tirx.Stmt) -> tirx.Stmt:
        """The extra warp's code: the fills, and only the loops and conditions around them."""
        if not any(mark in plans and asked[mark].own_warp for mark in attributes_in(stmt, PIPELINE)):
            return sequence([])
        if stmt in plans:
            return loop_like(stmt.body, body=fill(stmt, stmt.body.loop_var), kind=tirx.ForKind.SERIAL)
        if isinstance(stmt, tirx.SeqStmt):
            return sequence(map(producing, stmt.seq))
        if isinstance(stmt, tirx.IfThenElse):
            arms = stmt.then_case, stmt.else_case or sequence([])
            return tirx.IfThenElse(stmt.condition, *map(producing, arms))
        inner = producing(stmt.body)
        return loop_like(stmt, body=inner) if isinstance(stmt, tirx.For) else inner

    work = mapped(body, (tirx.AttrStmt, consuming))
    if any(request.own_warp for request in asked.values()):
        work = tirx.IfThenElse(ops.call(ops.EXTRA_WARP), renewed(producing(body)), work)
    return sequence([*(ring.allocated() for ring in rings.values()), work])
