"""Plans cross-thread reductions with at most one block barrier, in stock TVM's order of operations."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Launch, Loop, Scope, Step, walk
from ...analysis.terms import Symbol, Term, flat_index
from ...core.arch import WARP_SIZE
from ...core.decisions import Refusal
from ...ir.foreign_calls import ALLREDUCE
from ...ir.nodes import name_of
from .shuffles_plan import is_shuffled

_MAX_LOADS = 32  # of partial results, by each thread
_FEW_WARPS = 8  # Up to this many partial results are read whole, by a vector load or two, and not shuffled.


@dataclass(frozen=True)
class Reduction:
    """A call of tvm_thread_allreduce. The threads that differ only along `axes` are a *team*."""

    step: Step
    combiner: Any
    values: list[ir.Expr]
    results: list[ir.Expr]
    axes: tuple[Symbol, ...]


@dataclass(frozen=True)
class ReductionPlan:
    """Combines a team's values within each warp if `warps_first`, and then through shared memory.

    `lanes` lanes, `stride` apart, each combine a share of the values there, and then their own results.

    Attributes:
        member: A thread's place in its team, of `size`.
        team: Its team's place among the block's `teams`.
        shared: How many values a team passes through shared memory; 0 if it lies within a warp.
        alternates: The loop whose iterations use two buffers in turn, which saves a second barrier.
    """

    reduction: Reduction
    member: Term
    size: int
    team: Term
    teams: int
    warps_first: bool
    shared: int
    lanes: int
    stride: int
    alternates: Loop | None

    @property
    def steps(self) -> list[int]:
        """For each step of the tree in turn, the bit in which the members that it combines differ."""
        bits = [1 << bit for bit in reversed(range((self.size - 1).bit_length()))]
        return sorted(bits, key=lambda bit: bit >= WARP_SIZE) if self.warps_first else bits


def operands_of(call: ir.Call, combiner: Any) -> tuple[list[ir.Expr], list[ir.Expr]]:
    """The values that a thread brings to a reduction, and the places of its results."""
    args = list(call.args)
    count = int(args[0])
    wanted = args[count + 1]
    pairs = zip(args[1 : count + 1], combiner.identity_element, strict=True)
    always = isinstance(wanted, tirx.IntImm) and wanted.value
    values = [value if always else tirx.Select(wanted, value, identity) for value, identity in pairs]
    return values, args[count + 2 : 2 * count + 2]


def reductions_in(kernel: Kernel) -> list[Reduction]:
    found = []
    for step in walk([kernel.root]):
        if isinstance(step, Step) and name_of(getattr(step.stmt, "value", None)) == ALLREDUCE:
            scopes = [n.stmt for n in step.ancestors if getattr(n.stmt, "attr_key", "") == "reduce_scope"]
            combiner = scopes[-1].node
            values, results = operands_of(step.stmt.value, combiner)
            named = list(step.stmt.value.args)[2 * len(values) + 2 :]
            axes = tuple(a for a in kernel.launch.threads if a.hi and any(v.same_as(a.expr) for v in named))
            found.append(Reduction(step, combiner, values, results, axes))
    return found


def same_in_team(launch: Launch, axes: tuple[Symbol, ...], *values: Term) -> bool:
    return all(s.uniform or (s in launch.threads and s not in axes) for v in values for s in v.symbols)


def _flat(axes: list[Symbol]) -> tuple[Term, int]:
    return flat_index(reversed(axes)), math.prod(axis.count for axis in axes)


def plan_reduction(kernel: Kernel, reduction: Reduction, spare_bytes: int) -> ReductionPlan:
    launch = kernel.launch
    step, axes = reduction.step, reduction.axes
    dtypes = [value.ty.dtype for value in reduction.values]
    in_registers = (type(r) is ir.TensorLoad and r.source.scope() == "local" for r in reduction.results)
    if not axes or not all(in_registers) or not all(is_shuffled(d) or d == "bool" for d in dtypes):
        raise Refusal("not-plain", "it is not a reduction of numbers into registers, along threads")
    member, size = _flat(list(axes))
    team, teams = _flat([axis for axis in launch.threads if axis not in axes])
    first = launch.threads.index(axes[0])
    stride = math.prod(axis.count for axis in launch.threads[:first])
    adjacent = 1
    for axis in launch.threads[first:]:
        if axis.hi and axis not in axes:
            break
        adjacent *= axis.count
    lanes = math.gcd(adjacent, WARP_SIZE // stride) if WARP_SIZE % stride == 0 else 1
    needed = Scope.WARP if lanes == size else Scope.BLOCK
    if step.control < needed and not same_in_team(launch, axes, *step.guards):
        raise Refusal("divergent", "the threads that it combines are not sure to reach it together")
    stock_shuffles = stride == 1 and adjacent == size and all(d.bits >= 32 or d == "float16" for d in dtypes)
    if stock_shuffles and lanes < size == launch.size < WARP_SIZE:
        raise Refusal("unprofitable", "stock TVM's form needs no barrier")
    warps_first = stock_shuffles and lanes == WARP_SIZE < size
    shared = size // WARP_SIZE if warps_first else 0 if lanes == size else size
    if warps_first:
        lanes = 1 if shared <= _FEW_WARPS else math.gcd(shared, WARP_SIZE)
    if shared > lanes * _MAX_LOADS:
        words = f"each thread would read {shared // lanes} values. Reduce over 32n threads"
        raise Refusal("unprofitable", words)
    loop = next((loop for loop in reversed(step.loops) if loop.trips.hi > 1), None)
    fits = 2 * shared * teams * sum(dtype.itemsize for dtype in dtypes) <= spare_bytes
    alternates = loop if loop and shared and fits and loop.counter.expr is not None else None
    return ReductionPlan(reduction, member, size, team, teams, warps_first, shared, lanes, stride, alternates)
