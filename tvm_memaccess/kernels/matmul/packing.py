"""Copies an operand that cp.async cannot fetch into a workspace, in which it has aligned vectors.

That takes a kernel of its own, and pays if many blocks would each have carried it through registers.
"""

import contextlib
import itertools
import math
from dataclasses import replace

from tvm import ir, tirx

from ...compute.axes import split_axis, stride_of, uses_of
from ...compute.computation import (
    Axes,
    Computation,
    Formula,
    advances,
    equal,
    power_of_two,
    ravel,
    size_of,
    unravel,
)
from ...compute.plans import Plan, allocating
from ...core.arch import MAX_ACCESS_BYTES
from ...core.decisions import Refusal
from ...ir.arithmetic import nearest_tf32
from ...ir.build import new_buffer, substitute, zero
from ...ir.nodes import constant, loads_in
from ..elementwise import elementwise
from ..transpose import transpose
from .match import Matmul, Operand, is_expanded

_MOST_ELEMENTS = 1 << 28  # in a workspace


def may_pack(product: Matmul, operand: Operand, elements: int | None = None) -> bool:
    """Whether the operand may be copied to a workspace: it is not too large, and is not quantised."""
    size = elements or constant(size_of(product.batch | operand.axes | operand.k_axes, product.index)) or 0
    return size <= _MOST_ELEMENTS and not is_expanded(operand.value)


def _written(
    computation: Computation, value: ir.Expr, axes: Axes, may_transpose: bool = False
) -> tuple[ir.Var, list[Plan]]:
    workspace = new_buffer("packed", size_of(axes, computation.index), value.ty.dtype, "global")
    units = {var: tirx.const(0, var.ty.dtype) for var, extent in axes.items() if constant(extent) == 1}
    axes = {var: extent for var, extent in axes.items() if var not in units}
    copy = Formula(workspace[ravel(axes, computation.index)], substitute(value, units), axes, {}, True)
    copying = replace(computation, formulas=[copy])
    if may_transpose:
        with contextlib.suppress(Refusal):
            return workspace, [allocating(workspace), transpose(copying)]
    return workspace, [allocating(workspace), elementwise(copying, any_reads=True)]


def packed(
    computation: Computation, product: Matmul, operand: Operand, exact: bool = False
) -> tuple[Operand, list[Plan]]:
    """The operand as a matrix in its workspace, and the plans that put it there.

    Lines are padded with zeros, which count as part of the operand unless it is to be `exact`.
    """
    index = product.index
    order = 1 if operand.k_major else -1
    vector = 16 // operand.value.ty.dtype.itemsize
    outer, inner = (operand.axes, operand.k_axes)[::order]
    line, offset, chunk, i = (ir.Var(name, index) for name in ("line", "offset", "chunk", "i"))
    lines, width = size_of(outer, index), size_of(inner, index)
    chunks = tirx.ceildiv(width, vector)
    place = chunk * vector + i
    batch = product.batch_of(operand.value)
    axes = batch | {line: lines, chunk: chunks, i: tirx.const(vector, index)}
    value = substitute(operand.value, unravel(line, outer) | unravel(place, inner))
    if (constant(width) or 1) % vector:
        value = tirx.if_then_else(place < width, value, zero(value.ty.dtype))
    workspace, plans = _written(computation, value, axes, may_transpose=True)
    own, k_axes = ({line: lines}, {offset: width if exact else chunks * vector})[::order]
    element = workspace[ravel(batch | {line: lines}, index) * chunks * vector + offset]
    return Operand(element, own, k_axes, operand.k_major, vector, True), plans


def in_channel_blocks(
    computation: Computation, product: Matmul, operands: list[Operand]
) -> tuple[list[Operand], list[Plan]] | None:
    """Packs a convolution whose channels are not contiguous into blocks of up to 16 bytes that are.

    The image is copied once, with its padding, as [batch, block, pixel, channel]. The weights follow its
    order along K. Float32 is rounded to TF32 on the way. Returns None for anything else.
    """
    image = max(operands[:2], key=lambda operand: len(operand.axes))
    index = computation.index
    windows = _windows(image)
    rest = [k for k in image.k_axes if k not in windows and constant(image.k_axes[k])]
    is_wide = image.is_load and image.vector * image.value.ty.dtype.itemsize >= (16 if windows else 4)
    last = list(image.k_axes)[-1]
    is_strided = len(image.axes) > 1 and not any(advances(x, last, 1) for x in loads_in(image.value))
    if is_wide or not rest or not (windows or is_strided):
        return None
    if len(operands) > 2 or any(is_expanded(operand.value) for operand in operands):
        return None
    channel = max(rest, key=lambda k: int(image.k_axes[k]))
    count = int(image.k_axes[channel])
    dtype = image.value.ty.dtype
    most = MAX_ACCESS_BYTES // dtype.itemsize
    length = min(power_of_two(max(count, 2)), most)
    point, split = split_axis({channel: image.k_axes[channel]}, channel, length)
    (high, blocks), (low, width) = split.items()
    k_axes = {high: blocks} | {k: n for k, n in image.k_axes.items() if not k.same_as(channel)} | {low: width}
    results: list[Operand] = []
    plans: list[Plan] = []
    for operand in operands:
        value = substitute(nearest_tf32(operand.value) if dtype == "float32" else operand.value, point)
        if count % length:
            value = tirx.if_then_else(point[channel] < count, value, zero(value.ty.dtype))
        outer = product.batch_of(operand.value)
        at = {}
        if operand is image:
            own = dict(image.axes)
            for tap, (pixel, a, b) in windows.items():
                own[pixel] = a * (own[pixel] - 1) + b * (k_axes[tap] - 1) + 1
                at[pixel] = a * pixel + b * tap
                value = substitute(value, {pixel: pixel * 0, tap: pixel} if a > 1 else {tap: tap * 0})
            first, *_ = (windows and [v for v in own if v in at]) or list(own)[1:]
            before = dict(list(own.items())[: [var.same_as(first) for var in own].index(True)])
            without_taps = {k: n for k, n in k_axes.items() if k not in {*windows, low}}
            axes = before | outer | without_taps | own | {low: width}
        else:  # Its lines are padded, so that TMA can describe them.
            axes = outer | operand.axes | k_axes
            if (depth := constant(size_of(k_axes, index)) or 0) % most:
                flat = ir.Var("depth", index)
                value = substitute(value, unravel(flat, k_axes))
                value = tirx.if_then_else(flat < depth, value, zero(value.ty.dtype))
                axes = outer | operand.axes | {flat: tirx.const(depth + -depth % most, index)}
                at = {flat: ravel(k_axes, index)}
        if (constant(size_of(axes, index)) or 0) > _MOST_ELEMENTS:
            return None
        workspace, written = _written(computation, value, axes)
        plans += written
        element = workspace[substitute(ravel(axes, index), at)]
        results.append(
            Operand(element, operand.axes, k_axes, True, length, True, operand is image, dtype == "float32")
        )
    return results, plans


def _windows(operand: Operand) -> dict[ir.Var, tuple[ir.Var, int, int]]:
    """Each axis `tap` of K used only as `a * pixel + b * tap`, in overlapping windows with no gaps."""
    found: dict[ir.Var, tuple[ir.Var, int, int]] = {}
    for (tap, taps), (pixel, pixels) in itertools.product(operand.k_axes.items(), operand.axes.items()):
        if tap in found or any(pixel.same_as(taken) for taken, _, _ in found.values()):
            continue
        uses = uses_of(operand.value, tap, pixel)
        strides = ([stride_of(use, var) or 0 for var in (pixel, tap)] for use in uses)
        a, b = next(([n // math.gcd(*pair) for n in pair] for pair in strides if min(pair) > 0), (0, 0))
        if b == 1 and a < (constant(taps) or 0):
            joined = {pixel: pixel * 0, tap: a * pixel + tap}
        elif a == 1 and b < (constant(pixels) or 0):
            joined = {tap: tap * 0, pixel: pixel + b * tap}
        else:
            continue
        if all(equal(use, substitute(use, joined)) for use in uses):
            found[tap] = pixel, a, b
    return found
