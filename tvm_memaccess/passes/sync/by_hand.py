"""Sets apart the stretches that a kernel synchronises by hand, so that the rest can be rewritten.

A stretch keeps the user's barriers and gets stock TVM's. Its shared buffers keep bytes of their own, and
the analysis no longer sees their accesses.
"""

import tvm
from tvm import ir, tirx
from tvm.backend.cuda import op as cuda

from ...analysis.kernel import Barrier, Kernel, Node, Scope
from ...analysis.waits import Stretch, owned_by
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.build import mapped, sequence
from ...ir.foreign_calls import ALLREDUCE
from ...ir.nodes import STORAGE_SYNC, calls_in, name_of
from ..context import Context
from ..remap.launches import build_launch, split_launch
from ..rewrite import rebuild
from ..workarounds.early_reuse import with_pins
from .barriers import warn_unordered, with_stock_barriers

_USUAL_ALIGNMENT = 64  # bytes. A buffer may lose a greater one if a pipeline makes shared memory dynamic.


def set_apart(func: tirx.PrimFunc, kernel: Kernel, found: list[Stretch], context: Context) -> tirx.Stmt:
    """Raises Refusal if that cannot be done, or would leave nothing to rewrite."""
    launch = kernel.root.stmt
    owned = owned_by(found)
    stmts = [node.stmt for stretch in found for node in stretch]
    if not any(s.shared and s not in owned for s in kernel.allocations) and not calls_in(launch, ALLREDUCE):
        raise Refusal("unprofitable", "it has no other shared memory")
    buffers = [step.stmt.buffer for storage, step in kernel.allocations.items() if storage in owned]
    is_plain = sum(buffer.data_alignment <= _USUAL_ALIGNMENT for buffer in buffers) == len(owned)
    syncs_grid = any(call.args[0].value == "global" for call in calls_in(stmts, STORAGE_SYNC))
    if not is_plain or syncs_grid or calls_in(stmts, ALLREDUCE, ops.ASYNC_COPY, ops.BARRIER):
        raise Refusal("not-plain", "a stretch relies on the barriers that we place")
    stretch_of = {node: stretch for stretch in found for node in stretch}

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if stretch := stretch_of.get(node):
            return _marked(func, kernel, stretch, context) if node is stretch[0] else []
        if isinstance(node, Barrier) and node.scope == Scope.BLOCK:  # It may order the stretches' buffers.
            scope = stmt.value.args[0] if name_of(stmt.value) == ops.BARRIER else "block"
            return [ops.statement(ops.BARRIER, scope, "fixed")]
        return [stmt]

    return with_pins(rebuild([kernel.root], edit)[0], buffers, from_the_start=True)


def _marked(func: tirx.PrimFunc, kernel: Kernel, stretch: Stretch, context: Context) -> list[tirx.Stmt]:
    body = sequence(node.stmt for node in stretch)
    if not context.is_default_style:
        alone = build_launch(split_launch(kernel.root.stmt)[0], body)
        try:
            body = split_launch(with_stock_barriers(func.with_body(alone)).body)[1]
        except tvm.error.InternalError:  # It refuses barriers under conditions.
            warn_unordered(context)
    marks = [ops.statement(ops.BY_HAND, is_start) for is_start in (True, False)]
    return [marks[0], mapped(body, (ir.Call, _as_plain_barrier)), marks[1]]


def _as_plain_barrier(call: ir.Call) -> ir.Expr:
    if name_of(call) != STORAGE_SYNC:
        return call
    return cuda.cuda_warp_sync() if call.args[0].value == "warp" else cuda.cuda_cta_sync()
