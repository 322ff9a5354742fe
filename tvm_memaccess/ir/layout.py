"""Layouts: which thread, and which of its registers, holds each element of a tile.

An index along an axis is written as digits, most significant first. Each digit is taken from the thread's
number or from the register's. TVM's `TileLayout` has the same form, but only maps elements to threads,
and a kernel needs the inverse. The methods take Python integers as well as TensorIR expressions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.arch import WARP_SIZE


class Digit(NamedTuple):
    """One digit of an index: `number // stride % extent`, of the thread's number or the register's."""

    of_thread: bool
    extent: int
    stride: int


def thread(extent: int, stride: int = 1) -> Digit:
    return Digit(True, extent, stride)


def register(extent: int, stride: int = 1) -> Digit:
    return Digit(False, extent, stride)


def _split(number: Any, digits: Sequence[Digit]) -> list[Any]:
    """The value of each digit in `number`."""
    values = []
    for digit in reversed(digits[1:]):
        values.append(number % digit.extent)
        number //= digit.extent
    return [number, *reversed(values)][: len(digits)]


@dataclass(frozen=True)
class Layout:
    """A layout: each axis's digits, and the thread count. Threads with equal digits hold the same elements.

    A thread's elements form a small tile of their own, of shape `own_shape`. An "own" index is one into that.
    """

    axes: tuple[tuple[Digit, ...], ...]
    threads: int = WARP_SIZE

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.extent for digit in axis) for axis in self.axes)

    @property
    def own_shape(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.extent for digit in digits) for digits in self._register_digits)

    @property
    def registers(self) -> int:
        return math.prod(self.own_shape)

    @property
    def _register_digits(self) -> list[list[Digit]]:
        return [[digit for digit in axis if not digit.of_thread] for axis in self.axes]

    def adjacent(self, axis: int) -> int:
        """How many consecutive elements along the axis a thread holds."""
        count = 1
        for digit in reversed(self.axes[axis]):
            if digit.of_thread and digit.extent > 1:
                break
            count *= digit.extent
        return count

    def element(self, thread: Any, register: Any) -> list[Any]:
        """The index in the tile of what a thread holds in a register."""
        return self._index(thread, lambda digit: register // digit.stride % digit.extent)

    def own_element(self, thread: Any, own: Sequence[Any]) -> list[Any]:
        """The index in the tile of a thread's element at an own index."""
        return self._index(thread, self._own_digits(own).__getitem__)

    def own_register(self, own: Sequence[Any]) -> Any:
        """The register that holds the element at an own index."""
        return sum(value * digit.stride for digit, value in self._own_digits(own).items())

    def lane_holding(self, axis: int, index: Any) -> Any:
        """The first lane of a warp that holds an element with this index along the axis."""
        pairs = zip(self.axes[axis], _split(index, self.axes[axis]), strict=True)
        return sum(value % d.extent * d.stride for d, value in pairs if d.of_thread and d.stride < WARP_SIZE)

    def _own_digits(self, own: Sequence[Any]) -> dict[Digit, Any]:
        axes = zip(self._register_digits, own, strict=True)
        return {d: value for digits, i in axes for d, value in zip(digits, _split(i, digits), strict=True)}

    def _index(self, thread: Any, of_register: Callable[[Digit], Any]) -> list[Any]:
        indices = [thread * 0] * len(self.axes)
        for axis, digits in enumerate(self.axes):
            for d in (digit for digit in digits if digit.extent > 1):
                value = thread // d.stride % d.extent if d.of_thread else of_register(d)
                indices[axis] = indices[axis] * d.extent + value
        return indices

    def along(self, axes: Sequence[int | None]) -> Layout:
        """The layout of a tile whose axes are those of this one, or None for an extent of 1."""
        kept = [[d for d in self.axes[axis] if d.extent > 1] if axis is not None else [] for axis in axes]
        strides, count = {}, 1
        for digit in sorted(
            (d for digits in kept for d in digits if not d.of_thread), key=lambda d: d.stride
        ):
            strides[digit] = register(digit.extent, count)
            count *= digit.extent
        return Layout(tuple(tuple(strides.get(d, d) for d in digits) for digits in kept), self.threads)

    def parts(self, axis: int) -> list[Digit]:
        """An axis's digits from the lowest on: each of the thread's bits, and runs of registers."""
        parts: list[Digit] = []
        for digit in (d for d in reversed(self.axes[axis]) if d.extent > 1):
            if digit.of_thread:
                parts += (thread(2, digit.stride << bit) for bit in range(digit.extent.bit_length() - 1))
            else:
                joined = parts.pop().extent if parts and not parts[-1].of_thread else 1
                parts.append(register(joined * digit.extent))
        return parts

    def is_like(self, other: Layout) -> bool:
        """Whether each thread has the same element at each own index, in whichever register."""
        return all(self.parts(axis) == other.parts(axis) for axis in range(len(self.axes)))

    @property
    def copies(self) -> list[int]:
        """The bits of a thread's number that do not change which elements it holds."""
        used = {d.stride for axis in range(len(self.axes)) for d in self.parts(axis) if d.of_thread}
        return [1 << bit for bit in range(self.threads.bit_length() - 1) if 1 << bit not in used]

    def over_threads(self, axis: int | None, count: int) -> Layout:
        """This layout `count` times along an axis, in further threads. With no axis, those hold copies."""
        return Layout(self._with(axis, thread(count, self.threads)), self.threads * count)

    def over_registers(self, axis: int, count: int) -> Layout:
        """This layout `count` times along an axis, in further registers."""
        return Layout(self._with(axis, register(count, self.registers)), self.threads)

    def _with(self, axis: int | None, outer: Digit) -> tuple[tuple[Digit, ...], ...]:
        grows = axis if outer.extent > 1 else None
        return tuple((outer, *digits) if i == grows else digits for i, digits in enumerate(self.axes))

    def covering(self, shape: Sequence[int], threads: int = WARP_SIZE, first: int = 1) -> Layout:
        """This 2-D layout repeated to fill `shape`, along axis `first` and then along the other.

        It spreads over at most `threads` threads, and then over registers. Sizes are powers of two.
        """
        layout = self
        for axis in (first, 1 - first):
            count = min(shape[axis] // layout.shape[axis], threads // layout.threads)
            layout = layout.over_threads(axis, count)
        for axis in (first, 1 - first):
            layout = layout.over_registers(axis, shape[axis] // layout.shape[axis])
        return layout


def coalesced(shape: Sequence[int], threads: int, contiguous: int, vector: int = 1) -> Layout:
    """The layout in which adjacent threads hold adjacent vectors along the `contiguous` axis."""
    return Layout(((), ()), 1).over_registers(contiguous, vector).covering(shape, threads, contiguous)


# The operands of mma.m16n8k16, from the PTX manual. A is M by K, B is N by K, and C is M by N.
MMA_A = Layout(((register(2, 2), thread(8, 4)), (register(2, 4), thread(4), register(2))))
MMA_B = Layout(((thread(8, 4),), (register(2, 2), thread(4), register(2))))
MMA_C = Layout(((register(2, 2), thread(8, 4)), (thread(4), register(2))))
# Four of those instructions, with their columns interleaved so that a lane gets 8 adjacent results.
MMA_B_X4 = Layout(((thread(4, 8), register(4, 4), thread(2, 4)), MMA_B.axes[1]))
MMA_C_X4 = Layout((MMA_C.axes[0], (thread(4), register(4, 4), register(2))))


def for_bytes(operand: Layout) -> Layout:
    """Converts an m16n8k16 operand's layout to m16n8k32's: each 16-bit element becomes two bytes along K."""
    doubled = [
        tuple(d if d.of_thread else d._replace(stride=2 * d.stride) for d in axis) for axis in operand.axes
    ]
    return Layout((doubled[0], (*doubled[1], register(2))), operand.threads)


def for_words(operand: Layout) -> Layout:
    """Converts an m16n8k16 operand's layout to m16n8k8's: each pair along K becomes one float32."""
    halved = [
        tuple(d if d.of_thread else d._replace(stride=d.stride // 2) for d in axis) for axis in operand.axes
    ]
    return Layout((halved[0], halved[1][:-1]), operand.threads)
