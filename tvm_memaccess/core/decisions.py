"""What a pass did or declined, as data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tvm import tirx

Lever = Literal[
    "schedule", "barrier", "shuffle", "reduction", "pipeline", "remap", "hint", "alias", "launch", "compile"
]


@dataclass(frozen=True)
class Decision:
    """One thing done, or left undone, in one function.

    Attributes:
        function: The PrimFunc's name in the module.
        lever: Which kind of rewrite.
        subject: The buffer, loop or barrier concerned.
        applied: Whether the code was changed.
        code: A stable name for the reason; docs/report.md lists them.
        message: The reason in words. Its wording may change.
    """

    function: str
    lever: Lever
    subject: str
    applied: bool
    code: str
    message: str


class Refusal(Exception):
    """Raised by an analysis that cannot prove a rewrite legal or worthwhile; its pass records it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


# The attribute of a function that `ma.compile` scheduled. Each line is a reason code and words.
SCHEDULE = "memaccess.schedule"
# The attribute of a function whose kernels are launched dependently: the positions of its weights.
DEPENDENT = "memaccess.dependent"
BY_A_RULE = "scheduled"  # Such a function has no barriers until the passes place them.


class Note(NamedTuple):
    """One line of the attribute `SCHEDULE`."""

    code: str
    words: str


def schedule_notes(func: tirx.PrimFunc) -> list[Note]:
    lines = (line.partition(" ") for line in str(func.attrs.get(SCHEDULE, "")).splitlines())
    return [Note(code, words) for code, _, words in lines]


def is_by_a_rule(func: tirx.PrimFunc) -> bool:
    return any(note.code == BY_A_RULE for note in schedule_notes(func))
