"""Writes the Python that runs a graph: its segments, the nodes that stay PyTorch's, and the views between."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._C._dynamo import guards

from .layouts import dense_order, laid_out
from .partition import Segment, Step
from .segments import Interface, evaluator, layout_of, symbols_in
from .sizes import SYMBOLIC, expression_of
from .table import base_of, holds_nothing, is_view, why_foreign
from .triage import Triage


class _Writer:
    """Builds the new graph. It copies a free node of the old graph where that is first needed.

    Attributes:
        known: The new node for each old one, and for each symbol.
        guarded: The old nodes whose tensors are sure to have the strides that were traced.
    """

    def __init__(self, triage: Triage) -> None:
        self.triage = triage
        self.graph = fx.Graph()
        self.known: dict[Any, fx.Node] = {}
        self.guarded: set[fx.Node] = set()

    def call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self.graph.call_function(function, args)

    def item(self, sequence: fx.Node, position: int) -> fx.Node:
        return self.call(operator.getitem, sequence, position)

    def fetch(self, node: fx.Node) -> fx.Node:
        if node not in self.known:
            self.known[node] = self._made(node)
        return self.known[node]

    def _made(self, node: fx.Node) -> fx.Node:
        like = node.meta.get("val")
        base = base_of(node)
        if isinstance(like, (*SYMBOLIC, int)) and any(_is_tensor(source) for source in node.all_input_nodes):
            return self.evaluated(expression_of(like))
        if holds_nothing(node) and base.op != "placeholder":
            layout = tuple(map(self.evaluated, layout_of(like)))
            settings = {"dtype": like.dtype, "device": like.device}
            return self.graph.call_function(torch.empty_strided, layout, settings)
        if is_view(node) and _is_tensor(node) and base in self.guarded and _is_plain(like, base.meta["val"]):
            offset = expression_of(like.storage_offset()) - expression_of(base.meta["val"].storage_offset())
            if all(symbol in self.triage.symbols for symbol in offset.free_symbols):
                view = map(self.evaluated, (*layout_of(like), offset))
                return self.call(_reinterpreted, self.fetch(base), *view)
        return self.graph.node_copy(node, self.fetch)

    def symbol(self, symbol: Any) -> fx.Node:
        if isinstance(symbol, fx.Node):
            return self.graph.call_method("item", (self.fetch(symbol),))
        if symbol not in self.known:
            node, method, dim = self.triage.symbols[symbol]
            source = self.fetch(node)
            self.known[symbol] = self.graph.call_method(method, (source, dim)) if method else source
        return self.known[symbol]

    def evaluated(self, expressions: Any) -> Any:
        symbols = symbols_in(expressions)
        function = evaluator(symbols, expressions)
        return self.call(function, *map(self.symbol, symbols)) if symbols else function()

    def function(self, root: fx.GraphModule) -> Callable[..., Any]:
        return fx.GraphModule(root, self.graph).forward


def _reinterpreted(*args: Any) -> torch.Tensor:
    """Makes a view that autograd does not track, as the results of a compiled graph require."""
    return guards._reinterpret_tensor(*args)  # type: ignore[attr-defined]


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_plain(view: torch.Tensor, base: torch.Tensor) -> bool:
    return view.dtype == base.dtype and not (why_foreign(view) or view.is_neg() or base.is_neg())


def assembled(
    module: fx.GraphModule,
    triage: Triage,
    steps: Sequence[Step],
    interfaces: dict[Segment, Interface],
    new_call: Callable[[Interface, list[int], Callable[..., Any]], Callable[..., Any]],
    are_inputs_guarded: bool,
) -> Callable[[list[Any]], Any]:
    """Returns a function of the graph's argument list. It empties the list, so each is freed after use.

    `new_call` takes an interface, the positions of the inputs to check, and the segment's work in PyTorch.
    """
    writer = _Writer(triage)
    args = writer.graph.placeholder("args")
    placeholders = module.graph.find_nodes(op="placeholder")
    writer.known |= {node: writer.item(args, i) for i, node in enumerate(placeholders)}
    writer.graph.call_method("clear", (args,))
    if are_inputs_guarded:
        writer.guarded.update(placeholders)
    for step in steps:
        if isinstance(step, fx.Node):
            writer.known[step] = writer.graph.node_copy(step, writer.fetch)
            continue
        interface = interfaces[step]
        checked = [i for i, node in enumerate(interface.inputs) if node not in writer.guarded]
        call = new_call(interface, checked, _in_pytorch(module, triage, step, interface))
        numbers = list(map(writer.symbol, interface.symbols))
        outputs = writer.call(call, numbers, list(map(writer.fetch, interface.inputs)))
        writer.known |= {node: writer.item(outputs, i) for i, node in enumerate(step.outputs)}
        for node in [node for node in step.outputs if dense_order(node.meta["val"]) is None]:
            layout = writer.evaluated(layout_of(node.meta["val"]))
            writer.known[node] = writer.call(laid_out, writer.known[node], layout)
        writer.guarded.update(step.outputs)
        for argument, node in step.updates.items():
            writer.known[node] = writer.known[triage.updates[argument]] = writer.known[argument]
    return writer.function(module)


def _in_pytorch(module: fx.GraphModule, triage: Triage, segment: Segment, interface: Interface) -> Any:
    """The segment's work as PyTorch's own operators. It is written at its first call, which is rare."""

    def write() -> Callable[..., Any]:
        writer = _Writer(triage)
        numbers, tensors = map(writer.graph.placeholder, ("numbers", "tensors"))
        writer.known |= {node: writer.item(tensors, i) for i, node in enumerate(interface.inputs)}
        for i, symbol in enumerate(interface.symbols):
            writer.known[symbol] = writer.item(numbers, i)
            if isinstance(symbol, fx.Node):
                writer.known[symbol] = writer.call(_as_tensor, writer.known[symbol], symbol.meta["val"].dtype)
        writer.graph.output([*map(writer.fetch, (*segment.outputs, *segment.updates.values()))])
        return writer.function(module)

    written = functools.cache(write)
    return lambda *args: written()(*args)


def _as_tensor(number: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(number, dtype=dtype, device="cpu")
