"""Transposes.

Where rows are whole vectors, each thread turns a small square in its registers, so that both sides move
16 bytes at a time with no barrier and no bank to conflict in. Other shapes go through a padded shared tile.
"""

from __future__ import annotations

import itertools
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..ir.build import launch, new_buffer, sequence, sync_block, when
from ..ir.nodes import constant
from .computation import Axes, Computation, Stage, advances, size_of, unravel, unsuited
from .elementwise import aligned_outputs
from .tile.vector_code import Patch, Point, below, certain_loads

_THREADS = 256
_SIDE = 16  # squares along each side of a block's tile
_RUN = 8  # adjacent squares that a warp loads
_MAX_LANES = 8
_BANK_BYTES = 4
_TILE_BYTES = 24 << 10  # Padding may add half as much again.


def transpose(computation: Computation) -> tirx.Stmt:
    stages = aligned_outputs(computation.stages)
    axes = stages[0].axes
    *outer, written = axes
    crossing = [
        (load, var)
        for load in certain_loads([stage.value for stage in stages])
        for var in outer
        if advances(load, var, 1) and not advances(load, written, 0) and not advances(load, written, 1)
    ]
    if len({var for _, var in crossing}) != 1:
        raise unsuited("it reads along the axis that it writes, or along several others")
    load, read = crossing[0]
    lanes = min(computation.widest(load.source), computation.widest(stages[0].target.source), _MAX_LANES)
    lengths = [constant(axes[var]) for var in (read, written)]
    each_sm = (constant(size_of(axes, computation.index)) or 1 << 40) // computation.arch.device.sm_count
    whole = lanes > 1 and all(length and length % lanes == 0 and length >= 4 * lanes for length in lengths)
    if whole and each_sm >= (_SIDE * lanes) ** 2:
        return _in_registers(stages, computation.index, read, written, lanes)
    loads = [load for load, _ in crossing]
    loads = [load for i, load in enumerate(loads) if _position(load, loads) == i]
    area = 4096 if each_sm >= 4 * 4096 else 1024 if each_sm >= 1024 else _THREADS
    while area * sum(max(load.source.dtype.itemsize, _BANK_BYTES) for load in loads) > _TILE_BYTES:
        area //= 4
    if area < _THREADS:
        raise unsuited("its tiles do not fit in shared memory")
    return _through_shared(stages, computation.index, read, written, loads, area)


def _position(load: ir.TensorLoad, loads: list[ir.TensorLoad]) -> int | None:
    return next((i for i, other in enumerate(loads) if tvm_ffi.structural_equal(load, other)), None)


def _tile_of(block: ir.Var, axes: Axes, tiles: Axes, patch: Patch) -> tuple[dict[ir.Var, ir.Expr], ir.Expr]:
    """The block's place, and the number of blocks. Neighbours store side by side, which measures faster."""
    grid = {var: extent for var, extent in axes.items() if var not in tiles} | tiles
    at = {var: patch.name(var.name, i) for var, i in unravel(block, grid).items()}
    return at, size_of(grid, block.ty.dtype)


def _in_registers(stages: list[Stage], index: str, read: ir.Var, written: ir.Var, lanes: int) -> tirx.Stmt:
    block, thread, patch, axes = ir.Var("block", index), ir.Var("thread", index), Patch(), stages[0].axes
    squares = {var: axes[var] // lanes for var in (read, written)}
    at, blocks = _tile_of(block, axes, {var: tirx.ceildiv(n, _SIDE) for var, n in squares.items()}, patch)
    # A warp has 8 by 4 squares: it loads whole lines, and stores half ones.
    across = {read: thread % _RUN + thread // (_RUN * _SIDE) * _RUN, written: thread // _RUN % _SIDE}
    square = {var: patch.name(f"{var.name}_square", at[var] * _SIDE + i) for var, i in across.items()}
    offsets = itertools.product(range(lanes), repeat=2)
    points = [at | {read: square[read] * lanes + i, written: square[written] * lanes + j} for i, j in offsets]
    body = Patch().assign([(stage.target, stage.value) for stage in stages], points)
    for var, count in squares.items():
        body = when(below(square[var], count, _SIDE), body)
    grid = {"blockIdx.x": (block, blocks), "threadIdx.x": (thread, _THREADS)}
    return launch(grid, sequence([*patch.stmts, body]))


def _sides(axes: Axes, read: ir.Var, written: ir.Var, area: int) -> dict[ir.Var, int]:
    """A square, unless one axis is shorter than its side."""
    short = min((read, written), key=lambda var: constant(axes[var]) or area)
    side = min(int(area**0.5), 1 << ((constant(axes[short]) or area) - 1).bit_length())
    return {var: side if var.same_as(short) else area // side for var in (read, written)}


def _through_shared(
    stages: list[Stage], index: str, read: ir.Var, written: ir.Var, loads: list[ir.TensorLoad], area: int
) -> tirx.Stmt:
    block, thread, patch, axes = ir.Var("block", index), ir.Var("thread", index), Patch(), stages[0].axes
    sides = _sides(axes, read, written, area)
    at, blocks = _tile_of(block, axes, {var: tirx.ceildiv(axes[var], n) for var, n in sides.items()}, patch)
    inside = {var: ir.Var(f"{var.name}_inside", index) for var in sides}

    def points(slow: ir.Var, fast: ir.Var) -> list[tuple[Point, list[ir.Expr]]]:
        """Each of the thread's points, moved back into the array, and the conditions that it was there."""
        found = []
        for start in range(0, area, _THREADS):
            side = sides[fast]  # It divides the threads, or they divide it.
            offsets = {slow: thread // side + start // side, fast: thread % side + start % side}
            point, conditions = at | {inside[var]: offset for var, offset in offsets.items()}, []
            for var, offset in offsets.items():
                place = at[var] * sides[var] + offset
                conditions.append(condition := below(place, axes[var], sides[var]))
                point[var] = patch.name(
                    var.name, place if condition is True else tirx.min(place, axes[var] - 1)
                )
            found.append((point, conditions))
        return found  # type: ignore[return-value]

    slots, fills, fetched = [], [], [point for point, _ in points(written, read)]
    for load in loads:
        # An odd number of words in a row puts the elements of a column in different banks.
        word = max(_BANK_BYTES // load.source.dtype.itemsize, 1)
        stride = (-(-sides[read] // word) | 1) * word
        tile = new_buffer(f"{load.source.name}_tile", sides[written] * stride, load.source.dtype, "shared")
        slots.append(slot := tile[inside[written] * stride + inside[read]])
        pairs = zip(fetched, patch.values(load, fetched), strict=True)
        fills += [tirx.AllocBuffer(tile), *(patch.stores(slot, [p], [value]) for p, value in pairs)]

    def staged(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
        return mutator.default_mutate(load) if (i := _position(load, loads)) is None else slots[i]

    work = [(s.target, tvm_ffi.structural_mutate(s.value, (ir.TensorLoad, staged))) for s in stages]
    stores = [when(a, when(b, Patch().assign(work, [point]))) for point, (a, b) in points(read, written)]
    grid = {"blockIdx.x": (block, blocks), "threadIdx.x": (thread, _THREADS)}
    return launch(grid, sequence([*patch.stmts, *fills, sync_block(), *stores]))
