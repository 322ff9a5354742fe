"""The operators that are written in others before translation, mostly by PyTorch's own decompositions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch.nn import functional as F

from .operators.sorting import SHORT_ROW
from .table import TABLE, aten, tensors_in, why_foreign

# PyTorch has decompositions for these, which its core set leaves out.
_FURTHER = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _log_softmax _native_batch_norm_legit _native_batch_norm_legit_functional addmv as_strided_copy
    batch_norm_backward conj_physical dist elu ldexp leaky_relu
    narrow_copy native_batch_norm new_empty_strided permute_copy tril_indices triu_indices unbind_copy
    view_copy upsample_bilinear2d upsample_linear1d upsample_trilinear3d upsample_bicubic2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
"""
_PADDING = 1  # the kind of mask that has one row of keys for each sequence
_SUM, _MEAN = 0, 1  # the modes of a bag of embeddings
_OURS: dict[Any, Callable[..., Any]] = {}


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table of decompositions. Random operators stay whole, to draw the same numbers as eagerly."""
    further = get_decompositions([getattr(aten, name) for name in _FURTHER.split()])
    known = {**core_aten_decompositions(), **further, **_OURS}
    return {
        operator: functools.partial(_unless_foreign, decompose)
        for operator, decompose in known.items()
        if operator in _OURS or not (operator in TABLE or is_random(operator))
    }


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def _unless_foreign(decompose: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Decomposes an operator, unless it must run in PyTorch, where it is fastest as one call."""
    if any(map(why_foreign, tensors_in([args, named]))):
        return NotImplemented
    return decompose(*args, **named)


def _decomposes(*overloads: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _OURS.update(dict.fromkeys(overloads, function))
        return function

    return register


@_decomposes(aten.detach.default)
def _detach(x: Tensor) -> Any:
    """An alias. Autograd detaches what it saves, and the partitioner recomputes only through an alias."""
    return aten.alias(x)


@_decomposes(aten.silu_backward.default)
def _silu_gradient(gradient: Tensor, x: Tensor) -> Any:
    """In 2.11, PyTorch's own spells the sigmoid out with a division, which would have to be exact."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    gate = torch.sigmoid(wide)
    return (gradient * gate * (1 + wide * (1 - gate))).to(torch.result_type(gradient, x))


def _with_defaults(given: tuple[Any, ...], *defaults: Any) -> tuple[Any, ...]:
    return given + defaults[len(given) :]


def _kept_keys(mask: Tensor | None, kind: int | None, heads: int) -> Any:
    """The mask of keys to keep. PyTorch's fused layers hide a key wherever theirs is not 0."""
    if mask is None:
        return None
    if kind == _PADDING:
        return mask[:, None, None] == 0
    return (mask.unflatten(0, (-1, heads)) if mask.ndim == 3 else mask) == 0


def _heads_of(x: Tensor, heads: int) -> Any:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


@_decomposes(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """The arguments are in the order of the operator's schema."""
    qkv, out = rest[:2], rest[2:4]
    is_gelu, is_norm_first, epsilon = rest[4:7]
    first_norm, second_norm, up, down = (rest[i : i + 2] for i in range(7, 15, 2))
    mask, kind = _with_defaults(rest[15:], None, None)
    mask = _kept_keys(mask, kind, heads)

    def attend(x: Tensor) -> Any:
        q, k, v = (_heads_of(y, heads) for y in F.linear(x, *qkv).chunk(3, -1))
        return F.linear(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), *out)

    def feed_forward(x: Tensor) -> Any:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(x, *up)), *down)

    for step, (scale, shift) in (attend, first_norm), (feed_forward, second_norm):
        if is_norm_first:
            x = x + step(F.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = F.layer_norm(x + step(x), [width], scale, shift, epsilon)
    return x


@_decomposes(aten._native_multi_head_attention.default)
def _multi_head_attention(*args: Any) -> Any:
    _, heads, weights, biases, out_weight, out_bias = args[3:9]
    mask, needs_weights, averages, kind = _with_defaults(args[9:], None, True, True, None)
    layers = zip(args[:3], weights.chunk(3), biases.chunk(3), strict=True)
    q, k, v = (_heads_of(F.linear(*layer), heads) for layer in layers)
    mask = _kept_keys(mask, kind, heads)
    scores = q / math.sqrt(q.shape[-1]) @ k.mT
    shares = (scores if mask is None else scores.where(mask, -math.inf)).softmax(-1)
    y = F.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (shares.mean(1) if averages else shares) if needs_weights else y.new_empty(0)


@_decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, indices: Tensor, fill: Any) -> Any:
    rows = torch.atleast_1d(x)
    fill = fill.to(x.dtype) if isinstance(fill, torch.Tensor) else x.new_full((), fill)
    return aten.index_put(rows, [*[None] * (dim % rows.ndim), indices.reshape(-1)], fill).view(x.shape)


@_decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if not source.numel():
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0).view(mask.shape)
    return torch.where(mask, source.reshape(-1)[places], x)


@_decomposes(aten.addbmm.default)
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@_decomposes(aten._trilinear.default)
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Any:
    """Multiplies three tensors, each with unit axes at its `dims`, and sums over the fourth of `dims`."""
    pairs = zip((a, b, c), dims, strict=False)
    factors = [functools.reduce(torch.unsqueeze, sorted(units), x) for x, units in pairs]
    axes = list(range(factors[0].ndim))
    kept = [i for i in axes if i not in dims[3]]
    return torch.einsum(factors[0], axes, factors[1], axes, factors[2], axes, kept)


@_decomposes(aten._cdist_forward.default)
def _distances(a: Tensor, b: Tensor, p: float, mode: int | None) -> Any:
    """With p = 0, whether a NaN counts as a difference depends on PyTorch's version and device."""
    if not (p and a.numel() and b.numel()):
        return NotImplemented
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)


@_decomposes(aten._pdist_forward.default)
def _pairwise_distances(x: Tensor, p: float = 2) -> Any:
    if not (p and x.numel()):
        return NotImplemented
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)


@_decomposes(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    flat = x.reshape(-1)
    if not x.is_floating_point():
        flat, low, high = flat.long(), int(low), int(high)
    if low >= high:  # The range then comes from the data.
        return NotImplemented
    is_counted = (flat >= low) & (flat <= high)
    spread = (flat.where(is_counted, low) - low) * bins
    places = spread / x.new_full((), high - low) if x.is_floating_point() else spread // (high - low)
    counts = x.new_zeros(bins, dtype=torch.int64)
    return counts.index_add(0, places.long().clamp(max=bins - 1), is_counted.long()).to(x.dtype)


@_decomposes(aten._embedding_bag_forward_only.default)
def _embedding_bags(table: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Any:
    """Sums or averages each bag by a scatter. The further results serve only a backward pass."""
    _, mode, _, weights, has_end, padding = _with_defaults(rest, False, 0, False, None, False, -1)
    if mode not in (_SUM, _MEAN) or not indices.numel():
        return NotImplemented
    count = offsets.shape[0] - has_end
    places = torch.arange(indices.shape[0], dtype=offsets.dtype, device=indices.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    is_counted = (bags < count) & (indices != padding)
    dtype = torch.promote_types(table.dtype, torch.float32)
    rows = F.embedding(indices, table).to(dtype)
    rows = (rows if weights is None else rows * weights[:, None]).where(is_counted[:, None], 0)
    bags = bags.clamp(max=count - 1)
    totals = rows.new_zeros(count, table.shape[1]).index_add(0, bags, rows)
    sizes = bags.new_zeros(count).index_add(0, bags, is_counted.long())
    totals = totals / sizes.clamp(min=1).to(dtype)[:, None] if mode == _MEAN else totals
    return totals.to(table.dtype), bags, sizes, sizes


@_decomposes(aten._embedding_bag.default)
def _bags_without_gradients(*args: Any) -> Any:
    """PyTorch chooses this operator for a table that is a parameter, even where no gradient is recorded."""
    return NotImplemented if torch.is_grad_enabled() else _embedding_bags(*args)


@_decomposes(aten.linspace.default)
def _evenly_spaced(*args: Any, **named: Any) -> Any:
    """Leaves a constant `linspace` whole, to be folded: PyTorch's decomposition rounds differently."""
    is_constant = all(isinstance(arg, int | float) for arg in args)
    return NotImplemented if is_constant else decomposition_table[aten.linspace.default](*args, **named)


@_decomposes(aten.linalg_vector_norm.default)
def _vector_norm(x: Tensor, order: Any = 2, dims: Any = None, *rest: Any, **named: Any) -> Any:
    """Makes the axes positive. PyTorch 2.11 traces a wrong shape for a negative axis of extent 1."""
    if not x.ndim or min(dims or [0]) >= 0:
        return NotImplemented
    return aten.linalg_vector_norm(x, order, [dim % x.ndim for dim in dims], *rest, **named)


@_decomposes(aten.polygamma.default)
def _polygamma(order: int, x: Tensor) -> Any:
    return NotImplemented if order else x.digamma()


@_decomposes(aten.logcumsumexp.default)
def _running_log_sum(x: Tensor, dim: int) -> Any:
    """Computes `logcumsumexp` of short rows, as a `logsumexp` over each prefix."""
    if not x.ndim or not isinstance(length := x.shape[dim], int) or not 0 < length <= SHORT_ROW:
        return NotImplemented
    is_earlier = torch.ones(length, length, dtype=torch.bool, device=x.device).tril()
    return x.movedim(dim, -1).unsqueeze(-2).where(is_earlier, -math.inf).logsumexp(-1).movedim(-1, dim)


@_decomposes(aten.angle.default)
def _angle(x: Tensor) -> Any:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@_decomposes(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Any:
    if not x.numel() or not x.ndim:
        return NotImplemented
    counts = (x.reshape(-1) != 0).cumsum(0)
    flat = torch.searchsorted(counts, torch.arange(size, device=x.device), right=True)
    places = [flat // math.prod(x.shape[dim + 1 :]) % n for dim, n in enumerate(x.shape)]
    return torch.stack(places, 1).where(flat[:, None] < x.numel(), fill_value)


@_decomposes(aten.repeat_interleave.Tensor)
def _repeated_positions(repeats: Tensor, *, output_size: Any = None) -> Any:
    if output_size is None or not repeats.numel():
        return NotImplemented
    places = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)
