"""Reads an unscheduled function into formulas, and refuses one whose loops or blocks are anything more."""

from collections import Counter
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ..compute.computation import (
    HINTS,
    PART,
    TF32,
    Axes,
    Computation,
    Formula,
    analyzer_over,
    equal,
    unsuited,
)
from ..core.arch import arch_of
from ..core.choices import choice_of
from ..core.options import options_of
from ..ir import arithmetic
from ..ir.build import substitute
from ..ir.casts import may_wrap, with_hidden_casts
from ..ir.foreign_calls import Effect, effect_of
from ..ir.nodes import NOALIAS, constant, loads_in, name_of, nodes_in, root_annotations
from ..ir.requests import HintRequest, WarpStageRequest, requests_in
from .extrema import as_extremum
from .flattening import flattened, index_type
from .inlining import Routine, inlined

SPATIAL, REDUCED = 0, 2  # TVM's codes for the axes of a block

_MAX_LOADS = 64  # in one inlined expression
_IDENTITIES = {tirx.Add: 0, tirx.Mul: 1} | dict.fromkeys(
    (tirx.Max, tirx.Min, tirx.And, tirx.Or, arithmetic.maximum, arithmetic.minimum)
)  # None: any start will do.


def read_computation(func: tirx.PrimFunc, target: tvm.target.Target) -> Computation:
    if names_a_block(func):
        raise unsuited("a request names one of its blocks")
    options = options_of(func, tvm.IRModule())
    hints = {str(name): int(size) for name, size in func.attrs.get(HINTS, {}).items()}
    arch = arch_of(target, options.device)
    may_alias = not func.attrs.get(NOALIAS)
    blank = Computation([], {}, "", arch, choice_of(func), may_alias, hints, may_use_tf32=options.tf32)
    return with_formulas(blank, read_formulas(func), list(filter(tirx.is_buffer_var, func.params)))


def with_formulas(blank: Computation, formulas: list[Formula], params: list[ir.Var]) -> Computation:
    """The computation of these formulas, inlined and flattened. All else is as in `blank`."""
    buffers = list(dict.fromkeys([*params, *(formula.target.source for formula in formulas)]))
    for buffer in buffers:
        plain = not buffer.strides and constant(buffer.elem_offset) == 0 and buffer.scope() == "global"
        if not plain or buffer.dtype.bits < 8 or buffer.dtype.lanes > 1 or blank.arch.emulates(buffer.dtype):
            raise unsuited(f"{buffer.name} is no compact array of numbers")
    if any(formula.reduced and not formula.combine for formula in formulas):
        raise unsuited("a reduction is no sum, product, maximum or minimum, with or without its index")
    tf32 = blank.may_use_tf32 or all(TF32 in formula.notes for formula in formulas if formula.reduced)
    routines: list[Routine] = []
    formulas = list(map(_with_hidden_casts, inlined(formulas, _MAX_LOADS, routines)))
    routines = [
        replace(each, steps=[(var, with_hidden_casts(x, analyzer_over({}))) for var, x in each.steps])
        for each in routines
    ]
    looked_up = {load.source for formula in formulas for load in loads_in(formula.target.indices)}
    if any(formula.target.source in looked_up for formula in formulas):
        raise unsuited("one of its results says where another is stored")
    index = index_type(buffers, formulas)
    formulas, views = flattened(formulas, params, index)
    return replace(blank, formulas=formulas, views=views, index=index, routines=routines, may_use_tf32=tf32)


def _with_hidden_casts(formula: Formula) -> Formula:
    work = formula.target, formula.value
    if not any(map(may_wrap, nodes_in(work, tirx.Cast))):
        return formula
    target, value = with_hidden_casts(work, analyzer_over(formula.axes | formula.reduced))
    return replace(formula, target=target, value=value)


def names_a_block(func: tirx.PrimFunc) -> bool:
    """Whether a request would be lost if the function's blocks were replaced."""
    notes = root_annotations(func)
    return bool(requests_in(notes, WarpStageRequest)) or any(h.block for h in requests_in(notes, HintRequest))


def read_formulas(func: tirx.PrimFunc) -> list[Formula]:
    """A formula for each store, in order. Each must write its whole buffer before another reads it."""
    root = getattr(func.body, "block", None)
    if root is None or root.match_buffers:
        raise unsuited("it has no root block")
    params = set(func.params)
    nests = [read_nest(nest, params) for nest in tirx.stmt_list(root.body)]
    pending = Counter(formula.target.source for nest in nests for formula in nest)
    for nest in nests:
        own = [formula.target for formula in nest if formula.reduced]
        for formula in nest:
            buffer = formula.target.source
            pending[buffer] -= 1
            read = {x.source for x in loads_in(formula.value) if not any(_same(x, total) for total in own)}
            is_stored = is_whole(formula) or PART in formula.notes
            if not is_stored or pending[buffer] or buffer in read or any(pending[x] for x in read):
                raise unsuited(f"{buffer.name} is not simply computed")
    return [formula for nest in nests for formula in nest]


def is_whole(formula: Formula) -> bool:
    indices, shape = formula.target.indices, formula.target.source.shape
    pairs = [(i, n) for i, n in zip(indices, shape, strict=True) if constant(n) != 1]
    return len(pairs) == len(formula.axes) and all(
        index.same_as(var) and equal(n, extent)
        for (index, n), (var, extent) in zip(pairs, formula.axes.items(), strict=True)
    )


def _same(a: ir.Expr, b: ir.Expr) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def read_nest(stmt: tirx.Stmt, outputs: set[ir.Var]) -> list[Formula]:
    """The formulas of one loop nest. An unknown kind of reduction keeps its whole update as its value."""
    loops = {}
    while isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.SERIAL and constant(stmt.min) == 0:
        if stmt.annotations or stmt.step is not None:
            raise unsuited("a loop is annotated")
        loops[stmt.loop_var] = stmt.extent
        stmt = stmt.body
    if not isinstance(stmt, s_tir.SBlockRealize) or constant(stmt.predicate) != 1 or stmt.block.match_buffers:
        raise unsuited("it is not a row of loop nests, each around one block")
    block = stmt.block
    units = {}
    axes: dict[int, Axes] = {SPATIAL: {}, REDUCED: {}}
    for axis, value in zip(block.iter_vars, stmt.iter_values, strict=True):
        extent = loops.pop(value, None) if isinstance(value, ir.Var) else None
        if constant(axis.dom.extent) == 1 and (constant(value) == 0 or constant(extent) == 1):
            units[axis.var] = tirx.const(0, axis.var.ty.dtype)
        elif extent is None or int(axis.iter_type) not in axes or constant(extent) == 0:
            raise unsuited("a block's axes are not its loops")
        else:
            axes[int(axis.iter_type)][axis.var] = extent
    extents = [extent for group in axes.values() for extent in group.values()]
    inner = {axis.var for axis in block.iter_vars} | {v for v in stmt.iter_values if isinstance(v, ir.Var)}
    irregular = loads_in(extents) or inner.intersection(nodes_in(extents, ir.Var))
    if irregular or block.alloc_buffers or any(constant(extent) != 1 for extent in loops.values()):
        raise unsuited("a block's axes are not its loops")
    stores = _stores(block.body, units)
    starts = [] if block.init is None else _stores(block.init, units)
    notes = dict(block.annotations)
    formulas = [
        Formula(
            s.buffer[tuple(s.indices)],
            s.value,
            axes[SPATIAL],
            axes[REDUCED],
            s.buffer in outputs,
            notes=notes,
        )
        for s in stores
    ]
    if not axes[REDUCED] and not starts:
        return formulas
    if not axes[REDUCED] or [s.buffer.name for s in starts] != [s.buffer.name for s in stores]:
        raise unsuited("a reduction has no start, or nothing to reduce")
    if pair := as_extremum(formulas, [start.value for start in starts]):
        return pair
    own = {store.buffer for store in stores}
    return [_as_reduction(formula, start.value, own) for formula, start in zip(formulas, starts, strict=True)]


def _stores(body: tirx.Stmt, values: dict[ir.Var, ir.Expr]) -> list[tirx.BufferStore]:
    values = dict(values)
    stores = []
    for stmt in tirx.stmt_list(body):
        if isinstance(stmt, tirx.Bind):
            values[stmt.var] = substitute(stmt.value, values)
        elif isinstance(stmt, tirx.BufferStore):
            stores.append(substitute(stmt, values))
        else:
            raise unsuited("a block does more than store")
    calls = nodes_in(stores, ir.Call)
    pure = all(name_of(call) == "prim.if_then_else" or effect_of(call) is Effect.PURE for call in calls)
    if not pure or nodes_in(stores, tirx.Let, tirx.Ramp) or not all(map(ir.is_prim_expr, calls)):
        raise unsuited("a block does more than compute numbers")
    return stores


def _as_reduction(formula: Formula, start: ir.Expr, own: set[ir.Var]) -> Formula:
    update = formula.value
    kind = arithmetic.function_of(update) or type(update)
    is_number = isinstance(start, tirx.IntImm | tirx.FloatImm)
    if kind in _IDENTITIES and is_number and _IDENTITIES[kind] in (None, start.value):
        a, b = update.args if isinstance(update, ir.Call) else (update.a, update.b)
        for total, value in ((a, b), (b, a)):
            if _same(total, formula.target) and own.isdisjoint(x.source for x in loads_in(value)):
                return replace(formula, value=value, combine=kind, start=start)
    return formula
