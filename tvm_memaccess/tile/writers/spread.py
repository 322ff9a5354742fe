"""Writes a kernel that states how threads share its formulas. Those of one scope share their loads."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tvm import ir, tirx

from ...compute.reducers import OnlineSoftmax, assign, merged, updated
from ...compute.vector_code import VectorCode
from ...ir.build import sequence
from ..parts.across import across_threads, filled, is_first_copy
from ..parts.clusters import leave_cluster, reduce_over_cluster
from ..parts.spreads import Box
from ..parts.tiles import Fragment
from ..planning.plan import Plan
from ..program import Access, Fold, Load, Merge, Op, Store, of_kind
from .staged import StagedWriter

Values = list[list[ir.Expr]]  # of each formula at each point of a box


class SpreadWriter(StagedWriter):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.vectors = plan.walk.settings.code.fresh()
        self.exchanged: list[ir.Var] = []  # what the other blocks of the cluster read

    @contextlib.contextmanager
    def inside(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        outer, self.vectors = self.vectors, self.vectors.fresh()
        with super().inside(wrap):
            yield
        self.vectors = outer

    def write_task(self) -> None:
        super().write_task()
        if self.exchanged:
            self.emit(leave_cluster(self.exchanged)[1])

    def write(self, op: Op) -> None:
        if isinstance(op, Fold):
            self._fold(op)
        elif isinstance(op, Merge):
            self._merge(op)
        else:
            super().write(op)

    def _visit(
        self,
        op: Access,
        values: Sequence[ir.Expr],
        guard: ir.Expr,
        use: Callable[[VectorCode, Box, Values], tirx.Stmt],
    ) -> None:
        spread = op.placed.spread
        assert spread
        spread = replace(spread, repeats_rows=spread.repeats_rows and isinstance(op, Fold))
        (guard, *values), inputs = self.inputs([guard, *values], spread.layout)

        def evaluated(code: VectorCode, box: Box) -> tirx.Stmt:
            return use(code, box, spread.evaluate(code, values, box))

        spread.write(op.placed.window, self.threads.x, inputs, guard, self.vectors, evaluated)
        self.emit(*self.vectors.stmts)
        self.vectors.stmts.clear()

    def _started(self, op: Op, starts: Sequence[ir.Expr]) -> list[Fragment]:
        """The registers for all of the operation's results, with those values."""
        first = self.registers(op)
        results = [first, *(self.new_fragment(op.result.name, x.ty.dtype, first.layout) for x in starts[1:])]
        layout = self.plan.layouts.get(op, first.layout)
        for result, start in zip(results, starts, strict=True):
            self.emit(filled(result, self.element(start, layout)))
        self.results[op.result] = results
        return results

    def load(self, op: Load, result: Fragment) -> None:
        def loading(_: VectorCode, box: Box, values: Values) -> tirx.Stmt:
            return sequence(map(assign, map(result.load, box.owns), values[0]))

        self.set(result, op.args[1])
        self._visit(op, op.args[:1], op.args[2], loading)

    def store(self, op: Store) -> None:
        targets, values = zip(*op.pairs, strict=True)

        def storing(code: VectorCode, box: Box, each: Values) -> tirx.Stmt:
            return sequence(code.stores(to, box.points, own) for to, own in zip(targets, each, strict=True))

        is_first = is_first_copy(self.plan.layouts[op], self.threads.x)
        self._visit(op, values, tirx.all(op.args[2], is_first), storing)

    def _fold(self, op: Fold) -> None:
        count = len(op.batch)
        partials = self._started(op, op.args[:count])

        def folding(_: VectorCode, box: Box, values: Values) -> tirx.Stmt:
            terms = list(zip(box.owns, zip(*values, strict=True), strict=True))
            stmts = []
            for row in dict.fromkeys(own[0] for own in box.owns):
                totals = [partial.load((row, 0)) for partial in partials]
                stmts += updated(op.batch, totals, [x for own, x in terms if own[0] == row], op.in_order)
            return sequence(stmts)

        self._visit(op, op.args[count:], tirx.const(True), folding)

    def _merge(self, op: Merge) -> None:
        totals, walk = self._started(op, op.args), self.plan.walk
        bits = [part.stride for part in self.plan.layouts[op].parts(1)]
        merge = functools.partial(merged, op.batch)
        commutes = not any(isinstance(formula.combine, OnlineSoftmax) for formula in op.batch)
        self.emit(across_threads(totals, bits, merge, self.thread, self.exchange, commutes))
        if (blocks := walk.settings.cluster) > 1:
            buffers = [total.buffer for total in totals]
            shared, stmts = reduce_over_cluster(op.batch, buffers, blocks, self.threads.x.equal(0))
            self.exchanged += shared
            self.emit(*stmts)
            if op is of_kind(walk.body, Merge)[-1]:
                self.emit(leave_cluster(self.exchanged)[0])
