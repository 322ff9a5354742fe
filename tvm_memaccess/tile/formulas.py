"""The tile language for rules, which load and store formulas, and state what an author may leave open."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import ir, tirx

from ..compute.computation import Formula
from ..compute.vector_code import VectorCode
from ..core.arch import Arch
from ..core.errors import MemaccessError
from ..ir.build import mapped
from ..ir.layout import Layout
from .language.recording import recorder, recording
from .language.values import Tile, computed
from .planning.inlining import inline_single_uses, with_scalars_inlined
from .planning.plan import plan_walk
from .planning.roles import Roles
from .program import (
    ByThread,
    Fold,
    Load,
    Merge,
    Op,
    Part,
    Place,
    Scalars,
    Scan,
    Settings,
    Shape,
    Store,
    Walk,
    new_tile,
)
from .writers.roles import RolesWriter
from .writers.spread import SpreadWriter
from .writers.staged import StagedWriter


def write_tasks(
    count: ir.Expr, task: Callable[[ir.Var, ir.Var], None], settings: Settings, arch: Arch
) -> tirx.Stmt:
    """The kernel for a `task`, which gets its number and the block's rank in its cluster.

    Raises Refusal if the stated roles cannot hold its tiles.
    """
    variables = [ir.Var(name, count.ty) for name in ("number", "rank")]
    try:
        with recording() as ops:
            for _ in recorder().walk(Walk(args=[count], vars=variables, settings=settings)):
                task(*variables)
    except MemaccessError as error:  # The mistake is not the user's, so another schedule may be tried.
        raise RuntimeError(str(error)) from error
    (walk,) = with_scalars_inlined(ops)
    inline_single_uses(walk)
    if isinstance(settings.roles, Roles):
        return RolesWriter(plan_walk(walk, arch, True), settings.roles).kernel()
    return (SpreadWriter if settings.threads else StagedWriter)(plan_walk(walk, arch, False)).kernel()


def define(code: VectorCode, goes_on: ir.Expr | bool = True) -> None:
    """Has all warps compute the scalars that the code names. The task ends there unless it `goes_on`."""
    recorder().add(Scalars(args=[], stmts=code.stmts, goes_on=goes_on))


def loop(trips: ir.Expr) -> Iterator[ir.Var]:
    return recorder().loop(trips)


def load(
    name: str,
    value: ir.Expr,
    place: Place,
    shape: Shape,
    other: ir.Expr | None = None,
    where: ir.Expr | bool = True,
) -> Tile:
    """Any expression over a window's axes, with `other` or zeros outside."""
    args = [value, tirx.const(0, value.ty.dtype) if other is None else other, tirx.convert(where)]
    return Tile(
        Load(args=args, shape=shape, result=new_tile(name, shape, value.ty.dtype), place=place), shape
    )


def from_tiles(value: ir.Expr, tiles: dict[ir.Var, Tile]) -> ir.Expr:
    """The formula's value, with a tile's element in place of each load of those buffers."""

    def swap(load: ir.TensorLoad) -> ir.Expr:
        return tiles[load.source].element.astype(load.ty.dtype) if load.source in tiles else load

    return mapped(value, (ir.TensorLoad, swap))


def _results(op: Op, shape: Shape, names: Sequence[str], dtypes: Sequence[Any]) -> list[Tile]:
    tiles = [new_tile(name, shape, dtype) for name, dtype in zip(names, dtypes, strict=True)]
    op.result = tiles[0]
    first = Tile(op, shape)
    parts = (Part(args=[first.element], shape=shape, result=x, number=i) for i, x in enumerate(tiles) if i)
    return [first, *(Tile(part, shape) for part in parts)]


def starts(batch: Sequence[Formula], layout: Layout) -> list[Tile]:
    """The partial results of reductions over a tile of that layout, before any term."""
    shape = layout.shape[0], layout.shape[1] // layout.own_shape[1]
    return [computed(shape, formula.start) for formula in batch]


def fold(
    batch: Sequence[Formula], partials: Sequence[Tile], place: Place, in_order: bool = False
) -> list[Tile]:
    """Each thread's partial results, with its terms of the formulas at a place."""
    shape = partials[0].shape
    args = [*(x.element for x in partials), *(formula.value for formula in batch)]
    op = Fold(args=args, shape=shape, place=place, batch=batch, in_order=in_order)
    return _results(op, shape, [f"{f.target.source.name}_own" for f in batch], [x.dtype for x in partials])


def merge(batch: Sequence[Formula], partials: Sequence[Tile]) -> list[Tile]:
    """Each row's totals, from the partial results of its threads and of a cluster's blocks."""
    op = Merge(args=[x.element for x in partials], shape=partials[0].shape, batch=batch)
    names = [f"{formula.target.source.name}_total" for formula in batch]
    return _results(op, (op.shape[0], 1), names, [x.dtype for x in partials])


def scan(terms: Tile, how: str, before: Tile, is_exclusive: bool) -> tuple[Tile, Tile]:
    """The running totals along rows that go on from `before`, and each row's whole total."""
    result, total = (
        new_tile("running", terms.shape, terms.dtype),
        new_tile("total", before.shape, terms.dtype),
    )
    args = [terms.element, before.element]
    op = Scan(args=args, shape=terms.shape, result=result, how=how, axis=1, is_exclusive=is_exclusive)
    running = Tile(op, terms.shape)
    return running, Tile(
        Part(args=[running.element], shape=before.shape, result=total, number=1), before.shape
    )


def store(
    pairs: Sequence[Sequence[ir.Expr]], place: Place, shape: Shape, where: ir.Expr | bool = True
) -> None:
    """Pairs of a target and a value over a window's axes. The values may have elements of tiles."""
    first, *others = pairs
    args = [*first, tirx.convert(where), *(expr for pair in others for expr in pair)]
    recorder().add(Store(args=args, shape=shape, place=place))


def by_thread(write: Any, like: Tile, args: Sequence[ir.Expr]) -> Tile:
    """A tile whose statements `write` gives, as a `ByThread` describes."""
    result = new_tile("tile", like.shape, like.dtype)
    return Tile(ByThread(args=list(args), shape=like.shape, result=result, write=write), like.shape)
