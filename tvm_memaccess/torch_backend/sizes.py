"""PyTorch's symbolic sizes and numbers, as the variables of a Relax function."""

import functools
import operator
from typing import Any

import sympy
import torch
import tvm
from torch.utils._sympy import functions as symbolic
from tvm import ir, tirx

Size = int | ir.Expr
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_OPERATIONS = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    symbolic.FloorDiv: operator.floordiv,
    symbolic.CleanDiv: operator.floordiv,
    symbolic.Mod: operator.mod,
    symbolic.PythonMod: operator.mod,
    symbolic.Max: tirx.max,
    symbolic.Min: tirx.min,
}
_UNBOUNDED = 1 << 40


def expression_of(x: Any) -> sympy.Expr:
    """A symbolic number's sympy expression. Unlike the number, it can be compared without adding a guard."""
    return x.node.expr if isinstance(x, SYMBOLIC) else sympy.sympify(x)


def hint_of(x: Any) -> int | None:
    """The value that a symbolic size had when the graph was traced, unless it depends on data."""
    hint = x.node.hint if isinstance(x, torch.SymInt) else x
    return hint if isinstance(hint, int) else None


class Sizes:
    """The variables of one function. Each stands for a symbol, or for an expression that the host computes.

    Attributes:
        variables: The variable for each sympy expression.
        floats: The expressions whose variables hold the bits of a float.
        hints: For each variable's name, its value when the graph was traced.
    """

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.variables: dict[sympy.Expr, ir.Var] = {}
        self.floats: set[sympy.Expr] = set()
        self.hints: dict[str, int] = {}
        self.ranges = tvm.sym.Analyzer()

    def of(self, x: Any) -> Any:
        """A symbolic number as TensorIR, or as a Python number if it is constant. Anything else stays."""
        if not isinstance(x, SYMBOLIC):
            return x
        expr = x.node.expr
        if not expr.free_symbols:
            return x.node.pytype(expr)
        if isinstance(x, torch.SymInt):
            size = self._integer(expr, x.node.shape_env)
            if expr in self.variables and (hint := hint_of(x)) is not None:
                self.hints[size.name] = hint
            return size
        if isinstance(x, torch.SymBool):
            return tirx.NE(self.variable(expr), tirx.const(0, "int64"))
        return self.of_float(expr)

    def of_float(self, meaning: sympy.Expr) -> ir.Expr:
        self.floats.add(meaning)
        return tirx.reinterpret("float64", self.variable(meaning))

    def variable(self, meaning: sympy.Expr) -> ir.Var:
        if meaning not in self.variables:
            is_symbol = isinstance(meaning, sympy.Symbol)
            name = str(meaning) if is_symbol else f"{self.prefix}_{len(self.variables)}"
            self.variables[meaning] = ir.Var(name, "int64")
        return self.variables[meaning]

    def _integer(self, expr: sympy.Expr, shapes: Any) -> ir.Expr:
        if expr.is_Integer:
            return tirx.const(int(expr), "int64")
        if isinstance(expr, sympy.Pow) and expr.exp.is_Integer and expr.exp > 0:
            return functools.reduce(operator.mul, [self._integer(expr.base, shapes)] * int(expr.exp))
        if type(expr) in _OPERATIONS and all(arg.is_integer for arg in expr.args):
            args = expr.args
            if expr.is_Add or expr.is_Mul:
                args = sorted(args, key=lambda arg: arg.is_Integer)
            return functools.reduce(_OPERATIONS[type(expr)], [self._integer(arg, shapes) for arg in args])
        if expr not in self.variables:
            var = self.variable(expr)
            if (low := shapes.bound_sympy(expr).lower) >= 0:
                bounds = ir.Range(tirx.const(int(low), "int64"), tirx.const(_UNBOUNDED, "int64"))
                self.ranges.bind(var, bounds)
        return self.variables[expr]
