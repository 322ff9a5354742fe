"""Allocations, and pointers into them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .values import Value, computed

NEVER_WRITTEN = -1


class Memory:
    """One allocation. It has a row for each thread if local, for each block if shared, and else one row.

    It is kept in cells, which are as wide as the narrowest access so far. A *key* is a cell's index.
    Nothing is allocated before the first access, so that a launch can be refused at no cost.

    Args:
        contents: Gives the bytes that it starts with. Without it they are undefined.
    """

    def __init__(
        self, name: str, scope: str, size: int, rows: int = 1, contents: Callable[[], Any] | None = None
    ) -> None:
        self.name, self.scope, self.size, self.rows = name, scope, size, rows
        self.cell = min(size & -size or 8, 8)
        self.written = False
        self.watcher: Any = None
        self.span: tuple[int, int] | None = None  # the addresses of the caller's array
        self.skew = 0  # how far its start is past a multiple of 16 bytes
        self.wgmma_uses: Any = None  # a WgmmaUses, if a wgmma uses these registers
        self.tensor_map: Any = None  # a TensorMap, if it holds one
        self._contents = contents

    @property
    def cells(self) -> int:
        return self.rows * self.size // self.cell

    @cached_property
    def data(self) -> Any:
        if self._contents:
            return self._contents().view(f"u{self.cell}")
        return np.zeros(self.cells, f"u{self.cell}")

    @cached_property
    def taint(self) -> Any:
        """Each cell's taint as in a Value, or NEVER_WRITTEN. None if all cells are defined."""
        return None if self._contents else np.full(self.cells, NEVER_WRITTEN)

    def keys(self, rows: Any, offsets: Any, width: int) -> Any:
        """The cells of `width` bytes at each offset, as an array with a row for each of `rows`."""
        cells = offsets >> self.cell.bit_length() - 1
        count = width // self.cell
        if count > 1:
            cells = (cells[:, :, None] + np.arange(count)).reshape(len(cells), -1)
        if self.scope == "local":  # The threads' copies of a register lie side by side.
            return cells * self.rows + rows[:, None]
        return cells + rows[:, None] * (self.size // self.cell)

    def byte_of(self, keys: Any) -> Any:
        cells = keys // self.rows if self.scope == "local" else keys % (self.size // self.cell)
        return cells * self.cell

    def refine(self, size: int) -> None:
        """Makes the cells narrow enough to divide `size`."""
        if (cell := size & -size) >= self.cell:
            return
        factor = self.cell // cell
        rows = self.rows if self.scope == "local" else 1

        def arranged(parts: Any) -> Any:
            return np.ascontiguousarray(parts.reshape(-1, rows, factor).swapaxes(1, 2)).ravel()

        if "data" in vars(self):
            self.data = arranged(self.data.view(f"u{cell}"))
        if vars(self).get("taint") is not None:
            self.taint = arranged(np.repeat(self.taint, factor))
        self.cell = cell
        if self.watcher:
            self.watcher.refine(factor)


@dataclass(frozen=True)
class Pointer:
    """Byte offsets into a memory, of which the buffer `name` may use those in [start, stop)."""

    memory: Memory
    offset: Value
    name: str
    start: int
    stop: int

    @staticmethod
    def to(memory: Memory) -> Pointer:
        return Pointer(memory, Value(np.zeros((1, 1), np.int64)), memory.name, 0, memory.size)

    def moved(self, count: Value, size: int, name: str | None = None) -> Pointer:
        offset = computed(lambda base, n: n.astype(np.int64) * size + base, self.offset, count)
        return Pointer(self.memory, offset, name or self.name, self.start, self.stop)

    def first(self) -> Pointer:
        """The pointer to the first element of each thread's vector."""
        return replace(self, offset=self.offset.map(lambda offsets: offsets[:, :1]))

    def take(self, rows: Any) -> Pointer:
        return self if len(self.offset.data) == 1 else replace(self, offset=self.offset.take(rows))

    def put(self, rows: Any, into: Pointer | None, count: int) -> Pointer:
        return replace(self, offset=self.offset.put(rows, into.offset if into else None, count))
