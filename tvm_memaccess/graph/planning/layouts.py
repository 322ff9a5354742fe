"""Gives the images around convolutions their channels last, where the rules' estimates say that it pays.

An *image* is a tensor whose axes are a batch, then channels, then pixels in any number of dimensions. Tensor
cores take runs of channels, so with channels first a convolution must copy its input before it starts.

A *region* starts at convolutions, and follows their results through each node that keeps channels apart from
pixels. It changes as a whole. Transposes join it to the rest, and the planner then fuses those.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from tvm import ir, relax, tirx

from ...compute.axes import stride_of
from ...compute.computation import Formula
from ...compute.plans import LAUNCH_NANOS
from ...compute.reducers import Pair
from ...ir.build import mapped
from ...ir.nodes import loads_in, nodes_in
from ..elements import reshaped
from .bundles import LARGEST_BYTES
from .estimates import Estimates
from .groups import size_key
from .nodes import Graph, Node, moving, new_tensor
from .operators import Operator, operator_of, same_size

Order = tuple[int, ...]  # the old axes, in their new order

_FUSED_SHARE = 0.5  # of a transpose's time that is assumed to remain, where a neighbour can take it in
_LEAST_GAIN = 0.02  # of a region's time
_LONGEST_TAIL = 24  # nodes after a region's last convolution, which may leave it together
_MOST_STEPS = 5  # from a region's edge to a transpose that cancels ours


def with_channels_last(graph: Graph, estimates: Estimates, made: dict[Hashable, Operator]) -> Graph:
    """`made` keeps the new operators for other graphs."""
    if not any(node.operator and _filter_of(node.operator) is not None for node in graph.nodes):
        return graph
    return _Layouts(graph, estimates, made).chosen()


def _last(rank: int, channels: int) -> Order:
    """The order in which that many axes of channels come last."""
    return 0, *range(1 + channels, rank), *range(1, 1 + channels)


def _shape(tensor: ir.Expr) -> list[ir.Expr]:
    return list(tensor.ty.shape.values)


def _filter_of(operator: Operator) -> int | None:
    """The position of a convolution's filter: a factor that of the result's axes uses only the channels."""
    sums = [formula for formula in operator.formulas if formula.reduced]
    if len(sums) != 1 or sums[0].combine is not tirx.Add or len(at := list(sums[0].target.indices)) < 3:
        return None
    loads = loads_in(sums[0].value)
    if len(loads) != 2 or any(len(load.indices) != len(at) for load in loads):
        return None
    for load in loads:
        used = [set(nodes_in(index, ir.Var)) & sums[0].axes.keys() for index in load.indices]
        is_filter = used[0] == {at[1]} & sums[0].axes.keys() and not any(used[1:])
        if is_filter and load.source in set(operator.params) and load is loads[1]:
            return next(i for i, param in enumerate(operator.params) if param.same_as(load.source))
    return None


def _images_of(operator: Operator, rank: int, channels: int) -> set[ir.Var]:
    """Its buffers that can have their channels last together. Empty unless its results can."""
    side = [0, *[1] * channels, *[2] * (rank - 1 - channels)]
    buffers = [*filter(tirx.is_buffer_var, operator.params), *(f.target.source for f in operator.formulas)]
    images = {buffer for buffer in buffers if len(buffer.shape) == rank}
    for formula in operator.formulas:
        if isinstance(formula.combine, Pair) or (formula.reduced and not formula.combine):
            return set()
        sides = (
            dict(zip(formula.target.indices, side, strict=False)) if formula.target.source in images else {}
        )
        for load in (load for load in loads_in(formula.value) if len(load.indices) == rank):
            places = zip(load.indices, side, strict=True)
            is_mixed = any(sides.get(var, own) != own for i, own in places for var in nodes_in(i, ir.Var))
            if is_mixed and (formula.reduced or not _keeps_runs(formula, load, channels)):
                images.discard(load.source)
    results = [formula.target.source for formula in operator.formulas if len(formula.target.indices) == rank]
    return images if images.issuperset(results) and any(x in images for x in operator.params) else set()


def _keeps_runs(formula: Formula, load: ir.TensorLoad, axis: int) -> bool:
    """Whether adjacent results along the axis read adjacent elements along it."""
    var = formula.target.indices[axis]
    steps = [stride_of(index, var) for index in load.indices] if isinstance(var, ir.Var) else []
    return steps == [int(i == axis) for i in range(len(load.indices))]


def _reordered(operator: Operator, orders: dict[ir.Var, Order]) -> Operator:
    """The operator with these buffers' axes in their new orders. Its sums follow the images' memory."""
    new = {
        old: tirx.decl_buffer([old.shape[i] for i in order], old.dtype, old.name, layout=None)
        for old, order in orders.items()
    }

    def moved(load: ir.TensorLoad) -> ir.Expr:
        if load.source not in new:
            return load
        return tirx.BufferLoad(new[load.source], [load.indices[i] for i in orders[load.source]])

    def rewritten(formula: Formula) -> Formula:
        target, value = mapped([formula.target, formula.value], (ir.TensorLoad, moved))
        indices = [list(load.indices) for load in loads_in(value) if load.source in set(new.values())]
        order = dict.fromkeys([*nodes_in(indices[:1], ir.Var), *formula.reduced])
        reduced = {var: formula.reduced[var] for var in order if var in formula.reduced}
        return replace(formula, target=target, value=value, reduced=reduced)

    params = [new.get(param, param) for param in operator.params]
    return operator_of(operator.name, params, list(map(rewritten, operator.formulas)))


@dataclass
class _Region:
    """`nanos` is what its nodes take as they are, and `gain` what changing them saves."""

    nodes: list[Node] = field(default_factory=list)
    nanos: float = 0
    gain: float = 0


class _Layouts:
    def __init__(self, graph: Graph, estimates: Estimates, made: dict[Hashable, Operator]) -> None:
        self.graph = graph
        self.estimates = estimates
        self.made = made
        self.channels: dict[ir.Expr, int] = {}  # how many axes of them each image in a region has
        self.last: dict[ir.Expr, ir.Var] = {}  # each such image with its channels last
        self.twins: dict[Node, Node] = {}  # each node of a region in its new form
        self.entries: dict[
            tuple[ir.Expr, Order], Node | ir.Expr
        ] = {}  # a transpose, or a transposed constant
        self.regions: dict[Node, _Region] = {}

    def chosen(self) -> Graph:
        for node in self.graph.nodes:
            if node.operator and (twin := self._twin(node, node.operator)):
                self.twins[node] = twin
                pairs = zip(node.outputs, twin.outputs, strict=True)
                self.last |= {x: new for x, new in pairs if not x.same_as(new)}
        for node in reversed(list(self.twins)):
            if len(readers := self._readers_inside(node.outputs[0])) > 1:
                self._end_early(readers)
            if node in self.twins:
                self._end_early([node])
        for node, twin in self.twins.items():
            self._join(node, twin)
        regions = list({id(region): region for region in self.regions.values()}.values())
        for region in regions:
            region.gain -= sum(self._exit_nanos(x) for node in region.nodes for x in node.outputs)
        changed = [node for each in regions if each.gain > each.nanos * _LEAST_GAIN for node in each.nodes]
        return self._rewritten(set(changed)) if changed else self.graph

    def _twin(self, node: Node, operator: Operator) -> Node | None:
        """The node with its images' channels last, if it belongs to a region."""
        inside = [x for x in node.tensors if x in self.last]
        weights = _filter_of(operator)
        if weights is None and (not inside or operator.multiplies):
            return None
        if node.is_view:
            return self._reshape(node)
        rank = node.outputs[0].ty.ndim
        counts = {self.channels[x] for x in inside if x.ty.ndim == rank} or {1}
        channels = min(counts)
        images = _images_of(operator, rank, channels) if len(counts) == 1 and rank > 2 else set()
        if not images or (
            weights is None and not any(p in images and x in self.last for p, x in node.arguments)
        ):
            return None
        orders = dict.fromkeys(images, _last(rank, channels))
        options = []
        if weights is not None:
            if not inside:  # It may read its image as it is.
                results = [f.target.source for f in operator.formulas if f.reduced or f.is_output]
                options.append({buffer: orders[buffer] for buffer in results})
            is_depthwise = same_size(operator.params[weights].shape[1], tirx.const(1))
            orders[operator.params[weights]] = (*range(2, rank), 1, 0) if is_depthwise else _last(rank, 1)
        twins = [self._with_orders(node, operator, each) for each in (*options, orders)]
        twin = min(twins, key=self._nanos) if options else twins[0]
        if not operator.in_step:
            ends = (x for x in (*inside, *node.outputs) if x.ty.ndim == rank)
            around = sum(self.estimates.nanos([self._back(x, _last(rank, channels))]) for x in ends)
            if self.estimates.nanos([twin]) > self.estimates.nanos([node]) + around:
                return None
        self.channels |= {x: channels for x in node.outputs if x.ty.ndim == rank}
        return twin

    def _end_early(self, first: Sequence[Node]) -> None:
        """Ends a region before these nodes and all that follow them, if that pays, as before a resize."""
        tail = dict.fromkeys(first)
        for node in (pending := list(tail)):
            if len(tail) > _LONGEST_TAIL or (node.operator and node.operator.multiplies):
                return
            later = [x for image in node.outputs for x in self._readers_inside(image) if x not in tail]
            tail |= dict.fromkeys(later)
            pending += later
        inputs = {
            x for node in tail for x in node.tensors if x in self.last and self.graph.maker[x] not in tail
        }
        leaving = sum(self.estimates.nanos([self._back(x, self._order_of(x))]) for x in inputs) * _FUSED_SHARE
        staying = sum(self._exit_nanos(x) for node in tail for x in node.outputs)
        for node in (node for node in tail if not node.is_view):
            leaving += self.estimates.nanos([node])
            staying += self._nanos(self.twins[node])
        if leaving < staying and not all(node.is_view for node in tail):
            self.twins = {node: twin for node, twin in self.twins.items() if node not in tail}
            self.last = {x: new for x, new in self.last.items() if self.graph.maker[x] not in tail}

    def _readers_inside(self, image: ir.Var) -> list[Node]:
        readers = self.graph.readers(image) if image in self.last else []
        return [node for node in readers if self.last[image] in set(self._new(node).tensors)]

    def _order_of(self, image: ir.Expr) -> Order:
        return _last(image.ty.ndim, self.channels[image])

    def _reshape(self, node: Node) -> Node | None:
        """A view stays one if it splits or merges only channels, or only pixels."""
        source, result = node.inputs[0], node.outputs[0]
        old, new = _shape(source), _shape(result)
        count = math.prod(old[1 : 1 + self.channels[source]])
        fitting = (n for n in range(1, len(new) - 1) if same_size(math.prod(new[1 : 1 + n]), count))
        if (channels := next(fitting, None)) is None or not same_size(old[0], new[0]):
            return None
        self.channels[result] = channels
        twin = new_tensor(result, [new[i] for i in _last(len(new), channels)])
        start = self.last[source]
        view = self._move("reshape", start, twin, lambda at: reshaped(at, _shape(twin), _shape(start)))
        return replace(view, is_view=True)

    def _with_orders(self, node: Node, operator: Operator, orders: dict[ir.Var, Order]) -> Node:
        key = operator, *(orders.get(param) for param in operator.params)
        if key not in self.made:
            self.made[key] = _reordered(operator, orders)
        pairs = node.arguments
        inputs = [self._ordered(x, orders[p]) if p in orders else x for p, x in pairs[: len(node.inputs)]]
        outputs = [
            new_tensor(x, [_shape(x)[i] for i in orders[p]]) if p in orders else x
            for p, x in pairs[len(node.inputs) :]
        ]
        return Node(self.made[key], inputs, outputs)

    def _ordered(self, tensor: ir.Expr, order: Order) -> ir.Expr:
        if tensor in self.last and order == self._order_of(tensor):
            return self.last[tensor]
        if (tensor, order) not in self.entries:
            if isinstance(tensor, ir.GenericConst):
                self.entries[tensor, order] = relax.const(tensor.value.numpy().transpose(order).copy())
            else:
                result = new_tensor(tensor, [_shape(tensor)[i] for i in order])
                self.entries[tensor, order] = self._transpose(tensor, result, order)
        entry = self.entries[tensor, order]
        return entry.outputs[0] if isinstance(entry, Node) else entry

    def _transpose(self, source: ir.Expr, result: ir.Var, order: Sequence[int]) -> Node:
        def place(at: list[ir.Expr]) -> list[ir.Expr]:
            return [at[order.index(axis)] for axis in range(len(order))]

        return self._move("transpose", source, result, place, tuple(order))

    def _move(self, name: str, source: ir.Expr, result: ir.Var, place: object, *more: Hashable) -> Node:
        shapes = (tuple(map(size_key, _shape(x))) for x in (source, result))
        key = name, str(source.ty.dtype.dtype), *shapes, *more
        if key not in self.made or nodes_in([_shape(source), _shape(result)], ir.Var):
            node = moving(name, source, result, place)  # type: ignore[arg-type]
            self.made[key] = node.operator  # type: ignore[assignment]
            return node
        return Node(self.made[key], [source], [result])

    def _back(self, tensor: ir.Var, order: Order) -> Node:
        """The transpose that gives an image its old layout again."""
        source = (
            self.last[tensor]
            if tensor in self.last
            else new_tensor(tensor, [_shape(tensor)[i] for i in order])
        )
        return self._transpose(source, tensor, [order.index(axis) for axis in range(len(order))])

    def _entries_of(self, twin: Node) -> list[Node]:
        read = set(twin.tensors)
        return [x for x in self.entries.values() if isinstance(x, Node) and x.outputs[0] in read]

    def _nanos(self, twin: Node) -> float:
        return self.estimates.nanos([twin]) + sum(map(self._entry_nanos, self._entries_of(twin)))

    def _entry_nanos(self, entry: Node) -> float:
        """What a transpose adds to the nodes that only map before it. It may cancel one of theirs."""
        chain: list[Node] = []
        node = self.graph.maker.get(entry.inputs[0])
        share = _FUSED_SHARE if node and node.operator else 1
        while node and node.operator and not node.operator.reduces and len(chain) < _MOST_STEPS:
            chain.insert(0, node)
            node = self.graph.maker.get(max(node.tensors, key=self.estimates.bytes_of, default=None))
        nanos = self._added(chain, [*chain, entry], share)
        is_bundled = not chain and self.estimates.bytes_of(entry.inputs[0]) <= LARGEST_BYTES
        return max(nanos - LAUNCH_NANOS, 0) if is_bundled and share == 1 else nanos

    def _exit_nanos(self, tensor: ir.Var) -> float:
        """The same for the transpose back, if anything outside the regions needs the image."""
        if tensor not in self.last:
            return 0
        outside = [node for node in self.graph.readers(tensor) if tensor in set(self._new(node).tensors)]
        if not outside and tensor not in self.graph.escaping:
            return 0
        chain: list[Node] = []
        readers = outside[:1]
        while len(readers) == 1 and (operator := readers[0].operator) and not operator.multiplies:
            chain += readers
            readers = self.graph.readers(chain[-1].outputs[0]) if operator.moves else []
        back = self._back(tensor, self._order_of(tensor))
        return self._added(chain, [back, *chain], _FUSED_SHARE)

    def _added(self, chain: list[Node], longer: list[Node], share: float) -> float:
        return (self.estimates.nanos(longer) - self.estimates.nanos(chain)) * share

    def _new(self, node: Node) -> Node:
        return self.twins.get(node, node)

    def _join(self, node: Node, twin: Node) -> None:
        region = _Region([node])
        if node.operator and not node.operator.in_step and not node.is_view:
            region.nanos = self.estimates.nanos([node])
            region.gain = region.nanos - self.estimates.nanos([twin])
        region.gain -= sum(map(self._entry_nanos, self._entries_of(twin)))
        earlier = (self.regions[self.graph.maker[x]] for x in node.tensors if x in self.last)
        for other in {id(other): other for other in earlier}.values():
            other, region = sorted((other, region), key=lambda each: len(each.nodes))
            region.nodes += other.nodes
            region.nanos += other.nanos
            region.gain += other.gain
            self.regions |= dict.fromkeys(other.nodes, region)
        self.regions[node] = region

    def _rewritten(self, changed: set[Node]) -> Graph:
        """Every image is transposed back. The graph drops the transposes that nothing reads."""
        nodes: dict[Node, None] = {}
        for node in self.graph.nodes:
            if node not in changed:
                nodes[node] = None
                continue
            twin = self.twins[node]
            images = (x for x in node.outputs if x in self.last)
            backs = (self._back(x, self._order_of(x)) for x in images)
            nodes |= dict.fromkeys([*self._entries_of(twin), twin, *backs])
        return Graph(list(nodes), self.graph.escaping)
