"""Drops dynamic shared memory of no bytes, which TVM leaves where it has removed a loop that never runs.

It takes that size for a placeholder, and raises.
"""

from tvm import tirx

from ...ir.build import mapped, sequence
from ...ir.nodes import bytes_of
from ..context import Context

_MERGED = "buf_dyn_shmem"  # TVM's name for it


def drop_empty_shared(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def kept(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        is_empty = stmt.buffer.name == _MERGED and not bytes_of(stmt.buffer)
        return sequence([]) if is_empty else stmt

    return mapped(func, (tirx.AllocBuffer, kept))
