"""Writes expressions as C++, with the brackets that they need or that compilers ask for."""

import json
from enum import IntEnum
from typing import Any, NamedTuple

from tvm import ir, tirx

from ..ir.nodes import name_of
from .calls import HELPER, arguments, callee
from .code import Unwritable, Variables, variable
from .helpers import Helpers
from .types import SMALL_INTEGERS, c_type, float_literal, integer_literal, pointer_type


class Level(IntEnum):
    """How tightly an operator binds."""

    CHOICE = 0
    OR = 1
    AND = 2
    BITS = 3
    COMPARISON = 4
    SHIFT = 5
    SUM = 6
    PRODUCT = 7
    PREFIX = 8
    ATOM = 9


class Code(NamedTuple):
    text: str
    level: Level = Level.ATOM

    def within(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


# For each operator: its spelling, its level, and the least levels of its operands.
_BINARY: dict[type, tuple[str, Level, Level, Level]] = {
    tirx.Add: ("+", Level.SUM, Level.SUM, Level.PRODUCT),
    tirx.Sub: ("-", Level.SUM, Level.SUM, Level.PRODUCT),
    tirx.Mul: ("*", Level.PRODUCT, Level.PRODUCT, Level.PREFIX),
    tirx.Div: ("/", Level.PRODUCT, Level.PRODUCT, Level.PREFIX),
    tirx.Mod: ("%", Level.PRODUCT, Level.PRODUCT, Level.PREFIX),
    tirx.LShift: ("<<", Level.SHIFT, Level.PRODUCT, Level.PRODUCT),
    tirx.RShift: (">>", Level.SHIFT, Level.PRODUCT, Level.PRODUCT),
    tirx.BitwiseAnd: ("&", Level.BITS, Level.PREFIX, Level.PREFIX),
    tirx.BitwiseOr: ("|", Level.BITS, Level.PREFIX, Level.PREFIX),
    tirx.BitwiseXor: ("^", Level.BITS, Level.PREFIX, Level.PREFIX),
    tirx.And: ("&&", Level.AND, Level.AND, Level.AND),
    tirx.Or: ("||", Level.OR, Level.BITS, Level.BITS),
    **{
        kind: (sign, Level.COMPARISON, Level.SHIFT, Level.SHIFT)
        for kind, sign in [
            (tirx.LT, "<"),
            (tirx.LE, "<="),
            (tirx.GT, ">"),
            (tirx.GE, ">="),
            (tirx.EQ, "=="),
            (tirx.NE, "!="),
        ]
    },
}
_MIRRORED = {tirx.LT: tirx.GT, tirx.LE: tirx.GE, tirx.GT: tirx.LT, tirx.GE: tirx.LE}
_SIGNED = ("int32", "int64")


class Place(NamedTuple):
    """Where a buffer's elements are: `array` has its element `first` at the index 0."""

    array: int
    first: int = 0
    is_scalar: bool = False
    cast: str = ""


def split_constant(expr: ir.Expr) -> tuple[ir.Expr | None, int]:
    """A sum of integers, as its other terms and its constant."""
    if isinstance(expr, tirx.IntImm):
        return None, int(expr)
    if isinstance(expr, tirx.Add | tirx.Sub) and expr.ty.dtype in _SIGNED:
        (a, left), (b, right) = split_constant(expr.a), split_constant(expr.b)
        if isinstance(expr, tirx.Add):
            return b if a is None else a if b is None else tirx.Add(a, b), left + right
        if a is not None:
            return a if b is None else tirx.Sub(a, b), left - right
    return expr, 0


class Expressions:
    def __init__(self, helpers: Helpers) -> None:
        self.helpers = helpers
        self.variables = Variables()
        self.numbers: dict[ir.Var, int] = {}
        self.places: dict[ir.Var, Place] = {}

    def declare(self, var: ir.Var, wish: str | None = None) -> int:
        self.numbers[var] = self.variables.new(wish or var.name)
        return self.numbers[var]

    def text(self, expr: ir.Expr) -> str:
        return self.code(expr).text

    def code(self, expr: Any) -> Code:
        match expr:
            case tirx.IntImm():
                return _signed(integer_literal(int(expr.value), expr.ty.dtype))
            case tirx.FloatImm():
                return _signed(float_literal(expr.value, expr.ty.dtype))
            case ir.StringImm():
                return Code(json.dumps(expr.value.encode().decode("latin-1")).replace("\\u00", '""\\x'))
            case ir.Var():
                return self._pointer(expr) if expr in self.places else Code(variable(self.numbers[expr]))
            case ir.TensorLoad():
                return self.element(expr.source, expr.indices[0])
            case tirx.Cast():
                return self._cast(expr.value, expr.ty.dtype)
            case tirx.Select():
                return self._choice(expr.condition, expr.true_value, expr.false_value)
            case tirx.Not():
                return Code(f"!{self.code(expr.a).within(Level.PREFIX)}", Level.PREFIX)
            case tirx.BitwiseNot():
                return Code(f"~{self.code(expr.a).within(Level.PREFIX)}", Level.PREFIX)
            case tirx.Min() | tirx.Max():
                return self.called(type(expr).__name__.lower(), [expr.a, expr.b])
            case ir.Call():
                return self.call(expr)
        if type(expr) in _BINARY:
            return self._binary(expr)
        raise Unwritable(f"it has a {type(expr).__name__} expression")

    def _sum(self, expr: ir.Expr, less: int = 0) -> Code:
        """A signed integer, with its constant at the end even if that is 0, so that repeats look alike."""
        rest, number = split_constant(expr)
        if rest is None:
            return Code(f"⟨={number - less}⟩")
        code = self._operands(rest) if isinstance(rest, tirx.Add | tirx.Sub) else self.code(rest)
        return Code(
            f"{code.text if code.level >= Level.SUM else f'⦅{code.text}⦆'}⟨+{number - less}⟩",
            min(code.level, Level.SUM) if number == less else Level.SUM,
        )

    def _binary(self, expr: Any) -> Code:
        kind, dtype = type(expr), expr.a.ty.dtype
        if kind in _MIRRORED and isinstance(expr.a, tirx.IntImm) and not isinstance(expr.b, tirx.IntImm):
            return self._binary(_MIRRORED[kind](expr.b, expr.a))
        if kind is tirx.Mod and "float" in dtype:
            return self.called("fmodf" if dtype == "float32" else "fmod", [expr.a, expr.b])
        if kind in (tirx.Add, tirx.Sub) and dtype in _SIGNED and split_constant(expr)[1]:
            return self._sum(expr)
        if kind in _MIRRORED and dtype in _SIGNED:
            a, b = (self._sum(side).within(Level.SHIFT) for side in (expr.a, expr.b))
            return Code(f"{a} {_BINARY[kind][0]} {b}", Level.COMPARISON)
        return self._operands(expr)

    def _operands(self, expr: Any) -> Code:
        kind = type(expr)
        sign, level, left, right = _BINARY[kind]
        a, b = self.code(expr.a), self.code(expr.b)
        is_shift = level == Level.SHIFT
        if (
            isinstance(expr.b, tirx.IntImm)
            and (is_shift or expr.b.ty.dtype == "int64")
            and abs(int(expr.b)) < 1 << 31
        ):
            b = Code(f"⟨={int(expr.b)}⟩")  # The other operand gives the result its type.
        if type(expr.a) is kind and level in (Level.BITS, Level.OR):
            left = level
        if kind is tirx.Add and "int" in expr.ty.dtype:
            right = Level.SUM
        return Code(f"{a.within(left)} {sign} {b.within(right)}", level)

    def _cast(self, value: ir.Expr, dtype: Any) -> Code:
        by_int = "(int)" if value.ty.dtype == "float16" and dtype == "int8" else ""
        by_int = "(unsigned)" if value.ty.dtype == "float16" and dtype == "uint8" else by_int
        return Code(f"({c_type(dtype)}){by_int}{self.code(value).within(Level.PREFIX)}", Level.PREFIX)

    def _choice(self, condition: ir.Expr, then: ir.Expr, orelse: ir.Expr) -> Code:
        parts = self.code(condition).within(Level.OR), self.code(then).within(Level.OR), self.text(orelse)
        return Code("{} ? {} : {}".format(*parts), Level.CHOICE)

    def element(self, buffer: ir.Var, index: ir.Expr) -> Code:
        if isinstance(index, tirx.Ramp):
            return Code(f"*{self._address(buffer, index).text}", Level.PREFIX)
        place = self.places[buffer]
        if place.is_scalar:
            return Code(variable(place.array))
        at = self._sum(index, place.first).text if index.ty.dtype in _SIGNED else self.text(index)
        return Code(f"{self._pointer(buffer).within(Level.ATOM)}[{at}]")

    def _pointer(self, buffer: ir.Var) -> Code:
        place = self.places[buffer]
        prefix = place.cast + ("&" if place.is_scalar else "")
        return Code(prefix + variable(place.array), Level.PREFIX if prefix else Level.ATOM)

    def _address(self, buffer: ir.Var, index: ir.Expr) -> Code:
        if not isinstance(index, tirx.Ramp):
            return Code(f"&{self.element(buffer, index).text}", Level.PREFIX)
        kind = c_type(buffer.dtype.with_lanes(index.ty.dtype.lanes))
        return Code(f"({kind}*)&{self.element(buffer, index.base).text}", Level.PREFIX)

    def called(self, name: str, args: list[Any]) -> Code:
        return Code(f"{name}({', '.join(map(self.text, args))})")

    def call(self, call: ir.Call) -> Code:
        args = list(call.args)
        match name_of(call):
            case "prim.if_then_else":
                choice = self._choice(*args)
                is_cut = call.ty.dtype in SMALL_INTEGERS and any(hasattr(arm, "a") for arm in args[1:])
                return Code(f"({c_type(call.ty.dtype)})({choice.text})", Level.PREFIX) if is_cut else choice
            case "tirx.address_of" if isinstance(args[0], ir.TensorLoad):
                return self._address(args[0].source, args[0].indices[0])
            case "tirx.address_of" if isinstance(args[0], ir.Var):
                return Code(
                    f"(uint64_t)&{self.text(args[0])}" if ir.is_prim_expr(call) else f"&{self.text(args[0])}",
                    Level.PREFIX,
                )
            case "tirx.buffer_data" if not self.places[args[0]].first:
                return self._pointer(args[0])
            case "tirx.reinterpret":
                return self._reinterpreted(args[0], call)
            case "tirx.ptr_byte_offset" | "tirx.handle_add_byte_offset":
                start, offset = (
                    self.code(args[0]).within(Level.PREFIX),
                    self.code(args[1]).within(Level.PRODUCT),
                )
                return Code(f"({pointer_type(call.ty)})((char*){start} + {offset})", Level.PREFIX)
            case "tirx.large_uint_imm":
                return Code(integer_literal(int(args[1]) << 32 | int(args[0]), call.ty.dtype))
            case "tirx.isnan":
                operand = self.code(args[0]).within(Level.SHIFT)
                return Code(f"{operand} != {operand}", Level.COMPARISON)
            case name if name and name.startswith("tirx.tvm_") and name.endswith(("_sync", "_fragment")):
                return self._matrix_call(name.removeprefix("tirx.tvm_"), args)
        if name_of(call) == HELPER:
            return self._helper_call(call)
        name = callee(call) or (name_of(call) and call.op.get_attr("TGlobalSymbol"))
        if not name:
            raise Unwritable(f"it calls {name_of(call) or 'another function'}")
        return self.called(str(name), arguments(call) if callee(call) else args)

    def _helper_call(self, call: ir.Call) -> Code:
        name, source, args = callee(call), str(call.args[-1].value), arguments(call)
        if name.startswith("ma_wrap_"):
            return self._cast(args[0], call.ty.dtype)
        if inner := self.helpers.only_call(name, source):
            function, signs = inner
            operands = (
                sign + self.code(arg).within(Level.ATOM if sign else 0)
                for sign, arg in zip(signs, args, strict=True)
            )
            return Code(f"{function}({', '.join(operands)})")
        self.helpers.use(name, source)
        return self.called(name, args)

    def _reinterpreted(self, value: ir.Expr, result: ir.Call) -> Code:
        kind = c_type(result.ty.dtype) if ir.is_prim_expr(result) else pointer_type(result.ty)
        if not ir.is_prim_expr(result) or not ir.is_prim_expr(value):
            return Code(f"({kind}){self.code(value).within(Level.PREFIX)}", Level.PREFIX)
        if isinstance(value, ir.TensorLoad) and isinstance(index := value.indices[0], tirx.Ramp):
            return Code(f"*({kind}*)&{self.element(value.source, index.base).text}", Level.PREFIX)
        operand = self._cast(value, value.ty.dtype) if value.ty.dtype in SMALL_INTEGERS else self.code(value)
        return Code(f"{self.helpers.own('bit_cast')}<{kind}>({operand.text})")

    def _matrix_call(self, name: str, args: list[ir.Expr]) -> Code:
        def fragment(at: int, index: int) -> str:
            return f"{self.text(args[at])}[{self._sum(args[index]).text}]"

        if name == "mma_sync":
            parts = [fragment(i, i + 1) for i in range(0, 8, 2)]
        elif name == "store_matrix_sync":
            parts = [self.text(args[5]), fragment(0, 4), self.text(args[6]), f"wmma::mem_{args[7].value}"]
        elif name in ("fill_fragment", "load_matrix_sync"):
            parts = [fragment(0, 4), *map(self.text, args[5:7])]
        else:
            raise Unwritable(f"it calls {name}")
        return Code(f"wmma::{name}({', '.join(parts)})")


def _signed(text: str) -> Code:
    return Code(text, Level.PREFIX if text.startswith("-") else Level.ATOM)
