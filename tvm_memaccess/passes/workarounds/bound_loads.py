"""Lets TVM merge the shared buffers of a kernel that binds a variable to a register's value.

MergeSharedMemoryAllocations raises for a load that stands in no store, loop or branch. So such a kernel's
work goes inside an attribute that counts as a scope, until the buffers are merged. They then share no bytes.
"""

from tvm import tirx

from ...ir.build import mapped, with_body
from ...ir.nodes import allocated_in, innermost, loads_in
from ..context import Context
from ..rewrite import map_launches

_SCOPE = "extern_scope"
_OURS = "memaccess"


def enclose_bound_loads(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def enclosed(launch: tirx.AttrStmt) -> tirx.Stmt:
        if sum(buffer.scope().startswith("shared") for buffer in allocated_in(launch)) < 2:
            return launch
        inner = innermost(launch)
        binds = [stmt for stmt in tirx.stmt_list(inner.body) if isinstance(stmt, tirx.Bind)]
        if all(load.source.scope() == "global" for load in loads_in(binds)):
            return launch
        body = tirx.AttrStmt(_OURS, _SCOPE, tirx.const(0), inner.body)
        return mapped(
            launch, (tirx.AttrStmt, lambda stmt: with_body(stmt, body) if stmt.same_as(inner) else stmt)
        )

    return map_launches(func, enclosed)


def release_bound_loads(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def released(stmt: tirx.AttrStmt) -> tirx.Stmt:
        return (
            stmt.body
            if stmt.attr_key == _SCOPE and isinstance(stmt.node, str) and stmt.node == _OURS
            else stmt
        )

    return mapped(func, (tirx.AttrStmt, released))
