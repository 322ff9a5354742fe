"""Keeps TVM from giving a buffer's bytes to another while a user's copy or `wgmma` may still use them.

TVM takes a buffer to be free after the last statement that names it, and neither a wait nor a descriptor
names one. So the buffer is named once more at the end of the kernel, until shared memory has been laid out.
"""

import contextlib

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Step, Storage, walk
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.build import FLATTEN, mapped, sequence
from ...ir.foreign_calls import POINTER_OPS
from ...ir.nodes import calls_in, innermost, kernels_in, nodes_in
from ..context import Context
from ..remap.launches import replace_body
from ..rewrite import replace_kernel, replace_pins

_OPAQUE = "unknown-call", "hand-synchronised"


def reserve_copy_targets(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    for launch in kernels_in(func.body):
        is_opaque = getattr(context.obstacle(launch), "code", None) in _OPAQUE
        if not is_opaque and not (context.freedom(launch) and calls_in(launch, ops.ASYNC_COPY)):
            continue
        with contextlib.suppress(Refusal):
            kernel = context.read(func, launch)
            targets = {access.storage for access in kernel.accesses if access.phase == "issue"}
            targets |= _pointed_at(kernel) if is_opaque else set()
            if buffers := [step.stmt.buffer for s, step in kernel.allocations.items() if s in targets]:
                func = replace_kernel(func, kernel, [with_pins(kernel.root.stmt, buffers)])
    return func


def _pointed_at(kernel: Kernel) -> set[Storage]:
    """The shared buffers whose addresses the kernel's statements take."""
    stmts = [node.stmt for node in walk([kernel.root]) if isinstance(node, Step) and not node.owner]
    pointers = calls_in([stmt for stmt in stmts if not isinstance(stmt, tirx.DeclBuffer)], *POINTER_OPS)
    storages = (kernel.storages.get(var) for var in nodes_in(pointers, ir.Var))
    return {storage for storage in storages if storage and storage.shared}


def release_copy_targets(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    return replace_pins(func, lambda _: [])


def with_pins(launch: tirx.AttrStmt, buffers: list[ir.Var], from_the_start: bool = False) -> tirx.Stmt:
    """Keeps the buffers' bytes theirs until the kernel ends."""
    inner = innermost(launch)
    allocations = [stmt for stmt in nodes_in(inner.body, tirx.AllocBuffer) if stmt.buffer in set(buffers)]
    moved = (tirx.AllocBuffer, lambda stmt: tirx.Evaluate(0) if stmt.buffer in set(buffers) else stmt)

    def pins() -> list[tirx.Stmt]:  # TVM knows a statement by its address, so none can stand twice.
        return [ops.statement(ops.PIN, buffer.data) for buffer in buffers]

    body = [*allocations, *(pins() if from_the_start else []), mapped(inner.body, [moved, FLATTEN]), *pins()]
    return replace_body(launch, inner, sequence(body))
