"""`ma.coarsen` and `ma.swizzle`: ask for blocks to be merged, or for a shared buffer to be laid out anew."""

from tvm import s_tir
from tvm.s_tir.schedule import LoopRV

from ..core.errors import MemaccessError
from ..ir.requests import COARSEN, CoarsenRequest, SwizzleRequest
from .blocks import Block, Subject, loop_of

_MOST_BLOCKS = 64


def coarsen(sch: s_tir.Schedule, loop: LoopRV, factor: int) -> None:
    """Have one block do the work of `factor` neighbours, or else make compilation raise.

    That is done unasked wherever it is legal and expected to pay. The grid need not be a multiple of the
    factor. Call this last on the loop, since TVM does not split or fuse one that has an annotation.

    Args:
        loop: A loop that is bound to blockIdx.x, y or z. Several axes of one grid may each get a call.
        factor: From 1 to 64. With 1, the kernel's blocks stay as they are.
    """
    stmt = loop_of(sch, loop, "coarsen")
    start = f"coarsen({stmt.loop_var.name}, {factor!r})"
    if type(factor) is not int or not 1 <= factor <= _MOST_BLOCKS:
        raise MemaccessError(f"{start}: factor must be an integer from 1 to {_MOST_BLOCKS}.")
    if not str(getattr(stmt.thread_binding, "thread_tag", "")).startswith("blockIdx"):
        raise MemaccessError(f'{start}: it is no axis of the grid. Call sch.bind(loop, "blockIdx.x") first.')
    if COARSEN in stmt.annotations:
        sch.unannotate(loop, COARSEN)
    sch.annotate(loop, COARSEN, CoarsenRequest(factor).encode())


def swizzle(sch: s_tir.Schedule, block: Block, buffer: str | None = None) -> None:
    """Lay out a shared buffer with as few bank conflicts as can be found, by padding or by XOR.

    That is done unasked where it saves a fifth of the buffer's cost. This asks for it in any case, and
    compilation raises if an access cannot be seen, or if there are conflicts and no layout lessens them.

    Args:
        block: A block that writes or reads the buffer, or its name.
        buffer: The buffer's name. By default, the shared buffers that the block writes, or else reads.
    """
    subject = Subject(sch, block, f"swizzle on {buffer}" if buffer else "swizzle")
    for direction in ("store", "load"):
        shared = [b.name for b in subject.buffers(direction) if b.scope().startswith("shared")]
        if names := [name for name in shared if buffer in (None, name)]:
            subject.record(*map(SwizzleRequest, names))
            return
    raise subject.lacks("access to a shared buffer of that name" if buffer else "access to a shared buffer")
