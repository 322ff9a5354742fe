"""`ma.pipeline`: asks for a loop to fetch its shared tiles ahead of time."""

from typing import Any

from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from ..core.errors import MemaccessError
from ..ir.requests import PIPELINE, ROUTES, SAMPLED_STAGES, PipelineRequest
from .blocks import loop_of


def pipeline(
    sch: s_tir.Schedule, loop: LoopRV, stages: Any = None, *, via: str | None = None, own_warp: bool = False
) -> None:
    """Have a loop fetch its shared tiles ahead of time, or else make compilation raise.

    That is done unasked wherever it is legal and expected to pay. Call this last on the loop, since TVM
    does not split or fuse one that has an annotation.

    Args:
        stages: How many tiles to hold, from 2 on. By default, as many as would be chosen unasked.
            In a MetaSchedule search it may be what `sch.sample_categorical` returned.
        via: "cp.async", "bulk" (sm_90's bulk copies), "tensor" (its tensor copies, or TMA) or "registers",
            for every copy of the loop. By default each copy takes the fastest route that it can.
        own_warp: With via="tensor", the block gets one more warp, which does nothing but start the copies.
    """
    stmt = loop_of(sch, loop, "pipeline")
    start = f"pipeline({stmt.loop_var.name}, stages={stages!r})"
    sampled = isinstance(stages, ir.Var)
    number = sch.get(stages) if sampled else stages
    if number is not None and (type(number) is not int or number < 2):
        raise MemaccessError(f"{start}: stages must be an integer of at least 2.")
    if via not in (None, *ROUTES):
        raise MemaccessError(f"{start}: via must be one of {ROUTES}, and is {via!r}.")
    if own_warp not in (False, via == "tensor"):
        raise MemaccessError(f'{start}: own_warp must be False, or True together with via="tensor".')
    if stmt.kind not in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED):
        raise MemaccessError(f"{start}: its iterations do not run one after another. Name a serial loop.")
    for key in sorted({PIPELINE, SAMPLED_STAGES}.intersection(stmt.annotations)):
        sch.unannotate(loop, key)
    request = PipelineRequest(None if sampled else stages, via, own_warp=bool(own_warp))
    sch.annotate(loop, PIPELINE, request.encode())
    if sampled:
        sch.annotate(loop, SAMPLED_STAGES, stages)
