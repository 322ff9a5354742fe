"""Fuses nested loops into one, so that a pipeline need not drain at the end of each inner one."""

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Loop, Node, Step, ungrouped
from ...ir.build import loop_like, sequence, substitute
from ...ir.nodes import nodes_in
from ..rewrite import rebuild


def fusible_parent(loop: Loop) -> Loop | None:
    """The enclosing loop, if it holds only this loop, declarations and values of its own variable."""
    outer = loop.parent
    if not isinstance(outer, Loop) or not all(isinstance(node.stmt, tirx.For) for node in (loop, outer)):
        return None
    if not all(isinstance(bound, tirx.IntImm) for bound in (loop.stmt.min, loop.stmt.extent)):
        return None
    others = [node for node in ungrouped(outer.body) if node is not loop and not getattr(node, "owner", None)]
    before = all(isinstance(node, Step) and node.position < loop.header.position for node in others)
    return outer if before and loop.stmt.extent > 0 and all(map(_may_be_repeated, others)) else None


def _may_be_repeated(node: Node) -> bool:
    if isinstance(node.stmt, tirx.Bind):
        return not nodes_in(node.stmt.value, ir.TensorLoad, ir.Call)
    return isinstance(node.stmt, tirx.AllocBuffer | tirx.DeclBuffer)


def fuse_loops(kernel: Kernel, loop: Loop, outer: Loop) -> tuple[list[tirx.Stmt], ir.Var]:
    """The kernel with the two loops fused, and the new loop's variable. Allocations move before the loop."""
    first, second = outer.stmt, loop.stmt
    dtype = first.loop_var.ty.dtype
    var = ir.Var(f"{first.loop_var.name}_{second.loop_var.name}", dtype)
    trips = second.extent.astype(dtype)
    values = {
        first.loop_var: first.min + var // trips,
        second.loop_var: second.min + (var % trips).astype(second.loop_var.ty.dtype),
    }
    buffers = [node for node in outer.body if isinstance(node.stmt, tirx.AllocBuffer | tirx.DeclBuffer)]

    def edit(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node is outer:
            body = sequence([substitute(stmt.body, values)])
            extent = first.extent * trips
            changes = {"loop_var": var, "min": extent * 0, "extent": extent, "kind": tirx.ForKind.SERIAL}
            return [*(buffer.stmt for buffer in buffers), loop_like(stmt, body=body, **changes)]
        return [stmt.body] if node is loop else [] if node in buffers else [stmt]

    return rebuild([kernel.root], edit), var
