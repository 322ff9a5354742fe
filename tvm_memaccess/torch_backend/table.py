"""The one table of ATen's operators that we translate, and the translation of a graph's node."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from ..ir.nodes import FP8
from .function import current
from .layouts import is_empty
from .scalars import COMPUTED_TYPES, Unsupported, type_name
from .sizes import Size
from .values import Value, converted, filled, with_shape

TABLE: dict[Any, Callable[..., Any]] = {}
aten, prims = torch.ops.aten, torch.ops.prims


@dataclass(frozen=True)
class Result:
    """What PyTorch says of an operator's result. `value_of` gives the value of any earlier node."""

    shape: list[Size]
    dtype: str
    is_used: bool
    node: fx.Node
    value_of: Callable[[fx.Node], Value]


def translates(*operators: Any) -> Callable[[Any], Any]:
    """Registers a translation for each overload given, and for all the functional ones of each packet.

    It takes a `Result`, or a list of them, and then the operator's arguments with their defaults filled in.
    A tensor is a `Value`, and a symbolic number is TensorIR. It returns a value, or a list that may have None
    for an unused result, or raises `Unsupported`. A value is then given PyTorch's type and unit axes.
    A string names an operator of a library that may not have been imported.
    """

    def register(function: Any) -> Any:
        for each in operators:
            if isinstance(each, str):
                TABLE[each] = function
                continue
            is_packet = isinstance(each, torch._ops.OpOverloadPacket)
            overloads = [getattr(each, name) for name in each.overloads()] if is_packet else [each]
            TABLE.update({op: function for op in overloads if not op._schema.is_mutable})
        return function

    return register


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def why_foreign(tensor: torch.Tensor) -> str | None:
    """Why our kernels cannot read the tensor, if they cannot."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a tensor is sparse or nested"
    if type_name(tensor.dtype) not in (*COMPUTED_TYPES, *FP8):
        return f"a tensor is {type_name(tensor.dtype)}"
    return None


def is_view(node: fx.Node) -> bool:
    """Whether the node's result shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False)) or node.target is aten._unsafe_view.default


def holds_nothing(node: fx.Node) -> bool:
    """Whether the node's result is a tensor with no elements."""
    return isinstance(like := node.meta.get("val"), torch.Tensor) and is_empty(like)


def base_of(node: fx.Node) -> fx.Node:
    return base_of(node.args[0]) if is_view(node) else node


def new_node(graph: fx.Graph, target: Any, *args: Any, **named: Any) -> fx.Node:
    """Inserts a call of an operator, with a fake tensor for its result as every node has."""
    node = graph.call_function(target, args, named)
    examples = (each.meta.get("val") for each in graph.nodes)
    with next(x for x in examples if isinstance(x, FakeTensor)).fake_mode:
        node.meta["val"] = target(*fx.node.map_arg(args, lambda arg: arg.meta["val"]), **named)
    return node


def translated(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    """The node's value, or a list of them, in the current function."""
    wanted = node.meta.get("val")
    if holds_nothing(node):
        return filled(list(map(current().sizes.of, wanted.shape)), 0, type_name(wanted.dtype))
    if node.target is operator.getitem:
        return value_of(node.args[0])[node.args[1]]
    if not (translate := TABLE.get(node.target) or TABLE.get(str(node.target))):
        raise Unsupported("we have no kernel for it")
    if not tensors_in(wanted):
        raise Unsupported("it gives no tensor")
    if not is_view(node) and any(type_name(x.dtype) in FP8 for x in tensors_in(wanted)):
        raise Unsupported("it rounds to fp8")
    args, named = _arguments(node, value_of)
    if isinstance(wanted, torch.Tensor):
        result = _result(wanted, True, node, value_of)
        return _fitted(translate(result, *args, **named), result)
    used = {user.args[1] for user in node.users if user.users and not holds_nothing(user)}
    results = [_result(each, i in used, node, value_of) for i, each in enumerate(wanted)]
    values = translate(results, *args, **named)
    return [_fitted(values[i], result) if result.is_used else None for i, result in enumerate(results)]


def _arguments(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> tuple[list[Any], dict[str, Any]]:
    def converted_argument(arg: fx.Node) -> Any:
        example = arg.meta["val"]
        return value_of(arg) if isinstance(example, torch.Tensor) else current().sizes.of(example)

    given, given_by_name = fx.node.map_arg((node.args, node.kwargs), converted_argument)
    args = list(given)
    named = {}
    for parameter in node.target._schema.arguments[len(args) :]:
        value = given_by_name.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            args.append(value)
    return args, named


def _result(example: Any, is_used: bool, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Result:
    if not isinstance(example, torch.Tensor):
        return Result([], "", False, node, value_of)
    shape = list(map(current().sizes.of, example.shape))
    return Result(shape, type_name(example.dtype), is_used, node, value_of)


def _fitted(value: Value | None, result: Result) -> Value:
    if value is None:
        raise Unsupported("we compute only some of its results")
    if value.rank != len(result.shape):
        value = with_shape(value, result.shape)
    for ours, theirs in zip(value.shape, result.shape, strict=True):
        if isinstance(ours, int) and isinstance(theirs, int) and ours != theirs:
            raise Unsupported(f"we would give it the shape {value.shape}, and not {result.shape}")
    return converted(value, result.dtype)
