"""Moves an invariant test out of a loop that rereads a global address, in kernels without `__restrict__`.

NVRTC then moves such a load out of a loop only if every iteration makes it, and does not itself move a test
of threadIdx out of the way. So `for i: if test: body` becomes `if test: for i: body`. Each thread runs the
same statements in the same order as before.
"""

from typing import Any

from tvm import ir, tirx

from ...ir.build import loop_like, mapped
from ...ir.nodes import global_loads_in, nodes_in
from ..context import Context
from ..rewrite import map_launches
from .aliasing import Aliasing


def _is_invariant(exprs: Any, loop: tirx.For) -> bool:
    """Whether `exprs` use no memory, no call and not the loop's variable."""
    uses = nodes_in(exprs, ir.Var, ir.TensorLoad, ir.Call)
    return all(isinstance(use, ir.Var) and not use.same_as(loop.loop_var) for use in uses)


def _unswitched(loop: tirx.For) -> tirx.Stmt:
    branch = loop.body
    if not isinstance(branch, tirx.IfThenElse) or branch.else_case is not None:
        return loop
    repeats = isinstance(loop.extent, tirx.IntImm) and loop.extent.value > 1
    if not (repeats and _is_invariant(branch.condition, loop)):
        return loop
    if not any(_is_invariant(load.indices, loop) for load in global_loads_in(branch)):
        return loop
    return tirx.IfThenElse(branch.condition, loop_like(loop, body=branch.then_case), None)


def unswitch(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Runs after barriers are placed, so a loop with a barrier beside its test stays as it is."""

    def change(launch: tirx.AttrStmt) -> tirx.Stmt:
        return launch if context.obstacle(launch) else mapped(launch, (tirx.For, _unswitched))

    is_wanted = context.options.barriers and not context.get(Aliasing).noalias
    return map_launches(func, change) if is_wanted else func
