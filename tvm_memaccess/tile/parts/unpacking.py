"""Quantised weights, which are unpacked in registers on their way into wgmma.

Their numbers lie side by side along K. Each other array that they are computed from must hold one element for
every 8 or more steps along K, as the scales of groups do. TMA brings the arrays to shared memory as they are.
A thread loads by itself from one that TMA cannot describe, such as the scales of whole rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import Axes, size_of, unravel
from ...compute.packed import WORD_BYTES, Packing, read_packing
from ...compute.pairs import Number, is_finite_at_zero, pair_of
from ...compute.vector_code import Point
from ...core.arch import MAX_ACCESS_BYTES
from ...core.policy import Policy
from ...ir import ops
from ...ir.build import mapped, new_buffer, ramp, sequence, substitute
from ...ir.nodes import HALVES, constant, loads_in, nodes_in
from .fetch import Matrix, as_matrix, by_tma
from .panels import PanelTile, panel_tile
from .tiles import Window

_STEPS = 8  # along K, of which each lane of a quad has two
_MOST_ARRAYS = 4


@dataclass(frozen=True)
class Packed:
    """An array with one element for `group` steps along K and `height` rows. `var` stands for its `load`.

    `matrix` is None if TMA cannot fetch it.
    """

    var: ir.Var
    load: ir.TensorLoad
    matrix: Matrix | None
    group: int
    height: int = 1


@dataclass(frozen=True)
class Quantised:
    """An operand's value, in terms of its arrays' variables and the axis `k`, which counts `period` steps.

    With a `packing`, the value has its number, and the first array has its words. It may then use its
    other axes too, as where zero points are packed themselves.
    """

    value: ir.Expr
    k: ir.Var
    arrays: list[Packed]
    packing: Packing | None

    @property
    def period(self) -> int:
        return self.packing.period if self.packing else 1

    @property
    def bits(self) -> int:
        """About how many a weight takes."""
        return max(int(self.arrays[0].var.ty.dtype.bits) // self.arrays[0].group, 4)


def read_quantised(operand: ir.Expr, axes: Axes, k_axes: Axes, batch: Axes) -> Quantised | None:
    if len(k_axes) != 1 or operand.ty.dtype not in HALVES:
        return None
    ((k, extent),) = k_axes.items()
    if not (depth := constant(extent)) or depth % 64:
        return None
    arrays: list[Packed] = []
    value, period = operand, 1
    if packing := read_packing(operand, k, batch | axes | k_axes):
        value, k, period = packing.value, packing.word, packing.period
        arrays.append(_words_of(packing, axes, extent, batch))
    for load in loads_in(value):
        if any(tvm_ffi.structural_equal(load, other.load) for other in arrays):
            continue
        if not (array := _in_groups(load, k, period, (axes, extent), batch)):
            return None
        arrays.append(array)

    def swap(load: ir.TensorLoad) -> ir.Var:
        return next(array.var for array in arrays if tvm_ffi.structural_equal(load, array.load))

    arrays.sort(key=lambda array: array.group)
    value = mapped(value, (ir.TensorLoad, swap))
    known = {k, *(array.var for array in arrays), *([packing.number, *axes, *batch] if packing else [])}
    is_fetched = 0 < len(arrays) <= _MOST_ARRAYS and arrays[0].matrix and arrays[0].height == 1
    return (
        Quantised(value, k, arrays, packing)
        if is_fetched and known.issuperset(nodes_in(value, ir.Var))
        else None
    )


def _words_of(packing: Packing, axes: Axes, depth: ir.Expr, batch: Axes) -> Packed:
    first, word = packing.first, packing.word
    group = packing.period * first.ty.dtype.itemsize // WORD_BYTES
    load = (
        first
        if group == packing.period
        else first.source[substitute(first.indices[0], {word: word * 0}) + word]
    )
    return Packed(
        ir.Var(load.source.name, load.ty),
        first,
        as_matrix(load, (axes, {word: depth // group}), batch),
        group,
    )


def _in_groups(
    load: ir.TensorLoad, k: ir.Var, period: int, sizes: tuple[Axes, ir.Expr], batch: Axes
) -> Packed | None:
    axes, depth = sizes
    var = ir.Var(load.source.name, load.ty)
    if loads_in(load.indices):
        return None
    if k not in set(nodes_in(load, ir.Var)):
        return Packed(var, load, None, int(depth))
    if not (grouped := _coarser(load, k)):
        return None
    coarse, part, group = grouped
    if (group := group * period) < _STEPS:
        return None
    rows, height = axes, 1
    if len(axes) == 1 and load.ty.dtype.itemsize <= WORD_BYTES and (grouped := _coarser(coarse, *axes)):
        coarse, row, height = grouped
        rows = {row: tirx.ceildiv(*axes.values(), height)}
    matrix = None if int(depth) % group else as_matrix(coarse, (rows, {part: depth // group}), batch)
    return Packed(var, load, matrix if matrix and not matrix.conditions else None, group, height)


def _coarser(load: ir.TensorLoad, axis: ir.Var) -> tuple[ir.TensorLoad, ir.Var, int] | None:
    """The load over a new axis, if it has one element for a power of two of steps along the old one."""
    part = ir.Var("group", axis.ty)
    divisors = {constant(n.b) or 0 for n in nodes_in(load, tirx.FloorDiv) if n.a.same_as(axis)}
    if not divisors:
        return substitute(load, {axis: part}), part, 1
    coarse = mapped(load, (tirx.FloorDiv, lambda n: part if n.a.same_as(axis) else n))
    steps = divisors.pop()
    is_whole = not divisors and steps.bit_count() == 1 and axis not in set(nodes_in(coarse, ir.Var))
    return (coarse, part, steps) if is_whole else None


class Unpacker:
    """The tiles of a quantised operand, for `rows` rows and `depth` steps along K."""

    def __init__(self, operand: Quantised, rows: int, depth: int) -> None:
        self.operand = operand
        self.depth = depth
        self.tiles: dict[ir.Var, PanelTile] = {}
        for array in operand.arrays:
            if not array.matrix:
                continue
            var, contiguous = array.var, array.matrix.contiguous
            # A box starts at a multiple of 16 bytes, so it may have some of its neighbours' groups too.
            each = MAX_ACCESS_BYTES // var.ty.dtype.itemsize
            if rows % (array.height * (1 if contiguous else each)) == 0:
                shape = rows // array.height, max(depth // array.group, each if contiguous else 8)
                self.tiles[var] = panel_tile(f"{var.name}_tile", var.ty.dtype, shape, contiguous)
        # Past the end of K, TMA gives zeros. So is the other factor, but that does not cancel a NaN.
        zeros = {*self.tiles, *([operand.packing.number] if operand.packing else [])}
        self.needs_mask = not is_finite_at_zero(operand.value, zeros)

    def fetched(self, corner: Sequence[ir.Expr], fixed: Point, policy: Policy) -> tirx.Stmt:
        stmts = []
        for array in self.operand.arrays:
            if array.matrix and (tile := self.tiles.get(array.var)):
                count = tile.shape[1]
                hint = policy if count * array.group == self.depth and tile.span >= 64 else Policy()
                start = corner[0] // array.height, corner[1] // (array.group * count) * count
                stmts.append(by_tma(tile, array.matrix, start, fixed, hint))
        return sequence(stmts)

    def unpacked(
        self, pairs: ir.Var, rows: Sequence[ir.Expr], window: Window, first: int, count: int, quad: ir.Expr
    ) -> tirx.Stmt:
        """Fills `pairs` as wgmma takes them, with `count` steps of K from step `first` of the stage on.

        `rows` has the thread's upper row in each block, and `quad` which two of every 8 steps it has.
        """
        stmts: list[tirx.Stmt] = []
        stores = []
        for block, upper in enumerate(rows):
            for lower in 0, 1:
                row = _Row(self, upper + 8 * lower, window, count, stmts)
                for eights in range(count // _STEPS):
                    pair = row.pair(step := first + _STEPS * eights, quad)
                    inside = window.is_below(1, window.corner[1] + step)
                    if self.needs_mask and inside is not True:
                        pair = tirx.Select(inside, pair, tirx.const(0, "uint32"))
                    stores.append((block * count // 4 + 2 * eights + lower, pair))
        return sequence(
            [*stmts, *(tirx.BufferStore(pairs, pair, [i]) for i, pair in sorted(stores, key=lambda x: x[0]))]
        )


def _number(word: ir.Expr, offsets: Sequence[int], quad: ir.Expr) -> Number:
    """Each lane of a quad has its own offset. If they differ only in their bytes, it needs no shift."""
    table = sum(offset << 5 * lane for lane, offset in enumerate(offsets))
    own = table >> 5 * quad & 31
    if len({offset % 8 for offset in offsets}) == 1:
        return Number(word, own >> 3, offsets[0] % 8)
    return Number(word >> own.astype("uint32"), 0, 0)


class _Row:
    """One of a thread's rows, over `count` steps of a stage. `stmts` gets its loads."""

    def __init__(
        self, unpacker: Unpacker, row: ir.Expr, window: Window, count: int, stmts: list[tirx.Stmt]
    ) -> None:
        self.unpacker, self.row, self.window, self.count, self.stmts = unpacker, row, window, count, stmts
        self.operand = unpacker.operand
        self._loaded: dict[tuple[ir.Var, int], ir.Var] = {}

    def pair(self, step: int, quad: ir.Expr) -> ir.Expr:
        """The lane's two weights, of the 8 from that step of the stage on."""
        operand, packing = self.operand, self.operand.packing
        others = operand.arrays[bool(packing) :]
        value = substitute(operand.value, {array.var: self._elements(array, step, 1) for array in others})
        k = self.window.corner[1] + step
        own = 2 * quad.astype(k.ty.dtype)
        if not packing:
            return ops.call(
                ops.PAIR, *(substitute(value, {operand.k: k + own + i}) for i in (0, 1)), str(value.ty.dtype)
            )
        value = substitute(value, self._point(k + own if packing.period < _STEPS else k))
        word = self._word(step)
        if packing.period < _STEPS:
            word = tirx.Select(quad < 2, word, self._word(step + packing.period))
        places = (
            [packing.offsets[(step + 2 * lane + i) % packing.period] for lane in range(4)] for i in (0, 1)
        )
        return pair_of(packing, value, [_number(word, offsets, quad) for offsets in places])

    def _word(self, step: int) -> ir.Expr:
        array = self.operand.arrays[0]
        step -= step % self.operand.period
        return tirx.reinterpret(
            "uint32", self._elements(array, step, WORD_BYTES // array.var.ty.dtype.itemsize)
        )

    def _elements(self, array: Packed, step: int, lanes: int) -> ir.Expr:
        """That many of the array's, from the one for this step on. Its neighbours are loaded with it."""
        group, tile = step // array.group, self.unpacker.tiles.get(array.var)
        widest = MAX_ACCESS_BYTES // tile.buffer.dtype.itemsize if tile and tile.contiguous else 1
        vector = max(min(widest, self.count // array.group), 1)
        if (key := (array.var, group // vector)) not in self._loaded:
            if tile:
                at = self.row // array.height, self._column(array, group // vector * vector)
                value = tile.buffer[ramp(tile.address(at), vector)]
            else:
                k = tirx.min(self.window.corner[1] + step, self.window.end(1) - 1)
                value = substitute(array.load, self._point(k))
            self._loaded[key] = held = new_buffer(array.var.name, vector, array.var.ty.dtype)
            self.stmts += [tirx.AllocBuffer(held), tirx.BufferStore(held, value, [ramp(0, vector)])]
        return self._loaded[key][ramp(group % vector, lanes)]

    def _column(self, array: Packed, group: int) -> ir.Expr | int:
        depth, whole = self.unpacker.depth, self.unpacker.tiles[array.var].shape[1] * array.group
        if whole == depth:
            return group
        before = (self.window.corner[1] % whole // max(depth, array.group)).astype("int32")
        return before * max(depth // array.group, 1) + group

    def _point(self, k: ir.Expr) -> Point:
        """The axes' values at that step along K. Past the last row, they are that row's."""
        window, index = self.window, self.operand.k.ty.dtype
        row = tirx.min(window.corner[0] + self.row.astype(index), size_of(window.sides[0], index) - 1)
        return {**window.fixed, **unravel(row, window.sides[0]), self.operand.k: k // self.operand.period}
