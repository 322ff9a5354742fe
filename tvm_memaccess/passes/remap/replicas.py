"""Runs several copies of a block's statements in step, each with its own registers and shared memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import tvm
from tvm import ir, tirx

from ...ir.build import loop_like, mapped, renewed, sequence, substitute, twin, with_body
from ...ir.foreign_calls import ALLREDUCE, POINTER_OPS
from ...ir.nodes import calls_in, name_of, nodes_in

Variables = set[ir.Var]


def _variables(*nodes: Any) -> Variables:
    return set(nodes_in(list(nodes), ir.Var))


def block_replicas(body: tirx.Stmt, var: ir.Var, first: ir.Expr, count: int) -> Replicas:
    """The copies of `body` in which the block index `var` is `first`, `first + 1` and so on."""
    copy = ir.Var("copy", var.ty)
    analyzer = tvm.sym.Analyzer()
    analyzer.update(copy, tvm.sym.ConstIntBound(0, count - 1))

    def common(quotient: tirx.FloorDiv) -> ir.Expr:
        """Simplifies a quotient that all copies share, as 4 merged blocks do `block // 8`."""
        if copy not in _variables(quotient) or nodes_in(quotient, ir.TensorLoad, ir.Call):
            return quotient
        simpler = analyzer.simplify(quotient)
        return quotient if copy in _variables(simpler) else simpler

    return Replicas(
        mapped(substitute(body, {var: first + copy}), (tirx.FloorDiv, common)), copy, range(count)
    )


class Replicas:
    """The copies of `body` in which `copy` takes each of the `values`. They all use the `shared` buffers.

    Attributes:
        private: The variables and buffers whose contents may differ between the copies. A statement that
            names none of them runs once for all, so the copies share a tile that they would all stage.
    """

    def __init__(
        self, body: tirx.Stmt, copy: ir.Var, values: Iterable[int], shared: Iterable[ir.Var] = ()
    ) -> None:
        self._body = body
        self._copy = copy
        self._buffers = {stmt.buffer for stmt in nodes_in(body, tirx.AllocBuffer, tirx.DeclBuffer)}
        self._buffers |= {bind.var for bind in nodes_in(body, tirx.Bind) if not ir.is_prim_expr(bind.var)}
        self._buffers.difference_update(shared)
        self.private = {copy}
        flows = list(self._flows(self._body, set()))
        while new := {v for reads, writes in flows if reads & self.private for v in writes} - self.private:
            self.private |= new
        self._copies = [
            {v: twin(v) for v in self.private} | {copy: tirx.const(i, copy.ty.dtype)} for i in values
        ]

    def _flows(self, stmt: tirx.Stmt | None, control: Variables) -> Iterator[tuple[Variables, Variables]]:
        """For each simple statement, what it depends on and what it may change."""
        match stmt:
            case None:
                return
            case tirx.SeqStmt():
                for inner in stmt.seq:
                    yield from self._flows(inner, control)
            case tirx.AttrStmt():
                yield from self._flows(stmt.body, control)
            case tirx.For():
                yield from self._flows(stmt.body, control | _variables(stmt.min, stmt.extent))
            case tirx.While():
                yield from self._flows(stmt.body, control | _variables(stmt.condition))
            case tirx.IfThenElse():
                for arm in (stmt.then_case, stmt.else_case):
                    yield from self._flows(arm, control | _variables(stmt.condition))
            case _:
                named = _variables(stmt)
                results = {getattr(stmt, field) for field in ("buffer", "var") if hasattr(stmt, field)}
                if isinstance(stmt, tirx.Evaluate) or calls_in(stmt, *POINTER_OPS):
                    results |= named  # It may write through any of them.
                own = self._buffers | ({stmt.var} if isinstance(stmt, tirx.Bind) else set())
                yield named | control, results & own

    def _differs(self, *nodes: Any) -> bool:
        return not self.private.isdisjoint(_variables(*nodes))

    def interleaved(self) -> tirx.Stmt:
        return self._in_step(self._body)

    def _in_step(self, stmt: tirx.Stmt) -> tirx.Stmt:
        if not self._differs(stmt):
            return stmt
        match stmt:
            case tirx.SeqStmt():
                return sequence(map(self._in_step, stmt.seq))
            case tirx.AttrStmt() if stmt.attr_key == "reduce_scope":
                return self._reduced_together(stmt)
            case tirx.AttrStmt() if self._differs(stmt.node, stmt.value):
                body = self._in_step(stmt.body)
                for copy in self._copies:
                    body = with_body(substitute(with_body(stmt, sequence([])), copy), body)
                return body
            case tirx.AttrStmt():
                return with_body(stmt, self._in_step(stmt.body))
            case tirx.For() if not self._differs(stmt.min, stmt.extent):
                return loop_like(stmt, body=self._in_step(stmt.body))
            case tirx.While() if not self._differs(stmt.condition):
                return tirx.While(stmt.condition, self._in_step(stmt.body))
            case tirx.IfThenElse() if not self._differs(stmt.condition):
                orelse = None if stmt.else_case is None else self._in_step(stmt.else_case)
                return tirx.IfThenElse(stmt.condition, self._in_step(stmt.then_case), orelse)
            case tirx.Bind():
                binds = (tirx.Bind(c[stmt.var], renewed(substitute(stmt.value, c))) for c in self._copies)
                return sequence(binds)
            case tirx.AllocBuffer() | tirx.DeclBuffer():
                return sequence(substitute(stmt, copy) for copy in self._copies)
        return self._in_turn(stmt)

    def _in_turn(self, stmt: tirx.Stmt) -> tirx.Stmt:
        return sequence(renewed(substitute(stmt, copy)) for copy in self._copies)

    def _reduced_together(self, scope: tirx.AttrStmt) -> tirx.Stmt:
        """Reduces a tuple of all the copies' values at once, so that they share one barrier."""
        call = getattr(scope.body, "value", None)
        if call is None or name_of(call) != ALLREDUCE:
            return self._in_turn(scope)
        args = list(call.args)
        n = int(args[0])
        old = scope.node
        if self._differs(args[n + 1], old):
            return self._in_turn(scope)
        names = [{var: twin(var) for var in (*old.lhs, *old.rhs)} for _ in self._copies]
        fields = old.lhs, old.rhs, old.result
        parts = ([substitute(x, new) for new in names for x in part] for part in fields)
        combiner = type(old)(*parts, list(old.identity_element) * len(names))
        values, results = (
            [renewed(substitute(x, copy)) for copy in self._copies for x in part]
            for part in (args[1 : n + 1], args[n + 2 : 2 * n + 2])
        )
        args = [tirx.const(len(values), "uint32"), *values, args[n + 1], *results, *args[2 * n + 2 :]]
        fused = tirx.Evaluate(ir.Call(call.op, args, call.attrs, ret_ty=call.ty))
        return tirx.AttrStmt(combiner, scope.attr_key, scope.value, fused)
