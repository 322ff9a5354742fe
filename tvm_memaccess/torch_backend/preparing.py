"""Rewrites a graph of ATen's operators into the form that is translated. Its meaning stays."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch.nn import functional as F

from .constants import fold_constants
from .layouts import dense_order, have_same_layout, have_same_shape
from .operators.attention import FUSED
from .sizes import hint_of
from .table import TABLE, aten, base_of, new_node

_ATTENTIONS = (*FUSED, aten.scaled_dot_product_attention.default)
_WEIGHED = "memaccess.weighed"


def prepare(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target in _ATTENTIONS:
            _fix_heads(node)
        if node.target in FUSED:
            _drop_dropout_state(node)
        if node.target is auto_functionalized_v2:
            _mutate_arguments(node)
        if pixels := _interpolated(node):
            _weigh_both(node, *pixels)
        if node.target is aten.clamp.default and _is_in_a_margin_loss(node):
            _skip_nan(node)
    fold_constants(module)


def _fix_heads(node: fx.Node) -> None:
    """Makes the number of heads and their width static, as our kernels need: `int` guards a size."""
    for operand in node.args[:3]:
        shape = operand.meta["val"].shape
        sizes = [shape[-3], shape[-1]] if len(shape) > 3 else shape[-1:]
        for size in sizes:
            if hint_of(size) is not None:
                int(size)


def _drop_dropout_state(node: fx.Node) -> None:
    """Without dropout, replaces the generator's state, which the backward pass takes but never reads."""
    names = [parameter.name for parameter in node.target._schema.arguments]
    if (dict(zip(names, node.args, strict=False)) | node.kwargs).get("dropout_p"):
        return
    query, key = node.args[:2]
    for item in [user for user in node.users if user.args[1] > 1]:
        like = node.meta["val"][item.args[1]]
        name = node.target._schema.returns[item.args[1]].name
        if name in ("max_q", "max_k"):
            item.target, item.args = aten.sym_size.int, (query if name == "max_q" else key, 2)
        elif like is None:
            item.target, item.args = operator.getitem, ((None,), 0)
        else:
            item.target, item.args = aten.empty.memory_format, (list(like.shape),)
            item.kwargs = {"dtype": like.dtype, "device": query.meta["val"].device}


def _mutate_arguments(node: fx.Node) -> None:
    """Lets a custom operator change an argument of the graph itself, where nothing else reads the old one."""
    cloned = []
    for i, base in enumerate(node.kwargs["_all_bases"]):
        others = [user for user in base.users if user is not node] if base is not None else []
        is_copied_back = len(others) == 1 and others[0].target is aten.copy_.default
        is_replaced = is_copied_back and others[0].args[0] is base
        if not is_replaced or base.op != "placeholder" or node.kwargs["_all_bases"].count(base) > 1:
            cloned.append(i)
    node.target, node.args = mutating, (node.args[0], tuple(cloned))


def mutating(custom: Any, cloned: tuple[int, ...], **named: Any) -> Any:
    return auto_functionalized_v2_dense(custom, cloned, **named)


def _interpolated(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """`a`, `b` and `share`, if the node is `a + (b - a) * share` in PyTorch's decomposition of a resize."""
    if node.target is not aten.add.Tensor or getattr(node.args[1], "target", None) is not aten.mul.Tensor:
        return None
    a = node.args[0]
    difference, share = node.args[1].args
    if getattr(difference, "target", None) is not aten.sub.Tensor or difference.args[1] is not a:
        return None
    is_pixel = a.target is aten._unsafe_index.Tensor or _WEIGHED in a.meta
    return (a, difference.args[0], share) if is_pixel and isinstance(share, fx.Node) else None


def _weigh_both(node: fx.Node, a: fx.Node, b: fx.Node, share: fx.Node) -> None:
    """Rewrites it as `a * (1 - share) + b * share`, as in ATen. `b - a` turns infinities into NaN."""
    with node.graph.inserting_before(node):
        rest = new_node(node.graph, aten.add.Tensor, new_node(node.graph, aten.neg.default, share), 1)
        node.args = tuple(new_node(node.graph, aten.mul.Tensor, *pair) for pair in ((a, rest), (b, share)))
    node.meta[_WEIGHED] = True


def _is_in_a_margin_loss(node: fx.Node) -> bool:
    """Whether the node is part of a margin loss, which PyTorch decomposes whatever the table says."""
    sources = [source for _, source in node.meta.get("source_fn_stack", ())]
    return F.multi_margin_loss in sources or F.multilabel_margin_loss in sources


def _skip_nan(clamp: fx.Node) -> None:
    """Turns the clamp into `fmax(x, 0)`, since ATen's kernels add only the terms that are above 0."""
    with clamp.graph.inserting_before(clamp):
        zero = new_node(clamp.graph, aten.full_like.default, clamp.args[0], 0)
    clamp.target, clamp.args, clamp.kwargs = aten.fmax.default, (clamp.args[0], zero), {}


def give_strides(graph: fx.Graph, first: int, wanted: Sequence[Any]) -> None:
    """Gives the results from `first` on the strides of `wanted`, where decomposing has changed them."""
    output = graph.output_node()
    results = list(output.args[0])
    sharers = Counter(base_of(node) for node in results[: first + len(wanted)] if isinstance(node, fx.Node))
    for i, (node, like) in enumerate(zip(results[first:], wanted, strict=False), first):
        own = node.meta.get("val") if isinstance(node, fx.Node) else None
        if not isinstance(own, torch.Tensor) or not isinstance(like, torch.Tensor):
            continue
        if base_of(node).op == "placeholder" or sharers[base_of(node)] > 1 or not _are_alike(own, like):
            continue
        source = base_of(node)
        is_ours = (source.args[0] if source.target is operator.getitem else source).target in TABLE
        if is_ours and not have_same_layout(own, like) and dense_order(like) is not None:
            with graph.inserting_before(output):
                results[i] = graph.call_function(aten.clone.default, (node,))
            results[i].meta["val"] = like
    output.args = (tuple(results),)


def _are_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_plain = type(a) is type(b) and a.layout == b.layout == torch.strided
    return is_plain and a.dtype == b.dtype and have_same_shape(a, b)
