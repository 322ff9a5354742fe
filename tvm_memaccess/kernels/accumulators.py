"""Rewrites the reductions of an unscheduled function into the form that every schedule expects."""

import contextlib
from collections.abc import Sequence

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..compute.computation import Formula
from ..core.decisions import Refusal
from ..ir.build import block_like, loop_like, mapped, sequence, serial, substitute, with_root_block
from ..ir.nodes import constant, loads_in
from .reading import REDUCED, SPATIAL, is_whole, names_a_block, read_nest

_WIDE = "float32"


def without_unit_reductions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Turns a reduction of one term into a plain store. dlight would drop its start or epilogue."""

    def simplified(realize: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
        block = realize.block
        pairs = list(zip(block.iter_vars, realize.iter_values, strict=True))
        kept = [(axis, value) for axis, value in pairs if int(axis.iter_type) != REDUCED]
        units = [axis for axis, _ in pairs if int(axis.iter_type) == REDUCED]
        if block.init is None or any(constant(axis.dom.extent) != 1 for axis in units):
            return realize
        body = _from_its_start(tirx.stmt_list(block.init), tirx.stmt_list(block.body))
        if body is None or block.alloc_buffers or block.match_buffers:
            return realize
        at = {axis.var: axis.dom.min.astype(axis.var.ty.dtype) for axis in units}
        reads, writes, body = substitute([block.reads, block.writes, body], at)
        axes, values = [axis for axis, _ in kept], [value for _, value in kept]
        block = s_tir.SBlock(axes, reads, writes, block.name_hint, body, annotations=block.annotations)
        return s_tir.SBlockRealize(values, realize.predicate, block)

    return mapped(func, (s_tir.SBlockRealize, simplified))


def _from_its_start(starts: list[tirx.Stmt], updates: list[tirx.Stmt]) -> tirx.Stmt | None:
    """The updates with each accumulator replaced by its start value. None if that changes a result."""
    if not all(isinstance(start, tirx.BufferStore) and not loads_in(start) for start in starts):
        return None
    waiting = list(starts)
    result = []

    def start_of(buffer: ir.Var, indices: Sequence[ir.Expr]) -> tirx.BufferStore | None:
        same = (start for start in waiting if start.buffer.same_as(buffer))
        return next((start for start in same if tvm_ffi.structural_equal(start.indices, indices)), None)

    def read(load: ir.TensorLoad) -> ir.Expr:
        return load if (start := start_of(load.source, load.indices)) is None else start.value

    for stmt in updates:
        if not isinstance(stmt, tirx.Bind | tirx.BufferStore):
            return None
        stmt = mapped(stmt, (ir.TensorLoad, read))
        result.append(stmt)
        if {start.buffer for start in waiting} & {load.source for load in loads_in(stmt)}:
            return None
        if isinstance(stmt, tirx.BufferStore):
            done = start_of(stmt.buffer, stmt.indices)
            waiting = [start for start in waiting if start is not done]
    return None if waiting else sequence(result)


def with_wide_sums(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Accumulates sums and products of 8-bit and 16-bit floats in float32, and rounds them once."""
    root = getattr(func.body, "block", None)
    if root is None or names_a_block(func):
        return func
    nests = []
    buffers: list[ir.Var] = []
    for nest in tirx.stmt_list(root.body):
        formulas = []
        with contextlib.suppress(Refusal):
            formulas = read_nest(nest, set())
        if not any(map(_is_narrow, formulas)) or not all(map(_is_single, formulas)):
            nests.append(nest)
            continue
        narrow = [formula.target.source for formula in formulas if _is_narrow(formula)]
        wide = {b: tirx.decl_buffer(b.shape, _WIDE, f"{b.name}_wide", layout=b.layout) for b in narrow}
        nests += [_widened(nest, formulas, wide), *(_rounding(new, old) for old, new in wide.items())]
        buffers += wide.values()
    if not buffers:
        return func
    return with_root_block(func, body=sequence(nests), alloc_buffers=[*root.alloc_buffers, *buffers])


def _is_single(formula: Formula) -> bool:
    return isinstance(formula.combine, type) and is_whole(formula)


def _is_narrow(formula: Formula) -> bool:
    """Whether the reduction needs a float32 accumulator. fp8 has no arithmetic, so it always does."""
    dtype = formula.target.ty.dtype
    rounds = formula.combine in (tirx.Add, tirx.Mul) and dtype in ("float16", "bfloat16")
    return rounds or (dtype.startswith("float8") and dtype.lanes == 1)


def _widened(nest: tirx.Stmt, formulas: list[Formula], wide: dict[ir.Var, ir.Var]) -> tirx.Stmt:
    if isinstance(nest, tirx.For):
        return loop_like(nest, body=_widened(nest.body, formulas, wide))
    block = nest.block
    starts, updates = [], []
    for formula, store in zip(formulas, tirx.stmt_list(block.init), strict=True):
        buffer = wide.get(store.buffer, store.buffer)
        term, start = formula.value, formula.start
        if store.buffer in wide:
            start = tirx.FloatImm(_WIDE, start.value)  # type: ignore[union-attr]
            is_product = isinstance(term, tirx.Mul)
            term = tirx.Mul(term.a.astype(_WIDE), term.b.astype(_WIDE)) if is_product else term.astype(_WIDE)
        starts.append(tirx.BufferStore(buffer, start, store.indices))
        total = formula.combine(buffer[tuple(store.indices)], term)
        updates.append(tirx.BufferStore(buffer, total, store.indices))
    writes = [tirx.BufferRegion(wide.get(w.source, w.source), w.region) for w in block.writes]
    reads = [region for region in block.reads if region.source not in wide]
    block = block_like(block, reads=reads, writes=writes, body=sequence(updates), init=sequence(starts))
    return s_tir.SBlockRealize(nest.iter_values, True, block)


def _rounding(wide: ir.Var, narrow: ir.Var) -> tirx.Stmt:
    loops, at = ([ir.Var(f"{kind}{i}", n.ty) for i, n in enumerate(narrow.shape)] for kind in "iv")
    axes = [tirx.IterVar(ir.Range(n), var, SPATIAL) for var, n in zip(at, narrow.shape, strict=True)]
    point = [ir.Range.from_min_extent(var, tirx.const(1, var.ty.dtype)) for var in at]
    read, write = (tirx.BufferRegion(buffer, point) for buffer in (wide, narrow))
    store = tirx.BufferStore(narrow, wide[tuple(at)].astype(narrow.dtype), at)
    block = s_tir.SBlock(axes, [read], [write], f"{narrow.name}_rounded", store)
    stmt = s_tir.SBlockRealize(loops, True, block)
    for var, extent in reversed(list(zip(loops, narrow.shape, strict=True))):
        stmt = serial(var, extent, stmt)
    return stmt
