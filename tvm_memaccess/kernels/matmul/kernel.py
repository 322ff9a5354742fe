"""Matmuls, and what can be written as one, with the element-wise work that follows them."""

import functools
import math
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import Computation, Formula, size_of, unsuited
from ...core.arch import Feature
from ...core.choices import MMA_TILES
from ...core.decisions import Refusal
from ...ir.build import first_of, new_buffer, sequence, substitute
from ...ir.nodes import FP8, constant
from ...tile.program import Settings
from ..elementwise import elementwise
from .config import TileConfig, choose_tiles, for_each_m
from .hopper_config import choose
from .hopper_plan import plan_for_hopper
from .loop import Tiling, matmul_kernel
from .match import Matmul, read_matmul
from .packing import packed
from .results import sums_and_outputs, total_of

_LEAST_RESULTS, _LEAST_K = 256, 16


def read_products(computation: Computation) -> tuple[list[Matmul], list[Formula]]:
    """One matmul, or a gated pair with one left operand, and the outputs."""
    if not computation.arch.has(Feature.CP_ASYNC):
        raise unsuited("the target has no cp.async")
    sums, outputs = sums_and_outputs(computation)
    first, *others = products = [read_matmul(computation, formula) for formula in sums]
    _, m, n, k = (constant(size) or math.inf for size in first.sizes)
    if m * n < _LEAST_RESULTS or k < _LEAST_K:
        raise unsuited("its matrices are tiny")
    for other in others:
        sides = ([x.left.value, *map(list, (x.right.axes, x.left.k_axes, x.batch))] for x in (first, other))
        if not computation.may_use_wgmma or not tvm_ffi.structural_equal(*sides):
            raise unsuited("its two matmuls are no gated pair, or the target is not sm_90a")
    return products, outputs


def matmul(computation: Computation) -> tirx.Stmt:
    products, outputs = read_products(computation)
    product = products[0]
    choice = computation.choice

    def with_mma() -> tirx.Stmt:
        if products[1:] or product.left.value.ty.dtype in FP8 or constant(product.sizes[1]) == 1:
            raise unsuited("only wgmma takes it, and cannot here")
        tiles = choose_tiles(computation, product)
        return first_of([(test, _by_mma(computation, product, tile, outputs)) for test, tile in tiles])

    if not computation.may_use_wgmma or choice.tile in range(MMA_TILES) or choice.stages == 1:
        return with_mma()
    try:
        plan = plan_for_hopper(computation, products, outputs)
        m = plan.product.sizes[1]
        configs = for_each_m(m, computation, lambda c, rows: choose(c, plan.work(c, rows), c.choice))
    except Refusal:
        return with_mma()
    tilings = ((test, plan.tiling(computation, config)) for test, config in configs)
    kernels = first_of([(test, _in_parts(computation, plan.product, x, plan.outputs)) for test, x in tilings])
    kernels = sequence([*plan.packing, kernels])
    if not plan.conditions:
        return kernels
    is_fp8 = product.left.value.ty.dtype in FP8
    fallback = matmul(replace(computation, may_use_rings=False)) if is_fp8 else with_mma()
    return tirx.IfThenElse(tirx.all(*plan.conditions), kernels, fallback)


def _by_mma(computation: Computation, product: Matmul, tile: TileConfig, outputs: list[Formula]) -> tirx.Stmt:
    operands = [product.left, product.right]
    packing = []
    for side, operand in enumerate(operands):
        if tile.packs[side]:
            k_major = product.on_tensor_cores and (operand.k_major or product.is_integer)
            operand = replace(operand, k_major=k_major)
            operands[side], stmts = packed(computation, product, operand)
            packing += stmts
    settings = Settings(tile.warps, tile.stages, by_tf32=product.is_tf32, has_barriers=True)
    results = product.left.axes, product.right.axes
    tiling = Tiling(operands, [{}, {}], results, tile.m, tile.n, tile.k, tile.splits, settings)
    return sequence([*packing, _in_parts(computation, product, tiling, outputs)])


def _in_parts(computation: Computation, product: Matmul, tiling: Tiling, outputs: list[Formula]) -> tirx.Stmt:
    """The kernel for the outputs. For a split-K it stores partial sums instead, and another adds those up."""
    split, splits, total = ir.Var("split", product.index), tiling.splits, total_of(product)
    if splits == 1:
        return matmul_kernel(computation, product, tiling, outputs, split)
    axes, place = outputs[0].axes, outputs[0].target.indices[0]
    size = size_of(axes, computation.index)
    partials = new_buffer("parts", size * splits, total.ty.dtype, "global")
    part = Formula(partials[split * size + place], total, axes, {}, True)
    first = matmul_kernel(computation, product, tiling, [part], split)
    whole = functools.reduce(tirx.Add, (partials[size * n + place] for n in range(splits)))
    finished = [replace(formula, value=substitute(formula.value, {total: whole})) for formula in outputs]
    last = elementwise(replace(computation, formulas=finished), any_reads=True)
    return sequence([tirx.AllocBuffer(partials), first, last])
