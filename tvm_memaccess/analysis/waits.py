"""Finds the stretches of a kernel in which threads wait for each other by their own means.

A barrier added between a wait and a later signal could keep that signal from a thread that needs it. Anywhere
else it cannot: either no thread is waiting, or all must pass a barrier of the user's before the next signal.
"""

from collections.abc import Iterator

from ..ir.foreign_calls import ALLREDUCE
from ..ir.nodes import calls_in
from .kernel import (
    Barrier,
    Branch,
    Control,
    Group,
    Kernel,
    Kind,
    Loop,
    Node,
    Scope,
    Step,
    Storage,
    accesses_in,
    walk,
)

Stretch = list[Node]  # statements that follow one another


def _is_among(node: Node, nodes: set[Node]) -> bool:
    """Whether it is one of them, or a loop or a branch whose header is."""
    return node in nodes or (isinstance(node, Control) and node.header in nodes)


class _Reach:
    """Follows the code one way, and notes where a source may have run since the last block barrier."""

    def __init__(self, kernel: Kernel, sources: set[Node], is_backwards: bool) -> None:
        self.sources, self.is_backwards = sources, is_backwards
        self.entering: dict[Node, bool] = {}
        self.leaving: dict[Node, bool] = {}
        self._through([kernel.root], False)

    def _through(self, nodes: list[Node], reached: bool) -> bool:
        for node in reversed(nodes) if self.is_backwards else nodes:
            self.entering[node] = reached
            self.leaving[node] = reached = self._after(node, reached)
        return reached

    def _after(self, node: Node, reached: bool) -> bool:
        is_source = _is_among(node, self.sources)
        reached |= is_source
        if isinstance(node, Loop):
            reached |= self._through(node.body, reached)  # That may then reach the next iteration.
            return reached | self._through(node.body, reached)
        if isinstance(node, Branch) and node.agreement == Scope.BLOCK:
            return self._through(node.body, reached) | self._through(node.orelse, reached) | is_source
        if isinstance(node, Barrier) and node.scope == Scope.BLOCK and not is_source:
            return False
        return self._through(node.children, reached) | is_source


def stretches(kernel: Kernel) -> list[Stretch]:
    """The stretches that use shared memory or synchronise by hand. No other code uses their buffers."""
    if not kernel.by_hand and not kernel.spins:
        return []
    steps = [node for node in walk([kernel.root]) if isinstance(node, Step)]
    steps += (node.header for node in walk([kernel.root]) if isinstance(node, Control))
    polled = {access.storage for access in accesses_in(kernel.spins) if access.storage.is_global}
    signals: set[Node] = {step for step in steps if _signals(kernel, step, polled)}
    by_hand = set(kernel.by_hand)
    while True:
        waits = _Reach(kernel, by_hand.union(kernel.spins), False)
        search = _Search(by_hand, waits, _Reach(kernel, by_hand | signals, True))
        found = list(search.stretches(kernel.root.body))
        owned = owned_by(found)
        users = {step for step in steps if any(access.storage in owned for access in step.accesses)}
        if users <= by_hand:
            return found
        by_hand |= users


def owned_by(found: list[Stretch]) -> set[Storage]:
    return {access.storage for stretch in found for access in accesses_in(stretch) if access.storage.shared}


def _signals(kernel: Kernel, step: Step, polled: set[Storage]) -> bool:
    """Whether another thread may be waiting for what the step does."""
    writes = (access for access in step.accesses if access.writes and access.storage.is_global)
    return any(
        access.kind is Kind.ATOMIC
        or access.node is None
        or any(kernel.may_alias(access.storage, p) for p in polled)
        for access in writes
    )


class _Search:
    def __init__(self, by_hand: set[Node], waits: _Reach, signals: _Reach) -> None:
        self.by_hand, self.waits, self.signals = by_hand, waits, signals

    def _is_open_before(self, node: Node) -> bool:
        """Whether a barrier may go there."""
        return not (self.waits.entering[node] and self.signals.leaving[node])

    def _is_open_after(self, node: Node) -> bool:
        return not (self.waits.leaving[node] and self.signals.entering[node])

    def _can_be_entered(self, group: Group) -> bool:
        arms = [group.body, group.orelse] if isinstance(group, Branch) else [group.body]
        has_open_ends = all(self._is_open_before(a[0]) and self._is_open_after(a[-1]) for a in arms if a)
        is_uniform = not isinstance(group, Control) or group.agreement == Scope.BLOCK
        return has_open_ends and is_uniform and not _is_among(group, self.by_hand)

    def stretches(self, nodes: list[Node]) -> Iterator[Stretch]:
        run: Stretch = []
        for node in nodes:
            run.append(node)
            if not self._is_open_after(node):
                continue
            if len(run) == 1 and isinstance(node, Group) and self._can_be_entered(node):
                yield from self.stretches(node.body)
                yield from self.stretches(node.orelse if isinstance(node, Branch) else [])
            elif self._matters(run):
                yield run
            run = []

    def _matters(self, run: Stretch) -> bool:
        inner = list(walk(run))
        if any(_is_among(node, self.by_hand) for node in inner):
            return True
        shares = any(access.storage.shared for access in accesses_in(run))
        shares = shares or bool(calls_in([node.stmt for node in run], ALLREDUCE))
        return shares and not all(map(self._is_open_after, inner))
