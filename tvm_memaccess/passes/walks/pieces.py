"""Cuts each block of independent threads into several, so that more SMs get some."""

from dataclasses import dataclass

from tvm import ir, tirx

from ...analysis.kernel import Kernel
from ...analysis.space import axes_of
from ...analysis.terms import Symbol, Term, term
from ...analysis.values import to_expr
from ...ir.build import renewed, substitute, twin, zero
from ..remap.launches import LaunchAxes, split_launch


@dataclass(frozen=True)
class Pieces:
    """The grid of the smaller blocks.

    Attributes:
        first: The flat index, in its old block, of a new block's first thread.
        indices: The value of each of the old launch's variables.
        exists: Whether the old block had the thread.
    """

    grid: LaunchAxes
    first: Term
    indices: dict[ir.Var, ir.Expr]
    exists: ir.Expr | bool

    def body_of(self, launch: tirx.Stmt) -> tirx.Stmt:
        """A new copy of the body of a form of the old launch, in the new one's variables."""
        return renewed(substitute(split_launch(launch)[1], self.indices))


def in_pieces(kernel: Kernel, size: int, item: ir.Var) -> Pieces:
    """Each new block takes `size` of the old threads, which `item` numbers."""
    axes = split_launch(kernel.root.stmt)[0]
    count = -(-kernel.launch.size // size)
    grid = {tag: (twin(var), extent) for tag, (var, extent) in axes.items() if tag.startswith("block")}
    indices = {var: grid[tag][0] if tag in grid else zero(var.ty.dtype) for tag, (var, _) in axes.items()}
    block, extent = grid.get("blockIdx.x", (ir.Var("block", "int32"), tirx.const(1)))
    if "blockIdx.x" in grid:
        indices[axes["blockIdx.x"][0]] = block // count
    grid["blockIdx.x"] = block, extent * count
    first = term(Symbol("piece", 0, count - 1, expr=block % count)) * size
    thread = first + term(Symbol("item", 0, size - 1, expr=item))
    for axis, value in axes_of(kernel.launch, thread).items():
        if axis.hi:
            indices[axis.expr] = to_expr(value).astype(axis.expr.ty.dtype)
    return Pieces(
        grid, first, indices, kernel.launch.size % size == 0 or to_expr(thread) < kernel.launch.size
    )
