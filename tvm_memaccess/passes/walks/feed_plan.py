"""Plans to stage a walk's loads through shared memory, so that a pipeline can fetch them far ahead."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir

from ...analysis.estimates.banks_and_sectors import stride_along
from ...analysis.kernel import Access, Kernel, Loop, Pattern, walk
from ...analysis.terms import Symbol, Term
from ...analysis.values import is_expressible
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE, Arch, Feature
from ...core.decisions import Refusal
from ...ir.nodes import defined_in, loads_in, nodes_in
from ..remap.independence import read_only, require_independent_threads
from ..remap.movable import movable
from .walk import Walk

_FEW_THREADS = 256  # on an SM. So few cannot keep enough bytes in flight in their registers.
_STAGE_BYTES = 8 << 10
_MOST_DEPTH = 64


class Tile(NamedTuple):
    """Loads that read the same elements, which are adjacent from step to step or from thread to thread."""

    loads: tuple[Access, ...]
    is_along_rows: bool


@dataclass(frozen=True)
class FeedPlan:
    """A block takes a warp of the old threads, and stages `depth` iterations at a time in `tiles`.

    Attributes:
        totals: Updates of one element of global memory in every iteration. A register stands in for it.
        conditions: On the host's values. Calls that fail one run the kernel as it was.
    """

    walk: Walk
    depth: int
    tiles: tuple[Tile, ...]
    totals: tuple[Access, ...]
    conditions: tuple[ir.Expr, ...]


def plan_feed(found: Walk, arch: Arch) -> FeedPlan:
    kernel, loop = found.kernel, found.loop
    most_threads = _FEW_THREADS * arch.device.sm_count
    found.require_few(most_threads)
    if not arch.has(Feature.CP_ASYNC):
        raise Refusal("architecture", f"cp.async needs sm_80, and the target is {arch.name}")
    if kernel.launch.size % WARP_SIZE:
        raise Refusal("irregular", "its blocks are not whole warps")
    is_once = all(outer.constant_trips == 1 for outer in loop.loops)
    if loop.header.guards or not is_once or not _is_known(kernel, loop.trips, ()):
        raise Refusal("divergent", "not all threads are sure to run the loop alike")
    if any(isinstance(node, Loop) for node in walk(loop.body)):
        raise Refusal("irregular", "the loop has loops inside")
    require_independent_threads(kernel)
    plain = {access for access in movable(kernel) if not access.marked}
    constant = read_only(kernel)
    groups: dict[tuple[ir.Var, Pattern], list[Access]] = {}
    for load in found.loads:
        if load in plain and load.storage in constant and _can_be_staged(found, load, arch):
            groups.setdefault((load.buffer, load.pattern), []).append(load)
    if not groups:
        raise Refusal("irregular", "no load is adjacent from thread to thread or from step to step")
    tiles = []
    for (_, pattern), loads in groups.items():
        tiles.append(Tile(tuple(loads), stride_along(loads[0], loop.counter) == pattern.width))
    row = WARP_SIZE * sum(pattern.width for _, pattern in groups)
    depth = 1 << int(math.log2(max(min(_STAGE_BYTES / row, _MOST_DEPTH), MAX_ACCESS_BYTES)))
    if row * depth > 2 * _STAGE_BYTES:
        raise Refusal("no-room", "the loop reads too many arrays")
    totals = tuple(access for access in loop.accesses if access in plain and _is_total(found, access))
    return FeedPlan(found, depth, tuple(tiles), totals, tuple(found.conditions(most_threads)))


def _is_known(kernel: Kernel, value: Term, others: tuple[Symbol, ...]) -> bool:
    """Whether any thread can compute the value from the grid's indices, the host's values and `others`."""
    inside = set(defined_in(kernel.root.stmt))
    rest = (symbol for symbol in value.symbols if symbol not in others)
    return is_expressible(value) and all(
        s.uniform and not loads_in(s.expr) and inside.isdisjoint(nodes_in(s.expr, ir.Var)) for s in rest
    )


def _can_be_staged(found: Walk, load: Access, arch: Arch) -> bool:
    """Whether another thread can make the load, and neighbouring lanes then read neighbouring elements."""
    kernel, pattern = found.kernel, load.pattern
    own = (*kernel.launch.threads, found.loop.counter)
    if load.length > 1 or pattern.address.uniform or arch.emulates(load.buffer.dtype):
        return False
    strides = (stride_along(load, axis) for axis in (own[0], own[-1]))
    is_known = all(_is_known(kernel, value, own) for value in (pattern.address, *pattern.guards))
    return is_known and pattern.width in strides and kernel.is_viewed_plainly(load.storage)


def _is_total(found: Walk, store: Access) -> bool:
    """Whether it is the loop's only store to its buffer, and the loop uses no other element of that."""
    kernel, loop = found.kernel, found.loop
    if not store.writes or store.length > 1 or loop.counter in store.pattern.address.symbols:
        return False
    others = [access for access in loop.accesses if kernel.may_alias(access.storage, store.storage)]
    is_alone = all(
        access is store or (not access.writes and not access.marked and access.step is store.step)
        for access in others
    )
    is_same = all((access.buffer, access.pattern) == (store.buffer, store.pattern) for access in others)
    guards = (guard for guard in store.pattern.guards if guard not in loop.body_guards)
    is_known = all(_is_known(kernel, x, kernel.launch.threads) for x in (store.pattern.address, *guards))
    return len(others) > 1 and is_alone and is_same and is_known and kernel.is_viewed_plainly(store.storage)
