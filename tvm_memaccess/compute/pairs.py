"""Computes two quantised weights at once, in one register, as tensor cores take them.

A number is put into the mantissa of a power of two, which is then subtracted. Each further step works on both
halves, if that rounds exactly as the source does. Any other is done for each weight by itself.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tvm import ir, tirx

from ..ir import arithmetic, ops
from ..ir.build import mapped, substitute
from ..ir.nodes import FP8, constant, nodes_in
from .packed import WORD_BITS, Weight

_MANTISSA_BITS, _EXPONENT_OF_ONE = {"float16": 10, "bfloat16": 7}, {"float16": 15, "bfloat16": 127}
_FINITE = 1 << 15  # in both 16-bit types, with room for rounding
_OPERATIONS = {
    tirx.Add: "add",
    tirx.Sub: "sub",
    tirx.Mul: "mul",
    arithmetic.wrapping_add: "add",
    arithmetic.wrapping_subtract: "sub",
}

Range = tuple[int, int]  # the least and the largest value


class Number(NamedTuple):
    """Where a weight's number is: from `bit` on, in a `byte` of a uint32.

    `point` gives the variables in which the weight differs from the other of its pair.
    """

    word: ir.Expr
    byte: ir.Expr | int
    bit: int
    point: Mapping[ir.Var, ir.Expr] = {}


def number_at(words: Sequence[ir.Expr], offset: int) -> Number:
    """The number whose lowest bit has that place in a run of words."""
    return Number(words[offset // WORD_BITS], *divmod(offset % WORD_BITS, 8))


def pair_of(weight: Weight, value: ir.Expr, numbers: Sequence[Number]) -> ir.Expr:
    """The weights of two numbers. `value` is the weight's own, with registers in place of its loads."""
    return _Pair(weight, numbers).of(value)


def is_finite_at_zero(value: ir.Expr, zeros: Collection[ir.Var]) -> bool:
    """Whether the weight is proved finite where those variables are 0."""

    def bound(expr: ir.Expr) -> float:
        """On its magnitude. It is infinite if none is known."""
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            most = abs(expr.value)
        elif isinstance(expr, tirx.Cast):
            most = bound(expr.value)
        elif isinstance(expr, tirx.BitwiseAnd) and (constant(expr.b) or 0) > 0:
            return int(expr.b)
        elif operation := _operation_of(expr):
            name, a, b = operation
            most = bound(a) * bound(b) if name == "mul" else bound(a) + bound(b)
        else:
            most = 0 if expr in zeros else math.inf
        if most and expr.ty.dtype.startswith("uint"):  # It may have wrapped.
            most = 1 << expr.ty.dtype.bits
        return most if most <= _FINITE and (not most or expr.ty.dtype not in FP8) else math.inf

    return bound(value) < math.inf


def _word(number: int) -> ir.Expr:
    return tirx.const(number, "uint32")


def _operation_of(expr: ir.Expr) -> tuple[str, ir.Expr, ir.Expr] | None:
    name = _OPERATIONS.get(arithmetic.function_of(expr) or type(expr))
    return name and (name, *(expr.args if isinstance(expr, ir.Call) else (expr.a, expr.b)))  # type: ignore[return-value]


def _whole_numbers_of(dtype: str) -> Range:
    """The range in which the type has every integer."""
    if "float" in dtype:
        most = 2 << _MANTISSA_BITS.get(dtype, 0 if dtype in FP8 else 23)
        return -most, most
    bits = 1 if dtype == "bool" else int(dtype.lstrip("uint"))
    return (-1 << bits - 1, (1 << bits - 1) - 1) if dtype.startswith("int") else (0, (1 << bits) - 1)


def _holds(dtype: str, values: Range | None) -> bool:
    least, most = _whole_numbers_of(str(dtype))
    return values is not None and least <= values[0] and values[1] <= most


class _Pair:
    def __init__(self, weight: Weight, numbers: Sequence[Number]) -> None:
        self.weight, self.numbers = weight, numbers
        self.kind = str(weight.value.ty.dtype)
        self.mantissa = _MANTISSA_BITS[self.kind]
        self.is_integer = weight.number.ty.dtype == "int32"

    def of(self, expr: ir.Expr) -> ir.Expr:
        """The expression's two values, each rounded to the weights' type."""
        expr = self._bare(expr)
        if expr.same_as(self.weight.number) and self.is_integer:
            return self._less(tirx.const(0))
        if expr.same_as(self.weight.number) and self.kind == "float16":
            return self._widened()
        if self._varies(expr) and (operation := self._exact_operation(expr)):
            name, a, b = operation
            if name == "sub" and self._bare(a).same_as(self.weight.number) and self._fits_the_bias(b):
                return self._less(b)
            return ops.call(ops.PAIRWISE, name, self.of(a), self.of(b), self.kind)
        return self._singly([self._alone(expr, half) for half in (0, 1)])

    def _singly(self, values: Sequence[ir.Expr]) -> ir.Expr:
        dtype = "float32" if values[0].ty.dtype == "float32" else self.kind
        return ops.call(ops.PAIR, *(value.astype(dtype) for value in values), self.kind)

    def _varies(self, expr: ir.Expr) -> bool:
        return self.weight.number in set(nodes_in(expr, ir.Var))

    def _bare(self, expr: ir.Expr) -> ir.Expr:
        """Without the casts that change nothing, once the result is rounded to the weights' type."""
        if not isinstance(expr, tirx.Cast):
            return expr
        dtype, inner = expr.ty.dtype, expr.value
        is_rounding = dtype == self.kind and inner.ty.dtype == "float32"
        is_wide = dtype in (self.kind, "float32") and self._is_exact(inner)
        return self._bare(inner) if is_rounding or is_wide or _holds(dtype, self._range(inner)) else expr

    def _is_exact(self, expr: ir.Expr) -> bool:
        """Whether the weights' type has each value that the expression may take."""
        if isinstance(expr, tirx.Cast) and expr.ty.dtype == "float32":
            return self._is_exact(expr.value)
        return expr.ty.dtype in (self.kind, *FP8) or _holds(self.kind, self._range(expr))

    def _exact_operation(self, expr: ir.Expr) -> tuple[str, ir.Expr, ir.Expr] | None:
        """Float32 has over twice the digits, so rounding to it first changes no such result."""
        operation = _operation_of(expr)
        is_plain = expr.ty.dtype in (self.kind, "float32") or _holds(expr.ty.dtype, self._unwrapped(expr))
        return operation if operation and is_plain and all(map(self._is_exact, operation[1:])) else None

    def _range(self, expr: ir.Expr) -> Range | None:
        """None unless its values are known to be integers."""
        if _holds(expr.ty.dtype, values := self._unwrapped(expr)):
            return values
        return _whole_numbers_of(str(expr.ty.dtype)) if "int" in expr.ty.dtype else None

    def _unwrapped(self, expr: ir.Expr) -> Range | None:
        """The same, if its own type had every integer."""
        if expr.same_as(self.weight.number) and self.is_integer:
            return _whole_numbers_of(f"{'' if self.weight.is_signed else 'u'}int{self.weight.bits}")
        if isinstance(expr, tirx.IntImm | tirx.FloatImm) and float(expr.value).is_integer():
            return int(expr.value), int(expr.value)
        if isinstance(expr, tirx.Cast):
            return self._range(expr.value)
        if isinstance(expr, tirx.BitwiseAnd) and (constant(expr.b) or 0) > 0:
            return 0, int(expr.b)
        name, *sides = _operation_of(expr) or ("",)
        if name in ("add", "sub") and (a := self._range(sides[0])) and (b := self._range(sides[1])):
            return (a[0] + b[0], a[1] + b[1]) if name == "add" else (a[0] - b[1], a[1] - b[0])
        return None

    def _fits_the_bias(self, zero: ir.Expr) -> bool:
        values = self._range(zero)
        if not self.is_integer or self._varies(zero) or not values or self.weight.bits > self.mantissa:
            return False
        return _holds(self.kind, (values[0], values[1] + (1 << self.mantissa) + self._sign_bit))

    @property
    def _sign_bit(self) -> int:
        return 1 << self.weight.bits - 1 if self.weight.is_signed else 0

    def _alone(self, expr: ir.Expr, half: int) -> ir.Expr:
        """The expression for one of the two numbers."""
        number = self.weight.number
        word, byte, bit, point = self.numbers[half]
        expr = substitute(expr, point)
        if not self.is_integer:
            wide = tirx.reinterpret("float16", (self._widened() >> _word(16 * half)).astype("uint16"))
            casts = (
                tirx.Cast,
                lambda cast: wide.astype(cast.ty.dtype) if cast.value.same_as(number) else cast,
            )
            return substitute(
                mapped(expr.astype("float32") if expr.same_as(number) else expr, casts),
                {number: wide.astype(number.ty.dtype)},
            )
        field = word >> tirx.convert(byte * 8 + bit).astype("uint32") & _word((1 << self.weight.bits) - 1)
        return substitute(expr, {number: (field ^ _word(self._sign_bit)).astype("int32") - self._sign_bit})

    def _widened(self) -> ir.Expr:
        """Two fp8 as float16, which has all their values."""
        a, b = self.numbers
        both = ops.call(
            ops.PERMUTE, a.word, b.word, tirx.convert(a.byte + (b.byte + 4) * 16).astype("uint32")
        )
        return ops.call(ops.WIDENED, both, str(self.weight.number.ty.dtype))

    def _side_by_side(self) -> tuple[ir.Expr, list[int]]:
        """A word with one number in each half, and each one's lowest bit there."""
        shifts = [x.bit if x.bit + self.weight.bits > self.mantissa else 0 for x in self.numbers]
        places = [x.bit - shift for x, shift in zip(self.numbers, shifts, strict=True)]
        a, b = self.numbers
        if a.word.same_as(b.word) and constant(b.byte - a.byte) == 2 and a.bit == b.bit:
            return a.word >> tirx.convert(a.byte * 8 + shifts[0]).astype("uint32"), places
        words = (x.word >> _word(shift) for x, shift in zip(self.numbers, shifts, strict=True))
        return ops.call(
            ops.PERMUTE, *words, tirx.convert(a.byte + (b.byte + 4) * 256).astype("uint32")
        ), places

    def _less(self, zero: ir.Expr) -> ir.Expr:
        """The two numbers, less a small integer."""
        word, places = self._side_by_side()

        def in_powers(mask: int, flipped: int) -> ir.Expr:
            masks, powers = 0, 0
            for half, place in enumerate(places):
                power = _EXPONENT_OF_ONE[self.kind] + self.mantissa - place << self.mantissa
                masks |= mask << place << 16 * half
                powers |= (power | flipped << place) << 16 * half
            return ops.call(ops.MASKED, word, masks, _word(powers))

        def difference(a: ir.Expr, b: ir.Expr) -> ir.Expr:
            return ops.call(ops.PAIRWISE, "sub", a, b, self.kind)

        if self.weight.bits > self.mantissa:  # A byte's highest bit doubles the power that is subtracted.
            signed = difference(in_powers(0x7F, 0), in_powers(0x80, 0x80 - self._sign_bit))
            return signed if self._sign_bit else difference(signed, self.of(tirx.const(-0x80)))
        biases = (
            substitute(zero, x.point).astype("float32") + ((1 << self.mantissa - place) + self._sign_bit)
            for x, place in zip(self.numbers, places, strict=True)
        )
        return difference(in_powers((1 << self.weight.bits) - 1, self._sign_bit), self._singly(list(biases)))
