"""Transposes.

Where rows are whole vectors, each thread transposes a small square in its registers. Loads and stores then
move 16 bytes at a time, with no barrier and no shared memory. Other shapes go through a padded shared tile.
"""

import math
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..compute.axes import with_merged_axes, with_split_axes
from ..compute.computation import (
    Axes,
    Computation,
    Formula,
    advances,
    expressions_of,
    pairs_of,
    power_of_two,
    size_of,
    unravel,
    unsuited,
)
from ..compute.plans import Plan, cost_of
from ..compute.traffic import traffic_of
from ..compute.vector_code import VectorCode, certain_loads
from ..ir.build import launch, mutated, sequence, sync_block
from ..ir.layout import Layout, coalesced, register, thread
from ..ir.nodes import constant
from ..tile.parts.boxes import Boxes
from ..tile.parts.copy import Source, copy
from ..tile.parts.tiles import BlockThreads, Window, shared_tile
from .elementwise import aligned_outputs, elementwise

_THREADS = 256
_SQUARES = 16  # along each side of a block's tile
_MAX_VECTOR = 8
_BANK_BYTES = 4
_TILE_BYTES = 24 << 10  # Padding may add half as much again.
_LARGE_TILE, _SMALL_TILE = 4096, 1024  # elements
_MUCH_WASTE = 2  # A tile is so much larger than its axes, as in a pixel shuffle, that none may be better.
_UNKNOWN = 1 << 40  # stands for a symbolic size
_READ, _WRITTEN = 0, 1  # The tile's axes: the one that is contiguous in the input, and that in the output.


def transpose(computation: Computation) -> Plan:
    formulas = with_merged_axes(with_split_axes(aligned_outputs(computation.formulas)))
    axes = formulas[0].axes
    *outer, written = axes
    crossing = [
        (load, var)
        for load in certain_loads([formula.value for formula in formulas])
        for var in outer
        if advances(load, var, 1) and not advances(load, written, 0) and not advances(load, written, 1)
    ]
    if len({var for _, var in crossing}) != 1:
        raise unsuited("it reads along the axis that it writes, or along several others")
    load, read = crossing[0]
    vector = min(*map(computation.widest, (load.source, formulas[0].target.source)), _MAX_VECTOR)
    lengths = [constant(axes[var]) for var in (read, written)]
    elements = computation.expected(size_of(axes, computation.index)) or _UNKNOWN
    each_sm = elements // computation.arch.device.sm_count
    whole = vector > 1 and all(length and length % vector == 0 and length >= 4 * vector for length in lengths)
    loads = [load for load, _ in crossing]
    loads = [load for i, load in enumerate(loads) if _position(load, loads) == i]
    in_registers = whole and each_sm >= (_SQUARES * vector) ** 2
    shape = _squares(vector).shape if in_registers else _tile_shape(lengths, loads, each_sm)

    def write() -> tirx.Stmt:
        block = ir.Var("block", computation.index)
        code = VectorCode()
        threads = BlockThreads(ir.Var("thread", computation.index), _THREADS)
        window, blocks = _window_of(block, axes, (read, written), shape, code)
        if in_registers:
            body = Boxes(window, _squares(vector), threads, (vector, vector)).store(pairs_of(formulas))
        else:
            body = _through_shared(formulas, loads, window, threads)
        grid = {"blockIdx.x": (block, blocks), "threadIdx.x": (threads.x, _THREADS)}
        return launch(grid, sequence([*code.stmts, body]))

    staged = {load.source for load in loads}
    traffic = traffic_of(computation, expressions_of(formulas), axes, vector if in_registers else 1, staged)
    sides = (computation.usual(axes[var]) for var in (read, written))
    waste = math.prod((n + -n % step) / n for n, step in zip(sides, shape, strict=True))
    traffic = replace(traffic, instructions=traffic.instructions * waste)
    tiles = computation.count(axes) * waste / math.prod(shape)
    plan = Plan((cost_of(traffic, computation.arch.device, tiles, _THREADS, 2),), write)
    if waste < _MUCH_WASTE:
        return plan
    return min(plan, elementwise(computation, any_reads=True), key=lambda each: each.nanos)


def _squares(side: int) -> Layout:
    """A square for each thread. A warp has 8 by 4, so it loads whole cache lines and stores half lines."""
    read = (thread(2, 8 * _SQUARES), thread(8), register(side, side))
    return Layout((read, (thread(_SQUARES, 8), register(side))), _THREADS)


def _through_shared(
    formulas: list[Formula], loads: list[ir.TensorLoad], window: Window, threads: BlockThreads
) -> tirx.Stmt:
    """Copies each transposed input to a tile, coalesced along one axis, and then stores along the other."""
    shape = window.steps
    stmts = []
    tiles = {}
    for load in loads:
        # An odd number of 4-byte words in a line puts the elements of a column in different banks.
        name = f"{load.source.name}_tile"
        word = max(_BANK_BYTES // load.source.dtype.itemsize, 1)
        padding = (-(-shape[_READ] // word) | 1) * word - shape[_READ]
        tiles[ir.Var(name, load.ty)] = tile = shared_tile(name, load.source.dtype, shape, _READ, padding)
        source = Source(load, window, coalesced(shape, _THREADS, _READ), zero_fill=False)
        stmts += [tirx.AllocBuffer(tile.buffer), copy(tile, source, threads)]

    def from_tile(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
        return mutator.default_mutate(load) if (i := _position(load, loads)) is None else list(tiles)[i]

    work = [replace(f, value=mutated(f.value, (ir.TensorLoad, from_tile))) for f in formulas]
    inputs = {
        var: lambda _, index, tile=tile: tile.buffer[tile.address(index)] for var, tile in tiles.items()
    }
    stores = Boxes(window, coalesced(shape, _THREADS, _WRITTEN), threads, inputs=inputs).store(pairs_of(work))
    return sequence([*stmts, sync_block(), stores])


def _position(load: ir.TensorLoad, loads: list[ir.TensorLoad]) -> int | None:
    return next((i for i, other in enumerate(loads) if tvm_ffi.structural_equal(load, other)), None)


def _tile_shape(lengths: list[int | None], loads: list[ir.TensorLoad], each_sm: int) -> tuple[int, ...]:
    """A square that leaves every SM some tiles, unless one axis is shorter than its side."""
    area = _LARGE_TILE if each_sm >= 4 * _LARGE_TILE else _SMALL_TILE if each_sm >= _SMALL_TILE else _THREADS
    while area * sum(max(load.source.dtype.itemsize, _BANK_BYTES) for load in loads) > _TILE_BYTES:
        area //= 4
    if area < _THREADS:
        raise unsuited("its tiles do not fit in shared memory")
    read, written = (length or area for length in lengths)
    side = min(int(area**0.5), power_of_two(min(read, written)))
    return (side, area // side) if read <= written else (area // side, side)


def _window_of(
    block: ir.Var, axes: Axes, sides: tuple[ir.Var, ir.Var], shape: tuple[int, ...], code: VectorCode
) -> tuple[Window, ir.Expr]:
    """A block's tile, and the number of blocks. Neighbouring blocks store side by side, which is faster."""
    tiles = {var: tirx.ceildiv(axes[var], size) for var, size in zip(sides, shape, strict=True)}
    grid = {var: extent for var, extent in axes.items() if var not in tiles} | tiles
    at = code.named(unravel(block, grid))
    corner = [at.pop(var) * size for var, size in zip(sides, shape, strict=True)]
    return Window([{var: axes[var]} for var in sides], corner, shape, at), size_of(grid, block.ty.dtype)
