"""Proves that a kernel's threads can be folded, and finds how they cooperate."""

from dataclasses import dataclass

from tvm import ir, tirx

from ...analysis.kernel import Access, Kernel, Scope, Step, walk
from ...analysis.terms import Symbol, Term, flat_index
from ...core.arch import ALL_LANES, WARP_SIZE
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.foreign_calls import ACTIVE_MASK, ALLREDUCE, label_of
from ...ir.nodes import always_calls, calls_in, constant, name_of, nodes_in
from ..remap.independence import is_arithmetic, require_independent_blocks, require_no_global_exchange
from ..warp.reductions_plan import ReductionPlan, plan_reduction, reductions_in

TVM_SHUFFLES = {"tirx.tvm_warp_shuffle": "lane"} | {
    f"tirx.tvm_warp_shuffle_{mode}": mode for mode in ("up", "down", "xor")
}
WARP_CALLS = (*TVM_SHUFFLES, ops.SHUFFLE, ops.REDUCE)


@dataclass(frozen=True)
class Teams:
    """The block's threads, in teams of neighbours. No reduction or shuffle joins two teams.

    Attributes:
        axes: The thread indices that vary within a team, the fastest first.
        others: Those that choose the team.
        steps: The statements with a reduction or a shuffle.
    """

    axes: tuple[Symbol, ...]
    others: tuple[Symbol, ...]
    reductions: tuple[ReductionPlan, ...]
    steps: tuple[Step, ...]

    @property
    def member(self) -> Term:
        return flat_index(reversed(self.axes))

    @property
    def size(self) -> int:
        return int(self.member.hi) + 1

    @property
    def count(self) -> int:
        return int(flat_index(self.others).hi) + 1


def cooperates(kernel: Kernel) -> bool:
    has_shared = any(storage.shared for storage in kernel.allocations)
    return has_shared or bool(calls_in(kernel.root.stmt, ALLREDUCE, *WARP_CALLS))


def teams_of(kernel: Kernel) -> Teams:
    threads = tuple(axis for axis in kernel.launch.threads if axis.hi)
    reductions = tuple(plan_reduction(kernel, reduction, 0) for reduction in reductions_in(kernel))
    steps = [node for node in walk([kernel.root]) if isinstance(node, Step) and not node.owner]
    shuffles = [step for step in steps if calls_in(step.stmt, *WARP_CALLS)]
    axes = reductions[0].reduction.axes if reductions and not shuffles else threads
    if any(plan.reduction.axes != axes for plan in reductions):
        raise Refusal("irregular", "its reductions and shuffles join different groups of threads")
    if axes != threads[: len(axes)]:
        raise Refusal("irregular", "the threads that a reduction joins are not neighbours")
    steps = [*(plan.reduction.step for plan in reductions), *shuffles]
    return Teams(axes, threads[len(axes) :], reductions, tuple(steps))


def require_foldable(kernel: Kernel, teams: Teams) -> None:
    """Raises unless threads meet only in plain shared buffers, in reductions and in whole warps' shuffles."""
    require_independent_blocks(kernel)
    require_no_global_exchange(kernel, with_writes=bool(kernel.barriers))
    known = {barrier.stmt.value for barrier in kernel.barriers}
    for plan in teams.reductions:
        step = plan.reduction.step
        known.add(step.stmt.value)
        scope = step.ancestors[-1]
        if getattr(scope.stmt, "attr_key", "") != "reduce_scope" or scope.children != [step]:
            raise Refusal("not-plain", "a reduce_scope holds more than its reduction")
        if any(value.ty.dtype.startswith("float8") for value in plan.reduction.values):
            raise Refusal("not-plain", "it reduces 8-bit floats")
    for step in teams.steps:
        for call in calls_in(step.stmt, *WARP_CALLS):
            _require_whole_warps(kernel, step, call)
            known.update([call, call.args[0]])
    for call in nodes_in(kernel.root.stmt, ir.Call):
        if call not in known and not is_arithmetic(call):
            raise Refusal("unknown-call", f"its threads work together in {label_of(call)}")
    for access in (access for access in kernel.accesses if not access.storage.is_global):
        _require_plain(kernel, access)


def _require_plain(kernel: Kernel, access: Access) -> None:
    storage = access.storage
    views = [buffer for buffer, viewed in kernel.storages.items() if viewed is storage]
    is_array = storage in kernel.sizes and (storage.shared or storage.scope == "local")
    if not is_array or access.marked or len(views) > 1:
        raise Refusal("not-plain", f"{storage.name} is not a directly indexed array of constant size")
    if storage.shared and access.writes and storage.root in set(nodes_in(access.node.indices, ir.Var)):
        raise Refusal("not-plain", f"a store to {storage.name} takes its index from {storage.name}")


def _require_whole_warps(kernel: Kernel, step: Step, call: ir.Call) -> None:
    mask = call.args[0]
    is_full = name_of(mask) == ACTIVE_MASK or (constant(mask) or 0) & ALL_LANES == ALL_LANES
    is_certain = always_calls(step.stmt, *WARP_CALLS)
    if not (is_full and is_certain) or step.control < Scope.WARP or kernel.launch.size % WARP_SIZE:
        raise Refusal("divergent", f"only some lanes of a warp may take part in {label_of(call)}")
    dtype = call.ty.dtype
    is_reduction = name_of(call) == ops.REDUCE
    width = call.args[2 if is_reduction else 3]
    is_plain = dtype.lanes == 1 and (dtype.bits >= 32 or (dtype == "float16" and not is_reduction))
    if not is_plain or constant(width) is None or not isinstance(step.stmt, tirx.BufferStore | tirx.Bind):
        raise Refusal("not-plain", f"{label_of(call)} does not give a wide scalar, with a constant width")
