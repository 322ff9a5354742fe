"""Element-wise, broadcast and gathering kernels: each thread makes 16 adjacent bytes of the output."""

from __future__ import annotations

import tvm_ffi
from tvm import ir, tirx

from ...options import Device
from ...passes.rewrite import sequence, substitute
from .patch import Patch, Point, below, launch, when, widest
from .stages import (
    Computation,
    Stage,
    advances,
    constant,
    equal,
    loads_in,
    same_extents,
    size_of,
    unravel,
    unsuited,
)

_THREADS = 256
_MAX_BYTES = 32  # of one buffer, for each thread


def aligned_outputs(computation: Computation) -> list[Stage]:
    """The stages, if they are outputs of one shape, written over the first one's axes."""
    first, result = computation.stages[0], []
    for stage in computation.stages:
        if stage.combine or not stage.axes or not same_extents(stage.axes.values(), first.axes.values()):
            raise unsuited("it reduces, or its outputs differ in shape")
        target, value = substitute(
            [stage.target, stage.value], dict(zip(stage.axes, first.axes, strict=True))
        )
        result.append(Stage(target, value, first.axes, {}, True))
    return result


def elementwise(computation: Computation, device: Device) -> tirx.Stmt:
    stages, index = aligned_outputs(computation), computation.index
    axes, place, flat = stages[0].axes, stages[0].target.indices[0], ir.Var("flat", index)
    # What lies as the output does is contiguous across rows too, whatever their length.
    in_step = (ir.TensorLoad, lambda load: load.source[flat] if equal(load.indices[0], place, axes) else load)
    work = [tvm_ffi.structural_map([stage.target, stage.value], in_step) for stage in stages]
    (*outer, last), total = axes, size_of(axes, index)
    others = [load for load in loads_in(work) if not load.indices[0].same_as(flat)]
    if outer and any(_strides_through(load, last, outer) for load in others):
        raise unsuited("it reads across rows")
    lanes = _lanes([load.source for load in loads_in(work) if load.indices[0].same_as(flat)], total, device)
    length = constant(axes[last])
    if outer and length is None and others:
        raise unsuited("each element would take a division by a symbolic length")
    block, thread, fast = ir.Var("block", index), ir.Var("thread", index), Patch()
    chunk = fast.name("chunk", block * _THREADS + thread)

    def code(patch: Patch, points: list[Point]) -> tirx.Stmt:
        values = [patch.values(value, points) for _, value in work]
        stores = (patch.stores(target, points, each) for (target, _), each in zip(work, values, strict=True))
        return sequence([*patch.stmts, *stores])

    def at(position: ir.Expr) -> Point:
        return unravel(position, axes) | {flat: position}

    whole = Patch()
    if outer and length and length % lanes == 0:
        start = {v: whole.name(v.name, i) for v, i in unravel(chunk, axes | {last: length // lanes}).items()}
        points: list[Point] = [
            start | {last: start[last] * lanes + v, flat: chunk * lanes + v} for v in range(lanes)
        ]
    else:
        points = [at(chunk * lanes + v) for v in range(lanes)]
    body = code(whole, points)
    if below(chunk, total, lanes) is True or (length and length % lanes == 0):
        body = when(below(chunk, total // lanes, _THREADS), body)
    else:
        v = ir.Var("v", index)
        tail = when(chunk * lanes + v < total, code(Patch(), [at(chunk * lanes + v)]))
        rest = tirx.For(v, tirx.const(0, index), tirx.const(lanes - 1, index), tirx.ForKind.SERIAL, tail)
        body = tirx.IfThenElse(chunk < total // lanes, body, rest)
    blocks = tirx.ceildiv(total, _THREADS * lanes)
    return launch(
        {"blockIdx.x": (block, blocks), "threadIdx.x": (thread, _THREADS)}, sequence([*fast.stmts, body])
    )


def _strides_through(load: ir.TensorLoad, last: ir.Var, outer: list[ir.Var]) -> bool:
    """Whether it is contiguous along another axis than the output, and not the same along that one."""
    follows_output = advances(load, last, 0) or advances(load, last, 1)
    return not follows_output and any(advances(load, var, 1) for var in outer)


def _lanes(streams: list[ir.Var], total: ir.Expr, device: Device) -> int:
    """16 bytes of the narrowest type, unless that would leave most SMs without a block."""
    lanes = min(max(map(widest, streams)), _MAX_BYTES // max(stream.dtype.itemsize for stream in streams))
    while lanes > 1 and (constant(total) or 1 << 40) < lanes * _THREADS * device.sm_count // 2:
        lanes //= 2
    return int(lanes)
