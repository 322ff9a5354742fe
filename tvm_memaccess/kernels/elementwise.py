"""Element-wise, broadcast and gathering kernels: each thread makes 16 adjacent bytes of the output."""

import functools
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ..compute.axes import at_point, renumbering, with_merged_axes
from ..compute.computation import (
    Axes,
    Computation,
    Formula,
    advances,
    equal,
    expressions_of,
    ravel,
    size_of,
    unravel,
    unsuited,
)
from ..compute.plans import Cost, Plan, cost_of
from ..compute.traffic import traffic_of
from ..compute.vector_code import Point, VectorCode, as_multiple_or_not, below, vector_code
from ..ir.build import launch, mapped, sequence, serial, when
from ..ir.nodes import constant, loads_in
from .window.match import plane_of

_THREADS = 256
_MAX_BYTES = 32  # of one buffer, for each thread


def aligned_outputs(formulas: list[Formula]) -> list[Formula]:
    """The formulas, if they are outputs of one size, written over the first one's axes."""
    first = formulas[0]
    result = []
    for formula in formulas:
        if formula.combine or not formula.axes or not (point := renumbering(formula.axes, first.axes)):
            raise unsuited("it reduces, or its outputs differ in size")
        result.append(at_point(replace(formula, is_output=True), point, first.axes, {}))
    return result


def elementwise(computation: Computation, any_reads: bool = False) -> Plan:
    if not any(formula.axes or formula.combine for formula in computation.formulas):
        return Plan((Cost(),), functools.partial(_in_one_thread, computation))
    formulas = with_merged_axes(aligned_outputs(computation.formulas))
    axes = formulas[0].axes
    place, flat = ravel(axes, computation.index), ir.Var("flat", computation.index)
    # An input with the output's own index is contiguous across rows too, whatever their length.
    in_step = (ir.TensorLoad, lambda load: load.source[flat] if equal(load.indices[0], place, axes) else load)
    work = [mapped([formula.target, formula.value], in_step) for formula in formulas]
    *outer, last = axes
    others = [load for load in loads_in(work) if not load.indices[0].same_as(flat)]
    if outer and not any_reads and any(_strides_through(load, last, outer) for load in others):
        raise unsuited("it reads across rows")
    if not any_reads and plane_of(formulas) is not None:
        raise unsuited("its indices are costly, and several planes can share them")
    streams = [load.source for load in loads_in(work) if load.indices[0].same_as(flat)]
    streams += [formula.target.source for formula in formulas]
    width = _width(computation, streams, size_of(axes, computation.index))
    traffic = traffic_of(computation, expressions_of(formulas), axes, width)
    cost = cost_of(traffic, computation.arch.device, computation.count(axes) / (width * _THREADS), _THREADS)
    return Plan((cost,), functools.partial(_kernel, computation, work, axes, flat, width, bool(others)))


def _kernel(
    computation: Computation, work: list[Any], axes: Axes, flat: ir.Var, width: int, reads_by_axes: bool
) -> tirx.Stmt:
    """`work` has each target with its value. They use the axes, or `flat` for the position of their point."""
    index = computation.index
    *outer, last = axes
    total = size_of(axes, index)
    length = constant(axes[last])
    threads = min(int(_THREADS * (computation.choice.threads or 1)), computation.arch.threads)
    block, thread = ir.Var("block", index), ir.Var("thread", index)
    prologue = VectorCode()
    chunk = prologue.name("chunk", block * threads + thread)
    wide_code = functools.partial(vector_code, computation, axes | {flat: total})

    def at(position: ir.Expr) -> Point:
        return unravel(position, axes) | {flat: position}

    def within_a_row(chunks: ir.Expr | int, sizes: Point) -> tirx.Stmt:
        code = wide_code()
        start = code.named(unravel(chunk, axes | {last: chunks}))
        each = ({last: start[last] * width + v, flat: chunk * width + v} for v in range(width))
        return code.assign(work, [{**sizes, **start, **point} for point in each])

    def singly(count: int) -> tirx.Stmt:
        v = ir.Var("v", index)
        position = chunk * width + v
        return serial(v, count, when(position < total, VectorCode().assign(work, [at(position)])))

    def over_two_rows() -> tirx.Stmt:
        """Computes a chunk that may cross the end of a row. One symbolic division serves all of it."""
        code = wide_code()
        rows = {var: axes[var] for var in outer}
        points = []
        row = code.name("row", chunk * width // axes[last])
        column = code.name("column", chunk * width % axes[last])
        this, next_ = (code.named(unravel(row + n, rows)) for n in (0, 1))
        for v in range(width):
            here, there = this | {last: column + v}, next_ | {last: column + v - axes[last]}
            point = {var: tirx.Select(column + v < axes[last], here[var], there[var]) for var in axes}
            points.append(code.named(point) | {flat: chunk * width + v})
        return code.assign(work, points)

    is_whole = chunk < total // width
    rest = width - 1
    if outer and length and length % width == 0:
        body = within_a_row(length // width, {})
    elif outer and reads_by_axes and length is None and width > 1:
        body = as_multiple_or_not(axes[last], width, within_a_row, over_two_rows())
        is_whole = tirx.And(is_whole, axes[last] >= width)
        rest = width
    else:
        body = wide_code().assign(work, [at(chunk * width + v) for v in range(width)])
    if width == 1 or below(chunk, total, width) is True or (length and length % width == 0):
        body = when(below(chunk, total // width, threads), body)
    else:
        body = tirx.IfThenElse(is_whole, body, singly(rest))
    grid = {"blockIdx.x": (block, tirx.ceildiv(total, threads * width)), "threadIdx.x": (thread, threads)}
    return launch(grid, sequence([*prologue.stmts, body]))


def _in_one_thread(computation: Computation) -> tirx.Stmt:
    """The kernel for outputs of one element each."""
    work = [[formula.target, formula.value] for formula in computation.formulas]
    grid = {f"{name}Idx.x": (ir.Var(name, computation.index), 1) for name in ("block", "thread")}
    return launch(grid, VectorCode().assign(work, [{}]))


def _strides_through(load: ir.TensorLoad, last: ir.Var, outer: list[ir.Var]) -> bool:
    """Whether the load is strided along the output's last axis, and contiguous along another."""
    follows_output = advances(load, last, 0) or advances(load, last, 1)
    return not follows_output and any(advances(load, var, 1) for var in outer)


def _width(computation: Computation, streams: list[ir.Var], total: ir.Expr) -> int:
    """Elements for each thread: 16 bytes of the narrowest type, or fewer if SMs would be left idle."""
    width = max(map(computation.widest, streams))
    width = min(width, _MAX_BYTES // max(stream.dtype.itemsize for stream in streams))
    size = None if computation.choice.width else computation.expected(total)
    while width > 1 and size and size < width * _THREADS * computation.arch.device.sm_count // 2:
        width //= 2
    return int(width)
