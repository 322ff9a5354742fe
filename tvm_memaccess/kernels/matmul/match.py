"""Reads a reduction as a product of two matrices, and stages their tiles in shared memory.

Each side may be any expression, such as a padded window of an image or unpacked weights. Its rows and
its depth may each be several axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import ir, tirx

from ...ir.build import new_buffer, serial, substitute, unrolled
from ...ir.nodes import constant, loads_in, name_of, nodes_in
from ..computation import Axes, Computation, Stage, advances, size_of, unravel, unsuited
from ..tile.vector_code import Point, below

_HALVES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Operand:
    """
    Attributes:
        axes: Those that only this side has.
        along_depth: Its tile lies as it does in memory: with the depth contiguous, or else the rows.
        vector: Elements that a thread copies at a time.
        is_plain: It is loaded, and not computed.
        packed: If it is in a workspace, the element at a line, a vector of that line and a lane.
    """

    value: ir.Expr
    axes: Axes
    along_depth: bool
    vector: int
    is_plain: bool
    packed: Callable[[ir.Expr, ir.Expr, ir.Expr], ir.Expr] | None = None

    @property
    def is_asynchronous(self) -> bool:
        return self.is_plain and self.vector * self.value.ty.dtype.itemsize >= 4


@dataclass(frozen=True)
class Product:
    """`right` has the result's last axis, unless that is one of the batch."""

    left: Operand
    right: Operand
    batch: Axes
    depth: Axes
    index: str

    @property
    def on_tensor_cores(self) -> bool:
        return self.left.value.ty.dtype in _HALVES

    @property
    def sizes(self) -> tuple[ir.Expr, ...]:
        """Of the batch, and M, N and K."""
        return tuple(
            size_of(axes, self.index) for axes in (self.batch, self.left.axes, self.right.axes, self.depth)
        )


def read_product(computation: Computation, stage: Stage) -> Product:
    value = stage.value.value if _widens(stage.value) else stage.value
    if stage.combine is not tirx.Add or not isinstance(value, tirx.Mul):
        raise unsuited("it is no sum of products")
    sides = [value.a, value.b]
    if all(map(_widens, sides)) and value.a.value.ty == value.b.value.ty:
        sides = [side.value for side in sides]
    if sides[0].ty.dtype not in (*_HALVES, "float32"):
        raise unsuited("it does not multiply float32, float16 or bfloat16")
    used = [set(nodes_in(side, ir.Var)) for side in sides]
    own = [{v: n for v, n in stage.axes.items() if v in mine - other} for mine, other in (used, used[::-1])]
    if not all(own) or not all(symbols.issuperset(stage.reduced) for symbols in used):
        raise unsuited("its factors are not two matrices")
    batch = {var: n for var, n in stage.axes.items() if var not in own[0] and var not in own[1]}
    left, right = (
        _operand(computation, side, axes, stage.reduced) for side, axes in zip(sides, own, strict=True)
    )
    if list(stage.axes)[-1] in left.axes:
        left, right = right, left
    return Product(left, right, batch, stage.reduced, computation.index)


def _widens(expr: ir.Expr) -> bool:
    return isinstance(expr, tirx.Cast) and expr.ty.dtype == "float32" and expr.value.ty.dtype in _HALVES


def _operand(computation: Computation, value: ir.Expr, axes: Axes, depth: Axes) -> Operand:
    core, conditions = value, list[ir.Expr]()
    while name_of(core) == "prim.if_then_else" and not loads_in(core.args[2]):
        core, conditions = core.args[1], [*conditions, core.args[0]]
    loads, row, column = loads_in(core), list(axes)[-1], list(depth)[-1]
    tested = set(nodes_in(conditions, ir.Var))

    def lanes(var: ir.Var, extent: ir.Expr) -> int:
        """The longest aligned run along the axis that the first load is sure to have; 0 if it has none."""
        if not loads or not advances(loads[0], var, 1):
            return 0
        count = 1 if var in tested else math.gcd(computation.widest(loads[0].source), constant(extent) or 1)
        known = tvm.sym.Analyzer().modular_set(substitute(loads[0].indices[0], {var: var * count}))
        return math.gcd(count, known.coeff, known.base, 16 // value.ty.dtype.itemsize)

    by_depth, by_rows = lanes(column, depth[column]), lanes(row, axes[row])
    # A short window is contiguous too, but a warp gains nothing from it.
    along_depth = by_depth > by_rows or (by_depth == by_rows and (constant(depth[column]) or 32) >= 8)
    return Operand(
        value,
        axes,
        along_depth,
        max(by_depth if along_depth else by_rows, 1),
        isinstance(core, ir.TensorLoad),
    )


class Side:
    """One operand's tile, as `rows` by `depth` whichever way it lies."""

    def __init__(self, name: str, operand: Operand, rows: int, depth: int, padding: int = 0) -> None:
        self.operand, self.shape = operand, (rows, depth)
        lines, self.width = self.shape if operand.along_depth else self.shape[::-1]
        self.stride = self.width + padding * operand.along_depth
        self.tile = new_buffer(f"{name}_tile", lines * self.stride, operand.value.ty.dtype, "shared.dyn")

    def place(self, row: ir.Expr, step: ir.Expr) -> ir.Expr:
        """Where the copy puts an element."""
        return row * self.stride + step if self.operand.along_depth else step * self.stride + row

    def line(self, number: ir.Expr) -> ir.Expr:
        """The order in which lines are copied. Padded ones of 64 bytes use different banks if 4 apart."""
        if self.stride == self.width or self.width != 4 * self.operand.vector:
            return number
        return number // 8 * 8 + number % 2 * 4 + number // 2 % 4


def staged(
    product: Product, side: Side, origin: tuple[Point, ir.Expr, ir.Expr, bool], thread: tuple[ir.Var, int]
) -> tirx.Stmt:
    """Statements in which the block fills a tile, with zeros beyond the matrix.

    Args:
        origin: The batch, the first row and the first step, and whether the depth may overrun.
        thread: Its index, and how many the block has.
    """
    (batch, top, start, ragged), (index, threads) = origin, thread
    operand, shape, vector = side.operand, side.shape, side.operand.vector
    lines, width = shape if operand.along_depth else shape[::-1]
    across = width // vector
    turn, lane = ir.Var("turn", product.index), ir.Var("lane", product.index)
    chunk = turn * threads + index
    line, offset = side.line(chunk // across), chunk % across * vector
    row, step = (line, offset) if operand.along_depth else (offset, line)
    point, inside = dict(batch), []
    for axes, flat, is_run, size in (
        (operand.axes, top + row, not operand.along_depth, shape[0]),
        (product.depth, start + step, operand.along_depth, shape[1]),
    ):
        end, last, run = size_of(axes, product.index), list(axes)[-1], vector if is_run else 1
        if not operand.packed:  # Its vectors may be longer than the last axis.
            at = unravel(flat // run, axes | {last: axes[last] // run})
            point |= at | {last: at[last] * run + lane * int(is_run)}
        overruns = (ragged and axes is product.depth) or below(flat, end, size) is not True
        inside += [flat < end] * overruns
    value = substitute(operand.value, point)
    if operand.packed:
        whole, along = (top + row, start + step) if operand.along_depth else (start + step, top + row)
        value = substitute(operand.packed(whole, along // vector, lane), batch)
    if inside:
        value = tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, value.ty.dtype))
    kind = tirx.ForKind.VECTORIZED if operand.is_plain else tirx.ForKind.UNROLLED
    store = serial(lane, vector, tirx.BufferStore(side.tile, value, [side.place(row, step) + lane]), kind)
    if lines * across % threads:
        store = tirx.IfThenElse(chunk < lines * across, store, None)
    return unrolled(turn, -(-lines * across // threads), store)
