"""Chooses the route of a pipeline's copies: cp.async, registers, or bulk copies."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ...analysis.kernel import Access, Branch, Kernel, Loop, base_alignment, walk
from ...analysis.space import MAX_POINTS, Points
from ...core.decisions import Refusal
from ...core.policy import Policy
from ...ir.nodes import global_loads_in
from .copy_plan import Copy, input_for, source_of
from .loop_plan import StagingPlan

_HELD_BYTES = 256  # in each thread's registers
_BULK_ALIGNMENT = 16
_MAX_BULK_BYTES = (1 << 20) - 1  # that an mbarrier can count


@dataclass(frozen=True)
class Rows:
    """One copy of the whole block, as `count` rows of `length` elements.

    They start where the first thread's first element lies, and the strides count elements.
    """

    count: int
    length: int
    to_stride: int
    from_stride: int


def routed(plan: StagingPlan, via: str | None) -> StagingPlan:
    """The plan with each copy on the route that was asked for. Raises Refusal if one cannot take it."""
    if via == "registers":
        asked = Refusal("requested", "that was asked for")
        copies = {
            node: [replace(copy, piece=None, obstacle=asked) if copy.piece else copy for copy in found]
            for node, found in plan.copies.items()
        }
        plan = replace(plan, copies=copies)
    for obstacle in (copy.obstacle for copy in plan.every_copy if copy.obstacle):
        if via in ("cp.async", "bulk"):
            raise Refusal(obstacle.code, f'{obstacle.message}. To prefetch it, pass via="registers"')
        if held_bytes(plan) > _HELD_BYTES:
            words = f"A thread's part is not sure to fit in {_HELD_BYTES} bytes of registers either"
            raise Refusal(obstacle.code, f"{obstacle.message}. {words}")
    return plan


def held_bytes(plan: StagingPlan) -> float:
    """The bytes that each thread carries through registers in one iteration."""
    total = 0.0
    for copy in (copy for copy in plan.every_copy if copy.obstacle):
        trips = math.prod(loop.constant_trips or math.inf for loop in inner_loops(plan, copy))
        total += sum(trips * x.ty.dtype.itemsize for x in global_loads_in(copy.value))
    return total


def inner_loops(plan: StagingPlan, copy: Copy) -> tuple[Loop, ...]:
    return copy.store.step.loops[len(plan.loop.loops) + 1 :]


def bulk_rows(kernel: Kernel, plan: StagingPlan) -> list[Rows]:
    """The rows of each copy. Raises Refusal unless one thread can issue them all as bulk copies."""
    if any(isinstance(node, Branch) for node in walk(plan.nests)):
        raise _not_bulk("a copy stands under a condition")
    sources = [access for copy in plan.every_copy for access in copy.inputs if access.storage.is_global]
    for write in (access for access in plan.loop.accesses if access.writes):
        if any(kernel.may_alias(write.storage, source.storage) for source in sources):
            raise _not_bulk(f"the loop writes {write.storage.name}, which bulk copies are not ordered with")
    if sum(tile.size for tile in plan.tiles) > _MAX_BULK_BYTES:
        raise _not_bulk("an mbarrier cannot count so many bytes")
    return [_rows(kernel, plan, copy) for copy in plan.every_copy]


def _not_bulk(cause: str) -> Refusal:
    return Refusal("not-bulk", f'{cause}. Pass via="cp.async"')


def _rows(kernel: Kernel, plan: StagingPlan, copy: Copy) -> Rows:
    name = copy.store.storage.name
    found = source_of(copy.value)
    no_hint = dict.fromkeys(("l2", "fraction", "rest", "cache"))
    if not (found and copy.piece) or replace(found[1], **no_hint) != Policy():
        raise _not_bulk(f"{name} is not a plain copy, or has a hint that a bulk copy cannot carry")
    load = input_for(kernel, plan.loop, copy, found[0])
    trips = {loop.counter: range(loop.constant_trips or MAX_POINTS + 1) for loop in inner_loops(plan, copy)}
    domains = kernel.launch.domains | trips
    if math.prod(map(len, domains.values())) > MAX_POINTS:
        raise _not_bulk(f"the number of copies to {name} is not a constant")
    points = Points(domains)
    width = copy.store.pattern.width

    def offsets(access: Access) -> np.ndarray:
        """Each point's address, less that of the first thread's first byte, which must be aligned."""
        address = access.pattern.address
        own = address.where(lambda atom: any(symbol in domains for symbol in atom.symbols))
        fixed = (s.uniform and not s.loops & domains.keys() for s in (address - own).symbols)
        if not (domains.keys() >= set(own.symbols) and all(fixed)):
            raise _not_bulk(f"the shape of what is copied to {name} is not the same each time")
        values = points.values(own).ravel()
        if math.gcd(base_alignment([access]), (address - own + int(values[0])).divisor) % _BULK_ALIGNMENT:
            raise _not_bulk(f"the copy to {name} may not start at a multiple of {_BULK_ALIGNMENT} bytes")
        return values - values[0]

    to, source = np.unique(np.stack([offsets(copy.store), offsets(load)]), axis=1)
    breaks = np.flatnonzero((np.diff(to) != width) | (np.diff(source) != width)) + 1
    run = int(breaks[0]) if breaks.size else to.size
    strides = [int(end[run]) if breaks.size else 0 for end in (to, source)]
    row, within = np.divmod(np.arange(to.size), run)
    regular = np.array_equal([to, source], np.outer(strides, row) + within * width)
    if not regular or to.size % run or math.gcd(run * width, *strides) % _BULK_ALIGNMENT:
        raise _not_bulk(f"{name} is not filled in even rows of a multiple of {_BULK_ALIGNMENT} bytes")
    element = copy.store.elements.width
    return Rows(to.size // run, run * width // element, strides[0] // element, strides[1] // element)
