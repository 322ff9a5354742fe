"""A kernel as the analyses see it: a tree of statements, each with the bytes that it touches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from functools import cached_property
from typing import Any

from tvm import ir, tirx

from ..core.arch import WARP_SIZE
from ..core.policy import Policy
from ..ir.nodes import ACCESS_PTR, buffer_of, bytes_of, calls_in, name_of
from .terms import Symbol, Term, flat_index, substitute

SHARED_ALIGNMENT = 128  # bytes, at a multiple of which each shared buffer and each stage is taken to start


class Scope(IntEnum):
    """A group of threads: the one that a hazard stays within, or the one that agrees on a value."""

    NONE = 0
    THREAD = 1
    WARP = 2
    BLOCK = 3


class Kind(Enum):
    READ = "read"
    WRITE = "write"
    ATOMIC = "atomic"


@dataclass(frozen=True)
class Launch:
    threads: tuple[Symbol, ...]  # x, y and z
    blocks: int | None  # None if the grid is symbolic
    grid: tuple[Symbol, ...] = ()  # the other axes that are bound, each named by its tag

    @cached_property
    def size(self) -> int:
        return int(self.thread.hi) + 1

    @cached_property
    def thread(self) -> Term:
        """The flat thread index. A warp is 32 consecutive values of it."""
        return flat_index(reversed(self.threads))

    @property
    def domains(self) -> dict[Symbol, range]:
        return {axis: range(axis.count) for axis in self.threads}

    @property
    def widest(self) -> Scope:
        return Scope.BLOCK if self.size > WARP_SIZE else Scope.WARP if self.size > 1 else Scope.THREAD


@dataclass(frozen=True, eq=False)
class Storage:
    """An allocation or an argument; all its views share it. `root` is None for "any global memory"."""

    name: str
    scope: str
    root: ir.Var | None = None

    @property
    def shared(self) -> bool:
        return self.scope.startswith("shared")

    @property
    def is_global(self) -> bool:
        return self.scope.startswith("global")


ANY_GLOBAL = Storage("any global memory", "global")
FENCE = Storage("a fence", "global")
SET_APART = Storage("shared memory that is ordered by hand", "by hand")


@dataclass(frozen=True)
class Pattern:
    """The bytes [address, address + width), touched wherever all guards hold."""

    address: Term
    width: int
    guards: tuple[Term, ...]

    def substitute(self, mapping: dict[Any, Term]) -> Pattern:
        guards = tuple(substitute(guard, mapping) for guard in self.guards)
        return Pattern(substitute(self.address, mapping), self.width, guards)


@dataclass(frozen=True, eq=False)
class Access:
    """One read, write or atomic update of memory.

    Attributes:
        pattern: The bytes that it touches.
        elements: The same for one element of a vector, whose position in it is the symbol `element`.
        node: The load or store, or None if a call makes the access through a pointer.
        collective: The warp makes it together, so any lane may touch any lane's bytes.
        commutes: Atomics with the same non-empty label need no order among themselves.
        marked: The user chose its instruction, so it must stay a load or store.
        hint: Its policy, if that is all that marks it, and is only about speed.
        phase: For a user's asynchronous copy, "issue" where it starts, which must follow earlier accesses,
            and "landing" at each wait, which must precede later ones.
        address: If one of our operations makes the access, its pointer operand.
        result: For a load, the term that stands for its value.
    """

    storage: Storage
    kind: Kind
    pattern: Pattern
    elements: Pattern
    step: Step
    node: Any = None
    element: Symbol | None = None
    collective: bool = False
    commutes: str = ""
    marked: bool = False
    hint: Policy | None = None
    phase: str = ""
    address: ir.Expr | None = None
    result: Term | None = None

    @property
    def writes(self) -> bool:
        return self.kind is not Kind.READ

    @property
    def length(self) -> int:
        return self.element.count if self.element else 1

    @property
    def name(self) -> str:
        return self.storage.name if self.node is None else str(self.buffer.name)

    @property
    def buffer(self) -> ir.Var:
        """The view that a load or store goes through."""
        return buffer_of(self.node)


@dataclass(eq=False)
class Node:
    stmt: tirx.Stmt
    parent: Node | None = field(repr=False)

    @property
    def children(self) -> list[Node]:
        return []

    @cached_property
    def ancestors(self) -> tuple[Node, ...]:
        """The nodes around this one, outermost first."""
        return (*self.parent.ancestors, self.parent) if self.parent else ()

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(node for node in self.ancestors if isinstance(node, Loop))

    @property
    def control(self) -> Scope:
        """The largest group of threads that is sure to reach this node together."""
        return min((n.agreement for n in self.ancestors if isinstance(n, Control)), default=Scope.BLOCK)


@dataclass(eq=False)
class Step(Node):
    """A simple statement, or the condition of the branch or loop `owner`. `position` is in source order."""

    position: int = 0
    guards: tuple[Term, ...] = ()
    owner: Control | None = None
    accesses: list[Access] = field(default_factory=list)
    choices: list[Term] = field(default_factory=list)  # the conditions inside its expressions
    is_apart: bool = False  # It is in a stretch between two `ops.BY_HAND`.


@dataclass(eq=False)
class Barrier(Node):
    """A barrier. An `origin` of "user" or "pipeline" may be narrowed, "tvm" is placed anew, "fixed" stays."""

    scope: Scope
    origin: str


@dataclass(eq=False)
class Group(Node):
    """A statement with a body. One that is no branch or loop is an AttrStmt."""

    body: list[Node] = field(default_factory=list)

    @property
    def children(self) -> list[Node]:
        return self.body


@dataclass(eq=False)
class Control(Group):
    """A branch or a loop. `agreement` is the largest group of threads sure to go the same way."""

    header: Step = field(init=False)
    agreement: Scope = Scope.BLOCK

    @cached_property
    def accesses(self) -> list[Access]:
        return accesses_in([self])


@dataclass(eq=False)
class Branch(Control):
    orelse: list[Node] = field(default_factory=list)
    condition: Term = field(init=False)

    @property
    def children(self) -> list[Node]:
        return self.body + self.orelse


@dataclass(eq=False)
class Loop(Control):
    """A loop whose `counter` starts at 0. Its body ends with a step that stands for the next test."""

    counter: Symbol = field(init=False)
    trips: Term = field(init=False)
    body_guards: tuple[Term, ...] = ()

    @property
    def constant_trips(self) -> int | None:
        return None if self.trips.parts else self.trips.const


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from walk(node.children)


def ungrouped(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that run one after another, with each AttrStmt replaced by its body."""
    return [n for node in nodes for n in (ungrouped(node.body) if type(node) is Group else [node])]


def accesses_in(nodes: Iterable[Node]) -> list[Access]:
    steps = (node.header if isinstance(node, Control) else node for node in walk(nodes))
    return list(dict.fromkeys(a for step in steps if isinstance(step, Step) for a in step.accesses))


def most_trips(loops: Iterable[Loop]) -> float:
    return math.prod(loop.trips.hi for loop in loops)


def counters(loops: Iterable[Loop]) -> frozenset[Symbol]:
    return frozenset(loop.counter for loop in loops)


@dataclass(eq=False)
class Kernel:
    """One kernel launch, as a tree.

    Attributes:
        root: The outermost thread binding.
        body: The innermost one, in which every thread index is in scope.
        noalias: Different arguments are different memory.
        storages: The storage behind each buffer.
        definitions: The step that gives each variable, and each scalar assigned only once, its value.
        obstacles: A reason code and a message for each thing that the analysis cannot model.
        host: The host's declarations that it may use.
        by_hand: The statements with which threads order shared memory by their own means.
        spins: The loops that may wait for another thread to write.
    """

    root: Group
    body: Group
    launch: Launch
    noalias: bool
    storages: dict[ir.Var, Storage]
    definitions: dict[ir.Var, Step]
    obstacles: dict[str, str]
    host: list[tirx.Stmt]
    by_hand: list[Node]
    spins: list[Loop]

    @cached_property
    def accesses(self) -> list[Access]:
        return accesses_in([self.root])

    @cached_property
    def barriers(self) -> list[Barrier]:
        return [node for node in walk([self.root]) if isinstance(node, Barrier)]

    @cached_property
    def allocations(self) -> dict[Storage, Step]:
        steps = (n for n in walk([self.root]) if isinstance(n, Step) and isinstance(n.stmt, tirx.AllocBuffer))
        return {self.storages[step.stmt.buffer]: step for step in steps}

    @cached_property
    def sizes(self) -> dict[Storage, int]:
        """Bytes in each allocation of constant size."""
        sizes = {storage: bytes_of(step.stmt.buffer) for storage, step in self.allocations.items()}
        return {storage: int(size) for storage, size in sizes.items() if size < math.inf}

    def accesses_to(self, storage: Storage) -> list[Access]:
        return [access for access in self.accesses if access.storage is storage]

    def is_viewed_plainly(self, storage: Storage) -> bool:
        """Whether each use names a buffer that starts where the storage does, so a pass can redirect it."""
        views = [n.stmt for n in walk([self.root]) if isinstance(n.stmt, tirx.DeclBuffer)]
        calls = [access.step.stmt for access in self.accesses_to(storage) if access.node is None]
        return (
            all(tirx.is_buffer_var(var) for var, its in self.storages.items() if its is storage)
            and all(name_of(v.data) == "tirx.buffer_data" for v in views if self.is_about(v, storage))
            and all(calls_in(call, ACCESS_PTR, "tirx.address_of") for call in calls)
        )

    def is_about(self, stmt: tirx.Stmt, storage: Storage) -> bool:
        """Whether the statement allocates, declares or stores to the storage."""
        return hasattr(stmt, "buffer") and self.storages.get(stmt.buffer) is storage

    def may_alias(self, a: Storage, b: Storage) -> bool:
        both_global = a.is_global and b.is_global
        return a is b or (both_global and (not self.noalias or ANY_GLOBAL in (a, b)))


def aligned_size(size: float) -> int:
    """Rounds a number of bytes up to a multiple of SHARED_ALIGNMENT."""
    return -(-int(size) // SHARED_ALIGNMENT) * SHARED_ALIGNMENT


def base_alignment(accesses: list[Access]) -> int:
    buffers: list[ir.Var] = [buffer for a in accesses for buffer in (a.buffer, a.storage.root)]
    return math.gcd(*(buffer.data_alignment for buffer in buffers if tirx.is_buffer_var(buffer)))
