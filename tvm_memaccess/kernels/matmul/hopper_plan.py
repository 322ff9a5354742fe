"""Decides how each operand of a matmul reaches shared memory on sm_90a, after packing those that cannot."""

import math
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...compute.axes import merged_within
from ...compute.computation import Axes, Computation, Formula, pairs_of, size_of, unsuited
from ...compute.plans import Plan
from ...core.arch import MAX_ACCESS_BYTES
from ...core.policy import Policy
from ...ir.nodes import FP8, HALVES, constant, loads_in, nodes_in
from ...tile.parts.epilogue import Cut, cut, instructions, uncut
from ...tile.parts.fetch import Matrix, as_matrix, guarded_load
from ...tile.parts.quantised import Quantised, read_quantised
from ...tile.program import Settings
from .config import ASSUMED_BATCH, ASSUMED_SIZE
from .hopper_config import HopperConfig, MatmulTraits
from .loop import Tiling
from .match import Matmul, Operand, operand_of
from .packing import in_channel_blocks, may_pack, packed
from .results import TOTALS

_LONG, _WIDEST_TILE = 1024, 256  # An axis so long, or of whole tiles, wastes little in tiles of its own.
_PACK_FROM, _PACK_NARROW_FROM = 64, 512  # uses of each element; the second for what cp.async could fetch
_SHARED_LOAD = 0.15  # what a load for a whole row or column counts as
_L2_PARTS, _L2_PARTS_FOR_WEIGHTS = 2, 64  # An operand larger than one such part of L2 is evicted first.

Route = Matrix | Quantised | None  # None stands for cp.async.


@dataclass(frozen=True)
class HopperPlan:
    """A matmul whose `operands` are the left one and then each right one.

    Attributes:
        held: The side, 0 or 1, whose TF32 operands pass through registers, to be rounded or transposed.
        results: The outputs' two sides. They have the same sizes as the operands', but may have other axes.
        packing: The kernels that come first.
        conditions: What must hold of symbolic sizes.
    """

    product: Matmul
    operands: list[Operand]
    routes: list[Route]
    held: int | None
    outputs: list[Formula]
    results: tuple[Axes, Axes]
    parts: Cut | None
    packing: list[Plan]
    conditions: list[ir.Expr]

    def work(self, computation: Computation, m: int) -> MatmulTraits:
        batch, _, n, k = map(computation.expected, self.product.tiled_sizes)
        unpacked = next((side for side in (0, 1) if isinstance(self.routes[side], Quantised)), None)
        own = [route.arrays[0].wraps for route in self.routes if isinstance(route, Quantised)]
        wraps = tuple(math.gcd(*(each[side] for each in own)) for side in (0, 1))
        pairs = zip(self.routes[:2], self.operands, strict=False)
        left, right = (x.bits if isinstance(x, Quantised) else y.value.ty.dtype.bits for x, y in pairs)
        gathered = self.routes[0] is None, any(route is None for route in self.routes[1:])
        sizes = batch or ASSUMED_BATCH, m, n or ASSUMED_SIZE, k or ASSUMED_SIZE
        staged = self.parts.halves if self.parts else 0
        finish = instructions(self.parts.outputs if self.parts else pairs_of(self.outputs))
        sums = len(self.operands) - 1
        is_normed = any(formula.combine for formula in self.outputs)
        return MatmulTraits(
            *sizes,
            sums,
            (left, right),
            gathered,
            unpacked,
            wraps,
            self.held,
            staged,
            finish,
            self._waits(),
            is_normed,
            bool(self.product.segments),
        )

    def _waits(self) -> float | None:
        """None for a rounded result, which finishing warps always take if they can."""
        if self.parts and all(var.ty.dtype in HALVES for var in self.parts.rounded):
            return None
        sides = [set(side) for side in self.results]
        inner = {formula.target.source for formula in self.outputs}
        values = [formula.value for formula in self.outputs]
        loads = {tvm_ffi.structural_hash(x): x for x in loads_in(values) if x.source not in inner}
        used = (set(nodes_in(load.indices, ir.Var)) for load in loads.values())
        return sum(1 if all(own & side for side in sides) else _SHARED_LOAD for own in used)

    def tiling(self, computation: Computation, config: HopperConfig) -> Tiling:
        routes = []
        for number, route in enumerate(self.routes):
            is_rows = bool(number) == config.swapped
            fields: dict[str, Any] = {"route": route, "policy": self._policy(computation, config, number)}
            fields |= {"is_multicast": not is_rows, "is_unrounded": is_rows and self.held is not None}
            routes.append(fields | ({"contiguous": route.contiguous} if isinstance(route, Matrix) else {}))
        settings = Settings(4 * config.roles.groups, roles=config.roles, by_tf32=self.product.is_tf32)
        sizes = config.rows, config.columns, config.k, config.splits
        return Tiling(self.operands, routes, self.results, *sizes, settings, config.swapped)

    def _policy(self, computation: Computation, config: HopperConfig, number: int) -> Policy:
        """An operand's cache policy. One that is read once should not push other data out of L2.

        So it is evicted first if it cannot stay in L2, or is a decoder's weights for a few rows.
        """
        operand, other = self.operands[number], 0 if number else 1
        step = config.m_by_n[other] * (config.roles.cluster if bool(other) == config.swapped else 1)
        is_once = constant(tirx.ceildiv(self.product.sizes[1 + other], step)) == 1
        size = constant(size_of(self.product.batch | operand.axes | operand.k_axes, computation.index)) or 0
        parts = _L2_PARTS_FOR_WEIGHTS if number and config.swapped else _L2_PARTS
        return Policy(
            l2="evict_first" if is_once and size > computation.arch.device.l2_bytes // parts else None
        )


def plan_for_hopper(computation: Computation, products: list[Matmul], outputs: list[Formula]) -> HopperPlan:
    product = products[0]
    packing: list[Plan] = []
    operands = [product.left, *(each.right for each in products)]
    kinds = {operand.value.ty.dtype for operand in operands}
    if not (product.is_tf32 or kinds <= set(FP8) or (len(kinds) == 1 and kinds <= set(HALVES))):
        raise unsuited("wgmma does not take its types")
    if not kinds <= set(FP8) and (blocked := in_channel_blocks(computation, product, operands)):
        operands, packing = blocked
    left, right = (_outer_axes(computation, product, operand) for operand in operands[:2])
    batch = product.batch | left | right
    own = [{v: n for v, n in operand.axes.items() if v not in batch} for operand in operands]
    operands = [_merged(computation, replace(o, axes=own[i]), batch) for i, o in enumerate(operands)]
    product = replace(product, left=operands[0], right=operands[1], batch=batch)
    held = _held_side(operands, product)
    routes: list[Route] = []
    for number, operand in enumerate(operands):
        uses = constant(product.sizes[1 if number else 2]) or ASSUMED_SIZE
        route = _route(operand, product)
        dtype = operand.value.ty.dtype
        size = operand.vector * dtype.itemsize
        is_turned = dtype in FP8 and not (route.contiguous if isinstance(route, Matrix) else operand.k_major)
        if product.is_tf32 and min(number, 1) != held:
            is_turned = not _is_ready(operand, route)
        is_stuck = is_turned or (route is None and (size < 4 or not guarded_load(operand.value)))
        is_narrow = route is None and size < MAX_ACCESS_BYTES and not operand.across
        if is_stuck or (is_narrow and uses >= _PACK_NARROW_FROM and may_pack(product, operand)):
            lines = constant(size_of(operand.axes, product.index)) or ASSUMED_SIZE
            is_wasteful = uses < _PACK_FROM and dtype not in FP8 and uses * 4 < lines
            if is_wasteful or not may_pack(product, operand):
                raise unsuited("an operand must be computed as it is fetched")
            operand = replace(operand, k_major=operand.k_major or is_turned or product.is_tf32)
            operands[number], plans = packed(computation, product, operand, exact=True)
            route = _route(operands[number], product)
            packing += plans
        routes.append(route)
    if product.is_tf32:
        waiting = _waiting_sides(operands, routes)
        if waiting - {held}:
            raise unsuited("wgmma cannot read an operand as TF32")
        held = held if waiting else None
    quantised = [isinstance(route, Quantised) for route in routes]
    if any(quantised) and quantised not in ([True, False], [False, True], [False, True, True]):
        raise unsuited("its quantised operands do not go together")
    conditions = [test for route in routes if isinstance(route, Matrix) for test in route.conditions]
    if constant(product.sizes[3]) is None:
        conditions.append(product.sizes[3] > 0)
    work = [[formula.target, formula.value] for formula in outputs]
    sides = []
    for axes in own[:2]:
        work, merged = merged_within(work, axes, outputs[0].axes)
        sides.append(merged)
    extents = batch | sides[0] | sides[1]
    axes = {var: extents[var] for var in outputs[0].axes if var in extents}
    pairs = zip(outputs, work, strict=True)
    outputs = [replace(f, target=target, value=value, axes=axes) for f, (target, value) in pairs]
    results = sides[0], sides[1]
    parts = None
    if not any(formula.combine for formula in outputs):
        parts = cut(pairs_of(outputs), TOTALS) or uncut(pairs_of(outputs), TOTALS)
    return HopperPlan(product, operands, routes, held, outputs, results, parts, packing, conditions)


def _is_ready(operand: Operand, route: Route) -> bool:
    """Whether wgmma can read a float32 operand's tile. That must be K-major and rounded, as TMA rounds it."""
    return bool(route.contiguous) if isinstance(route, Matrix) else operand.k_major and operand.is_rounded


def _waiting_sides(operands: list[Operand], routes: list[Route]) -> set[int]:
    """The sides with an operand that is not ready: 0 is the left, and 1 the right."""
    return {min(i, 1) for i, pair in enumerate(zip(operands, routes, strict=True)) if not _is_ready(*pair)}


def _held_side(operands: list[Operand], product: Matmul) -> int | None:
    """Of the sides that are not ready, the one with more rows. Only one can pass through registers."""
    if not product.is_tf32:
        return None
    waiting = _waiting_sides(operands, [_route(each, product) for each in operands])
    return max(
        sorted(waiting), key=lambda side: constant(product.sizes[1 + side]) or ASSUMED_SIZE, default=None
    )


def _merged(computation: Computation, operand: Operand, batch: Axes) -> Operand:
    value, axes = merged_within(operand.value, operand.axes, batch | operand.k_axes)
    value, k_axes = merged_within(value, operand.k_axes, batch | axes)
    is_same = len(axes) + len(k_axes) == len(operand.axes) + len(operand.k_axes)
    return operand if is_same or operand.across else operand_of(computation, value, axes, k_axes)


def _outer_axes(computation: Computation, product: Matmul, operand: Operand) -> Axes:
    """The operand's outer axes, if TMA can describe it with those as a batch's, and that wastes little."""
    if len(operand.axes) == 1 or not isinstance(operand.value, ir.TensorLoad) or operand.across:
        return {}
    for count in range(len(operand.axes)):
        outer, inner = dict(list(operand.axes.items())[:count]), dict(list(operand.axes.items())[count:])
        size = constant(size_of(inner, product.index)) or 1
        if count and size < _LONG and size % _WIDEST_TILE:
            break
        part = _merged(computation, replace(operand, axes=inner), product.batch | outer)
        if as_matrix(part.value, (part.axes, part.k_axes), product.batch | outer):
            return outer
    return {}


def _route(operand: Operand, product: Matmul) -> Route:
    matrix = as_matrix(operand.value, (operand.axes, operand.k_axes), product.batch)
    return matrix or read_quantised(operand.value, operand.axes, operand.k_axes, product.batch)
