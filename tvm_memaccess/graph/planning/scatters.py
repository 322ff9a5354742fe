"""Has a scatter compute the values that only it reads, such as the messages gathered from a graph's nodes."""

import math
from collections import Counter
from dataclasses import replace

from tvm import ir, relax, s_tir, tirx

from ...core.decisions import Refusal
from ...ir.build import mapped, substitute
from ...ir.nodes import IN_PLACE, in_place_pairs, loads_in, name_of, nodes_in
from ...kernels.inlining import Routine, inlined
from ...kernels.plain import outer_loops
from ...kernels.scatter import SCATTER
from ..elements import shape_of
from .groups import Body, Group
from .nodes import CALL_TIR, Graph, Node
from .operators import sizes_in

_MOST_LOADS = 32  # in one value, with each use of a gathered index


def with_scatters_joined(groups: list[Group], graph: Graph, builder: relax.BlockBuilder) -> list[Group]:
    """That always gains, since the values are computed once either way, and are then never stored."""
    readers = Counter(graph.root(x) for group in groups for x in group.inputs)
    maps = {
        group.outputs[0]: group
        for group in groups
        if group.operators and not group.reduces and len(group.outputs) == 1 and group.nodes[-1].whole is None
    }
    result = {group: group for group in groups}
    for group in (group for group in groups if not group.operators):
        (node,) = group.nodes
        for tensor in map(graph.root, group.inputs):
            is_own = tensor in maps and readers[tensor] == 1 and tensor not in graph.kept
            if is_own and (joined := _absorbing(node, maps[tensor], graph, builder)):
                node = joined
                result[group] = Group((node,), group.outputs)
                del result[maps[tensor]]
    return list(result.values())


def _absorbing(scatter: Node, producer: Group, graph: Graph, builder: relax.BlockBuilder) -> Node | None:
    """The scatter's node with the producer's formulas inside, if it reads each of their results just once."""
    (binding,) = scatter.bindings
    call = binding.value
    if name_of(call) != CALL_TIR or SCATTER not in (func := builder.get()[call.args[0]]).attrs:
        return None
    args = list(call.args[1].fields)
    (result,) = producer.outputs
    places = [i for i, x in enumerate(args) if graph.root(x).same_as(result)]
    if len(places) != 1 or any(places[0] in pair for pair in in_place_pairs(func)):
        return None
    body = Body(group := Group((*producer.nodes, *graph.views_to(args[places[0]])), (args[places[0]],)))
    if sizes_in([[x.shape for x in body.params], [shape_of(x) or x for x in (*args, binding.var)]]):
        return None
    param = func.params[places[0]]
    fill, updates = tirx.stmt_list(func.body.block.body)
    axes = {loop.loop_var for loop in outer_loops(updates)[0]}
    reads = [load for load in loads_in(updates) if load.source.same_as(param)]
    if (
        param in set(nodes_in(fill, ir.Var))
        or len(reads) != 1
        or axes - set(nodes_in(reads[0].indices, ir.Var))
    ):
        return None
    sources = set(map(graph.root, group.inputs))
    if any(
        graph.root(args[i]) in sources and _count(args[i]) > _count(result) for i, _ in in_place_pairs(func)
    ):
        return None  # It could no longer update in place, and the copy would cost more than the values.
    routines: list[Routine] = []
    try:
        (formula,) = inlined(body.formulas, _MOST_LOADS, routines)
    except Refusal:
        return None
    if routines:
        return None

    def computed(load: ir.TensorLoad) -> ir.Expr:
        if not load.source.same_as(param):
            return load
        pairs = zip(formula.target.indices, load.indices, strict=True)
        return substitute(
            formula.value, {i: at.astype(i.ty.dtype) for i, at in pairs if isinstance(i, ir.Var)}
        )

    kept = [i for i in range(len(args)) if i != places[0]]
    params = [*(func.params[i] for i in kept), *body.params[:-1], func.params[-1]]
    new = tirx.PrimFunc(params, mapped(func.body, (ir.TensorLoad, computed)), func.ret_type, func.attrs)
    new = new.with_attr(
        IN_PLACE, [(kept.index(source), len(params) - 1) for source, _ in in_place_pairs(func)]
    )
    callee = builder.add_func(s_tir.renew_defs(new), f"fused_{group.name.removeprefix('fused_')}_scatter")
    inputs = [*(args[i] for i in kept), *group.inputs]
    call = builder.normalize(relax.call_tir(callee, inputs, binding.var.ty))
    return replace(scatter, inputs=inputs, bindings=[relax.VarBinding(binding.var, call)])


def _count(tensor: ir.Expr) -> int:
    return math.prod(map(int, tensor.ty.shape.values))
