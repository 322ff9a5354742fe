"""Unpacks quantised weights in registers, on their way from shared memory into wgmma."""

import functools
from collections.abc import Sequence

from tvm import ir, tirx

from ...compute.computation import size_of, unravel
from ...compute.packed import WORD_BITS, WORD_BYTES, Packing
from ...compute.pairs import Number, is_finite_at_zero, pair_of
from ...compute.vector_code import Point
from ...core.arch import MAX_ACCESS_BYTES
from ...core.policy import Policy
from ...ir import ops
from ...ir.build import in_register, new_buffer, ramp, sequence, substitute, zero
from .fetch import by_tma
from .panels import PanelTile, panel_tile
from .quantised import STEPS, Packed, Quantised
from .tiles import Window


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
        value, weight = operand.value, operand.weight
        if isinstance(weight, Packing):
            value = substitute(value, {weight.number: zero(weight.number.ty.dtype)})
        elif weight and weight.number not in self.tiles:
            value = substitute(value, {weight.number: tirx.const(1 << weight.bits)})
        zeros = {array.var for array in operand.arrays if array.var in self.tiles and not array.wraps[1]}
        self.needs_mask = not is_finite_at_zero(value, zeros)

    def fetched(self, corner: Sequence[ir.Expr], fixed: Point, policy: Policy) -> tirx.Stmt:
        stmts = []
        for array in self.operand.arrays:
            if array.matrix and (tile := self.tiles.get(array.var)):
                count = tile.shape[1]
                hint = policy if count * array.group == self.depth and tile.span >= 64 else Policy()
                row, k = (x % n if n else x for x, n in zip(corner, array.wraps, strict=True))
                start = row // array.height, k // (array.group * count) * count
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
                for eights in range(count // STEPS):
                    pair = row.pair(step := first + STEPS * eights, quad)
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
        operand, weight = self.operand, self.operand.weight
        others = {array.var: self._elements(array, step, 1) for array in operand.arrays[1:]}
        value = substitute(operand.value, others)
        k = self._clamped(step) + 2 * quad.astype(operand.k.ty.dtype)
        if isinstance(weight, Packing):
            numbers = [self._packed(weight, step + i, quad) for i in (0, 1)]
            at = k if weight.period < STEPS else self._clamped(step)
            return pair_of(weight, substitute(value, self._point(at)), numbers)
        first = operand.arrays[0].var
        points = [{**self._point(k + i), first: self._own(step + i, quad)} for i in (0, 1)]
        if weight is None:
            return ops.call(ops.PAIR, *(substitute(value, x) for x in points), str(value.ty.dtype))
        numbers = []
        for point in points:
            lowest = in_register("lowest", substitute(operand.lowest, {**others, **point}), self.stmts)
            numbers.append(Number(lowest, 0, 0, {var: x for var, x in point.items() if var is not first}))
        return pair_of(weight, value, numbers)

    def _clamped(self, step: int) -> ir.Expr:
        """That step of the stage along all of K. Past the end, it is the first of the last 8."""
        k = self.window.corner[1] + step
        is_inside = self.window.is_below(1, k) is True
        return k if is_inside else tirx.min(k // STEPS, self.window.end(1) // STEPS - 1) * STEPS

    def _packed(self, packing: Packing, step: int, quad: ir.Expr) -> Number:
        """The number for this step in the quad's first lane, and for two steps further in each next one."""
        steps = [step + 2 * lane for lane in range(4)]
        offsets = [packing.offsets[each % packing.period] for each in steps]
        starts = [
            each - each % packing.period + offset // WORD_BITS * packing.period // packing.words
            for each, offset in zip(steps, offsets, strict=True)
        ]
        words = list(map(self._word, starts))
        changes = [lane for lane in (3, 2, 1) if starts[lane - 1] != starts[lane]]
        word = functools.reduce(
            lambda x, lane: tirx.Select(quad < lane, words[lane - 1], x), changes, words[3]
        )
        return _number(word, [offset % WORD_BITS for offset in offsets], quad)

    def _word(self, step: int) -> ir.Expr:
        array = self.operand.arrays[0]
        return tirx.reinterpret(
            "uint32", self._elements(array, step, WORD_BYTES // array.var.ty.dtype.itemsize)
        )

    def _own(self, step: int, quad: ir.Expr) -> ir.Expr:
        """The element with the number that `_packed` would give."""
        array = self.operand.arrays[0]
        if array.group >= STEPS:
            return self._elements(array, step, 1)
        tile = self.unpacker.tiles[array.var]
        at = self.row // array.height, (step + 2 * quad) // array.group
        return in_register(array.var.name, tile.buffer[tile.address(at)], self.stmts)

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
                value = substitute(array.load, self._point(self._clamped(step)))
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
