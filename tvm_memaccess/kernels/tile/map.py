"""`map_`: evaluates formulas at each element of a tile, and stores the results."""

import itertools
from collections.abc import Mapping, Sequence

from tvm import ir, tirx

from ...ir.build import sequence, unrolled, when
from ...ir.layout import Layout
from ...ir.nodes import constant
from ..computation import Formula, size_of
from .tiles import BlockThreads, Fragment, SharedTile, Window
from .vector_code import VectorCode


def map_(
    formulas: Sequence[Formula],
    window: Window,
    layout: Layout,
    threads: BlockThreads,
    box: Sequence[int] = (1, 1),
    inputs: Mapping[ir.Var, SharedTile | Fragment] = {},
) -> tirx.Stmt:
    """Each thread evaluates the formulas at the elements that `layout` gives it and that exist.

    Args:
        box: How many adjacent elements along each axis are handled together, so that accesses are vectors.
        inputs: Variables in the formulas that stand for an element of another tile. A fragment has `layout`.
    """
    code = VectorCode()
    loops = [ir.Var(name, threads.x.ty) for name in "ij"]
    first = [i * size for i, size in zip(loops, box, strict=True)]
    start = layout.own_element(threads.number, first)
    point_at = window.box(start, box, code.name)
    points = []
    for i, j in itertools.product(*map(range, box)):
        own, index = (first[0] + i, first[1] + j), (start[0] + i, start[1] + j)
        elements = {
            var: tile.load(own) if isinstance(tile, Fragment) else tile.buffer[tile.address(index)]
            for var, tile in inputs.items()
        }
        points.append({**point_at((i, j)), **elements})
    body = VectorCode().assign([(formula.target, formula.value) for formula in formulas], points)
    for condition in reversed(window.inside(start)):
        body = when(condition, body)
    counts = [_turns(window, layout, axis, size) for axis, size in enumerate(box)]
    return unrolled(loops[0], counts[0], unrolled(loops[1], counts[1], sequence([*code.stmts, body])))


def _turns(window: Window, layout: Layout, axis: int, step: int) -> int:
    """How many of a thread's boxes along the axis can exist.

    For a side much shorter than the tile, CUDA would solve the test of the others for the loop's variable,
    and then keep a fragment that it indexes in local memory.
    """
    length = constant(size_of(window.sides[axis], window.corner[axis].ty.dtype))
    owns = ((0, own) if axis else (own, 0) for own in range(0, layout.own_shape[axis], step))
    return sum(not length or layout.own_element(0, own)[axis] < length for own in owns)
