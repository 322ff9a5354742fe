"""Turns an assignment to some rows of an argument, such as a KV cache's append, into a store in place.

It is then an operator like any other, which can join the kernel that computes those rows.
"""

from collections.abc import Mapping

from tvm import ir, tirx

from ...compute.computation import PART, Formula
from ...ir.nodes import constant, in_place_pairs, name_of
from ...kernels.plain import outer_loops
from ...kernels.scatter import SCATTER
from .nodes import CALL_TIR, Graph, Node
from .operators import operator_of


def with_appends(graph: Graph, mod: ir.IRModule, replaced: Mapping[ir.Expr, ir.Var]) -> Graph:
    """`replaced` has each argument with just one use, by the tensor that is its new content."""
    nodes = [_as_store(node, mod, replaced) or node for node in graph.nodes]
    return graph if nodes == graph.nodes else Graph(nodes, graph.escaping)


def _as_store(node: Node, mod: ir.IRModule, replaced: Mapping[ir.Expr, ir.Var]) -> Node | None:
    if node.operator or (result := node.outputs[0]) not in replaced:
        return None
    call = node.bindings[0].value
    if name_of(call) != CALL_TIR or (func := mod[call.args[0]]).attrs.get(SCATTER) != "assign":
        return None
    old, *inputs = call.args[1].fields
    if not in_place_pairs(func) or not old.same_as(replaced[result]):
        return None
    loops, store = outer_loops(tirx.stmt_list(func.body.block.body)[1])
    axes = {loop.loop_var: loop.extent for loop in loops}
    # If each loop is an index by itself, no two points collide, whatever the other indices look up.
    if not isinstance(store, tirx.BufferStore) or not axes or not set(store.indices).issuperset(axes):
        return None
    if not all(constant(n) for param in func.params[1:] for n in getattr(param, "shape", [param])):
        return None
    formula = Formula(store.buffer[tuple(store.indices)], store.value, axes, {}, True, notes={PART: True})
    operator = operator_of("append", list(func.params)[1:], [formula])
    return Node(operator, inputs, [result], whole=result, before=old)
