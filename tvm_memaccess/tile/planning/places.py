"""Gives each of an author's loads and stores its `Place`: a window, vectors, and any route by TMA."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ...compute.axes import stride_of
from ...compute.computation import divisor, is_awkward, widest
from ...ir.build import mapped, substitute
from ...ir.nodes import constant, joined_by, nodes_in
from ...ir.rings import TENSOR_ALIGNMENT
from ..parts.fetch import as_matrix
from ..parts.tiles import Window
from ..program import (
    AXES,
    Access,
    Dot,
    Load,
    Map,
    Place,
    Scalars,
    Store,
    Walk,
    axes_of,
    every,
    is_read,
    of_kind,
    reads_in,
    with_values,
)
from .conditions import margin, simplified, uses, widened
from .indices import Ranges
from .inlining import carried_in, guarded, is_small, written_by
from .proof import accesses, analyzer_for, sizes_in

_MOST_INT32 = 1 << 30  # elements, which leaves room for a tile's overhang


class FlatArrays:
    """A function's arrays as flat views, and the type that their indices fit in."""

    def __init__(self, params: Sequence[ir.Var]) -> None:
        arrays = list(filter(tirx.is_buffer_var, params))
        sizes = [
            math.prod((n.astype("int64") for n in x.shape), start=tirx.const(1, "int64")) for x in arrays
        ]
        is_small = all(constant(size) is not None and int(size) < _MOST_INT32 for size in sizes)
        self.index = "int32" if is_small else "int64"
        self.params = [*params, *nodes_in(sizes, ir.Var)]
        self.views = {
            x: tirx.decl_buffer((size.astype(self.index),), x.dtype, x.name, data_alignment=x.data_alignment)
            for x, size in zip(arrays, sizes, strict=True)
        }

    def element(
        self, array: ir.Var, indices: Sequence[ir.Expr], sizes: dict[ir.Var, ir.Expr]
    ) -> ir.TensorLoad:
        """`sizes` says more about some symbolic ones."""
        flat = tirx.const(0, self.index)
        for index, size in zip(indices, array.shape, strict=True):
            flat = flat * widened(substitute(size, sizes), self.index) + widened(index, self.index)
        return self.views[array][flat]


class Placer:
    def __init__(self, walk: Walk, arrays: FlatArrays, sizes: dict[ir.Var, ir.Expr]) -> None:
        self.walk, self.arrays, self.sizes = walk, arrays, sizes
        self.index = arrays.index
        self.symbols = sizes_in(walk)

    def place_all(self) -> None:
        walk = self.walk
        factors = {load.source for dot in of_kind(walk.body, Dot) for load in filter(is_read, dot.args[:2])}
        spelled = self._from_memory()
        for op, loops in list(accesses(walk.body)):
            if op.result in factors:  # Other warps, or an earlier trip, may have to find its indices.
                op.args = list(with_values(op.args, spelled))
            self._place(op, dict(zip(walk.vars, walk.args, strict=True)) | loops)
        for each in every(walk.body):
            each.args = list(self._flat(each.args))
            if isinstance(each, Scalars):
                each.stmts = list(self._flat(each.stmts))

    def _from_memory(self) -> dict[ir.Var, ir.Expr]:
        """The value of each tile that is a short function of arrays which the walk only reads."""
        values: dict[ir.Var, ir.Expr] = {}
        written, carried = written_by(self.walk), carried_in(self.walk.body)
        for op in every(self.walk.body):
            if op.result not in carried and (
                isinstance(op, Map) or (isinstance(op, Load) and op.array not in written)
            ):
                value = with_values(guarded(op) if isinstance(op, Load) else op.args[0], values)
                if not reads_in(value) and (isinstance(op, Load) or is_small(op.args[0])):
                    values[op.result] = value
        return values

    def _flat(self, node: Any) -> Any:
        def flat(load: ir.TensorLoad) -> ir.Expr:
            is_whole = load.source in self.arrays.views
            return self.arrays.element(load.source, load.indices, self.sizes) if is_whole else load

        return mapped(node, (ir.TensorLoad, flat))

    def _place(self, op: Access, ranges: Ranges) -> None:
        sides = [ir.Var(name, self.index) for name in ("row", "column")]
        extents = [tirx.const(n, self.index) for n in op.shape]
        analyzer = analyzer_for(ranges | dict(zip(sides, extents, strict=True)), self.symbols)
        values = dict(zip(AXES, sides, strict=True))

        def holds(test: ir.Expr) -> bool:
            return not is_awkward(test) and bool(
                analyzer.can_prove(test, tvm.sym.ProofStrength.SYMBOLIC_BOUND)
            )

        axes, doubts = [], []
        for axis in self._flat([list(axis) for axis in op.ranges]):
            dtype = "int64" if "int64" in (self.index, *(str(x.ty.dtype) for x in axis)) else "int32"
            index, low, high = (widened(x, dtype, values) for x in axis)
            low, high = (x if reads_in(x) else simplified(x, analyzer) for x in (low, high))
            axes.append([widened(x, self.index) for x in (index, low, high)])
            doubts.append([None if holds(test) else test for test in (index >= low, index < high)])
        element = self.arrays.element(op.array, [index for index, _, _ in axes], self.sizes)
        tests = [test for pair in doubts for test in pair if test is not None]
        stated = [] if constant(op.args[2]) == 1 else joined_by(tirx.And, op.args[2])
        margins = [_margin(test, values) for test in tests + stated]
        contiguous, vector = _vectors(op, element, sides, margins)
        box = self._box(op, axes, doubts, sides, ranges)
        if stated and isinstance(op, Load):  # A copy to shared memory knows only the window's axes.
            at = {axis: var.astype("int32") for axis, var in values.items()}
            box, stated = None, [test if reads_in(test) else substitute(test, at) for test in stated]
        if box:
            element, window = box
            vector = math.gcd(vector, divisor(window.corner[contiguous]))
            tests = []
        else:
            window = Window(
                [{var: n} for var, n in zip(sides, extents, strict=True)],
                [n * 0 for n in extents],
                (1, 1),
                {},
            )
        op.place = Place(window, contiguous, vector)
        op.args = [element, op.args[1], tirx.all(*tests, *stated) if tests or stated else tirx.const(True)]
        if box and isinstance(op, Load):
            matrix = as_matrix(element, window.sides, dict(window.fixed))
            on_host = matrix and set(self.arrays.params).issuperset(nodes_in(list(matrix.sizes), ir.Var))
            is_aligned = (
                divisor(window.corner[contiguous]) * element.ty.dtype.itemsize % TENSOR_ALIGNMENT == 0
            )
            if (
                matrix
                and on_host
                and is_aligned
                and not matrix.conditions
                and matrix.contiguous == contiguous
            ):
                op.place = replace(op.place, route=matrix)

    def _box(
        self,
        op: Access,
        axes: list[list[ir.Expr]],
        doubts: list[list[Any]],
        sides: list[ir.Var],
        ranges: Ranges,
    ) -> tuple[ir.TensorLoad, Window] | None:
        """The access as a box that may overhang only the far ends of its sides, if it is one."""
        zero = tirx.const(0, self.index)
        found = {var: (zero + 1, zero, 1) for var, n in zip(sides, op.shape, strict=True) if n == 1}
        indices, fixed = [], {}
        for (index, low, high), (before, beyond) in zip(axes, doubts, strict=True):
            own = [var for var in sides if uses(index, var)]
            is_narrowed = getattr(beyond, "a", zero).ty.dtype != self.index
            if reads_in([index, low, high]) or before is not None or own[1:] or is_narrowed:
                return None
            first = low if own else index
            if constant(first) is None:
                fixed[first := ir.Var("first", self.index)] = low if own else index
            indices.append(first + own[0] if own else first)
            if not own and beyond is None:
                continue
            size = simplified(high - low)
            if (
                not own
                or own[0] in found
                or stride_of(index, own[0]) != 1
                or not _is_never_empty(size, ranges)
            ):
                return None
            corner = simplified(substitute(index, {own[0]: zero}) - low)
            found[own[0]] = size, corner, 1 if beyond is None else (constant(size) or 1) + 1
        if len(found) < len(sides):
            return None
        sizes, corner, steps = zip(*(found[var] for var in sides), strict=True)
        window = Window([{var: n} for var, n in zip(sides, sizes, strict=True)], corner, steps, fixed)
        element = self.arrays.element(op.array, indices, self.sizes)
        return (element, window) if _keeps_alignment(element, window) else None


def _keeps_alignment(element: ir.TensorLoad, window: Window) -> bool:
    """Whether no view starts at a symbolic place along the last axis, whose alignment a box would hide."""
    return all(stride_of(element.indices[0], var) != 1 for var in window.fixed)


def _is_never_empty(size: ir.Expr, ranges: Ranges) -> bool:
    """Whether the size is positive wherever the walk and its loops do anything."""
    if (known := constant(size)) is not None:
        return known > 0
    symbols = nodes_in(size, ir.Var)
    if (
        len(symbols) != 1
        or nodes_in(size, tirx.Add, tirx.Sub, tirx.Min, tirx.FloorMod)
        or constant(simplified(substitute(size, {symbols[0]: symbols[0] * 0 + 16}))) != 16
    ):
        return False
    empty = {symbols[0]: symbols[0] * 0}
    return any(
        tvm.sym.Analyzer().can_prove(substitute(end, empty) <= 0)
        for end in ranges.values()
        if not is_awkward(end)
    )


def _margin(test: ir.Expr, values: dict[ir.Var, ir.Expr]) -> tuple[ir.Expr, ir.Expr | None]:
    own = margin(test)
    return test, None if own is None else widened(own, str(next(iter(values.values())).ty.dtype), values)


def _vectors(
    op: Access, element: ir.TensorLoad, sides: list[ir.Var], margins: list[tuple[ir.Expr, Any]]
) -> tuple[int, int]:
    """The axis along which elements are adjacent, and how many form an aligned vector within bounds."""
    flat = element.indices[0]
    for axis in (1, 0):
        var = sides[axis]
        if op.shape[axis] == 1 or uses(flat, AXES[axis]) or stride_of(flat, var) != 1:
            continue
        count = 1 if element.ty.dtype == "bool" else min(widest(element.source), op.shape[axis])
        multiples = [flat]
        for test, own in margins:
            if uses(test, var, AXES[axis]):
                direction = None if own is None or uses(own, AXES[axis]) else stride_of(own, var)
                multiples.append(own if direction == 1 else own + 1 if direction == -1 else var * 0 + 1)
        for each in multiples:
            count = math.gcd(count, divisor(simplified(substitute(each, {var: var * 0}))))
        return axis, count
    return int(op.shape[1] > 1), 1


def with_loads_in_stores(walk: Walk) -> None:
    """A store takes over each load that only it reads and that has its own edges, such as a bias's."""
    readers = [tile for op in every(walk.body) for tile in op.sources]
    loads = {op.result: op for op in walk.body if isinstance(op, Load) and not op.is_ordered}
    for store in (op for op in walk.body if isinstance(op, Store) and op.how == "store"):
        own = store.placed.window
        for element in reads_in(store.args[1]):
            load = loads.get(element.source)
            if (
                load not in walk.body
                or load.sources
                or constant(load.args[2]) != 1
                or readers.count(load.result) > 1
            ):
                continue
            window = load.placed.window
            point = dict(window.fixed)
            for side, axis in enumerate(axes_of(element)):
                ((var, size),) = window.sides[side].items()
                if axis is None:
                    point[var] = window.corner[side]
                elif tvm_ffi.structural_equal(
                    [size, window.corner[side]], [*own.sides[axis].values(), own.corner[axis]]
                ):
                    (point[var],) = own.sides[axis]
            if all(var in point for side in window.sides for var in side):
                store.args[1] = with_values(store.args[1], {load.result: substitute(load.args[0], point)})
                walk.body.remove(load)
