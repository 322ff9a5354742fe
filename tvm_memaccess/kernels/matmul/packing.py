"""Copies an operand that cp.async cannot fetch into a workspace, where its lines are whole vectors.

That takes a kernel of its own, and pays if many blocks would each have carried it through registers.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import ir, tirx

from ...ir.build import new_buffer, substitute
from ...ir.nodes import constant
from ..computation import Computation, Stage, size_of, unravel
from ..elementwise import elementwise
from .match import Operand, Product

_VECTOR = 8


def packed(
    computation: Computation, product: Product, operand: Operand, wanted: bool
) -> tuple[Operand, list[tirx.Stmt]]:
    """The operand to use, and the statements that make it. Each line is padded with zeros."""
    if not wanted:
        return operand, []
    index, groups = product.index, (operand.axes, product.depth)
    outer, inner = groups if operand.along_depth else groups[::-1]
    line, chunk, lane = (ir.Var(name, index) for name in ("line", "chunk", "lane"))
    lines, width = size_of(outer, index), size_of(inner, index)
    chunks, offset, matrix = tirx.ceildiv(width, _VECTOR), chunk * _VECTOR + lane, tirx.const(0, index)
    for var, extent in product.batch.items():
        matrix = matrix * extent + var
    size = size_of(product.batch, index) * lines * chunks * _VECTOR
    workspace = new_buffer("packed", size, operand.value.ty.dtype, "global")

    def element(line: ir.Expr, chunk: ir.Expr, lane: ir.Expr) -> ir.TensorLoad:
        return workspace[((matrix * lines + line) * chunks + chunk) * _VECTOR + lane]

    value = substitute(operand.value, unravel(line, outer) | unravel(offset, inner))
    if (constant(width) or 1) % _VECTOR:
        value = tirx.if_then_else(offset < width, value, tirx.const(0, value.ty.dtype))
    axes = product.batch | {line: lines, chunk: chunks, lane: tirx.const(_VECTOR, index)}
    copy = replace(computation, stages=[Stage(element(line, chunk, lane), value, axes, {}, True)])
    result = replace(operand, vector=_VECTOR, is_plain=True, packed=element)
    return result, [tirx.AllocBuffer(workspace), elementwise(copy, any_reads=True)]
