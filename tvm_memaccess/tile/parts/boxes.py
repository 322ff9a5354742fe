"""Loads and stores between registers and global memory, a few adjacent elements at a time."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tvm import ir, tirx

from ...compute.computation import size_of
from ...compute.reducers import assign
from ...compute.vector_code import Point, VectorCode
from ...ir import ops
from ...ir.build import in_register, new_buffer, ramp, sequence, substitute, unrolled, when
from ...ir.layout import Layout
from ...ir.nodes import constant, unnarrowed
from .across import from_partner, is_first_copy
from .tiles import BlockThreads, Coordinates, Fragment, Window

Input = Callable[[Coordinates, Coordinates], ir.Expr]  # a value, given an own index and an index in the tile
Write = Callable[[list[Point], list[Coordinates], list[ir.Expr]], tirx.Stmt]

QUAD_COLUMNS = 8  # that four lanes of an accumulator have together, two each


@dataclass(frozen=True)
class Boxes:
    """Each thread visits the elements of a window that `layout` gives it.

    Attributes:
        box: How many adjacent elements along each axis are handled together, so that accesses are vectors.
        inputs: Variables that stand for an element of another tile.
        guard: A further condition for an element to exist. It holds for whole boxes.
    """

    window: Window
    layout: Layout
    threads: BlockThreads
    box: Sequence[int] = (1, 1)
    inputs: Mapping[ir.Var, Input] = field(default_factory=dict)
    guard: ir.Expr | None = None

    def _point(self, axes: Point, own: Coordinates, index: Coordinates) -> Point:
        return {**axes, **{var: value(own, index) for var, value in self.inputs.items()}}

    def _exists(self, index: Coordinates, point: Point) -> list[ir.Expr]:
        return self.window.inside(index) + ([] if self.guard is None else [substitute(self.guard, point)])

    def _each(self, write: Write, counts: Sequence[int]) -> tirx.Stmt:
        """`write` gets a box's points, their own indices, and the conditions under which they exist."""
        code = VectorCode()
        loops = [ir.Var(name, self.threads.x.ty) for name in "ij"]
        first = [i * size for i, size in zip(loops, self.box, strict=True)]
        start = self.layout.own_element(self.threads.number, first)
        point_at = self.window.box(start, self.box, code.name)
        points = []
        owns: list[Coordinates] = []
        for i, j in itertools.product(*map(range, self.box)):
            owns.append([first[0] + i, first[1] + j])
            points.append(self._point(point_at((i, j)), owns[-1], (start[0] + i, start[1] + j)))
        body = sequence([*code.stmts, write(points, owns, self._exists(start, points[0]))])
        return unrolled(loops[0], counts[0], unrolled(loops[1], counts[1], body))

    def _once(self, write: Callable[[list[Point]], tirx.Stmt]) -> tirx.Stmt:
        """Each element that exists is written by one of the threads that hold it."""

        def guarded(points: list[Point], _: list[Coordinates], conditions: list[ir.Expr]) -> tirx.Stmt:
            body = write(points)
            for condition in reversed(conditions):
                body = when(condition, body)
            return body

        counts = [_turns(self.window, self.layout, axis, size) for axis, size in enumerate(self.box)]
        return when(is_first_copy(self.layout, self.threads.number), self._each(guarded, counts))

    def store(self, pairs: Sequence[Sequence[ir.Expr]]) -> tirx.Stmt:
        """`target = value`, for each such pair."""
        return self._once(lambda points: VectorCode().assign(pairs, points))

    def add(self, target: ir.TensorLoad, value: ir.Expr, as_vector: bool) -> tirx.Stmt:
        def adding(points: list[Point]) -> tirx.Stmt:
            dtype = str(target.ty.dtype)
            terms = new_buffer("terms", len(points), dtype)
            stmts = [tirx.AllocBuffer(terms)]
            stmts += (assign(terms[i], substitute(value, point)) for i, point in enumerate(points))
            width = len(points) if as_vector else 1
            for i in range(0, len(points), width):
                pointer = tirx.address_of(substitute(target, points[i]))
                stmts.append(ops.statement(ops.SCATTER, pointer, terms[ramp(i, width)], "add", dtype))
            return sequence(stmts)

        return self._once(adding)

    def load(self, result: Fragment, element: ir.TensorLoad, other: ir.Expr) -> tirx.Stmt:
        """Only the load itself stands under a condition, so that no later load waits for it."""

        def loading(points: list[Point], owns: list[Coordinates], conditions: list[ir.Expr]) -> tirx.Stmt:
            count = len(points)
            held = new_buffer("loaded", count, element.ty.dtype)
            vector = element.source[ramp(substitute(element.indices[0], points[0]), count)]
            stmts = [tirx.AllocBuffer(held)]
            if conditions:
                stmts += (assign(held[i], substitute(other, points[i])) for i in range(count))
            load = tirx.BufferStore(held, vector, [ramp(0, count)])
            stmts.append(when(tirx.all(*conditions) if conditions else True, load))
            return sequence([*stmts, *(assign(result.load(own), held[i]) for i, own in enumerate(owns))])

        return self._each(
            loading, [n // size for n, size in zip(self.layout.own_shape, self.box, strict=True)]
        )

    def store_by_quads(self, target: ir.TensorLoad, value: ir.Expr) -> tirx.Stmt:
        """Stores 16-bit floats from an accumulator. Four lanes exchange pairs, so that each has 16 bytes."""
        r = ir.Var("r", "int32")
        thread = self.threads.number.astype("int32")
        words = new_buffer(f"{target.source.name}_words", target.source.shape[0] // 2, "uint32", "global")
        is_first = is_first_copy(self.layout, thread)  # All lanes must take part in the exchange.
        wide = unnarrowed(value)

        def at(own: Coordinates) -> ir.Expr:
            return substitute(wide, self._point({}, own, self.layout.own_element(thread, own)))

        def stored(held: ir.Expr, own: Coordinates, holder: ir.Expr) -> tirx.Stmt:
            count = held.ty.dtype.lanes
            index = self.layout.own_element(holder, own)
            wide = [i.astype(first.ty.dtype) for i, first in zip(index, self.window.corner, strict=True)]
            point = self._point(self.window.box(wide, (1, 2 * count))((0, 0)), own, index)
            store = tirx.BufferStore(words, held, [ramp(substitute(target.indices[0], point) // 2, count)])
            conditions = self._exists(wide, point)
            return when(is_first, when(tirx.all(*conditions) if conditions else True, store))

        stmts: list[tirx.Stmt] = [tirx.DeclBuffer(words, data=target.source.data)]
        total = self.layout.own_shape[1] // 2
        for first in range(0, total, 4):
            held = new_buffer("pairs", 4, "uint32")
            stmts.append(tirx.AllocBuffer(held))
            own_pairs = range(min(total - first, 4))
            for i in own_pairs:
                pair = (at((r, 2 * (first + i) + e)) for e in (0, 1))
                stmts.append(assign(held[i], ops.call(ops.PAIR, *pair, str(target.ty.dtype))))
            if len(own_pairs) == 4:
                stmts += _transposed(held, thread)
                stmts.append(stored(held[ramp(0, 4)], (r, 2 * (first + thread % 4)), thread // 4 * 4))
            else:
                stmts += (stored(held[i], (r, 2 * (first + i)), thread) for i in own_pairs)
        return unrolled(r, self.layout.own_shape[0], sequence(stmts))


def _transposed(held: ir.Var, thread: ir.Expr) -> list[tirx.Stmt]:
    """Four lanes exchange their four registers."""
    stmts: list[tirx.Stmt] = []
    for bit, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
        is_upper = (thread // bit % 2).equal(1)
        a, b = held[low], held[low + bit]
        got = in_register("got", from_partner(tirx.Select(is_upper, a, b), bit), stmts)
        stmts += [assign(a, tirx.Select(is_upper, got, a)), assign(b, tirx.Select(is_upper, b, got))]
    return stmts


def _turns(window: Window, layout: Layout, axis: int, step: int) -> int:
    """How many of a thread's boxes along the axis can exist.

    For a side much shorter than the tile, CUDA would solve the test of the others for the loop's variable,
    and then keep a fragment that it indexes in local memory.
    """
    length = constant(size_of(window.sides[axis], window.corner[axis].ty.dtype))
    owns = ((0, own) if axis else (own, 0) for own in range(0, layout.own_shape[axis], step))
    return sum(not length or layout.own_element(0, own)[axis] < length for own in owns)
