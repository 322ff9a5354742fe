"""Rewrites the reductions of an unscheduled function into the form that every schedule expects."""

from __future__ import annotations

import contextlib
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..decisions import Refusal
from ..ir.build import loop_like, sequence, serial, substitute
from ..ir.nodes import constant, loads_in
from .computation import Formula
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

    return func.with_body(tvm_ffi.structural_map(func.body, (s_tir.SBlockRealize, simplified)))


def _from_its_start(starts: list[Any], updates: list[Any]) -> tirx.Stmt | None:
    """The updates with each accumulator replaced by its start value. None if that changes a result."""
    if not all(isinstance(start, tirx.BufferStore) and not loads_in(start) for start in starts):
        return None
    waiting, result = list(starts), []

    def start_of(buffer: ir.Var, indices: Any) -> Any:
        same = (
            s for s in waiting if s.buffer.same_as(buffer) and tvm_ffi.structural_equal(s.indices, indices)
        )
        return next(same, None)

    def read(load: ir.TensorLoad) -> ir.Expr:
        return load if (start := start_of(load.source, load.indices)) is None else start.value

    for stmt in updates:
        if not isinstance(stmt, tirx.Bind | tirx.BufferStore):
            return None
        result.append(stmt := tvm_ffi.structural_map(stmt, (ir.TensorLoad, read)))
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
    nests, buffers = [], list[ir.Var]()
    for nest in tirx.stmt_list(root.body):
        formulas = []
        with contextlib.suppress(Refusal):
            formulas = read_nest(nest, set())
        if not any(map(_is_narrow, formulas)) or not all(s.combine and is_whole(s) for s in formulas):
            nests.append(nest)
            continue
        narrow = [formula.target.source for formula in formulas if _is_narrow(formula)]
        wide = {
            old: tirx.decl_buffer(old.shape, _WIDE, f"{old.name}_wide", layout=old.layout) for old in narrow
        }
        nests += [_widened(nest, formulas, wide), *(_rounding(new, old) for old, new in wide.items())]
        buffers += wide.values()
    if not buffers:
        return func
    rest = None, [*root.alloc_buffers, *buffers], root.match_buffers, root.annotations
    block = s_tir.SBlock([], root.reads, root.writes, root.name_hint, sequence(nests), *rest)
    return func.with_body(s_tir.SBlockRealize([], True, block))


def _is_narrow(formula: Formula) -> bool:
    """Whether the reduction needs a float32 accumulator. fp8 has no arithmetic, so it always does."""
    dtype = formula.target.ty.dtype
    rounds = formula.combine in (tirx.Add, tirx.Mul) and dtype in ("float16", "bfloat16")
    return rounds or (dtype.startswith("float8") and dtype.lanes == 1)


def _widened(nest: Any, formulas: list[Formula], wide: dict[ir.Var, ir.Var]) -> tirx.Stmt:
    if isinstance(nest, tirx.For):
        return loop_like(nest, body=_widened(nest.body, formulas, wide))
    block, starts, updates = nest.block, [], []
    for formula, store in zip(formulas, tirx.stmt_list(block.init), strict=True):
        buffer, term, start = wide.get(store.buffer, store.buffer), formula.value, formula.start
        if store.buffer in wide:
            start = tirx.FloatImm(_WIDE, start.value)  # type: ignore[union-attr]
            is_product = isinstance(term, tirx.Mul)
            term = tirx.Mul(term.a.astype(_WIDE), term.b.astype(_WIDE)) if is_product else term.astype(_WIDE)
        starts.append(tirx.BufferStore(buffer, start, store.indices))
        updates.append(
            tirx.BufferStore(buffer, formula.combine(buffer[tuple(store.indices)], term), store.indices)
        )
    writes = [tirx.BufferRegion(wide.get(w.source, w.source), w.region) for w in block.writes]
    reads = [region for region in block.reads if region.source not in wide]
    block = s_tir.SBlock(
        block.iter_vars,
        reads,
        writes,
        block.name_hint,
        sequence(updates),
        sequence(starts),
        annotations=block.annotations,
    )
    return s_tir.SBlockRealize(nest.iter_values, True, block)


def _rounding(wide: ir.Var, narrow: ir.Var) -> tirx.Stmt:
    loops, at = ([ir.Var(f"{kind}{i}", n.ty) for i, n in enumerate(narrow.shape)] for kind in "iv")
    axes = [tirx.IterVar(ir.Range(n), var, SPATIAL) for var, n in zip(at, narrow.shape, strict=True)]
    point = [ir.Range.from_min_extent(var, tirx.const(1, var.ty.dtype)) for var in at]
    read, write = (tirx.BufferRegion(buffer, point) for buffer in (wide, narrow))
    store = tirx.BufferStore(narrow, wide[tuple(at)].astype(narrow.dtype), at)
    stmt = s_tir.SBlockRealize(
        loops, True, s_tir.SBlock(axes, [read], [write], f"{narrow.name}_rounded", store)
    )
    for var, extent in reversed(list(zip(loops, narrow.shape, strict=True))):
        stmt = serial(var, extent, stmt)
    return stmt
