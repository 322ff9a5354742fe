"""Keeps TVM from giving a kernel's input and output the same workspace.

StorageRewrite lets a kernel overwrite a buffer that it is the last to read, if it finds each element read
only where it is written. It overlooks the accesses that go through a view. So a buffer that a kernel reaches
through a view is named once more after that kernel, until storage has been laid out.
"""

from typing import Any

from tvm import ir, tirx

from ...ir import ops
from ...ir.build import mutated, sequence
from ...ir.nodes import allocated_in, is_launch, nodes_in
from ..context import Context
from ..rewrite import replace_pins


def reserve_viewed_workspaces(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    roots = {buffer: buffer for buffer in allocated_in(func.body) if buffer.scope() == "global"}
    for view in nodes_in(func.body, tirx.DeclBuffer):
        for viewed in roots.keys() & nodes_in(view.data, ir.Var):
            roots[view.buffer] = roots[viewed]
    views = {view: root for view, root in roots.items() if not view.same_as(root)}

    def visit(stmt: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        if not is_launch(stmt):
            return mutator.default_mutate(stmt)
        own = set(allocated_in(stmt))
        viewed = dict.fromkeys(views[var] for var in nodes_in(stmt, ir.Var) if var in views)
        return sequence([stmt, *(ops.statement(ops.PIN, root.data) for root in viewed if root not in own)])

    def declare(stmt: tirx.DeclBuffer, _: Any) -> tirx.Stmt:
        """Pins the workspace, which TVM would drop if only its view is accessed."""
        root = views.get(stmt.buffer)
        return stmt if root is None else sequence([stmt, ops.statement(ops.PIN, root.data)])

    return mutated(func, [(tirx.AttrStmt, visit), (tirx.DeclBuffer, declare)]) if views else func


def release_workspaces(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    return replace_pins(func, lambda b: [] if b.scope() == "global" else [ops.statement(ops.PIN, b.data)])
