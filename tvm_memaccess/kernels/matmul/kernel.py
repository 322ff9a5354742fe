"""Matmuls, and what can be written as one, with the element-wise work that follows them.

The loop over the depth is written as a plain staged one, and left for the passes to pipeline.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...arch import Feature
from ...ir.build import (
    launch,
    loop_like,
    new_buffer,
    sequence,
    serial,
    substitute,
    sync_block,
    unrolled,
    when,
)
from ...ir.nodes import constant, loads_in
from ...ir.requests import PIPELINE, PipelineRequest
from ..computation import Computation, Stage, equal, size_of, unravel, unsuited
from ..elementwise import aligned_outputs, elementwise
from ..tile.mma import Engine, Scalars, TensorCores
from ..tile.vector_code import Patch, Point, below
from .config import Tile, choose_tiles
from .match import Product, read_product, staged
from .packing import packed

_LEAST_RESULTS, _LEAST_DEPTH = 256, 16
_GROUP = 8  # rows of tiles that run together, so that they share the other operand in L2


def matmul(computation: Computation) -> tirx.Stmt:
    reductions = [stage for stage in computation.stages if stage.combine]
    if len(reductions) != 1 or not computation.arch.has(Feature.CP_ASYNC):
        raise unsuited("it has not exactly one reduction, or the target has no cp.async")
    (stage,), total = reductions, ir.Var("total", "float32")
    product = read_product(computation, stage)
    _, rows, columns, depth = (constant(size) or math.inf for size in product.sizes)
    if rows * columns < _LEAST_RESULTS or depth < _LEAST_DEPTH:
        raise unsuited("its matrices are tiny")
    outputs, code = _outputs(computation, stage, total), None
    for condition, tile in reversed(choose_tiles(computation, product)):
        left, right = (
            packed(computation, product, side, pays)
            for side, pays in zip((product.left, product.right), tile.packs, strict=True)
        )
        arm = _kernels(computation, replace(product, left=left[0], right=right[0]), tile, outputs, total)
        arm = sequence([*left[1], *right[1], arm])
        code = arm if code is None else tirx.IfThenElse(condition, arm, code)
    return code


def _outputs(computation: Computation, reduction: Stage, total: ir.Var) -> list[Stage]:
    """Over the reduction's axes, with `total` for its result. That is summed in float32 whatever its type."""
    own = replace(reduction, value=reduction.target, combine=None)
    stages = [own, *(stage for stage in computation.stages if not stage.combine)]
    stages = aligned_outputs(stages)[0 if reduction.is_output else 1 :]
    source, place = reduction.target.source, reduction.target.indices[0]
    for load in loads_in([stage.value for stage in stages]):
        if load.source.same_as(source) and not equal(load.indices[0], place, reduction.axes):
            raise unsuited("an output uses another element's result")
    swap = (ir.TensorLoad, lambda load: total.astype(source.dtype) if load.source.same_as(source) else load)
    return [replace(stage, value=tvm_ffi.structural_map(stage.value, swap)) for stage in stages]


def _kernels(
    computation: Computation, product: Product, tile: Tile, outputs: list[Stage], total: ir.Var
) -> tirx.Stmt:
    """If blocks share the depth, each leaves its sums in a workspace, and a second kernel adds those."""
    part, axes = ir.Var("part", product.index), outputs[0].axes
    if tile.parts == 1:
        return _kernel(product, tile, outputs, total, tirx.const(0, product.index))
    size, place = size_of(axes, product.index), outputs[0].target.indices[0]
    workspace = new_buffer("parts", size * tile.parts, "float32", "global")
    first = _kernel(
        product, tile, [Stage(workspace[part * size + place], total, axes, {}, True)], total, part
    )
    whole = functools.reduce(tirx.Add, (workspace[size * n + place] for n in range(tile.parts)))
    finished = [replace(stage, value=substitute(stage.value, {total: whole})) for stage in outputs]
    return sequence(
        [
            tirx.AllocBuffer(workspace),
            first,
            elementwise(replace(computation, stages=finished), any_reads=True),
        ]
    )


def _kernel(product: Product, tile: Tile, outputs: list[Stage], total: ir.Var, part: ir.Expr) -> tirx.Stmt:
    block, thread, k = (ir.Var(name, product.index) for name in ("block", "thread", "k"))
    engine = (TensorCores if product.on_tensor_cores else Scalars)(product, tile, thread)
    patch, (_, rows, columns, depth) = Patch(), product.sizes
    down, across = tirx.ceildiv(rows, tile.rows), tirx.ceildiv(columns, tile.columns)
    group = math.gcd(constant(down) or 1, _GROUP)
    band, left, within = (ir.Var(name, product.index) for name in ("band", "column_tile", "row_tile"))
    grid = product.batch | {band: down // group, left: across, within: tirx.const(group, product.index)}
    at = {var: patch.held(var.name, i) for var, i in unravel(block, grid).items()}
    batch = {var: at[var] for var in product.batch}
    corner = (at[band] * group + at[within]) * tile.rows, at[left] * tile.columns

    trips = tirx.ceildiv(depth, tile.depth * tile.parts)
    start, ragged = (part * trips + k) * tile.depth, below(k, depth, tile.depth * tile.parts) is not True
    copies = [
        staged(product, s, (batch, top, start, ragged), (thread, tile.threads))
        for s, top in zip(engine.sides, corner, strict=True)
    ]
    step = [sync_block(), *copies, sync_block(), *engine.multiply()]
    request = PipelineRequest(tile.stages, origin="rule").encode()
    body = [
        *patch.stmts,
        *engine.start(),
        loop_like(serial(k, trips, sequence(step)), annotations={PIPELINE: request}),
        engine.finish(),
        _epilogue(product, tile, engine, outputs, total, batch, corner),
    ]
    # CUDA unrolls the loops, so that the code stays short for the passes and for its readers.
    rolled = tirx.AttrStmt(thread, "pragma_unroll_explicit", tirx.const(0), sequence(body))
    axes = {"blockIdx.y": (part, tile.parts)} if tile.parts > 1 else {}
    return launch(
        axes | {"blockIdx.x": (block, size_of(grid, product.index)), "threadIdx.x": (thread, tile.threads)},
        rolled,
    )


def _epilogue(
    product: Product,
    tile: Tile,
    engine: Engine,
    outputs: list[Stage],
    total: ir.Var,
    batch: Point,
    corner: tuple[ir.Expr, ir.Expr],
) -> tirx.Stmt:
    axes, last = product.right.axes, list(product.right.axes)[-1]
    (_, rows, columns, _), vector = product.sizes, math.gcd(engine.run, constant(axes[last]) or 1)
    (i, j, piece), patch = engine.variables("i j piece"), Patch()
    results = [engine.result(i, j, piece * vector + v) for v in range(vector)]
    row = patch.name("row", corner[0] + results[0][0])
    chunk = patch.name("chunk", (corner[1] + results[0][1]) // vector + piece)
    at = {**unravel(row, product.left.axes), **unravel(chunk, axes | {last: axes[last] // vector})}
    at = {var: patch.name(var.name, value) for var, value in at.items()}
    points = [
        {**batch, **at, last: at[last] * vector + v, total: result[2]} for v, result in enumerate(results)
    ]
    body = Patch().assign([(stage.target, stage.value) for stage in outputs], points)
    body = when(below(row, rows, tile.rows), when(below(chunk * vector, columns, tile.columns), body))
    inner = unrolled(piece, engine.run // vector, sequence([*patch.stmts, body]))
    return unrolled(i, engine.rows, unrolled(j, engine.groups, inner))
