"""Asks the rules how long a group of nodes would take. Models repeat their layers, so answers are kept."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tvm import ir

from ...compute.computation import Computation, equal, usual
from ...compute.plans import LAUNCH_NANOS, memory_nanos
from ...core.decisions import Refusal
from ...kernels import general, plan_of_one_rule
from ...kernels.flattening import flattened
from ...kernels.inlining import inlined
from ...kernels.reading import with_formulas
from ..elements import shape_of
from .groups import Body, Group, of_nodes
from .nodes import Node

_UNPLANNED_FACTOR = 4  # on the time of its bytes, for a function that no rule takes


class Estimate(NamedTuple):
    """`is_whole` says that one rule takes the group, and `is_planned` that the rules take all its pieces."""

    nanos: float
    is_whole: bool = True
    is_planned: bool = True


class Estimates:
    """`blank` has the target and the options, and no formulas."""

    def __init__(self, blank: Computation) -> None:
        self.blank = blank
        self._known: dict[Hashable, Estimate | None] = {}
        self._views: dict[Hashable, bool] = {}

    def bytes_of(self, tensor: ir.Expr) -> int:
        sizes = (usual(n, self.blank.hints) for n in shape_of(tensor) or ())
        return int(math.prod(sizes) * tensor.ty.dtype.dtype.itemsize)

    def of_one_rule(self, group: Group) -> Estimate | None:
        """None unless one rule takes the group whole."""
        if group.key not in self._known:
            self._known[group.key] = None
            with contextlib.suppress(Refusal):
                if plan := plan_of_one_rule(self._computation(group)):
                    self._known[group.key] = Estimate(plan.nanos)
        known = self._known[group.key]
        return known if known and known.is_whole else None

    def of(self, group: Group) -> Estimate:
        if not (known := self.of_one_rule(group) or self._known[group.key]):
            try:
                known = Estimate(general(self._computation(group)).nanos, False)
            except Refusal:
                size = sum(map(self.bytes_of, (*group.inputs, *group.outputs)))
                nanos = LAUNCH_NANOS + memory_nanos(size, self.blank.arch.device) * _UNPLANNED_FACTOR
                known = Estimate(nanos, False, False)
            self._known[group.key] = known
        return known

    def nanos(self, nodes: Sequence[Node]) -> float:
        """Of a chain of nodes that stores only what the last makes. One that moves no element is free."""
        return 0 if not nodes or self.is_view(nodes) else self.of(of_nodes(nodes)).nanos

    def is_view(self, nodes: Sequence[Node]) -> bool:
        """Whether a chain of nodes is proved to leave each element of its one input where it is."""
        group = of_nodes(nodes)
        if len(group.inputs) != 1 or not all(
            n.operator and n.operator.moves and n.whole is None for n in nodes
        ):
            return False
        if group.key not in self._views:
            body = Body(group)
            (formula,), views = flattened(inlined(body.formulas, 1), body.params, "int64")
            source, result = (views[param].shape[0] for param in body.params)
            is_still = equal(formula.value.indices[0], formula.target.indices[0], formula.axes)
            self._views[group.key] = is_still and equal(source, result)
        return self._views[group.key]

    def _computation(self, group: Group) -> Computation:
        body = Body(group)
        return with_formulas(self.blank, body.formulas, body.params)
