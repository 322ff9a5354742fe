"""Makes a host function check, before any launch, what its kernels assume of the caller's arrays."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ...core.arch import MAX_ACCESS_BYTES
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir import ops
from ...ir.build import mutated, sequence, without_attributes
from ...ir.nodes import (
    APART,
    NOALIAS,
    buffer_of,
    calls_in,
    has_kernels,
    in_place_pairs,
    is_kernel,
    loads_in,
    nodes_in,
)
from ..context import Context

_MOST_PAIRS = 1024  # Each is a test in the host's code.
# By the call, the alignment that it needs of a pointer.
_THROUGH_POINTERS = {
    ops.BULK_COPY: 16,
    ops.BULK_PREFETCH: 16,
    ops.DISCARD: 128,
    "tirx.tensormap_encode_tiled": 16,
}


@dataclass(frozen=True)
class Overlaps:
    """The pairs of parameters that must not overlap, by position, each with whether it may be one array."""

    pairs: dict[tuple[int, int], bool]


def find_overlaps(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Runs first, while the function is as it was written.

    The passes keep the meaning of a user's schedule for any overlap, unless it has `tirx.noalias`.
    """
    pairs: dict[tuple[int, int], bool] = {}
    if _is_called_by_users(func, context) and (func.attrs.get(NOALIAS) or context.is_automatic):
        compact = [i for i, x in enumerate(func.params) if tirx.is_buffer_var(x) and not x.strides]
        written = _written(func)
        allowed = in_place_pairs(func)
        for source, output in itertools.product(compact, (i for i in compact if func.params[i] in written)):
            if source != output and (output, source) not in pairs:
                pairs[source, output] = (source, output) in allowed or (output, source) in allowed
    if len(pairs) > _MOST_PAIRS:
        words = f"a call does not check them for overlap, since they form over {_MOST_PAIRS} pairs"
        context.declined("alias", "arguments", Refusal("budget", words))
        pairs = {}
    if not context.is_automatic:
        pairs = {pair: _is_elementwise(func, *(func.params[i] for i in pair)) for pair in pairs}
    context.put(Overlaps(pairs))
    return func


def check_arguments(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Runs last before the kernels are split off, when their accesses have their widths."""
    if not is_entry(func):
        return func
    checks = [_aligned(param, size) for param, size in _alignments(func).items()]
    for (source, output), may_be_one in context.get(Overlaps).pairs.items():
        checks.append(_apart(func.params[source], func.params[output], may_be_one, func))
    return func.with_body(sequence([*checks, func.body])) if checks else func


def distrust_arguments(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Drops what TVM would promise LLVM of a host function's pointers. LLVM would then drop the checks."""
    if is_kernel(func) or not calls_in(func.body, ops.ADDRESS):
        return func
    return func.with_body(without_attributes(func.body, "storage_alignment")).without_attr(NOALIAS)


def without_type_checks(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A lowered host function without TVM's checks of its arguments. Ours are inside its "compute_scope"."""

    def on_attribute(stmt: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        return stmt if stmt.attr_key == "compute_scope" else mutator.default_mutate(stmt)

    return mutated(func, [(tirx.AttrStmt, on_attribute), (tirx.AssertStmt, lambda *_: sequence([]))])


def is_entry(func: tirx.PrimFunc) -> bool:
    return "global_symbol" in func.attrs and func.attrs["target"].host is not None and has_kernels(func.body)


def _is_called_by_users(func: tirx.PrimFunc, context: Context) -> bool:
    return context.arch.is_cuda and is_entry(func) and not func.attrs.get(APART)


def roots_of(func: tirx.PrimFunc, buffers: Iterable[ir.Var]) -> dict[ir.Var, ir.Var]:
    """For each of the buffers and each view of one, that buffer."""
    roots = {buffer: buffer for buffer in buffers if tirx.is_buffer_var(buffer)}
    for stmt in nodes_in(func.body, tirx.DeclBuffer, tirx.Bind):
        view, data = (stmt.var, stmt.value) if isinstance(stmt, tirx.Bind) else (stmt.buffer, stmt.data)
        sources = [] if ir.is_prim_expr(view) else [roots[x] for x in nodes_in(data, ir.Var) if x in roots]
        if sources:
            roots[view] = sources[0]
    return roots


def _written(func: tirx.PrimFunc) -> set[ir.Var]:
    buffers = [store.buffer for store in nodes_in(func.body, tirx.BufferStore)]
    buffers += (region.source for block in nodes_in(func.body, s_tir.SBlock) for region in block.writes)
    buffers += (loads_in(call.args[0])[-1].source for call in calls_in(func.body, ops.SCATTER))
    roots = roots_of(func, func.params)
    return {roots[buffer] for buffer in buffers if buffer in roots}


def _is_elementwise(func: tirx.PrimFunc, source: ir.Var, output: ir.Var) -> bool:
    """Whether `source` is read only by the stores to `output`, and only at the element that they store."""
    is_viewed = any(
        root in {source, output} and view not in {source, output}
        for view, root in roots_of(func, func.params).items()
    )
    stores = [store for store in nodes_in(func.body, tirx.BufferStore) if store.buffer.same_as(output)]
    if is_viewed or len(stores) != 1 or source.dtype.itemsize != output.dtype.itemsize:
        return False
    in_step = [
        load
        for load in loads_in(stores[0].value)
        if load.source.same_as(source)
        and tvm_ffi.structural_equal([load.indices, source.shape], [stores[0].indices, output.shape])
    ]
    accesses = nodes_in(func.body, ir.TensorLoad, tirx.BufferStore)
    return len(in_step) + 1 == sum(buffer_of(access) in {source, output} for access in accesses)


def _alignments(func: tirx.PrimFunc) -> dict[ir.Var, int]:
    """The bytes that each parameter's address must be a multiple of, where that is more than an element's."""
    roots = roots_of(func, func.params)
    needs: dict[ir.Var, int] = {}
    for buffer, size in _wide_uses(func):
        if (param := roots.get(buffer)) is not None:
            needs[param] = max(needs.get(param, 1), math.gcd(size, param.data_alignment))
    return {
        param: needs[param]
        for param in func.params
        if param in needs and needs[param] > param.dtype.bits // 8
    }


def _wide_uses(func: tirx.PrimFunc) -> Iterator[tuple[ir.Var, int]]:
    for access in nodes_in(func.body, ir.TensorLoad, tirx.BufferStore):
        buffer = buffer_of(access)
        index = access.indices[-1]
        lanes = index.ty.dtype.lanes if isinstance(index, tirx.Ramp) else 1
        yield buffer, math.gcd(buffer.dtype.itemsize * lanes, MAX_ACCESS_BYTES)
    for call in calls_in(func.body, *_THROUGH_POINTERS):
        for buffer in _pointed_at(call):
            yield buffer, _THROUGH_POINTERS[call.op.name]


def _pointed_at(call: ir.Call) -> list[ir.Var]:
    """The variables in the call's pointer operands, but for those in an element's index."""
    found: list[ir.Var] = []

    def visit(node: ir.Var | ir.TensorLoad) -> tvm_ffi.WalkResult:
        found.append(node.source if isinstance(node, ir.TensorLoad) else node)
        return tvm_ffi.WalkResult.SKIP

    pointers = [arg for arg in call.args if not ir.is_prim_expr(arg)]
    tvm_ffi.structural_walk(pointers, ((ir.Var, ir.TensorLoad), visit), order="pre")
    return found


def _require(condition: ir.Expr, message: str) -> tirx.Stmt:
    return tirx.AssertStmt(condition, ir.StringImm(MemaccessError.__name__), [ir.StringImm(message)])


def _bytes(buffer: ir.Var, count: ir.Expr) -> ir.Expr:
    return (count.astype("int64") * (buffer.dtype.bits * buffer.dtype.lanes) + 7) // 8


def _size(buffer: ir.Var) -> ir.Expr:
    return _bytes(buffer, math.prod((n.astype("int64") for n in buffer.shape), start=tirx.const(1, "int64")))


def _aligned(buffer: ir.Var, size: int) -> tirx.Stmt:
    return _require(
        tirx.any(tirx.EQ(ops.address(buffer) % size, tirx.const(0, "int64")), _size(buffer) <= 0),
        f"{buffer.name} must start at a multiple of {size} bytes, since a kernel moves that many at once. "
        f"Pass a copy of this view, or declare the buffer with align={buffer.dtype.itemsize}.",
    )


def _apart(source: ir.Var, output: ir.Var, may_be_one: bool, func: tirx.PrimFunc) -> tirx.Stmt:
    a, b = (ops.address(x) + _bytes(x, x.elem_offset) for x in (source, output))
    m, n = _size(source), _size(output)
    condition = tirx.any(a + m <= b, b + n <= a, m <= 0, n <= 0)
    if may_be_one:
        condition = tirx.any(condition, tirx.all(tirx.EQ(a, b), tirx.EQ(m, n)))
        rule = "they must be apart, or be one array"
    elif func.attrs.get(NOALIAS):
        rule = f"the function's {NOALIAS} says that they never do"
    else:
        rule = f"some threads would read {source.name} while others write it"
    return _require(condition, f"{source.name} and {output.name} overlap, and {rule}. Pass a copy of one.")
