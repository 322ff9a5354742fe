"""Reads a staged loop's copies as boxes of their arrays, before buffers are flattened.

A tensor copy fills its whole tile. The tile is allocated inside the loop, so what the loop's own copy would
have skipped is undefined, and may as well be copied.
"""

import itertools
import math
from dataclasses import dataclass

import tvm
from tvm import ir, tirx

from ...core.decisions import Refusal
from ...core.policy import Policy, decode
from ...ir import ops
from ...ir.nodes import (
    allocated_in,
    attributes_in,
    calls_in,
    constant,
    global_loads_in,
    loads_in,
    name_of,
    nodes_in,
    thread_axes,
)
from ...ir.rings import Axis, axes_of_box, l2_policy


@dataclass(frozen=True)
class TensorCopy:
    tile: ir.Var
    source: ir.Var
    axes: list[Axis]
    policy: Policy


@dataclass(frozen=True)
class TensorPlan:
    """The loop's copies, and the rest of its body."""

    copies: list[TensorCopy]
    compute: list[tirx.Stmt]


def _not_tensor(cause: str, fix: str = 'Pass via="cp.async"') -> Refusal:
    return Refusal("not-tensor", f"{cause}. {fix}")


def plan_tensor_copies(func: tirx.PrimFunc, launch: tirx.AttrStmt, loop: tirx.Stmt) -> TensorPlan:
    """Raises Refusal unless each shared tile that the loop fills from global memory is a box of its array."""
    stmts = tirx.stmt_list(loop.body) if isinstance(loop, tirx.For) else []
    allocs = (stmt for stmt in stmts if isinstance(stmt, tirx.AllocBuffer))
    allocations = {stmt.buffer: stmt for stmt in allocs if "shared" in stmt.buffer.scope()}
    threads = {axis.node.var for axis in thread_axes(launch)}
    bound = {bind.var for bind in nodes_in(launch, tirx.Bind)}
    ranges = tvm.sym.Analyzer()
    for binding in attributes_in(launch, "thread_extent"):
        ranges.bind(binding.node.var, ir.Range(binding.value), True)
    for each in nodes_in(launch, tirx.For):
        ranges.bind(each.loop_var, ir.Range.from_min_extent(each.min, each.extent), True)
    copies: list[TensorCopy] = []
    compute: list[tirx.Stmt] = []
    for stmt in stmts:
        stores = nodes_in(stmt, tirx.BufferStore)
        fills = [store for store in stores if store.buffer in allocations and global_loads_in(store)]
        if not fills:
            compute.append(stmt)
            continue
        tile = fills[0].buffer
        own = threads | bound | {inner.loop_var for inner in nodes_in(stmt, tirx.For)}
        is_alone = len(stores) == 1 == sum(s.buffer.same_as(tile) for s in nodes_in(loop, tirx.BufferStore))
        earlier = [s for s in compute if not isinstance(s, tirx.AllocBuffer)]
        if not is_alone or nodes_in(stmt, tirx.Evaluate) or tile in set(nodes_in(earlier, ir.Var)):
            raise _not_tensor(f"{tile.name} is not filled by one copy, before it is read")
        copy = _box(fills[0], own, ranges)
        if copy.source not in set(func.params) and copy.source not in set(allocated_in(func.body)):
            raise _not_tensor(f"{copy.source.name} is a view of another buffer")
        copies.append(copy)
    if not copies:
        raise _not_tensor("it fills no shared tile of its own", "Stage one with cache_read and compute_at")
    _require_uniform(launch, loop, threads | bound)
    gone = [allocations[copy.tile] for copy in copies]
    return TensorPlan(copies, [stmt for stmt in compute if stmt not in gone])


def _require_uniform(stmt: tirx.Stmt, loop: tirx.For, varying: set[ir.Var]) -> None:
    for around in nodes_in(stmt, tirx.For, tirx.While, tirx.IfThenElse):
        if any(inner.same_as(loop) for inner in nodes_in(around, tirx.For)):
            control = [around.min, around.extent] if isinstance(around, tirx.For) else around.condition
            varies = loads_in(control) or varying & set(nodes_in(control, ir.Var))
            if isinstance(around, tirx.While) or varies:
                raise _not_tensor("a loop or condition around it depends on the thread or on data")


def _box(store: tirx.BufferStore, own: set[ir.Var], ranges: tvm.sym.Analyzer) -> TensorCopy:
    """Reads a store as a copy of a box. `own` has the variables that differ within one copy of the tile."""
    tile, value = store.buffer, store.value
    tests = []
    while name_of(value) == "prim.if_then_else" and _is_zero(value.args[2]):
        tests.append(value.args[0])
        value = value.args[1]
    policy = Policy()
    if name_of(value) == ops.LOAD:
        value, policy = value.args[0], decode(value.args[1].value)
    if not isinstance(value, ir.TensorLoad) or loads_in(value.indices) or calls_in(store, ops.STORE):
        raise _not_tensor(f"{tile.name} is computed or gathered, and not a plain copy")
    hint = l2_policy(policy)
    if hint is None:
        raise _not_tensor(f"a tensor copy to {tile.name} takes only an L2 priority, not {policy}")
    analyzer = tvm.sym.Analyzer()
    source = value.source
    pending = [(i, n) for i, n in zip(store.indices, _padded_shape(tile), strict=True) if n > 1]
    corner: list[ir.Expr] = []
    box: list[int] = []
    for index in reversed(value.indices):
        start = analyzer.simplify(index)
        if own.isdisjoint(nodes_in(start, ir.Var)) or not pending:
            size = 1
        else:
            inside, size = pending.pop()
            start = analyzer.simplify(index - inside.astype(index.ty.dtype))
        corner.insert(0, start)
        box.insert(0, size)
    if pending or not own.isdisjoint(nodes_in(corner, ir.Var)):
        raise _not_tensor(f"{tile.name} is no box of {source.name}, with its axes in the same order")
    inside = tirx.all(*(tirx.And(i >= 0, i < n) for i, n in zip(value.indices, source.shape, strict=True)))
    for test in tests:
        if not ranges.can_prove(tirx.Or(test, tirx.Not(inside)), tvm.sym.ProofStrength.SYMBOLIC_BOUND):
            raise _not_tensor(f"{tile.name} gets zeros inside {source.name}, and not only past it")
    return TensorCopy(tile, source, axes_of_box(source, corner, box), hint)


def _padded_shape(tile: ir.Var) -> list[int]:
    """The tile's shape, with the padding of its lines as further elements."""
    if not all(map(constant, [*tile.shape, *tile.strides])):
        raise _not_tensor(f"{tile.name} has a symbolic size", "Give shared buffers constant sizes")
    shape, strides = list(map(int, tile.shape)), list(map(int, tile.strides))
    if strides:
        shape[1:] = (outer // inner for outer, inner in itertools.pairwise(strides))
        if math.prod(shape[1:]) != strides[0]:
            raise _not_tensor(f"{tile.name} is padded unevenly", "Drop storage_align on its outer axes")
    return shape


def _is_zero(expr: ir.Expr) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm) and str(expr.value) in ("0", "0.0")
