"""Matmuls by `mma`, or in float32 without tensor cores.

The K loop is written as a plain staged loop with block barriers. The passes turn it into a pipeline.
"""

import math
from collections.abc import Sequence

from tvm import ir, tirx

from ...ir.build import launch, loop_like, sequence, serial, sync_block, unrolled, when
from ...ir.nodes import constant
from ...ir.requests import PIPELINE, PipelineRequest
from ..computation import Formula, size_of, unravel
from ..tile.copy import Source, copy
from ..tile.map import map_
from ..tile.tiles import BlockThreads, Window, fragment
from ..tile.vector_code import VectorCode
from ..tile.walk import unrolled_by_cuda
from .config import TileConfig
from .layouts import copy_layout, fragment_layouts, unit_of
from .match import Matmul, Operand
from .results import total_of

_BAND = 8  # Tiles that are neighbours along M run together, so that they share B in L2.


def mma_kernel(
    product: Matmul, operands: Sequence[Operand], tile: TileConfig, outputs: list[Formula], split: ir.Expr
) -> tirx.Stmt:
    block, thread, k, step = (ir.Var(name, product.index) for name in ("block", "thread", "k", "step"))
    code = VectorCode()
    threads = BlockThreads(thread, tile.threads)
    result, blocks = _window_of(block, product, tile, code)
    *layouts, accumulator = fragment_layouts(product, tile)
    trips = tirx.ceildiv(product.sizes[3], tile.k * tile.splits)
    unit = unit_of(product)

    allocate, fetch, fragments, tiles = [], [], [], []
    for side, (name, operand, layout) in enumerate(zip(("left", "right"), operands, layouts, strict=True)):
        shared = unit.tile(
            f"{name}_tile", operand.value.ty.dtype, (layout.shape[0], tile.k), operand.k_major, layout
        )
        held = fragment(name, shared.buffer.dtype, layout, stages=2)
        tiles.append(shared)
        fragments.append(held)
        allocate += [tirx.AllocBuffer(shared.buffer), held.allocate()]
        corner = result.corner[side], (split * trips + k) * tile.k
        steps = shared.shape[0], tile.k * tile.splits
        spread = copy_layout(shared, operand.vector, tile.threads)
        window = Window((operand.axes, operand.k_axes), corner, steps, result.fixed)
        fetch.append(copy(shared, Source(operand.value, window, spread, operand.is_load), threads))
    total = total_of(product)
    a, b = fragments
    c = fragment("totals", total.ty.dtype, accumulator)

    def load(step: ir.Expr) -> tirx.Stmt:
        pairs = zip(fragments, tiles, strict=True)
        return sequence(
            copy(held[step % 2], at.starting_at(0, step * unit.depth), threads) for held, at in pairs
        )

    # Fragments are double-buffered: step s is loaded while step s - 1 is multiplied, even across the
    # barrier between two tiles. So the first multiply sees zeros, and the last one follows the K loop.
    count = tile.k // unit.depth
    previous = (step + 1) % 2
    overlapped = sequence(
        [unit.multiply(c, a[previous], b[previous]), when(step + 1 < count, load(step + 1))]
    )
    body = [sync_block(), *fetch, sync_block(), load(step * 0), unrolled(step, count, overlapped)]
    request = PipelineRequest(tile.stages, origin="rule").encode()
    k_loop = loop_like(serial(k, trips, sequence(body)), annotations={PIPELINE: request})
    vector = math.gcd(accumulator.adjacent(1), constant(list(product.right.axes.values())[-1]) or 1)
    epilogue = map_(outputs, result, accumulator, threads, (1, vector), {total: c})
    whole = sequence([*code.stmts, *allocate, c.allocate(), k_loop, unit.multiply(c, a[1], b[1]), epilogue])

    grid = {"blockIdx.y": (split, tile.splits)} if tile.splits > 1 else {}
    grid |= {"blockIdx.x": (block, blocks), "threadIdx.x": (thread, tile.threads)}
    return launch(grid, unrolled_by_cuda(thread, whole))


def _window_of(block: ir.Var, product: Matmul, tile: TileConfig, code: VectorCode) -> tuple[Window, ir.Expr]:
    """The part of the result that a block computes, and the number of blocks."""
    along_m, along_n = map(tirx.ceildiv, product.sizes[1:3], (tile.m, tile.n))
    height = tirx.const(math.gcd(constant(along_m) or 1, _BAND), product.index)
    band, column, row = (ir.Var(name, product.index) for name in ("band", "column_tile", "row_tile"))
    grid = product.batch | {band: along_m // height, column: along_n, row: height}
    at = {var: code.held(var.name, i) for var, i in unravel(block, grid).items()}
    corner = (at.pop(band) * height + at.pop(row)) * tile.m, at.pop(column) * tile.n
    window = Window((product.left.axes, product.right.axes), corner, (tile.m, tile.n), at)
    return window, size_of(grid, product.index)
