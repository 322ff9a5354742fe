"""Plans which of a thread's loads are issued together, read once, or joined, and which stores are joined.

It looks at one stretch of straight-line code at a time. Only a thread's own order of accesses changes, and
only between accesses that are proved to touch different bytes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, tirx

from ...analysis.kernel import (
    Access,
    Branch,
    Group,
    Kernel,
    Loop,
    Node,
    Step,
    accesses_in,
    base_alignment,
    walk,
)
from ...analysis.terms import Term, substitute
from ...analysis.values import is_expressible, is_integer
from ...core.arch import MAX_ACCESS_BYTES, Arch
from ...ir.nodes import loads_in, nodes_in
from .independence import is_arithmetic, read_only
from .movable import is_joinable, movable

HELD_BYTES = 128  # of a thread's registers, for loads that are in flight or will be used again
REGISTER_BYTES = 4  # which a narrower load also takes, unless it is joined with its neighbours


@dataclass(eq=False)
class Run:
    """Adjacent bytes that one instruction moves for its `members`, each at an offset in them.

    Attributes:
        anchor: A load goes before this node, under the conditions of the `branches`.
        by_term: Its index is written from its address, since the member's own cannot be moved.
    """

    width: int
    members: dict[Access, int]
    anchor: Node | None = None
    branches: tuple[Branch, ...] = ()
    by_term: bool = False

    @property
    def first(self) -> Access:
        return next(iter(self.members))

    @property
    def last(self) -> Access:
        return next(reversed(self.members))

    @property
    def is_joined(self) -> bool:
        return self.width > self.first.pattern.width or len(set(self.members.values())) > 1

    @property
    def is_reread(self) -> bool:
        return len({(a.step, offset) for a, offset in self.members.items()}) > len(set(self.members.values()))


@dataclass(eq=False)
class Batch:
    """Runs whose registers are declared before `start`."""

    start: Node
    loads: list[Run] = field(default_factory=list)
    stores: list[Run] = field(default_factory=list)


@dataclass(frozen=True)
class _Item:
    """A simple statement inside the body's node `top`, or `top` itself if nothing may move across it."""

    top: Node
    step: Step | None

    @property
    def accesses(self) -> list[Access]:
        return self.step.accesses if self.step else []


def plan_batches(kernel: Kernel, arch: Arch) -> list[Batch]:
    return list(_Planner(kernel, arch).batches(kernel.root.body))


class _Planner:
    def __init__(self, kernel: Kernel, arch: Arch) -> None:
        self.kernel, self.arch = kernel, arch
        self.constant = read_only(kernel)
        self.movable = {access for access in movable(kernel) if not _steers(access)}
        self._same: dict[Any, Term] = {}  # Loads of one constant element give one value.
        first: dict[Any, Term] = {}
        for access in kernel.accesses:
            is_constant = access.storage in self.constant and not access.marked
            if is_constant and access.result and is_integer(access.buffer.dtype):
                key = access.buffer, self._address(access), access.length, access.step.loops
                if first.setdefault(key, access.result) is not access.result:
                    self._same[access.result.atom] = first[key]

    def _canonical(self, value: Term) -> Term:
        return substitute(value, {s: self._same[s] for s in value.symbols if s in self._same})

    def _address(self, access: Access) -> Term:
        return self._canonical(access.pattern.address)

    def _key(self, access: Access) -> tuple[Any, ...]:
        """A key shared by accesses with the same conditions and hint, a constant number of bytes apart."""
        address = self._address(access)
        guards = frozenset(map(self._canonical, access.step.guards))
        return access.buffer, address - address.const, guards, access.hint

    def _conflict(self, a: Access, b: Access) -> bool:
        if not (a.writes or b.writes) or not self.kernel.may_alias(a.storage, b.storage):
            return False
        gap = self._address(a) - self._address(b)
        is_run = all(x.element not in x.pattern.address.symbols for x in (a, b))
        is_apart = gap.lo >= b.pattern.width or gap.hi <= -a.pattern.width
        return not (a.storage is b.storage and is_run and is_apart)

    def batches(self, body: list[Node]) -> Iterator[Batch]:
        nodes = [node for node in body if not (isinstance(node, Step) and node.owner)]
        busy = [node for node in nodes if not self.movable.isdisjoint(accesses_in([node]))]
        if not busy:
            return
        items: list[_Item] = []
        for node in nodes:
            inner = list(walk([node]))
            if (isinstance(node, Step) or busy != [node]) and all(map(_is_transparent, inner)):
                items += (_Item(node, step) for step in inner if isinstance(step, Step))
                continue
            items.append(_Item(node, None))
            if isinstance(node, Group):
                yield from self.batches(node.body)
                yield from self.batches(node.orelse if isinstance(node, Branch) else [])
        for window in self._windows(items):
            stores = list(self._joined_stores(window))
            loads = self._loads(window, stores)
            if loads or stores:
                yield Batch(window[0].top, loads, stores)

    def _windows(self, items: list[_Item]) -> Iterator[list[_Item]]:
        """Cuts the statements at loops, and where their loads would no longer fit in registers."""
        window: list[_Item] = []
        seen: set[tuple[Any, int]] = set()
        size = 0
        for item in items:
            loads = [access for access in item.accesses if access in self.movable and not access.writes]
            places = {(self._key(a), a.pattern.address.const): a.pattern.width for a in loads}
            new = {place: width for place, width in places.items() if place not in seen}
            follows = {(key, at): (key, at - width) in seen for (key, at), width in new.items()}
            cost = sum(n if follows[place] else max(n, REGISTER_BYTES) for place, n in new.items())
            completes = any(follows[place] and place[1] % MAX_ACCESS_BYTES for place in new)
            has_loop = not item.step and any(isinstance(node, Loop) for node in walk([item.top]))
            overflows = cost and size + cost > HELD_BYTES and not completes
            if window and item.top is not window[-1].top and (has_loop or overflows):
                yield window
                window, seen, size = [], set(), 0
            window.append(item)
            seen |= places.keys()
            size += cost
        if window:
            yield window

    def _runs(self, accesses: list[Access]) -> list[Run]:
        """Covers accesses of one key by the widest aligned runs in which every byte is used."""
        address = self._address(accesses[0])
        size = accesses[0].buffer.dtype.itemsize
        aligned = math.gcd((address - address.const).divisor, base_alignment(accesses[:1]), MAX_ACCESS_BYTES)
        spans = {access: (self._address(access).const, access.pattern.width) for access in accesses}
        used = {at for start, width in spans.values() for at in range(start, start + width, size)}
        runs: dict[tuple[int, int], Run] = {}
        for access, (start, width) in spans.items():
            wider = (n for n in (16, 8, 4, 2) if width < n <= aligned and is_joinable(access, self.arch))
            around = ((start - start % n, n) for n in wider if start % n + width <= n and start % width == 0)
            fits = ((at, n) for at, n in around if used.issuperset(range(at, at + n, size)))
            at, n = next(fits, (start, width))
            runs.setdefault((at, n), Run(n, {})).members[access] = start - at
        return list(runs.values())

    def _joined_stores(self, window: list[_Item]) -> Iterator[Run]:
        """Finds the stores to join. Each waits for its run's last, so nothing between may touch its bytes."""
        groups: list[list[Access]] = []
        waiting: dict[Any, list[Access]] = {}
        for item in window:
            if not item.step:
                waiting.clear()
            for access in (a for a in item.accesses if a.storage.is_global):
                waiting = {k: g for k, g in waiting.items() if not any(self._conflict(access, w) for w in g)}
                if access.writes and access in self.movable:
                    key = self._key(access)
                    if key not in waiting:
                        groups.append(waiting.setdefault(key, []))
                    waiting[key].append(access)
        for run in (run for group in groups if len(group) > 1 for run in self._runs(group)):
            if run.is_joined and sum(access.pattern.width for access in run.members) == run.width:
                last = run.last
                run.by_term = bool(loads_in(last.node.indices)) and is_expressible(last.pattern.address)
                yield run

    def _loads(self, window: list[_Item], stores: list[Run]) -> list[Run]:
        number = {item.step: i for i, item in enumerate(window)}
        delayed = {access: number[run.last.step] for run in stores for access in run.members}
        writes: list[tuple[int, Access]] = []
        groups: dict[Any, list[Access]] = defaultdict(list)
        starts: dict[Access, tuple[int, int]] = {}  # its stretch's first item, and the last that it follows
        fence = -1  # the last item that nothing may move across
        start = None  # the first item of the stretch after it
        for i, item in enumerate(window):
            if not item.step:
                fence, start = i, None
            for access in item.accesses:
                if access.writes and access.storage.is_global:
                    writes.append((delayed.get(access, i), access))
                elif access in self.movable:
                    if start is None:
                        start = next(j for j, other in enumerate(window) if other.top is item.top)
                    after = -1
                    if access.storage not in self.constant:
                        after = max([fence, *(at for at, write in writes if self._conflict(access, write))])
                    groups[self._key(access), after].append(access)
                    starts[access] = start, after
        runs = [run for group in groups.values() for run in self._runs(group)]
        runs.sort(key=lambda run: number[run.first.step])
        early: dict[int, list[Run]] = defaultdict(list)
        for run in runs:
            start, after = starts[run.first]
            if after < start and self._moves(run, window[start : number[run.first.step] + 1]):
                early[start].append(run)
        chosen = {run for run in runs if run.is_joined or run.is_reread}
        for together in early.values():
            steps = {(run.first.storage, run.first.step) for run in together}
            if len(steps) > len({storage for storage, _ in steps}) or chosen.intersection(together):
                chosen.update(together)
        return [run for run in runs if run in chosen]

    def _moves(self, run: Run, items: list[_Item]) -> bool:
        """Anchors a load at the first of the items if it can be written there, and else at its own step."""
        access = run.first
        top = items[0].top
        stmts = (i.step.stmt for i in items if i.step and not isinstance(i.step.stmt, tirx.BufferStore))
        defined = {getattr(stmt, "var", getattr(stmt, "buffer", None)) for stmt in stmts}

        def is_known(expr: Any) -> bool:
            sources = (self.kernel.storages.get(load.source) for load in loads_in(expr))
            return self.constant.issuperset(sources) and defined.isdisjoint(nodes_in(expr, ir.Var))

        branches = access.step.ancestors[len(top.ancestors) :]
        is_own = is_known(access.node.indices)
        run.by_term = not is_own and is_expressible(access.pattern.address)
        if (is_own or run.by_term) and is_known([access.buffer, *(b.stmt.condition for b in branches)]):
            run.anchor, run.branches = top, branches  # type: ignore[assignment]
        return run.anchor is not None


def _is_transparent(node: Node) -> bool:
    """Whether the node is a statement, or a branch with no else, that calls nothing but arithmetic."""
    if isinstance(node, Branch):
        return not node.orelse and all(map(is_arithmetic, nodes_in(node.stmt.condition, ir.Call)))
    return isinstance(node, Step) and all(map(is_arithmetic, nodes_in(node.stmt, ir.Call)))


def _steers(access: Access) -> bool:
    """Whether the access loads one integer for the whole block, which a register hides from the analysis."""
    return not access.writes and access.pattern.address.uniform and is_integer(access.buffer.dtype)
