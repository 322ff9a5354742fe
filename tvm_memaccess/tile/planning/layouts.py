"""Infers which thread holds each element of each tile.

Products fix the layouts of their sums. Those spread to the tiles that are computed from them, and then to
those that they are computed from. What is left starts from its largest access to global memory.
"""

import math
from collections.abc import Mapping, Sequence

from tvm import ir

from ...core.arch import WARP_SIZE
from ...ir.layout import Layout
from ..program import Access, Along, Dot, Fold, Merge, Op, Part, Reduce, Store, axes_of, reads_in, shape_of

Layouts = dict[Op | ir.Var, Layout]  # of each tile, and of each operation that has no result of its own shape

_LEAST_RUN = 8  # adjacent elements that a warp should access at once


def key_of(op: Op) -> Op | ir.Var:
    return op if isinstance(op, Reduce | Merge | Store) else op.result


def register_reads(op: Op) -> list[ir.TensorLoad]:
    """What the operation reads in its own layout."""
    return reads_in(op.args[2] if isinstance(op, Dot) else op.args)


def reduced(layout: Layout, axis: int) -> Layout:
    return layout.along([None if i == axis else i for i in range(2)])


def _stated(ops: Sequence[Op]) -> Layouts:
    """The layouts that spreads state. A fold's results have a column for each thread along the row."""
    layouts: Layouts = {}
    for op in ops:
        if isinstance(op, Access) and (spread := op.placed.spread):
            rows, columns = spread.layout.axes
            own = Layout((rows, tuple(x for x in columns if x.of_thread)), spread.layout.threads).along(
                (0, 1)
            )
            layouts[key_of(op)] = own if isinstance(op, Fold) else spread.layout
    return layouts


def infer(ops: Sequence[Op], fixed: Layouts, wishes: Mapping[ir.Var, Layout], threads: int) -> Layouts:
    """The layouts for the operations that work in registers. `wishes` apply where nothing else decides."""
    layouts = fixed | _stated(ops)
    makers = {op.result: op for op in ops}
    while open_ops := [op for op in ops if key_of(op) not in layouts]:
        if _forward(ops, layouts) or _backward(ops, layouts, makers):
            continue
        if wished := next((op for op in open_ops if key_of(op) in wishes), None):
            layouts[key_of(wished)] = wishes[key_of(wished)]
        else:
            op = max(
                open_ops,
                key=lambda op: (math.prod(op.shape), op.placed.vector if isinstance(op, Access) else 0),
            )
            layouts[key_of(op)] = _coalesced(op, ops, threads)
    _forward(ops, layouts)
    return layouts


def _forward(ops: Sequence[Op], layouts: Layouts) -> bool:
    before = len(layouts)
    for op in ops:
        for load in register_reads(op):
            if key_of(op) in layouts or load.source not in layouts:
                continue
            axes = axes_of(load)
            layout = layouts[load.source].along([axes.index(i) if i in axes else None for i in range(2)])
            if isinstance(op, Part):  # It may lack an axis of the first result.
                layout = layout.along([i if n > 1 else None for i, n in enumerate(op.shape)])
            if layout.shape == op.shape and _suits(op, layout):
                layouts[key_of(op)] = layout
        if isinstance(op, Reduce | Merge) and op in layouts:
            layouts.setdefault(op.result, reduced(layouts[op], op.axis if isinstance(op, Reduce) else 1))
    return len(layouts) > before


def _backward(ops: Sequence[Op], layouts: Layouts, makers: dict[ir.Var, Op]) -> bool:
    before = len(layouts)
    for op in (op for op in reversed(ops) if key_of(op) in layouts):
        for load in register_reads(op):
            maker = makers.get(load.source)
            layout = layouts[key_of(op)].along(axes_of(load))
            if (
                maker
                and not isinstance(maker, Reduce | Merge | Part)
                and layout.shape == shape_of(load.source)
                and _suits(maker, layout)
            ):
                layouts.setdefault(load.source, layout)
    return len(layouts) > before


def _suits(op: Op, layout: Layout) -> bool:
    """Whether an access to global memory in that layout is coalesced. Otherwise a conversion is cheaper."""
    if not isinstance(op, Access) or 1 in op.shape or op.placed.spread:
        return True
    run = 1
    for part in layout.parts(op.placed.contiguous):
        if part.of_thread and part.stride >= WARP_SIZE:
            break
        run *= part.extent
    return run >= min(_LEAST_RUN, op.shape[op.placed.contiguous])


def _coalesced(op: Op, ops: Sequence[Op], threads: int) -> Layout:
    """Adjacent threads get adjacent vectors. A line that is reduced or scanned gets few warps."""
    shape = op.shape
    axis, vector = (
        (op.placed.contiguous, op.placed.vector) if isinstance(op, Access) else (int(shape[1] > 1), 1)
    )
    vector = min(vector, max(math.prod(shape) // threads, 1))
    along = min(shape[axis] // vector, threads)
    if any(isinstance(other, Along) and (other.shape, other.axis) == (shape, axis) for other in ops):
        along = min(along, max(threads // shape[1 - axis], WARP_SIZE))
    line = Layout(((), ()), 1).over_registers(axis, vector).over_threads(axis, along)
    layout = line.over_threads(1 - axis, min(shape[1 - axis], threads // along))
    for each in axis, 1 - axis:
        layout = layout.over_registers(each, shape[each] // layout.shape[each])
    return layout.over_threads(None, threads // layout.threads)
