"""Reads an operand of wgmma as quantised weights, and finds the arrays of it that TMA can fetch.

One array has the numbers, side by side along K or along the rows. All others are much smaller. TMA fetches
those that have an element for every 8 or more steps along K, as the scales of groups do. Threads load from
the rest by themselves: the scales of whole rows, a list of shifts, a table of values.
"""

import math
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import ir, tirx

from ...compute.axes import decided
from ...compute.computation import Axes, analyzer_over, size_of
from ...compute.packed import (
    WORD_BYTES,
    Packing,
    Weight,
    always_loads,
    holds_numbers,
    read_number,
    read_packing,
)
from ...core.arch import MAX_ACCESS_BYTES
from ...ir.arithmetic import checked_index, function_of
from ...ir.build import mapped, substitute
from ...ir.nodes import HALVES, constant, loads_in, nodes_in
from .fetch import Matrix, as_matrix

STEPS = 8  # along K, of which each lane of a quad has two
_MOST_ARRAYS = 4
_LEAST_SIDE = 64  # of a tile


@dataclass(frozen=True)
class Packed:
    """An array with one element for `group` steps along K and `height` rows. `var` stands for its `load`.

    Attributes:
        matrix: None if TMA cannot fetch it.
        wraps: For the rows and for K, a length after which the same elements come again, or 0. A tile
            must divide it.
    """

    var: ir.Var
    load: ir.TensorLoad
    matrix: Matrix | None
    group: int
    height: int = 1
    wraps: tuple[int, ...] = (0, 0)

    @property
    def bits(self) -> float:
        """For each weight."""
        return int(self.var.ty.dtype.bits) / (self.group * self.height)


@dataclass(frozen=True)
class Quantised:
    """An operand's value, in terms of its axes and its arrays' variables. The first array has the numbers.

    Attributes:
        k: The axis along K, which counts `period` steps.
        weight: If the value has a number. That is a `Packing` if its place depends on K alone.
        lowest: For any other `weight`, a uint32 whose lowest bits are the number.
    """

    value: ir.Expr
    k: ir.Var
    arrays: list[Packed]
    weight: Weight | None = None
    lowest: ir.Expr | None = None

    @property
    def period(self) -> int:
        return self.weight.period if isinstance(self.weight, Packing) else 1

    @property
    def bits(self) -> int:
        """About how many a weight takes."""
        return max(int(self.arrays[0].bits), 4)


@dataclass(frozen=True)
class _Space:
    """An operand's rows, the length of its K, and the axes of its batch."""

    axes: Axes
    depth: ir.Expr
    batch: Axes


def read_quantised(operand: ir.Expr, axes: Axes, k_axes: Axes, batch: Axes) -> Quantised | None:
    if len(k_axes) != 1 or operand.ty.dtype not in HALVES:
        return None
    ((k, depth),) = k_axes.items()
    if (constant(depth) or 1) % 64 or not any(holds_numbers(load.source) for load in loads_in(operand)):
        return None
    space, known = _Space(axes, depth, batch), batch | axes | k_axes
    packing = read_packing(operand, k, known)
    found: Quantised | None
    if packing and (words := _words_of(packing, space)).matrix:
        found = _with_other_arrays(Quantised(packing.value, packing.run, [words], packing), space)
    else:
        found = _one_by_one(decided(operand, known), k, space)
    return found if found and _has_only_small_loads(found, space) else None


def _words_of(packing: Packing, space: _Space) -> Packed:
    first, run = packing.first, packing.run
    group = packing.period * first.ty.dtype.itemsize // (packing.words * WORD_BYTES)
    load = (
        first if group == packing.period else first.source[substitute(first.indices[0], {run: run * 0}) + run]
    )
    matrix = as_matrix(load, (space.axes, {run: space.depth // group}), space.batch)
    return Packed(ir.Var(load.source.name, load.ty), first, matrix, group)


def _one_by_one(value: ir.Expr, k: ir.Var, space: _Space) -> Quantised | None:
    """For numbers that lie in any other way. Each weight then has its own load from the tile."""
    arrays = dict.fromkeys(load.source for load in loads_in(value) if holds_numbers(load.source))
    found = (_as_numbers(value, array, k, space) for array in arrays)
    if not (first := max(filter(None, found), key=lambda each: each.bits, default=None)):
        return None
    value = mapped(value, (ir.TensorLoad, lambda x: first.var if x.source.same_as(first.load.source) else x))
    operand = _with_other_arrays(Quantised(value, k, [first]), space)
    if number := read_number(operand.value, first.var):
        weight = _unchecked(number[0])
        return replace(operand, value=weight.value, weight=weight, lowest=number[1])
    return operand


def _as_numbers(value: ir.Expr, array: ir.Var, k: ir.Var, space: _Space) -> Packed | None:
    """The array, if each weight takes one element of it, and every tile of it has whole lines."""
    first, *others = _distinct_loads(value, array)
    if others:
        found = _in_parts(value, array, 1 + len(others), k, space)
    else:
        found = _in_groups(first, k, 1, space) if always_loads(value, first) else None
    if not found or not found.matrix or found.bits > 8:
        return None
    least = 8 if found.matrix.contiguous else MAX_ACCESS_BYTES // array.dtype.itemsize
    return found if found.height * least <= _LEAST_SIDE else None


def _distinct_loads(value: ir.Expr, array: ir.Var) -> list[ir.TensorLoad]:
    found: list[ir.TensorLoad] = []
    for load in loads_in(value):
        if load.source.same_as(array) and not any(tvm_ffi.structural_equal(load, other) for other in found):
            found.append(load)
    return found


def _in_parts(value: ir.Expr, array: ir.Var, count: int, k: ir.Var, space: _Space) -> Packed | None:
    """For a matrix whose parts each take other bits of the same elements, as in `cat([q & 15, q >> 4])`."""
    sides = space.axes | {k: space.depth}
    for side, (axis, extent) in enumerate(sides.items() if len(sides) == 2 else ()):
        if (constant(extent) or 1) % (count * _LEAST_SIDE):
            continue
        within = sides | {axis: extent // count}
        starts = range(0, int(extent), length := int(extent) // count)
        parts = [decided(substitute(value, {axis: axis + start}), space.batch | within) for start in starts]
        loads = _distinct_loads(parts, array)
        if len(loads) == 1 and all(always_loads(part, loads[0]) for part in parts):
            rows = {var: within[var] for var in space.axes}
            found = _in_groups(loads[0], k, 1, _Space(rows, within[k], space.batch))
            if found and found.group < STEPS:
                return replace(found, wraps=(0, length) if side else (length, 0))
    return None


def _with_other_arrays(operand: Quantised, space: _Space) -> Quantised:
    """Puts a variable in the place of each load that is the same for 8 steps along K."""
    arrays = list(operand.arrays)
    indices = {x.source for load in loads_in(operand.value) for x in loads_in(load.indices)}

    def swap(load: ir.TensorLoad) -> ir.Expr:
        if same := next((x for x in arrays if tvm_ffi.structural_equal(load, x.load)), None):
            return same.var
        is_plain = always_loads(operand.value, load) and arrays[0].var not in set(nodes_in(load, ir.Var))
        array = _in_groups(load, operand.k, operand.period, space) if is_plain else None
        if not array or array.group < STEPS:
            return load
        is_fetched = sum(bool(x.matrix) for x in arrays) < _MOST_ARRAYS and load.source not in indices
        arrays.append(array if is_fetched else replace(array, matrix=None))
        return array.var

    return replace(operand, value=mapped(operand.value, (ir.TensorLoad, swap)), arrays=arrays)


def _is_within(index: ir.Expr, length: ir.Expr, weight: Weight) -> bool:
    """Whether it is, for any number."""
    ranges = analyzer_over({weight.number: tirx.const(1 << weight.bits)})
    is_counted = not weight.is_signed and weight.number.ty.dtype == "int32"
    return is_counted and bool(ranges.can_prove(tirx.And(index >= 0, index < length)))


def _unchecked(weight: Weight) -> Weight:
    """Without the checks of indices into a table that has an element for each number."""

    def bare(call: ir.Call) -> ir.Expr:
        is_idle = function_of(call) is checked_index and _is_within(call.args[0], call.args[1], weight)
        return call.args[0] if is_idle else call

    return replace(weight, value=mapped(weight.value, (ir.Call, bare)))


def _has_only_small_loads(operand: Quantised, space: _Space) -> bool:
    """Whether threads can make the loads that TMA does not.

    A table must have an element for every number, since a tile has numbers past the array's end too. No
    index may need a check, whose call would make each wgmma wait for the last.
    """
    weight = operand.weight
    rows = constant(size_of(space.batch | space.axes, str(space.depth.ty.dtype))) or math.inf
    work = [operand.value, *([] if operand.lowest is None else [operand.lowest])]
    calls = nodes_in([*work, *(array.load for array in operand.arrays)], ir.Call)
    if any(function_of(call) is checked_index for call in calls):
        return False
    for load in loads_in(work):
        size, used = load.source.shape[0], set(nodes_in(load, ir.Var))
        if not constant(size) or int(size) * STEPS > rows * int(space.depth) or operand.arrays[0].var in used:
            return False
        if weight and weight.number in used and not _is_within(load.indices[0], size, weight):
            return False
    return True


def _in_groups(load: ir.TensorLoad, k: ir.Var, period: int, space: _Space) -> Packed | None:
    axes, depth = space.axes, space.depth
    var = ir.Var(load.source.name, load.ty)
    if loads_in(load.indices):
        return None
    if k not in set(nodes_in(load, ir.Var)):
        return Packed(var, load, None, int(depth))
    if not (grouped := _coarser(load, k)):
        return None
    coarse, part, group = grouped
    group *= period
    rows, height = axes, 1
    if len(axes) == 1 and load.ty.dtype.itemsize <= WORD_BYTES and (grouped := _coarser(coarse, *axes)):
        coarse, row, height = grouped
        rows = {row: tirx.ceildiv(*axes.values(), height)}
    matrix = None if int(depth) % group else as_matrix(coarse, (rows, {part: depth // group}), space.batch)
    return Packed(var, load, matrix if matrix and not matrix.conditions else None, group, height)


def _coarser(load: ir.TensorLoad, axis: ir.Var) -> tuple[ir.TensorLoad, ir.Var, int] | None:
    """The load over a new axis, if it has one element for a power of two of steps along the old one."""
    part = ir.Var("group", axis.ty)
    divisors = {constant(n.b) or 0 for n in nodes_in(load, tirx.FloorDiv) if n.a.same_as(axis)}
    if not divisors:
        return substitute(load, {axis: part}), part, 1
    coarse = mapped(load, (tirx.FloorDiv, lambda n: part if n.a.same_as(axis) else n))
    steps = divisors.pop()
    is_whole = not divisors and steps.bit_count() == 1 and axis not in set(nodes_in(coarse, ir.Var))
    return (coarse, part, steps) if is_whole else None
