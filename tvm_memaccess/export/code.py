"""CUDA as a tree of lines, before its names are chosen and its repeats are rolled into loops.

In a line's text, «3» stands for a variable, ⟨=8⟩ for a whole number, and ⟨+8⟩ for one that is added to what
comes before it. A number may grow with loop counters: ⟨+8 3*4⟩ adds 8 and 4 times variable 3. The brackets
⦅ and ⦆ are needed only if something is then added. Text of the user's reaches a line only as ASCII.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..core.decisions import Decision

VARIABLE = re.compile(r"«(\d+)»")
NUMBER = re.compile(r"⟨([+=])(-?\d+)((?: \d+\*-?\d+)*)⟩")

Reason = Decision | str


class Unwritable(Exception):
    """The function has a form for which we have no readable CUDA."""


@dataclass
class Line:
    """A statement, or the head of one that has a `body`.

    Attributes:
        declares: The variable that it declares, if any.
        reasons: Why it is there, for a comment.
    """

    text: str
    declares: int | None = None
    reasons: tuple[Reason, ...] = ()
    pragma: str = ""
    body: list[Line] | None = None
    orelse: list[Line] = field(default_factory=list)

    @property
    def is_loop(self) -> bool:
        return self.text.startswith(("for ", "while "))


class Variables:
    """Numbers the variables of one function, and keeps the name that each would like."""

    def __init__(self) -> None:
        self.wishes: list[str] = []

    def new(self, wish: str) -> int:
        self.wishes.append(wish)
        return len(self.wishes) - 1


def variable(number: int) -> str:
    return f"«{number}»"


def walk(lines: Iterable[Line]) -> Iterator[Line]:
    for line in lines:
        yield line
        yield from walk([*(line.body or ()), *line.orelse])


def variables_in(lines: Iterable[Line]) -> list[int]:
    return [int(number) for line in walk(lines) for number in VARIABLE.findall(line.text)]
