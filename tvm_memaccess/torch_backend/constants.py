"""Has PyTorch compute, once, what a graph derives from no input and is too costly to derive on each call.

A causal or sliding mask becomes a comparison of two positions instead, however the model spells it. Fused
attention skips the tiles that such a comparison hides.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils import _pytree as pytree

from .decompositions import is_random
from .operators.factories import EMPTY
from .table import TABLE, aten, is_view, new_node, prims, tensors_in

# A kernel computes these from its indices for less than a load would cost.
_CHEAP = {
    prims.iota,
    prims.convert_element_type,
    *(getattr(aten, name) for name in ("full", "full_like", "scalar_tensor", "arange", "_to_copy", "clone")),
    *(getattr(aten, name) for name in ("add", "sub", "mul", "neg", "abs", "clamp", "fmod", "floor", "where")),
    *(getattr(aten, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    *(getattr(aten, f"{kind}_{name}") for kind in ("logical", "bitwise") for name in ("and", "or", "not")),
}
_MOST_ELEMENTS = 1 << 26


@unset_fake_temporarily()
def fold_constants(module: fx.GraphModule) -> None:
    graph = module.graph
    folder = _Folder(module)
    masks = [node for node in folder.fixed if _is_mask(node)]
    bands = {node: _band_of(folder.value(node)) for node in masks if not set(masks).issuperset(node.users)}
    for node, band in bands.items():
        if band is not None:
            with graph.inserting_before(node):
                node.replace_all_uses_with(_comparison(graph, node.meta["val"], *band))
    folder = _Folder(module)
    costly: set[fx.Node] = set()
    for node in folder.fixed:
        is_cheap = is_view(node) or (node.target in TABLE and node.target.overloadpacket in _CHEAP)
        if not is_cheap or not costly.isdisjoint(node.all_input_nodes):
            costly.add(node)
    for node in [node for node in folder.fixed if node in costly and not is_view(node)]:
        if node.op != "get_attr" and isinstance(node.meta["val"], torch.Tensor) and folder.is_needed(node):
            _replace(module, node, folder.value(node))
    graph.eliminate_dead_code()


class _Folder:
    """Computes the nodes in `fixed`, which depend on no input."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.fixed: dict[fx.Node, Any] = {}
        for node in module.graph.nodes:
            if _may_be_folded(node) and all(source in self.fixed for source in node.all_input_nodes):
                self.fixed[node] = None

    def is_needed(self, node: fx.Node) -> bool:
        """Whether a node that depends on an input reads this node, or a view of it."""
        return any(user not in self.fixed or (is_view(user) and self.is_needed(user)) for user in node.users)

    def value(self, node: fx.Node) -> Any:
        if self.fixed[node] is None:
            self.fixed[node] = self._computed(node)
        return self.fixed[node]

    def _computed(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return getattr(self.module, node.target)
        args, named = fx.node.map_arg((node.args, node.kwargs), self.value)
        args, named = pytree.tree_map_only(torch.device, _with_memory, (args, dict(named)))
        return node.target(*args, **named)


def _may_be_folded(node: fx.Node) -> bool:
    results = tensors_in(node.meta.get("val"))
    is_small = all(isinstance(x.numel(), int) and x.numel() <= _MOST_ELEMENTS for x in results)
    if not results or not is_small or any(x.layout != torch.strided for x in results):
        return False
    if node.op == "get_attr" or node.target is operator.getitem:
        return True
    is_known = getattr(node.target, "namespace", None) in ("aten", "prims")
    return is_known and not (is_random(node.target) or node.target in EMPTY or node.target._schema.is_mutable)


def _with_memory(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "meta" else device


def _replace(module: fx.GraphModule, node: fx.Node, value: torch.Tensor) -> None:
    """Turns the node into a clone of a constant. It is a clone since the caller may change a result."""
    like = node.meta["val"]
    name = f"_folded_{node.name}"
    device = _with_memory(like.device)
    with torch.inference_mode(False):
        constant = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        module.register_buffer(name, constant.copy_(value))
    with module.graph.inserting_before(node):
        source = module.graph.get_attr(name)
    source.meta["val"] = like
    node.target, node.args, node.kwargs = aten.clone.default, (source,), {}


def _is_mask(node: fx.Node) -> bool:
    like = node.meta["val"]
    is_boolean = isinstance(like, torch.Tensor) and like.dtype == torch.bool
    return is_boolean and like.ndim > 1 and min(like.shape[-2:]) > 1


def _band_of(mask: torch.Tensor) -> tuple[int, int] | None:
    """The least and the largest `key - query` that the mask keeps, if it keeps just those between."""
    queries, keys = (torch.arange(n, device=mask.device, dtype=torch.int32) for n in mask.shape[-2:])
    distance = keys - queries[:, None]
    if not mask.numel() or not len(kept := distance[mask[(0,) * (mask.ndim - 2)]]):
        return None
    low, high = int(kept.min()), int(kept.max())
    return (low, high) if (mask == ((low <= distance) & (distance <= high))).all() else None


def _comparison(graph: fx.Graph, like: torch.Tensor, low: int, high: int) -> fx.Node:
    """New nodes for the band's mask. The last one has the strides of `like`."""
    call = functools.partial(new_node, graph)
    queries, keys = (call(aten.arange.default, n, device=like.device) for n in like.shape[-2:])
    distance = call(aten.sub.Tensor, keys, call(aten.unsqueeze.default, queries, 1))
    mask = call(aten.full.default, list(like.shape[-2:]), True, dtype=torch.bool, device=like.device)
    if low > 1 - like.shape[-2]:
        mask = call(aten.logical_and.default, mask, call(aten.ge.Scalar, distance, low))
    if high < like.shape[-1] - 1:
        mask = call(aten.logical_and.default, mask, call(aten.le.Scalar, distance, high))
    mask = call(aten.expand.default, mask, list(like.shape))
    if 0 not in like.stride():
        mask = call(aten.clone.default, mask)
        mask.meta["val"] = like
    return mask
