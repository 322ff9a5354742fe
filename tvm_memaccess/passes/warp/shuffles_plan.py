"""Plans to keep a shared buffer in registers, with shuffles for the values that change lanes.

Each load gets a *home*: a small register array, in every thread, that mirrors some of the buffer's
stores. A load is then "slot s of the home of lane l", and the plan has a formula for s and for l.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...analysis.kernel import (
    Access,
    Branch,
    Control,
    Kernel,
    Kind,
    Loop,
    Node,
    Scope,
    Storage,
    counters,
    most_trips,
)
from ...analysis.space import Points, Space
from ...analysis.terms import Symbol, Term, apply, substitute, term
from ...analysis.travel import Timing, Travel
from ...analysis.values import is_expressible
from ...core.arch import REGISTER_BYTES_PER_SM, WARP_SIZE
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.nodes import calls_in

_MAX_REGISTER_BYTES = 256
# A shuffle moves one word, where a load from shared memory can move or broadcast four.
_MAX_SHUFFLES_PER_ELEMENT = 4
_SHUFFLED_TYPES = re.compile(r"u?int(8|16|32|64)|b?float(16|32|64)|float8_(e4m3fn|e5m2)")


@dataclass(frozen=True)
class Home:
    stores: tuple[Access, ...]
    slots: tuple[Term, ...]  # for each store, the slot that it fills
    size: int


@dataclass(frozen=True)
class Fetch:
    """Where one load finds its value: in a slot of a home, in this lane or another.

    Attributes:
        lane: The lane that holds the value, or None if the thread holds it itself.
        indirect: If not None, the load's index depends on data, and the lane is
            `lane + (index - indirect[0]) // indirect[1]`.
        anchor: The statement before which the whole warp shuffles.
    """

    load: Access
    home: Home
    slot: Term
    lane: Term | None = None
    indirect: tuple[Term, int] | None = None
    anchor: Node | None = None


@dataclass(frozen=True)
class ExchangePlan:
    storage: Storage
    dtype: Any
    fetches: tuple[Fetch, ...]

    @property
    def homes(self) -> list[Home]:
        return list(dict.fromkeys(fetch.home for fetch in self.fetches))

    @property
    def register_bytes(self) -> int:
        return int(sum(home.size for home in self.homes) * self.dtype.itemsize)


def is_shuffled(dtype: Any) -> bool:
    return bool(_SHUFFLED_TYPES.fullmatch(dtype))


def register_budget(kernel: Kernel) -> int:
    """The bytes of each thread's registers that may replace shared memory: at most half of them."""
    return min(_MAX_REGISTER_BYTES, REGISTER_BYTES_PER_SM // kernel.launch.size // 2)


def plan_exchange(kernel: Kernel, storage: Storage, register_bytes: int) -> ExchangePlan:
    """Raises Refusal unless every load of the buffer can be served from `register_bytes` a thread."""
    accesses = kernel.accesses_to(storage)
    if not accesses and calls_in(kernel.root.stmt, ops.BY_HAND):
        raise Refusal("not-plain", "the kernel orders it by hand")
    if any(access.marked for access in accesses):
        raise Refusal("not-plain", "the script names the instructions that access it")
    if any(access.node is None for access in accesses) or not kernel.is_viewed_plainly(storage):
        raise Refusal("not-plain", "it is used through a pointer, as by tensor cores and atomics")
    dtype, *others = {access.buffer.ty.dtype.dtype for access in accesses} or {"int32"}
    if others or not is_shuffled(dtype):
        raise Refusal("not-plain", f"shuffles do not carry {' mixed with '.join(sorted([dtype, *others]))}")
    stores = tuple(access for access in accesses if access.writes)
    loads = [access for access in accesses if access.kind is Kind.READ]
    if not loads:
        raise Refusal("unread", "nothing reads it")
    planner = _Planner(kernel, stores, register_bytes // dtype.itemsize)
    plan = ExchangePlan(storage, dtype, tuple(map(planner.fetch, loads)))
    if plan.register_bytes > register_bytes:
        raise _too_large(plan.register_bytes)
    return plan


def _too_large(size: float) -> Refusal:
    return Refusal("too-large", f"each thread would have to hold {size} bytes of it in registers")


def require_profit(plan: ExchangePlan) -> None:
    if plan.dtype.itemsize == 1 and any(f.lane is not None and f.load.element for f in plan.fetches):
        raise Refusal("unprofitable", "it is read as vectors of bytes, each of which would take a shuffle")
    for home in plan.homes:
        filled_in = {loop for store in home.stores for loop in store.step.loops}
        loads = (fetch.load for fetch in plan.fetches if fetch.home == home and fetch.lane is not None)
        shuffles = sum(most_trips(set(load.step.loops) - filled_in) * load.length for load in loads)
        if shuffles > _MAX_SHUFFLES_PER_ELEMENT * home.size:
            raise Refusal("unprofitable", "each value is read so often that shared memory serves it faster")


class _Planner:
    def __init__(self, kernel: Kernel, stores: tuple[Access, ...], max_slots: int) -> None:
        self.launch = kernel.launch
        self.travel = Travel(kernel)
        self.stores, self.max_slots = stores, max_slots
        self.lane = apply("mod", self.launch.thread, Term(WARP_SIZE))

    def fetch(self, load: Access) -> Fetch:
        if isinstance(load.step.owner, Loop):
            raise Refusal("divergent", "a loop's condition reads it")
        if len({a.pattern.guards for a in load.step.accesses if load.node.same_as(a.node)}) > 1:
            raise Refusal("irregular", "one load of it stands under several conditions")
        try:
            return self._from_latest_store(load)
        except Refusal as refusal:
            if refusal.code == "crosses-warps":
                raise
            try:
                return self._from_fixed_owner(load)
            except Refusal as second:
                raise (second if refusal.code == "no-single-source" else refusal) from None

    def _from_latest_store(self, load: Access) -> Fetch:
        """Plans a load that sees only what one earlier store wrote, in the same iteration."""
        for store in reversed(self.stores):
            common = [loop for loop in store.step.loops if loop in load.step.loops]
            timing = Timing(counters(common))
            if store.step.position < load.step.position and self._overlap(store, load, timing):
                break
        else:
            raise _no_single_source()
        if self.travel.scope(store, load, timing) == Scope.BLOCK:
            raise Refusal("crosses-warps", "a thread may read what another warp wrote")
        inner = {*store.step.loops, *load.step.loops}.difference(common)
        for other in self.stores:
            repeats = other is not store and inner.intersection(other.step.loops)
            if repeats and self._overlap(other, load, timing):
                raise _no_single_source()
        own = [loop for loop in store.step.loops if loop not in common]
        home = self._home([store], [own])
        return self._locate(load, home, own, store.elements.guards, timing)

    def _from_fixed_owner(self, load: Access) -> Fetch:
        """Plans a load of bytes that each belong to one slot of one thread, for every store."""
        stores = [store for store in self.stores if self._overlap(store, load, Timing())]
        if not stores:
            raise _no_single_source()
        loops = [[n for n in s.step.loops if n.counter in s.elements.address.symbols] for s in stores]
        home = self._home(stores, loops)
        owners, active = zip(*map(self._owners, stores, loops), strict=True)
        if not all(np.array_equal(owner, owners[0]) for owner in owners):
            raise _no_single_source()
        # Registers keep an old value just as memory does, so guards matter only for who owns a byte.
        alike = all(np.array_equal(mask, active[0]) for mask in active)
        guards = self._own_guards(stores[0], loops[0]) if alike else ()
        return self._locate(load, home, loops[0], guards, Timing())

    def _overlap(self, store: Access, load: Access, timing: Timing) -> bool:
        return self.travel.scope(store, load, timing) != Scope.NONE

    def _home(self, stores: Sequence[Access], loops: Sequence[Sequence[Loop]]) -> Home:
        slots = []
        for store, own in zip(stores, loops, strict=True):
            slot = Term()
            for digit in _digits(store, own):
                if digit.hi >= self.max_slots:
                    raise _too_large((digit.hi + 1) * store.elements.width)
                slot = slot * digit.count + term(digit)
            if slot.hi >= self.max_slots:
                raise _too_large((slot.hi + 1) * store.elements.width)
            if any(loop.constant_trips is None for loop in own):
                raise _no_single_source()
            slots.append(slot)
        return Home(tuple(stores), tuple(slots), int(slots[0].hi) + 1)

    def _own_guards(self, store: Access, loops: Sequence[Loop]) -> tuple[Term, ...]:
        known = {*self.launch.threads, *_digits(store, loops)}
        return tuple(guard for guard in store.elements.guards if known.issuperset(guard.symbols))

    def _owners(self, store: Access, loops: Sequence[Loop]) -> tuple[np.ndarray, np.ndarray]:
        """The address, and whether it is stored to, for each thread and slot."""
        axes = (*self.launch.threads, *_digits(store, loops))
        if not set(axes).issuperset(store.elements.address.symbols):
            raise _no_single_source()
        points = Points({axis: range(axis.count) for axis in axes})
        active = points.active(self._own_guards(store, loops))
        return points.values(store.elements.address).ravel(), active.ravel()

    def _locate(
        self, load: Access, home: Home, own: Sequence[Loop], guards: tuple[Term, ...], timing: Timing
    ) -> Fetch:
        """Looks up the source of every element that the load reads, then finds formulas that fit them all."""
        store = home.stores[0]
        thread = self.launch.thread
        sides = [replace(store.elements, guards=guards), load.elements]
        space = Space(self.launch, sides, timing.fixes, all_joint=True)
        written, read = space.points(0), space.points(1)
        known = {*self.launch.threads, *space.joint, *_digits(store, own)}
        whole = all(len(written.domains.get(d, ())) == d.hi + 1 for d in _digits(store, own) if d.hi)
        if not (space.exact[0] and whole and known.issuperset(written.domains)) or space.modulus:
            raise _no_single_source()
        stored, wanted = written.active(space.patterns[0].guards), read.active(space.patterns[1].guards)
        keys, first = np.unique(space.keys(0, written)[stored], return_index=True)
        sought = space.keys(1, read)[wanted]
        is_unique = keys.size == stored.sum() and space.granule == store.elements.width
        if not (is_unique and np.isin(sought, keys).all()):
            raise _no_single_source()
        source = first[np.searchsorted(keys, sought)]
        owner, reader = written.values(thread)[stored][source], read.values(thread)[wanted]
        if (owner // WARP_SIZE != reader // WARP_SIZE).any():
            raise Refusal("crosses-warps", "a thread may read what another warp wrote")
        slots = written.values(home.slots[0])[stored][source]
        fetch = Fetch(load, home, self._fit_slot(load, home, read, wanted, slots))
        if (owner == reader).all():
            return fetch
        fetch = replace(fetch, anchor=whole_warp_anchor(load, home.stores))
        return self._fit_lane(fetch, own, space, wanted, owner % WARP_SIZE)

    def _fit_slot(
        self, load: Access, home: Home, read: Points, wanted: np.ndarray, slots: np.ndarray
    ) -> Term:
        """The slot as a linear function of the load's short loops, which unrolling makes a constant."""
        digits = _digits(load, [loop for loop in load.step.loops if loop.constant_trips])
        digits = [d for d in digits if len(read.domains.get(d, ())) == d.hi + 1 and d.hi < home.size]
        columns = np.stack([read.values(t)[wanted] for t in (Term(1), *map(term, digits))], axis=1)
        const, *factors = (round(x) for x in np.linalg.lstsq(columns, slots, rcond=None)[0])
        slot = Term(const, dict(zip(digits, factors, strict=True)))
        if not np.array_equal(read.values(slot)[wanted], slots) or slot.lo < 0 or slot.hi >= home.size:
            raise Refusal("irregular", "which register holds a value would have to be chosen at run time")
        return slot

    def _fit_lane(self, fetch: Fetch, own: Sequence[Loop], space: Space, wanted: Any, lanes: Any) -> Fetch:
        load, store = fetch.load, fetch.home.stores[0]
        read = space.points(1)
        mine = read.values(self.lane)[wanted]
        if np.unique(lanes ^ mine).size == 1:
            return replace(fetch, lane=apply("xor", self.lane, Term(int(lanes[0] ^ mine[0]))))

        # If neighbouring lanes store a fixed distance apart, count from the thread's own element.
        rest = fetch.slot
        digits = {}
        for digit in reversed(_digits(store, own)):
            radix = Term(digit.count)
            digits[digit], rest = apply("mod", rest, radix), apply("div", rest, radix)
        apart = space.patterns[1].address - substitute(space.patterns[0].address, digits)
        distance = read.values(apart)[wanted]
        moved = np.flatnonzero(lanes != mine)[0]
        stride = int(distance[moved] // (lanes - mine)[moved])
        origin = substitute(store.elements.address, digits)
        width = store.elements.width
        if stride and np.array_equal(distance, (lanes - mine) * stride):
            offset = (load.elements.address - origin) * (1 if stride > 0 else -1)
            lane = self.lane + apply("div", offset, Term(abs(stride)))
            if is_expressible(lane):
                return replace(fetch, lane=lane)
            in_place = fetch.anchor is _statement_of(load) and load.elements.guards == load.step.guards
            is_plain = not load.element and load.buffer.same_as(load.storage.root)
            if in_place and is_plain and is_expressible(origin):
                return replace(fetch, lane=self.lane, indirect=(origin.exact_div(width), stride // width))

        # Any other fixed permutation: a 32-bit constant for each bit of the source lane.
        table = np.zeros(WARP_SIZE, np.int64)
        table[mine] = lanes
        if not np.array_equal(table[mine], lanes):
            raise Refusal("irregular", "no simple formula gives the lane that holds each value")
        planes = (sum((int(x) >> bit & 1) << i for i, x in enumerate(table)) for bit in range(5))
        bits = (apply("bit", Term(word), self.lane) * (1 << i) for i, word in enumerate(planes) if word)
        return replace(fetch, lane=sum(bits, Term()))


def _no_single_source() -> Refusal:
    return Refusal("no-single-source", "a value that is read cannot be traced to one thread and one store")


def _digits(access: Access, loops: Sequence[Loop]) -> list[Symbol]:
    return [*(loop.counter for loop in loops), *([access.element] if access.element else [])]


def _statement_of(access: Access) -> Node:
    return access.step.owner or access.step


def whole_warp_anchor(load: Access, stores: Sequence[Access] = ()) -> Node:
    """The load's statement, or the innermost branch around it that whole warps are sure to reach."""
    anchor = _statement_of(load)
    while anchor.control < Scope.WARP:
        anchor = next(node for node in reversed(anchor.ancestors) if isinstance(node, Control))
        earlier = (store.step for store in stores if store.step.position < load.step.position)
        if not isinstance(anchor, Branch) or any(anchor in step.ancestors for step in earlier):
            raise Refusal("divergent", "only some lanes of a warp take part in the exchange")
    return anchor
