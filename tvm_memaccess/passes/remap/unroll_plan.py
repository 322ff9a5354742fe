"""Chooses the loops to unroll, so that `batch` finds several iterations' accesses side by side."""

import math
from dataclasses import dataclass

from tvm import ir, tirx

from ...analysis.estimates.occupancy import blocks_per_sm
from ...analysis.kernel import Access, Barrier, Branch, Kernel, Loop, Node, Step, base_alignment, walk
from ...analysis.terms import Symbol, Term, conjuncts, slack, substitute, term
from ...analysis.values import is_expressible
from ...core.arch import MAX_ACCESS_BYTES, Arch
from ...ir.nodes import nodes_in
from .batch_plan import HELD_BYTES, REGISTER_BYTES
from .independence import is_arithmetic
from .movable import is_joinable, movable

_MOST_STEPS = 256  # in an unrolled body
_SYMBOLIC_DEPTH = 8  # A symbolic loop may be short, and then skips most of a deeper batch.
_BUSY_DEPTH = 16  # where the SMs are full of threads


@dataclass(frozen=True)
class UnrollPlan:
    """Unrolls `depth` iterations at a time, which may be all.

    Attributes:
        joins: Its accesses can be joined, or its stores to one element become one. That is worth a second
            copy of the loop for a last batch.
        tests: Bounds tests that would keep adjacent accesses apart. They are made once for all `depth`
            iterations and the loops inside them, and the loop runs as it was where any fails.
    """

    loop: Loop
    depth: int
    joins: bool
    tests: tuple[Branch, ...] = ()

    @property
    def is_whole(self) -> bool:
        return self.depth == self.loop.constant_trips


def _inner(node: Node, loop: Loop) -> tuple[Loop, ...]:
    return node.loops[node.loops.index(loop) + 1 :]


def _moves_with(access: Access, loop: Loop) -> bool:
    return any(loop.counter in symbol.loops for symbol in access.pattern.address.symbols)


def _joins(access: Access, counter: Symbol, arch: Arch) -> bool:
    """Whether the access and its next iteration may be parts of an aligned vector."""
    address, width = access.pattern.address, access.pattern.width
    rest = address - term(counter) * width
    # What is loaded for an index may be the same in each iteration. `batch_plan` finds out.
    aligned = math.gcd((rest - rest.const).divisor, base_alignment([access]), MAX_ACCESS_BYTES) > width
    return counter not in rest.symbols and aligned and is_joinable(access, arch)


def _is_simple(loop: Loop) -> bool:
    """Whether a thread runs the loop on its own, and does not stage data for others in it to read."""
    if not isinstance(loop.stmt, tirx.For) or any(isinstance(node, Barrier) for node in walk(loop.body)):
        return False
    shared = {access.writes for access in loop.accesses if access.storage.shared}
    return len(shared) < 2 and all(map(is_arithmetic, nodes_in(loop.stmt, ir.Call)))


def plan_unrolling(kernel: Kernel, arch: Arch) -> list[UnrollPlan]:
    plain = list(movable(kernel))
    plans: dict[Loop, UnrollPlan] = {}
    loops = [node for node in walk([kernel.root]) if isinstance(node, Loop) and node.trips.hi > 1]
    for loop in reversed(loops):  # Inner ones come first.
        own = [access for access in plain if loop in access.step.loops and _moves_with(access, loop)]
        if own and (plan := _plan(kernel, loop, own, plans, arch)):
            plans[loop] = plan
    return list(plans.values())


def _plan(
    kernel: Kernel, loop: Loop, own: list[Access], plans: dict[Loop, UnrollPlan], arch: Arch
) -> UnrollPlan | None:
    nested = [node for node in walk(loop.body) if isinstance(node, Loop) and node.trips.hi > 1]
    partial = {inner for inner, plan in plans.items() if not plan.is_whole or plan.tests}
    if any(inner.constant_trips is None or inner in partial for inner in nested):
        return None

    def repeats(node: Node) -> float:
        return math.prod(inner.trips.hi for inner in _inner(node, loop))

    joined = [access for access in own if _joins(access, loop.counter, arch)]
    loads = {(access.storage, access.pattern.address): access for access in own if not access.writes}.values()
    if not (joined or loads) or not _is_simple(loop):
        return None
    size = 0.0
    for access in loads:
        inner = [n for n in _inner(access.step, loop) if _moves_with(access, n)]
        packed = access in joined or any(_joins(access, n.counter, arch) for n in inner)
        width = access.pattern.width if packed else max(access.pattern.width, REGISTER_BYTES)
        size += width * math.prod(n.trips.hi for n in inner)
    steps = sum(repeats(node) for node in walk(loop.body) if isinstance(node, Step) and not node.owner)
    most = min(HELD_BYTES / max(size, 1), _MOST_STEPS / max(steps, 1))
    trips = loop.constant_trips
    if trips and trips <= most:
        depth = trips
    else:
        device = arch.device
        threads = blocks_per_sm(kernel.launch, device) * kernel.launch.size
        is_busy = kernel.launch.blocks and 2 * threads > device.threads_per_sm  # A symbolic grid may be tiny.
        usual = _SYMBOLIC_DEPTH if not trips else _BUSY_DEPTH if is_busy else HELD_BYTES // REGISTER_BYTES
        vector = max((MAX_ACCESS_BYTES // access.pattern.width for access in joined), default=1)
        depth = 1 << int(math.log2(max(min(most, usual * vector), 1)))
    if depth == 1:
        return None
    stages = any(access.storage.shared and access.writes for access in loop.accesses)
    around = dict.fromkeys(node for access in joined for node in access.step.ancestors)
    branches = [node for node in around if isinstance(node, Branch) and loop in node.loops]
    bounds = (branch for branch in branches if loop.counter in branch.condition.symbols)
    tests = () if stages else tuple(b for b in bounds if least_margins(b, loop, Term(), 2) is not None)
    stores = (access for access in loop.accesses if access.writes and access.storage.is_global)
    accumulates = any(loop.counter not in store.pattern.address.symbols for store in stores)
    return UnrollPlan(loop, depth, bool(joined or accumulates) and not stages, tests)


def is_all_or_none(plan: UnrollPlan) -> bool:
    """Whether a thread passes the plan's one test in every iteration or in none."""
    if not plan.is_whole or len(plan.tests) != 1 or _inner(plan.tests[0], plan.loop):
        return False
    margins = [slack(part) for part in conjuncts(plan.tests[0].condition)]
    if len(margins) > 1 or margins[0] is None:
        return False
    first, last = (substitute(margins[0], {plan.loop.counter: Term(i)}) for i in (0, plan.depth - 1))
    step = (first - first.const).divisor
    return bool(step) and first.const // step == last.const // step


def least_margins(branch: Branch, loop: Loop, first: Term, depth: int) -> list[Term] | None:
    """Terms that are all at least 0 only if the branch is taken in `depth` iterations from `first`.

    None if that cannot be said before the loop.
    """
    ends = {inner.counter: (Term(), inner.trips - 1) for inner in _inner(branch, loop)}
    ends[loop.counter] = first, first + (depth - 1)
    margins = []
    for margin in map(slack, conjuncts(branch.condition)):
        if margin is None or not is_expressible(margin):
            return None
        if ends.keys() & set(margin.where(lambda atom: atom not in ends).symbols):
            return None
        worst = {s: hi if margin.parts[s] < 0 else lo for s, (lo, hi) in ends.items() if s in margin.parts}
        margins.append(substitute(margin, worst))
    return margins
