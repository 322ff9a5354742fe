"""Infers the roles of an author's kernel on sm_90a, or says why wgmma cannot take it."""

import math
from dataclasses import replace

from tvm import ir

from ...compute.computation import unsuited
from ...core.arch import WARPGROUP
from ...core.decisions import Refusal
from ...ir.nodes import FP8, constant
from ..parts.epilogue import cut, instructions
from ..parts.fetch import Matrix
from ..program import AXES, Access, Dot, Load, Loop, Store, axes_of, of_kind, reads_in
from .conditions import uses
from .plan import Plan, as_outputs
from .roles import SHORT_K, TF32_REGISTERS, ProductLoop, Roles, for_any_work, for_products, stage_bytes
from .tasks import depends, tiled_axes

_LEAST_COPY_BYTES = 4  # that cp.async takes
_ASSUMED_TRIPS = 64  # for a symbolic number


def infer_roles(plan: Plan, is_wide: bool) -> tuple[Roles, int]:
    """The roles, and the axis along which a cluster's blocks lie. With int64 indices, it `is_wide`."""
    walk = plan.walk
    for op in of_kind(walk.body, Access):
        if op.is_ordered:
            raise unsuited(f"the access at {op.line} needs a barrier of the whole block")
    loads = [op for op in of_kind(walk.body, Load) if plan.is_fetched(op)]
    gathered = [op for op in loads if not op.placed.route]
    for op in gathered:
        if op.placed.vector * op.result.dtype.itemsize < _LEAST_COPY_BYTES:
            raise unsuited(
                f"the rows that {op.line} loads do not start at multiples of {_LEAST_COPY_BYTES} bytes"
            )
    for a, b in plan.factors.values():
        if b.dtype == "float32":
            assert a.load and b.load
            if b.load in gathered or len(plan.factors) > 1:
                raise unsuited(f"TMA cannot round what {b.load.line} loads to TF32")
            if a.is_turned and not (a.k_major and a.load.placed.route):
                raise unsuited(f"wgmma cannot transpose the TF32 that {a.load.line} loads")
            a.load.place = replace(a.load.placed, is_unrounded=not (a.k_major and a.load.placed.route))
    loop, groups = plan.product_loop, plan.threads // WARPGROUP
    for each in of_kind(walk.body, Loop):
        if (
            plan.is_product_loop(each)
            and len(
                {(dot.shape[0], dot.depth, dot.args[1].ty.dtype in FP8) for dot in of_kind(each.body, Dot)}
            )
            > 1
        ):
            raise unsuited(f"the products of the loop at {each.line} differ in their rows or their depth")
        if plan.is_product_loop(each) and walk.settings.stages == 1:
            raise unsuited("a loop of products by wgmma needs two stages")
    if loop:
        try:
            return _for_a_loop(plan, loop, loads, groups)
        except Refusal:
            pass
    return for_any_work(groups, not gathered and not is_wide), 0


def _for_a_loop(plan: Plan, loop: Loop, loads: list[Load], groups: int) -> tuple[Roles, int]:
    walk, dots = plan.walk, list(plan.factors)
    rows, columns = dots[0].shape
    trips = constant(loop.args[0]) or _ASSUMED_TRIPS
    dtype = dots[0].args[1].ty.dtype
    staged, finish = _finishing(plan)
    shared = {pair[1].load for pair in plan.factors.values()} - {
        pair[0].load for pair in plan.factors.values()
    }
    along = next((axis for axis in tiled_axes(walk) if _may_share(plan, loop, shared, axis)), None)
    others = [op for op in walk.body if op is not loop and (isinstance(op, Loop) or op.sources)]
    if not all(isinstance(op, Store) for op in others) and not staged:
        raise unsuited("it does more than store its products")
    work = ProductLoop(
        rows=rows,
        columns=columns,
        groups=groups,
        trips=trips,
        totals=sum(math.prod(dot.shape) for dot in dots) // plan.threads * (2 if dtype in FP8 else 1),
        registers=TF32_REGISTERS if dtype == "float32" else 0,
        stage=stage_bytes(math.prod(op.shape) * dtype.itemsize for op in loads),
        staged=staged,
        finish=finish,
        is_gathered=not all(op.placed.route for op in loads),
        may_share=along is not None,
    )
    is_short = trips * dots[0].depth <= SHORT_K and work.totals <= 64 and finish > trips
    roles = for_products(plan.arch, work, 8 if is_short else 4)
    for load in shared if roles.cluster > 1 else ():
        assert load
        load.place = replace(load.placed, is_multicast=True)
    return replace(roles, stages=walk.settings.stages or roles.stages), along or 0


def _may_share(plan: Plan, loop: Loop, loads: set[Load | None], axis: int) -> bool:
    """Whether neighbours along the axis make those loads alike, so that each can fetch half."""
    walk = plan.walk
    if not loads or (constant(walk.args[axis]) or 1) % 2 or depends(walk, loop.args, walk.vars[axis]):
        return False
    for load in loads:
        assert load
        window = load.placed.window
        if not isinstance(load.placed.route, Matrix) or depends(
            walk, [*window.corner, *window.fixed.values()], walk.vars[axis]
        ):
            return False
    return True


def _finishing(plan: Plan) -> tuple[int, int]:
    """How many values of each result warps of their own can take over, and their instructions for each."""
    store, *others = of_kind(plan.walk.body, Store)
    totals = {ir.Var("total", dot.result.dtype): dot.result for dot in plan.factors}
    is_direct = all(x.source in set(totals.values()) and axes_of(x) == [0, 1] for x in reads_in(store.args))
    if (
        others
        or not is_direct
        or store not in plan.walk.body
        or store.how != "store"
        or constant(store.args[2]) != 1
    ):
        return 0, 0
    outputs = as_outputs(store, totals)
    parts = (
        None if uses(outputs, *AXES) or len({dot.shape for dot in plan.factors}) > 1 else cut(outputs, totals)
    )
    return (parts.halves, instructions(parts.outputs)) if parts else (0, 0)
