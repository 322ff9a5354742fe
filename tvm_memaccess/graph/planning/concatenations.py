"""Has the producers of a concatenation's parts write straight into it.

Each part gets a node that stores it at its place, which the planner then joins to the part's producer. A
concatenation of adjacent parts of a larger one becomes a slice of that, as in a DenseNet.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import tvm
from tvm import ir, tirx

from ...compute.axes import stride_of
from ...compute.computation import PART, Formula, divisor
from ...compute.vector_code import choice_parts
from ...core.arch import MAX_ACCESS_BYTES
from ...ir.build import substitute
from ...ir.nodes import constant
from .estimates import Estimates
from .nodes import Graph, Node, axes_over, buffer_for, moving, new_tensor, node_of
from .operators import same_shape

_MOST_PARTS = 256
_MOST_CHOSEN = 4  # parts, among which a reader can cheaply choose by itself


@dataclass(frozen=True)
class _Concatenation:
    node: Node
    axis: int
    parts: list[ir.Expr]

    def start(self, number: int) -> int:
        return sum(int(part.ty.shape.values[self.axis]) for part in self.parts[:number])

    def place_of(self, other: "_Concatenation") -> int | None:
        """The number of the part from which on this one has all of the other's."""
        count = len(other.parts)
        for first in range(len(self.parts) - count + 1) if other.axis == self.axis else ():
            if all(a.same_as(b) for a, b in zip(self.parts[first:], other.parts, strict=False)):
                return first
        return None


def with_parts_in_place(graph: Graph, estimates: Estimates) -> Graph:
    found: dict[ir.Expr, _Concatenation] = {}
    for node in graph.nodes:
        if own := _read(node):
            nested = (found[x].parts if x in found and found[x].axis == own.axis else [x] for x in own.parts)
            parts = [part for each in nested for part in each]
            found[node.outputs[0]] = replace(own, parts=parts) if len(parts) <= _MOST_PARTS else own
    pending = sorted(filter(_is_aligned, found.values()), key=lambda each: -len(each.parts))
    after: dict[Node, list[Node]] = defaultdict(list)
    instead: dict[Node, list[Node]] = {}
    while pending:
        whole, *pending = pending
        inner = [each for each in pending if whole.place_of(each) is not None]
        if not inner and not _pays(whole, graph, estimates):
            continue
        pending = [each for each in pending if not any(each is other for other in inner)]
        # A part from outside is copied just before it is first needed.
        first = min((each.node for each in (whole, *inner)), key=graph.position.__getitem__)
        makers = [graph.maker.get(part) for part in whole.parts]
        order = sorted(
            range(len(makers)), key=lambda i: graph.position[makers[i] or first] * 2 + bool(makers[i])
        )
        stores = _stores(whole, order)
        instead |= {each.node: [] for each in (whole, *inner)}
        for number, store in stores.items():
            (after[maker] if (maker := makers[number]) else instead[first]).append(store)
        for each in inner:
            instead[each.node].append(_slice(whole, each, stores))
    if not instead:
        return graph
    nodes = [new for node in graph.nodes for new in (*instead.get(node, [node]), *after.get(node, ()))]
    return Graph(nodes, graph.escaping)


def _read(node: Node) -> _Concatenation | None:
    """The node as a concatenation, if it chooses by one axis among whole tensors that lie end to end."""
    if not node.operator or len(node.operator.formulas) != 1 or node.operator.reduces:
        return None
    (formula,) = node.operator.formulas
    if not choice_parts(formula.value):
        return None
    tensors = dict(node.arguments)
    at, shape = list(formula.target.indices), list(formula.target.source.shape)
    for axis, var in enumerate(at):
        if not isinstance(var, ir.Var) or not (arms := _arms(formula.value, var, 0, constant(shape[axis]))):
            continue
        for value, first, end in arms:
            own = [*shape[:axis], tirx.const(end - first), *shape[axis + 1 :]]
            place = [*at[:axis], var - first, *at[axis + 1 :]]
            if not isinstance(value, ir.TensorLoad) or not same_shape(value.source.shape, own):
                return None
            within = _analyzer_for(formula, var, first, end)
            if any(constant(within.simplify(a - b)) != 0 for a, b in zip(value.indices, place, strict=True)):
                return None
        return _Concatenation(node, axis, [tensors[value.source] for value, _, _ in arms])
    return None


def _analyzer_for(formula: Formula, var: ir.Var, first: int, end: int) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    analyzer.bind(var, ir.Range(tirx.const(first, var.ty.dtype), tirx.const(end, var.ty.dtype)))
    return analyzer


def _arms(value: ir.Expr, var: ir.Var, first: int, end: int | None) -> list[tuple[ir.Expr, int, int]]:
    """The value for each range of the variable, in order. Empty if it chooses by anything else."""
    if end is None:
        return []
    if not (parts := choice_parts(value)):
        return [(value, first, end)]
    test, low, high = parts
    if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE) or "int" not in str(test.a.ty):
        return []
    margin = test.b - test.a if isinstance(test, tirx.LT | tirx.LE) else test.a - test.b
    margin -= int(isinstance(test, tirx.LT | tirx.GT))  # The test holds where this is at least 0.
    step = stride_of(margin, var)
    at_zero = constant(tvm.sym.Analyzer().simplify(substitute(margin, {var: var * 0})))
    if step not in (1, -1) or at_zero is None:
        return []
    middle = at_zero + 1 if step < 0 else -at_zero
    low, high = (low, high) if step < 0 else (high, low)
    halves = (_arms(low, var, first, middle), _arms(high, var, middle, end)) if first < middle < end else ()
    return [*halves[0], *halves[1]] if halves and all(halves) else []


def _is_aligned(whole: _Concatenation) -> bool:
    """Whether each line of each part is whole vectors."""
    lines = (math.prod(list(part.ty.shape.values)[whole.axis :]) for part in whole.parts)
    size = whole.parts[0].ty.dtype.dtype.itemsize
    return len(whole.parts) <= _MOST_PARTS and all(divisor(n) * size % MAX_ACCESS_BYTES == 0 for n in lines)


def _pays(whole: _Concatenation, graph: Graph, estimates: Estimates) -> bool:
    if all(_has_a_kernel(part, graph) for part in whole.parts):
        return True
    (result,) = whole.node.outputs
    users = [node.operator for node in graph.users(result)]
    can_choose = all(operator and not operator.multiplies for operator in users) and result not in graph.kept
    if can_choose and len(whole.parts) <= _MOST_CHOSEN:
        return False
    stores = _stores(whole, list(range(len(whole.parts))))
    copies = (store for number, store in stores.items() if not _is_computed(whole.parts[number], graph))
    return sum(estimates.nanos([store]) for store in copies) < estimates.nanos([whole.node]) / 2


def _is_computed(tensor: ir.Expr, graph: Graph) -> bool:
    node = graph.maker.get(graph.root(tensor))
    return bool(node and node.operator and not node.operator.moves)


def _has_a_kernel(tensor: ir.Expr, graph: Graph) -> bool:
    """Whether the tensor is the result of a reduction, or of element-wise work that will join one."""
    node = graph.maker.get(graph.root(tensor))
    if not node or not node.operator:
        return False
    own = (node.inputs[i] for i in sorted(node.operator.in_step))
    return node.operator.reduces or any(len(graph.users(x)) == 1 and _has_a_kernel(x, graph) for x in own)


def _stores(whole: _Concatenation, order: list[int]) -> dict[int, Node]:
    """By each part's number, the node that stores it. They run in that order."""
    (result,) = whole.node.outputs
    stores = {}
    before = None
    for number in order:
        state = result if number == order[-1] else new_tensor(result, result.ty.shape.values)
        source, target = buffer_for(whole.parts[number], "part"), buffer_for(result, "whole")
        at, axes = axes_over(source.shape)
        place = _shifted(at, whole.axis, whole.start(number))
        element, part = tirx.BufferLoad(target, place), tirx.BufferLoad(source, at)
        formula = Formula(element, part, axes, {}, True, notes={PART: True})
        node = node_of("concatenate", {source: whole.parts[number]}, {target: state}, [formula])
        stores[number] = replace(node, whole=result, before=before)
        before = state
    return stores


def _slice(whole: _Concatenation, inner: _Concatenation, stores: dict[int, Node]) -> Node:
    first = whole.place_of(inner) or 0
    last = [store for number, store in stores.items() if 0 <= number - first < len(inner.parts)][-1]
    start = whole.start(first)
    return moving("slice", last.outputs[0], inner.node.outputs[0], lambda at: _shifted(at, whole.axis, start))


def _shifted(at: list[ir.Expr], axis: int, start: int) -> list[ir.Expr]:
    return [i + start if number == axis else i for number, i in enumerate(at)]
