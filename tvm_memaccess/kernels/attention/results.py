"""Stores a tile's output, or its part of it if blocks split the keys."""

import math
from typing import Any, Protocol

from tvm import ir, tirx

from ...compute.vector_code import Point
from ...ir.build import substitute
from ...ir.nodes import constant
from ...tile import formulas as tile
from ...tile.language.values import Tile, computed
from ...tile.parts.tiles import Window
from ...tile.program import Place
from .problem import Attention, Split, TileWork


class Parts(Protocol):
    """Where the blocks that split a tile's keys store their parts."""

    @property
    def blocks(self) -> ir.Expr: ...

    @property
    def is_split(self) -> ir.Expr | bool:
        """Otherwise a block stores its results itself."""

    @property
    def outputs(self) -> ir.Var: ...

    @property
    def sums(self) -> ir.Var: ...

    def split_of(self, rank: ir.Expr) -> Split:
        """The share of the block that has that rank among a tile's."""

    def place_of(self, work: TileWork) -> ir.Expr:
        """Of a row's part, among those in the two buffers."""


def float32(number: float) -> ir.Expr:
    return tirx.const(number, "float32")


def inverse(problem: Attention, total: ir.Expr) -> ir.Expr:
    return 1 / total if problem.empty is None else tirx.Select(total.equal(0), float32(0), 1 / total)


def log_sums(problem: Attention, at: Point, top: ir.Expr, total: ir.Expr) -> list[tuple[ir.Expr, ir.Expr]]:
    if problem.log_sum is None:
        return []
    log_sum = top * (problem.unit * problem.log_unit) + tirx.log2(total) * problem.log_unit
    value = tirx.Select(total.equal(0), float32(problem.empty or 0), log_sum)
    return [(substitute(problem.log_sum, at), value)]


def store_results(work: TileWork, output: Tile, top: Tile, total: Tile, parts: Parts | None) -> None:
    """Stores the output, divided by its rows' sums, or the task's part of it if the keys are split."""
    problem, at = work.problem, work.for_rows()
    column, width, zero = problem.axes.column, problem.widths[1], work.top * 0

    def store(pairs: list[Any], shape: tuple[int, ...], where: ir.Expr | bool) -> None:
        columns = min(shape[1], width)
        window = Window((work.all_rows, {column: zero + columns}), (work.top, zero), shape, {})
        tile.store(pairs, Place(window, 1, math.gcd(columns, 8)), shape, where)

    is_split = parts.is_split if parts else False
    if parts:
        part = parts.place_of(work)
        store([(parts.outputs[part * width + column], output.element)], output.shape, is_split)
        store(
            [(parts.sums[part * 2 + i], x.element) for i, x in enumerate((top, total))], top.shape, is_split
        )
    if not constant(is_split):
        is_whole = tirx.Not(is_split) if parts else True
        value = (output * computed(top.shape, inverse(problem, total.element))).element
        store(
            [(substitute(problem.output, at), value.astype(problem.output.ty.dtype))], output.shape, is_whole
        )
        if pairs := log_sums(problem, at, top.element, total.element):
            store(pairs, top.shape, is_whole)
