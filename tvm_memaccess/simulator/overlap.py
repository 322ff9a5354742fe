"""Checks a dependent launch against the kernels that may still be running when it starts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .faults import Site, fault
from .memory import Memory, Pointer


@dataclass(frozen=True)
class MemoryUse:
    kernel: str
    memory: Memory
    writes: bool


def _overlap(a: Memory, b: Memory) -> bool:
    """Whether two memories overlap. Each call has its own, so they are compared by their arrays too."""
    return a is b or bool(a.span and b.span and a.span[0] < b.span[1] and b.span[0] < a.span[1])


def require_waited(threads: Any, at: Pointer, site: Site, writes: bool, cached: bool) -> None:
    early = np.flatnonzero(~threads.wave.has_waited[threads.ids])
    if not early.size and not cached:
        return
    for use in threads.launch.in_flight:
        if (use.writes or writes) and _overlap(use.memory, at.memory):
            party = threads.party(early[0] if early.size else 0, "writes it" if writes else "reads it", site)
            if early.size:
                verb = "write" if use.writes else "read"
                what = f"an access comes before the wait for {use.kernel}, which may still {verb} it"
                raise fault("race", what, [party], "Move it after griddepcontrol.wait.", at.name, 0)
            what = f"a .nc load may move above the wait for {use.kernel}, which writes its bytes"
            raise fault("stale-read", what, [party], "Load them without .nc.", at.name, 0)
