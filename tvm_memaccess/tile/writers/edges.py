"""Hides the elements of a tile that lie past straight edges, behind a branch that most tiles skip."""

from collections.abc import Sequence

from tvm import ir, tirx

from ...compute.reducers import assign
from ...ir.build import in_register, sequence, substitute, unrolled, when
from ..parts.across import Element
from ..parts.tiles import Fragment
from ..planning.conditions import column_slope, uses
from ..program import COLUMN, ROW


def hide_past_edges(
    values: Fragment, margins: Sequence[ir.Expr], other: Element, thread: ir.Expr
) -> tirx.Stmt:
    """Puts `other` where a margin is negative. A thread finds each once for a row."""
    layout = values.layout
    rows, columns = layout.shape
    r, c = (ir.Var(name, "int32") for name in "rc")
    row, first = layout.own_element(thread, (r, 0))
    offset = layout.own_element(tirx.const(0), (0, c))[1]
    stmts: list[tirx.Stmt] = []
    crossings: list[ir.Expr] = []
    tests = []
    for margin in margins:
        slope = column_slope(margin) or 0
        ends = (0, rows - 1) if uses(margin, ROW) else (0,)
        worst = tirx.const(0 if slope > 0 else columns - 1)
        crossings += (substitute(margin, {ROW: tirx.const(end), COLUMN: worst}) < 0 for end in ends)
        near = tirx.max(tirx.min(substitute(margin, {ROW: row, COLUMN: first}), columns), -columns)
        tests.append(in_register("margin", near.astype("int32"), stmts) >= offset * -slope)
    element = values.load((r, c))
    stmts.append(
        unrolled(
            c, layout.own_shape[1], assign(element, tirx.Select(tirx.all(*tests), element, other((r, c))))
        )
    )
    return when(tirx.any(*crossings), unrolled(r, layout.own_shape[0], sequence(stmts)))
