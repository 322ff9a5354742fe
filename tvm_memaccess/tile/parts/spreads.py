"""Straight-line code for a thread's elements of formulas, in which neighbours share their loads."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import tvm
import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import analyzer_over, is_awkward, size_of, unravel
from ...compute.vector_code import Point, VectorCode, below
from ...ir.build import sequence, substitute, when
from ...ir.layout import Layout
from ...ir.nodes import constant
from .boxes import Input
from .tiles import Coordinates, Window


class Box(NamedTuple):
    """Some of a thread's elements: their own indices, their points, and the condition that they exist."""

    owns: list[Coordinates]
    points: list[Point]
    exists: ir.Expr | bool


Evaluate = Callable[[VectorCode, Sequence[ir.Expr], Box], list[list[ir.Expr]]]  # each formula at each point
Use = Callable[[VectorCode, Box], tirx.Stmt]


def plainly(code: VectorCode, values: Sequence[ir.Expr], box: Box) -> list[list[ir.Expr]]:
    return [code.values(value, box.points) for value in values]


def row_layout(groups: int, rows: int, threads: int, vector: int, count: int, interleaved: bool) -> Layout:
    """Each of the `groups` has that many adjacent rows. Each of its `threads` has `count` vectors."""
    own = Layout(((), ()), 1).over_registers(0, rows).over_registers(1, vector)
    if interleaved:
        return own.over_threads(0, groups).over_threads(1, threads).over_registers(1, count)
    return own.over_threads(1, threads).over_threads(0, groups).over_registers(1, count)


@dataclass(frozen=True)
class Spread:
    """How threads share a window. Each box divides its sides' last axes, and is aligned to its size.

    Attributes:
        edges: With "clamped", a box past the edge loads the nearest one, so that no load is behind a branch.
            With "guarded", elements that exist under one condition go together. With "split", a box that is
            whole does, and any other is guarded.
        repeats_rows: A clamped row counts as existing, which does no harm if its results are not stored.
    """

    layout: Layout
    box: tuple[int, int]
    edges: Literal["clamped", "guarded", "split"] = "clamped"
    evaluate: Evaluate = plainly
    repeats_rows: bool = False

    def write(
        self,
        window: Window,
        thread: ir.Var,
        inputs: Mapping[ir.Var, Input],
        guard: ir.Expr,
        code: VectorCode,
        use: Use,
    ) -> None:
        """Adds to `code` what `use` gives for each box. An element also needs `guard` to exist."""
        for box in self._boxes(window, thread, inputs, code):
            if self.edges == "clamped":
                box = box._replace(exists=_both(box.exists, substitute(guard, box.points[0])))
                code.stmts.append(when(box.exists, use(code, box)))
                continue
            groups = _by_condition(box, guard)
            stmt = sequence(when(each.exists, _apart(code, use, each)) for each in groups)
            if self.edges == "split":
                stmt = tirx.IfThenElse(
                    _both(groups[0].exists, groups[-1].exists), _apart(code, use, box), stmt
                )
            code.stmts.append(when(box.exists, stmt))

    def _boxes(
        self, window: Window, thread: ir.Var, inputs: Mapping[ir.Var, Input], code: VectorCode
    ) -> Iterator[Box]:
        analyzer = analyzer_over({thread: tirx.const(self.layout.threads, thread.ty.dtype)})
        starts = (range(0, n, size) for n, size in zip(self.layout.own_shape, self.box, strict=True))
        for first in itertools.product(*starts):
            index = self.layout.own_element(thread, first)
            start, exists = dict(window.fixed), True
            for side, (axes, width) in enumerate(zip(window.sides, self.box, strict=True)):
                last = list(axes)[-1]
                counts = axes | {last: analyzer.simplify(axes[last] // width) if width > 1 else axes[last]}
                count = size_of(counts, thread.ty.dtype)
                place = window.corner[side] // width + analyzer.simplify(index[side] // width)
                inside = window.steps[side] == width or below(place, count, window.steps[side] // width)
                if inside is not True and not is_awkward(inside) and analyzer.can_prove(inside):
                    inside = True
                if inside is not True and self.edges == "clamped":
                    place = tirx.min(place, count - 1)
                if side or not self.repeats_rows:
                    exists = _both(exists, inside)
                start |= code.named(unravel(code.name("place", place), counts))
            owns: list[Coordinates] = []
            points: list[Point] = []
            lasts = [list(axes)[-1] for axes in window.sides]
            for j, i in itertools.product(*map(range, self.box[::-1])):
                owns.append(own := (first[0] + i, first[1] + j))
                at = {
                    var: start[var] * n + offset
                    for var, n, offset in zip(lasts, self.box, (i, j), strict=True)
                }
                points.append(
                    start
                    | at
                    | {var: value(own, (index[0] + i, index[1] + j)) for var, value in inputs.items()}
                )
            yield Box(owns, points, exists)


def _both(a: ir.Expr | bool, b: ir.Expr | bool) -> ir.Expr | bool:
    tests = [test for test in (a, b) if constant(test) != 1]
    return tirx.all(*tests) if tests else True


def _apart(code: VectorCode, use: Use, box: Box) -> tirx.Stmt:
    """What `use` gives, with loads of its own."""
    inner = code.fresh()
    stmt = use(inner, box._replace(exists=True))
    return sequence([*inner.stmts, stmt])


def _by_condition(box: Box, guard: ir.Expr) -> list[Box]:
    if constant(guard) == 1:
        return [box._replace(exists=True)]
    analyzer = tvm.sym.Analyzer()
    groups: dict[int, Box] = {}
    for own, point in zip(box.owns, box.points, strict=True):
        test = substitute(guard, point)
        test = test if is_awkward(test) else analyzer.simplify(test)
        group = groups.setdefault(tvm_ffi.structural_hash(test), Box([], [], _both(test, True)))
        group.owns.append(own)
        group.points.append(point)
    return list(groups.values())
