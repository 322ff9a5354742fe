"""Takes over the loops that TVM would pipeline, as in dlight's matmul and many MetaSchedule schedules.

Their annotations go before TVM acts on them, so that the loop reaches `pipelines` as a plain staged one.
Those of inner loops stay, and still overlap loads from shared memory with arithmetic.
"""

import itertools
from dataclasses import replace
from typing import Any

from tvm import s_tir, tirx

from ...core.arch import Feature
from ...core.decisions import Refusal
from ...ir.build import block_like, loop_like, mapped
from ...ir.nodes import nodes_in
from ...ir.requests import PIPELINE, PipelineRequest
from ..context import Context, Mode

_STAGE, _ASYNC = "software_pipeline_stage", "software_pipeline_async_stages"
_OF_LOOPS = (_STAGE, _ASYNC, "software_pipeline_order")
_OF_BLOCKS = ("tirx.manifest_shared_memory_local_stage", "double_buffer_scope")


def _without(notes: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in notes.items() if key not in keys}


def _request_for(loop: tirx.For) -> PipelineRequest | None:
    """The request that replaces TVM's pipeline, or None if that does not fill shared tiles."""
    notes = loop.annotations
    if _ASYNC in notes:
        return PipelineRequest(max(1, *map(int, notes[_STAGE])) + 1, origin="tvm-async")
    blocks = nodes_in(loop.body, s_tir.SBlock)
    if PIPELINE in notes or any(_OF_BLOCKS[0] in block.annotations for block in blocks):
        return PipelineRequest(origin="tvm")
    return None


def take_over(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    wanted = context.options.pipelines and context.choice.stages != 1
    numbers = itertools.count()

    def on_block(block: s_tir.SBlock) -> s_tir.SBlock:
        return block_like(block, annotations=_without(block.annotations, _OF_BLOCKS))

    def on_loop(loop: tirx.For) -> tirx.For:
        notes = loop.annotations
        if _STAGE not in notes or not (request := _request_for(loop)):
            return loop
        request = replace(request, number=next(numbers))
        why = context.retried(Mode.KEEP_TVM_PIPELINE, request.number) or context.retried(Mode.NO_PIPELINES)
        if (why or not wanted) and PIPELINE not in notes:
            if why:
                kind = "asynchronous pipeline" if _ASYNC in notes else "pipeline through registers"
                words = f"keeps TVM's {kind}: {why.message}"
                context.declined("pipeline", f"loop {loop.loop_var.name}", Refusal(why.code, words))
            return loop
        notes = {PIPELINE: request.encode(), **_without(notes, _OF_LOOPS)}
        return loop_like(loop, annotations=notes, body=mapped(loop.body, (s_tir.SBlock, on_block)))

    if context.untouched or not context.arch.has(Feature.CP_ASYNC):
        return func
    return mapped(func, (tirx.For, on_loop))
