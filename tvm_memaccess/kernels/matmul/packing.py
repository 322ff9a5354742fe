"""Copies an operand that cp.async cannot fetch into a workspace, as a matrix with aligned lines.

That takes a kernel of its own, and pays if many blocks would each have carried it through registers.
"""

from dataclasses import replace

from tvm import ir, tirx

from ...ir.build import new_buffer, substitute, zero
from ...ir.nodes import constant
from ..computation import Computation, Formula, ravel, size_of, unravel
from ..elementwise import elementwise
from .match import Matmul, Operand

_VECTOR = 8


def packed(computation: Computation, product: Matmul, operand: Operand) -> tuple[Operand, list[tirx.Stmt]]:
    """The operand in its workspace, and the statements that put it there. Lines are padded with zeros."""
    index, order = product.index, 1 if operand.k_major else -1
    outer, inner = (operand.axes, operand.k_axes)[::order]
    line, offset, chunk, i = (ir.Var(name, index) for name in ("line", "offset", "chunk", "i"))
    lines, width = size_of(outer, index), size_of(inner, index)
    chunks, place = tirx.ceildiv(width, _VECTOR), chunk * _VECTOR + i
    axes = product.batch | {line: lines, chunk: chunks, i: tirx.const(_VECTOR, index)}
    workspace = new_buffer("packed", size_of(axes, index), operand.value.ty.dtype, "global")
    value = substitute(operand.value, unravel(line, outer) | unravel(place, inner))
    if (constant(width) or 1) % _VECTOR:
        value = tirx.if_then_else(place < width, value, zero(value.ty.dtype))
    copy = replace(computation, formulas=[Formula(workspace[ravel(axes, index)], value, axes, {}, True)])
    own, k_axes = ({line: lines}, {offset: chunks * _VECTOR})[::order]
    element = workspace[ravel(product.batch | {line: lines}, index) * chunks * _VECTOR + offset]
    stmts = [tirx.AllocBuffer(workspace), elementwise(copy, any_reads=True)]
    return Operand(element, own, k_axes, operand.k_major, _VECTOR, True), stmts
