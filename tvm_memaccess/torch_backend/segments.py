"""Writes a segment as a Relax function, and says how to call its launcher."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.printers import PythonPrinter
from tvm import relax

from ..graph.updates import UPDATES
from ..ir.nodes import nodes_in
from .function import Function
from .layouts import Layout, dense_order
from .partition import Segment
from .sizes import expression_of
from .translator import Translator
from .triage import Triage
from .values import Reshaped


@dataclass(frozen=True)
class Interface:
    """What a segment's launcher takes and gives.

    Attributes:
        inputs: The nodes of its tensor arguments.
        updated: The positions of the inputs that it changes.
        symbols: What its sizes depend on. A node stands for a single number on the CPU.
        measure: From the values of `symbols`, gives those of the function's variables, the `Layout` of each
            input and of each output, and every symbolic extent of its tensors.
        floats: The positions of the variables that take a float's bits.
    """

    name: str
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    updated: list[int]
    symbols: list[Any]
    measure: Callable[..., tuple[tuple[Any, ...], tuple[Layout, ...], tuple[Layout, ...], tuple[int, ...]]]
    floats: list[int]


class _Printer(PythonPrinter):
    def _print_tuple(self, items: tuple[Any, ...]) -> str:
        return "(" + "".join(f"{self._print(item)}, " for item in items) + ")"


def evaluator(symbols: list[Any], expressions: Any) -> Callable[..., Any]:
    """A Python function of the symbols, for an expression or for nested tuples of them."""
    names: dict[str, Any] = {"math": math, "torch": torch, "__name__": __name__}
    exec(f"def sizes({', '.join(map(str, symbols))}): return {_Printer()._print(expressions)}", names)
    return names["sizes"]


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tuple(map(expression_of, each)) for each in (tensor.shape, tensor.stride()))


def dense_layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The tensor's layout, or a contiguous one if it has gaps."""
    shape, strides = layout_of(tensor)
    if dense_order(tensor) is None:
        strides = tuple(sympy.Mul(*shape[dim + 1 :]) for dim in range(len(shape)))
    return shape, strides


def symbols_in(expressions: Any) -> list[Any]:
    leaves = torch.utils._pytree.tree_leaves(expressions)
    return sorted({symbol for expr in leaves for symbol in expr.free_symbols}, key=str)


def write_segment(
    segment: Segment, triage: Triage, homes: dict[fx.Node, fx.Node], function: Function
) -> Interface:
    """Writes the segment. `homes` maps each node that an earlier one stored in place to its argument."""
    translator = Translator(function, triage.free, {*triage.updates, *homes}, triage.device)
    with function.as_current():
        for node in segment.nodes:
            if node.users or node in segment.updates.values():
                translator.translate(node)
        results = [translator.in_memory_order(node, node.meta["val"]) for node in segment.outputs]
        residents = []
        for argument, node in segment.updates.items():
            residents.append(next((old for old in reversed(homes) if homes[old] is argument), argument))
            translator.value_of(residents[-1])
            results.append(translator.in_memory_order(node, argument.meta["val"]))
        # A launcher takes only a result's address, and Relax would copy a result that is a reshape.
        tensors = [(x.source if isinstance(x, Reshaped) else x).tensor for x in results]
    used = set(nodes_in([[binding.value for binding in function.bindings], tensors], relax.Var))
    inputs = [node for node, param in translator.params.items() if param in used or node in residents]
    variables = function.sizes.variables
    sizes = relax.Var("sizes", relax.ShapeType(list(variables.values())))
    updated = list(map(inputs.index, residents))
    updates = [(result, 1 + param) for result, param in enumerate(updated, len(segment.outputs))]
    function.finish([sizes, *map(translator.params.get, inputs)], relax.Tuple(tensors), {UPDATES: updates})

    examples = (node.meta.get("val") for node in translator.values)
    extents = {expression_of(n) for x in examples if isinstance(x, torch.Tensor) for n in x.shape}
    measures = (
        tuple(variables),
        tuple(layout_of(node.meta["val"]) for node in inputs),
        tuple(dense_layout_of(node.meta["val"]) for node in segment.outputs),
        tuple(extent for extent in extents if extent.free_symbols),
    )
    symbols = symbols_in(measures)
    numbers = {symbol: node for node, symbol in translator.numbers.items()}
    return Interface(
        name=function.name,
        inputs=inputs,
        outputs=segment.outputs,
        updated=updated,
        symbols=[numbers.get(symbol, symbol) for symbol in symbols],
        measure=evaluator(symbols, measures),
        floats=[i for i, meaning in enumerate(variables) if meaning in function.sizes.floats],
    )
