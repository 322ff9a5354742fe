"""Plans `ma.warp_stage`: lanes load a run of a global buffer between them, and then read it by shuffles.

The lanes of a *group* hold `size` elements each. The element at `position` in the run lies in lane
`position // chunk % lanes`, so `chunk` is 1 if they are dealt out in turn and `size` if in blocks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...analysis.kernel import FENCE, Access, Branch, Kernel, Loop, Node, Scope, counters
from ...analysis.space import MAX_POINTS, Points, axes_of, common_part, domain_of
from ...analysis.terms import Term, apply, substitute, symbols_of
from ...analysis.values import is_expressible
from ...core.arch import WARP_SIZE
from ...core.decisions import Refusal
from .shuffles_plan import is_shuffled, register_budget, whole_warp_anchor

_ASSUMED_TRIPS = 1 << 20  # where a loop's length is symbolic, or longer


@dataclass(frozen=True)
class Read:
    """How one load gets its element from the group's registers.

    Attributes:
        anchor: The statement before which the whole warp shuffles.
        slots: The registers that may hold the element; each is a constant once loops are unrolled.
        own: The thread always holds it itself.
    """

    load: Access
    anchor: Node
    slots: tuple[Term, ...]
    own: bool


@dataclass(frozen=True)
class SharingPlan:
    """Before `anchor`, each group loads the elements `start + step * position`."""

    anchor: Node
    start: Term
    step: int
    lanes: int
    size: int
    chunk: int
    reads: tuple[Read, ...]

    @property
    def cost(self) -> tuple[float, ...]:
        loads = self.size * math.prod(min(loop.trips.hi, _ASSUMED_TRIPS) for loop in self.anchor.loops)
        return loads, sum(len(read.slots) for read in self.reads), self.size, -self.lanes, self.chunk


def plan_sharing(kernel: Kernel, loads: list[Access]) -> list[SharingPlan]:
    """One plan for all the loads of a buffer if that fits and loads no more, else one for each."""
    storage = loads[0].storage
    if not storage.is_global or not is_shuffled(loads[0].buffer.dtype):
        raise Refusal("not-plain", "it takes a global buffer of 8- to 64-bit numbers")
    if any(access.storage is FENCE for access in kernel.accesses):
        words = "the kernel has a fence or an ordered access, which no load may cross"
        raise Refusal("source-written", words)
    for write in (a for a in kernel.accesses if a.writes and kernel.may_alias(a.storage, storage)):
        cause = "writes it" if write.storage is storage else f"writes {write.name}, which may overlap it"
        fix = "Stage a buffer that it only reads" + ("" if kernel.noalias else ", and set tirx.noalias")
        raise Refusal("source-written", f"the kernel {cause}, so a copy in registers could be stale. {fix}")
    plans = [_best(kernel, [load]) for load in loads]
    if len(loads) == 1:
        return plans
    try:
        together = _best(kernel, loads)
    except Refusal:
        return plans
    return [together] if together.cost[0] <= sum(plan.cost[0] for plan in plans) else plans


def _best(kernel: Kernel, loads: list[Access]) -> SharingPlan:
    if any(isinstance(load.step.owner, Loop) for load in loads):
        raise Refusal("divergent", "a loop's condition reads it")
    anchors = [whole_warp_anchor(load) for load in loads]
    for load, anchor in zip(loads, anchors, strict=True):
        in_place = anchor is (load.step.owner or load.step) and load.elements.guards == load.step.guards
        if not (in_place or is_expressible(load.elements.address)):
            words = "its index depends on data that only some lanes load. Drop the condition"
            raise Refusal("divergent", words)
    paths = [[*anchor.ancestors, anchor] for anchor in anchors]
    common = [nodes[0] for nodes in zip(*paths, strict=False) if all(node is nodes[0] for node in nodes)]
    if not any(common[-1] is anchor for anchor in anchors) and not isinstance(common[-1], Branch):
        # The first of the statements that they lie in.
        common.append(min((path[len(common)] for path in paths), key=common[-1].children.index))
    places = [n for n in common if kernel.body in n.ancestors and n.control >= Scope.WARP]
    plans = [plan for place in places for plan in _plans(kernel, loads, anchors, place)]
    if not plans:
        raise Refusal(
            "too-large",
            f"what a warp reads of it is not a run that fits in {register_budget(kernel)} bytes a lane. "
            "Bind the loop along which it is contiguous to threadIdx.x, or stage it in shared memory",
        )
    return min(plans, key=lambda plan: plan.cost)


def index_of(load: Access) -> Term:
    return load.elements.address.exact_div(load.elements.width)


def _plans(kernel: Kernel, loads: list[Access], anchors: list[Node], place: Node) -> Iterator[SharingPlan]:
    launch = kernel.launch
    threads = set(launch.threads)
    inner = {loop for load in loads for loop in load.step.loops}.difference(place.loops)
    if any(loop.constant_trips is None for loop in inner):
        return
    static = {*counters(inner), *(load.element for load in loads if load.element)}
    outer = common_part([index_of(loads[0])], lambda s: s.uniform and not s.loops & static)
    offsets = [index_of(load) - outer for load in loads]
    domains = {s: domain_of(s, offsets) for s in symbols_of(offsets)}
    domains |= {s: range(s.count) for s in (*launch.threads, *symbols_of(offsets)) if s in threads | static}
    if not is_expressible(outer) or math.prod(map(len, domains.values())) > MAX_POINTS:
        return
    points = Points(domains)
    known = (threads | static).intersection(domains)
    active = [points.active([g for g in x.elements.guards if known.issuperset(g.symbols)]) for x in loads]
    if not all(mask.any() for mask in active):
        return
    firsts = {s: Term(domain.start) for s, domain in domains.items()}
    for lanes in (n for n in (32, 16, 8, 4, 2, 1) if launch.size % WARP_SIZE % n == 0):
        leader = axes_of(launch, apply("div", launch.thread, Term(lanes)) * lanes)
        base = substitute(offsets[0], firsts | leader)
        spans = [points.values(offset - base)[mask] for offset, mask in zip(offsets, active, strict=True)]
        low = int(min(span.min() for span in spans))
        step = int(np.gcd.reduce(np.concatenate(spans) - low)) or 1
        size = (int(max(span.max() for span in spans)) - low) // step // lanes + 1
        if size * loads[0].elements.width > register_budget(kernel) or not is_expressible(base):
            continue
        for chunk in {1, size}:
            reads = []
            for load, anchor, offset, mask in zip(loads, anchors, offsets, active, strict=True):
                position = apply("div", offset - base - low, Term(step))
                operation, divisor = ("div", lanes) if chunk < size else ("mod", size)
                slot = apply(operation, position, Term(divisor))
                guess = substitute(slot, {s: first for s, first in firsts.items() if s not in static})
                shifts = np.unique(points.values(slot - guess)[mask] % size).tolist()
                source = apply("div", position, Term(chunk)) - launch.thread
                own = not (points.values(source)[mask] % lanes).any()
                slots = tuple(apply("mod", guess + n, Term(size)) for n in shifts)
                reads.append(Read(load, anchor, slots, own))
            yield SharingPlan(place, outer + base + low, step, lanes, size, chunk, tuple(reads))
