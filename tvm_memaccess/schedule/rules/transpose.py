"""Transposes: each thread turns a small square in its registers, so that both sides move 16 bytes at a time.

No shared memory is used, and so there is no barrier and no bank to conflict in.
"""

from __future__ import annotations

import itertools

from tvm import ir, tirx

from ...options import Device
from ...passes.rewrite import sequence
from .elementwise import aligned_outputs
from .patch import Patch, below, launch, when, widest
from .stages import Computation, advances, constant, loads_in, size_of, unravel, unsuited

_SIDE = 16  # squares along each side of a block's tile
_RUN = 8  # adjacent squares that a warp loads
_MAX_LANES = 8


def transpose(computation: Computation, device: Device) -> tirx.Stmt:
    stages, index = aligned_outputs(computation), computation.index
    axes = stages[0].axes
    *outer, written = axes
    crossing = [
        (load, var)
        for load in loads_in([stage.value for stage in stages])
        for var in outer
        if advances(load, var, 1) and not advances(load, written, 0) and not advances(load, written, 1)
    ]
    if len({var for _, var in crossing}) != 1:
        raise unsuited("it reads along the axis that it writes, or along several others")
    load, read = crossing[0]
    lanes = min(widest(load.source), widest(stages[0].target.source), _MAX_LANES)
    lengths = [constant(axes[var]) for var in (read, written)]
    if lanes == 1 or any(length is None or length % lanes or length < 4 * lanes for length in lengths):
        raise unsuited("its rows are short, or are not whole vectors")
    if (constant(size_of(axes, index)) or 1 << 40) < (_SIDE * lanes) ** 2 * device.sm_count:
        raise unsuited("it has too few tiles to fill the GPU")

    block, thread, patch = ir.Var("block", index), ir.Var("thread", index), Patch()
    batch = {var: extent for var, extent in axes.items() if not (var.same_as(read) or var.same_as(written))}
    squares = {var: axes[var] // lanes for var in (read, written)}
    # Neighbouring blocks store side by side, which measures faster than loading so.
    tiles = batch | {var: tirx.ceildiv(count, _SIDE) for var, count in squares.items()}
    at = {var: patch.name(var.name, i) for var, i in unravel(block, tiles).items()}
    # A warp has 8 by 4 squares: it loads whole lines, and stores half ones.
    across = {read: thread % _RUN + thread // (_RUN * _SIDE) * _RUN, written: thread // _RUN % _SIDE}
    square = {var: patch.name(f"{var.name}_square", at[var] * _SIDE + i) for var, i in across.items()}
    offsets = itertools.product(range(lanes), repeat=2)
    points = [at | {read: square[read] * lanes + i, written: square[written] * lanes + j} for i, j in offsets]
    inner = Patch()
    values = [inner.values(stage.value, points) for stage in stages]
    stores = (inner.stores(stage.target, points, each) for stage, each in zip(stages, values, strict=True))
    body = sequence([*inner.stmts, *stores])
    for var, count in squares.items():
        body = when(below(square[var], count, _SIDE), body)
    grid = {"blockIdx.x": (block, size_of(tiles, index)), "threadIdx.x": (thread, _SIDE**2)}
    return launch(grid, sequence([*patch.stmts, body]))
