"""Products of matrices with one vector, as in decoding, together with the norm that makes the vector.

A block takes a few rows of a matrix. It starts their loads, and computes the whole norm by itself while they
are under way. That costs less than another launch. Several matrices each get a range of one kernel's blocks.
"""

import math
from collections import Counter
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import Computation, pairs_of, power_of_two, size_of, unsuited
from ...compute.plans import Cost, Plan, memory_nanos
from ...compute.vector_code import vector_code
from ...core.arch import WARP_SIZE
from ...ir.build import mapped, side_by_side, substitute
from ...ir.nodes import constant
from ...tile import formulas as tile
from ...tile.language.values import Tile
from ...tile.parts.spreads import plainly
from ...tile.program import Settings
from ..matmul.results import TOTALS
from ..reduction.config import RowConfig
from ..reduction.match import in_batches
from ..reduction.pieces import Piece, Rows, totals_over
from .match import Part, Products, read_products

_THREADS = 256, 128, 64, WARP_SIZE, 512, 1024  # of a block, from the best
_MOST_CHUNKS, _HELD_CHUNKS = 4, 8  # vectors in a thread: of one row, and of all its rows
_BLOCKS_PER_SM = 2  # that more rows in a block must leave
_MERGE_NANOS = 300  # for each reduction that the next waits for
_FACTOR = 1.15  # on the time of the matrices' bytes
_LONG_NANOS = 50_000  # of a product beside which a norm's own launch costs nothing


def gemv(computation: Computation) -> Plan:
    products = read_products(computation)
    config = _config(computation, products)
    sizes: Counter[ir.Var] = Counter()
    for part in products.parts:
        for matrix in part.matrices:
            sizes[matrix.source] += computation.count(part.axes | products.columns) * matrix.ty.dtype.itemsize
    memory = sum(memory_nanos(size, computation.arch.device) for size in sizes.values())
    steps = 1 + sum(bool(batch[0].combine) for batch in in_batches(products.norm))
    if products.norm and memory > _LONG_NANOS:
        raise unsuited("so many blocks would each repeat the norm")
    cost = Cost(memory=memory * _FACTOR, start=steps * _MERGE_NANOS)
    return Plan(
        (cost,), lambda: side_by_side([_kernel(computation, products, x, config) for x in products.parts])
    )


def _config(computation: Computation, products: Products) -> RowConfig:
    """How threads share one row: with as few idle as can be."""
    vector = min(computation.widest(matrix.source) for part in products.parts for matrix in part.matrices)
    chunks = computation.count(products.columns) // vector
    fitting = [n for n in _THREADS if n <= computation.arch.threads and chunks <= n * _MOST_CHUNKS]
    if not fitting or not all(constant(n) for part in products.parts for n in part.axes.values()):
        raise unsuited("a block cannot hold a row, or their number is symbolic")
    threads = min(fitting, key=lambda n: -chunks % n)
    return RowConfig(vector, threads, 1, -(-chunks // threads))


def _rows_in_a_block(computation: Computation, products: Products, part: Part, config: RowConfig) -> int:
    rows = sum(computation.count(each.axes) for each in products.parts)
    held = _HELD_CHUNKS // ((config.chunks or 1) * len(part.sums))
    most = max(min(held, rows // (_BLOCKS_PER_SM * computation.arch.device.sm_count)), 1)
    return math.gcd(power_of_two(most + 1) // 2, int(list(part.axes.values())[-1]))


def _kernel(computation: Computation, products: Products, part: Part, single: RowConfig) -> tirx.Stmt:
    index, columns = computation.index, products.columns
    config = replace(single, rows_per_thread=_rows_in_a_block(computation, products, part, single))
    totals: dict[ir.Var, Tile] = {}

    def task(number: ir.Expr, _: ir.Expr) -> None:
        zero = number * 0
        rows = Rows(config, part.axes, number * config.rows, zero, 1, None, plainly, True)
        pieces = list(rows.pieces(columns))
        held = [[tile.load("matrix", x, each.place, each.shape) for x in part.matrices] for each in pieces]
        norm(Rows(single, {ir.Var("row", index): zero + 1}, zero, zero, 1, None, plainly, True), number)
        partials = tile.starts(part.sums, config.layout(1, 1))
        for piece, tiles in zip(pieces, held, strict=True):
            terms = zip(part.sums, part.matrices, tiles, strict=True)
            values = [replace(f, value=tile.from_tiles(_with_tile(f.value, *x), totals)) for f, *x in terms]
            partials = tile.fold(values, partials, piece.place)
        sums = {var: x.element for var, x in zip(TOTALS, tile.merge(part.sums, partials), strict=False)}
        outputs = [(to, tile.from_tiles(substitute(x, sums), totals)) for to, x in pairs_of(part.outputs)]
        tile.store(outputs, rows.once(), (config.rows, 1))

    def norm(row: Rows, number: ir.Expr) -> None:
        """The kernel's first block also stores what others need of the norm."""
        for batch in (batch for batch in in_batches(products.norm) if batch[0].combine):
            totals.update(totals_over(row.pieces(columns), batch, single, totals))
        for formula in (f for f in products.norm if f.is_output and part is products.parts[0]):
            value = tile.from_tiles(formula.target if formula.combine else formula.value, totals)
            is_whole = formula.reduced and not formula.combine
            for piece in row.pieces(columns) if is_whole else [Piece(row.once(), {})]:
                tile.store([(formula.target, value)], piece.place, piece.shape, number.equal(0))

    code = vector_code(computation, part.axes | columns)
    settings = Settings(threads=config.threads_per_row, has_barriers=True, code=code)
    return tile.write_tasks(size_of(part.axes, index) // config.rows, task, settings, computation.arch)


def _with_tile(term: ir.Expr, matrix: ir.TensorLoad, held: Tile) -> ir.Expr:
    return mapped(term, (ir.TensorLoad, lambda x: held.element if tvm_ffi.structural_equal(x, matrix) else x))
