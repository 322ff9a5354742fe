"""What the primitives have in common: finding a block and its buffers, and recording a request."""

from typing import TypeAlias

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from ..core.errors import MemaccessError
from ..ir.requests import TRIPWIRES, Request, annotation_for

Block: TypeAlias = SBlockRV | str  # a block of a schedule, or its name


class Subject:
    """The block that a primitive applies to, or with None the whole function. `call` starts each error."""

    def __init__(self, sch: s_tir.Schedule, block: Block | None, call: str) -> None:
        self.sch, self.call = sch, call
        if not isinstance(sch, s_tir.Schedule):
            raise self.error(f"it takes a tvm.s_tir.Schedule, and got a {type(sch).__name__}.")
        if sch.func_working_on is None:
            raise self.error("the schedule has several functions. Call sch.work_on first.")
        self.root: s_tir.SBlock = getattr(sch.mod[sch.func_working_on].body, "block", None)
        if self.root is None:
            raise self.error("the function has no blocks. Use the script intrinsics in it.")
        blocks = _blocks_in(self.root)
        block = self.root.name_hint if block is None else block
        self.name = block if isinstance(block, str) else getattr(sch.get(block), "name_hint", None)
        chosen = [found for found in blocks if found.name_hint == self.name]
        if len(chosen) != 1:
            names = ", ".join(found.name_hint for found in blocks)
            raise self.error(f"exactly one block must be named {self.name!r}; there are {names}.")
        self._within = _blocks_in(chosen[0])
        self._leaves = [found for found in blocks if len(_blocks_in(found)) == 1]

    def error(self, message: str) -> MemaccessError:
        return MemaccessError(f"{self.call}: {message}")

    def buffers(self, direction: str) -> list[ir.Var]:
        return list(dict.fromkeys(b for block in self._within for b in _buffers(block, direction)))

    def find(self, name: str, direction: str) -> tuple[ir.Var, str | None] | None:
        """Returns the named buffer, and this block's name if other blocks access it that way too."""
        users = [(leaf, b) for leaf in self._leaves for b in _buffers(leaf, direction) if b.name == name]
        inside = [any(leaf.same_as(own) for own in self._within) for leaf, _ in users]
        if not any(inside):
            return None
        if len({buffer for _, buffer in users}) > 1:
            raise self.error("several buffers have that name. Rename one.")
        return users[0][1], None if all(inside) else self.name

    def lacks(self, what: str) -> MemaccessError:
        loads, stores = (sorted(b.name for b in self.buffers(way)) for way in ("load", "store"))
        return self.error(f"block {self.name} has no {what}. It loads {loads} and stores {stores}.")

    def record(self, *requests: Request) -> None:
        """Stores the requests on the root block, whose annotations survive other primitives."""
        handle = self.sch.get_sblock(self.root.name_hint)
        for request in requests:
            self.sch.annotate(handle, *annotation_for(request, self.sch.get(handle).annotations))
        if any(request.orders for request in requests):
            for key, text in TRIPWIRES.items():
                if key not in self.root.annotations:
                    self.sch.annotate(handle, key, text)


def loop_of(sch: s_tir.Schedule, loop: LoopRV, primitive: str) -> tirx.For:
    stmt = sch.get(loop) if isinstance(loop, LoopRV) else None
    if not isinstance(stmt, tirx.For):
        raise MemaccessError(f"{primitive} takes a loop from sch.get_loops, and got a {type(loop).__name__}.")
    return stmt


def _blocks_in(block: s_tir.SBlock) -> list[s_tir.SBlock]:
    found: list[s_tir.SBlock] = []
    tvm_ffi.structural_walk(block, (s_tir.SBlock, found.append), order="pre")
    return found


def _buffers(block: s_tir.SBlock, direction: str) -> list[ir.Var]:
    return [region.source for region in (block.reads if direction == "load" else block.writes)]
