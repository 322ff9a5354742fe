"""Decides which staged loops become pipelines, with how many stages and by which route."""

from typing import Any, NamedTuple

from tvm import ir, tirx

from ...analysis.estimates.occupancy import blocks_per_sm
from ...analysis.kernel import Kernel, Loop, Storage
from ...core.arch import Feature
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir.build import without_attributes
from ...ir.nodes import attributes_in, kernels_in, nodes_in
from ...ir.requests import PIPELINE, PipelineRequest
from ..context import Context, Mode, Retry
from ..rewrite import replace_kernel
from .bulk import BulkPipeline
from .fuse_loops import fuse_loops, fusible_parent
from .loop_plan import StagingPlan, plan_staging, staged_loops
from .multistage import Pipeline
from .route_plan import Rows, bulk_rows, routed
from .stages_plan import choose_depth, choose_stages

_UNASKED = PipelineRequest(origin="")
_FIXES = {  # for the obstacles whose words do not give one
    "divergent": ["Make it a for loop whose length and conditions do not depend on threadIdx"],
    "not-staging": ["Fill the tiles first, in statements of their own, and then read them"],
    "stale-tile": ["Fill the whole tile in every iteration, with zeros where there is no data"],
    "overlapping-copies": ["Write each element once, with T.if_then_else for a fill"],
    "symbolic-tile": ["Give shared buffers constant sizes"],
    "not-plain": ["Index the tile directly, or through access_ptr"],
}
_FUSED_UP_TO = 32  # iterations of the inner loop, beyond which draining costs little


class PipelineRequests(dict[Any, tuple[str, PipelineRequest]]):
    """Each requested loop's name in the source and its request, by the loop's variable."""


def collect_requests(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Moves the requests from the IR to the context. From here on, loops keep their variables."""
    requests = PipelineRequests()
    context.put(requests)
    for stmt in attributes_in(func.body, PIPELINE):
        request = PipelineRequest.decode(stmt.value.value)
        requests[getattr(stmt.body, "loop_var", stmt)] = str(stmt.node), request
    return func.with_body(without_attributes(func.body, PIPELINE)) if requests else func


class Pipelined(NamedTuple):
    any_loop: bool = False


def pipelines(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    unmet = context.get(PipelineRequests)
    source = func
    for number, kernel in enumerate(context.kernels(func)):
        tried: set[ir.Expr] = set()
        while todo := [loop for loop in staged_loops(kernel) if _identity(loop) not in tried]:
            loop = min(todo, key=lambda loop: not any(_identity(n) in unmet for n in _nest_of(loop)))
            tried.add(_identity(loop))
            func = _attempt(func, kernel, number, loop, tried, context)
            if len(todo) == 1:
                break
            kernel = context.kernels(func)[number]
    cause = "it is not a loop that fills shared tiles from global memory and then reads them. "
    why = Refusal("not-staging", f"{cause}Stage them with cache_read and compute_at")
    for var, (name, request) in unmet.items():
        around = (launch for launch in kernels_in(func.body) if var in set(nodes_in(launch, ir.Var)))
        _give_up(name, request, next(filter(None, map(context.obstacle, around)), why))
    context.put(Pipelined(not func.same_as(source)))
    return func


def _identity(loop: Loop) -> ir.Expr:
    """A key for the loop that survives a rewrite of another part of the kernel."""
    return loop.stmt.loop_var if isinstance(loop.stmt, tirx.For) else loop.stmt.condition


def _nest_of(loop: Loop) -> list[Loop]:
    """The loop, and those around it that it can be fused with, innermost first."""
    outer = fusible_parent(loop)
    return [loop, *_nest_of(outer)] if outer else [loop]


def _give_up(name: str, request: PipelineRequest, why: Refusal) -> None:
    if request.origin == "user":
        raise MemaccessError(f"pipeline({name}, stages={request.stages}): {why.message}.") from None
    if request.number is not None:
        raise Retry(Mode.KEEP_TVM_PIPELINE, why, request.number)


def _attempt(
    func: tirx.PrimFunc, read: Kernel, number: int, loop: Loop, tried: set[ir.Expr], context: Context
) -> tirx.PrimFunc:
    """Pipelines one loop nest. A request says how many loops to fuse; otherwise the most are tried first."""
    nest = _nest_of(loop)
    unmet = context.get(PipelineRequests)
    depths = [depth for depth, each in enumerate(nest) if _identity(each) in unmet][:1]
    name, request = unmet.pop(_identity(nest[depths[0]])) if depths else (loop.counter.name, _UNASKED)
    if not depths:
        depths = list(range(len(nest) - 1 if loop.trips.hi <= _FUSED_UP_TO else 0, -1, -1))
    for depth in depths:
        try:
            trial, kernel = func, read
            whole = _identity(loop)
            for _ in range(depth):
                inner = _find_loop(kernel, whole)
                stmts, whole = fuse_loops(kernel, inner, _nest_of(inner)[1])
                trial = replace_kernel(trial, kernel, stmts)
                kernel = context.kernels(trial)[number]
            tried.add(whole)
            pipelined = _pipelined(kernel, _find_loop(kernel, whole), request, context)
            return replace_kernel(trial, kernel, [pipelined])
        except Refusal as refusal:
            why = Refusal(refusal.code, ". ".join([refusal.message, *_FIXES.get(refusal.code, ())]))
    _give_up(name, request, why)
    context.declined("pipeline", f"loop {name}", why)
    return func


def _find_loop(kernel: Kernel, identity: ir.Expr) -> Loop:
    return next(loop for loop in staged_loops(kernel) if _identity(loop).same_as(identity))


def _pipelined(kernel: Kernel, loop: Loop, request: PipelineRequest, context: Context) -> tirx.Stmt:
    storages = staged_loops(kernel)[loop]
    _require_available(context, storages, request)
    plan = routed(plan_staging(kernel, loop, storages), request.via)
    obstacles = [copy.obstacle for copy in plan.every_copy if copy.obstacle]
    if request.origin == "tvm" and obstacles:
        raise obstacles[0]
    if request.origin == "tvm" and blocks_per_sm(kernel.launch, context.arch.device) == 1:
        raise Refusal("unprofitable", "with one block on an SM, cp.async measures no faster")
    preferred = context.choice.stages if context.choice.stages != 1 else None
    wanted = (request.stages or 0) if request.origin == "user" else None
    stages = choose_stages(kernel, plan, context.arch, wanted, preferred or request.stages)
    rows = _bulk_rows(kernel, plan, request.via, context)
    depth = choose_depth(plan)
    writer = BulkPipeline(kernel, plan, stages, rows) if rows else Pipeline(kernel, plan, stages, depth)
    result = writer.result()
    in_flight = any(copy.piece for copy in plan.every_copy)
    expect = "cp.async.bulk" if rows else "cp.async" if in_flight else None
    context.did("pipeline", f"loop {loop.counter.name}", "pipelined", _describe(plan, stages, rows), expect)
    return result


def _require_available(context: Context, tiles: list[Storage], request: PipelineRequest) -> None:
    if why := context.retried(Mode.NO_PIPELINES):
        raise why
    if request.origin != "user" and not context.options.pipelines:
        raise Refusal("switched-off", "Options(pipelines=False)")
    if request.origin != "user" and context.choice.stages == 1:
        raise Refusal("tuned", "it measured faster without")
    if not context.arch.has(Feature.CP_ASYNC) and request.via != "registers":
        raise Refusal("architecture", f"cp.async needs sm_80, and the target is {context.arch.name}")
    for tile in tiles:
        if tile.root is not None and context.arch.emulates(tile.root.dtype):
            raise Refusal("architecture", f"on this target, TVM widens {tile.name} as it is copied")


def _bulk_rows(kernel: Kernel, plan: StagingPlan, via: str | None, context: Context) -> list[Rows]:
    """The rows of each bulk copy. Empty unless bulk copies were requested, or tuning found them faster."""
    if (via or context.choice.via) != "bulk" or not context.arch.has(Feature.BULK_COPY):
        return []
    try:
        return bulk_rows(kernel, plan)
    except Refusal:
        if via:
            raise
        return []


def _describe(plan: StagingPlan, stages: int, rows: list[Rows]) -> str:
    parts = []
    for number, copy in enumerate(plan.every_copy):
        name, width = copy.store.storage.name, copy.store.elements.width
        if rows:
            parts.append(f"{name} in bulk copies of {rows[number].length * width} bytes")
        elif copy.piece:
            where = " where aligned" if copy.piece.checked else ""
            parts.append(f"{name} by {copy.piece.length * width}-byte cp.async{where}")
        elif copy.obstacle:
            parts.append(f"{name} through registers ({copy.obstacle.message})")
    return f"{stages} stages: {', '.join(dict.fromkeys(parts))}"
