"""Marks each kernel that the analysis cannot see through. The passes go on with the other kernels."""

from tvm import ir, tirx

from ..core.decisions import Refusal
from ..ir.build import with_body, without_attributes
from ..ir.foreign_calls import ALLREDUCE
from ..ir.nodes import calls_in, kernels_in
from .context import NO_NEW_BARRIERS, OBSTACLE, Context
from .default_style.scopes import keep_as_written
from .rewrite import map_launches
from .sync.barriers_plan import unordered_global_exchange

_BUDGET = 50_000  # shared buffers times accesses, since the rewrite of each buffer reads the kernel again


def check_eligibility(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    launches = kernels_in(func.body)

    def mark(launch: tirx.AttrStmt) -> tirx.Stmt:
        if context.obstacle(launch) or not (why := _obstacle_in(func, launch, context)):
            return launch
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
    return map_launches(func, lambda k: without_attributes(k, OBSTACLE) if context.obstacle(k) else k)


def _obstacle_in(func: tirx.PrimFunc, launch: tirx.AttrStmt, context: Context) -> Refusal | None:
    try:
        kernel = context.read(func, launch)
    except Refusal as refusal:
        return refusal
    found = [Refusal(code, cause) for code, cause in kernel.obstacles.items()]
    for why in (why for why in found if why.code in NO_NEW_BARRIERS):
        return why
    has_barriers = any(a.storage.shared for a in kernel.accesses) or calls_in(launch, ALLREDUCE)
    if has_barriers and (hazard := unordered_global_exchange(kernel)):
        return Refusal("global-exchange", f'{hazard}, with no T.tvm_storage_sync("shared") to order it')
    if sum(storage.shared for storage in kernel.allocations) * len(kernel.accesses) > _BUDGET:
        return Refusal("budget", f"its shared buffers times its accesses exceed the budget of {_BUDGET}")
    return found[-1] if found else None
