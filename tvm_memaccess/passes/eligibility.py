"""Marks each kernel that the analysis cannot see through. The passes go on with the other kernels."""

import contextlib

from tvm import ir, tirx

from ..analysis.kernel import Kernel, walk
from ..analysis.reader import BY_HAND_SCOPES, read_kernel
from ..analysis.waits import owned_by, stretches
from ..core.decisions import Refusal
from ..ir import ops
from ..ir.build import mapped, with_body, without_attributes
from ..ir.foreign_calls import ALLREDUCE
from ..ir.nodes import attributes_in, calls_in, kernels_in, name_of
from .context import NO_NEW_BARRIERS, OBSTACLE, Context
from .default_style.scopes import keep_as_written
from .rewrite import map_launches
from .sync.barriers_plan import plan_barriers, unordered_global_exchange
from .sync.by_hand import set_apart
from .sync.jumps import require_no_wait_for_the_returned, returns, without_jumps

_BUDGET = 50_000  # shared buffers times accesses, since the rewrite of each buffer reads the kernel again
_SPINS = "a while loop may wait for another thread"


def check_eligibility(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    launches = kernels_in(func.body)

    def mark(launch: tirx.AttrStmt) -> tirx.Stmt:
        if context.obstacle(launch) or not (why := _obstacle_in(func, launch, context)):
            _report_missing_barriers(func, launch, context)
            return launch
        with contextlib.suppress(Refusal):
            return _confined(func, launch, why, context)
        if why.code in NO_NEW_BARRIERS and context.by_a_rule:
            raise why
        if context.is_default_style:
            keep_as_written(func, why.message)
        subject = f"kernel {launches.index(launch) + 1} of {len(launches)}" if launches[1:] else "kernel"
        words = f"keeps stock TVM's barriers, buffers and loops: {why.message}"
        context.declined("compile", subject, Refusal(why.code, words))
        return with_body(launch, tirx.AttrStmt(why.code, OBSTACLE, ir.StringImm(why.message), launch.body))

    return func if context.untouched else map_launches(func, mark)


def drop_obstacles(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def drop(launch: tirx.AttrStmt) -> tirx.Stmt:
        unmarked = (tirx.Evaluate, lambda s: tirx.Evaluate(0) if name_of(s.value) == ops.BY_HAND else s)
        return without_attributes(mapped(launch, unmarked), OBSTACLE)

    return map_launches(func, drop)


def _confined(func: tirx.PrimFunc, launch: tirx.AttrStmt, why: Refusal, context: Context) -> tirx.Stmt:
    """The kernel in a form whose obstacles cost only what they touch. Raises Refusal if it has none."""
    has_scopes = any(attributes_in(launch, key) for key in BY_HAND_SCOPES)
    if context.by_a_rule or not context.options.barriers or has_scopes:
        raise why
    kernel = context.read(func, launch)
    if not kernel.obstacles.keys() & {"early-exit", "hand-synchronised"} and not kernel.spins:
        raise why
    if "early-exit" in kernel.obstacles:
        if returns(launch) and kernel.by_hand:
            raise why
        kernel = read_kernel(func, without_jumps(launch))
        if returns(launch):
            require_no_wait_for_the_returned(kernel)
    found = []
    if (cause := kernel.obstacles.get("hand-synchronised")) or _would_split_a_wait(kernel, context):
        found = stretches(kernel)
        kernel = read_kernel(func, set_apart(func, kernel, found, context))
    if _obstacle_in(func, kernel.root.stmt, context):
        raise why
    if found:
        names = ", ".join(sorted(storage.name for storage in owned_by(found))) or "a stretch"
        words = f"stays as it is, with your barriers and stock TVM's: {cause or _SPINS}"
        context.declined("compile", names, Refusal("set-apart", words))
    return kernel.root.stmt


def _would_split_a_wait(kernel: Kernel, context: Context) -> bool:
    """Whether a barrier would have to split a branch or a loop, between a wait and a signal.

    Any other barrier there is one that stock TVM has too, or one for a write after a write.
    """
    if not kernel.spins or kernel.obstacles.keys() & set(NO_NEW_BARRIERS):
        return False
    inside = set(walk(node for stretch in stretches(kernel) for node in stretch))
    added = plan_barriers(kernel, True, context.arch.device).added if inside else {}
    return any(node in inside and node.control < hazard.scope for node, hazard in added.items())


def _report_missing_barriers(func: tirx.PrimFunc, launch: tirx.AttrStmt, context: Context) -> None:
    """In the default style the barriers are the author's, so one that we have to add is news."""
    if context.is_default_style and not context.obstacle(launch) and not calls_in(launch, ALLREDUCE):
        for hazard in plan_barriers(context.read(func, launch), True, context.arch.device).added.values():
            words = f'no barrier of yours is proved to order this: {hazard}. tir_pipeline="tirx" adds none'
            context.declined("barrier", hazard.second.name, Refusal("missing", words))


def _obstacle_in(func: tirx.PrimFunc, launch: tirx.AttrStmt, context: Context) -> Refusal | None:
    try:
        kernel = context.read(func, launch)
    except Refusal as refusal:
        return refusal
    found = [Refusal(code, cause) for code, cause in kernel.obstacles.items()]
    if _would_split_a_wait(kernel, context):
        found.append(Refusal("hand-synchronised", _SPINS))
    for why in (why for why in found if why.code in NO_NEW_BARRIERS):
        return why
    has_barriers = any(a.storage.shared for a in kernel.accesses) or calls_in(launch, ALLREDUCE)
    if has_barriers and (hazard := unordered_global_exchange(kernel)):
        return Refusal("global-exchange", f'{hazard}, with no T.tvm_storage_sync("shared") to order it')
    if sum(storage.shared for storage in kernel.allocations) * len(kernel.accesses) > _BUDGET:
        return Refusal("budget", f"its shared buffers times its accesses exceed the budget of {_BUDGET}")
    return found[-1] if found else None
