"""Writes formulas as an unscheduled function. Unlike `te.create_prim_func`, it simplifies nothing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..compute.computation import PART, Axes, Formula
from ..ir.build import mapped, sequence, serial, twin
from ..ir.nodes import NOALIAS, loads_in
from .reading import REDUCED, SPATIAL


def function_of(params: Sequence[ir.Var], formulas: Sequence[Formula]) -> tirx.PrimFunc:
    """A loop nest for each formula. The targets that are no parameters are allocated."""
    inner = [formula.target.source for formula in formulas if formula.target.source not in set(params)]
    return function_of_nests(params, list(map(nest_of, formulas)), inner)


def function_of_nests(
    params: Sequence[ir.Var], nests: Sequence[tirx.Stmt], inner: Sequence[ir.Var] = ()
) -> tirx.PrimFunc:
    root = s_tir.SBlock([], [], [], "root", sequence(nests), alloc_buffers=list(inner))
    func = tirx.PrimFunc(list(params), s_tir.SBlockRealize([], True, root))
    return s_tir.renew_defs(func.with_attr({NOALIAS: True, "s_tir": True}))


def nest_of(formula: Formula) -> tirx.Stmt:
    """The nest of a formula that reduces nothing, or whose `combine` is a binary operation."""
    if PART in formula.notes:
        return _nest(
            [formula.target], [formula.value], formula.axes, list(formula.target.indices), formula.notes
        )
    if not formula.combine:
        return nest_storing([formula.target], [formula.value], notes=formula.notes)
    update = formula.combine(formula.target, formula.value)
    return nest_storing([formula.target], [update], formula.reduced, [formula.start], formula.notes)


def nest_storing(
    targets: Sequence[ir.TensorLoad],
    values: Sequence[ir.Expr],
    reduced: Axes | None = None,
    starts: Sequence[ir.Expr] = (),
    notes: Mapping[str, Any] | None = None,
) -> tirx.Stmt:
    """Loops over all of the targets and over `reduced`, around a block that stores the values at once.

    The targets share their indices, each of which is a variable, or 0 for an axis of extent 1.
    """
    first = targets[0]
    indices = [i if isinstance(i, ir.Var) else ir.Var("unit", i.ty) for i in first.indices]
    axes = dict(zip(indices, first.source.shape, strict=True))
    return _nest(targets, values, axes, indices, notes or {}, reduced, starts)


def _nest(
    targets: Sequence[ir.TensorLoad],
    values: Sequence[ir.Expr],
    axes: Axes,
    indices: list[ir.Expr],
    notes: Mapping[str, Any],
    reduced: Axes | None = None,
    starts: Sequence[ir.Expr] = (),
) -> tirx.Stmt:
    first = targets[0]
    reduced = reduced or {}
    axes = {var: n.astype(var.ty.dtype) for var, n in axes.items()} | reduced
    own = {target.source for target in targets}

    def in_step(load: ir.TensorLoad) -> ir.Expr:
        """Relax takes a load for element-wise only if it has the very indices of the store."""
        same_index = tvm_ffi.structural_equal(load.indices, first.indices)
        same_shape = tvm_ffi.structural_equal(load.source.shape, first.source.shape)
        return tirx.BufferLoad(load.source, indices) if same_index and same_shape else load

    values = mapped(list(values), (ir.TensorLoad, in_step))
    binds = []
    if len(values) > 1:  # Each may read both targets.
        binds = [tirx.Bind(ir.Var("next", value.ty), value) for value in values]
    stored = [bind.var for bind in binds] or values
    body = [tirx.BufferStore(to.source, x, indices) for to, x in zip(targets, stored, strict=True)]
    init = [tirx.BufferStore(to.source, x, indices) for to, x in zip(targets, starts, strict=False)]
    reads = (load for load in loads_in(list(values)) if load.source not in own)
    block = s_tir.SBlock(
        [tirx.IterVar(ir.Range(n), var, REDUCED if var in reduced else SPATIAL) for var, n in axes.items()],
        _regions(reads),
        [_point(target.source, indices) for target in targets],
        first.source.name,
        sequence([*binds, *body]),
        sequence(init) if init else None,
        annotations=dict(notes),
    )
    loops = {twin(var): extent for var, extent in axes.items()}
    nest = s_tir.SBlockRealize(list(loops), True, block)
    for var, extent in reversed(loops.items()):
        nest = serial(var, extent, nest)
    return nest


def _point(buffer: ir.Var, indices: Sequence[ir.Expr]) -> tirx.BufferRegion:
    ranges = [ir.Range.from_min_extent(i, tirx.const(1, i.ty.dtype)) for i in indices]
    return tirx.BufferRegion(buffer, ranges)


def _regions(loads: Iterable[ir.TensorLoad]) -> list[tirx.BufferRegion]:
    """For each buffer, the one element that is read. If there are several or it is looked up, all of it."""
    by_buffer: dict[ir.Var, list[ir.TensorLoad]] = {}
    for load in loads:
        by_buffer.setdefault(load.source, []).append(load)
    regions = []
    for buffer, (first, *others) in by_buffer.items():
        is_point = all(tvm_ffi.structural_equal(first, other) for other in others)
        if is_point and not loads_in(first.indices):
            regions.append(_point(buffer, first.indices))
        else:
            regions.append(tirx.BufferRegion(buffer, list(map(ir.Range, buffer.shape))))
    return regions
