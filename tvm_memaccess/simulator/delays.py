"""Other orders in which to run a kernel that polls.

A *signal* is an ordered store or an atomic. What a poll sees, and so which accesses are ordered, depends only
on the order of signals. Each order here holds some threads' signals back for as long as the others can go on.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from .threads import Threads

_SAMPLES = 2  # from each end of the blocks, of the warps and of the statements that signal
Trait = Callable[[int, Threads], Any]  # gives each thread's block, warp or statement


class Delay(NamedTuple):
    """Holds back the signals for which `trait` is `value`, or if `leads`, all others."""

    trait: Trait
    value: int
    leads: bool

    def holds(self, pc: int, threads: Threads) -> Any:
        return (self.trait(pc, threads) == self.value) != self.leads


def _statement(pc: int, threads: Threads) -> Any:
    return np.full(threads.count, pc)


def _block(_: int, threads: Threads) -> Any:
    return threads.block + threads.wave.first


def _warp(_: int, threads: Threads) -> Any:
    return threads.index // 32


class Signals:
    """What one run of a kernel showed of its signals and polls."""

    def __init__(self) -> None:
        self.polls = False
        self._seen: dict[Trait, set[int]] = {trait: set() for trait in (_statement, _block, _warp)}

    @property
    def statements(self) -> Collection[int]:
        return self._seen[_statement]

    def note(self, pc: int, threads: Threads) -> None:
        for trait, values in self._seen.items():
            values.update(np.unique(trait(pc, threads)).tolist())

    def delays(self) -> list[Delay]:
        """Each of a few blocks, warps and statements gets to run ahead of the rest, and to lag behind."""
        found = []
        for trait, seen in self._seen.items():
            values = sorted(seen)
            if self.polls and len(values) > 1:
                samples = dict.fromkeys([*values[:_SAMPLES], *values[-_SAMPLES:]])
                ways = (True, False) if len(values) > 2 else (True,)
                found += [Delay(trait, value, leads) for value in samples for leads in ways]
        return found
