"""Writes loops in place of TOPI's calls of sorts on the CPU, as in its non-maximum suppression.

Each element counts those that come before it, so the work is quadratic in a row's length.
"""

from tvm import ir, s_tir, tirx

from ..ir.arithmetic import order_key
from ..ir.build import block_like, mapped, substitute, twin, when, with_statements
from ..ir.nodes import calls_in, constant, name_of, nodes_in
from .writing import nest_storing

_PACKED, _PREFIX = "tirx.tvm_call_packed", "tvm.contrib.sort."


def without_host_sorts(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if not isinstance(func.body, s_tir.SBlockRealize) or not any(map(_is_sort, calls_in(func.body, _PACKED))):
        return func
    nests = []
    buffers = list(func.body.block.alloc_buffers)
    for nest in tirx.stmt_list(func.body.block.body):
        is_block = isinstance(nest, s_tir.SBlockRealize) and not nest.block.match_buffers
        stmt = nest.block.body if is_block else nest
        is_sort = isinstance(stmt, tirx.Evaluate) and _is_sort(stmt.value)
        nests += _sorting(stmt.value, buffers) if is_sort else [nest]
    return with_statements(func, nests, buffers)


def _is_sort(call: ir.Expr) -> bool:
    """Whether this calls a host sort with a constant axis and direction, as all of TOPI's calls do."""
    is_named = name_of(call) == _PACKED and str(call.args[0].value).startswith(_PREFIX)
    return is_named and all(constant(x) is not None for x in _numbers(call)[-2:])


def _numbers(call: ir.Call) -> list[ir.Expr]:
    return [x for x in call.args[1:] if not isinstance(x, ir.StringImm) and ir.is_prim_expr(x)]


def _sorting(call: ir.Call, buffers: list[ir.Var]) -> list[tirx.Stmt]:
    """A nest that ranks the elements, in a buffer that it adds to `buffers`, and one for each result."""
    kind = str(call.args[0].value).removeprefix(_PREFIX)
    arrays = (x.args[0] for x in call.args if name_of(x) == "tirx.tvm_stack_make_array")
    data, *outputs = (nodes_in(pointer, ir.Var)[0] for pointer in arrays)
    axis = int(_numbers(call)[-2]) % len(data.shape)
    ascends = bool(_numbers(call)[-1])
    at = [ir.Var(f"i{i}", n.ty) for i, n in enumerate(data.shape)]
    other, here = ir.Var("other", at[axis].ty), at[axis]

    def along(i: ir.Expr) -> tuple[ir.Expr, ...]:
        return *at[:axis], i, *at[axis + 1 :]

    own, its = (order_key(data[along(i)]) if ascends else ~order_key(data[along(i)]) for i in (here, other))
    comes_before = tirx.Select(other < here, its <= own, its < own)
    if kind == "argsort_nms":  # Only a row's first elements are sorted.
        count = outputs.pop(0)[(*at[:axis], *at[axis + 1 :])].astype(here.ty.dtype)
        comes_before = tirx.Select(tirx.max(here, other) < count, comes_before, other < here)
    ranks = tirx.decl_buffer(data.shape, here.ty.dtype, "rank", layout=None)
    buffers.append(ranks)
    rank = ranks[tuple(at)]
    counted = rank + comes_before.astype(here.ty.dtype)
    nests = [nest_storing([rank], [counted], {other: data.shape[axis]}, [here * 0])]
    wanted = str(call.args[-2].value) if kind == "topk" else {"sort": "values"}.get(kind, "indices")
    sources = {"values": [data[tuple(at)]], "indices": [here]}.get(wanted, [data[tuple(at)], here])
    for output, source in zip(outputs, sources, strict=True):
        nests.append(_placed(rank, output[along(rank)], source.astype(output.dtype), output.shape[axis]))
    return [substitute(nest, {i: twin(i) for i in at}) for nest in nests]


def _placed(rank: ir.TensorLoad, target: ir.TensorLoad, value: ir.Expr, count: ir.Expr) -> tirx.Stmt:
    """A nest over the ranks that stores the value at the target, for the first `count` ranks."""
    whole = tirx.BufferRegion(target.source, list(map(ir.Range, target.source.shape)))

    def scattering(realize: s_tir.SBlockRealize) -> tirx.Stmt:
        store = when(rank < count, tirx.BufferStore(target.source, value, target.indices))
        block = realize.block
        block = block_like(block, body=store, reads=[*block.reads, *block.writes], writes=[whole])
        return s_tir.SBlockRealize(realize.iter_values, True, block)

    return mapped(nest_storing([rank], [value.astype(rank.ty.dtype)]), (s_tir.SBlockRealize, scattering))
