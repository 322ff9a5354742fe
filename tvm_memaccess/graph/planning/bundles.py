"""Gives one launch to the small kernels that read only a graph's arguments, such as transposes of filters."""

from tvm import ir

from ...ir.nodes import constant, loads_in
from .estimates import Estimates
from .groups import Group
from .nodes import Graph, Node

LARGEST_BYTES = 5 << 18  # of one kernel's results. A larger one is worth its own launch.
_LEAST_ROOM, _MOST_ROOM = 1 << 20, 8 << 20  # for a bundle's results, which are all alive at once
_LEAST_INVARIANTS, _LEAST_USES, _MOST_INVARIANT_BYTES = 6, 16, 64 << 10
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


def invariants_of(groups: list[Group], graph: Graph, estimates: Estimates) -> set[ir.Expr]:
    """Small tensors that are computed from arguments alone, and are broadcast, as a batch norm's scales are.

    Their readers would compute them again and again. If there are several, they wait for a bundle instead.
    """
    found: set[ir.Expr] = set()
    for group in (group for group in groups if group.operators and not group.reduces):
        size = sum(map(estimates.bytes_of, group.outputs))
        roots = list(map(graph.root, group.inputs))
        is_first = bool(roots) and all(x in found or x not in graph.maker for x in roots)
        readers = [
            x for output in group.outputs for node in _operators_on(output, graph) for x in node.outputs
        ]
        is_reused = max(map(estimates.bytes_of, readers), default=0) >= size * _LEAST_USES
        if is_first and is_reused and size <= _MOST_INVARIANT_BYTES and _is_costly(group):
            found.update(group.outputs)
    return found if len(found) >= _LEAST_INVARIANTS else set()


def _operators_on(tensor: ir.Var, graph: Graph) -> list[Node]:
    return [node for node in graph.users(tensor) if node.operator]


def _is_costly(group: Group) -> bool:
    return sum(len(loads_in(f.value)) for operator in group.operators for f in operator.formulas) > len(
        group.nodes
    )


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
