"""The three places of a two-dimensional tile: global memory, shared memory and registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvm import ir, tirx

from ...compute.computation import Axes, size_of, unravel
from ...compute.vector_code import Point, below
from ...ir.build import new_buffer, ramp, sequence, unrolled, zero
from ...ir.layout import Layout

Coordinates = Sequence[ir.Expr | int]  # one for each axis of a tile


class BlockThreads(NamedTuple):
    """A block's threads: `threadIdx.x` and its extent, and `threadIdx.y` if the block has one."""

    x: ir.Var
    extent: int
    y: ir.Expr | int = 0

    @property
    def number(self) -> ir.Expr:
        return self.y * self.extent + self.x


@dataclass(frozen=True)
class Window:
    """The part of a computation's axes that one tile covers.

    Attributes:
        sides: For each axis of the tile, the axes of the computation that it runs over, flattened.
        corner: Where the tile starts along each side.
        steps: The windows end at a multiple of this along each side. They overhang a side of another length.
        fixed: The value of every other axis.
        ends: For a side that data ends early, where it does. Its corner may then be anywhere before that.
    """

    sides: Sequence[Axes]
    corner: Sequence[ir.Expr]
    steps: Sequence[int]
    fixed: Point
    ends: Sequence[ir.Expr | None] = (None, None)

    def turned(self) -> Window:
        return Window(self.sides[::-1], self.corner[::-1], self.steps[::-1], self.fixed, self.ends[::-1])

    def end(self, side: int) -> ir.Expr:
        own = self.ends[side]
        return size_of(self.sides[side], self.corner[side].ty.dtype) if own is None else own

    def is_below(self, side: int, place: ir.Expr) -> ir.Expr | bool:
        own = self.ends[side]
        return below(place, self.end(side), self.steps[side]) if own is None else place < own

    def inside(self, index: Coordinates) -> list[ir.Expr]:
        """The conditions under which the tile's element exists. A side that cannot overhang needs none."""
        conditions = (self.is_below(n, self.corner[n] + i) for n, i in enumerate(index))
        return [condition for condition in conditions if condition is not True]

    def clamped(self, index: Coordinates) -> Point:
        """The axes' values at an element, or at the nearest one that exists."""
        point = dict(self.fixed)
        for side, (axes, first, i) in enumerate(zip(self.sides, self.corner, index, strict=True)):
            is_inside = self.is_below(side, i) is True
            point |= unravel(first + i if is_inside else tirx.min(first + i, self.end(side) - 1), axes)
        return point

    def box(
        self, index: Coordinates, shape: Sequence[int], name: Callable[..., ir.Expr] = lambda _, x: x
    ) -> Callable[[Coordinates], Point]:
        """A function from an offset in the aligned box of `shape` at `index` to the axes' values there.

        The box must divide each side's last axis. Its elements then share one division, and differ by
        constants, which is what lets their accesses become vectors. `name` may bind a value to a variable.
        """
        start = dict(self.fixed)
        lasts = [list(axes)[-1] for axes in self.sides]
        for axes, last, first, i, width in zip(self.sides, lasts, self.corner, index, shape, strict=True):
            at = unravel(name(last.name, (first + i) // width), axes | {last: axes[last] // width})
            start |= {var: name(var.name, value) for var, value in at.items()}
        return lambda offset: (
            start | {v: start[v] * n + i for v, n, i in zip(lasts, shape, offset, strict=True)}
        )


@dataclass(frozen=True)
class SharedTile:
    """A tile in shared memory, stored as lines along its `contiguous` axis, `stride` elements apart.

    Attributes:
        swizzled_for: The layout that `ldmatrix` reads it into. The 16-byte chunks of each line are then
            permuted by XOR, so that the eight lines of one 8x8 matrix are in different banks.
            That takes lines of at least 64 bytes.
        corner: The element that index (0, 0) means.
    """

    buffer: ir.Var
    shape: Sequence[int]
    contiguous: int
    stride: int
    swizzled_for: Layout | None = None
    corner: Coordinates = (0, 0)

    def address(self, index: Coordinates) -> ir.Expr:
        offset, line = (self.corner[axis] + index[axis] for axis in (self.contiguous, 1 - self.contiguous))
        if self.swizzled_for:
            row = self.swizzled_for.lane_holding(0, line) // 4 if self.contiguous else line % 8
            each = 16 // self.buffer.dtype.itemsize
            offset = (offset // each ^ row // (8 // min(self.stride // each, 8))) * each + offset % each
        return line * self.stride + offset

    def starting_at(self, *corner: ir.Expr | int) -> SharedTile:
        return replace(self, corner=corner)


def shared_tile(
    name: str, dtype: Any, shape: Sequence[int], contiguous: int, padding: int = 0, scope: str = "shared"
) -> SharedTile:
    stride = shape[contiguous] + padding
    buffer = new_buffer(name, shape[1 - contiguous] * stride, dtype, scope)
    return SharedTile(buffer, shape, contiguous, stride)


@dataclass(frozen=True)
class Fragment:
    """A tile in registers. Its buffer may hold several stages of it, of which this value means one."""

    buffer: ir.Var
    layout: Layout
    stage: ir.Expr | int = 0

    def __getitem__(self, stage: ir.Expr | int) -> Fragment:
        return replace(self, stage=stage)

    def registers(self, first: ir.Expr | int, count: int = 1) -> ir.Expr:
        """The index in the buffer of `count` registers."""
        return ramp(tirx.const(0) + (self.stage * self.layout.registers + first), count)

    def load(self, own: Coordinates, count: int = 1) -> ir.TensorLoad:
        """`count` registers, from the one that holds the thread's element at an own index."""
        return tirx.BufferLoad(self.buffer, [self.registers(self.layout.own_register(own), count)])

    def allocate(self, start: ir.Expr | None = None) -> tirx.Stmt:
        """Allocates the buffer, and fills every stage with `start`, or else with zeros."""
        return sequence([tirx.AllocBuffer(self.buffer), self.cleared(start)])

    def cleared(self, start: ir.Expr | None = None) -> tirx.Stmt:
        i = ir.Var("i", "int32")
        value = zero(self.buffer.dtype) if start is None else start
        return unrolled(i, int(self.buffer.shape[0]), tirx.BufferStore(self.buffer, value, [i]))


def fragment(name: str, dtype: Any, layout: Layout, stages: int = 1) -> Fragment:
    return Fragment(new_buffer(name, stages * layout.registers, dtype), layout)
