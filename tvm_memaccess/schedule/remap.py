"""`ma.coarsen`, `ma.fold` and `ma.swizzle`: ask for blocks, threads or a shared buffer to be remapped."""

from tvm import s_tir
from tvm.s_tir.schedule import LoopRV

from ..core.errors import MemaccessError
from ..ir.requests import COARSEN, FOLD, FactorRequest, SwizzleRequest
from .blocks import Block, Subject, loop_of

_LARGEST_FACTOR = 64
_AXES = "blockIdx", "threadIdx"


def coarsen(sch: s_tir.Schedule, loop: LoopRV, factor: int) -> None:
    """Have one block do the work of `factor` neighbours, or else make compilation raise.

    That is done unasked wherever it is legal and expected to pay. The grid need not be a multiple of the
    factor. Call this last on the loop, since TVM does not split or fuse one that has an annotation.

    Args:
        loop: A loop that is bound to blockIdx.x, y or z. Several axes of one grid may each get a call.
        factor: From 1 to 64. With 1, the kernel's blocks stay as they are.
    """
    start = _checked(sch, loop, factor, "coarsen")
    if not _tag_of(sch, loop).startswith("blockIdx"):
        raise MemaccessError(f'{start}: it is no axis of the grid. Call sch.bind(loop, "blockIdx.x") first.')
    _annotate(sch, loop, COARSEN, factor)


def fold(sch: s_tir.Schedule, loop: LoopRV, factor: int) -> None:
    """Have one thread do the work of `factor`, with the same bits, or else make compilation raise.

    Reductions keep their order, but their steps become register operations and shuffles. That is done unasked
    for many short rows. Call this last, since TVM does not split or fuse a loop that has an annotation.

    Args:
        loop: Any of the kernel's loops that are bound to threadIdx or blockIdx.
        factor: From 1 to 64. The threads that one reduction joins, or else the block's, divided by it must
            be a power of two. With 1, the kernel's threads stay as they are.
    """
    start = _checked(sch, loop, factor, "fold")
    if not _tag_of(sch, loop).startswith(_AXES):
        raise MemaccessError(f'{start}: it is not bound. Call sch.bind(loop, "threadIdx.x") first.')
    nest = sch.get_loops(sch.get_child_blocks(loop)[0])
    _annotate(sch, next(outer for outer in nest if _tag_of(sch, outer).startswith(_AXES)), FOLD, factor)


def _checked(sch: s_tir.Schedule, loop: LoopRV, factor: int, name: str) -> str:
    """The call as an error names it. Raises for a bad loop or factor."""
    start = f"{name}({loop_of(sch, loop, name).loop_var.name}, {factor!r})"
    if type(factor) is not int or not 1 <= factor <= _LARGEST_FACTOR:
        raise MemaccessError(f"{start}: factor must be an integer from 1 to {_LARGEST_FACTOR}.")
    return start


def _tag_of(sch: s_tir.Schedule, loop: LoopRV) -> str:
    return str(getattr(sch.get(loop).thread_binding, "thread_tag", ""))


def _annotate(sch: s_tir.Schedule, loop: LoopRV, key: str, factor: int) -> None:
    if key in sch.get(loop).annotations:
        sch.unannotate(loop, key)
    sch.annotate(loop, key, FactorRequest(factor).encode())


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
