"""Orders a graph's work as steps: *segments*, each of which is one launcher, and nodes that PyTorch runs."""

from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import fx

from .layouts import dense_order, have_same_layout, have_same_shape, is_empty
from .operators.factories import EMPTY
from .table import base_of, holds_nothing, is_view, tensors_in, why_foreign
from .triage import Triage


@dataclass(eq=False)
class Segment:
    """Nodes that our kernels compute one after another.

    Attributes:
        outputs: The nodes that get a new tensor, since a later step reads them.
        updates: For an argument of the graph, the node that is stored over it.
    """

    nodes: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)
    updates: dict[fx.Node, fx.Node] = field(default_factory=dict)


Step: TypeAlias = Segment | fx.Node


def steps_of(graph: fx.Graph, triage: Triage) -> list[Step]:
    """Splits the graph into steps, the last of which is its output node."""
    steps = _ordered(graph, triage)
    for argument, copy in triage.updates.items():
        _update_in_place(steps, argument, copy, triage)
    reads = [_reads(step, triage) for step in steps]
    for number, segment in enumerate(steps):
        if isinstance(segment, Segment):
            needed = set().union(*reads[number + 1 :]) - set(segment.updates.values())
            segment.outputs = [node for node in segment.nodes if node in needed]
    return [step for step in steps if not isinstance(step, Segment) or step.outputs or step.updates]


def _sources(node: fx.Node, triage: Triage) -> set[fx.Node]:
    """The nodes whose tensors `node` reads. We see through all free nodes, and PyTorch through views."""
    is_ours = node in triage.ours or node in triage.free
    found = set()
    pending = list(node.all_input_nodes)
    for source in pending:
        if source not in triage.free or not (is_ours or is_view(source)):
            found.add(source)
        elif tensors_in(source.meta.get("val")) and not holds_nothing(source):
            pending += [each for each in source.all_input_nodes if each not in pending]
    return found


def _reads(step: Step, triage: Triage) -> set[fx.Node]:
    nodes = [*step.nodes, *step.updates.values()] if isinstance(step, Segment) else [step]
    return set().union(*(_sources(node, triage) for node in nodes))


def _ordered(graph: fx.Graph, triage: Triage) -> list[Step]:
    """Groups the nodes. A segment ends only where we need what PyTorch computes from its results."""
    steps: list[Step] = []
    segment = Segment()
    waiting: list[fx.Node] = []  # PyTorch's nodes that must run after the segment
    inside: set[fx.Node] = set()  # the segment's nodes
    has_symbols = {node for node, _, _ in triage.symbols.values()}
    theirs = [node for node in graph.nodes if node not in triage.ours and node not in triage.free]
    needed = set().union(*(_sources(node, triage) for node in theirs))
    for node in graph.nodes:
        is_formula = node in triage.free and node in needed and _needs_a_kernel(node)
        if node.op in ("placeholder", "get_attr") or (node in triage.free and not is_formula):
            continue
        sources = _sources(node, triage)
        if node in triage.ours or is_formula:
            if not sources.isdisjoint(waiting) or not has_symbols.isdisjoint(waiting):
                steps += [segment, *waiting]
                segment = Segment()
                waiting = []
                inside = set()
            segment.nodes.append(node)
            inside.add(node)
        elif waiting or inside & sources or node.op == "output" or node in triage.updates.values():
            waiting.append(node)
        else:
            steps.append(node)
    return [*steps, segment, *waiting]


def _needs_a_kernel(node: fx.Node) -> bool:
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    return is_tensor and not holds_nothing(node) and node.target not in EMPTY


def _update_in_place(steps: list[Step], argument: fx.Node, copy: fx.Node, triage: Triage) -> None:
    """Has segments store the argument's later states over it, unless a later step reads an earlier one."""
    new = copy.args[1]
    like = argument.meta["val"]
    if why_foreign(like) or like.device != triage.device or like.is_neg() or dense_order(like) is None:
        return
    if is_empty(like) or not _fits(new, like) or not (new in triage.ours or new in triage.free):
        return
    states = {new}
    earlier = new
    while earlier.args and isinstance(earlier := earlier.args[0], fx.Node):
        if earlier in triage.ours and _fits(earlier, like) and have_same_layout(earlier.meta["val"], like):
            states.add(earlier)
    resident = argument
    for number, segment in enumerate(steps):
        if not isinstance(segment, Segment):
            continue
        own = [node for node in segment.nodes if node in states or node is base_of(new)]
        state = new if base_of(new) in own else next(reversed(own), None)
        later = set().union(*(_reads(step, triage) for step in steps[number + 1 :] if step is not copy))
        if state is None or resident in map(base_of, later):
            continue
        is_shared = any(state in other.updates.values() for other in steps if isinstance(other, Segment))
        if is_shared or (state in later and not have_same_layout(state.meta["val"], like)):
            continue
        if state is not new and state in map(base_of, _reads(steps[-1], triage)):
            continue
        segment.updates[argument] = resident = state
    if resident is new:
        steps.remove(copy)


def _fits(node: fx.Node, like: torch.Tensor) -> bool:
    own = node.meta.get("val")
    return isinstance(own, torch.Tensor) and own.dtype == like.dtype and have_same_shape(own, like)
