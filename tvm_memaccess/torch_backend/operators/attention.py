"""Attention, as one function that `graph/attention.py` replaces with fused kernels."""

import math
from typing import Any

from tvm import ir, tirx

from ...graph.attention import ATTENTION
from ...graph.operators import OPAQUE
from ...kernels.writing import nest_storing
from .. import scalars
from ..function import current
from ..reducing import reduced
from ..scalars import Unsupported, cast, widened
from ..sizes import Size
from ..table import Result, aten, translates
from ..values import (
    Index,
    Stored,
    Value,
    broadcast_at,
    computed,
    elementwise,
    expanded,
    new_axes,
    same_shape,
    with_shape,
)

# Each gives the output, the logarithm of each row's sum, and then the state of its dropout.
FUSED = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)


def _attention(
    operands: list[Value], mask: Value | None, dropout: Any, is_causal: bool, scale: Any, with_log_sum: bool
) -> list[Value]:
    """The output, and if asked each row's log-sum. Operands' axes are (sequence, head, place, column)."""
    if not isinstance(dropout, int | float) or dropout:
        raise Unsupported("it draws random numbers")
    q, k, v = (Stored(x.tensor) for x in operands)
    has_static_heads = all(isinstance(x.shape[i], int) for x in operands for i in (1, 3))
    if not isinstance(scale, int | float | None) or not has_static_heads:
        raise Unsupported("its scale or its heads are symbolic")
    scale = q.shape[3] ** -0.5 if scale is None else scale
    dtype = widened(q.dtype)
    group = q.shape[1] // k.shape[1]
    rows, keys = q.shape[:3], k.shape[2]
    hidden, zero = scalars.least(dtype), scalars.number(0, dtype)
    if mask is not None and mask.dtype == "bool":
        mask = elementwise("mask", lambda is_kept: tirx.Select(is_kept, zero, hidden), mask)
    masks = [] if mask is None else [Stored(mask.tensor)]

    def product(at: Index, column: Index) -> ir.Expr:
        query, key = q[[*at[:3], *column]], k[[at[0], at[1] // group, at[3], *column]]
        return tirx.Mul(cast(query, dtype), cast(key, dtype))

    def score(row: Index, key: Index) -> ir.Expr:
        value = scalars.multiply(products[[*row, *key]], scale)
        for each in masks:
            value = scalars.add(value, broadcast_at(each, [*row, *key]))
        return tirx.Select(key[0] <= row[2], value, hidden) if is_causal else value

    def shift(row: Index) -> ir.Expr:
        return tirx.Select(tirx.EQ(top[row], hidden), zero, top[row])

    def weight(row: Index, key: Index) -> ir.Expr:
        return tirx.exp(tirx.Sub(score(row, key), shift(row)))

    def weighted(at: Index, key: Index) -> ir.Expr:
        return tirx.Mul(weight(at[:3], key), cast(v[[at[0], at[1] // group, *key, at[3]]], dtype))

    products = reduced("sum", [*rows, keys], q.shape[3:], product)
    top = reduced("maximum", rows, [keys], score)
    total = reduced("sum", rows, [keys], weight)
    mixed = reduced("sum", [*rows, v.shape[3]], [keys], weighted)
    at, row = new_axes(mixed.shape), new_axes(rows)
    output = tirx.Select(tirx.EQ(total[at[:3]], zero), zero, tirx.Div(mixed[at], total[at[:3]]))
    results = [(current().new_buffer("output", mixed.shape, q.dtype), at, cast(output, q.dtype))]
    if with_log_sum:
        log_sum = tirx.Select(tirx.EQ(total[row], zero), zero, tirx.Add(shift(row), tirx.log(total[row])))
        results.append((current().new_buffer("log_sum", rows, dtype), row, log_sum))
    nests = [nest_storing([tirx.BufferLoad(buffer, index)], [value]) for buffer, index, value in results]
    attrs = {ATTENTION: {"scale": float(scale), "causal": is_causal}, "op_pattern": OPAQUE}
    inputs = [x.buffer for x in (q, k, v, *masks)]
    outputs = [buffer for buffer, _, _ in results]
    call = current().call("scaled_dot_product", nests, outputs, inputs, lambda _: attrs)
    return [Stored(current().emit(call[i])) for i in (0, 1)] if with_log_sum else [Stored(call)]


@translates(*FUSED)
def _fused(outs: list[Result], *args: Any, **named: Any) -> list[Value | None]:
    operator = outs[0].node.target
    names = [parameter.name for parameter in operator._schema.arguments]
    given = dict(zip(names, args, strict=False)) | named
    q, k, _ = operands = list(args[:3])
    if operator is FUSED[0] and given["is_causal"] and not same_shape(q.shape[2:3], k.shape[2:3]):
        raise Unsupported("its causal mask starts at the last key")
    mask = given.get("attn_bias", given.get("attn_mask"))
    with_log_sum = outs[1].is_used and given.get("compute_log_sumexp", True)
    results = _attention(operands, mask, given["dropout_p"], given["is_causal"], given["scale"], with_log_sum)
    log_sum = results[1] if with_log_sum else None
    if log_sum is not None and operator is FUSED[1]:
        log_sum = _padded(log_sum, outs[1])
    elif outs[1].is_used and log_sum is None:
        log_sum = computed("unused", outs[1].shape, lambda _: scalars.number(0, outs[1].dtype))
    return [results[0], log_sum, *[None] * (len(outs) - 2)]


def _padded(log_sum: Value, out: Result) -> Value:
    """Pads the log-sums to a whole tile with infinity, as the memory-efficient kernel does."""
    fill = scalars.number(math.inf, log_sum.dtype)
    rows = log_sum.shape[2]
    return computed("pad", out.shape, lambda at: tirx.if_then_else(at[2] < rows, log_sum[at], fill))


@translates(aten.scaled_dot_product_attention.default)
def _scaled_dot_product(out: Result, *args: Any, scale: Any, enable_gqa: bool) -> Value:
    """Only `torch.export` keeps this operator. Its operands may have any number of leading axes."""
    *operands, mask, dropout, is_causal = args
    *leading, heads = [1, 1, *out.shape[:-2]]

    def with_four_axes(x: Value, own_heads: Size) -> Value:
        x = expanded(x, [*leading, own_heads, *x.shape[-2:]])
        return with_shape(x, [math.prod(leading), own_heads, *x.shape[-2:]])

    operands = [with_four_axes(x, x.shape[-3] if enable_gqa else heads) for x in operands]
    if mask is not None and mask.rank > 3 and len(out.shape) > 4:
        mask = with_four_axes(mask, heads)
    return with_shape(_attention(operands, mask, dropout, is_causal, scale, False)[0], out.shape)
