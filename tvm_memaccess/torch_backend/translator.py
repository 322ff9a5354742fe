"""Translates some of a graph's nodes into one Relax function, whose parameters are what those read."""

from collections.abc import Set
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from tvm import ir, relax

from . import scalars
from .function import Function
from .layouts import dense_order, span_of
from .operators.pointwise import negated
from .operators.views import strided
from .patterns import as_formula
from .table import translated
from .values import Stored, Value, elementwise, extents, filled, has_none, permuted


class Translator:
    """Translates into `function`, which must be the current one.

    Attributes:
        free: The nodes that are translated wherever they are used.
        updated: The nodes that stand for an argument which the graph changes.
        params: For each tensor from outside, its parameter. That has the tensor's axes in memory order, or
            is flat if the tensor has gaps or overlaps.
        numbers: The symbol for each single number from the CPU, which kernels get by value.
    """

    def __init__(
        self, function: Function, free: Set[fx.Node], updated: Set[fx.Node], device: torch.device
    ) -> None:
        self.function = function
        self.free = free
        self.updated = updated
        self.device = device
        self.values: dict[fx.Node, Any] = {}
        self.params: dict[fx.Node, ir.Var] = {}
        self.numbers: dict[fx.Node, sympy.Symbol] = {}

    def translate(self, node: fx.Node) -> Any:
        self.values[node] = translated(node, self.value_of)
        return self.values[node]

    def value_of(self, node: fx.Node) -> Any:
        if node not in self.values:
            self.values[node] = self.translate(node) if node in self.free else self._argument(node)
        return self.values[node]

    def in_memory_order(self, node: fx.Node, like: torch.Tensor) -> Value:
        """The node's value, with its axes in the order of `like`'s memory, if that is dense."""
        return permuted(self.value_of(node), dense_order(like) or range(like.ndim))

    def _argument(self, node: fx.Node) -> Value:
        like = node.meta["val"]
        shape = list(map(self.function.sizes.of, like.shape))
        dtype = scalars.type_name(like.dtype)
        if has_none(shape):
            return filled(shape, 0, dtype)
        if node.op == "get_attr":
            with unset_fake_temporarily():
                if (formula := as_formula(getattr(node.graph.owning_module, node.target))) is not None:
                    return formula
        if is_number(like, self.device) and node not in self.updated:
            return self._number(node, dtype)
        strides = list(map(self.function.sizes.of, like.stride()))
        order = dense_order(like)
        stored_as = [span_of(shape, strides)] if order is None else [shape[dim] for dim in order]
        self.params[node] = relax.Var(node.name, relax.TensorType(extents(stored_as), dtype))
        value: Value = Stored(self.params[node])
        value.is_updated = node in self.updated
        if order is None:
            value = strided(value, shape, strides)
        else:
            value = permuted(value, [order.index(dim) for dim in range(len(order))])
        return elementwise("negative", negated, value) if like.is_neg() else value

    def _number(self, node: fx.Node, dtype: str) -> Value:
        self.numbers[node] = symbol = sympy.Symbol(f"{node.name}_value")
        if scalars.is_float(dtype):
            return filled([], self.function.sizes.of_float(symbol), dtype)
        return filled([], self.function.sizes.variable(symbol), dtype)


def is_number(like: torch.Tensor, device: torch.device) -> bool:
    """Whether the tensor stands for a Python number. In the simulator, only a float64 one does."""
    is_on_the_host = not like.ndim and like.device.type == "cpu"
    return is_on_the_host and (device.type != "cpu" or like.dtype == torch.float64)
