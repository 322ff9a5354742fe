"""Makes one block do the work of several, statement by statement.

The merged kernel is an ordinary one, whose reductions and barriers the later passes derive afresh.
"""

import math
from dataclasses import replace

import tvm
from tvm import ir, tirx

from ...analysis.kernel import Kernel
from ...analysis.reader import read_kernel
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir.build import renewed, serial, substitute, twin, without_attributes
from ...ir.nodes import attributes_in, kernels_in
from ...ir.requests import COARSEN
from ..context import Context
from ..pipeline.pipelines import Pipelined
from ..rewrite import map_launches
from .independence import require_independent_blocks
from .launches import build_launch, split_launch
from .merge_plan import MergePlan, axes_for_tiles, plan_for_streams, saved_reads
from .replicas import block_replicas
from .room import shared_bytes, shared_limit
from .scope import is_automatic, spills, switched_off

_WORTH_SHARING = 0.15  # of the reads of shared memory


def merge_blocks(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    why = switched_off(context)
    if why and not context.by_a_rule and not context.untouched and kernels_in(func.body):
        context.declined("remap", "kernel", why)

    def change(launch: tirx.AttrStmt) -> tirx.Stmt:
        if requests := {str(mark.node): int(mark.value) for mark in attributes_in(launch, COARSEN)}:
            return _as_requested(func, without_attributes(launch, COARSEN), requests, context)
        if not is_automatic(context) or context.obstacle(launch):
            return launch
        try:
            return _unasked(func, context.read(func, launch), context)
        except Refusal as refusal:
            context.declined("remap", "blocks", Refusal(refusal.code, f"not merged: {refusal.message}"))
            return launch

    return map_launches(func, change)


def _as_requested(
    func: tirx.PrimFunc, launch: tirx.Stmt, factors: dict[str, int], context: Context
) -> tirx.Stmt:
    for tag, factor in factors.items():
        try:
            if factor == 1:
                context.did("remap", f"blocks along {tag}", "requested", "they stay apart")
                continue
            if why := context.obstacle(launch):
                raise why
            kernel = read_kernel(func, launch)
            require_independent_blocks(kernel)
            launch = _applied(func, kernel, MergePlan(tag, factor, "it was requested"), context).root.stmt
        except Refusal as why:
            fix = "Use a smaller factor" if why.code == "no-room" else "Drop the request, or its cause"
            words = f"coarsen({tag}, {factor}) in {context.name}: {why.message}. {fix}."
            raise MemaccessError(words) from None
    return launch


def _unasked(func: tirx.PrimFunc, kernel: Kernel, context: Context) -> tirx.Stmt:
    tuned = context.choice.merge
    if tuned == 1:
        raise Refusal("tuned", "it measured faster without")
    if why := spills(kernel):
        raise why
    require_independent_blocks(kernel)
    merged, count = kernel, 1
    while count != tuned and (plan := _sharing_tiles(merged, context)):
        try:
            merged, count = _applied(func, merged, plan, context), count * plan.factor
        except Refusal:
            break
    if merged is not kernel:
        return merged.root.stmt
    plan = plan_for_streams(kernel, context.arch.device, tuned)
    while True:
        try:
            return _applied(func, kernel, plan, context).root.stmt
        except Refusal:
            if plan.factor == 2:
                raise
            plan = replace(plan, factor=plan.factor // 2)


def _sharing_tiles(kernel: Kernel, context: Context) -> MergePlan | None:
    """A merge of two blocks that stage the same tile, as neighbours in a matmul do."""
    savings = {}
    for axis in axes_for_tiles(kernel, context.arch.device):
        private = block_replicas(split_launch(kernel.root.stmt)[1], axis.expr, axis.expr * 2, 2).private
        savings[axis.name] = saved_reads(kernel, {s for s in kernel.allocations if s.root in private})
    tag = max(savings, key=savings.__getitem__, default=None)
    if tag is None or savings[tag] < _WORTH_SHARING:
        return None
    why = f"they share a tile, which saves {savings[tag]:.0%} of the reads of shared memory"
    return MergePlan(tag, 2, why)


def _applied(func: tirx.PrimFunc, kernel: Kernel, plan: MergePlan, context: Context) -> Kernel:
    """The merged kernel. Raises Refusal if its shared memory does not fit."""
    merged = read_kernel(func, _merged(kernel.root.stmt, plan))
    size = shared_bytes(merged)
    limit = shared_limit(merged, context.arch, context.get(Pipelined).any_loop)
    if size > limit:
        needed = f"{size} bytes" if size < math.inf else "a symbolic amount"
        raise Refusal("no-room", f"merged, a block needs {needed} of shared memory, and may use {limit}")
    when = f" in a grid of {plan.least} or more" if plan.least else ""
    context.did("remap", f"blocks along {plan.tag}", "merged", f"{plan.factor} become one{when}: {plan.why}")
    return merged


def _merged(launch: tirx.Stmt, plan: MergePlan) -> tirx.Stmt:
    """Builds the merged launch. A partial last block runs its share in turn, as do all in a small grid."""
    axes, body = split_launch(launch)
    old, extent = axes[plan.tag]
    var = twin(old)
    factor = plan.factor
    analyzer = tvm.sym.Analyzer()
    grid = analyzer.simplify((extent - 1) // factor + 1)
    extent = extent.astype(old.ty.dtype)
    stmt = block_replicas(body, old, var * factor, factor).interleaved()
    if plan.least or not analyzer.can_prove(extent % factor == 0):
        first, count = var * factor, extent - var * factor
        is_full = var < extent // factor
        if plan.least:
            is_small = extent < plan.least
            first = tirx.Select(is_small, var, first)
            count = tirx.Select(is_small, tirx.const(1, var.ty.dtype), count)
            is_full = tirx.And(extent >= plan.least, is_full)
            grid = tirx.Select(is_small, extent, grid)
        count = extent % factor if isinstance(extent, tirx.IntImm) else count
        turn = ir.Var("block", old.ty)
        in_turn = serial(turn, count, renewed(substitute(body, {old: first + turn})))
        stmt = tirx.IfThenElse(is_full, stmt, in_turn)
    return build_launch(axes | {plan.tag: (var, grid)}, stmt)
