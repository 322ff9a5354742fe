"""What a pass did or declined, as data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tvm import ir, tirx

Lever = Literal[
    "fusion",
    "schedule",
    "barrier",
    "shuffle",
    "reduction",
    "pipeline",
    "remap",
    "hint",
    "alias",
    "launch",
    "compile",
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
SETTLED = "memaccess.settled"  # Of those positions, the ones that no kernel in flight writes.
UNCALLED = "memaccess.uncalled"  # Relax does not call such a function itself, though a KV cache may.
# The attribute of a rule's function: the nanoseconds that it should take, and the least that any could.
ESTIMATE = "memaccess.estimate"
# A module's attribute. By a function's name, it has a line for each producer that was not joined to it.
REFUSED = "memaccess.refused"
_SLOW_FACTOR, _NOTABLE_MICROS = 3, 5
BY_A_RULE = "scheduled"  # Such a function has no barriers until the passes place them.


class Note(NamedTuple):
    """One line of the attribute `SCHEDULE`."""

    code: str
    words: str


def _notes(text: object) -> list[Note]:
    lines = (line.partition(" ") for line in str(text).splitlines())
    return [Note(code, words) for code, _, words in lines]


def schedule_notes(func: tirx.PrimFunc) -> list[Note]:
    return _notes(func.attrs.get(SCHEDULE, ""))


def refusals_of(name: str, mod: ir.IRModule) -> list[Note]:
    """Why the planner left that function apart from those whose results it reads."""
    return _notes((mod.get_attr(REFUSED) or {}).get(name, ""))


@dataclass(frozen=True)
class Estimate:
    """The time that one call of a function should take, and what its bytes and its arithmetic need.

    Attributes:
        is_slow: The first is over three times the second, and longer than a few launches.
    """

    function: str
    micros: float
    least_micros: float
    is_slow: bool

    def __str__(self) -> str:
        words = f"about {self.micros:.1f} µs"
        if not self.is_slow:
            return words
        return f"{words}, which is slow: its bytes and its arithmetic need {self.least_micros:.1f}"


def estimate_of(name: str, func: tirx.PrimFunc) -> Estimate | None:
    if ESTIMATE not in func.attrs:
        return None
    micros, least = (int(nanos) / 1000 for nanos in func.attrs[ESTIMATE])
    return Estimate(name, micros, least, micros > max(_SLOW_FACTOR * least, _NOTABLE_MICROS))


def is_by_a_rule(func: tirx.PrimFunc) -> bool:
    return any(note.code == BY_A_RULE for note in schedule_notes(func))
