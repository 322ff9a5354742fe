"""Writes the statements that kernels and launchers have in common."""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..ir.nodes import constant, name_of
from .code import Line, Unwritable, variable
from .expressions import Expressions, Level
from .types import c_type, pointer_type

_JUMPS = {
    tirx.Break: "break;",
    tirx.Continue: "continue;",
    "tirx.break_loop": "break;",
    "tirx.continue_loop": "continue;",
    "tirx.thread_return": "return;",
}


class Statements(Expressions):
    def lines(self, stmt: tirx.Stmt | None) -> list[Line]:
        match stmt:
            case None:
                return []
            case tirx.SeqStmt():
                return [line for inner in stmt.seq for line in self.lines(inner)]
            case tirx.IfThenElse():
                return self._branch(stmt)
            case tirx.For():
                return self._loop(stmt)
            case tirx.While():
                return [
                    Line(
                        f"while ({self.text(stmt.condition)})", pragma="unroll 1", body=self.lines(stmt.body)
                    )
                ]
            case tirx.Evaluate() if constant(stmt.value) is not None:
                return []
        if jump := _JUMPS.get(name_of(stmt.value) if isinstance(stmt, tirx.Evaluate) else type(stmt)):
            return [Line(jump)]
        return self.simple(stmt)

    def simple(self, stmt: tirx.Stmt) -> list[Line]:
        match stmt:
            case tirx.Bind():
                value, ty = self.text(stmt.value), stmt.var.ty
                kind = f"const {c_type(ty.dtype)}" if ir.is_prim_expr(stmt.var) else pointer_type(ty)
                number = self.declare(stmt.var)
                return [Line(f"{kind} {variable(number)} = {value};", number)]
            case tirx.BufferStore():
                return [Line(self._assignment(stmt))]
            case tirx.Evaluate():
                return [Line(f"{self.text(stmt.value)};")]
        raise Unwritable(f"it has a {type(stmt).__name__} statement")

    def _assignment(self, store: tirx.BufferStore) -> str:
        target, value = self.element(store.buffer, store.indices[0]).text, store.value
        sign = {tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*"}.get(type(value))
        if sign and tvm_ffi.structural_equal(value.a, tirx.BufferLoad(store.buffer, store.indices)):
            return f"{target} {sign}= {self.code(value.b).within(Level.OR)};"
        return f"{target} = {self.text(value)};"

    def _branch(self, stmt: tirx.IfThenElse) -> list[Line]:
        body, orelse = self.lines(stmt.then_case), self.lines(stmt.else_case)
        if not body and orelse:
            return [Line(f"if ({self.text(tirx.Not(stmt.condition))})", body=orelse)]
        return [Line(f"if ({self.text(stmt.condition)})", body=body, orelse=orelse)]

    def _loop(self, loop: tirx.For) -> list[Line]:
        end = loop.extent if constant(loop.min) == 0 else loop.min + loop.extent
        name = variable(number := self.declare(loop.loop_var))
        is_unit = loop.step is None or constant(loop.step) == 1
        step = f"++{name}" if is_unit else f"{name} += {self.text(loop.step)}"
        start = self.text(loop.min) if constant(loop.min) is None else f"⟨={constant(loop.min)}⟩"
        test = self.text(tirx.LT(loop.loop_var, end))
        head = f"for ({c_type(loop.loop_var.ty.dtype)} {name} = {start}; {test}; {step})"
        return [Line(head, number, pragma=_pragma(loop), body=self.lines(loop.body))]


def _pragma(loop: tirx.For) -> str:
    notes: Any = loop.annotations
    if "disable_unroll" in notes:
        return "unroll 1"
    if loop.kind == tirx.ForKind.UNROLLED or notes.get("pragma_unroll") is True:
        return "unroll"
    return f"unroll {int(notes['pragma_unroll'])}" if "pragma_unroll" in notes else ""
