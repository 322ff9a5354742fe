"""Gives the attention kernels of Relax's paged KV cache our bodies, at the same signatures.

A function counts as one of them only if it equals what TVM generates for its sizes, but for its name. If it
differs only in how it rotates, it keeps its own body for calls that rotate inside the kernel. So does decode.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx
from tvm.target import Target

from ..core.arch import arch_of
from ..core.decisions import Refusal
from ..core.options import Options
from ..ir.arithmetic import LOG2_E
from ..ir.build import mapped, new_buffer, substitute
from ..ir.nodes import NOALIAS, constant, name_of, root_annotations
from ..kernels.attention.kernel import attention
from ..kernels.attention.problem import RAW, Attention, Ragged, new_axes
from .attention import as_function

_NO_KEYS = -5e4  # the logarithm that TVM's kernels give a row without keys
# Identifies a KV-cache kernel by its signature: (rank of each buffer, count of scalar parameters).
_KINDS = {
    ((3, 5, 1, 1, 1, 1, 1, 3, 2), 4): "decode",
    ((3, 1, 5, 1, 1, 1, 1, 1, 3, 2), 5): "paged",
    ((3, 1, 3, 3, 1, 1, 1, 3, 2), 5): "ragged",
}


def with_our_body(func: tirx.PrimFunc, target: Target, options: Options) -> tirx.PrimFunc:
    """Gives one of the cache's kernels our attention as its body. Any other function is returned as it is."""
    buffers = [param for param in func.params if tirx.is_buffer_var(param)]
    kind = _KINDS.get((tuple(len(b.shape) for b in buffers), len(func.params) - len(buffers)))
    stock = _stock_like(kind, func, target) if kind and not root_annotations(func) else None
    if kind and stock is not None and _same(*map(_unrotated, (func, stock))):
        arch = arch_of(target, options.device)
        may_use_rings = options.barriers and options.pipelines
        with contextlib.suppress(Refusal):
            return _ours(kind, func, _same(func, stock), lambda each: attention(each, arch, may_use_rings))
    return func


def _stock_like(kind: str, func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc | None:
    """The kernel of this kind that TVM generates for the function's sizes, if those are valid."""
    q, k = func.params[0], func.params[1 if kind == "decode" else 2]
    if kind == "ragged":
        sizes = k.shape[1], *q.shape[1:], func.params[3].shape[2]
    else:
        sizes = k.shape[2], *q.shape[1:], k.shape[3]
    if not all(map(constant, sizes)) or int(sizes[1]) % int(sizes[0]) or "float" not in q.dtype:
        return None
    return _generated(kind, *map(int, sizes), str(q.dtype), str(target))


@functools.lru_cache(16)
def _generated(
    kind: str, shared: int, heads: int, width: int, other: int, dtype: str, target: str
) -> tirx.PrimFunc:
    """`other` is the width of a value for a ragged kernel, and else the size of a page."""
    from tvm.relax.frontend.nn.llm import kv_cache

    if kind == "ragged":
        return kv_cache._attention_prefill_ragged(shared, heads, width, other, dtype, {}, Target(target))
    make = kv_cache._attention_decode if kind == "decode" else kv_cache._attention_prefill
    return make(shared, heads, width, dtype, False, {}, Target(target), other)


def _same(a: tirx.PrimFunc, b: tirx.PrimFunc) -> bool:
    return bool(tvm_ffi.structural_equal(*(tirx.PrimFunc(f.params, f.body) for f in (a, b))))


def _unrotated(func: tirx.PrimFunc) -> tirx.PrimFunc:
    test = func.params[-4].equal(1)

    def plain(call: ir.Call) -> ir.Expr:
        is_rotation = name_of(call) == "prim.if_then_else" and tvm_ffi.structural_equal(call.args[0], test)
        return call.args[2] if is_rotation else call

    return mapped(func, (ir.Call, plain))


def _ours(
    kind: str, func: tirx.PrimFunc, rotates_as_usual: bool, write: Callable[[Attention], tirx.Stmt]
) -> tirx.PrimFunc:
    rotary, stretch, theta, _ = func.params[-4:]
    stmts: list[tirx.Stmt] = []
    problem, positions = _problem(kind, func.params, stmts)
    column = problem.axes.column
    half = problem.widths[0] // 2

    def rotated(element: ir.Expr, position: ir.Expr) -> ir.Expr:
        exponent = column * 2 % (2 * half) / tirx.const(2 * half, "float32")
        angle = position * stretch / tirx.power(theta, exponent)
        other = substitute(element, {column: (column + half) % (2 * half)}).astype("float32")
        partner = tirx.Select(column < half, -other, other)
        turned = tirx.cos(angle) * element.astype("float32") + tirx.sin(angle) * partner
        return turned.astype(element.ty.dtype)

    turning = replace(problem, q=rotated(problem.q, positions[0]), k=rotated(problem.k, positions[1]))
    is_ours = rotates_as_usual and kind != "decode"  # With one query, rotating the keys is most of the work.
    with_rotation = write(turning) if is_ours else func.body
    stmts.append(tirx.IfThenElse(rotary.equal(1), with_rotation, write(problem)))
    ours = as_function(list(func.params), stmts)
    return ours.with_attr({**dict(func.attrs.items()), NOALIAS: True, "tirx.is_scheduled": True})


def _problem(kind: str, params: Sequence[ir.Var], stmts: list[tirx.Stmt]) -> tuple[Attention, list[ir.Expr]]:
    """The attention, and the positions by which a query and a key are rotated. `stmts` gets its views."""
    b, head, query, key, column = axes = new_axes("int32")
    buffers = [param for param in params if tirx.is_buffer_var(param)]
    q, *_, output, log_sum = buffers
    starts = None if kind == "decode" else buffers.pop(1)
    _, heads, width = q.shape
    first, queries = ir.Var("first_query", "int32"), ir.Var("queries", "int32")
    begin, keys = ir.Var("begin", "int32"), ir.Var("keys", "int32")
    known = {} if starts is None else {first: starts[b], queries: starts[b + 1] - first}

    def flat(buffer: ir.Var) -> Callable[..., ir.TensorLoad]:
        """Indexes the buffer through a flat view, with 64 bits and an offset known to be aligned."""
        offset = buffer.elem_offset.astype("int64")
        size = functools.reduce(tirx.Mul, (n.astype("int64") for n in buffer.shape))
        view = new_buffer(buffer.name, size + offset, buffer.dtype, "global")
        stmts.append(tirx.DeclBuffer(view, data=buffer.data))
        if constant(offset) is None:
            words = ir.StringImm(f"{buffer.name} must start at a multiple of 8 elements.")
            stmts.append(tirx.AssertStmt((offset % 8).equal(0), ir.StringImm("ValueError"), [words]))

        def element(*index: ir.Expr) -> ir.TensorLoad:
            at = index[0].astype("int64")
            for i, extent in zip(index[1:], buffer.shape[1:], strict=True):
                at = at * int(extent) + i
            return view[at + offset // 8 * 8]

        return element

    if kind == "ragged":
        _, k, v, key_starts, query_positions, key_positions, *_ = buffers
        group = int(heads) // int(k.shape[1])
        widths = int(width), int(v.shape[2])
        usual = k.shape[0]
        known |= {begin: key_starts[b], keys: key_starts[b + 1] - begin}
        k, v = (flat(x)(begin + key, head // group, column) for x in (k, v))
    else:
        _, pages, page_starts, numbers, last, key_positions, query_positions, *_ = buffers
        group = int(heads) // int(pages.shape[2])
        widths = int(width), int(width)
        page = int(pages.shape[3])
        in_pages = flat(pages)
        count = page_starts[b + 1] - begin
        usual = numbers.shape[0] // tirx.max(last.shape[0], 1) * page
        known |= {begin: page_starts[b], keys: tirx.Select(count > 0, (count - 1) * page + last[b], 0)}
        number = numbers[begin + key // page]
        k, v = (in_pages(number, part, head // group, key % page, column) for part in (0, 1))
    token = b if starts is None else first + query
    problem = Attention(
        axes=axes,
        sequences=key_positions.shape[0],
        heads=int(heads),
        group=group,
        widths=widths,
        queries=tirx.const(1) if starts is None else queries,
        keys=keys,
        usual_keys=usual,
        known=known,
        q=flat(q)(token, head, column),
        k=k,
        v=v,
        output=flat(output)(token, head, column),
        log_sum=flat(log_sum)(token, head),
        score=RAW * (params[-1] * LOG2_E),
        unit=1,
        empty=_NO_KEYS,
        allocates=True,
        band=(None, None if starts is None else tirx.Select(params[-5] > 0, keys - queries, keys)),
        ragged=None if starts is None else Ragged(lambda each: starts[each], q.shape[0]),
    )
    return problem, [query_positions[token], key_positions[b] + key]
