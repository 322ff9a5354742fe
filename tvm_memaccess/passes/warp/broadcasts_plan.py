"""Finds shared buffers in which one thread stores a reduction's result for threads that have it already."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, tirx

from ...analysis.definitions import inline
from ...analysis.kernel import Access, Branch, Kernel, Node, Step, Storage, accesses_in, counters
from ...analysis.space import Points
from ...analysis.terms import Symbol, Term, substitute
from ...ir.foreign_calls import Effect, effect_of
from ...ir.nodes import loads_in, nodes_in
from .reductions_plan import Reduction, same_in_team

_MAX_SLOTS = 8


@dataclass(frozen=True)
class BroadcastPlan:
    """Gives each thread a copy of the buffer in registers, and has it repeat its team's stores.

    Attributes:
        slots: For each load and store, the element of that copy.
        stores: For each store, the statement before which to make it, its condition and its value.
    """

    storage: Storage
    axes: tuple[Symbol, ...]
    size: int
    slots: dict[Any, Term]
    stores: dict[Step, tuple[Node, ir.Expr | None, ir.Expr]]


def plan_broadcast(kernel: Kernel, storage: Storage, reductions: list[Reduction]) -> BroadcastPlan | None:
    accesses = kernel.accesses_to(storage)
    is_plain = not any(a.node is None or a.element or a.marked for a in accesses)
    if not is_plain or not kernel.is_viewed_plainly(storage):
        return None
    stores = [access for access in accesses if access.writes]
    read = {a.storage for store in stores for a in store.step.accesses if not a.writes}
    writers = {a.step for a in kernel.accesses if a.writes and a.storage in read}
    feeding = [reduction for reduction in reductions if reduction.step in writers]
    if len({r.axes for r in feeding}) != 1 or writers != {r.step for r in feeding}:
        return None
    axes = feeding[0].axes
    results = {r.source for reduction in feeding for r in reduction.results if type(r) is ir.TensorLoad}
    repeated = {store.step: _repeated(kernel, store, axes, results, writers) for store in stores}
    slots = _slots(kernel, accesses, axes)
    if slots is None or None in repeated.values() or len({a.buffer.dtype for a in accesses}) > 1:
        return None
    size = int(max(slot.hi for slot in slots.values())) + 1
    return BroadcastPlan(storage, axes, size, slots, {step: r for step, r in repeated.items() if r})


def _repeated(
    kernel: Kernel, store: Access, axes: tuple[Symbol, ...], results: set[ir.Var], writers: set[Step]
) -> tuple[Node, ir.Expr | None, ir.Expr] | None:
    """Where, under what condition and with what value every thread of a team can repeat the store."""
    step = store.step
    value = inline(kernel, None, store.node.value)
    loads = loads_in(value)
    moving = (loop.stmt for loop in step.loops if type(getattr(loop.stmt, "min", None)) is not tirx.IntImm)
    varying = {*(axis.expr for axis in axes), *(getattr(loop, "loop_var", None) for loop in moving)}
    varies = varying.intersection(nodes_in(value, ir.Var))
    if varies or not _is_pure(value) or not all(load.source in results for load in loads):
        return None
    if len(loads) != len(loads_in(store.node.value)):  # It was loaded earlier.
        return None
    if same_in_team(kernel.launch, axes, *step.guards):
        return step, None, value
    branch = step.parent
    if not (isinstance(branch, Branch) and step in branch.body):
        return None
    first = dict.fromkeys(axes, Term())
    chooses = [g for g in step.guards if not same_in_team(kernel.launch, axes, g)]
    inside = [a for a in accesses_in([branch]) if a.step in writers or a.storage is store.storage]
    condition = inline(kernel, None, branch.stmt.condition)
    others_choose = any(g in branch.header.guards or substitute(g, first) != Term(1) for g in chooses)
    if others_choose or not all(set(axes).issuperset(guard.symbols) for guard in chooses):
        return None
    if inside != [store] or loads_in(condition) or not _is_pure(condition):
        return None
    return branch, condition, value


def _is_pure(expr: ir.Expr) -> bool:
    return all(effect_of(call) is Effect.PURE for call in nodes_in(expr, ir.Call))


def _slots(kernel: Kernel, accesses: list[Access], axes: tuple[Symbol, ...]) -> dict[Any, Term] | None:
    """The register for each access. None unless each team uses a few elements that no other team does."""
    threads = set(kernel.launch.threads)
    team = accesses[0].elements.address.where(lambda atom: threads.issuperset(atom.symbols))
    offsets: dict[Any, Term] = {}
    for access in accesses:
        offset = access.elements.address - team
        short = counters(loop for loop in access.step.loops if 0 < (loop.constant_trips or 0) <= _MAX_SLOTS)
        if not short.issuperset(offset.symbols) or offsets.setdefault(access.node, offset) != offset:
            return None
    low = int(min(offset.lo for offset in offsets.values()))
    step = math.gcd(*((offset - low).divisor for offset in offsets.values())) or 1
    count = int(max(offset.hi for offset in offsets.values()) - low) // step + 1
    if count > _MAX_SLOTS or not threads.difference(axes).issuperset(team.symbols):
        return None
    teams = Points({axis: domain for axis, domain in kernel.launch.domains.items() if axis not in axes})
    owned = teams.values(team).reshape(-1, 1) + np.arange(count) * step
    if np.unique(owned).size < owned.size:
        return None
    return {node: (offset - low).exact_div(step) for node, offset in offsets.items()}
