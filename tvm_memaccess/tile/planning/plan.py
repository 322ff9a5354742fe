"""Chooses a walk's warps, the unit for each product, the route of each factor, and the layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, tirx

from ...compute.computation import unsuited
from ...core.arch import WARP_SIZE, WARPGROUP, Arch, Feature
from ...ir.nodes import BYTES, FP8, HALVES
from ..parts.panels import WGMMA_ROWS
from ..program import (
    Along,
    Dot,
    Load,
    Loop,
    Op,
    Scalars,
    Store,
    Walk,
    axes_of,
    every,
    is_read,
    mistake,
    of_kind,
    reads_in,
    with_values,
)
from ..units.fma import Fma
from ..units.mma import IntegerMma, Mma, Tf32Mma
from ..units.warps import WarpUnit
from ..units.wgmma import Wgmma
from .layouts import Layouts, infer, register_reads

_USUAL_ELEMENTS, _MANY_ELEMENTS, _MOST_ELEMENTS = 16, 64, 1024  # of a tile, in one thread
_USUAL_WARPS, _MOST_TOTALS = 8, 128


@dataclass
class Factor:
    """One operand of a product.

    Attributes:
        element: Its read, with lines that run along K.
        load: Its load, if that goes straight to shared memory.
        is_held: It comes straight from registers.
    """

    element: ir.TensorLoad
    dtype: str
    load: Load | None
    is_held: bool = False

    @property
    def is_turned(self) -> bool:
        return axes_of(self.element) == [1, 0]

    @property
    def k_major(self) -> bool:
        contiguous = self.load.placed.contiguous if self.load else 1
        return contiguous != self.is_turned


@dataclass
class Plan:
    """`group` stands for a thread's warpgroup, if the products use wgmma."""

    walk: Walk
    arch: Arch
    threads: int
    group: ir.Var | None
    factors: dict[Dot, list[Factor]]
    units: dict[Dot, Any] = field(default_factory=dict)
    layouts: Layouts = field(default_factory=dict)

    def is_fetched(self, load: Load) -> bool:
        return any(factor.load is load for pair in self.factors.values() for factor in pair)

    @staticmethod
    def fills_with_zeros(load: Load) -> bool:
        return is_free(load) and _is_zero(load.args[1])

    def is_product_loop(self, loop: Loop) -> bool:
        """Whether all that the loop does is to fetch factors and add their products to totals."""
        dots = [op for op in loop.body if isinstance(op, Dot)]
        loads = {factor.load for dot in dots for factor in self.factors[dot]}
        are_sums = all(is_read(dot.args[2]) and dot.args[2].source.same_as(dot.result) for dot in dots)
        return bool(dots) and are_sums and set(loop.body) == {*dots, *loads}

    @property
    def product_loop(self) -> Loop | None:
        """The loop that has all of the walk's products, if it does nothing else."""
        loops = (op for op in self.walk.body if isinstance(op, Loop) and self.is_product_loop(op))
        return next((loop for loop in loops if set(loop.body) >= set(self.factors)), None)


def as_outputs(store: Store, totals: dict[ir.Var, ir.Var]) -> list[tuple[ir.Expr, ir.Expr]]:
    """The store's targets and values, in which each of those variables stands for its tile."""
    return [
        (target, with_values(value, {tile: var for var, tile in totals.items()}))
        for target, value in store.pairs
    ]


def is_free(load: Load) -> bool:
    """Whether any thread may make the load at any time."""
    return not load.sources and not load.is_ordered


def plan_walk(walk: Walk, arch: Arch, by_wgmma: bool) -> Plan:
    """Raises Refusal if wgmma cannot take the products."""
    makers = {op.result: op for op in every(walk.body)}
    factors = {dot: [_factor(x, makers) for x in dot.args[:2]] for dot in of_kind(walk.body, Dot)}
    plan = Plan(walk, arch, 0, ir.Var("group", "int32") if by_wgmma else None, factors)
    ops = [op for op in every(walk.body) if not isinstance(op, Loop | Scalars)]
    is_chained = bool(of_kind(ops, Along)) or any(not x.load for pair in factors.values() for x in pair)
    warps = walk.settings.warps or _usual_warps(ops, by_wgmma, is_chained)
    plan.threads = walk.settings.threads or WARP_SIZE * (
        math.prod(warps) if isinstance(warps, tuple) else warps
    )
    for op in ops:
        if walk.steps and math.prod(op.shape) > _MOST_ELEMENTS * plan.threads:
            raise mistake(
                op.line,
                f"a tile of {op.shape} is too large for {plan.threads} threads. Loop over smaller ones",
            )
    wishes = {}
    for dot, (a, _) in factors.items():
        unit = _wgmma(plan, dot) if by_wgmma else _warp_unit(plan, dot, warps, is_chained)
        plan.units[dot] = unit
        plan.layouts.setdefault(dot.result, unit.total)
        if unit.held and not a.load and not a.is_turned:
            wishes[a.element.source] = unit.held
    in_registers = {load.source for op in ops for load in register_reads(op)}
    own = [
        op
        for op in ops
        if not (isinstance(op, Load) and plan.is_fetched(op) and op.result not in in_registers)
    ]
    plan.layouts = infer(own, plan.layouts, wishes, plan.threads)
    for dot, (a, _) in factors.items():
        unit = plan.units[dot]
        a.is_held = (
            not a.load
            and bool(unit.held)
            and plan.layouts[a.element.source].along(axes_of(a.element)).is_like(unit.held)
        )
        if a.is_held and isinstance(unit, WarpUnit):
            unit.with_held_rows()
    return plan


def _factor(value: ir.Expr, makers: dict[ir.Var, Op]) -> Factor:
    (element,) = reads_in(value)
    load = makers[element.source]
    is_direct = is_read(value) and isinstance(load, Load) and Plan.fills_with_zeros(load)
    return Factor(element, str(value.ty.dtype), load if is_direct and isinstance(load, Load) else None)


def _is_zero(value: ir.Expr) -> bool:
    value = value.value if isinstance(value, tirx.Cast) else value
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and str(value.value) in ("0", "0.0")


def starts_at_zero(dot: Dot) -> bool:
    return _is_zero(dot.args[2])


def _usual_warps(ops: Sequence[Op], by_wgmma: bool, is_chained: bool) -> int:
    if not (dots := of_kind(ops, Dot)):
        most = max(math.prod(op.shape) for op in ops) // WARP_SIZE
        return max(min(most // _USUAL_ELEMENTS, _USUAL_WARPS), min(most // _MANY_ELEMENTS, WARP_SIZE), 1)
    rows = min(dot.shape[0] for dot in dots)
    if by_wgmma:
        return 4 * max(min(rows // WGMMA_ROWS, 2), 1)
    elements = sum(math.prod(dot.shape) for dot in dots) // WARP_SIZE
    most = _MOST_TOTALS // 2 if is_chained or dots[0].args[0].ty.dtype.bits > 16 else _MOST_TOTALS
    return _USUAL_WARPS if elements > 4 * most else 4


def _warp_unit(plan: Plan, dot: Dot, warps: int | tuple[int, int], is_chained: bool) -> WarpUnit:
    a, b = plan.factors[dot]
    settings = plan.walk.settings
    k_major = a.k_major, b.k_major
    kind: type[WarpUnit] = Fma
    if a.dtype in FP8:  # It is widened on its way to shared memory.
        a.dtype = b.dtype = "float16"
    if plan.arch.has(Feature.MMA) and not settings.by_fma:
        if a.dtype in BYTES:
            kind, k_major = IntegerMma, (True, True)
        elif a.dtype in HALVES:
            kind = Mma
        elif a.dtype == "float32" and settings.by_tf32:
            kind = Tf32Mma
    return kind((*dot.shape, dot.depth), k_major, warps, is_chained)


def _wgmma(plan: Plan, dot: Dot) -> Wgmma:
    a, b = plan.factors[dot]
    groups = plan.threads // WARPGROUP
    if not groups or dot.shape[0] % (groups * WGMMA_ROWS):
        raise unsuited(
            f"the product at {dot.line} does not give each 4 warps a multiple of {WGMMA_ROWS} rows"
        )
    if b.dtype not in HALVES:
        is_tf32 = b.dtype == "float32" and plan.walk.settings.by_tf32
        if not is_tf32 and b.dtype not in FP8:
            raise unsuited(f"wgmma does not take the {b.dtype} at {dot.line}")
        if not plan.product_loop or not b.k_major or not (is_tf32 or a.k_major):
            raise unsuited(
                f"wgmma takes the {b.dtype} at {dot.line} only along K, in a loop that does nothing else"
            )
    return Wgmma((*dot.shape, dot.depth), (a.k_major, b.k_major), groups, plan.group)
