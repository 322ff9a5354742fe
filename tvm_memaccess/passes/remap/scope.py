"""Decides which kernels are remapped without a request."""

from tvm import tirx

from ...analysis.estimates.occupancy import register_limit
from ...analysis.kernel import Kernel
from ...core.decisions import Refusal
from ...ir.nodes import attributes_in, nodes_in
from ...ir.requests import COARSEN, FOLD
from ..context import Context
from ..pipeline.pipelines import PipelineRequests


def switched_off(context: Context) -> Refusal | None:
    if context.options.safe:
        return Refusal("safe-mode", "safe mode keeps the schedule's threads and accesses as they are")
    return None if context.options.remap else Refusal("switched-off", "Options(remap=False)")


def is_automatic(context: Context) -> bool:
    """Whether to remap without a request. A rule's kernels are not, since it has placed their work."""
    return not (context.by_a_rule or switched_off(context))


def has_requests(launch: tirx.Stmt, context: Context) -> bool:
    """Whether `ma.coarsen`, `ma.fold` or `ma.pipeline` names one of the kernel's loops."""
    pipelined = context.get(PipelineRequests)
    is_pipelined = any(loop.loop_var in pipelined for loop in nodes_in(launch, tirx.For))
    return is_pipelined or bool(attributes_in(launch, COARSEN) or attributes_in(launch, FOLD))


def spills(kernel: Kernel) -> Refusal | None:
    """Refuses a kernel that spills. Local memory decides its time, and padding would take L1 cache away."""
    for storage, size in kernel.sizes.items():
        if storage.scope == "local" and size >= 2 * register_limit(kernel):
            return Refusal("unprofitable", f"{storage.name} is at least twice what a thread's registers hold")
    return None


def remappable(func: tirx.PrimFunc, context: Context) -> list[Kernel]:
    return [k for k in context.kernels(func) if not spills(k)] if is_automatic(context) else []
