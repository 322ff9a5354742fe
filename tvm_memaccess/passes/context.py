"""What a pass knows about the function that it rewrites, and where it records its decisions."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any, TypeVar

import tvm
from tvm import tirx

from ..analysis.kernel import Kernel
from ..analysis.reader import read_kernel
from ..core.arch import Arch, arch_of
from ..core.choices import Choice
from ..core.decisions import Decision, Lever, Refusal
from ..core.errors import warn
from ..core.options import Options
from ..ir.nodes import attributes_in, kernels_in

T = TypeVar("T")

# An attribute inside a kernel's launch, whose node is a reason code and whose value is the reason in words.
# It is in the IR, and not in the context, because TVM's passes copy and delete kernels.
OBSTACLE = "memaccess.obstacle"
# With these obstacles, an added barrier could deadlock the kernel or be missed by some threads.
NO_NEW_BARRIERS = ("hand-synchronised", "unmodelled", "early-exit", "roles", "stock")


class Freedom(IntEnum):
    """What the automatic passes may do to a kernel."""

    NONE = 0
    ADD_BARRIERS = 1  # It keeps stock TVM's barriers, buffers and loops.
    ALL = 2


class Mode(Enum):
    """How a function is lowered again, after lowering it in full has failed."""

    KEEP_TVM_PIPELINE = auto()  # for one loop that we took over from TVM and could not pipeline
    NO_PIPELINES = auto()
    STOCK = auto()  # with none of the automatic passes


class Retry(Exception):
    """Raised by a pass to have its function lowered again from the start. Earlier modes stay in force."""

    def __init__(self, mode: Mode, why: Refusal, loop: int | None = None) -> None:
        self.mode = mode
        self.why = why
        self.loop = loop


@dataclass(frozen=True)
class Context:
    """One function's target and options, the values that passes hand on, and their decisions.

    Attributes:
        is_automatic: Whether `ma.compile` scheduled the function, in any way.
        by_a_rule: Whether one of our rules wrote it.
        is_default_style: Whether it is written with `T.device_entry` or tile primitives.
        retries: Why this is not the first attempt.
        decisions: The decisions for the whole module so far.
        expected: For a decision, how the PTX that it should leave starts. The report looks for that.
    """

    name: str
    target: tvm.target.Target
    options: Options
    choice: Choice = field(default_factory=Choice)
    is_automatic: bool = False
    by_a_rule: bool = False
    is_default_style: bool = False
    retries: tuple[Retry, ...] = ()
    decisions: list[Decision] = field(default_factory=list)
    expected: dict[Decision, str] = field(default_factory=dict)
    _values: dict[type, Any] = field(default_factory=dict, init=False)
    _kernels: dict[tirx.AttrStmt, Kernel] = field(default_factory=dict, init=False)
    _obstacles: dict[tirx.AttrStmt, Refusal | None] = field(default_factory=dict, init=False)

    def put(self, value: object) -> None:
        """Hands a value to later passes. Its type is declared by the one pass that makes it."""
        self._values[type(value)] = value

    def get(self, kind: type[T]) -> T:
        """The value of that type. If its pass was skipped, it is the type's default."""
        return self._values[kind] if kind in self._values else kind()

    @cached_property
    def arch(self) -> Arch:
        return arch_of(self.target, self.options.device)

    def retried(self, mode: Mode, loop: int | None = None) -> Refusal | None:
        """Why the function is being lowered in that mode, if it is."""
        return next((retry.why for retry in self.retries if (retry.mode, retry.loop) == (mode, loop)), None)

    @property
    def untouched(self) -> bool:
        return bool(self.retried(Mode.STOCK))

    @property
    def is_as_written(self) -> bool:
        """Whether it gets no barrier, and none of TVM's passes for schedules."""
        return self.is_default_style and self.untouched

    def obstacle(self, launch: tirx.AttrStmt) -> Refusal | None:
        """Why the passes must leave this kernel alone, if they must. `check_eligibility` finds that."""
        if launch not in self._obstacles:
            found = (Refusal(str(mark.node), mark.value.value) for mark in attributes_in(launch, OBSTACLE))
            self._obstacles[launch] = self.retried(Mode.STOCK) or next(found, None)
        return self._obstacles[launch]

    def freedom(self, launch: tirx.AttrStmt) -> Freedom:
        if not (why := self.obstacle(launch)):
            return Freedom.ALL
        return Freedom.NONE if why.code in NO_NEW_BARRIERS else Freedom.ADD_BARRIERS

    def read(self, func: tirx.PrimFunc, launch: tirx.AttrStmt) -> Kernel:
        """The kernel's tree, which is built again only if a pass has changed the kernel."""
        self._kernels[launch] = read_kernel(func, launch, self._kernels.get(launch))
        return self._kernels[launch]

    def kernels(self, func: tirx.PrimFunc, least: Freedom = Freedom.ALL) -> list[Kernel]:
        """The kernels that allow at least that freedom. With `Freedom.NONE`, all that can be read."""
        launches = kernels_in(func.body)
        for stale in self._kernels.keys() - set(launches):
            del self._kernels[stale]
        found = []
        for launch in launches:
            try:
                if self.freedom(launch) >= least:
                    found.append(self.read(func, launch))
            except Refusal:
                if least > Freedom.NONE:
                    raise
        return found

    def did(self, lever: Lever, subject: str, code: str, message: str, expect: str | None = None) -> None:
        self.decisions.append(Decision(self.name, lever, subject, True, code, message))
        if expect:
            self.expected[self.decisions[-1]] = expect

    def declined(self, lever: Lever, subject: str, why: Refusal) -> None:
        self.decisions.append(Decision(self.name, lever, subject, False, why.code, why.message))

    def warn(self, lever: Lever, subject: str, why: Refusal) -> None:
        self.declined(lever, subject, why)
        warn(f"{self.name}: {subject}: {why.message}")
