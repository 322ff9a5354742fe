"""Products of plain matrices with one vector, by multiply-adds, where mma does not take them.

A block takes a few rows of a matrix. It starts their loads, and computes the whole norm by itself while they
are under way.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import Computation, pairs_of, power_of_two, size_of, unsuited
from ...compute.vector_code import vector_code
from ...core.arch import WARP_SIZE
from ...ir.build import mapped, substitute
from ...tile import formulas as tile
from ...tile.language.values import Tile
from ...tile.parts.spreads import plainly
from ...tile.program import Settings
from ..matmul.results import TOTALS
from ..reduction.config import RowConfig
from ..reduction.match import in_batches
from ..reduction.pieces import Piece, Rows, totals_over
from .chunks import sharing_a_row
from .match import Part, Products

_THREADS = 256, 128, 64, WARP_SIZE, 512, 1024  # of a block, from the best
_MOST_CHUNKS, _HELD_CHUNKS = 4, 8  # vectors in a thread: of one row, and of all its rows
_BLOCKS_PER_SM = 2  # that more rows in a block must leave


def by_fma(computation: Computation, products: Products) -> Callable[[Part], tirx.Stmt]:
    """Gives the function that writes a part's kernel. Raises Refusal if there is none."""
    if any(product.packing or product.tokens for product in products.all):
        raise unsuited("it has quantised weights or several vectors")
    if not products.norm and len(products.all) < 2:
        raise unsuited("it is one plain product with a vector")
    return functools.partial(_kernel, computation, products, _config(computation, products))


def _config(computation: Computation, products: Products) -> RowConfig:
    """How threads share one row: with as few idle as can be."""
    vector = min(computation.widest(product.matrix.source) for product in products.all)
    chunks = computation.count(products.columns) // vector
    spans = [n for n in _THREADS if n <= computation.arch.threads]
    threads, turns = sharing_a_row(chunks, spans, _MOST_CHUNKS)
    return RowConfig(vector, threads, 1, turns)


def _rows_in_a_block(computation: Computation, products: Products, part: Part, config: RowConfig) -> int:
    rows = sum(computation.count(each.rows) for each in products.parts)
    held = _HELD_CHUNKS // ((config.chunks or 1) * len(part.products))
    most = max(min(held, rows // (_BLOCKS_PER_SM * computation.arch.device.sm_count)), 1)
    return math.gcd(power_of_two(most + 1) // 2, int(list(part.rows.values())[-1]))


def _kernel(computation: Computation, products: Products, single: RowConfig, part: Part) -> tirx.Stmt:
    index, columns = computation.index, products.columns
    config = replace(single, rows_per_thread=_rows_in_a_block(computation, products, part, single))
    formulas = [product.formula for product in part.products]
    matrices = [product.matrix for product in part.products]
    totals: dict[ir.Var, Tile] = {}

    def task(number: ir.Expr, _: ir.Expr) -> None:
        zero = number * 0
        rows = Rows(config, part.rows, number * config.rows, zero, 1, None, plainly, True)
        pieces = list(rows.pieces(columns))
        held = [[tile.load("matrix", x, each.place, each.shape) for x in matrices] for each in pieces]
        norm(Rows(single, {ir.Var("row", index): zero + 1}, zero, zero, 1, None, plainly, True), number)
        partials = tile.starts(formulas, config.layout(1, 1))
        for piece, tiles in zip(pieces, held, strict=True):
            terms = zip(formulas, matrices, tiles, strict=True)
            values = [replace(f, value=tile.from_tiles(_with_tile(f.value, *x), totals)) for f, *x in terms]
            partials = tile.fold(values, partials, piece.place)
        sums = {var: x.element for var, x in zip(TOTALS, tile.merge(formulas, partials), strict=False)}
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

    code = vector_code(computation, part.rows | columns)
    settings = Settings(threads=config.threads_per_row, has_barriers=True, code=code)
    return tile.write_tasks(size_of(part.rows, index) // config.rows, task, settings, computation.arch)


def _with_tile(term: ir.Expr, matrix: ir.TensorLoad, held: Tile) -> ir.Expr:
    return mapped(term, (ir.TensorLoad, lambda x: held.element if tvm_ffi.structural_equal(x, matrix) else x))
