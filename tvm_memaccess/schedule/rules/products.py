"""How a block multiplies its two shared tiles: their layout, the inner loop, and who holds which result."""

from __future__ import annotations

from tvm import ir, tirx

from ...analysis.kernel import WARP_SIZE
from ...intrinsics import ops
from ...passes.rewrite import new_buffer, run_of, sequence
from .operands import Operand, Product
from .patch import unrolled, when
from .tiles import Tile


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


class Engine:
    """A thread holds `rows` by `groups` runs of `run` adjacent results, in `totals`."""

    sides: tuple[Side, Side]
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

    def multiply(self) -> tirx.Stmt:
        """Loads for one step are made before the arithmetic of the step before, into other registers."""
        raise NotImplementedError

    def result(self, row: ir.Expr, group: ir.Expr, element: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        """Its row in the tile, the first column of its run, and its value."""
        raise NotImplementedError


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

    def multiply(self) -> tirx.Stmt:
        counts, steps = [extent // 16 for extent in self.extents], self.tile.depth // 16
        dtype = self.sides[0].tile.dtype
        a, b = held = [
            new_buffer(name, 2 * n * 8, dtype) for name, n in zip(("left", "right"), counts, strict=True)
        ]

        def loads(step: ir.Expr) -> tirx.Stmt:
            stmts, halves = [], (self.lane // 8 % 2 * 8, self.lane // 16 * 8)
            for number, side in enumerate(self.sides):
                (i,), transposed = self.variables("i"), not side.operand.along_depth
                row = self.corner[number] + i * 16 + halves[number] + self.lane % 8 * int(not transposed)
                depth = step * 16 + halves[1 - number] + self.lane % 8 * int(transposed)
                line = tirx.BufferLoad(side.tile, [run_of(side.at(row, depth), 8)])
                value = ops.call(ops.LOAD_MATRICES, line, transposed, dtype=line.ty)
                store = tirx.BufferStore(
                    held[number], value, [run_of((step % 2 * counts[number] + i) * 8, 8)]
                )
                stmts.append(unrolled(i, counts[number], store))
            return sequence(stmts)

        step, i, j = self.variables("step i j")
        at = run_of((i * 2 * counts[1] + j) * 4, 4)
        operands = (
            tirx.BufferLoad(a, [run_of((step % 2 * counts[0] + i) * 8, 8)]),
            tirx.BufferLoad(b, [run_of((step % 2 * 2 * counts[1] + j) * 4, 4)]),
            tirx.BufferLoad(self.totals, [at]),
        )
        update = tirx.BufferStore(self.totals, ops.call(ops.MULTIPLY, *operands, dtype="float32x4"), [at])
        body = [
            when(step + 1 < steps, loads(step + 1)),
            unrolled(i, counts[0], unrolled(j, 2 * counts[1], update)),
        ]
        return sequence(
            [*map(tirx.AllocBuffer, held), loads(self.zero), unrolled(step, steps, sequence(body))]
        )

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

    def _position(self, number: int, own: ir.Expr) -> ir.Expr:
        """Neighbouring lanes take neighbouring runs."""
        run, lane = self.runs[number], (self.lane // 8, self.lane % 8)[number]
        return self.corner[number] + (own // run * self._LANES[number] + lane) * run + own % run

    def multiply(self) -> tirx.Stmt:
        held = [
            new_buffer(name, 2 * n * 4, "float32")
            for name, n in zip(("left", "right"), self.counts, strict=True)
        ]

        def slot(number: int, step: ir.Expr, own: ir.Expr, k: ir.Expr) -> ir.Expr:
            count = self.counts[number]
            return step % 2 * count * 4 + (own * 4 + k if self.runs[number] == 1 else k * count + own)

        def loads(step: ir.Expr) -> tirx.Stmt:
            stmts = []
            for number, side in enumerate(self.sides):
                (i,), count = self.variables("i"), self.counts[number]
                own, k = (i, self.zero) if self.runs[number] == 1 else (i * 4 % count, i * 4 // count)
                value = tirx.BufferLoad(
                    side.tile, [run_of(side.place(self._position(number, own), step * 4 + k), 4)]
                )
                store = tirx.BufferStore(held[number], value, [run_of(step % 2 * count * 4 + i * 4, 4)])
                stmts.append(unrolled(i, count, store))
            return sequence(stmts)

        (step, k, i, j), steps = self.variables("step k i j"), self.tile.depth // 4
        at = i * self.counts[1] + j
        update = self.totals[at] + held[0][slot(0, step, i, k)] * held[1][slot(1, step, j, k)]
        products = unrolled(
            i, self.counts[0], unrolled(j, self.counts[1], tirx.BufferStore(self.totals, update, [at]))
        )
        body = [when(step + 1 < steps, loads(step + 1)), unrolled(k, 4, products)]
        return sequence(
            [*map(tirx.AllocBuffer, held), loads(self.zero), unrolled(step, steps, sequence(body))]
        )

    def result(self, row: ir.Expr, group: ir.Expr, element: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        column = group * self.run
        return (
            self._position(0, row),
            self._position(1, column),
            self.totals[row * self.counts[1] + column + element],
        )
