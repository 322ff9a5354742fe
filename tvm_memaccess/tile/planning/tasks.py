"""Numbers an author's tasks, in an order that keeps shared data in L2 and ends with short tasks."""

from dataclasses import replace

from tvm import ir, tirx

from ...compute.computation import size_of, unravel
from ...compute.vector_code import VectorCode
from ...ir.build import without_variables
from ...ir.nodes import constant, loads_in, nodes_in
from ..parts.walk import BAND_ROWS, SHARED_IN_L2, clamped_index, in_bands, segment_of
from ..program import Dot, Load, Loop, Op, Scalars, Walk, of_kind
from .conditions import uses, widened
from .places import FlatArrays

_ASSUMED_SIZE = 4096  # for a symbolic one
_MOST_TRIPS = 1 << 30


def tiled_axes(walk: Walk) -> list[int]:
    """The axes of a product's rows and columns, if the walk cuts just two into tiles."""
    axes = [axis for axis, step in enumerate(walk.steps) if step > 1]
    return axes if len(axes) == 2 and walk.cuts is None and of_kind(walk.body, Dot) else []


def depends(walk: Walk, exprs: object, var: ir.Var) -> bool:
    scalars = walk.scalars
    return any(uses(without_variables(each, scalars), var) for each in nodes_in(exprs, ir.Var))


def number_tasks(walk: Walk, arrays: FlatArrays, cluster: int = 1, shared_along: int = 0) -> None:
    """In a cluster, the blocks are neighbours along the axis `shared_along`."""
    index = arrays.index
    code = VectorCode()
    number, rank = ir.Var("number", index), ir.Var("rank", index)
    axes = {
        var: tirx.max(widened(n, index), 0)
        for var, n in zip(walk.vars[: len(walk.steps)], walk.args, strict=False)
    }
    loops = of_kind(walk.body, Loop)
    uneven = [var for var in axes if depends(walk, [loop.args for loop in loops], var)]
    tiled = [walk.vars[axis] for axis in tiled_axes(walk)]
    at: dict[ir.Var, ir.Expr] = {}
    goes_on: ir.Expr | bool = True

    def spread(flat: ir.Expr, over: dict[ir.Var, ir.Expr]) -> dict[ir.Var, ir.Expr]:
        return {var: code.held(var.name, i) for var, i in unravel(flat, over).items()}

    if walk.cuts is not None:
        own, segment, first, end = walk.vars[0], *walk.vars[-3:]
        segments, size = widened(walk.args[-3], index), widened(walk.args[-1], index) - 1
        offsets, rows = arrays.views[walk.cuts], walk.steps[0]

        def start(each: ir.Expr) -> ir.Expr:
            return tirx.max(tirx.min(offsets[each].astype("int64"), size), 0).astype(index)

        axes[own] = tirx.Select(segments > 0, size // rows + segments, size * 0)
        at = spread(number, axes)
        at[segment], at[own] = segment_of(start, segments, at[own], rows, code)
        at[first] = clamped_index(size + 1, "first", start(at[segment]), code)
        at[end] = clamped_index(size + 1, "end", start(at[segment] + 1), code)
        goes_on = tirx.And(
            at[first] + at[own] * rows < at[end],
            start(at[segment]) // rows + at[segment] <= unravel(number, axes)[own],
        )
    elif tiled and (cluster > 1 or not uneven):
        down, across = tiled[::-1] if walk.vars[shared_along].same_as(tiled[1]) and cluster > 1 else tiled
        axes[down] //= cluster
        flat = ir.Var("tile", index)
        at = spread(
            number, {v: n for v, n in axes.items() if v not in set(tiled)} | {flat: axes[down] * axes[across]}
        )
        height = max(BAND_ROWS // cluster // walk.steps[[v.same_as(down) for v in axes].index(True)], 1)
        row, at[across] = in_bands(at.pop(flat), axes[down], axes[across], height, code)
        at[down] = row * cluster + rank if cluster > 1 else row
    elif uneven:
        last = uneven[-1]
        others = {var: n for var, n in axes.items() if not var.same_as(last)}
        count = size_of(others, index)
        row, place = in_bands(number, count, axes[last], _sharing(loops, count), code)
        at = spread(row, others) | {last: axes[last] - 1 - place}
        walk.settings = replace(walk.settings, alternates=True)
    else:
        at = spread(number, axes)
    code.stmts += (tirx.Bind(var, at[var].astype(var.ty.dtype)) for var in walk.vars)
    walk.body = [Scalars(args=[], stmts=code.stmts, goes_on=goes_on), *_with_named_ends(walk.body, arrays)]
    walk.vars, walk.args, walk.steps = [number, rank], [size_of(axes, index)], ()


def _sharing(loops: list[Loop], count: ir.Expr) -> int:
    """Of `count` sets of tasks, how many can run together with the arrays of their loops in L2."""
    loads = {op.array: op for loop in loops for op in of_kind(loop.body, Load)}
    if (sets := constant(count)) and all(constant(array.shape[0]) for array in loads):
        each = sum(int(array.shape[0]) * array.dtype.itemsize for array in loads) // sets
    else:
        each = sum(_ASSUMED_SIZE * op.shape[1] * op.array.dtype.itemsize for op in loads.values())
    return max(SHARED_IN_L2 // max(each, 1), 1)


def _with_named_ends(ops: list[Op], arrays: FlatArrays) -> list[Op]:
    """Gives each loop's number of trips a variable, unless the host knows it."""
    named: list[Op] = []
    for op in ops:
        if isinstance(op, Loop):
            op.body = _with_named_ends(op.body, arrays)
            if set(arrays.params).issuperset(nodes_in(op.args, ir.Var)) and not loads_in(op.args):
                op.args = [tirx.max(op.args[0], 0)]
            else:
                code = VectorCode()
                op.args = [clamped_index(_MOST_TRIPS, "trips", op.args[0], code)]
                named.append(Scalars(args=[], stmts=code.stmts))
        named.append(op)
    return named
