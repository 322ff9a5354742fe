"""Keeps TVM from giving a buffer's bytes to another while a user's copy to them may be in flight.

TVM takes a buffer to be free after the last statement that names it, and a wait names none. So the
buffer is named once more at the end of the kernel, until shared memory has been laid out.
"""

from tvm import tirx

from ...analysis.kernel import Kernel, Node
from ...ir import ops
from ..context import Context, Freedom
from ..rewrite import rebuild, replace_kernel, replace_pins, with_bodies


def reserve_copy_targets(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    for kernel in context.kernels(func, Freedom.ADD_BARRIERS):
        func = replace_kernel(func, kernel, _reserved(kernel))
    return func


def release_copy_targets(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    return replace_pins(func, lambda _: [])


def _reserved(kernel: Kernel) -> list[tirx.Stmt]:
    targets = {access.storage for access in kernel.accesses if access.phase == "issue"}
    steps = [step for storage, step in kernel.allocations.items() if storage in targets]
    inner = [step for step in steps if kernel.body in step.ancestors]

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node is kernel.body:
            pins = (ops.statement(ops.PIN, step.stmt.buffer.data) for step in steps)
            return [with_bodies(kernel.body, [*(step.stmt for step in inner), stmt.body, *pins])]
        return [] if node in inner else [stmt]

    return rebuild([kernel.root], edit)
