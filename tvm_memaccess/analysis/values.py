"""Converts TensorIR's integer expressions to terms, and back."""

import functools
import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import ir, tirx

from .terms import INF, Apply, Atom, Symbol, Term, apply, negate, symbols_of, term

_MAX_SIZE = 120  # Beyond this a value is forgotten, or chained assignments could grow without bound.
_LIMIT = 1 << 60


@functools.cache
def is_integer(dtype: tvm.DataType) -> bool:
    return dtype.startswith(("int", "uint", "bool"))


@functools.cache
def _range_of(dtype: str) -> tuple[int, int]:
    if dtype.startswith("bool"):
        return 0, 1
    bits = tvm.DataType(dtype).bits
    lo, hi = (0, (1 << bits) - 1) if dtype.startswith("u") else (-(1 << bits - 1), (1 << bits - 1) - 1)
    return max(lo, -_LIMIT), min(hi, _LIMIT)


def unknown(name: str, dtype: tvm.DataType, uniform: bool, loops: set[Symbol], expr: Any = None) -> Term:
    """Any value that a variable of the type can hold."""
    lo, hi = _range_of(dtype) if is_integer(dtype) else (-INF, INF)
    return term(Symbol(name, *((lo, hi) if hi < 1 << 16 else (lo and -INF, INF)), uniform, loops, expr))


def function_of(dtype: tvm.DataType, args: list[Term], uniform: bool = True) -> Term:
    """An unknown value that depends on `args` alone."""
    symbols = symbols_of(args)
    loops = {counter for symbol in symbols for counter in symbol.loops}
    uniform = uniform and all(symbol.uniform for symbol in symbols)
    # C does narrow arithmetic in int, so only a condition is sure to stay in its type's range.
    return unknown("value", dtype if dtype.startswith("bool") else "int64", uniform, loops)


def _truncating(name: str) -> Callable[[Term, Term], Term | None]:
    return lambda a, b: apply(name, a, b) if a.lo >= 0 and b.lo > 0 else None


def _shift(name: str) -> Callable[[Term, Term], Term | None]:
    return lambda a, b: apply(name, a, apply("pow2", b)) if b.lo >= 0 and b.hi < 32 else None


RULES: dict[type, Callable[..., Term | None]] = {
    tirx.Add: lambda a, b: a + b,
    tirx.Sub: lambda a, b: a - b,
    tirx.Mul: lambda a, b: apply("mul", a, b),
    tirx.FloorDiv: lambda a, b: apply("div", a, b),
    tirx.FloorMod: lambda a, b: apply("mod", a, b),
    tirx.Div: _truncating("div"),
    tirx.Mod: _truncating("mod"),
    tirx.Min: lambda a, b: apply("min", a, b),
    tirx.Max: lambda a, b: apply("max", a, b),
    tirx.BitwiseAnd: lambda a, b: apply("and", a, b),
    tirx.BitwiseOr: lambda a, b: apply("or", a, b),
    tirx.BitwiseXor: lambda a, b: apply("xor", a, b),
    tirx.LShift: _shift("mul"),
    tirx.RShift: _shift("div"),
    tirx.LT: lambda a, b: apply("nonneg", b - a - 1),
    tirx.LE: lambda a, b: apply("nonneg", b - a),
    tirx.GT: lambda a, b: apply("nonneg", a - b - 1),
    tirx.GE: lambda a, b: apply("nonneg", a - b),
    tirx.EQ: lambda a, b: apply("zero", a - b),
    tirx.NE: lambda a, b: negate(apply("zero", a - b)),
    tirx.And: lambda a, b: apply("min", a, b),
    tirx.Or: lambda a, b: apply("max", a, b),
    tirx.Not: negate,
    tirx.BitwiseNot: lambda a: a * -1 - 1,
}


def checked(value: Term | None, dtype: tvm.DataType, args: list[Term]) -> Term:
    """`value` if it cannot overflow the type, else an unknown. Signed sizes are assumed not to overflow."""
    if value is not None and value.size <= _MAX_SIZE:
        lo, hi = _range_of(dtype)
        if lo <= value.lo and value.hi <= hi:
            return value
        wide = lo < -(1 << 16)
        fits = (lo <= end <= hi or (wide and math.isinf(end)) for end in (value.lo, value.hi))
        if all(fits) and all(abs(c) <= _LIMIT for c in value.parts.values()):
            return value
    return function_of(dtype, args)


_BUILDERS: dict[str, Callable[..., ir.Expr]] = {
    "mul": lambda a, b: a * b,
    "div": tirx.floordiv,
    "mod": tirx.floormod,
    "min": tirx.min,
    "max": tirx.max,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "pow2": lambda a: tirx.const(1, a.ty.dtype) << a,
    "bit": lambda word, index: word >> index & 1,
    "nonneg": lambda a: (a >= 0).astype(a.ty.dtype),
    "zero": lambda a: a.equal(0).astype(a.ty.dtype),
    "select": lambda c, a, b: tirx.Select(c > 0, a, b),
}


def is_expressible(value: Term) -> bool:
    """Whether `to_expr` gives an expression that is safe to evaluate anywhere its variables are."""
    return all(map(_is_expressible, value.parts))


def _is_expressible(atom: Atom) -> bool:
    if isinstance(atom, Symbol):
        return atom.expr is not None
    return all(map(is_expressible, atom.args)) and (atom.name not in ("div", "mod") or atom.args[1].lo > 0)


def to_index(value: Term, like: str = "int32") -> ir.Expr:
    """The term in 64 bits if the type `like` or any of its variables has as many, and else in 32."""
    dtypes = [tvm.DataType(like), *(symbol.expr.ty.dtype for symbol in value.symbols)]
    return to_expr(value, "int64" if any(dtype.bits > 32 for dtype in dtypes) else "int32")


def to_expr(value: Term, dtype: str | None = None) -> ir.Expr:
    """The term as int32 TensorIR. It is computed in 64 bits if any of its variables has as many."""
    if dtype is None:
        return to_index(value).astype("int32")
    if not value.parts and dtype == "int32" and value.const >= 1 << 31:  # a word of bits
        return tirx.const(value.const - (1 << 32), dtype)
    result = tirx.const(0, dtype)
    for atom, c in sorted(value.parts.items(), key=lambda part: part[1] < 0):
        if isinstance(atom, Apply):
            part = _BUILDERS[atom.name](*(to_expr(arg, dtype) for arg in atom.args))
        else:
            part = atom.expr.astype(dtype)
        result = result + part * c if c > 0 else result - part * -c
    return result + value.const
