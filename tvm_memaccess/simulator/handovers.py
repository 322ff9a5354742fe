"""Remembers how blocks signal to each other, so that a race between two can name what is missing."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from .faults import Site


class Signal(NamedTuple):
    """A coherent access to global memory.

    Attributes:
        orders: It is a release if it stores, and an acquire if it loads.
        is_wide: Its scope takes in other blocks.
    """

    site: Site
    time: int
    orders: bool
    is_wide: bool


class Handovers:
    """For each block, its latest coherent store to each memory, its latest such load, and its fences."""

    def __init__(self) -> None:
        self.stores: dict[int, dict[Any, Signal]] = defaultdict(dict)
        self.loads: dict[int, dict[Any, Signal]] = defaultdict(dict)
        self._fences: dict[int, list[int]] = defaultdict(list)

    def fence(self, blocks: Iterable[int], time: int) -> None:
        for block in blocks:
            self._fences[block].append(time)

    def advice(self, first: int, time: int, second: int) -> str | None:
        """What would order block `first`'s access at `time` before `second`'s, if they have used a flag."""
        for memory, load in self.loads[second].items():
            store = self.stores[first].get(memory)
            if store is None or store.time < time:
                continue
            steps = []
            if not store.orders and not any(time <= at <= store.time for at in self._fences[first]):
                steps.append(f"This store must release: {store.site}\n{_how('release', 'before')}")
            if not load.orders and not any(load.time <= at for at in self._fences[second]):
                steps.append(f"This load must acquire: {load.site}\n{_how('acquire', 'after')}")
            steps += (f'This access needs scope="gpu": {s.site}' for s in (store, load) if not s.is_wide)
            return "\n".join(steps) or (
                "A release covers only its own thread's accesses, and so does an acquire. Put "
                f'T.tvm_storage_sync("shared") before {store.site}\nand after the wait for {load.site}'
            )
        return None


def _how(order: str, side: str) -> str:
    return f'Give it ma.Policy(order="{order}"), or put ma.fence() {side} it.'


def advice_without_a_flag(buffer: str, weak_load: Site | None, weak_store: Site | None) -> str:
    """For accesses that no flag stands between. They may be a flag's own."""
    lines = [f"If {buffer} is a flag, or either value will do, both accesses must be coherent."]
    if weak_load:
        lines.append(
            f"This load is not: {weak_load}\nDeclare ma.concurrent for {buffer}, or use ma.COHERENT."
        )
    if weak_store:
        lines.append(
            f'This store is not: {weak_store}\nGive it ma.Policy(order="release"), or use an atomic.'
        )
    if not weak_load and not weak_store:
        lines.append('They are so only within a block: give both scope="gpu".')
    lines.append("Otherwise put a release and an acquire of a flag between them, or use two kernels.")
    return "\n".join(lines)
