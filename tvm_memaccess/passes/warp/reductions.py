"""Lowers cross-thread reductions. It writes no barrier: `place_barriers` finds the one that is needed."""

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Node, Scope
from ...analysis.terms import Term, apply, term
from ...analysis.values import to_expr
from ...core.arch import WARP_SIZE
from ...core.decisions import Refusal
from ...ir.build import new_buffer, sequence, shuffle, stores_at, substitute, when
from ...ir.foreign_calls import ALLREDUCE
from ...ir.nodes import calls_in
from ..context import Context
from ..rewrite import rebuild, replace_kernel, warp_mask
from .reductions_plan import ReductionPlan, plan_reduction, reductions_in


def reductions(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not context.options.barriers or not calls_in(func.body, ALLREDUCE):
        return func
    for kernel in context.kernels(func):
        found = reductions_in(kernel)
        spare = context.arch.static_shared - sum(n for storage, n in kernel.sizes.items() if storage.shared)
        try:  # All or none, since TVM's own lowering moves the buffers that they may have in common.
            plans = [plan_reduction(kernel, reduction, spare // len(found)) for reduction in found]
        except Refusal as refusal:
            context.declined("reduction", "the kernel's reductions", refusal)
            continue
        bodies: dict[Node, list[tirx.Stmt]] = {}
        for plan in plans:
            how = "shuffles and one exchange through shared memory" if plan.shared else "shuffles alone"
            name = plan.reduction.results[0].source.name
            context.did("reduction", name, "reduced", f"{how} combine {plan.size} threads")
            bodies[plan.reduction.step] = _Writer(kernel, plan).statements()
        if bodies:
            func = replace_kernel(func, kernel, rebuild([kernel.root], lambda n, stmt: bodies.get(n, [stmt])))  # noqa: B023
    return func


class _Writer:
    """Writes one reduction. Each list has an entry for each of the values that are reduced together."""

    def __init__(self, kernel: Kernel, plan: ReductionPlan) -> None:
        self.launch = kernel.launch
        self.plan, self.reduction = plan, plan.reduction
        self.lane = apply("mod", self.launch.thread, Term(WARP_SIZE))
        self.stmts: list[tirx.Stmt] = []
        self.own = self._allocate("partial", max(plan.shared // plan.lanes, 1))
        self.other = self._allocate("other", 1) if plan.warps_first or plan.lanes > 1 else []

    def statements(self) -> list[tirx.Stmt]:
        plan = self.plan
        self.stmts += stores_at(self.own, 0, self.reduction.values)
        if plan.warps_first:
            self._shuffle_down(WARP_SIZE)
        if plan.shared:
            self._through_shared()
        totals = _loads(self.own, 0)
        if plan.lanes > 1:
            self._shuffle_down(plan.lanes)
            first = to_expr(apply("mod", self.lane, Term(plan.stride)))
            totals = [shuffle(self._mask(plan.lanes), x, first, plan.lanes * plan.stride) for x in totals]
        pairs = zip(self.reduction.results, totals, strict=True)
        return self.stmts + [tirx.BufferStore(to.source, total, to.indices) for to, total in pairs]

    def _allocate(self, name: str, size: int, scope: str = "local") -> list[ir.Var]:
        buffers = [new_buffer(name, size, value.ty.dtype, scope) for value in self.reduction.values]
        self.stmts += map(tirx.AllocBuffer, buffers)
        return buffers

    def _combine(self, slot: int, others: list[ir.Expr]) -> None:
        combiner = self.reduction.combiner
        operands = dict(zip([*combiner.lhs, *combiner.rhs], [*_loads(self.own, slot), *others], strict=True))
        results = [substitute(result, operands) for result in combiner.result]
        if len(results) > 1:  # Each may depend on the old value of another.
            held = self._allocate("combined", 1)
            self.stmts += stores_at(held, 0, results)
            results = _loads(held, 0)
        self.stmts += stores_at(self.own, slot, results)

    def _mask(self, lanes: int) -> ir.Expr:
        if self.reduction.step.control >= Scope.WARP:
            return warp_mask(self.launch)
        stride = self.plan.stride
        first = self.lane - apply("mod", apply("div", self.lane, Term(stride)), Term(lanes)) * stride
        mask = tirx.const(sum(1 << i * stride for i in range(lanes)), "uint32")
        return mask << to_expr(first).astype("uint32")

    def _shuffle_down(self, lanes: int) -> None:
        """Combines the values of `lanes` lanes by shuffles. The first lane gets the result."""
        stride = self.plan.stride
        mask = self._mask(lanes)
        for bit in reversed(range(lanes.bit_length() - 1)):
            received = [shuffle(mask, x, stride << bit, lanes * stride, "down") for x in _loads(self.own, 0)]
            self.stmts += stores_at(self.other, 0, received)
            self._combine(0, _loads(self.other, 0))

    def _through_shared(self) -> None:
        plan = self.plan
        size = plan.shared * plan.teams
        # Neighbouring lanes use neighbouring elements, whichever axis is reduced.
        step, start = (1, plan.team * plan.shared) if plan.stride == 1 else (plan.teams, plan.team)
        if plan.alternates:
            start += apply("mod", term(plan.alternates.counter), Term(2)) * size
        shared = self._allocate("partials", size * (2 if plan.alternates else 1), "shared")
        place = start + apply("div", plan.member, Term(plan.size // plan.shared)) * step
        store = sequence(stores_at(shared, to_expr(place), _loads(self.own, 0)))
        self.stmts.append(when(to_expr(self.lane).equal(0), store) if plan.warps_first else store)

        share = start + apply("mod", plan.member, Term(plan.lanes)) * step
        count = plan.shared // plan.lanes
        for slot in range(count):
            self.stmts += stores_at(self.own, slot, _loads(shared, to_expr(share + slot * plan.lanes * step)))
        for bit in reversed(range((count - 1).bit_length())):
            for slot in range(min(1 << bit, count - (1 << bit))):
                self._combine(slot, _loads(self.own, slot + (1 << bit)))


def _loads(buffers: list[ir.Var], index: ir.Expr | int) -> list[ir.Expr]:
    return [buffer[index] for buffer in buffers]
