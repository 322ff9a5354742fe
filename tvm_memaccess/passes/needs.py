"""What a pass needs to find in a function. Where that is absent, the lowering skips the pass."""

from collections.abc import Callable
from typing import NamedTuple

from tvm import ir, tirx

from ..ir.nodes import nodes_in
from .context import Context

Rewrite = Callable[[tirx.PrimFunc, Context], tirx.PrimFunc]

# Besides these, a need may be the name of an operation or the key of an attribute statement.
SHARED = "a shared buffer"
WARP = "a buffer in warp scope"
WHILE = "a while loop"
WORKSPACE = "a buffer in global memory that it allocates"
NOT_BY_A_RULE = "code that none of our rules wrote"

_SCOPES = {"shared": SHARED, "warp": WARP, "global": WORKSPACE}


class Step(NamedTuple):
    """One of our passes. It runs on a function that has any of its needs, or on all if it names none."""

    rewrite: Rewrite
    needs: frozenset[str] = frozenset()
    is_for_cuda: bool = False


def needing(rewrite: Rewrite, *needs: str) -> Step:
    return Step(rewrite, frozenset(needs))


def for_cuda(rewrite: Rewrite, *needs: str) -> Step:
    """A step that also leaves the functions of other targets alone."""
    return Step(rewrite, frozenset(needs), is_for_cuda=True)


def contents_of(body: tirx.Stmt, context: Context) -> set[str]:
    """All the needs that a function meets, from one walk."""
    found = set() if context.by_a_rule else {NOT_BY_A_RULE}
    for node in nodes_in(body, ir.Call, tirx.AttrStmt, tirx.AllocBuffer, tirx.DeclBuffer, tirx.While):
        if isinstance(node, ir.Call):
            found.add(getattr(node.op, "name", ""))
        elif isinstance(node, tirx.AttrStmt):
            found.add(node.attr_key)
        elif isinstance(node, tirx.While):
            found.add(WHILE)
        elif (scope := node.buffer.scope().partition(".")[0]) != "global" or isinstance(
            node, tirx.AllocBuffer
        ):
            found.add(_SCOPES.get(scope, scope))
    return found
