"""Gives a walk more threads where its result is exact in any order, and else more bytes in flight."""

from tvm import ir, tirx

from ...analysis.kernel import Kernel
from ...analysis.reader import read_kernel
from ...core.decisions import Refusal
from ...ir.build import sequence
from ..context import Context
from ..fold.proof import cooperates
from ..remap.on_host import chosen_on_host
from ..remap.scope import has_requests, is_automatic
from ..rewrite import map_launches
from .detach import detached, plan_detaching
from .feed import fed_walk
from .feed_plan import plan_feed
from .split import split_walk
from .split_plan import plan_split
from .walk import Walk, longest_walk

_IDLE = 0.25  # of the threads that the GPU holds, below which a kernel is far from a copy's speed


def spread_walks(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def change(launch: tirx.AttrStmt) -> tirx.Stmt:
        if context.obstacle(launch) or has_requests(launch, context):
            return launch
        kernel = context.read(func, launch)
        found = None if _has_tiles(kernel) else longest_walk(kernel)
        if not found:
            return launch
        return _spread_apart(func, found, context) if cooperates(kernel) else _spread(found, context)

    return map_launches(func, change) if is_automatic(context) else func


def _has_tiles(kernel: Kernel) -> bool:
    return any(storage.scope != "local" for storage in kernel.allocations)


def _spread_apart(func: tirx.PrimFunc, found: Walk, context: Context) -> tirx.Stmt:
    launch = found.kernel.root.stmt
    subject = f"loop {found.loop.counter.name}"
    try:
        plan = plan_detaching(found, context.arch)
    except Refusal as why:
        context.declined("remap", subject, Refusal(why.code, f"not detached: {why.message}"))
        return launch
    parts = detached(plan)
    alone = longest_walk(read_kernel(func, parts.walking))
    if alone is None or (walking := _spread(alone, context)).same_as(parts.walking):
        return launch
    words = "it gets a kernel of its own, which hands its results on in a workspace"
    context.did("remap", subject, "detached", words + _when(plan.conditions))
    return chosen_on_host(plan.conditions, sequence([*parts.workspaces, walking, parts.rest]), launch)


def _spread(found: Walk, context: Context) -> tirx.Stmt:
    launch = found.kernel.root.stmt
    subject = f"loop {found.loop.counter.name}"
    try:
        split = plan_split(found, context.arch)
    except Refusal as why:
        context.declined("remap", subject, _with_advice(why, found, context))
    else:
        words = f"its result is exact in any order, so {split.parts} threads share it"
        context.did("remap", subject, "split", words + _when(split.conditions))
        return chosen_on_host(split.conditions, split_walk(split), launch)
    try:
        if not context.options.pipelines or context.choice.stages == 1:
            raise Refusal("switched-off", "pipelines are off")
        feed = plan_feed(found, context.arch)
    except Refusal as why:
        context.declined("remap", subject, Refusal(why.code, f"not staged: {why.message}"))
        return launch
    words = f"each warp gets a block, and stages {feed.depth} steps at a time through shared memory"
    context.did("remap", subject, "fed", words + _when(feed.conditions))
    return chosen_on_host(feed.conditions, fed_walk(feed), launch)


def _with_advice(why: Refusal, found: Walk, context: Context) -> Refusal:
    words = f"not split: {why.message}"
    device = context.arch.device
    share = found.threads / (device.sm_count * device.threads_per_sm)
    if why.code == "fixed-order" and found.kernel.launch.blocks and share < _IDLE:
        words += (
            f". That order leaves it {found.threads} threads, {share:.1%} of what the GPU holds. Left "
            f"unscheduled, the sum could be split among all {device.sm_count} SMs by ma.compile"
        )
    return Refusal(why.code, words)


def _when(conditions: tuple[ir.Expr, ...]) -> str:
    return ", in calls with few, long walks" if conditions else ""
