"""A tile kernel as a list of operations, before any thread or instruction is chosen.

A tile is a buffer of two axes, of which one with fewer has extents of 1. An operation's `args` are scalar
expressions for its element at (`ROW`, `COLUMN`). They read other tiles at those two variables, or at 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tvm import ir, tirx

from ..compute.computation import Formula
from ..compute.vector_code import VectorCode
from ..core.errors import MemaccessError
from ..core.policy import Policy
from ..ir import arithmetic
from ..ir.build import mapped, sequence, substitute
from ..ir.nodes import loads_in
from .parts.fetch import Matrix
from .parts.quantised import Quantised
from .parts.spreads import Spread
from .parts.tiles import Coordinates, Fragment, Window
from .planning.roles import Roles

ROW, COLUMN = AXES = ir.Var("i", "int32"), ir.Var("j", "int32")
Shape = tuple[int, ...]
T = TypeVar("T")
COMBINES = "sum", "prod", "max", "min"


def new_tile(name: str, shape: Shape, dtype: Any) -> ir.Var:
    return tirx.decl_buffer(shape, dtype, name, scope="local")


def shape_of(tile: ir.Var) -> Shape:
    return tuple(map(int, tile.shape))


def read(tile: ir.Var) -> ir.TensorLoad:
    return tile[tuple(axis if n > 1 else 0 for axis, n in zip(AXES, shape_of(tile), strict=True))]


def is_read(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.TensorLoad) and expr.source.scope() == "local" and len(expr.indices) == 2


def reads_in(exprs: Any) -> list[ir.TensorLoad]:
    return list(filter(is_read, loads_in(exprs)))


def axes_of(load: ir.TensorLoad) -> list[int | None]:
    """For each axis of the tile that is read, the reader's axis that runs along it."""
    return [0 if i.same_as(ROW) else 1 if i.same_as(COLUMN) else None for i in load.indices]


def turned(expr: ir.Expr) -> ir.Expr:
    """The element of the transposed tile."""
    return substitute(expr, {ROW: COLUMN, COLUMN: ROW})


def with_values(exprs: Any, values: dict[ir.Var, ir.Expr]) -> Any:
    """The expressions, with each read of those tiles replaced by its value."""

    def swap(load: ir.TensorLoad) -> ir.Expr:
        if load.source not in values:
            return load
        return substitute(values[load.source], dict(zip(AXES, load.indices, strict=True)))

    return mapped(exprs, (ir.TensorLoad, swap))


def combined(how: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Applies one of `COMBINES`. A maximum or a minimum keeps a NaN."""
    if how in ("max", "min") and "float" in a.ty.dtype:
        return (arithmetic.maximum if how == "max" else arithmetic.minimum)(a, b)
    return {"sum": tirx.Add, "prod": tirx.Mul, "max": tirx.Max, "min": tirx.Min}[how](a, b)


def identity(how: str, dtype: str) -> ir.Expr:
    """What one of `COMBINES` leaves every number unchanged with."""
    if how in ("sum", "prod"):
        return tirx.const(int(how == "prod"), dtype)
    if "float" in dtype:
        return tirx.const(-math.inf if how == "max" else math.inf, dtype)
    return (tirx.min_value if how == "max" else tirx.max_value)(dtype)


def mistake(line: str, words: str) -> MemaccessError:
    return MemaccessError(f"{line}: {words}.")


@dataclass(frozen=True)
class Place:
    """Where a tile lies in global memory, and how it is best moved.

    Attributes:
        contiguous: The tile's axis along which `vector` elements are adjacent and aligned.
        route: What TMA can fetch of it. None stands for cp.async.
        room: The shape of its copy in shared memory, if that is larger.
        across: The vectors of neighbouring lines are adjacent, rather than those of one line.
        is_load: The value is a load, perhaps under conditions, with no arithmetic on it.
        is_costly: The value is so long that its loop should not be unrolled.
        is_multicast: All blocks of a cluster need the same tile.
        is_unrounded: It is float32 that wgmma cannot read as it arrives, so it passes through registers.
        spread: How threads share it, if that is stated.
    """

    window: Window
    contiguous: int = 1
    vector: int = 1
    route: Matrix | Quantised | None = None
    room: Shape | None = None
    policy: Policy = field(default_factory=Policy)
    across: bool = False
    is_load: bool = True
    is_costly: bool = False
    is_multicast: bool = False
    is_unrounded: bool = False
    spread: Spread | None = None


@dataclass(frozen=True)
class Settings:
    """How a block runs a walk's tasks. What is None is inferred.

    Attributes:
        warps: Those that compute: their number, or those along a product's rows and along its columns.
        roles: Whether products use wgmma, with further warps that fetch; or how a block is shared out then.
        is_strict: Raise if the stages cannot be had.
        by_tf32: Float32 factors are rounded to TF32.
        by_fma: Products use no tensor cores.
        alternates: Resident blocks take every second round of tasks backwards, since tasks get shorter.
        has_barriers: Write the barriers for shared memory, for a lowering that does not place them.
        threads: Those of a block, in place of `warps`.
        cluster: How many blocks with adjacent numbers form one, if they have no roles.
        resident: How many blocks without roles an SM should have the registers for.
        code: Says which loads of formulas are harmless.
    """

    warps: int | tuple[int, int] | None = None
    stages: int | None = None
    roles: Roles | bool | None = None
    is_strict: bool = False
    by_tf32: bool = False
    by_fma: bool = False
    alternates: bool = False
    has_barriers: bool = False
    threads: int | None = None
    cluster: int = 1
    resident: int | None = None
    code: VectorCode = field(default_factory=VectorCode)


@dataclass(eq=False, kw_only=True)
class Op:
    """One operation, evaluated at each point of `shape`. `line` is where its author wrote it."""

    args: list[ir.Expr]
    shape: Shape = (1, 1)
    result: Any = None  # its tile, if it has one
    line: str = ""
    body: list[Op] = field(default_factory=list)

    @property
    def sources(self) -> list[ir.Var]:
        return [load.source for load in reads_in(self.args)]


class Map(Op):
    """`result = args[0]`."""


class Assign(Op):
    """The same at the end of a loop's body, for a tile that the next trip reads. A `Map` gave its start."""


@dataclass(eq=False, kw_only=True)
class Dot(Op):
    """`result = a @ b.T + c`, of the `args` a, b and c. The columns of the first two run along K."""

    depth: int


@dataclass(eq=False, kw_only=True)
class Along(Op):
    how: str
    axis: int


class Reduce(Along):
    """Combines `args[0]` along an axis, which has an extent of 1 in the result."""


@dataclass(eq=False, kw_only=True)
class Scan(Along):
    """Combines each element of `args[0]` with those before it along an axis, and with `args[1]` if given.

    Its second result is the total of each line.
    """

    is_exclusive: bool = False


@dataclass(eq=False, kw_only=True)
class Part(Op):
    """A further result of the operation whose first result `args[0]` reads."""

    number: int


@dataclass(eq=False, kw_only=True)
class Merge(Op):
    """Reduces the rows of its `args` together, as the formulas do. Each thread has one column of them.

    It has a result for each, which is also over the blocks of a cluster.
    """

    batch: Sequence[Formula]


@dataclass(eq=False, kw_only=True)
class Access(Op):
    """A load or a store. Its first argument is an element in global memory.

    As an author writes it, it has no `place`, and its last arguments are each index's lower and upper bound.
    With a place, its arguments are in terms of the window's axes.

    Attributes:
        is_ordered: It must follow the task's earlier accesses to that array.
    """

    place: Place | None = None
    is_ordered: bool = False

    @property
    def array(self) -> ir.Var:
        return self.args[0].source

    @property
    def ranges(self) -> list[tuple[ir.Expr, ir.Expr, ir.Expr]]:
        """Each index with its bounds, while the access has no place."""
        return list(zip(self.args[0].indices, self.args[3::2], self.args[4::2], strict=True))

    @property
    def placed(self) -> Place:
        assert self.place
        return self.place


class Load(Access):
    """`result = args[0]` where that exists and `args[2]` holds, and else `args[1]`."""


@dataclass(eq=False, kw_only=True)
class Store(Access):
    """`args[0] = args[1]` where that exists and `args[2]` holds. With a place, further pairs may follow.

    `how` is "store", "add", or "unique" for a store whose author promises that no element is hit twice.
    """

    how: str = "store"

    @property
    def pairs(self) -> list[tuple[ir.Expr, ir.Expr]]:
        rest = [*self.args[:2], *self.args[3:]]
        return list(zip(rest[::2], rest[1::2], strict=True))


@dataclass(eq=False, kw_only=True)
class Fold(Access):
    """Each thread adds its elements of some formulas to partial results, of which it has one for each row.

    The `args` are each formula's partial result and then each one's term. It has a result for each.
    """

    batch: Sequence[Formula]
    in_order: bool = False


@dataclass(eq=False, kw_only=True)
class Loop(Op):
    """Runs its body for each value of `var` below `args[0]`."""

    var: ir.Var


@dataclass(eq=False, kw_only=True)
class Scalars(Op):
    """Statements that define variables which are the same in all threads. What follows needs `goes_on`."""

    stmts: list[tirx.Stmt]
    goes_on: ir.Expr | bool = True


@dataclass(eq=False, kw_only=True)
class ByThread(Op):
    """A map that its author writes for one thread, whatever its layout.

    `write` gets the result, the thread, and a function from an argument's number and an own index to its
    value. It returns statements for the start of the loop's body, and those for here.
    """

    write: Callable[[Fragment, ir.Expr, Callable[[int, Coordinates], ir.Expr]], Sequence[tirx.Stmt]]


@dataclass(eq=False, kw_only=True)
class Walk(Op):
    """One kernel, whose body is a task for each value of the `vars`, each below its argument.

    Once its tasks are numbered, it has no `steps`. Its `vars` are then a task's number, and the block's rank
    in its cluster.

    Attributes:
        steps: The side of a task along each axis.
        cuts: An array of offsets that cuts the first axis. The last three `vars` are then a task's segment,
            and where that starts and ends.
    """

    vars: list[ir.Var]
    steps: Shape = ()
    cuts: ir.Var | None = None
    settings: Settings = field(default_factory=Settings)

    @property
    def scalars(self) -> tirx.Stmt:
        """The statements of all its `Scalars`."""
        return sequence(stmt for op in of_kind(self.body, Scalars) for stmt in op.stmts)


def every(ops: Sequence[Op]) -> Iterator[Op]:
    """The operations and those inside them, in order."""
    for op in ops:
        yield op
        yield from every(op.body)


def of_kind(ops: Sequence[Op], kind: type[T]) -> list[T]:
    return [op for op in every(ops) if isinstance(op, kind)]
