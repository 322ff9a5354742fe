"""Finds the nodes that move no element, alone or together with those before them. They need no kernel."""

from dataclasses import replace

from tvm import ir, relax

from ...ir.nodes import name_of
from ..elements import reshaped
from .estimates import Estimates
from .nodes import CALL_TIR, Graph, Node, moving

_MOST_MOVES = 6  # that may cancel each other


def with_views(graph: Graph, estimates: Estimates) -> Graph:
    nodes = []
    makers: dict[ir.Expr, Node] = {}
    returned: set[ir.Expr] = set()
    for node in graph.nodes:
        if not node.is_view and (source := _source_of(node, makers, estimates)) is not None:
            root = source
            while root in makers and makers[root].is_view:
                root = makers[root].inputs[0]
            if isinstance(node.outputs[0], relax.DataflowVar):
                node = _view(node, source)
            elif _is_new(root, makers) and root not in returned:  # A result shares memory with nothing else.
                returned.add(root)
                node = _view(node, source)
        nodes.append(node)
        makers |= dict.fromkeys(node.outputs, node)
    return Graph(nodes, graph.escaping)


def _source_of(node: Node, makers: dict[ir.Expr, Node], estimates: Estimates) -> ir.Expr | None:
    """The nearest tensor that has the same elements as the node's result, in the same order."""
    chain: list[Node] = []
    earlier: Node | None = node
    while earlier and earlier.operator and earlier.operator.moves and len(chain) < _MOST_MOVES:
        chain.insert(0, earlier)
        if len(earlier.tensors) != 1 or earlier.whole is not None:
            return None
        if (len(chain) == 1 or not earlier.is_view) and estimates.is_view(chain):
            return earlier.tensors[0]
        earlier = makers.get(earlier.tensors[0])
    return None


def _is_new(tensor: ir.Expr, makers: dict[ir.Expr, Node]) -> bool:
    """Whether a kernel of the graph makes it, and it is no result itself."""
    node = makers.get(tensor)
    is_computed = node is not None and (bool(node.operator) or name_of(node.bindings[0].value) == CALL_TIR)
    return is_computed and isinstance(tensor, relax.DataflowVar)


def _view(node: Node, source: ir.Expr) -> Node:
    (result,) = node.outputs
    if not source.same_as(node.inputs[0]):
        node = moving(
            "reshape", source, result, lambda at: reshaped(at, result.ty.shape.values, source.ty.shape.values)
        )
    return replace(node, is_view=True)
