"""The graph that is planned: a run of a dataflow block's bindings, with a node for each call."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, relax, tirx

from ...compute.computation import Formula
from ...ir.build import substitute
from ...ir.nodes import constant, name_of, nodes_in
from ..elements import shape_of
from .operators import Operator, operator_of, same_shape, sizes_in

CALL_TIR = "relax.call_tir"


@dataclass(eq=False)
class Node:
    """A call of an operator, or a binding that the planner leaves as it is.

    Attributes:
        inputs: An operator's arguments, or the variables that a binding uses.
        bindings: Those that it was read from. A node that the planner made has none.
        is_view: Its result is its first input in another shape, and needs no kernel.
        whole: For a node that writes one part of a tensor, the tensor's last state.
        before: That tensor's state before this node, unless it writes the first part.
    """

    operator: Operator | None
    inputs: list[ir.Expr]
    outputs: list[ir.Var]
    bindings: list[relax.Binding] = field(default_factory=list)
    is_view: bool = False
    whole: ir.Var | None = None
    before: ir.Var | None = None

    @functools.cached_property
    def tensors(self) -> list[ir.Expr]:
        """The inputs that are no scalars."""
        return [x for x in self.inputs if not ir.is_prim_expr(x)]

    @functools.cached_property
    def sizes(self) -> dict[ir.Var, ir.Expr]:
        """The value of each of the operator's symbolic sizes and scalar parameters."""
        values: dict[ir.Var, ir.Expr] = {}
        for param, arg in self.arguments:
            pairs = zip(param.shape, shape_of(arg) or (), strict=False) if tirx.is_buffer_var(param) else ()
            values |= {n: size.astype(n.ty.dtype) for n, size in pairs if isinstance(n, ir.Var)}
        return values | {param: arg for param, arg in self.arguments if ir.is_prim_expr(arg)}

    @property
    def arguments(self) -> list[tuple[ir.Var, ir.Expr]]:
        assert self.operator
        return list(zip(self.operator.params, [*self.inputs, *self.outputs], strict=True))


class Graph:
    """Nodes in an order in which they can run.

    Attributes:
        escaping: The variables that are used after the graph.
    """

    def __init__(self, nodes: Sequence[Node], escaping: Collection[ir.Var]) -> None:
        self.escaping = escaping
        self.nodes = _without_unused(nodes, escaping)
        self.position = {node: i for i, node in enumerate(self.nodes)}
        self.maker: dict[ir.Expr, Node] = {var: node for node in self.nodes for var in node.outputs}
        self._readers: dict[ir.Expr, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.tensors):
                self._readers[tensor].append(node)

    def readers(self, tensor: ir.Expr) -> list[Node]:
        return self._readers.get(tensor, [])

    def views_to(self, tensor: ir.Expr) -> list[Node]:
        """The views that lead to the tensor from the one that has its memory."""
        node = self.maker.get(tensor)
        return [*self.views_to(node.inputs[0]), node] if node and node.is_view else []

    def root(self, tensor: ir.Expr) -> ir.Expr:
        """The tensor that has its memory."""
        while (node := self.maker.get(tensor)) and node.is_view:
            tensor = node.inputs[0]
        return tensor

    def users(self, tensor: ir.Expr) -> list[Node]:
        """The nodes that read the tensor or a view of it, without the views."""
        each = (self.users(node.outputs[0]) if node.is_view else [node] for node in self.readers(tensor))
        return list(dict.fromkeys(node for nodes in each for node in nodes))

    @functools.cached_property
    def kept(self) -> set[ir.Expr]:
        """The tensors whose memory is used after the graph."""
        return set(map(self.root, self.escaping))


def _without_unused(nodes: Sequence[Node], escaping: Collection[ir.Var]) -> list[Node]:
    needed = set(escaping)
    used = []
    for node in reversed(nodes):
        if node.operator is None or not needed.isdisjoint(node.outputs):
            needed.update(node.tensors, [node.before])
            used.append(node)
    return used[::-1]


OperatorOf = Callable[[ir.GlobalVar, int], Operator | None]  # takes the callee and its number of inputs


def graphs_of(block: relax.DataflowBlock, operators: OperatorOf) -> Iterator[Graph]:
    """Nothing may move past a binding that defines sizes or changes a tensor, so each is a graph alone."""
    bindings = list(block.bindings)
    uses = [list(dict.fromkeys(_variables_in(binding.value))) for binding in bindings]
    last_use = {var: i for i, used in enumerate(uses) for var in used}
    cuts = [cut for i, binding in enumerate(bindings) if _is_barrier(binding) for cut in (i, i + 1)]
    for first, end in zip([0, *cuts], [*cuts, len(bindings)], strict=True):
        own = [binding.var for binding in bindings[first:end]]
        escaping = {v for v in own if not isinstance(v, relax.DataflowVar) or last_use.get(v, 0) >= end}
        yield Graph(_nodes_of(bindings[first:end], uses[first:end], escaping, operators), escaping)


def _variables_in(value: ir.Expr) -> list[ir.Var]:
    return [var for var in nodes_in(value, ir.Var) if not ir.is_prim_expr(var)]


def _is_barrier(binding: relax.Binding) -> bool:
    return not isinstance(binding, relax.VarBinding) or "inplace" in (name_of(binding.value) or "")


def _nodes_of(
    bindings: list[relax.Binding], uses: list[list[ir.Var]], escaping: set[ir.Var], operators: OperatorOf
) -> list[Node]:
    readers = defaultdict(list)
    for binding, used in zip(bindings, uses, strict=True):
        for var in used:
            readers[var].append(binding)
    nodes = []
    items: set[ir.Var] = set()
    for binding, used in zip(bindings, uses, strict=True):
        if binding.var in items:
            continue
        node = _call_of(binding, None if binding.var in escaping else readers[binding.var], operators)
        nodes.append(node or Node(None, used, [binding.var], [binding]))
        items.update(node.outputs if node else ())
    return nodes


def _call_of(binding: relax.Binding, readers: list[Any] | None, operators: OperatorOf) -> Node | None:
    """The node for a `call_tir` of an operator. Several results must be taken apart by their `readers`."""
    call = binding.value
    if _is_barrier(binding) or name_of(call) != CALL_TIR or len(call.args) > 2:
        return None
    args = getattr(call.args[1], "fields", None)
    if args is None or not (operator := operators(call.args[0], len(args))):
        return None
    node = Node(operator, list(args), [binding.var], [binding])
    if isinstance(binding.var.ty, relax.TupleType):
        if readers is None or not all(isinstance(each.value, relax.TupleGetItem) for each in readers):
            return None
        items = {each.value.index: each.var for each in readers if not _is_barrier(each)}
        if len(items) < len(readers):
            return None
        kinds = enumerate(binding.var.ty.fields)
        node.outputs = [items[i] if i in items else relax.DataflowVar("unused", kind) for i, kind in kinds]
        node.bindings += readers
    return node if _fits(node, operator) else None


def _fits(node: Node, operator: Operator) -> bool:
    """Whether the arguments are proved to have the parameters' types, and give all the operator's sizes."""
    if len(operator.params) != len(node.inputs) + len(node.outputs):
        return False
    for param, arg in node.arguments:
        if not tirx.is_buffer_var(param):
            if not ir.is_prim_expr(arg) or arg.ty != param.ty:
                return False
            continue
        shape = shape_of(arg)
        if shape is None or param.dtype != arg.ty.dtype.dtype:
            return False
        if not same_shape(substitute(list(param.shape), node.sizes) if node.sizes else param.shape, shape):
            return False
    return True


def new_tensor(like: ir.Expr, shape: Sequence[ir.Expr]) -> ir.Var:
    kind = relax.TensorType(list(shape), like.ty.dtype.dtype, like.ty.vdevice)
    return relax.DataflowVar(getattr(like, "name", "constant"), kind)


def buffer_for(tensor: ir.Expr, name: str) -> ir.Var:
    return tirx.decl_buffer(shape_of(tensor), tensor.ty.dtype.dtype, name, layout=None)


def axes_over(shape: Sequence[ir.Expr]) -> tuple[list[ir.Expr], dict[ir.Var, ir.Expr]]:
    """An index into a tensor of that shape, and the extent of each of its variables."""
    at = [n * 0 if constant(n) == 1 else ir.Var(f"i{i}", n.ty) for i, n in enumerate(shape)]
    return at, {i: n for i, n in zip(at, shape, strict=True) if isinstance(i, ir.Var)}


def moving(name: str, source: ir.Expr, result: ir.Var, place: Callable[[list[ir.Expr]], Any]) -> Node:
    """A node that copies to each index of the result the source's element at `place(index)`."""
    old, new = buffer_for(source, "source"), buffer_for(result, name)
    at, axes = axes_over(new.shape)
    formula = Formula(tirx.BufferLoad(new, at), tirx.BufferLoad(old, list(place(at))), axes, {}, True)
    return node_of(name, {old: source}, {new: result}, [formula])


def node_of(
    name: str, inputs: dict[ir.Var, ir.Expr], outputs: dict[ir.Var, ir.Var], formulas: list[Formula]
) -> Node:
    """A node for formulas in the graph's own sizes. The buffers map to their tensors."""
    sizes = hidden_sizes([*inputs, *outputs], formulas)
    operator = operator_of(name, [*inputs, *sizes, *outputs], formulas)
    return Node(operator, [*inputs.values(), *sizes], list(outputs.values()))


def hidden_sizes(params: Sequence[ir.Var], formulas: Sequence[Formula]) -> list[ir.Var]:
    """The sizes and scalars that are no axis of a parameter, so that a function must take them itself."""
    buffers = [*params, *(formula.target.source for formula in formulas)]
    used = sizes_in([[x.shape for x in buffers], [[f.value, *f.reduced.values()] for f in formulas]])
    own = {var for formula in formulas for var in (*formula.axes, *formula.reduced)}
    own |= {n for param in params for n in param.shape}
    return [var for var in used if ir.is_prim_expr(var) and var not in own]
