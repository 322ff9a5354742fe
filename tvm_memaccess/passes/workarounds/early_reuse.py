"""Keeps TVM from giving a buffer's bytes to another while a user's copy or `wgmma` may still use them.

TVM takes a buffer to be free after the last statement that names it, and neither a wait nor a descriptor
names one. So the buffer is named once more at the end of the kernel, until shared memory has been laid out.
"""

import contextlib

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Node, Step, Storage, walk
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.foreign_calls import POINTER_OPS
from ...ir.nodes import calls_in, kernels_in, nodes_in
from ..context import Context
from ..rewrite import rebuild, replace_kernel, replace_pins, with_bodies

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
            if targets:
                func = replace_kernel(func, kernel, _reserved(kernel, targets))
    return func


def _pointed_at(kernel: Kernel) -> set[Storage]:
    """The shared buffers whose addresses the kernel's statements take."""
    stmts = [node.stmt for node in walk([kernel.root]) if isinstance(node, Step) and not node.owner]
    pointers = calls_in([stmt for stmt in stmts if not isinstance(stmt, tirx.DeclBuffer)], *POINTER_OPS)
    storages = (kernel.storages.get(var) for var in nodes_in(pointers, ir.Var))
    return {storage for storage in storages if storage and storage.shared}


def release_copy_targets(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    return replace_pins(func, lambda _: [])


def _reserved(kernel: Kernel, targets: set[Storage]) -> list[tirx.Stmt]:
    steps = [step for storage, step in kernel.allocations.items() if storage in targets]
    inner = [step for step in steps if kernel.body in step.ancestors]

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node is kernel.body:
            pins = (ops.statement(ops.PIN, step.stmt.buffer.data) for step in steps)
            return [with_bodies(kernel.body, [*(step.stmt for step in inner), stmt.body, *pins])]
        return [] if node in inner else [stmt]

    return rebuild([kernel.root], edit)
