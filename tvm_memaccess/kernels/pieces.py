"""Cuts a computation that no one rule takes into as few pieces as possible, each with a rule's kernels."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import ir

from ..compute.computation import Computation, unsuited
from ..compute.plans import Plan, allocating, in_sequence
from ..compute.reducers import members
from ..core.decisions import Refusal
from ..ir.build import sequence
from ..ir.nodes import loads_in
from .elementwise import elementwise

Planner = Callable[[Computation], Plan]


def in_pieces(computation: Computation, planners: Sequence[Planner]) -> Plan:
    """The kernels of all pieces. Only reductions' results pass between them; the rest is computed again."""
    pending = [computation.formulas[own] for own in members(computation.formulas)]
    plans = []
    workspaces: list[ir.Var] = []
    while pending:
        for count in reversed(range(1, len(pending) + 1)):
            piece = [formula for group in pending[:count] for formula in group]
            needed = {x.source for group in pending[count:] for x in loads_in([f.value for f in group])}
            passed = [f.target.source for f in piece if f.target.source in needed and not f.is_output]
            piece = [replace(f, is_output=f.is_output or f.target.source in needed) for f in piece]
            if plan := _planned(replace(computation, formulas=piece), planners):
                break
        else:
            raise unsuited("no rule takes one of its pieces")
        plans.append(plan)
        workspaces += passed
        pending = pending[count:]
    return in_sequence([*map(allocating, workspaces), *plans])


def _planned(piece: Computation, planners: Sequence[Planner]) -> Plan | None:
    if not any(formula.is_output for formula in piece.formulas):
        return Plan((), lambda: sequence([]))
    return first_plan(piece, [*planners, functools.partial(elementwise, any_reads=True)])


def first_plan(computation: Computation, planners: Sequence[Planner]) -> Plan | None:
    for planner in planners:
        with contextlib.suppress(Refusal):
            return planner(computation)
    return None
