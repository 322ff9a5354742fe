"""Writes TVM's scans in the form that `match` reads, which TVM can fuse like any other reduction."""

import itertools
import math
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, te, tirx, topi

from ...core.arch import Arch
from ...ir.nodes import constant, nodes_in, root_annotations

_MARK = "memaccess_scan"
_PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))


def can_scan(shape: list[ir.Expr], dtypes: list[Any], arch: Arch) -> bool:
    """Whether the scan rule takes an array of that shape. `dtypes` are those of the data and the totals."""
    odd = (t.bits < 8 or t.lanes > 1 or t.startswith("float8") or arch.emulates(t) for t in dtypes)
    return not any(odd) and dtypes[-1] != "bool" and 0 not in map(constant, shape)


def running(
    data: te.Tensor, axis: ir.Expr | int | None, dtype: str, exclusive: bool, is_product: bool
) -> te.Tensor:
    """At each place along the axis, the total of the terms up to it. With no axis, the data is flattened."""
    if axis is None:
        data = topi.reshape(data, [math.prod(data.shape)])
    axis = int(axis or 0) % len(data.shape)
    k = te.reduce_axis((data.shape[axis] * 0, data.shape[axis]), "k")

    def total(*at: ir.Expr) -> ir.Expr:
        term = data(*at[:axis], k, *at[axis + 1 :]).astype(dtype)
        counts = k.var < at[axis] if exclusive else k.var <= at[axis]
        reducer = _PRODUCT if is_product else te.sum
        return reducer(tirx.if_then_else(counts, term, tirx.const(int(is_product), dtype)), axis=k)

    return te.compute(data.shape, total, name="scan", attrs={_MARK: True})


def needs_rules(func: tirx.PrimFunc) -> bool:
    """Whether the function has a scan from `running`, for which other schedules take quadratic time."""
    return any(_MARK in block.annotations for block in nodes_in(func.body, s_tir.SBlock))


def as_running(func: tirx.PrimFunc, arch: Arch) -> tirx.PrimFunc:
    """Rewrites the function with `running`, if its loops are exactly those of TVM's `cumsum` or `cumprod`."""
    body = func.body.block.body if isinstance(func.body, s_tir.SBlockRealize) else None
    is_parallel = getattr(body, "kind", None) == tirx.ForKind.PARALLEL
    if not is_parallel or len(func.params) != 2 or not all(map(tirx.is_buffer_var, func.params)):
        return func
    source, result = func.params
    dtypes = [source.dtype, result.dtype]
    if root_annotations(func) or not source.shape or not can_scan(source.shape, dtypes, arch):
        return func
    data = te.placeholder(source.shape, source.dtype, source.name)
    axes = [*range(len(source.shape)), None]
    for axis, exclusive, is_product in itertools.product(axes, (False, True), (False, True)):
        settings = axis, str(result.dtype), exclusive
        theirs = te.create_prim_func([data, (topi.cumprod if is_product else topi.cumsum)(data, *settings)])
        if tvm_ffi.structural_equal(*(tirx.PrimFunc(f.params, f.body) for f in (func, theirs))):
            ours = te.create_prim_func([data, running(data, *settings, is_product)])
            return tirx.PrimFunc(ours.params, ours.body, func.ret_type, func.attrs)
    return func
