"""The simulator's errors, and the statements and threads that they name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx

from ..core.errors import MemaccessError, RaceError, SimulationError

_RACES = ("race", "in-flight", "stale-read")
_MAX_TEXT = 200


@dataclass(frozen=True, eq=False)
class Site:
    """A statement, or one load from `buffer` in it. `number` is its place among the kernel's sites."""

    kernel: str
    number: int
    stmt: tirx.Stmt
    buffer: str | None = None

    def __str__(self) -> str:
        match self.stmt:
            case tirx.IfThenElse():
                return f"if {text_of(self.stmt.condition)}"
            case tirx.While():
                return f"while {text_of(self.stmt.condition)}"
            case tirx.AssertStmt():
                return f"assert {text_of(self.stmt.condition)}"
            case tirx.For():
                return f"for {self.stmt.loop_var.name} in range({text_of(self.stmt.extent)})"
        return text_of(self.stmt)


def text_of(node: ir.Expr | tirx.Stmt) -> str:
    text = str(node.script()).strip().splitlines()[-1].strip()  # Free variables are declared before it.
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}..."


class Party(NamedTuple):
    """One thread's part in a fault. `thread` is None where any lane of `warp` may be the one."""

    block: tuple[int, int, int]
    thread: int | None
    warp: int
    verb: str
    site: Site

    def __str__(self) -> str:
        who = f"warp {self.warp}" if self.thread is None else f"thread {self.thread}"
        block = self.block if any(self.block[1:]) else self.block[0]
        return f"{who} of block {block} {self.verb}: {self.site}"


def fault(
    kind: str, what: str, parties: Sequence[Party], advice: str, buffer: str | None = None, byte: Any = None
) -> SimulationError:
    where = "" if buffer is None else f", at byte {byte} of {buffer}"
    lines = [f"{parties[0].site.kernel}: {what}{where}.", *(f"  {party}" for party in parties), advice]
    error = (RaceError if kind in _RACES else SimulationError)("\n".join(lines))
    error.kind, error.buffer, error.byte = kind, buffer, None if byte is None else int(byte)
    error.threads = tuple((p.block, p.warp * 32 if p.thread is None else p.thread) for p in parties)
    error.statements = tuple(str(party.site) for party in parties)
    return error


def first_true(flags: Any) -> int | None:
    """The flat position of the first nonzero element, if there is one."""
    positions = np.flatnonzero(flags)
    return int(positions[0]) if positions.size else None


def unsupported(what: str) -> MemaccessError:
    return MemaccessError(f"ma.simulate does not model {what}. Run this kernel on a GPU, with ma.check.")
