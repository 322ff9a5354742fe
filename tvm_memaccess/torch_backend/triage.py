"""Decides whether our kernels or PyTorch compute each node of a graph, by trying to translate it."""

import inspect
import operator
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from tvm import relax

from ..core.errors import describe
from .function import Function
from .operators.attention import FUSED
from .operators.factories import EMPTY
from .preparing import mutating
from .scalars import Unsupported
from .sizes import SYMBOLIC, expression_of
from .table import aten, holds_nothing, is_view, tensors_in, why_foreign
from .translator import Translator, is_number
from .values import Value, is_formula

_TORCHS_OWN = ("aten", "prims", "higher_order", "_c10d_functional", "c10d", "quantized", "rngprims")
_LINE = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in PyTorch.

    Attributes:
        line: The file and line of the program that calls it, if those are known.
        is_custom: It is not one of PyTorch's own.
    """

    operator: str
    line: str | None
    reason: str
    is_custom: bool

    def __str__(self) -> str:
        where = f" at {self.line}" if self.line else ""
        return f"{self.operator}{where}: {self.reason}"


class Triage:
    """Sorts a graph's nodes. Those in neither `ours` nor `free` run in PyTorch, in the graph's order.

    Attributes:
        ours: The nodes that are computed by our kernels.
        free: The nodes that cost nothing to make again wherever they are used: views, formulas of no data,
            and arithmetic on sizes.
        symbols: For each symbol, the node that has it, with how to get it from that node's value.
        updates: For each argument that the graph changes, the `copy_` that does so.
    """

    def __init__(self, graph: fx.Graph, device: torch.device) -> None:
        self.device = device
        self.ours: set[fx.Node] = set()
        self.free: set[fx.Node] = set()
        self.fallbacks: list[Fallback] = []
        self.symbols: dict[Any, tuple[fx.Node, str | None, int]] = {}
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        self.updates = {node.args[0]: node for node in copies if node.args[0].op == "placeholder"}
        function = Function(relax.BlockBuilder(), "trial", has_fallback=True)
        self._translator = Translator(function, self.free, self.updates.keys(), device)
        with function.as_current():
            for node in graph.nodes:
                if node.op == "call_function":
                    self._sort(node)
                if node not in self.ours and node not in self.free:
                    self._note_symbols(node)

    def _sort(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        if isinstance(value, (*SYMBOLIC, int)) and _is_arithmetic(node) and self._knows(value):
            self.free.add(node)
        elif node.target is operator.getitem:
            source = node.args[0]
            if source in self.free or (source in self.ours and holds_nothing(node)):
                self.free.add(node)
            elif source in self.ours:
                self.ours.add(node)
        elif tensors_in(value) and node not in self.updates.values():
            try:
                self._try(node)
            except Unsupported as why:
                self._fall_back(node, str(why))
            except Exception as error:
                self._fall_back(node, f"translating it failed ({describe(error)})")
        if node.target is operator.getitem and (node in self.ours or node in self.free) and node.users:
            self._translator.translate(node)

    def _try(self, node: fx.Node) -> None:
        results = tensors_in(node.meta["val"])
        if node.target in FUSED:  # Its further results are the state of a generator, which is not used.
            results = results[:2]
        operands = tensors_in([source.meta.get("val") for source in node.all_input_nodes])
        for tensor in (*results, *operands):
            if why := why_foreign(tensor):
                raise Unsupported(why)
        is_at_hand = all(x.device == self.device or is_number(x, self.device) for x in operands)
        if not is_at_hand or any(x.device != self.device for x in results[:2]):
            raise Unsupported(f"a tensor is not on {self.device}")
        if not self._knows([results, [source.meta.get("val") for source in node.all_input_nodes]]):
            raise Unsupported("its result's size depends on data")
        value = self._translator.translate(node)
        if is_view(node) or (isinstance(value, Value) and is_formula(value)):
            self.free.add(node)
        else:
            self.ours.add(node)

    def _knows(self, values: Any) -> bool:
        leaves = torch.utils._pytree.tree_leaves(values)
        symbolic = [x for x in leaves if isinstance(x, SYMBOLIC)]
        for tensor in (x for x in leaves if isinstance(x, torch.Tensor)):
            symbolic += [*tensor.shape, *tensor.stride()]
        return all(symbol in self.symbols for symbol in free_symbols(symbolic))

    def _note_symbols(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        found: list[tuple[Any, str | None, int]] = []
        if isinstance(value, SYMBOLIC):
            found.append((value, None, 0))
        elif isinstance(value, torch.Tensor) and not why_foreign(value):
            found += [(n, "size", dim) for dim, n in enumerate(value.shape)]
            if node.op == "placeholder":
                found += [(n, "stride", dim) for dim, n in enumerate(value.stride())]
        for number, method, dim in found:
            if (symbol := expression_of(number)).is_Symbol:
                self.symbols.setdefault(symbol, (node, method, dim))

    def _fall_back(self, node: fx.Node, reason: str) -> None:
        """Records that the node runs in PyTorch, unless it launches no kernel."""
        tensors = tensors_in([each.meta.get("val") for each in (node, *node.all_input_nodes)])
        on_the_host = self.device.type != "cpu" and all(is_number(x, self.device) for x in tensors)
        is_python = inspect.isfunction(node.target) and node.target is not mutating
        if is_view(node) or node.target in EMPTY or on_the_host or is_python:
            return
        wrappers = mutating, torch.ops.higher_order.auto_functionalized, torch.ops.higher_order.with_effects
        target = node.target
        if target in wrappers:
            target = next(arg for arg in node.args if isinstance(arg, torch._ops.OperatorBase))
        name = str(getattr(target, "overloadpacket", getattr(target, "__name__", target)))
        is_custom = getattr(target, "namespace", "aten") not in _TORCHS_OWN or "triton" in name
        self.fallbacks.append(Fallback(name, source_line(node), reason, is_custom))


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether it computes a number from other numbers and from sizes, and not from a tensor's data."""
    if getattr(node.target, "overloadpacket", None) in (aten.sym_size, aten.sym_stride, aten.sym_numel):
        return True
    return all(isinstance(source.meta.get("val"), (*SYMBOLIC, int)) for source in node.all_input_nodes)


def source_line(node: fx.Node) -> str | None:
    """The innermost line outside PyTorch that led to the node, or else the innermost."""
    lines = _LINE.findall(node.meta.get("stack_trace") or "")
    own = [line for line in lines if not Path(line[0]).is_relative_to(Path(torch.__file__).parent)]
    return ":".join((own or lines)[-1]) if lines else None
