"""How much shared memory a kernel has, and how much it may have."""

from __future__ import annotations

from ...analysis.kernel import Kernel
from ...core.arch import Arch
from ...core.decisions import Refusal
from ..warp.reductions_plan import plan_reduction, reductions_in

_GRANULE = 128


def shared_bytes(kernel: Kernel) -> float:
    """Its buffers, and the most that its cross-thread reductions may add."""
    sizes = (kernel.sizes.get(storage, float("inf")) for storage in kernel.allocations if storage.shared)
    total = sum(size + -size % _GRANULE if size < float("inf") else size for size in sizes)
    for reduction in reductions_in(kernel):
        try:
            plan = plan_reduction(kernel, reduction, 0)
            count = plan.shared * plan.teams
        except Refusal:
            count = kernel.launch.size
        total += sum(2 * count * value.ty.dtype.itemsize + _GRANULE for value in reduction.values) * bool(
            count
        )
    return total


def shared_limit(kernel: Kernel, arch: Arch, pipelined: bool) -> int:
    """Only dynamic shared memory may exceed the static limit. A pipelined function's is made dynamic."""
    scopes = {storage.scope for storage in kernel.allocations if storage.shared}
    is_dynamic = scopes == {"shared.dyn"} and not reductions_in(kernel)
    return arch.opt_in_shared if pipelined or is_dynamic else arch.static_shared
