"""Writes the arithmetic and the checks that all launchers have."""

from typing import Any

import tvm
from tvm import ir, tirx

from ..ir import ops
from ..ir.nodes import constant, name_of
from .code import Line
from .expressions import Code, Level
from .helpers import Helpers
from .statements import Statements
from .types import c_type

WORKSPACE_ALIGNMENT = 256


def aligned_bytes(count: ir.Expr, dtype: Any) -> ir.Expr:
    size = tirx.convert(count).astype("int64") * dtype.itemsize
    return (size + (WORKSPACE_ALIGNMENT - 1)) // WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT


class HostWriter(Statements):
    """Writes integer arithmetic on sizes, which are never negative."""

    def __init__(self, helpers: Helpers, sizes: list[ir.Var]) -> None:
        super().__init__(helpers)
        self.analyzer = tvm.sym.Analyzer()
        for size in sizes:
            self.analyzer.update(size, tvm.sym.ConstIntBound(0, tvm.sym.ConstIntBound.POS_INF))

    def simplified(self, expr: ir.Expr) -> str:
        value = self.analyzer.simplify(expr)
        return (
            f"⟨={int(value)}⟩"
            if isinstance(value, tirx.IntImm) and value.ty.dtype != "bool"
            else self.text(value)
        )

    def at_offset(self, memory: str, offset: ir.Expr) -> str:
        """The place that lies `offset` bytes into the memory."""
        return memory if constant(offset) == 0 else f"((char*){memory} + {self.simplified(offset)})"

    def code(self, expr: Any) -> Code:
        if not isinstance(expr, tirx.FloorDiv | tirx.FloorMod):
            return super().code(expr)
        a, b = expr.a, expr.b
        if name_of(a) == ops.ADDRESS or (self.analyzer.can_prove(a >= 0) and self.analyzer.can_prove(b >= 0)):
            return super().code(tirx.Div(a, b) if isinstance(expr, tirx.FloorDiv) else tirx.Mod(a, b))
        if isinstance(expr, tirx.FloorMod):
            return super().code(tirx.Sub(a, tirx.Mul(tirx.FloorDiv(a, b), b)))
        quotient = self.called(self.helpers.own("floor_div"), [a, b])
        return (
            quotient
            if expr.ty.dtype == "int64"
            else Code(f"({c_type(expr.ty.dtype)}){quotient.text}", Level.PREFIX)
        )

    def size_check(self, sizes: list[ir.Var]) -> list[Line]:
        test = " || ".join(f"{self.text(size)} < 0" for size in sizes if not size.ty.dtype.startswith("u"))
        return [refusal(test)] if test else []


def refusal(test: str, *reasons: str) -> Line:
    return Line(f"if ({test})", reasons=reasons, body=[Line("return cudaErrorInvalidValue;")])
