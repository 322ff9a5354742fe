"""`ma.warp_stage` and `ma.forward`: ask for data to be kept in a warp's registers."""

from tvm import s_tir

from ..ir.requests import ForwardRequest, WarpStageRequest
from ..passes.warp.shuffles_plan import is_shuffled
from .blocks import Block, Subject


def warp_stage(sch: s_tir.Schedule, block: Block, buffer: str) -> None:
    """Have each warp load what a block reads of a global buffer once, and pass it around by shuffles.

    The lanes load a run of the buffer between them, whatever order they then read it in. The split among
    lanes is chosen at compile time, so loops may be bound before or after this call. Compilation raises
    if the kernel may write the buffer, or if what a warp reads does not fit in its registers.

    Args:
        block: A block of the schedule, or its name.
        buffer: The name of a global buffer of 8- to 64-bit numbers that the block reads.
    """
    subject = Subject(sch, block, f"warp_stage on {buffer}")
    if not (found := subject.find(buffer, "load")):
        raise subject.lacks("load of a buffer of that name")
    if found[0].scope() != "global":
        raise subject.error(f"it is in {found[0].scope()} memory. Name the global buffer that fills it.")
    if not is_shuffled(found[0].dtype):
        raise subject.error(f"shuffles do not carry {found[0].dtype}. Use a type of 8 to 64 bits.")
    subject.record(WarpStageRequest(buffer, found[1]))


def forward(sch: s_tir.Schedule, block: Block) -> None:
    """Keep in registers what a block stages in shared memory, predicates and all.

    That is done unasked wherever it is expected to pay. This asks for it in any case, and compilation
    raises if some thread needs a value from another warp, or the values do not fit in registers.

    Args:
        block: The block that fills the shared buffer, or else one that reads it; or its name.
    """
    subject = Subject(sch, block, "forward")
    for direction in ("store", "load"):
        if shared := [b.name for b in subject.buffers(direction) if b.scope().startswith("shared")]:
            subject.record(*map(ForwardRequest, shared))
            return
    raise subject.lacks("access to shared memory")
