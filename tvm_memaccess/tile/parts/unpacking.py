"""Quantised weights, which are unpacked in registers on their way into wgmma.

Each array that they are computed from must hold one element for every 8 or more steps along K, as words of
4-bit numbers and the scales of groups do. TMA brings those arrays to shared memory as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import Axes, analyzer_over
from ...compute.vector_code import Point
from ...core.arch import MAX_ACCESS_BYTES
from ...core.policy import Policy
from ...ir import ops
from ...ir.build import mapped, new_buffer, ramp, sequence, substitute
from ...ir.nodes import HALVES, constant, loads_in, nodes_in
from .fetch import Matrix, as_matrix, by_tma
from .panels import PanelTile, panel_tile

_OPERATIONS = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}


@dataclass(frozen=True)
class Packed:
    """An array with one element for `group` steps along K. `var` stands for its load."""

    var: ir.Var
    matrix: Matrix
    group: int


@dataclass(frozen=True)
class Quantised:
    """An operand's value, in terms of its arrays' variables and the axis `k`."""

    value: ir.Expr
    k: ir.Var
    arrays: list[Packed]


def read_quantised(operand: ir.Expr, axes: Axes, k_axes: Axes, batch: Axes) -> Quantised | None:
    if len(k_axes) != 1 or operand.ty.dtype not in HALVES:
        return None
    ((k, depth),) = k_axes.items()
    arrays = []
    loads: list[ir.TensorLoad] = []
    for load in loads_in(operand):
        if any(tvm_ffi.structural_equal(load, other) for other in loads):
            continue
        groups = {constant(n.b) for n in nodes_in(load, tirx.FloorDiv) if n.a.same_as(k)}
        group = groups.pop() if len(groups) == 1 else None
        part = ir.Var("group", k.ty)
        if not group or group < 8 or group & group - 1 or not constant(depth) or int(depth) % max(group, 64):
            return None
        coarse = mapped(load, (tirx.FloorDiv, lambda n, part=part: part if n.a.same_as(k) else n))
        matrix = as_matrix(coarse, (axes, {part: depth // group}), batch)
        if not matrix or matrix.conditions or k in set(nodes_in(coarse, ir.Var)):
            return None
        loads.append(load)
        arrays.append(Packed(ir.Var(load.source.name, load.ty), matrix, group))

    def swap(load: ir.TensorLoad) -> ir.Var:
        return next(arrays[i].var for i, other in enumerate(loads) if tvm_ffi.structural_equal(load, other))

    value = mapped(operand, (ir.TensorLoad, swap))
    is_closed = {k, *(array.var for array in arrays)}.issuperset(nodes_in(value, ir.Var))
    return Quantised(value, k, arrays) if is_closed and 0 < len(arrays) <= 3 else None


class Unpacker:
    """The tiles of a quantised operand, for `rows` rows and `depth` steps along K."""

    def __init__(self, operand: Quantised, rows: int, depth: int) -> None:
        self.operand = operand
        self.depth = depth
        self.tiles: dict[ir.Var, PanelTile] = {}
        for array in operand.arrays:
            var, contiguous = array.var, array.matrix.contiguous
            # A box starts at a multiple of 16 bytes, so it may have some of its neighbours' groups too.
            least = MAX_ACCESS_BYTES // var.ty.dtype.itemsize if contiguous else 8
            count = max(depth // array.group, least)
            self.tiles[var] = panel_tile(f"{var.name}_tile", var.ty.dtype, (rows, count), contiguous)

    def fetched(self, corner: Sequence[ir.Expr], fixed: Point, policy: Policy) -> tirx.Stmt:
        stmts = []
        for array in self.operand.arrays:
            tile = self.tiles[array.var]
            count = tile.shape[1]
            hint = policy if count * array.group == self.depth and tile.span >= 64 else Policy()
            column = corner[1] // (array.group * count) * count
            stmts.append(by_tma(tile, array.matrix, (corner[0], column), fixed, hint))
        return sequence(stmts)

    def unpacked(
        self, pairs: ir.Var, rows: Sequence[ir.Expr], start: ir.Expr, first: int, count: int, quad: ir.Expr
    ) -> tirx.Stmt:
        """Fills `pairs` as wgmma takes them, with `count` steps of K from step `first` of the stage on.

        `rows` has the thread's upper row in each block, `start` the stage's place along K, and `quad` which
        two of every 8 steps the thread has.
        """
        stmts: list[tirx.Stmt] = []
        loaded: dict[tuple[ir.Var, int, int, int], ir.Var] = {}

        def element(array: Packed, block: int, lower: int, step: int) -> ir.Expr:
            tile = self.tiles[array.var]
            group = step // array.group
            widest = MAX_ACCESS_BYTES // tile.buffer.dtype.itemsize if tile.contiguous else 1
            vector = max(min(widest, count // array.group), 1)
            whole = tile.shape[1] * array.group
            key = array.var, block, lower, group // vector
            if key not in loaded:
                before = 0
                if whole != self.depth:
                    before = (start % whole // max(self.depth, array.group)).astype("int32")
                column = before * max(self.depth // array.group, 1) + group // vector * vector
                value = tile.buffer[ramp(tile.address((rows[block] + 8 * lower, column)), vector)]
                loaded[key] = held = new_buffer(array.var.name, vector, tile.buffer.dtype)
                stmts.extend([tirx.AllocBuffer(held), tirx.BufferStore(held, value, [ramp(0, vector)])])
            return loaded[key][group % vector]

        k = self.operand.k
        stores = []
        for number in range(len(rows) * count // 4):
            block, within = divmod(number, count // 4)
            eights, lower = divmod(within, 2)
            at = {a.var: element(a, block, lower, first + 8 * eights) for a in self.operand.arrays}
            step = start + first + 8 * eights + 2 * quad.astype(k.ty.dtype)
            stores.append(tirx.BufferStore(pairs, _pair(self.operand.value, k, at, step, quad), [number]))
        return sequence([*stmts, *stores])


def _pair(value: ir.Expr, k: ir.Var, arrays: Point, step: ir.Expr, quad: ir.Expr) -> ir.Expr:
    """The value at two adjacent steps along K, in one register."""
    kind = str(value.ty.dtype)
    if k in set(nodes_in(value, ir.Var)):
        if nibble := _as_nibble(value, k):
            return ops.call(ops.NIBBLES, substitute(nibble[0], arrays), quad, nibble[1], kind)
        if type(value) in _OPERATIONS:
            sides = (_pair(side, k, arrays, step, quad) for side in (value.a, value.b))
            return ops.call(ops.PAIRWISE, _OPERATIONS[type(value)], *sides, kind)
    return ops.call(ops.PAIR, *(substitute(value, {**arrays, k: step + i}) for i in (0, 1)), kind)


def _as_nibble(value: ir.Expr, k: ir.Var) -> tuple[ir.Var, int] | None:
    """The word and the zero point, if the value is nibble `k % 8` of a 32-bit word, less a small constant."""
    zero = 0.0
    while isinstance(value, tirx.Cast | tirx.Sub):
        dtype = value.ty.dtype
        if isinstance(value, tirx.Sub):
            if zero or not isinstance(value.b, tirx.IntImm | tirx.FloatImm) or dtype.startswith("uint"):
                return None
            zero = value.b.value
            value = value.a
        else:
            wraps = dtype.startswith("uint") and zero == 0 and nodes_in(value, tirx.Sub)
            if dtype.bits < 8 or dtype == "bool" or dtype.startswith("float8") or wraps:
                return None
            value = value.value
    is_masked = isinstance(value, tirx.BitwiseAnd) and constant(value.b) == 15
    if not is_masked or not isinstance(value.a, tirx.RShift):
        return None
    word, shift = value.a.a, value.a.b
    is_word = isinstance(word, ir.Var) and not word.same_as(k) and word.ty.dtype in ("uint32", "int32")
    if not is_word or zero not in range(16):
        return None
    whole = ir.Var("whole", k.ty)
    analyzer = analyzer_over({whole: tirx.const(1 << 27, k.ty.dtype)})
    shifts = (analyzer.simplify(substitute(shift, {k: whole * 8 + i})) for i in range(8))
    return (word, int(zero)) if list(map(constant, shifts)) == list(range(0, 32, 4)) else None
