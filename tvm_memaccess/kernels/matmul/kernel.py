"""Matmuls, and what can be written as one, with the element-wise work that follows them."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import Computation, Formula, ravel, size_of, unsuited
from ...compute.plans import Plan, allocating, in_sequence
from ...core.arch import Feature
from ...core.choices import MMA_TILES
from ...core.decisions import Refusal
from ...ir.build import first_of, new_buffer, substitute
from ...ir.nodes import FP8, constant
from ...tile.program import Settings
from ..elementwise import elementwise
from .config import TileConfig, choose_tiles, for_each_m
from .cost import cost_of_product
from .hopper_config import choose
from .hopper_plan import plan_for_hopper
from .loop import Tiling, matmul_kernel
from .match import Matmul, read_matmul
from .norms import has_a_norm, sum_and_norm
from .packing import packed
from .results import sums_and_outputs, total_of
from .segments import Slots

_LEAST_RESULTS, _LEAST_K = 256, 16

Finish = Callable[[Callable[[ir.Expr], ir.Expr]], Plan]  # takes the sum at each row-major position


def read_products(computation: Computation) -> tuple[list[Matmul], list[Formula]]:
    """One matmul, or a gated pair with one left operand, and the outputs."""
    if not computation.arch.has(Feature.CP_ASYNC):
        raise unsuited("the target has no cp.async")
    if is_normed := has_a_norm(computation):
        total, outputs = sum_and_norm(computation)
        sums = [total]
    else:
        sums, outputs = sums_and_outputs(computation)
    first, *others = products = [read_matmul(computation, formula) for formula in sums]
    _, m, n, k = (constant(size) or math.inf for size in first.sizes)
    if m * n < _LEAST_RESULTS or k < _LEAST_K:
        raise unsuited("its matrices are tiny")
    if first.segments and is_normed:
        raise unsuited("a norm follows its segments")
    for other in others:
        sides = (
            [x.left.value, x.segments and x.segments.end, *map(list, (x.right.axes, x.left.k_axes, x.batch))]
            for x in (first, other)
        )
        if not computation.may_use_wgmma or not tvm_ffi.structural_equal(*sides):
            raise unsuited("its two matmuls are no gated pair, or the target is not sm_90a")
    return products, outputs


def matmul(computation: Computation) -> Plan:
    return matmul_with(computation, None)


def matmul_with(computation: Computation, finish: Finish | None) -> Plan:
    """With a `finish`, K must be split, and that takes the place of the kernel that adds up the parts."""
    products, outputs = read_products(computation)
    product = products[0]
    choice = computation.choice

    def with_mma() -> Plan:
        has_more = products[1:] or any(formula.combine for formula in outputs)
        if has_more or product.left.value.ty.dtype in FP8 or constant(product.sizes[1]) == 1:
            raise unsuited("only wgmma takes it, and cannot here")
        tiles = choose_tiles(computation, product)
        return _chosen(
            computation, [(test, _by_mma(computation, product, x, outputs, finish)) for test, x in tiles]
        )

    if not computation.may_use_wgmma or choice.tile in range(MMA_TILES) or choice.stages == 1:
        return with_mma()
    try:
        plan = plan_for_hopper(computation, products, outputs)
        m = plan.product.tiled_sizes[1]
        configs = for_each_m(m, computation, lambda c, rows: choose(c, plan.work(c, rows), c.choice))
    except Refusal:
        return with_mma()
    arms = []
    for test, config in configs:
        tiling = plan.tiling(computation, config)
        arms.append((test, _in_parts(computation, plan.product, tiling, plan.outputs, config.nanos, finish)))
    kernels = in_sequence([*plan.packing, _chosen(computation, arms)])
    if not plan.conditions:
        return kernels
    is_fp8 = product.left.value.ty.dtype in FP8
    fallback = matmul_with(replace(computation, may_use_rings=False), finish) if is_fp8 else with_mma()
    return _chosen(computation, [(tirx.all(*plan.conditions), kernels), (True, fallback)])


def _chosen(computation: Computation, arms: list[tuple[ir.Expr | bool, Plan]]) -> Plan:
    """Runs the first plan whose condition on the sizes holds."""
    return Plan(computation.usual_arm(arms).costs, lambda: first_of([(x, plan.write()) for x, plan in arms]))


def _by_mma(
    computation: Computation, product: Matmul, tile: TileConfig, outputs: list[Formula], finish: Finish | None
) -> Plan:
    operands = [product.left, product.right]
    packing = []
    for side, operand in enumerate(operands):
        if tile.packs[side]:
            k_major = product.on_tensor_cores and (operand.k_major or product.is_integer)
            operand = replace(operand, k_major=k_major)
            operands[side], plans = packed(computation, product, operand)
            packing += plans
    settings = Settings(tile.warps, tile.stages, by_tf32=product.is_tf32, has_barriers=True)
    results = product.left.axes, product.right.axes
    tiling = Tiling(operands, [{}, {}], results, tile.m, tile.n, tile.k, tile.splits, settings)
    return in_sequence([*packing, _in_parts(computation, product, tiling, outputs, tile.nanos, finish)])


def _in_parts(
    computation: Computation,
    product: Matmul,
    tiling: Tiling,
    outputs: list[Formula],
    nanos: float,
    finish: Finish | None,
) -> Plan:
    """The kernel for the outputs. For a split-K it stores partial sums instead, and another adds those up."""
    split, splits, total = ir.Var("split", product.index), tiling.splits, total_of(product)

    def storing(formulas: list[Formula]) -> Plan:
        cost = cost_of_product(computation, product, tiling, formulas, nanos)
        slots = Slots(product.segments, tiling.height) if product.segments else None
        kernel = Plan((cost,), lambda: matmul_kernel(computation, product, tiling, formulas, split, slots))
        return in_sequence([slots.plan(), kernel]) if slots else kernel

    if splits == 1:
        if finish:
            raise unsuited("its K is not split")
        return storing(outputs)
    axes = outputs[0].axes
    size = size_of(axes, computation.index)
    place = outputs[0].target.indices[0] if finish else ravel(axes, computation.index)
    partials = new_buffer("parts", size * splits, total.ty.dtype, "global")
    first = storing([Formula(partials[split * size + place], total, axes, {}, True)])

    def whole(position: ir.Expr) -> ir.Expr:
        return functools.reduce(tirx.Add, (partials[size * n + position] for n in range(splits)))

    if finish:
        return in_sequence([allocating(partials), first, finish(whole)])
    finished = [
        replace(formula, value=substitute(formula.value, {total: whole(place)})) for formula in outputs
    ]
    last = elementwise(replace(computation, formulas=finished), any_reads=True)
    return in_sequence([allocating(partials), first, last])
