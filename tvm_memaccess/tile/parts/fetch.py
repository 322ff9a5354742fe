"""Fills a ring's tile from global memory: by TMA where that can describe the array, and else by cp.async."""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import ir, tirx

from ...compute.computation import Axes, divisor, is_awkward
from ...compute.vector_code import Point
from ...core.arch import WARPGROUP
from ...core.policy import Policy
from ...ir import ops
from ...ir.build import ramp, sequence, substitute, unrolled, when
from ...ir.nodes import constant, loads_in, name_of, nodes_in
from ...ir.rings import MOST_BOX, TENSOR_ALIGNMENT, Axis, tensor_copy
from .panels import PanelTile
from .tiles import Window


@dataclass(frozen=True)
class Matrix:
    """A load as TMA sees it: a matrix that starts at `offset`, a multiple of `step`, in a flat array.

    Attributes:
        offset: It may depend on other axes, such as a batch's.
        conditions: What must hold at run time, for symbolic strides.
    """

    array: ir.Var
    sizes: Sequence[ir.Expr]
    contiguous: int
    stride: ir.Expr
    offset: ir.Expr
    step: int
    others: Sequence[ir.Var]
    conditions: Sequence[ir.Expr]


def as_matrix(load: ir.Expr, sides: Sequence[Axes], others: Axes) -> Matrix | None:
    """The load as a matrix over two sides of one axis each, if TMA can describe it."""
    if not isinstance(load, ir.TensorLoad) or any(len(side) != 1 for side in sides):
        return None
    index = load.indices[0]
    analyzer = tvm.sym.Analyzer()
    axes = [next(iter(side)) for side in sides]
    each = TENSOR_ALIGNMENT // load.ty.dtype.itemsize
    if loads_in(index) or is_awkward(index) or load.source.data_alignment % TENSOR_ALIGNMENT:
        return None

    def stride(expr: ir.Expr, var: ir.Var) -> ir.Expr:
        return analyzer.simplify(substitute(expr, {var: var + 1}) - expr)

    strides = [stride(index, v) for v in axes]
    offset = analyzer.simplify(substitute(index, {v: v * 0 for v in axes}))
    if 1 not in map(constant, strides) or {*axes, *others} & set(nodes_in(strides, ir.Var)):
        return None
    contiguous = int(constant(strides[1]) == 1)
    outer = strides[1 - contiguous]
    if constant(sides[1 - contiguous][axes[1 - contiguous]]) == 1:
        outer = tirx.const(each, index.ty.dtype)
    used = [var for var in others if var in set(nodes_in(offset, ir.Var))]
    parts = [outer]
    if divisor(offset) % each:
        parts += (stride(offset, v) for v in used)
        parts.append(analyzer.simplify(substitute(offset, {v: v * 0 for v in used})))
    doubts = [part for part in parts if divisor(part) % each]
    is_forward = analyzer.const_int_bound(outer).max_value > 0 and not nodes_in(outer, tirx.Sub)
    if any(map(constant, doubts)) or not is_forward or set(others) & set(nodes_in(parts, ir.Var)):
        return None
    sizes = [size for side in sides for size in side.values()]
    step = each if divisor(offset) % each else divisor(offset) or each
    conditions = [(x % each).equal(0) for x in doubts]
    return Matrix(load.source, sizes, contiguous, outer, offset, step, used, conditions)


def by_tma(
    tile: PanelTile,
    matrix: Matrix,
    corner: Sequence[ir.Expr],
    fixed: Point,
    policy: Policy,
    rank: ir.Expr | None = None,
    blocks: int = 1,
) -> tirx.Stmt:
    """Copies the tile at `corner`. In a cluster of `blocks`, each `rank` fetches a part for all."""
    inner, outer = tile.contiguous, 1 - tile.contiguous
    array = matrix.array
    lines = tile.lines // blocks // -(-tile.lines // blocks // MOST_BOX)
    own = 0 if rank is None or blocks == 1 else rank.astype("int32") * (tile.lines // blocks)
    stmts = []
    for line in range(0, tile.lines // blocks, lines):
        for offset in range(0, tile.shape[inner], tile.width):
            axes = [
                Axis(matrix.sizes[inner], 1, tile.width, corner[inner] + offset),
                Axis(matrix.sizes[outer], matrix.stride, lines, corner[outer] + (own + line)),
            ]
            if matrix.others:  # One further axis, in steps that divide every offset, stands for them all.
                first = substitute(matrix.offset, fixed) // matrix.step
                axes.append(Axis(tirx.ceildiv(array.shape[0], matrix.step), matrix.step, 1, first))
            source = tirx.address_of(array[matrix.offset * 0 if matrix.others else matrix.offset])
            to = tile.pointer(tile.start((own + line, offset) if inner else (offset, own + line)))
            stmts.append(tensor_copy(to, source, axes, policy, tile.swizzle, blocks > 1))
    return sequence(stmts)


def guarded_load(value: ir.Expr) -> tuple[ir.TensorLoad, list[ir.Expr]] | None:
    """Splits a load under `if_then_else`s with zero as their other arm into the load and the conditions."""
    conditions = []
    while name_of(value) == "prim.if_then_else":
        condition, value, otherwise = value.args
        if str(getattr(otherwise, "value", None)) not in ("0", "0.0"):
            return None
        conditions.append(condition)
    return (value, conditions) if isinstance(value, ir.TensorLoad) else None


def by_cp_async(
    tile: PanelTile, value: ir.Expr, window: Window, vector: int, thread: ir.Expr, across: bool = False
) -> tirx.Stmt:
    """A warpgroup copies a `guarded_load`, with zeros past the window's edges.

    With `across`, neighbouring threads take the same vector of neighbouring lines, and L1 keeps what they
    read.
    """
    turn = ir.Var("turn", "int32")
    each_line = tile.shape[tile.contiguous] // vector
    number = turn * WARPGROUP + thread
    count = tile.lines * each_line
    line = number % tile.lines if across else number // each_line
    offset = number // tile.lines if across else number % each_line
    order = 1 if tile.contiguous else -1
    index, shape = (line, offset * vector)[::order], (1, vector)[::order]
    wide = [i.astype(first.ty.dtype) for i, first in zip(index, window.corner, strict=True)]
    found = guarded_load(substitute(value, window.box(wide, shape)((0, 0))))
    assert found, "cp.async takes only a load"
    load, guards = found
    tests = [*window.inside(wide), *guards]
    inside = tirx.all(*tests) if tests else tirx.const(True)
    at = load.indices[0]
    at = tirx.if_then_else(inside, at, at * 0) if loads_in(at) else at
    source = tirx.BufferLoad(load.source, [ramp(at, vector)])
    copy = ops.call(ops.ASYNC_COPY, source, inside, Policy(cache="ca" if across else None), False)
    store = tirx.BufferStore(tile.buffer, copy, [ramp(tile.address(index), vector)])
    return unrolled(turn, -(-count // WARPGROUP), when(count % WARPGROUP == 0 or number < count, store))
