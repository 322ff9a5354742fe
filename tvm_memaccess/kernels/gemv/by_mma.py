"""Products on tensor cores, for quantised weights or several vectors. Weights go straight into registers.

With several vectors, each quad of lanes takes a row and a vector, and warps share out K. With one, all
threads share out K, and each multiplies its weights by its own part of the vector. A quad's sum is then on
the diagonal of mma's result, and the rest of that is ignored.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import Computation, unravel, unsuited
from ...compute.reducers import assign
from ...compute.vector_code import Point, VectorCode, vector_code
from ...core.arch import WARP_SIZE, Feature
from ...ir import ops
from ...ir.build import (
    at_index,
    in_register,
    launch,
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
from ...tile.parts.across import from_partner
from ..matmul.results import TOTALS
from .chunks import has_chunks, in_pairs, length_of, order_of, weights_of
from .match import Part, Product, Products
from .mma_config import QUAD, QUADS, MmaConfig, choose
from .staged_norm import StagedNorm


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
            is_same = tvm_ffi.structural_equal(product.vector, part.products[0].vector)
            if (
                not is_same
                or product.tokens.keys() != part.tokens.keys()
                or part.rows.keys() & set(nodes_in(product.vector, ir.Var))
            ):
                raise unsuited("its rows have different vectors")
    kinds = {(length_of(product), computation.count(product.tokens)) for product in products.all}
    if len(kinds) > 1 or (products.norm and products.parts[0].tokens):
        raise unsuited("its products differ in kind, or it has a norm beside several vectors")
    config = choose(computation, products)
    return lambda part: _Block(computation, products, part, config).kernel()


class _Block:
    """Its threads form groups. Each group takes some rows of every product, and shares out K."""

    def __init__(self, computation: Computation, products: Products, part: Part, config: MmaConfig) -> None:
        self.products, self.part, self.config = products, part, config
        self.block, self.thread = (ir.Var(name, computation.index) for name in ("block", "thread"))
        self.code = vector_code(computation, part.tokens | part.rows | products.columns)
        self.member = self.thread % config.span if config.groups > 1 else self.thread
        self.quad, self.lane = self.thread // QUAD % QUADS, self.thread % QUAD
        self.height = config.rows // len(part.products)
        self.top = (
            self.block * config.groups + (self.thread // config.span if config.groups > 1 else 0)
        ) * self.height
        self.rows, self.tokens = computation.count(part.rows), computation.count(part.tokens)
        self.is_ragged = self.rows % (config.groups * self.height) != 0
        self.length = length_of(part.products[0])
        self.chunks = computation.count(products.columns) // self.length
        self.is_diagonal = not part.tokens
        self.norm = (
            StagedNorm(products, self.thread, config.threads, self.length, self.code)
            if products.norm
            else None
        )
        self.buffers: list[ir.Var] = []
        pairs = self.height // (2 if self.is_diagonal else 2 * QUADS)
        self.totals = [[self._new_totals() for _ in range(pairs)] for _ in part.products]

    def _new_totals(self) -> list[ir.Var]:
        """Each holds mma's results for two of a thread's rows, and eight tokens."""
        totals = [new_buffer("total", 4, "float32") for _ in range(0, self.tokens, QUADS)]
        self.buffers += totals
        return totals

    def kernel(self) -> tirx.Stmt:
        code, config = self.code, self.config
        start = [assign(total[ramp(0, 4)], tirx.Broadcast(zero(total.dtype), 4)) for total in self.buffers]
        if config.trips == 1:
            work = self._trip(self.thread * 0, code)
        else:
            trip, inner = ir.Var("trip", self.thread.ty), code.fresh()
            body = self._trip(trip, inner)
            work = [serial(trip, config.trips, sequence([*inner.stmts, *body]))]
        finish = tirx.AttrStmt(0, RESIDENT_BLOCKS, tirx.const(config.resident), self._finish())
        buffers = *self.buffers, *(self.norm.buffers if self.norm else ())
        stmts = [
            *map(tirx.AllocBuffer, buffers),
            *code.stmts,
            *(self.norm.stmts if self.norm else ()),
            *start,
            *work,
            finish,
        ]
        blocks = -(-self.rows // (config.groups * self.height))
        return launch(
            {"blockIdx.x": (self.block, blocks), "threadIdx.x": (self.thread, config.threads)},
            sequence(stmts),
        )

    def _row(self, own: ir.Expr | int, code: VectorCode) -> Point:
        """One of the group's rows. Past the matrix's end, it is the last again."""
        if self.is_ragged:
            return code.named(unravel(tirx.min(self.top + own, self.rows - 1), self.part.rows))
        return unravel(self.top + own, self.part.rows)

    def _token(self, number: ir.Expr, code: VectorCode) -> Point:
        return code.named(unravel(tirx.min(number, self.tokens - 1), self.part.tokens))

    def _chunk(self, trip: ir.Expr, turn: int, code: VectorCode) -> tuple[ir.Expr, ir.Expr | bool]:
        """The number of a thread's chunk, and the condition that it is not the last one again."""
        config = self.config
        if self.is_diagonal:
            chunk = (trip * config.turns + turn) * config.span + self.member
            end = ((config.trips - 1) * config.turns + turn + 1) * config.span
        else:
            chunk = (self.member // WARP_SIZE * config.turns + turn) * QUAD + self.lane
            end = ((config.span // WARP_SIZE - 1) * config.turns + turn + 1) * QUAD
        if end <= self.chunks:
            return chunk, True
        return code.name("chunk", tirx.min(chunk, self.chunks - 1)), chunk < self.chunks

    def _trip(self, trip: ir.Expr, code: VectorCode) -> list[tirx.Stmt]:
        """The work on each of a thread's chunks. Their loads go to `code`, those of the weights first."""
        products = self.part.products
        chunks = [self._chunk(trip, turn, code) for turn in range(self.config.turns)]
        slots = (
            range(self.height) if self.is_diagonal else [i + self.quad for i in range(0, self.height, QUADS)]
        )
        rows = [self._row(slot, code) for slot in slots]
        weights = [[weights_of(product, rows, chunk, code) for product in products] for chunk, _ in chunks]
        vectors = self._vectors([chunk for chunk, _ in chunks], code)
        stmts: list[tirx.Stmt] = []
        for (_, exists), own, tokens in zip(chunks, weights, vectors, strict=True):
            for product, pairs, totals in zip(products, own, self.totals, strict=True):
                stmts += _multiplied(
                    product, pairs, [in_pairs(x, order_of(product)) for x in tokens], totals, exists
                )
        return stmts

    def _vectors(self, chunks: Sequence[ir.Expr], code: VectorCode) -> list[list[list[ir.Expr]]]:
        """For each chunk, its elements in each of the thread's vectors."""
        vector, (k,) = self.part.products[0].vector, self.products.columns
        if self.norm:
            self.norm.reduce()
            shared = self.norm.stage(vector)
            if self.part is self.products.parts[0]:
                self.norm.store(self.block.equal(0))
            return [[self.norm.chunk_of(shared, chunk)] for chunk in chunks]
        tokens = [self._token(first + self.quad, code) for first in range(0, self.tokens, QUADS)]
        return [
            [
                code.values(vector, [{**token, k: chunk * self.length + i} for i in range(self.length)])
                for token in tokens
            ]
            for chunk in chunks
        ]

    def _finish(self) -> tirx.Stmt:
        """Each warp shares its sums. A thread, or eight for a diagonal, then adds up each result."""
        config, sharing = self.config, QUADS if self.is_diagonal else 1
        size, warp = self.height * self.tokens * sharing, self.thread // WARP_SIZE
        first_warp = (self.thread - self.member) // WARP_SIZE
        parts = [
            new_buffer("of_warps", config.threads // WARP_SIZE * size, "float32", "shared")
            for _ in self.totals
        ]
        stmts: list[tirx.Stmt] = []
        for buffer, totals in zip(parts, self.totals, strict=True):
            stmts += (when(test, assign(buffer[warp * size + at], x)) for at, x, test in self._sums(totals))
        self.buffers += parts
        stmts.append(sync_block())
        for first in range(0, size, config.span):
            number = first + self.member
            tests = [] if first + config.span <= size else [number < size]
            number = self.code.name("result", tirx.min(number, size - 1) if tests else number)
            sums = {}
            for var, buffer in zip(TOTALS, parts, strict=False):
                terms = (buffer[(first_warp + i) * size + number] for i in range(config.span // WARP_SIZE))
                sums[var] = total = in_register(var.name, functools.reduce(tirx.Add, terms), stmts)
                stmts += (
                    assign(total, total + from_partner(total, 1 << i))
                    for i in range(sharing.bit_length() - 1)
                )
            token, row = number // sharing // self.height, number // sharing % self.height
            tests += [(number % sharing).equal(0)] if sharing > 1 else []
            tests += [self.top + row < self.rows] if self.is_ragged else []
            point = self.code.named({**self._row(row, self.code), **self._token(token, self.code)})
            stmts.append(when(not tests or tirx.all(*tests), self._outputs(point, sums)))
        return sequence(stmts)

    def _sums(self, totals: list[list[ir.Var]]) -> Iterator[tuple[ir.Expr, ir.Expr, ir.Expr | bool]]:
        """Each of a lane's sums of one product: its place among the warp's, itself, and whether it counts."""
        for slot in range(2 * len(totals)):
            for number, total in enumerate(totals[slot // 2]):
                even, odd = total[slot % 2 * 2], total[slot % 2 * 2 + 1]
                if self.is_diagonal:
                    own = tirx.Select((self.quad % 2).equal(0), even, odd)
                    yield slot * QUADS + self.quad, own, self.lane.equal(self.quad // 2)
                    continue
                for i, own in enumerate((even, odd)):
                    token = number * QUADS + 2 * self.lane + i
                    exists = (number + 1) * QUADS <= self.tokens or token < self.tokens
                    yield token * self.height + slot * QUADS + self.quad, own, exists

    def _outputs(self, point: Point, sums: Point) -> tirx.Stmt:
        """The stores of one result. What they need from memory is loaded at the kernel's start."""
        stmts = []
        for formula in self.part.outputs:
            value = substitute(self.norm.with_totals(formula.value) if self.norm else formula.value, sums)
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

    steps = range(0, len(vectors[0]), 2)
    columns = [[operand(vector[step : step + 2]) for vector in vectors] for step in steps]
    for upper, lower, tiles in zip(weights[::2], weights[1::2], totals, strict=True):
        for step, own in zip(steps, columns, strict=True):
            rows = operand([upper[step], lower[step], upper[step + 1], lower[step + 1]])
            for each, total in zip(own, tiles, strict=True):
                stmts.append(assign(total[ramp(0, 4)], ops.call(ops.MULTIPLY, rows, each, total[ramp(0, 4)])))
    return stmts
