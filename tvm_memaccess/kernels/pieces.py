"""Cuts a computation that no one rule takes into as few pieces as possible, each with a rule's kernels."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import ir, tirx

from ..compute.computation import Computation, unsuited
from ..compute.reducers import members
from ..core.decisions import Refusal
from ..ir.build import sequence
from ..ir.nodes import loads_in
from .elementwise import elementwise

Writer = Callable[[Computation], tirx.Stmt]


def in_pieces(computation: Computation, writers: Sequence[Writer]) -> tirx.Stmt:
    """The kernels of all pieces. Only reductions' results pass between them; the rest is computed again."""
    pending = [computation.formulas[own] for own in members(computation.formulas)]
    stmts = []
    workspaces: list[ir.Var] = []
    while pending:
        for count in reversed(range(1, len(pending) + 1)):
            piece = [formula for group in pending[:count] for formula in group]
            needed = {x.source for group in pending[count:] for x in loads_in([f.value for f in group])}
            passed = [f.target.source for f in piece if f.target.source in needed and not f.is_output]
            piece = [replace(f, is_output=f.is_output or f.target.source in needed) for f in piece]
            if (stmt := _written(replace(computation, formulas=piece), writers)) is not None:
                break
        else:
            raise unsuited("no rule takes one of its pieces")
        stmts.append(stmt)
        workspaces += passed
        pending = pending[count:]
    return sequence([*map(tirx.AllocBuffer, workspaces), *stmts])


def _written(piece: Computation, writers: Sequence[Writer]) -> tirx.Stmt | None:
    if not any(formula.is_output for formula in piece.formulas):
        return sequence([])
    for write in writers:
        with contextlib.suppress(Refusal):
            return write(piece)
    with contextlib.suppress(Refusal):
        return elementwise(piece, any_reads=True)
    return None
