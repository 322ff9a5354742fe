"""Runs the copies of a thread's statements in one lane, in the lockstep that the schedule's threads had."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tvm
from tvm import ir, tirx

from ...core.decisions import Refusal
from ...ir import ops
from ...ir.build import (
    bound_if,
    in_register,
    loop_like,
    mapped,
    renewed,
    sequence,
    substitute,
    when,
    with_body,
    zero,
)
from ...ir.foreign_calls import ALLREDUCE
from ...ir.nodes import allocated_in, calls_in, constant, loads_in, name_of, nodes_in
from ..remap.replicas import Replicas, Variables
from ..warp.reductions_plan import ReductionPlan, operands_of
from .exchanges import Exchanges
from .proof import TVM_SHUFFLES, WARP_CALLS

Guards = list[ir.Expr | bool]  # for each copy, whether it runs a statement

_WARP_OPERATIONS: dict[str, Callable[[ir.Expr, ir.Expr], ir.Expr]] = {
    "sum": tirx.Add,
    "max": tirx.Max,
    "min": tirx.Min,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


class Threads(Replicas):
    """The copies of `body`, in which `copy` takes each of the `values`. They all use one shared memory.

    A branch in which threads cooperate is opened: each statement inside is run for all the copies, under
    each copy's condition, before the next.

    Args:
        reductions: For `key_of` each reduction's values, its plan and the copies that only add a constant.
    """

    def __init__(
        self,
        body: tirx.Stmt,
        copy: ir.Var,
        values: list[int],
        exchanges: Exchanges,
        reductions: Mapping[Any, tuple[ReductionPlan, set[int]]],
        analyzer: tvm.sym.Analyzer,
    ) -> None:
        super().__init__(body, copy, values, filter(_is_shared, allocated_in(body)))
        self._exchanges = exchanges
        self._reductions = reductions
        self._analyzer = analyzer

    def _flows(self, stmt: tirx.Stmt | None, control: Variables) -> Iterator[tuple[Variables, Variables]]:
        """A reduction gives all its threads one result, and a shuffle may give each its own."""
        if isinstance(stmt, tirx.AttrStmt) and _is_reduction(stmt):
            results = operands_of(stmt.body.value, stmt.node)[1]
            indices = nodes_in([result.indices for result in results], ir.Var)
            yield control.union(indices), {result.source for result in results}
            return
        if isinstance(stmt, tirx.BufferStore | tirx.Bind) and calls_in(stmt, *WARP_CALLS):
            control = control | {self._copy}
        yield from super()._flows(stmt, control)

    def interleaved(self) -> tirx.Stmt:
        return self._together(self._body, [True] * len(self._copies))

    def _together(self, stmt: tirx.Stmt, guards: Guards) -> tirx.Stmt:
        everywhere = all(guard is True for guard in guards)
        if all(guard is False for guard in guards):
            return sequence([])
        if everywhere and not self._differs(stmt) and not calls_in(stmt, ALLREDUCE, *WARP_CALLS):
            return stmt
        match stmt:
            case tirx.SeqStmt():
                return sequence(self._together(inner, guards) for inner in stmt.seq)
            case tirx.AttrStmt() if _is_reduction(stmt):
                return self._reduction(stmt, guards)
            case tirx.AttrStmt() if not self._differs(stmt.node, stmt.value):
                return with_body(stmt, self._together(stmt.body, guards))
            case tirx.For() if self._is_common([stmt.min, stmt.extent], everywhere):
                return loop_like(stmt, body=self._together(stmt.body, guards))
            case tirx.While() if everywhere and not self._differs(stmt.condition):
                return tirx.While(stmt.condition, self._together(stmt.body, guards))
            case tirx.IfThenElse() if self._is_common(stmt.condition, everywhere):
                orelse = None if stmt.else_case is None else self._together(stmt.else_case, guards)
                return tirx.IfThenElse(stmt.condition, self._together(stmt.then_case, guards), orelse)
            case tirx.IfThenElse() if _cooperates(stmt):
                return self._opened(stmt, guards)
            case tirx.AllocBuffer() | tirx.DeclBuffer():
                return self._in_step(stmt)
            case tirx.Bind() | tirx.BufferStore():
                return self._assignment(stmt, guards)
            case tirx.AttrStmt():
                raise Refusal("not-plain", f"its attribute {stmt.attr_key} differs from thread to thread")
            case tirx.For() | tirx.While() if _cooperates(stmt):
                raise Refusal("divergent", "threads work together in a loop that they may not run alike")
        return self._guarded([self._of_copy(stmt, copy) for copy in self._copies], guards)

    def _is_common(self, test: Any, everywhere: bool) -> bool:
        """Whether all the copies would get one value, which is safe to compute though none of them runs."""
        return not self._differs(test) and (everywhere or not loads_in(test))

    def _of_copy(self, node: Any, copy: Mapping[ir.Var, ir.Expr]) -> Any:
        """The copy's own code, without the branches that it is sure to take or to skip."""

        def decided(branch: tirx.IfThenElse) -> tirx.Stmt:
            condition = self._decided(branch.condition)
            if not isinstance(condition, bool):
                return tirx.IfThenElse(condition, branch.then_case, branch.else_case)
            arm = branch.then_case if condition else branch.else_case
            return sequence([]) if arm is None else arm

        return renewed(mapped(substitute(node, copy), (tirx.IfThenElse, decided)))

    def _decided(self, condition: ir.Expr) -> ir.Expr | bool:
        if nodes_in(condition, ir.TensorLoad, ir.Call, tirx.FloatImm):
            return condition
        simple = self._analyzer.simplify(condition)
        return bool(simple.value) if isinstance(simple, tirx.IntImm) else condition

    def _guarded(self, stmts: list[tirx.Stmt], guards: Guards) -> tirx.Stmt:
        pairs = zip(guards, stmts, strict=True)
        return sequence(when(guard, stmt) for guard, stmt in pairs if guard is not False)

    def _held(
        self, name: str, values: list[ir.Expr], guards: Guards, stmts: list[tirx.Stmt]
    ) -> list[ir.Expr]:
        """A register for each copy's value. It has zero where the copy does not run."""
        registers = []
        for value, guard in zip(values, guards, strict=True):
            registers.append(in_register(name, value if guard is True else zero(value.ty.dtype), stmts))
            if not isinstance(guard, bool):
                stmts.append(when(guard, tirx.BufferStore(registers[-1].source, value, [0])))
        return registers

    def _opened(self, branch: tirx.IfThenElse, guards: Guards) -> tirx.Stmt:
        stmts: list[tirx.Stmt] = []
        conditions = [self._of_copy(branch.condition, copy) for copy in self._copies]
        if loads_in(branch.condition):  # The arms may change what it reads.
            conditions = self._held("is_taken", conditions, guards, stmts)
        for arm, tests in (branch.then_case, conditions), (branch.else_case, map(tirx.Not, conditions)):
            if arm is not None:
                inner = [_both(guard, self._decided(test)) for guard, test in zip(guards, tests, strict=True)]
                stmts.append(self._together(arm, inner))
        return sequence(stmts)

    def _assignment(self, stmt: tirx.Bind | tirx.BufferStore, guards: Guards) -> tirx.Stmt:
        stmts: list[tirx.Stmt] = []
        if isinstance(stmt, tirx.Bind):
            values = self._without_shuffles([stmt.value], guards, stmts)
            for copy, (value,), guard in zip(self._copies, values, guards, strict=True):
                var = copy[stmt.var]
                stmts.append(tirx.Bind(var, value) if guard is True else bound_if(guard, var, value))
            return sequence(stmts)
        parts = self._without_shuffles([stmt.value, *stmt.indices], guards, stmts)
        values = [part[0] for part in parts]
        if _is_shared(stmt.buffer) and any(load.source.same_as(stmt.buffer) for load in loads_in(stmt.value)):
            values = self._held("value", values, guards, stmts)  # All the threads read before any writes.
        buffers = (copy.get(stmt.buffer, stmt.buffer) for copy in self._copies)
        stores = [tirx.BufferStore(b, x, p[1:]) for b, x, p in zip(buffers, values, parts, strict=True)]
        return sequence([*stmts, self._guarded(stores, guards)])

    def _without_shuffles(self, exprs: list[ir.Expr], guards: Guards, stmts: list[tirx.Stmt]) -> list[Any]:
        """Each copy's expressions, with a register in place of each shuffle."""
        copies = [dict(copy) for copy in self._copies]

        def replaced(call: ir.Call) -> ir.Expr:
            if name_of(call) not in WARP_CALLS:
                return call
            own = [self._of_copy(call, copy) for copy in copies]
            values = self._held("sent", [each.args[1] for each in own], guards, stmts)
            self._exchanges.stmts = stmts
            result = ir.Var("shuffled", call.ty)
            for copy, value in zip(copies, self._exchanged(own, values, guards, stmts), strict=True):
                copy[result] = value
            return result

        exprs = [mapped(expr, (ir.Call, replaced)) for expr in exprs]
        return [[self._of_copy(expr, copy) for expr in exprs] for copy in copies]

    def _exchanged(
        self, calls: list[ir.Call], values: list[ir.Expr], guards: Guards, stmts: list[tirx.Stmt]
    ) -> list[ir.Expr]:
        name, args = name_of(calls[0]), calls[0].args
        if name == ops.REDUCE:
            width = int(args[2])
            for bit in reversed(range(width.bit_length() - 1)):
                others = self._exchanges.shuffle(values, [tirx.const(1 << bit)] * len(values), width, "xor")
                combined = map(_WARP_OPERATIONS[args[3].value], values, others)
                values = [in_register("partial", value, stmts) for value in combined]
            return values
        operands = [self._analyzer.simplify(call.args[2]) for call in calls]
        if None in map(constant, operands):
            operands = self._held("operand", [call.args[2] for call in calls], guards, stmts)
        mode = args[4].value if name == ops.SHUFFLE else TVM_SHUFFLES[str(name)]
        return self._exchanges.shuffle(values, operands, int(args[3]), mode)

    def _reduction(self, scope: tirx.AttrStmt, guards: Guards) -> tirx.Stmt:
        stmts: list[tirx.Stmt] = []
        values, results = operands_of(scope.body.value, scope.node)
        plan, idle = self._reductions[key_of(values)]
        each = [[self._of_copy(value, copy) for copy in self._copies] for value in values]
        by_value = [self._held("partial", copies, guards, stmts) for copies in each]
        by_copy = [list(own) for own in zip(*by_value, strict=True)]
        if not all(guard is True for guard in guards):
            idle = set()
        self._exchanges.stmts = stmts
        totals = self._exchanges.reduce(scope.node, plan.steps, by_copy, idle)
        stores = (tirx.BufferStore(to.source, x, to.indices) for to, x in zip(results, totals, strict=True))
        return sequence([*stmts, self._together(sequence(stores), guards)])


def key_of(values: list[ir.Expr]) -> tuple[Any, ...]:
    """All that the writing of a reduction depends on. It survives a substitution of the thread's index."""
    return tuple(value.source if type(value) is ir.TensorLoad else str(value.ty.dtype) for value in values)


def _is_shared(buffer: ir.Var) -> bool:
    return bool(tirx.is_buffer_var(buffer) and buffer.scope().startswith("shared"))


def _is_reduction(scope: tirx.AttrStmt) -> bool:
    return name_of(getattr(scope.body, "value", None)) == ALLREDUCE


def _cooperates(stmt: tirx.Stmt) -> bool:
    return any(map(_is_shared, nodes_in(stmt, ir.Var))) or bool(calls_in(stmt, ALLREDUCE, *WARP_CALLS))


def _both(*guards: ir.Expr | bool) -> ir.Expr | bool:
    if any(guard is False for guard in guards):
        return False
    tests = [guard for guard in guards if guard is not True]
    return functools.reduce(tirx.And, tests) if tests else True
