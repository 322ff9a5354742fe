"""Has TVM lower a function's scopes and tile primitives, and decides whether our passes may go on with it.

In this style the barriers are the author's. So a kernel that the analysis cannot see through is lowered
*as written*: by the passes of `tir_pipeline="tirx"`, with none of those for schedules.
"""

import tvm
from tvm import ir, s_tir, tirx

from ...core.decisions import Refusal
from ...ir import ops
from ...ir.foreign_calls import POINTER_OPS, Effect, effect_of, label_of
from ...ir.nodes import RINGS, STORAGE_SYNC, attributes_in, calls_in, kernels_in, name_of, nodes_in
from ..context import Context, Mode, Retry
from .helpers import with_plain_warp_index, without_helpers

# TVM's passes in `order.py` that tir_pipeline="tirx" runs too.
AS_WRITTEN = {
    "tirx.StmtSimplify",
    "tirx.FlattenBuffer",
    "tirx.BF16ComputeLegalize",
    "tirx.NarrowDataType",
    "tirx.VectorizeLoop",
    "tirx.UnrollLoop",
    "tirx.CommonSubexprElim",
    "tirx.FP8ComputeLegalize",
    "tirx.VerifyMemory",
    "tirx.AnnotateEntryFunc",
    "tirx.SplitHostDevice",
    "tirx.backend.cuda.LowerIket",
    "tirx.MakePackedAPI",
    "tirx.FP8StorageLegalize",
    "tirx.BF16StorageLegalize",
}
_KNOWN_CALLS = {*POINTER_OPS, STORAGE_SYNC, "tirx.cuda.cta_sync", "prim.if_then_else"}
_KNOWN_EFFECTS = Effect.PURE, Effect.REGISTERS, Effect.ATOMIC, Effect.FENCE, Effect.JUMPS


def lower_scopes(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not context.is_default_style:
        return func
    t = tirx.transform
    passes = [t.LowerTIRx(), s_tir.transform.UnifyThreadBinding(), t.StmtSimplify(), t.LowerTIRxOpaque()]
    with context.target:
        func = without_helpers(ir.transform.Sequential(passes)(tvm.IRModule({"main": func}))["main"])
    if why := context.retried(Mode.STOCK):
        words = f'is lowered as tir_pipeline="tirx" lowers it, with your barriers alone: {why.message}'
        context.declined("compile", "kernel", Refusal("as-written", words))
        return func
    for launch in kernels_in(func.body):
        if cause := _opaque_part(launch):
            keep_as_written(func, cause)
    return with_plain_warp_index(func)


def keep_as_written(func: tirx.PrimFunc, cause: str) -> None:
    """Has the function lowered again. A ring is left to go on, since only our passes can lower it."""
    if not calls_in(func.body, ops.RING) and not attributes_in(func.body, RINGS):
        raise Retry(Mode.STOCK, Refusal("stock", cause))


def _is_known(call: ir.Call) -> bool:
    return name_of(call) in _KNOWN_CALLS or bool(ops.definition_of(call)) or effect_of(call) in _KNOWN_EFFECTS


def _opaque_part(launch: tirx.AttrStmt) -> str | None:
    for node in nodes_in(launch, ir.Call, tirx.AttrStmt, tirx.DeclBuffer):
        if isinstance(node, tirx.DeclBuffer):
            if node.buffer.scope() != "global":
                return f"{node.buffer.name} is a view of {node.buffer.scope()} memory"
        elif isinstance(node, tirx.AttrStmt):
            key = str(node.node.thread_tag) if node.attr_key == "thread_extent" else node.attr_key
            if not key.startswith(("blockIdx", "threadIdx", "pragma_")):
                return f"it uses {key}"
        elif not _is_known(node):
            return f"it calls {label_of(node)}"
    return None
