"""Decides which nodes share a kernel. It alone says what is legal, and the rules say what is faster.

Element-wise chains are joined first, since they always gain. Then neighbours are taken in order of the bytes
that joining them saves, and are joined if the plan for both is faster than their own two.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tvm import ir

from ...compute.plans import LAUNCH_NANOS
from ...core.decisions import Refusal
from ...ir.nodes import constant, in_place_pairs, name_of
from ...kernels.matmul.match import is_expanded
from ...kernels.matmul.norms import MOST_COLUMNS
from ...kernels.split_k import MOST_RESULTS
from .bundles import invariants_of
from .estimates import Estimates
from .groups import Group, of_nodes
from .nodes import CALL_TIR, Graph, Node

_MOST_NODES, _MOST_TENSORS = 64, 48  # of a group
_LONGEST_CHAIN = 256  # nodes
_MOST_COPIES, _MOST_COPIED = 16, 12  # groups that compute the same value, and the nodes that they repeat
_MOST_SIBLINGS = 4  # readers of one tensor, up to which they are tried together
_LEAST_EXPANSION = 1.5  # of quantised weights' bytes
_MOST_LOSS = 2  # the factor on a product's time, up to which those are not written out
_LEAST_GAIN = LAUNCH_NANOS * 0.4  # so that no join turns on an estimate's noise

Refusals = dict[tuple[Group, Group], Refusal]  # by the producer and the consumer


class _Change(NamedTuple):
    old: Sequence[Group]
    new: Sequence[Group]
    gain: float


class Planner:
    """Groups a graph's nodes. A view has no group, and is part of each that needs it."""

    def __init__(self, graph: Graph, estimates: Estimates, mod: ir.IRModule) -> None:
        self.graph = graph
        self.estimates = estimates
        self.groups: dict[Group, None] = {}
        self.refusals: Refusals = {}
        self._maker: dict[ir.Expr, Group] = {}
        self._readers: dict[ir.Expr, dict[Group, None]] = defaultdict(dict)
        self._later = _orderings(graph, mod)
        self._queue: list[tuple[tuple[int, int, bool], int, int, Group, Group]] = []
        self._set_aside: set[ir.Expr] = set()
        self._count = itertools.count()
        for nodes in _chains(graph):
            self._add(of_nodes(nodes))

    def planned(self) -> list[Group]:
        """The groups, in an order in which they can run."""
        self._set_aside = invariants_of(list(self.groups), self.graph, self.estimates)
        for group in self.groups:
            self._queue_producers(group)
        self._work()
        for group in list(self.groups):
            self._join_siblings(group)
        return self._in_order()

    def _add(self, group: Group) -> None:
        self.groups[group] = None
        self._maker |= dict.fromkeys(group.outputs, group)
        for tensor in self._needs(group):
            self._readers[tensor][group] = None

    def _apply(self, change: _Change) -> None:
        for group in change.old:
            del self.groups[group]
            for tensor in self._needs(group):
                del self._readers[tensor][group]
            for tensor in group.outputs:
                del self._maker[tensor]
        for group in change.new:
            self._add(group)
        for group in change.new:
            self._queue_producers(group)
            for consumer in self._consumers(group):
                self._enqueue(group, consumer)

    def _needs(self, group: Group) -> list[ir.Expr]:
        earlier = (node.before for node in group.nodes if node.before is not None)
        return list(dict.fromkeys([*map(self.graph.root, group.inputs), *earlier]))

    def _producers(self, group: Group) -> list[Group]:
        return list(dict.fromkeys(self._maker[x] for x in self._needs(group) if x in self._maker))

    def _consumers(self, group: Group) -> list[Group]:
        return list(dict.fromkeys(reader for x in group.outputs for reader in self._readers[x]))

    def _successors(self, group: Group) -> list[Group]:
        later = (self._maker[x.outputs[0]] for node in group.nodes for x in self._later.get(node, ()))
        return list(dict.fromkeys([*self._consumers(group), *later]))

    def _position(self, group: Group) -> int:
        return self.graph.position[group.nodes[-1]]

    def _queue_producers(self, group: Group) -> None:
        for producer in self._producers(group):
            self._enqueue(producer, group)

    def _enqueue(self, producer: Group, consumer: Group) -> None:
        is_aside = producer.outputs[0] in self._set_aside and consumer.outputs[0] not in self._set_aside
        if producer.operators and consumer.operators and not is_aside:
            order = self._priority(producer, consumer), self._position(consumer), next(self._count)
            heapq.heappush(self._queue, (*order, producer, consumer))

    def _priority(self, producer: Group, consumer: Group) -> tuple[int, int, bool]:
        """The least goes first. Work that widens its data waits for its readers, who do it for less."""
        size = self.estimates.bytes_of
        passed = [x for x in producer.outputs if consumer in self._readers[x]]
        saved = sum(size(x) * (1 if len(self._readers[x]) > 1 or x in self.graph.kept else 2) for x in passed)
        is_prologue = consumer.multiplies and not producer.multiplies and not self._is_a_copy(producer)
        widens = not consumer.reduces and max(map(size, consumer.outputs)) > max(map(size, passed), default=0)
        return 2 if is_prologue else int(widens and producer.reduces), -saved, not producer.multiplies

    def _is_a_copy(self, group: Group) -> bool:
        """Whether it only moves a tensor that others read too, so that both forms would be stored."""
        moves = all(operator.moves for operator in group.operators)
        return moves and any(x in self._maker and len(self._readers[x]) > 1 for x in self._needs(group))

    def _work(self) -> None:
        while self._queue:
            *_, producer, consumer = heapq.heappop(self._queue)
            is_open = (producer, consumer) not in self.refusals
            if is_open and producer in self.groups and consumer in self.groups:
                self._try(producer, consumer)

    def _try(self, producer: Group, consumer: Group) -> None:
        changes = []
        try:
            changes.append(self._joined([producer, consumer]))
        except Refusal as refusal:
            self.refusals[producer, consumer] = refusal
        others = [self._computed_again(producer)]
        if not changes:
            others += [self._with_all_maps(consumer, producer), self._with_unpacking(consumer, producer)]
        if changes := [*changes, *filter(None, others)]:
            self._apply(max(changes, key=lambda change: change.gain))

    def _joined(self, old: Sequence[Group]) -> _Change:
        """The change that puts one group in place of these. Raises Refusal if it is illegal, or no faster."""
        stored = [x for group in old for x in group.outputs]
        outputs = [x for x in stored if x in self.graph.kept or not self._readers[x].keys() <= set(old)]
        union = self._union(old, outputs)
        self._require_no_cycle(old)
        return self._weighed(old, [union])

    def _joined_if_better(self, old: Sequence[Group]) -> _Change | None:
        try:
            return self._joined(old)
        except Refusal:
            return None

    def _computed_again(self, producer: Group) -> _Change | None:
        """The change that gives each of several consumers its own copy of a producer that only maps."""
        consumers = self._consumers(producer)
        is_free = self.graph.kept.isdisjoint(producer.outputs) and all(
            n.whole is None for n in producer.nodes
        )
        is_small = 1 < len(consumers) <= _MOST_COPIES and len(producer.nodes) <= _MOST_COPIED
        if producer.reduces or not is_free or not is_small:
            return None
        try:
            new = [self._union([producer, each], each.outputs) for each in consumers]
            for consumer in consumers:
                self._require_order_kept(producer, consumer)
            return self._weighed([producer, *consumers], new)
        except Refusal:
            return None

    def _with_all_maps(self, consumer: Group, producer: Group) -> _Change | None:
        """The change that gives a product both of its computed factors, where one alone may not pay."""
        own = (group for group in self._producers(consumer) if self._consumers(group) == [consumer])
        maps = [group for group in own if not group.reduces and not all(x.moves for x in group.operators)]
        if not consumer.multiplies or len(maps) < 2 or producer is not maps[0]:
            return None
        return self._joined_if_better([*maps, consumer])

    def _with_unpacking(self, consumer: Group, producer: Group) -> _Change | None:
        """The change that gives a product all the steps that make its quantised weights at once."""
        steps = [producer] if consumer.multiplies or consumer.is_thin else []
        for step in steps:
            steps += (group for group in self._producers(step) if self._consumers(group) == [step])
        are_maps = all(group.operators and not group.reduces for group in steps)
        if len(steps) < 2 or not are_maps or not any(map(self._unpacks, steps)):
            return None
        return self._joined_if_better([*reversed(steps), consumer])

    def _siblings(self, group: Group) -> list[Group]:
        """Those that read its largest input. For a thin product, they are the thin ones of its vectors."""
        if group.is_thin:
            readers = (
                other
                for x in self._needs(group)
                for other in self._readers[x]
                if len(self._readers[x]) <= _MOST_SIBLINGS
            )
            return [other for other in dict.fromkeys(readers) if other is not group and other.is_thin]
        if not group.operators or group.multiplies or not group.inputs:
            return []
        largest = self.graph.root(max(group.inputs, key=self.estimates.bytes_of))
        others = [other for other in self._readers[largest] if other is not group and other.operators]
        alike = [other for other in others if other.reduces == group.reduces and not other.multiplies]
        return alike if len(others) < _MOST_SIBLINGS else []

    def _join_siblings(self, group: Group) -> None:
        """Joins groups that read the same tensor, as a mean and a variance do, or queries and keys."""
        for other in self._siblings(group) if group in self.groups else ():
            if self._position(other) < self._position(group):
                continue
            if not (change := self._joined_if_better([group, other])):
                continue
            self._apply(change)
            self._work()
            return self._join_siblings(change.new[0])

    def _union(self, old: Sequence[Group], outputs: Iterable[ir.Var]) -> Group:
        if not all(group.operators for group in old):
            raise Refusal("opaque", "one of them is no formula")
        nodes = {node for group in old for node in group.nodes}
        for tensor in (x for group in old for x in group.inputs):
            if self.graph.maker.get(self.graph.root(tensor)) in nodes:
                nodes.update(self.graph.views_to(tensor))
        ordered = sorted(nodes, key=self.graph.position.__getitem__)
        wanted = set(outputs)
        union = Group(tuple(ordered), tuple(x for node in ordered for x in node.outputs if x in wanted))
        if (
            sum(not node.is_view for node in nodes) > _MOST_NODES
            or len(union.inputs) + len(union.outputs) > _MOST_TENSORS
        ):
            raise Refusal("too-large", "one kernel would have too many operators or tensors")
        written = [node.whole for node in ordered if node.whole is not None]
        read = (self.graph.maker.get(self.graph.root(x)) for node in ordered for x in node.tensors)
        if len(set(written)) < len(written) or any(node and node.whole in set(written) for node in read):
            raise Refusal("in-place", "one writes a part of a tensor that the other uses")
        _require_a_chance(union)
        return union

    def _require_no_cycle(self, old: Sequence[Group]) -> None:
        """Refuses groups of which one needs another through a third, which could then run nowhere."""
        inside = set(old)
        pending = [group for each in old for group in self._successors(each) if group not in inside]
        if not pending or all(self._successors(each) == [old[-1]] for each in old[:-1]):
            return
        seen = set(pending)
        while pending:
            for group in self._successors(pending.pop()):
                if group in inside:
                    raise Refusal("cycle", "another kernel must run between them")
                if group not in seen:
                    seen.add(group)
                    pending.append(group)

    def _require_order_kept(self, producer: Group, consumer: Group) -> None:
        """Refuses to move the producer's reads past a write in place."""
        if any(node in self._later for node in producer.nodes):
            self._require_no_cycle([producer, consumer])

    def _weighed(self, old: Sequence[Group], new: Sequence[Group]) -> _Change:
        apart = [self.estimates.of(group) for group in old]
        if not apart[0].is_planned and _is_epilogue(old, new):  # Other schedules take that too.
            return _Change(old, new, apart[1].nanos)
        ask = self.estimates.of_one_rule if all(each.is_whole for each in apart) else self.estimates.of
        together = 0.0
        before = sum(each.nanos for each in apart)
        for group in new:
            if not (estimate := ask(group)) or not estimate.is_planned:
                raise Refusal("no-rule", "no rule takes both")
            is_rescued = len(new) == 1 and estimate.is_whole and not all(x.is_planned for x in apart)
            is_product = len(old) == 2 and (group.multiplies or group.is_thin)
            if is_rescued or (is_product and estimate.nanos < before * _MOST_LOSS and self._unpacks(old[0])):
                return _Change(old, new, apart[0].nanos)
            together += estimate.nanos
            if together > before - _LEAST_GAIN:
                times = f"{together / 1000:.1f} µs, and apart {before / 1000:.1f}"
                raise Refusal("slower", f"there is no clear gain: together they would take about {times}")
        return _Change(old, new, before - together)

    def _unpacks(self, group: Group) -> bool:
        """Whether it expands quantised weights. Users choose those to save memory."""
        before, after = (sum(map(self.estimates.bytes_of, each)) for each in (group.inputs, group.outputs))
        converts = any(is_expanded(f.value) for operator in group.operators for f in operator.formulas)
        is_first = not self._producers(group) and len(self._consumers(group)) == 1
        return converts and is_first and not group.reduces and after > before * _LEAST_EXPANSION

    def _in_order(self) -> list[Group]:
        """As near as can be to the order of the source, which keeps few tensors alive."""
        waiting = dict.fromkeys(self.groups, 0)
        for group in self.groups:
            for later in self._successors(group):
                waiting[later] += 1
        ready = [(self._position(group), next(self._count), group) for group, n in waiting.items() if not n]
        heapq.heapify(ready)
        ordered = []
        while ready:
            ordered.append(heapq.heappop(ready)[-1])
            for later in self._successors(ordered[-1]):
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, (self._position(later), next(self._count), later))
        assert len(ordered) == len(self.groups), "the groups have a cycle"
        return ordered


def _require_a_chance(group: Group) -> None:
    """Refuses, without asking the rules, a product of another sum's results, or with a large sum after it."""
    if not group.multiplies:
        return
    product = next(node for node in group.nodes if node.operator and node.operator.multiplies)
    may_be_split = (
        math.prod(constant(n) or math.inf for n in product.outputs[0].ty.shape.values) <= MOST_RESULTS
    )
    after_a_sum: set[ir.Expr] = set()
    for node, operator in zip(group.nodes, group.operators, strict=True):
        follows = not after_a_sum.isdisjoint(node.tensors)
        is_norm = follows and (operator.terms <= MOST_COLUMNS or may_be_split)
        if follows if operator.multiplies else operator.reduces and not is_norm:
            raise Refusal("two-sums", "one sums what the other has summed")
        after_a_sum.update(node.outputs if follows or operator.reduces else ())


def _is_epilogue(old: Sequence[Group], new: Sequence[Group]) -> bool:
    """Whether the second of two groups is element-wise work on the first one's only result."""
    if len(old) != 2 or not old[0].reduces or len(old[0].outputs) != 1 or len(new[0].outputs) != 1:
        return False
    (result,) = old[0].outputs
    places = ((node, i) for node in old[1].nodes for i, x in enumerate(node.inputs) if x.same_as(result))
    reads = [i in node.operator.in_step for node, i in places if node.operator]
    return bool(reads) and all(reads) and all(operator.in_step for operator in old[1].operators)


def _chains(graph: Graph) -> list[list[Node]]:
    """The first groups. An element-wise node joins its readers if they are one chain, and read it in step.

    A chain after a reduction ends where its type widens, or where it meets another's, so that the reduction
    can take just its own part.
    """
    sums: dict[ir.Expr, frozenset[Node]] = {}
    for node in graph.nodes:
        own = frozenset([node] if node.operator and node.operator.reduces else ())
        inputs = [node.inputs[i] for i in node.operator.in_step] if node.operator else []
        inputs = node.inputs[:1] if node.is_view else inputs
        sums |= dict.fromkeys(node.outputs, own.union(*(sums.get(x, ()) for x in inputs)))
    chain_of: dict[Node, list[Node]] = {}
    chains: list[list[Node]] = []
    for node in reversed([node for node in graph.nodes if not node.is_view]):
        chain = None
        is_free = node.whole is None and node.outputs[0] not in graph.kept
        if node.operator and node.operator.keeps_rows and is_free:
            readers = graph.readers(node.outputs[0])
            own = sums[node.outputs[0]]
            is_apart = own and any(sums[reader.outputs[0]] != own for reader in readers)
            is_apart = is_apart or (own and any(_widens(node.outputs[0], reader) for reader in readers))
            if not is_apart and all(_reads_in_step(reader, node.outputs[0]) for reader in readers):
                chain = chain_of[readers[0]]
                chain = chain if all(chain_of[reader] is chain for reader in readers) else None
        if chain is None or not _has_room(chain):
            chains.append(chain := [])
        chain.insert(0, node)
        chain_of[node] = chain
    return chains[::-1]


def _reads_in_step(reader: Node, tensor: ir.Var) -> bool:
    places = {i for i, x in enumerate(reader.inputs) if x.same_as(tensor)}
    return bool(reader.operator) and not reader.is_view and places <= reader.operator.in_step  # type: ignore[union-attr]


def _widens(tensor: ir.Var, reader: Node) -> bool:
    return bool(reader.operator) and reader.outputs[0].ty.dtype.dtype.bits > max(
        tensor.ty.dtype.dtype.bits, 8
    )


def _has_room(chain: list[Node]) -> bool:
    return len(chain) < _LONGEST_CHAIN and len(Group(tuple(chain), ()).inputs) < _MOST_TENSORS // 2


def _orderings(graph: Graph, mod: ir.IRModule) -> dict[Node, list[Node]]:
    """For a node, those that must come after it although they do not read it.

    A scatter comes after the other readers of the tensor that it may update in place. Calls of foreign
    functions, such as a KV cache's, keep their order.
    """
    later = defaultdict(list)
    foreign = []
    for node in (node for node in graph.nodes if not node.operator):
        call = node.bindings[0].value
        if name_of(call) == CALL_TIR:
            for source, _ in in_place_pairs(mod[call.args[0]]):
                for reader in graph.users(graph.root(call.args[1].fields[source])):
                    if graph.position[reader] < graph.position[node]:
                        later[reader].append(node)
        elif isinstance(call, ir.Call):
            foreign.append(node)
    for earlier, node in itertools.pairwise(foreign):
        later[earlier].append(node)
    return dict(later)
