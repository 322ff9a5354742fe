"""`ma.rules`: dlight rules for kernels that are bound by memory, and for matmuls.

Each writes its kernel afresh, since no schedule primitive gives a vector its scalar tail, or a branch on
alignment. So the schedule that it returns has an empty trace.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from ..compute.computation import Computation
from ..compute.plans import Plan, least_nanos, with_estimate
from ..core.arch import arch_of
from ..core.decisions import Refusal
from ..ir import ops
from ..ir.build import mapped, sequence, with_statements
from ..ir.nodes import STORAGE_SYNC, calls_in, element_type, name_of
from .accumulators import with_wide_sums, without_unit_reductions
from .elementwise import elementwise
from .gemv.kernel import gemv
from .inlining import expanded
from .matmul.kernel import matmul
from .pieces import Planner, first_plan, in_pieces
from .reading import read_computation
from .reduction.crossed import crossed
from .reduction.kernel import rows
from .scan.kernel import scan
from .split_k import split_k
from .transpose import transpose
from .window.kernel import window

Reader = Callable[[tirx.PrimFunc, Target], Computation]


class Rule(dlight.base.ScheduleRule):
    """Reads a function into a `Computation`, and replaces its body with the kernels that `plan` gives."""

    def __init__(self, read: Reader, plan: Planner) -> None:
        self.read = read
        self.plan = plan

    def __repr__(self) -> str:
        return f"<tvm_memaccess rule {self.plan.__name__}>"

    def apply(self, func: ir.BaseFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        if not isinstance(func, tirx.PrimFunc) or not arch_of(target).is_cuda:
            return None
        try:
            return s_tir.Schedule(self.rewritten(with_wide_sums(without_unit_reductions(func)), target))
        except Refusal:
            return None

    def rewritten(
        self, func: tirx.PrimFunc, target: Target, *, may_cluster: bool = False, may_use_rings: bool = False
    ) -> tirx.PrimFunc:
        """The function with the rule's kernels as its body. Raises Refusal if the rule does not apply.

        The flags are fields of `Computation` that need our passes.
        """
        computation = replace(self.read(func, target), may_cluster=may_cluster, may_use_rings=may_use_rings)
        plan = self.plan(computation)
        kernel = expanded(plan.write(), computation.routines)
        views = (tirx.DeclBuffer(view, data=buffer.data) for buffer, view in computation.views.items())
        return with_estimate(with_statements(func, [*views, kernel]), plan.nanos, least_nanos(computation))


def without_barriers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Drops the barriers that a rule writes for other pipelines. Our passes place fewer."""

    def kept(stmts: tirx.SeqStmt) -> tirx.Stmt:
        return sequence(s for s in stmts.seq if name_of(getattr(s, "value", None)) != STORAGE_SYNC)

    return mapped(func, (tirx.SeqStmt, kept))


def uses_tf32(func: tirx.PrimFunc) -> bool:
    by_mma = (element_type(call.args[0]) for call in calls_in(func.body, ops.MULTIPLY))
    by_wgmma = (ops.operands_of(ops.WGMMA, call.args).b_type for call in calls_in(func.body, ops.WGMMA))
    return "float32" in (*by_mma, *by_wgmma)


def _planners() -> list[Planner]:
    return [transpose, elementwise, scan, gemv, matmul, split_k, rows, window, crossed]


def general(computation: Computation) -> Plan:
    return in_pieces(computation, _planners())


def plan_of_one_rule(computation: Computation) -> Plan | None:
    """The plan of the first rule that takes the computation whole."""
    return first_plan(computation, _planners())


def rules() -> list[Rule]:
    """Rules for `dlight.ApplyDefaultSchedule`, to go before dlight's own. `ma.compile` uses them so.

    They take element-wise, broadcast and gathering kernels, transposes, scans, matmuls, windows and
    reductions along any axes, with whatever is fused around them. A last one takes any sequence of those.
    """

    @functools.lru_cache(1)
    def read_once(func: tirx.PrimFunc, target: Target) -> Computation | Refusal:
        try:
            return read_computation(func, target)
        except Refusal as refusal:
            return refusal

    def read(func: tirx.PrimFunc, target: Target) -> Computation:
        if isinstance(result := read_once(func, target), Refusal):
            raise result
        return result

    return [Rule(read, planner) for planner in (*_planners(), general)]
