"""Products on tensor cores, for quantised weights or several vectors. Weights go straight into registers.

With several vectors, each quad of lanes takes a row and a vector, and warps share out K. With one, all
threads share out K, and each multiplies its weights by its own part of the vector. A quad's sum is then on
the diagonal of mma's result, and the rest of that is ignored.
"""

import functools
from collections.abc import Callable, Sequence

from tvm import ir, tirx

from ...compute.computation import Computation, Formula, unravel, unsuited
from ...compute.reducers import assign, merged, updated
from ...compute.vector_code import Point, VectorCode, below, vector_code
from ...core.arch import REGISTER_BYTES_PER_SM, WARP_SIZE, Feature
from ...ir import ops
from ...ir.build import (
    at_index,
    in_register,
    launch,
    mapped,
    new_buffer,
    ramp,
    sequence,
    serial,
    substitute,
    sync_block,
    when,
    zero,
)
from ...ir.nodes import HALVES, RESIDENT_BLOCKS, nodes_in
from ...tile.parts.across import across_threads, from_partner
from ...tile.parts.spreads import row_layout
from ...tile.parts.tiles import fragment
from ..matmul.results import TOTALS
from ..reduction.match import in_batches
from .chunks import has_chunks, in_pairs, length_of, order_of, weights_of
from .match import Part, Product, Products
from .mma_config import QUAD, QUADS, MmaConfig, choose


def by_mma(computation: Computation, products: Products) -> Callable[[Part], tirx.Stmt]:
    """Gives the function that writes a part's kernel. Raises Refusal if there is none."""
    if not computation.arch.has(Feature.MMA) or computation.choice.settings.keys() & {
        "tile",
        "parts",
        "stages",
    }:
        raise unsuited("the target has no mma, or a tuning record names a matmul's tile")
    for part in products.parts:
        for product in part.products:
            dtype = product.matrix.ty.dtype
            if dtype not in HALVES or product.vector.ty.dtype != dtype or not has_chunks(product):
                raise unsuited("its factors are not whole chunks of one 16-bit type")
            if product.tokens.keys() != part.tokens.keys() or part.rows.keys() & set(
                nodes_in(product.vector, ir.Var)
            ):
                raise unsuited("its rows have different vectors")
    kinds = {(length_of(product), computation.count(product.tokens)) for product in products.all}
    if len(kinds) > 1 or (products.norm and products.parts[0].tokens):
        raise unsuited("its products differ in kind, or it has a norm beside several vectors")
    config = choose(computation, products)
    return lambda part: _Block(computation, products, part, config).kernel()


class _Block:
    def __init__(self, computation: Computation, products: Products, part: Part, config: MmaConfig) -> None:
        self.computation, self.products, self.part, self.config = computation, products, part, config
        self.block, self.thread = (ir.Var(name, computation.index) for name in ("block", "thread"))
        self.code = vector_code(computation, part.tokens | part.rows | products.columns)
        self.warp, self.quad, self.lane = (
            self.thread // WARP_SIZE,
            self.thread // QUAD % QUADS,
            self.thread % QUAD,
        )
        self.height = config.rows_of(part)
        self.rows, self.tokens = computation.count(part.rows), computation.count(part.tokens)
        self.length = length_of(part.products[0])
        self.chunks = computation.count(products.columns) // self.length
        self.is_diagonal = not part.tokens
        self.shared: list[ir.Var] = []
        self.statistics = {
            formula.target.source: fragment(
                formula.target.source.name,
                formula.value.ty.dtype,
                row_layout(1, 1, config.threads, 1, 1, False).along((0, None)),
            )
            for formula in products.norm
            if formula.combine
        }
        slots = self.height if self.is_diagonal else self.height // QUADS
        # Each holds mma's results for two of the thread's rows, and eight tokens.
        self.totals = [
            [
                [new_buffer("total", 4, "float32") for _ in range(0, self.tokens, QUADS)]
                for _ in range(slots // 2)
            ]
            for _ in part.products
        ]

    def kernel(self) -> tirx.Stmt:
        code, config = self.code, self.config
        registers = [x for product in self.totals for pair in product for x in pair]
        start = [tirx.BufferStore(x, zero(x[ramp(0, 4)].ty.dtype), [ramp(0, 4)]) for x in registers]
        if config.trips == 1:
            work = self._trip(self.thread * 0, code, start)
            finish = self._finish()
        else:
            trip, inner = ir.Var("trip", self.thread.ty), code.fresh()
            body = self._trip(trip, inner, [])
            work, finish = (
                [*start, serial(trip, config.trips, sequence([*inner.stmts, *body]))],
                self._finish(),
            )
        buffers = *self.shared, *registers, *(x.buffer for x in self.statistics.values())
        import os

        resident = max(
            REGISTER_BYTES_PER_SM
            // 4
            // (config.threads * int(os.environ.get("MA_REGS", 255 if self.part.tokens else 128))),
            1,
        )
        finish = (
            tirx.AttrStmt(0, RESIDENT_BLOCKS, tirx.const(min(resident, 32)), finish)
            if os.environ.get("MA_REGS") != "1"
            else finish
        )
        body = sequence([*map(tirx.AllocBuffer, buffers), *code.stmts, *work, finish])
        grid = {
            "blockIdx.x": (self.block, -(-self.rows // self.height)),
            "threadIdx.x": (self.thread, config.threads),
        }
        return launch(grid, body)

    def _row(self, own: ir.Expr | int, code: VectorCode) -> Point:
        """One of the block's rows. Past the matrix's end, it is the last again."""
        row = self.block * self.height + own
        return (
            code.named(unravel(tirx.min(row, self.rows - 1), self.part.rows))
            if self.rows % self.height
            else unravel(row, self.part.rows)
        )

    def _token(self, number: ir.Expr, code: VectorCode) -> Point:
        return (
            code.named(unravel(tirx.min(number, self.tokens - 1), self.part.tokens))
            if self.part.tokens
            else {}
        )

    def _chunk(self, trip: ir.Expr, turn: int, code: VectorCode) -> tuple[ir.Expr, ir.Expr | bool]:
        """The number of a thread's chunk, and the condition that it is not the last one again."""
        config = self.config
        if self.is_diagonal:
            chunk = (trip * config.turns + turn) * config.threads + self.thread
            end = ((config.trips - 1) * config.turns + turn + 1) * config.threads
        else:
            chunk = (self.warp * config.turns + turn) * QUAD + self.lane
            end = ((config.threads // WARP_SIZE - 1) * config.turns + turn + 1) * QUAD
        if end <= self.chunks:
            return chunk, True
        return code.name("chunk", tirx.min(chunk, self.chunks - 1)), chunk < self.chunks

    def _points(self, chunk: ir.Expr, token: Point) -> list[Point]:
        (k,) = self.products.columns
        return [{**token, k: chunk * self.length + i} for i in range(self.length)]

    def _with_statistics(self, value: ir.Expr) -> ir.Expr:
        def swap(load: ir.TensorLoad) -> ir.Expr:
            known = self.statistics.get(load.source)
            return known.buffer[0].astype(load.ty.dtype) if known else load

        return mapped(value, (ir.TensorLoad, swap))

    def _trip(self, trip: ir.Expr, code: VectorCode, start: list[tirx.Stmt]) -> list[tirx.Stmt]:
        """The work on each of a thread's chunks. Their loads go to `code`, those of the weights first."""
        chunks = [self._chunk(trip, turn, code) for turn in range(self.config.turns)]
        slots = (
            range(self.height) if self.is_diagonal else [i + self.quad for i in range(0, self.height, QUADS)]
        )
        rows = [self._row(slot, code) for slot in slots]
        weights = [[weights_of(x, rows, chunk, code) for x in self.part.products] for chunk, _ in chunks]
        tokens = [self._token(first + self.quad, code) for first in range(0, self.tokens, QUADS)]
        stmts = [*self._norm(chunks), *start]
        for (chunk, exists), own in zip(chunks, weights, strict=True):
            for product, pairs, totals in zip(self.part.products, own, self.totals, strict=True):
                vector = self._with_statistics(product.vector)
                vectors = [
                    in_pairs(code.values(vector, self._points(chunk, x)), order_of(product)) for x in tokens
                ]
                stmts += _multiplied(product, pairs, vectors, totals, exists)
        return stmts

    def _norm(self, chunks: Sequence[tuple[ir.Expr, ir.Expr | bool]]) -> list[tirx.Stmt]:
        """The kernel's first block also stores what others need of the norm."""
        code = self.code
        stmts: list[tirx.Stmt] = []
        bits = [1 << bit for bit in range(self.config.threads.bit_length() - 1)]
        for batch in (batch for batch in in_batches(self.products.norm) if batch[0].combine):
            totals = [self.statistics[formula.target.source] for formula in batch]
            registers = [total.buffer[0] for total in totals]
            stmts += (assign(x, formula.start) for x, formula in zip(registers, batch, strict=True))
            for chunk, exists in chunks:
                terms = (code.values(self._with_statistics(f.value), self._points(chunk, {})) for f in batch)
                stmts.append(
                    when(exists, sequence(updated(batch, registers, list(zip(*terms, strict=True)))))
                )
            stmts.append(
                across_threads(totals, bits, functools.partial(merged, batch), self.thread, self._exchange)
            )
        for formula in (f for f in self.products.norm if f.is_output and self.part is self.products.parts[0]):
            stmts.append(when(self.block.equal(0), self._stored(formula, chunks)))
        return stmts

    def _stored(self, formula: Formula, chunks: Sequence[tuple[ir.Expr, ir.Expr | bool]]) -> tirx.Stmt:
        value = self._with_statistics(formula.target if formula.combine else formula.value)
        places = [(self._points(chunk, {}), exists) for chunk, exists in chunks]
        places = places if formula.reduced and not formula.combine else [([{}], self.thread.equal(0))]
        return sequence(
            self.code.stores(formula.target, at, self.code.values(value, at), test) for at, test in places
        )

    def _exchange(self, buffers: Sequence[ir.Var], write: tirx.Stmt, read: tirx.Stmt) -> tirx.Stmt:
        self.shared += buffers
        return sequence([write, sync_block(), read])

    def _finish(self) -> tirx.Stmt:
        """Each warp puts its sums in shared memory. A thread, or eight on a diagonal, then adds up a result."""
        warps, sharing = self.config.threads // WARP_SIZE, QUADS if self.is_diagonal else 1
        size = self.height * self.tokens * sharing
        parts = [new_buffer("of_warps", warps * size, "float32", "shared") for _ in self.totals]
        writes: list[tirx.Stmt] = []
        for buffer, totals in zip(parts, self.totals, strict=True):
            writes += (
                when(test, assign(buffer[self.warp * size + at], x)) for at, x, test in self._sums(totals)
            )
        reads: list[tirx.Stmt] = []
        for first in range(0, size, self.config.threads):
            number = first + self.thread
            inside = first + self.config.threads <= size or number < size
            number = number if inside is True else self.code.name("result", tirx.min(number, size - 1))
            sums = {}
            for var, buffer in zip(TOTALS, parts, strict=False):
                terms = (buffer[warp * size + number] for warp in range(warps))
                sums[var] = total = in_register(var.name, functools.reduce(tirx.Add, terms), reads)
                reads += (
                    assign(total, total + from_partner(total, 1 << i))
                    for i in range(sharing.bit_length() - 1)
                )
            result = number // sharing
            is_row = below(
                self.block * self.height + result % self.height, tirx.const(self.rows), self.height
            )
            tests = [
                x for x in (inside, is_row, sharing == 1 or (number % sharing).equal(0)) if x is not True
            ]
            point = {
                **self._row(result % self.height, self.code),
                **self._token(result // self.height, self.code),
            }
            reads.append(when(not tests or tirx.all(*tests), self._outputs(self.code.named(point), sums)))
        return self._exchange(parts, sequence(writes), sequence(reads))

    def _sums(self, totals: list[list[ir.Var]]) -> list[tuple[ir.Expr, ir.Expr, ir.Expr | bool]]:
        """Each of a lane's sums of one product, with its place in the warp's, and the condition that it counts."""
        found = []
        for pair, tiles in enumerate(totals):
            for lower in 0, 1:
                slot = 2 * pair + lower
                if self.is_diagonal:
                    own = tirx.Select((self.quad % 2).equal(0), tiles[0][2 * lower], tiles[0][2 * lower + 1])
                    found.append((slot * QUADS + self.quad, own, self.lane.equal(self.quad // 2)))
                    continue
                for number, total in enumerate(tiles):
                    for i in 0, 1:
                        token = number * QUADS + 2 * self.lane + i
                        exists = (number + 1) * QUADS <= self.tokens or token < self.tokens
                        found.append(
                            (token * self.height + slot * QUADS + self.quad, total[2 * lower + i], exists)
                        )
        return found

    def _outputs(self, point: Point, sums: Point) -> tirx.Stmt:
        """The stores of one result. What they need from memory is loaded at the kernel's start."""
        stmts = []
        for formula in self.part.outputs:
            value = substitute(self._with_statistics(formula.value), sums)
            index, value = (self.code.values(x, [point])[0] for x in (formula.target.indices[0], value))
            stmts.append(assign(at_index(formula.target, index), value))
        return sequence(stmts)


def _multiplied(
    product: Product,
    weights: list[list[ir.Expr]],
    vectors: list[list[ir.Expr]],
    totals: list[list[ir.Var]],
    exists: ir.Expr | bool,
) -> list[tirx.Stmt]:
    """Adds one chunk's products to the totals. Each row and each vector is a list of pairs."""
    stmts: list[tirx.Stmt] = []

    def operand(pairs: Sequence[ir.Expr]) -> ir.Expr:
        held = new_buffer("pairs", len(pairs), "uint32")
        stmts.append(tirx.AllocBuffer(held))
        for i, pair in enumerate(pairs):
            stmts.append(
                assign(held[i], pair if exists is True else tirx.Select(exists, pair, zero(pair.ty.dtype)))
            )
        return tirx.reinterpret(product.matrix.ty.dtype.with_lanes(2 * len(pairs)), held[ramp(0, len(pairs))])

    for step in range(0, len(vectors[0]), 2):
        columns = [operand(vector[step : step + 2]) for vector in vectors]
        for upper, lower, tiles in zip(weights[::2], weights[1::2], totals, strict=True):
            rows = operand([upper[step], lower[step], upper[step + 1], lower[step + 1]])
            for each, total in zip(columns, tiles, strict=True):
                stmts.append(assign(total[ramp(0, 4)], ops.call(ops.MULTIPLY, rows, each, total[ramp(0, 4)])))
    return stmts
