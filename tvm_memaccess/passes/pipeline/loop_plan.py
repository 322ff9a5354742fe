"""Decides whether a loop that stages global data through shared memory may fetch it ahead of time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from ...analysis.kernel import (
    Access,
    Barrier,
    Kernel,
    Kind,
    Loop,
    Node,
    Pattern,
    Scope,
    Storage,
    accesses_in,
    aligned_size,
    counters,
    ungrouped,
    walk,
)
from ...analysis.space import Space
from ...analysis.terms import Term
from ...analysis.travel import Timing, Travel
from ...core.decisions import Refusal
from .copy_plan import Copy, is_staging_store, read_copies


@dataclass(frozen=True)
class Tile:
    storage: Storage
    size: int  # bytes a stage, padded so that every stage is aligned alike
    read_outside: bool  # so the last iteration must leave its data where the rest of the kernel looks


@dataclass(frozen=True)
class StagingPlan:
    """A staged loop that is proved safe to pipeline.

    Attributes:
        nests: The statements of the loop's body that do nothing but make the copies.
        fenced: The loop has a barrier, which may be what orders an earlier store before the first copies.
        writes_back: It may overwrite what it has copied, so every thread's copy must land before any goes on.
    """

    loop: Loop
    nests: tuple[Node, ...]
    copies: dict[Node, list[Copy]]
    tiles: tuple[Tile, ...]
    fenced: bool
    writes_back: bool

    @property
    def every_copy(self) -> list[Copy]:
        return [copy for copies in self.copies.values() for copy in copies]


def staged_loops(kernel: Kernel) -> dict[Loop, list[Storage]]:
    """For each copy from global to shared memory, the innermost loop in which the copy is also read."""
    found: dict[Loop, dict[Storage, None]] = {}
    for store in (access for access in kernel.accesses if is_staging_store(kernel, access)):
        reading = {loop for a in kernel.accesses_to(store.storage) if not a.writes for loop in a.step.loops}
        loops = [loop for loop in store.step.loops if loop in reading and loop.trips.hi > 1]
        if loops:
            found.setdefault(loops[-1], {})[store.storage] = None
    return {loop: list(storages) for loop, storages in found.items()}


def plan_staging(kernel: Kernel, loop: Loop, storages: list[Storage]) -> StagingPlan:
    """Raises Refusal unless fetching ahead gives every load the value that it has now."""
    if not isinstance(loop.stmt, tirx.For) or min(loop.agreement, loop.control) < Scope.BLOCK:
        raise Refusal("divergent", "not all threads are sure to run it a number of times known at its start")
    if any(access.phase for access in kernel.accesses):
        raise Refusal("not-staging", "the kernel has copies of its own, whose waits count the groups")
    body = ungrouped(loop.body)
    nests = tuple(n for n in body if any(a.writes and a.storage in storages for a in accesses_in([n])))
    for storage in storages:
        uses = [(node in nests) for node in body if any(a.storage is storage for a in accesses_in([node]))]
        if uses != sorted(uses, reverse=True):
            raise Refusal("not-staging", f"{storage.name} is read before the iteration has filled it")
    copies = read_copies(kernel, loop, nests, storages)
    travel = Travel(kernel)
    every = [copy for found in copies.values() for copy in found]
    _require_stable_inputs(kernel, travel, loop, every)
    _require_disjoint(travel, loop, every)
    tiles = tuple(_tile(kernel, travel, loop, storage, every) for storage in storages)
    fenced = any(isinstance(node, Barrier) for node in walk(loop.body))
    sources = dict.fromkeys(a for copy in every for a in copy.inputs if a.storage.is_global)
    pairs = itertools.product((a for a in accesses_in([loop]) if a.writes), sources)
    writes_back = any(travel.scope(write, read, Timing(counters(loop.loops))) for write, read in pairs)
    return StagingPlan(loop, nests, copies, tiles, fenced, writes_back)


def _require_stable_inputs(kernel: Kernel, travel: Travel, loop: Loop, copies: list[Copy]) -> None:
    """Refuses a loop that may change its trip count, or what a later iteration's copy reads."""
    writes = [access for access in loop.accesses if access.writes]
    outer = counters(loop.loops)
    if any(a.kind is Kind.ATOMIC and a.storage.is_global and not a.commutes for a in writes):
        raise Refusal(
            "source-written",
            "it has a fence, an ordered access or an atomic's result, so it may wait for other blocks. "
            "Move that out of the loop",
        )

    def timings(read: Access, write: Access) -> list[Timing]:
        if read.step is loop.header or not read.storage.is_global:
            return [Timing(outer)]
        # A store may overwrite what its own iteration has copied, and what earlier ones have.
        if write.step.position > max(copy.store.step.position for copy in copies):
            return [Timing(outer, loop)]
        return [Timing(outer, loop), Timing(outer | {loop.counter})]

    inputs = dict.fromkeys([*loop.header.accesses, *(access for copy in copies for access in copy.inputs)])
    for read, write in itertools.product(inputs, writes):
        if any(travel.scope(write, read, timing) for timing in timings(read, write)):
            if read.storage is write.storage:
                cause = f"{read.storage.name} is written while the loop runs"
                fix = "Write to another buffer"
            else:
                cause = f"a store to {write.storage.name} may change {read.storage.name}"
                cause += "" if kernel.noalias else " (the function lacks tirx.noalias)"
                fix = "Store after the loop" + ("" if kernel.noalias else ", or declare tirx.noalias")
            raise Refusal("source-written", f"{cause}, so a copy made early could be stale. {fix}")


def _require_disjoint(travel: Travel, loop: Loop, copies: list[Copy]) -> None:
    """Refuses two copies that may write the same byte, since they would land in any order."""

    def overlaps() -> Iterator[tuple[Access, Access, Timing]]:
        for a, b in itertools.combinations(copies, 2):
            yield a.store, b.store, Timing(counters((*loop.loops, loop)))
        for store in (copy.store for copy in copies):
            for inner in store.step.loops[len(loop.loops) + 1 :]:
                if inner.trips.hi > 1:
                    yield store, store, Timing(counters(inner.loops), inner)

    for first, second, timing in overlaps():
        if travel.scope(first, second, timing):
            raise Refusal("overlapping-copies", f"one iteration may write part of {first.storage.name} twice")


def _tile(kernel: Kernel, travel: Travel, loop: Loop, storage: Storage, copies: list[Copy]) -> Tile:
    size = kernel.sizes.get(storage)
    if size is None:
        raise Refusal("symbolic-tile", f"the size of {storage.name} is not a constant")
    if not kernel.is_viewed_plainly(storage):
        raise Refusal("not-plain", f"{storage.name} is used through a pointer")
    accesses = kernel.accesses_to(storage)
    reads = [a for a in accesses if loop in a.step.loops and not a.writes]
    outside = [a for a in accesses if loop not in a.step.loops]
    stores = [copy.store for copy in copies if copy.store.storage is storage]
    read_outside = any(access.kind is not Kind.WRITE for access in outside)

    # A stage holds only what its own iteration copied, so no load may count on anything older.
    changing = counters((*loop.loops, loop))

    def varies(value: Term) -> bool:
        return any(symbol.loops & changing and symbol not in inner for symbol in value.symbols)

    inner = {inner.counter for store in stores for inner in store.step.loops} - changing
    moving = any(varies(store.pattern.address) for store in stores)
    ragged = any(varies(guard) for store in stores for guard in _extra_guards(store, loop))
    inherits = any(a.writes and travel.scope(a, read, Timing()) for a in outside for read in reads)
    if read_outside and (moving or ragged):
        words = f"{storage.name} is read outside the loop, and iterations fill it unevenly"
        raise Refusal("stale-tile", words)
    if moving or ragged or inherits:
        # Bytes that a guard withholds in every iteration alike hold nothing, now or after the rewrite.
        guards = (tuple(g for g in _extra_guards(s, loop) if moving or inherits or varies(g)) for s in stores)
        filled = [replace(store.pattern, guards=kept) for store, kept in zip(stores, guards, strict=True)]
        if not all(_covers(kernel, filled, read.pattern, Timing(changing)) for read in reads):
            words = f"the loop may read a part of {storage.name} that the iteration did not fill"
            raise Refusal("stale-tile", words)
    return Tile(storage, aligned_size(size), read_outside)


def _extra_guards(store: Access, loop: Loop) -> list[Term]:
    """The store's guards, less those that hold throughout the loop's body."""
    return [guard for guard in store.pattern.guards if guard not in loop.body_guards]


def _covers(kernel: Kernel, stores: list[Pattern], read: Pattern, timing: Timing) -> bool:
    """Whether the stores are proved to write every byte that `read` touches."""
    certain = (s for p in stores for t in (p.address, *p.guards) for s in t.symbols)
    if not all(timing.fixes(s) or s.exhaustive for s in certain):
        return False
    space = Space(kernel.launch, [*stores, read], timing.fixes, all_joint=True)
    if space.modulus or not all(space.exact[:-1]):
        return False
    filled = np.concatenate([space.touched(i)[0] for i in range(len(stores))])
    return bool(np.isin(space.touched(len(stores))[0], filled).all())
