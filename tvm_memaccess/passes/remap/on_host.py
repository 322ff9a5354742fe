"""A kernel's symbolic sizes as the host sees them, so that it can choose between two forms of the kernel."""

import math
from collections.abc import Sequence

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Loop
from ...core.decisions import Refusal
from ...ir.nodes import defined_in, loads_in, nodes_in
from .launches import split_launch


def extent_on_host(kernel: Kernel, loop: Loop) -> ir.Expr:
    launch = kernel.root.stmt
    if isinstance(loop.stmt, tirx.For) and not loads_in(loop.stmt.extent):
        inside = {*defined_in(launch), *(var for var, _ in split_launch(launch)[0].values())}
        if inside.isdisjoint(nodes_in(loop.stmt.extent, ir.Var)):
            return loop.stmt.extent
    raise Refusal("unprofitable", f"the length of loop {loop.counter.name} is not known at the launch")


def blocks_on_host(kernel: Kernel) -> ir.Expr:
    axes = split_launch(kernel.root.stmt)[0]
    return math.prod(axes[axis.name][1].astype("int64") for axis in kernel.launch.grid)


def chosen_on_host(conditions: Sequence[ir.Expr], new: tirx.Stmt, old: tirx.Stmt) -> tirx.Stmt:
    return tirx.IfThenElse(tirx.all(*conditions), new, old) if conditions else new
