"""Takes a kernel out of its launch, and puts it into another."""

from __future__ import annotations

from tvm import ir, tirx

from ...ir.build import without_attributes, without_variables
from ...ir.nodes import attributes_in

Axes = dict[str, tuple[ir.Var, ir.Expr]]  # each tag's variable and extent, outermost first


def opened(launch: tirx.Stmt) -> tuple[Axes, tirx.Stmt]:
    bindings = reversed(attributes_in(launch, "thread_extent"))
    axes = {str(b.node.thread_tag): (b.node.var, without_variables(b.value, launch)) for b in bindings}
    return axes, without_attributes(launch, "thread_extent")


def launched(axes: Axes, body: tirx.Stmt) -> tirx.Stmt:
    for tag, (var, extent) in reversed(axes.items()):
        domain = ir.Range(tirx.const(0, var.ty.dtype), extent := extent.astype(var.ty.dtype))
        body = tirx.AttrStmt(
            tirx.IterVar(domain, var, tirx.IterVar.ThreadIndex, tag), "thread_extent", extent, body
        )
    return body
