"""Takes a kernel's body out of its launch, and puts a body into a launch."""

import tvm
from tvm import ir, tirx

from ...ir.build import mapped, twin, with_body, without_attributes, without_variables
from ...ir.nodes import attributes_in

LaunchAxes = dict[str, tuple[ir.Var, ir.Expr]]  # each tag's variable and extent, outermost first


def split_launch(launch: tirx.Stmt) -> tuple[LaunchAxes, tirx.Stmt]:
    bindings = reversed(attributes_in(launch, "thread_extent"))
    axes = {str(b.node.thread_tag): (b.node.var, without_variables(b.value, launch)) for b in bindings}
    return axes, without_attributes(launch, "thread_extent")


def build_launch(axes: LaunchAxes, body: tirx.Stmt) -> tirx.Stmt:
    for tag, (var, extent) in reversed(axes.items()):
        extent = extent.astype(var.ty.dtype)
        axis = tirx.IterVar(ir.Range(tirx.const(0, var.ty.dtype), extent), var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(axis, "thread_extent", extent, body)
    return body


def packed_axis(
    axis: tuple[ir.Var, ir.Expr], blocks: int, slot: ir.Expr
) -> tuple[tuple[ir.Var, ir.Expr], ir.Expr, ir.Expr | bool]:
    """An axis with `blocks` old blocks in each, the old block at `slot`, and whether that one exists."""
    old, extent = axis
    var = twin(old)
    analyzer = tvm.sym.Analyzer()
    index = var * blocks + slot.astype(var.ty.dtype)
    exists = bool(analyzer.can_prove(extent % blocks == 0)) or index < extent
    return (var, analyzer.simplify((extent - 1) // blocks + 1)), index, exists


def replace_body(launch: tirx.Stmt, inner: tirx.AttrStmt, body: tirx.Stmt) -> tirx.Stmt:
    """Gives `inner`, an attribute in the launch, a new body."""
    swap = (tirx.AttrStmt, lambda stmt: with_body(stmt, body) if stmt.same_as(inner) else stmt)
    return mapped(launch, swap)
