"""Cuts the columns of a task's rows into pieces, each of which is one tile."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tvm import ir, tirx

from ...compute.axes import stride_of
from ...compute.computation import Axes, Formula, size_of
from ...compute.vector_code import Point
from ...ir.build import substitute
from ...ir.nodes import constant
from ...tile import formulas as tile
from ...tile.language.values import Tile
from ...tile.parts.spreads import Evaluate, Spread
from ...tile.parts.tiles import Window
from ...tile.program import Place
from .config import RowConfig


class Piece(NamedTuple):
    """`at` gives the columns' axes in terms of the place's."""

    place: Place
    at: Point

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.place.spread
        return self.place.spread.layout.shape


def totals_over(
    pieces: Iterable[Piece], batch: list[Formula], config: RowConfig, earlier: dict[ir.Var, Tile]
) -> dict[ir.Var, Tile]:
    """The result of each reduction in the batch, by its buffer. Their terms may use `earlier` results."""
    partials = tile.starts(batch, config.layout(1, 1))
    for piece in pieces:
        terms = [replace(f, value=substitute(tile.from_tiles(f.value, earlier), piece.at)) for f in batch]
        partials = tile.fold(terms, partials, piece.place)
    return dict(zip((f.target.source for f in batch), tile.merge(batch, partials), strict=True))


@dataclass
class Rows:
    """The rows of a task, from `top` on. Of the `parts` tasks that share them, it is `part`.

    Attributes:
        lead: The load whose alignment decides where an unaligned row is cut.
        may_repeat: Threads past the last row may load it again.
    """

    config: RowConfig
    axes: Axes
    top: ir.Expr
    part: ir.Expr
    parts: int
    lead: ir.TensorLoad | None
    evaluate: Evaluate
    may_repeat: bool

    def __post_init__(self) -> None:
        self._walks = 0
        self._inner, self._edge = (ir.Var(name, self.top.ty) for name in ("inner", "edge"))

    def place(
        self,
        columns: Axes,
        first: ir.Expr,
        vector: int,
        count: int,
        edges: Literal["clamped", "guarded"] = "clamped",
    ) -> Place:
        """Each thread has `count` vectors of the columns from `first` on."""
        layout = self.config.layout(vector, count)
        window = Window(
            (self.axes, columns), (self.top, first), (layout.shape[0], layout.shape[1] * self.parts), {}
        )
        box = self.config.rows_per_thread, vector
        repeats = self.may_repeat and edges == "clamped"
        return Place(window, spread=Spread(layout, box, edges, self.evaluate, repeats))

    def once(self) -> Place:
        """The place of one value for each row."""
        layout, zero = self.config.layout(1, 1).along((0, None)), self.top * 0
        window = Window((self.axes, {ir.Var("unit", zero.ty): zero + 1}), (self.top, zero), layout.shape, {})
        return Place(window, spread=Spread(layout, (self.config.rows_per_thread, 1), evaluate=self.evaluate))

    def pieces(self, columns: Axes) -> Iterator[Piece]:
        """Every second walk goes backwards, to start with data that is cached."""
        self._walks += 1
        return self._within(columns, {}, self._walks % 2 == 0)

    def _within(self, columns: Axes, fixed: Point, backwards: bool) -> Iterator[Piece]:
        """A symbolic last axis goes inside loops over the others, so that nothing divides by it."""
        (outer, extent), *rest = columns.items()
        if rest and constant(rest[-1][1]) is None:
            for i in tile.loop(extent):
                yield from self._within(dict(rest), {**fixed, outer: i}, backwards)
        elif self.config.peeled:
            yield from self._peeled(outer, extent, fixed, backwards)
        else:
            yield from self._vectors(columns, fixed, backwards)

    def _vectors(self, columns: Axes, at: Point, backwards: bool) -> Iterator[Piece]:
        config = self.config
        count = config.chunks or config.unrolled
        width = config.threads_per_row * config.vector * count
        if config.chunks:  # The parts take turns, so that only the last turn can overhang.
            each = width // count
            for turn in range(count):
                yield Piece(self.place(columns, (turn * self.parts + self.part) * each, config.vector, 1), at)
            return
        steps = tirx.ceildiv(size_of(columns, self.top.ty.dtype), width * self.parts)
        for step in tile.loop(steps):
            first = ((steps - 1 - step if backwards else step) * self.parts + self.part) * width
            yield Piece(self.place(columns, first, config.vector, count), at)

    def _peeled(self, column: ir.Var, length: ir.Expr, fixed: Point, backwards: bool) -> Iterator[Piece]:
        """An unaligned row has vectors from its first aligned element on, and single ones at both ends."""
        vector, start = self.config.vector, length * 0
        if self.lead is not None and stride_of(self.lead.indices[0], column) == 1:
            start = substitute(self.lead.indices[0], {**fixed, column: start})
        head = tirx.ceildiv(start, vector) * vector - start
        middle = tirx.max(length - (vector - 1), 0) // vector * vector
        inner, edge = self._inner, self._edge
        yield from self._vectors({inner: middle}, {**fixed, column: head + inner}, backwards)
        threads = self.config.threads_per_row
        count = -(-2 * vector // (threads * self.parts))
        edges: Literal["clamped", "guarded"] = "clamped" if constant(length) else "guarded"
        place = self.place({edge: length - middle}, self.part * (threads * count), 1, count, edges)
        yield Piece(place, {**fixed, column: tirx.Select(edge < head, edge, edge + middle)})
