"""Matmuls, and what can be written as one, with the element-wise work that follows them."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...core.arch import Feature
from ...core.choices import MMA_TILES
from ...core.decisions import Refusal
from ...ir.build import first_of, new_buffer, sequence, substitute
from ...ir.nodes import constant
from ..computation import Computation, Formula, size_of, unsuited
from ..elementwise import elementwise
from .config import TileConfig, choose_tiles, for_each_m
from .hopper import HopperMatmul
from .hopper_config import HopperConfig, choose
from .hopper_plan import HopperPlan, plan_for_hopper
from .match import FP8, Matmul, read_matmul
from .mma import mma_kernel
from .packing import packed
from .results import TOTALS, sums_and_outputs, total_of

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
    kernels = first_of([(test, _by_wgmma(computation, plan, config)) for test, config in configs])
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
            operand = replace(operand, k_major=operand.k_major or product.is_integer)
            operands[side], stmts = packed(computation, product, operand)
            packing += stmts
    split = ir.Var("split", product.index) if tile.splits > 1 else tirx.const(0, product.index)
    write = functools.partial(mma_kernel, product, operands, tile, split=split)
    return sequence([*packing, _in_parts(computation, outputs, total_of(product), split, tile.splits, write)])


def _by_wgmma(computation: Computation, plan: HopperPlan, config: HopperConfig) -> tirx.Stmt:
    split = ir.Var("split", computation.index)

    def write(outputs: list[Formula]) -> tirx.Stmt:
        return HopperMatmul(computation, plan, config, outputs, split).kernel()

    return _in_parts(computation, plan.outputs, TOTALS[0], split, config.splits, write)


def _in_parts(
    computation: Computation,
    outputs: list[Formula],
    total: ir.Var,
    split: ir.Expr,
    splits: int,
    write: Callable[[list[Formula]], tirx.Stmt],
) -> tirx.Stmt:
    """The kernel for the outputs. For a split-K it stores partial sums instead, and another adds those up."""
    if splits == 1:
        return write(outputs)
    axes, place = outputs[0].axes, outputs[0].target.indices[0]
    size = size_of(axes, computation.index)
    partials = new_buffer("parts", size * splits, total.ty.dtype, "global")
    first = write([Formula(partials[split * size + place], total, axes, {}, True)])
    whole = functools.reduce(tirx.Add, (partials[size * n + place] for n in range(splits)))
    finished = [replace(formula, value=substitute(formula.value, {total: whole})) for formula in outputs]
    last = elementwise(replace(computation, formulas=finished), any_reads=True)
    return sequence([tirx.AllocBuffer(partials), first, last])
