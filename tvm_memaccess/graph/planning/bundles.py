"""Gives one launch to the small kernels that read only a graph's arguments, such as transposes of filters."""

from ...ir.nodes import constant
from .estimates import Estimates
from .groups import Group
from .nodes import Graph

LARGEST_BYTES = 5 << 18  # of one kernel's results. A larger one is worth its own launch.
_LEAST_ROOM, _MOST_ROOM = 1 << 20, 8 << 20  # for a bundle's results, which are all alive at once
_MOST_KERNELS, _MOST_NODES = 64, 8  # of a bundle, and of each of its kernels


def with_bundles(groups: list[Group], graph: Graph, estimates: Estimates) -> list[Group]:
    """Each bundle runs in the place of its first member."""
    sizes = {group: sum(map(estimates.bytes_of, group.outputs)) for group in groups if group.operators}
    room = min(max(max(sizes.values(), default=0) // 2, _LEAST_ROOM), _MOST_ROOM)
    runs: list[list[Group]] = []
    filling: list[Group] = []
    for group in groups:
        if not _may_be_bundled(group, graph, estimates) or sizes[group] > LARGEST_BYTES:
            runs.append([group])
        elif 0 < len(filling) < _MOST_KERNELS and sum(sizes[each] for each in (*filling, group)) <= room:
            filling.append(group)
        else:
            runs.append(filling := [group])
    return [run[0] if len(run) == 1 else _bundle(run, graph) for run in runs]


def _may_be_bundled(group: Group, graph: Graph, estimates: Estimates) -> bool:
    if not group.operators or group.reduces or len(group.nodes) > _MOST_NODES:
        return False
    is_first = not any(graph.root(x) in graph.maker for x in group.inputs)
    is_inner = graph.kept.isdisjoint(group.outputs) and all(node.whole is None for node in group.nodes)
    is_fixed = all(constant(n) for x in group.outputs for n in x.ty.shape.values)
    return is_first and is_inner and is_fixed and estimates.of(group).is_whole


def _bundle(groups: list[Group], graph: Graph) -> Group:
    nodes = sorted({node for group in groups for node in group.nodes}, key=graph.position.__getitem__)
    return Group(tuple(nodes), tuple(x for group in groups for x in group.outputs), is_bundle=True)
