"""The schedule of last resort: a kernel for each loop nest, with a thread for each independent iteration.

It fuses nothing, and keeps the order of all accesses to each element, so it computes what the CPU would.
"""

import itertools
import math
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ..compute.computation import Axes, size_of, unravel
from ..compute.vector_code import VectorCode, below
from ..core.arch import Arch
from ..core.records import with_root
from ..ir import ops
from ..ir.build import (
    block_like,
    launch,
    loop_like,
    mapped,
    renewed,
    sequence,
    substitute,
    unrolled,
    when,
    with_statements,
)
from ..ir.foreign_calls import Effect, effect_of
from ..ir.nodes import (
    NOALIAS,
    allocated_in,
    buffer_of,
    calls_in,
    constant,
    has_kernels,
    loads_in,
    name_of,
    nodes_in,
    stores_on_host,
)
from .invariants import SHARED_BY, hoisted
from .reading import REDUCED, SPATIAL

Declared = dict[ir.Var, set[ir.Var]]  # for a buffer, the loops that its blocks declare to be spatial
Indices = list[ir.Expr]

_THREADS = 256
_LOCAL_BYTES = 4 << 10  # A larger buffer that a nest allocates for itself moves to global memory.


def plain(func: tirx.PrimFunc, arch: Arch) -> tirx.PrimFunc:
    """Gives each loop nest a kernel. Nests that already launch one, or store nothing, stay as they are."""
    lowering = [s_tir.transform.LowerInitBlock(), s_tir.transform.ConvertBlocksToOpaque()]
    func = with_root(func)
    root = func.body.block
    func = with_statements(func, list(map(_started_first, tirx.stmt_list(root.body))), root.alloc_buffers)
    opaque = tvm.transform.Sequential(lowering)(tvm.IRModule({"main": func}))["main"]
    root = opaque.body.block
    stmts = [*map(tirx.AllocBuffer, root.alloc_buffers), *tirx.stmt_list(root.body)]
    first = next((i for i, stmt in enumerate(stmts) if _is_private(stmt)), len(stmts))
    if first < len(stmts) and not has_kernels(root.body):
        stmts[first:] = [sequence(stmts[first:])]
    how = arch, _declared_scatters(func.body), bool(func.attrs.get(NOALIAS))
    return with_statements(opaque, [_kernel(stmt, *how) if stores_on_host(stmt) else stmt for stmt in stmts])


def _declared_scatters(body: tirx.Stmt) -> Declared:
    """For each scatter, its spatial loops: the block promises that they store to different elements."""
    stores = nodes_in(body, tirx.BufferStore)
    found: Declared = {}
    for realize in nodes_in(body, s_tir.SBlockRealize):
        axes = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        spatial = {value for axis, value in axes if int(axis.iter_type) == SPATIAL}
        for stmt in tirx.stmt_list(realize.block.body):
            is_guard = isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None
            store = stmt.then_case if is_guard else stmt
            if isinstance(store, tirx.BufferStore) and loads_in(store.indices):
                found[store.buffer] = found.get(store.buffer, spatial) & spatial
                stores = [other for other in stores if not other.same_as(store)]
    return {buffer: loops for buffer, loops in found.items() if buffer not in {s.buffer for s in stores}}


def _started_first(nest: tirx.Stmt) -> tirx.Stmt:
    """Moves a reduction's initial store ahead of its loops, so that an empty reduction has a result."""
    loops, realize = outer_loops(nest)
    if not isinstance(realize, s_tir.SBlockRealize) or realize.block.init is None or has_kernels(nest):
        return nest
    block = realize.block
    pairs = list(zip(block.iter_vars, realize.iter_values, strict=True))
    reduced = [value for axis, value in pairs if int(axis.iter_type) == REDUCED]
    inner = [loop for loop in loops if any(loop.loop_var.same_as(value) for value in reduced)]
    at = {axis.var: value for axis, value in pairs}
    start, update = substitute([block.init, block.body], at)
    bounds = [start, *((loop.min, loop.extent) for loop in loops)]
    is_simple = len(inner) == len(reduced) and constant(realize.predicate) == 1
    if not is_simple or block.alloc_buffers or block.match_buffers or not _is_free_of(bounds, inner):
        return nest
    for loop in reversed(inner):
        update = loop_like(loop, body=update)
    nest = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], block.name_hint, sequence([start, update])))
    for loop in reversed(loops):
        nest = nest if any(map(loop.same_as, inner)) else loop_like(loop, body=nest)
    return nest


def _is_free_of(node: Any, loops: list[tirx.For]) -> bool:
    return {loop.loop_var for loop in loops}.isdisjoint(nodes_in(node, ir.Var))


def outer_loops(nest: tirx.Stmt) -> tuple[list[tirx.For], tirx.Stmt]:
    loops = []
    while isinstance(nest, tirx.For) and nest.step is None:
        loops.append(nest)
        nest = nest.body
    return loops, nest


def _is_private(stmt: tirx.Stmt) -> bool:
    """Whether the statement makes a value that only one thread has, so the rest must run in that thread."""
    if isinstance(stmt, tirx.AllocBuffer):
        return bool(stmt.buffer.scope() != "global")
    return isinstance(stmt, tirx.Bind) and bool(loads_in(stmt.value))


def _kernel(nest: tirx.Stmt, arch: Arch, scatters: Declared, noalias: bool) -> tirx.Stmt:
    nest, workspaces = _without_large_buffers(nest)
    loops, body = outer_loops(nest)
    free = _independent(loops, nest, scatters)
    for loop in reversed(loops):
        body = body if loop.loop_var in free else loop_like(loop, body=body, kind=tirx.ForKind.SERIAL)
    count = size_of({var: extent.astype("int64") for var, extent in free.items()}, "int64")
    if constant(count) == 0:
        return sequence(workspaces)
    threads = min(_THREADS, arch.threads) if free else 1
    kernel = launched(body, free, threads)
    fills_the_gpu = count > arch.device.sm_count * arch.device.threads_per_sm
    if noalias and constant(fills_the_gpu) != 0 and (found := hoisted(body, free, _defined_in(nest))):
        axis, first, rest = found
        i = ir.Var("i", axis.ty)
        each = sequence([*first, unrolled(i, SHARED_BY, substitute(rest, {axis: axis * SHARED_BY + i}))])
        sharing = launched(renewed(each), free | {axis: free[axis] // SHARED_BY}, threads)
        kernel = sharing if constant(fills_the_gpu) else tirx.IfThenElse(fills_the_gpu, sharing, kernel)
    return sequence([*workspaces, kernel])


def launched(body: tirx.Stmt, free: Axes, threads: int) -> tirx.Stmt:
    """A kernel that runs the body once for each point of `free`."""
    axes: Axes = {var: extent.astype("int64") for var, extent in free.items()}
    index = "int32" if (constant(size_of(axes, "int64")) or math.inf) < 1 << 30 else "int64"
    axes = {var: n.astype(index) for var, n in axes.items()}
    block, thread = ir.Var("block", index), ir.Var("thread", index)
    code = VectorCode()
    flat = block * threads + thread
    count = size_of(axes, index)
    at = {var: code.held(var.name, i).astype(var.ty.dtype) for var, i in unravel(flat, axes).items()}
    body = when(below(flat, count, threads), sequence([*code.stmts, substitute(body, at)]))
    grid = {"blockIdx.x": (block, tirx.ceildiv(count, threads)), "threadIdx.x": (thread, threads)}
    return launch(grid, body)


def _defined_in(nest: tirx.Stmt) -> set[ir.Var]:
    return {s.var if isinstance(s, tirx.Bind) else s.loop_var for s in nodes_in(nest, tirx.For, tirx.Bind)}


def _without_large_buffers(nest: tirx.Stmt) -> tuple[tirx.Stmt, list[tirx.Stmt]]:
    """The nest without its large allocations, and those allocations."""
    inner = _defined_in(nest)
    moved: list[tirx.Stmt] = []

    def moves(buffer: ir.Var) -> bool:
        size = math.prod(constant(n) or math.inf for n in buffer.shape) * buffer.dtype.itemsize
        fixed = inner.isdisjoint(nodes_in(buffer.shape, ir.Var))
        if is_moved := bool(buffer.scope() == "global" and size > _LOCAL_BYTES and fixed):
            moved.append(tirx.AllocBuffer(buffer))
        return is_moved

    def on_block(block: s_tir.SBlock) -> s_tir.SBlock:
        return block_like(block, alloc_buffers=[b for b in block.alloc_buffers if not moves(b)])

    def on_allocation(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.Evaluate(0) if moves(stmt.buffer) else stmt

    return mapped(nest, [(s_tir.SBlock, on_block), (tirx.AllocBuffer, on_allocation)]), moved


def _independent(loops: list[tirx.For], nest: tirx.Stmt, scatters: Declared) -> Axes:
    """The outer loops of which no two iterations touch one element of a buffer that the nest writes."""
    blocks, stores, calls = (nodes_in(nest, kind) for kind in (s_tir.SBlock, tirx.BufferStore, ir.Call))
    opaque = nodes_in(nest, tirx.DeclBuffer, tirx.Break, tirx.Continue, tirx.Return)
    if opaque or any(b.match_buffers for b in blocks) or not all(map(_is_arithmetic, calls)):
        return {}
    inner = _defined_in(nest)
    free: Axes = {
        loop.loop_var: loop.extent
        for loop in loops
        if constant(loop.min) == 0 and not loads_in(loop.extent)
        if inner.isdisjoint(nodes_in(loop.extent, ir.Var))
    }
    private = {*allocated_in(nest), *(buffer for block in blocks for buffer in block.alloc_buffers)}
    accesses: dict[ir.Var, list[Indices]] = {s.buffer: [] for s in stores if s.buffer not in private}
    for access in (*stores, *loads_in(nest)):
        accesses.get(buffer_of(access), []).append(access.indices)
    loaded = {load.source for load in loads_in(nest)}
    promised = {b: scatters[b] for b in accesses.keys() - loaded if b in scatters and _are_apart(accesses[b])}
    while True:  # Taking a loop away can leave an index that no longer tells the others apart.
        told = [_told_apart(each, free, inner) | promised.get(b, set()) for b, each in accesses.items()]
        kept = {var: n for var, n in free.items() if all(var in found for found in told)}
        if len(kept) == len(free):
            return free
        free = kept


def _are_apart(accesses: list[Indices]) -> bool:
    """Whether every two accesses have different constant indices along some axis."""
    pairs = itertools.combinations((list(map(constant, indices)) for indices in accesses), 2)
    return all(any(None not in (i, j) and i != j for i, j in zip(a, b, strict=True)) for a, b in pairs)


def _is_arithmetic(call: ir.Call) -> bool:
    known = name_of(call) in ("prim.if_then_else", ops.LOAD, ops.STORE) or effect_of(call) is Effect.PURE
    return known and ir.is_prim_expr(call) and not calls_in(call, "tirx.address_of")


def _told_apart(accesses: list[Indices], free: Axes, inner: set[ir.Var]) -> set[ir.Var]:
    """The loops whose values can be recovered from an index that all the accesses share."""
    found: set[ir.Var] = set()
    for index, *others in zip(*accesses, strict=True):
        used = inner.intersection(nodes_in(index, ir.Var))
        if loads_in(index) or not all(tvm_ffi.structural_equal(index, other) for other in others):
            continue
        if used and used <= free.keys() and (isinstance(index, ir.Var) or _is_one_to_one(index, used, free)):
            found |= used
    return found


def _is_one_to_one(index: ir.Expr, used: set[ir.Var], free: Axes) -> bool:
    ranges = {var: ir.Range(free[var]) for var in used}
    return bool(tvm.sym.detect_iter_map([index], ranges, check_level="bijective").indices)
