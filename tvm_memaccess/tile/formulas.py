"""The tile language for rules, which load and store formulas, and state what an author may leave open."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import ir, tirx

from ..compute.vector_code import VectorCode
from ..core.arch import Arch
from .language.recording import recorder, recording
from .language.values import Tile
from .planning.inlining import inline_single_uses, with_scalars_inlined
from .planning.plan import plan_walk
from .planning.roles import Roles
from .program import ByThread, Load, Place, Scalars, Settings, Shape, Store, Walk, new_tile
from .writers.roles import RolesWriter
from .writers.staged import StagedWriter


def write_tasks(
    count: ir.Expr, task: Callable[[ir.Var, ir.Var], None], settings: Settings, arch: Arch
) -> tirx.Stmt:
    """The kernel for a `task`, which gets its number and the block's rank in its cluster.

    Raises Refusal if the stated roles cannot hold its tiles.
    """
    variables = [ir.Var(name, count.ty) for name in ("number", "rank")]
    with recording() as ops:
        for _ in recorder().walk(Walk(args=[count], vars=variables, settings=settings)):
            task(*variables)
    (walk,) = with_scalars_inlined(ops)
    inline_single_uses(walk)
    if isinstance(settings.roles, Roles):
        return RolesWriter(plan_walk(walk, arch, True), settings.roles).kernel()
    return StagedWriter(plan_walk(walk, arch, False)).kernel()


def define(code: VectorCode) -> None:
    """Has all warps compute the scalars that the code names."""
    recorder().add(Scalars(args=[], stmts=code.stmts))


def loop(trips: ir.Expr) -> Iterator[ir.Var]:
    return recorder().loop(trips)


def load(name: str, value: ir.Expr, place: Place, shape: Shape) -> Tile:
    """Any expression over a window's axes, with zeros outside."""
    args = [value, tirx.const(0, value.ty.dtype), tirx.const(True)]
    return Tile(
        Load(args=args, shape=shape, result=new_tile(name, shape, value.ty.dtype), place=place), shape
    )


def store(
    pairs: Sequence[Sequence[ir.Expr]], place: Place, shape: Shape, where: ir.Expr | bool = True
) -> None:
    """Pairs of a target and a value over a window's axes. The values may have elements of tiles."""
    first, *others = pairs
    args = [*first, tirx.convert(where), *(expr for pair in others for expr in pair)]
    recorder().add(Store(args=args, shape=shape, place=place))


def by_thread(write: Any, *tiles: Tile) -> Tile:
    """A tile like the first, whose statements `write` gives as a `ByThread` describes."""
    shape = tiles[0].shape
    result = new_tile("tile", shape, tiles[0].dtype)
    return Tile(ByThread(args=[x.element for x in tiles], shape=shape, result=result, write=write), shape)
