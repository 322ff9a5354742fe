"""Reads a schedule's requests, and marks the accesses that they name, as a script would have."""

from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, s_tir, tirx

from ..core.arch import Feature
from ..core.errors import MemaccessError
from ..core.policy import Direction
from ..ir import ops
from ..ir.build import block_like, loop_like, mapped, mutated, with_root_block
from ..ir.nodes import name_of, root_annotations
from ..ir.requests import (
    COARSEN,
    FOLD,
    PIPELINE,
    SAMPLED_STAGES,
    ConcurrentRequest,
    FactorRequest,
    ForwardRequest,
    HintRequest,
    PipelineRequest,
    SwizzleRequest,
    WarpStageRequest,
    requests_in,
    without_tripwires,
)
from .codegen.fallbacks import fall_back
from .context import Context

# What decompose_reduction and the lowering of reductions add to a block's name.
_DERIVED = ("", "_init", "_update", "_in_thread", "_in_thread_init", "_cross_thread", "_write_back")

Marking = HintRequest | WarpStageRequest


@dataclass(frozen=True)
class BufferRequests:
    """The requests that name a buffer: the scope from `ma.concurrent`, `ma.forward` and `ma.swizzle`."""

    concurrent: dict[str, str]
    forwarded: set[str]
    swizzled: set[str]


def attach_requests(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Applies a schedule's requests. It runs after TVM lowers reductions, which a marker would prevent."""
    notes = without_tripwires(root_annotations(func))
    if len(notes) < len(root_annotations(func)):
        func = with_root_block(func, annotations=notes)
    staged = requests_in(notes, WarpStageRequest)
    forwarded = requests_in(notes, ForwardRequest)
    swizzled = requests_in(notes, SwizzleRequest)
    if not context.arch.is_cuda:
        for request in (*staged, *forwarded, *swizzled):
            cause = f"only CUDA has it, not {context.target.kind.name}"
            fall_back(context, f"staging of {request.buffer}", cause)
        staged, forwarded, swizzled = [], [], []
    scopes = {request.buffer: request.scope for request in requests_in(notes, ConcurrentRequest)}
    context.put(BufferRequests(scopes, {r.buffer for r in forwarded}, {r.buffer for r in swizzled}))
    if requests := [*requests_in(notes, HintRequest), *staged]:
        marker = _Marker(requests)  # type: ignore[arg-type]
        func = func.with_body(marker.mark(func.body, ()))
        for lost in (request for request in marker.requests if request not in marker.matched):
            where = f"block {lost.block}" if lost.block else "the function"
            raise MemaccessError(
                f"{_call_of(lost)}: {where} no longer has a {lost.direction} of it. "
                "Name the block that now accesses it, after the primitive that moved the access."
            )

    def move(loop: tirx.For) -> tirx.Stmt:
        return _move_pipeline(_move_factor(_move_factor(loop, COARSEN, context), FOLD, context), context)

    return mapped(func, (tirx.For, move))


def _move_factor(loop: tirx.For, key: str, context: Context) -> tirx.For:
    """Moves a request of `ma.coarsen` or `ma.fold` to an attribute inside the loop, which names its axis."""
    if key not in loop.annotations:
        return loop
    notes = dict(loop.annotations)
    tag = str(getattr(loop.thread_binding, "thread_tag", ""))
    factor = FactorRequest.decode(key, str(notes.pop(key))).factor
    name = loop.loop_var.name
    if not context.arch.is_cuda:
        fall_back(context, f"{'merging' if key == COARSEN else 'folding'} of loop {name}", "only CUDA has it")
        return loop_like(loop, annotations=notes)
    if key == COARSEN and not tag.startswith("blockIdx"):
        raise MemaccessError(f"coarsen({name}, {factor}): bind the loop to blockIdx.")
    if not tag.startswith(("blockIdx", "threadIdx")):
        raise MemaccessError(f"fold({name}, {factor}): bind the loop to blockIdx or threadIdx.")
    return loop_like(loop, annotations=notes, body=tirx.AttrStmt(tag, key, tirx.const(factor), loop.body))


def _move_pipeline(loop: tirx.For, context: Context) -> tirx.Stmt:
    """Moves a pipeline request from the loop's annotations, which TVM drops, to an attribute around it."""
    if PIPELINE not in loop.annotations:
        return loop
    notes = dict(loop.annotations)
    request = PipelineRequest.decode(str(notes.pop(PIPELINE)))
    subject = f"loop {loop.loop_var.name}"
    if SAMPLED_STAGES in notes:
        request = replace(request, stages=max(int(notes.pop(SAMPLED_STAGES)), 2))
    loop = loop_like(loop, annotations=notes)
    if not context.arch.has(Feature.CP_ASYNC) and not (context.arch.is_cuda and request.via == "registers"):
        if request.origin == "user":
            fall_back(context, subject, "the target has no cp.async, so it stays synchronous")
        return loop
    if request.via in ("bulk", "tensor") and not context.arch.has(Feature.BULK_COPY):
        fall_back(context, subject, f"{request.via} copies need sm_90, so it uses cp.async")
        request = replace(request, via=None, own_warp=False)
    return tirx.AttrStmt(loop.loop_var.name, PIPELINE, ir.StringImm(request.encode()), loop)


def _call_of(request: Marking) -> str:
    return f"{'cache_hint' if isinstance(request, HintRequest) else 'warp_stage'} on {request.buffer}"


class _Marker:
    def __init__(self, requests: list[Marking]) -> None:
        # The narrowest request wins, and then the latest.
        self.requests = sorted(requests, key=lambda request: request.block is not None)
        self.matched: set[Marking] = set()

    def _on(self, buffer: ir.Var, direction: Direction, blocks: tuple[str, ...]) -> list[Marking]:
        found = [
            request
            for request in self.requests
            if (request.buffer, request.direction, "global") == (buffer.name, direction, buffer.scope())
            and (request.block is None or any(request.block + suffix in blocks for suffix in _DERIVED))
        ]
        self.matched.update(found)
        return found

    def mark(self, node: tirx.Stmt, blocks: tuple[str, ...]) -> tirx.Stmt:
        def on_block(block: s_tir.SBlock, _: Any) -> s_tir.SBlock:
            inner = (*blocks, block.name_hint)
            for source in (match.source.source for match in block.match_buffers):
                for request in self._on(source, "load", inner) + self._on(source, "store", inner):
                    raise MemaccessError(
                        f"{_call_of(request)}: block {block.name_hint} accesses it through a matched buffer, "
                        "which takes no hint. Stage it with cache_read or cache_write first."
                    )
            return block_like(block, body=self.mark(block.body, inner))

        def marked(load: ir.TensorLoad, value: ir.Expr) -> ir.Expr:
            """`value` with the markers that are requested for its load. A script's own hint wins."""
            found = self._on(load.source, "load", blocks)
            hints = [request.policy for request in found if isinstance(request, HintRequest)]
            if hints and isinstance(value, ir.TensorLoad):
                value = ops.hinted(ops.LOAD, value, hints[-1])
            return ops.call(ops.STAGED, value, dtype=value.ty) if len(found) > len(hints) else value

        def on_call(call: ir.Call, mutator: Any) -> ir.Expr:
            if name_of(call) in (ops.LOAD, "tirx.address_of") and isinstance(call.args[0], ir.TensorLoad):
                return marked(call.args[0], call) if name_of(call) == ops.LOAD else call
            if name_of(call) == ops.ASYNC_COPY:
                self._on(call.args[0].source, "load", blocks)
                return call
            return mutator.default_mutate(call)

        def on_load(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
            return marked(load, mutator.default_mutate(load))

        def on_store(store: tirx.BufferStore, mutator: Any) -> tirx.Stmt:
            found = self._on(store.buffer, "store", blocks)
            store = mutator.default_mutate(store)
            if not found or name_of(store.value) == ops.STORE:
                return store
            value = ops.hinted(ops.STORE, store.value, found[-1].policy)  # type: ignore[union-attr]
            return tirx.BufferStore(store.buffer, value, store.indices)

        callbacks = [(s_tir.SBlock, on_block), (ir.Call, on_call), (ir.TensorLoad, on_load)]
        return mutated(node, [*callbacks, (tirx.BufferStore, on_store)])
