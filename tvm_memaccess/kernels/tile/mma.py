"""How a block multiplies its two shared tiles: their layout, the inner loop, and who holds which result."""

from __future__ import annotations

from abc import ABC, abstractmethod

from tvm import ir, tirx

from ...arch import WARP_SIZE
from ...ir import ops
from ...ir.build import new_buffer, run_of, sequence, unrolled, when
from ..matmul.config import Tile
from ..matmul.match import Operand, Product, Side

_NAMES = ("left", "right")


class Engine(ABC):
    """A thread holds `rows` by `groups` runs of `run` adjacent results, in `totals`."""

    sides: tuple[Side, Side]
    held: list[ir.Var]
    steps: int  # in a tile; even
    rows: int
    groups: int
    run: int

    def __init__(self, tile: Tile, thread: ir.Var) -> None:
        self.tile, self.index = tile, thread.ty.dtype
        self.zero = tirx.const(0, self.index)
        self.lane, warp = thread % WARP_SIZE, thread // WARP_SIZE
        self.extents = tile.rows // tile.warps[0], tile.columns // tile.warps[1]  # of a warp
        self.corner = warp // tile.warps[1] * self.extents[0], warp % tile.warps[1] * self.extents[1]
        self.totals = new_buffer("totals", tile.rows * tile.columns // tile.threads, "float32")

    def variables(self, names: str) -> list[ir.Var]:
        return [ir.Var(name, self.index) for name in names.split()]

    def start(self) -> list[tirx.Stmt]:
        stmts: list[tirx.Stmt] = [tirx.AllocBuffer(side.tile) for side in self.sides]
        for buffer in (self.totals, *self.held):
            (i,), zero = self.variables("i"), tirx.const(0, buffer.dtype)
            fill = unrolled(i, int(buffer.shape[0]), tirx.BufferStore(buffer, zero, [i]))
            stmts += [tirx.AllocBuffer(buffer), fill]
        return stmts

    def multiply(self) -> list[tirx.Stmt]:
        """Each step's loads overlap the arithmetic of the step before, also across the tiles' barrier.

        So `held` has two halves, and the arithmetic lags: it starts on zeros, and `finish` makes it up.
        """
        (step,) = self.variables("step")
        body = [self.products((step + 1) % 2), when(step + 1 < self.steps, self.loads(step + 1))]
        return [self.loads(self.zero), unrolled(step, self.steps, sequence(body))]

    def finish(self) -> tirx.Stmt:
        return self.products(self.zero + 1)

    @abstractmethod
    def loads(self, step: ir.Expr) -> tirx.Stmt:
        """From the tiles into half `step % 2` of `held`."""

    @abstractmethod
    def products(self, half: ir.Expr) -> tirx.Stmt:
        """From that half of `held` into `totals`."""

    @abstractmethod
    def result(self, row: ir.Expr, group: ir.Expr, element: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        """Its row in the tile, the first column of its run, and its value."""


class _Swizzled(Side):
    """The 16-byte chunks of a line are permuted by XOR, so that eight lines never meet in a bank."""

    def __init__(self, name: str, operand: Operand, rows: int, depth: int, regrouped: bool = False) -> None:
        super().__init__(name, operand, rows, depth)
        self.regrouped = regrouped

    def at(self, row: ir.Expr, step: ir.Expr) -> ir.Expr:
        line, offset = (row, step) if self.operand.along_depth else (step, row)
        chunks = self.width // 8
        mask = line // max(8 // chunks, 1) % min(chunks, 8)
        return line * self.width + (offset // 8 ^ mask) * 8 + offset % 8

    def place(self, row: ir.Expr, step: ir.Expr) -> ir.Expr:
        if self.regrouped:  # A lane's pairs in four adjacent results of mma are then 8 adjacent columns.
            row = row // 32 * 32 + row // 2 % 4 * 8 + row // 8 % 4 * 2 + row % 2
        return self.at(row, step)


class TensorCores(Engine):
    sides: tuple[_Swizzled, _Swizzled]

    def __init__(self, product: Product, tile: Tile, thread: ir.Var) -> None:
        super().__init__(tile, thread)
        self.run = 8 if product.right.along_depth else 2
        self.rows, self.groups = self.extents[0] // 8, self.extents[1] // (4 * self.run)
        self.sides = (
            _Swizzled("left", product.left, tile.rows, tile.depth),
            _Swizzled("right", product.right, tile.columns, tile.depth, regrouped=self.run == 8),
        )
        self.counts, self.steps = [extent // 16 for extent in self.extents], tile.depth // 16
        self.held = [
            new_buffer(name, 2 * n * 8, self.sides[0].tile.dtype)
            for name, n in zip(_NAMES, self.counts, strict=True)
        ]

    def loads(self, step: ir.Expr) -> tirx.Stmt:
        stmts, halves = [], (self.lane // 8 % 2 * 8, self.lane // 16 * 8)
        for number, (side, held, count) in enumerate(zip(self.sides, self.held, self.counts, strict=True)):
            (i,), transposed = self.variables("i"), not side.operand.along_depth
            row = self.corner[number] + i * 16 + halves[number] + self.lane % 8 * int(not transposed)
            depth = step * 16 + halves[1 - number] + self.lane % 8 * int(transposed)
            line = tirx.BufferLoad(side.tile, [run_of(side.at(row, depth), 8)])
            value = ops.call(ops.LOAD_MATRICES, line, transposed)
            stmts.append(
                unrolled(i, count, tirx.BufferStore(held, value, [run_of((step % 2 * count + i) * 8, 8)]))
            )
        return sequence(stmts)

    def products(self, half: ir.Expr) -> tirx.Stmt:
        (i, j), rows, columns = self.variables("i j"), self.counts[0], 2 * self.counts[1]
        at = run_of((i * columns + j) * 4, 4)
        operands = (
            tirx.BufferLoad(self.held[0], [run_of((half * rows + i) * 8, 8)]),
            tirx.BufferLoad(self.held[1], [run_of((half * columns + j) * 4, 4)]),
            tirx.BufferLoad(self.totals, [at]),
        )
        update = tirx.BufferStore(self.totals, ops.call(ops.MULTIPLY, *operands), [at])
        return unrolled(i, rows, unrolled(j, columns, update))

    def result(self, row: ir.Expr, group: ir.Expr, element: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        tile = row // 2 * (self.extents[1] // 8) + group * (self.run // 2) + element // 2
        return (
            self.corner[0] + row * 8 + self.lane // 4,
            self.corner[1] + (group * 4 + self.lane % 4) * self.run,
            self.totals[tile * 4 + row % 2 * 2 + element % 2],
        )


class Scalars(Engine):
    """A warp's lanes are 4 by 8. Each reads 16 bytes at a time, whichever way its tile lies."""

    _LANES = (4, 8)

    def __init__(self, product: Product, tile: Tile, thread: ir.Var) -> None:
        super().__init__(tile, thread)
        self.counts = [extent // lanes for extent, lanes in zip(self.extents, self._LANES, strict=True)]
        self.sides = (
            Side("left", product.left, tile.rows, tile.depth, padding=4),
            Side("right", product.right, tile.columns, tile.depth, padding=4),
        )
        self.runs = [1 if side.operand.along_depth else 4 for side in self.sides]
        self.rows, self.groups, self.run = self.counts[0], self.counts[1] // self.runs[1], self.runs[1]
        self.held = [
            new_buffer(name, 2 * n * 4, "float32") for name, n in zip(_NAMES, self.counts, strict=True)
        ]
        self.steps = tile.depth // 4

    def _position(self, number: int, own: ir.Expr) -> ir.Expr:
        """Neighbouring lanes take neighbouring runs."""
        run, lane = self.runs[number], (self.lane // 8, self.lane % 8)[number]
        return self.corner[number] + (own // run * self._LANES[number] + lane) * run + own % run

    def loads(self, step: ir.Expr) -> tirx.Stmt:
        stmts = []
        for number, (side, held, count) in enumerate(zip(self.sides, self.held, self.counts, strict=True)):
            (i,) = self.variables("i")
            own, k = (i, self.zero) if self.runs[number] == 1 else (i * 4 % count, i * 4 // count)
            value = tirx.BufferLoad(
                side.tile, [run_of(side.place(self._position(number, own), step * 4 + k), 4)]
            )
            stmts.append(
                unrolled(i, count, tirx.BufferStore(held, value, [run_of((step % 2 * count + i) * 4, 4)]))
            )
        return sequence(stmts)

    def products(self, half: ir.Expr) -> tirx.Stmt:
        k, i, j = self.variables("k i j")
        a, b = (
            held[half * count * 4 + (own * 4 + k if run == 1 else k * count + own)]
            for held, count, run, own in zip(self.held, self.counts, self.runs, (i, j), strict=True)
        )
        update = tirx.BufferStore(self.totals, self.totals[at := i * self.counts[1] + j] + a * b, [at])
        return unrolled(k, 4, unrolled(i, self.counts[0], unrolled(j, self.counts[1], update)))

    def result(self, row: ir.Expr, group: ir.Expr, element: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        column = group * self.run
        return (
            self._position(0, row),
            self._position(1, column),
            self.totals[row * self.counts[1] + column + element],
        )
