"""Finds, for a statement of a finished kernel, the decisions of the report that led to it."""

import re
from collections.abc import Sequence

from tvm import ir, tirx

from ..core.decisions import Decision
from ..ir.nodes import loads_in, name_of, nodes_in
from .calls import callee
from .code import Reason

_OF_A_RING = {
    "ma_mbarrier_wait": "Waits until the ring's stage has been filled, or freed.",
    "ma_mbarrier_arrive": "Hands the ring's stage on.",
    "ma_mbarrier_expect": "The stage is full once these bytes have landed.",
}


class Reasons:
    """Holds the decisions for one function."""

    def __init__(self, decisions: Sequence[Decision]) -> None:
        self.barriers = [decision for decision in decisions if decision.lever == "barrier"]
        self.applied = list(dict.fromkeys(decision for decision in decisions if decision.applied))

    def for_statement(self, stmt: tirx.Stmt) -> tuple[Reason, ...]:
        found: list[Reason | None] = []
        names = [load.source.name for load in loads_in(stmt)]
        names += [stmt.buffer.name] if isinstance(stmt, tirx.BufferStore) else []
        for call in nodes_in(stmt, ir.Call):
            name = callee(call) or name_of(call) or ""
            own = [load.source.name for load in loads_in(call)]
            if "__shfl" in name:
                found.append(self._about(names, "shuffle") or self._first("reduction") or self._folded())
            elif name.startswith("ma_cp_async") and own:
                found += [self._copying(own), self._about(own, "hint", "copy of ")]
            elif name.startswith(("ma_ld_", "ma_st_")):
                verb = "load of " if name.startswith("ma_ld_") else "store of "
                target = [load.source.name for load in loads_in(call.args[1])[-1:]]
                found.append(self._about(target, "hint", "") or self._about(target, "hint", verb))
            elif name.startswith("ma_griddepcontrol"):
                found.append(self._first("launch"))
            found.append(_OF_A_RING.get(name))
        return tuple(dict.fromkeys(filter(None, found)))

    def for_buffer(self, name: str) -> tuple[Reason, ...]:
        """Why a shared buffer has its layout."""
        layouts = (d for d in self.applied if d.code in ("padded", "swizzled") and d.subject == name)
        return tuple(layouts)[:1]

    def for_kernel(self) -> tuple[Decision, ...]:
        """How its work was handed to threads."""
        codes = ("scheduled", "widened", "merged", "folded", "split", "fed", "detached")
        return tuple(decision for decision in self.applied if decision.code in codes)

    def _first(self, lever: str) -> Decision | None:
        return next((decision for decision in self.applied if decision.lever == lever), None)

    def _folded(self) -> Decision | None:
        return next((decision for decision in self.applied if decision.code == "folded"), None)

    def _about(self, names: list[str], lever: str, verb: str = "") -> Decision | None:
        """The decision about one of the buffers, or about the buffer that one of them stands in for."""
        for decision in (decision for decision in self.applied if decision.lever == lever):
            subject = (
                _plain(decision.subject.removeprefix(verb)) if decision.subject.startswith(verb) else None
            )
            if subject and any(
                re.fullmatch(rf"{subject}(_reg|_value|_staged)?(_\d+)*", _plain(n)) for n in names
            ):
                return decision
        return None

    def _copying(self, names: list[str]) -> Decision | None:
        pipelines = [decision for decision in self.applied if decision.lever == "pipeline"]
        named = (
            d for d in pipelines if not set(map(_plain, names)).isdisjoint(map(_plain, d.message.split()))
        )
        return next(named, pipelines[0] if pipelines else None)


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", name)
