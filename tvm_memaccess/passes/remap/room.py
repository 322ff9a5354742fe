"""Counts how much shared memory a kernel has, and how much it may have."""

import math

from ...analysis.kernel import SHARED_ALIGNMENT, Kernel, aligned_size
from ...core.arch import Arch
from ...core.decisions import Refusal
from ..warp.reductions_plan import plan_reduction, reductions_in


def shared_bytes(kernel: Kernel) -> float:
    """The bytes of the kernel's shared buffers, and the most that its cross-thread reductions may add."""
    shared = [storage for storage in kernel.allocations if storage.shared]
    total = sum(aligned_size(kernel.sizes[s]) if s in kernel.sizes else math.inf for s in shared)
    for reduction in reductions_in(kernel):
        try:
            plan = plan_reduction(kernel, reduction, 0)
            count = plan.shared * plan.teams
        except Refusal:
            count = kernel.launch.size
        if count:
            total += sum(2 * count * value.ty.dtype.itemsize + SHARED_ALIGNMENT for value in reduction.values)
    return total


def shared_limit(kernel: Kernel, arch: Arch, pipelined: bool) -> int:
    """The kernel's limit. Only dynamic shared memory, as a pipeline's becomes, may exceed the static one."""
    scopes = {storage.scope for storage in kernel.allocations if storage.shared}
    is_dynamic = scopes == {"shared.dyn"} and not reductions_in(kernel)
    return arch.opt_in_shared if pipelined or is_dynamic else arch.static_shared
