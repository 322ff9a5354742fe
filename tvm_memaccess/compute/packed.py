"""Reads quantised weights: small numbers that lie side by side in 32-bit words, and what is made of each."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, tirx

from ..ir.arithmetic import function_of, wrapping_multiply
from ..ir.build import mutated, substitute
from ..ir.nodes import FP8, HALVES, constant, loads_in, nodes_in
from .axes import decided
from .computation import Axes, analyzer_over, equal

WORD_BYTES = 4
_PERIODS = 8, 4, 16  # numbers in a word


@dataclass(frozen=True)
class Packing:
    """A weight, in terms of its own `number` and of the axis `word`, which counts words along K.

    Attributes:
        first: The load of a word, or of the first of the elements that make it up.
        offsets: For each step along K within a word, the lowest bit of its number.
        number: An int32 of so many `bits`, or an fp8.
    """

    value: ir.Expr
    word: ir.Var
    first: ir.TensorLoad
    offsets: tuple[int, ...]
    number: ir.Var
    bits: int
    is_signed: bool

    @property
    def period(self) -> int:
        return len(self.offsets)


class _Field(NamedTuple):
    """Some bits of a load, as an integer."""

    load: ir.TensorLoad
    offset: int
    bits: int
    is_signed: bool


def read_packing(value: ir.Expr, k: ir.Var, axes: Axes) -> Packing | None:
    """None unless all steps along `k` within a word compute the same from their numbers."""
    loads = loads_in(value)
    if value.ty.dtype not in HALVES or any(loads_in(load.indices) for load in loads):
        return None
    arrays = dict.fromkeys(x.source for x in loads if "int" in x.ty.dtype or x.ty.dtype in FP8)
    for period in _PERIODS if arrays else ():
        if (constant(axes[k]) or 1) % period:
            continue
        word = ir.Var("word", k.ty)
        known = axes | {word: axes[k] // period}
        elements = [decided(substitute(value, {k: word * period + i}), known) for i in range(period)]
        for array in arrays:
            if packing := _in_words(elements, array, word, known):
                return packing
    return None


def _in_words(elements: list[ir.Expr], array: ir.Var, word: ir.Var, axes: Axes) -> Packing | None:
    number = ir.Var("number", array.dtype if array.dtype in FP8 else "int32")
    fields: list[_Field] = []

    def visit(node: Any, mutator: Any) -> Any:
        field = _field_of(node) if ir.is_prim_expr(node) else None
        if field and field.load.source.same_as(array) and field.bits <= 8:
            fields.append(field)
            return number.astype(node.ty.dtype)
        return node if isinstance(node, ir.Var) else mutator.default_mutate(node)

    value, *others = (mutated(element, (ir.Expr, visit)) for element in elements)
    is_alike = all(tvm_ffi.structural_equal(value, other) for other in others)
    if len(fields) != len(elements) or not is_alike or array in set(nodes_in(value, ir.Var)):
        return None
    size, analyzer = array.dtype.itemsize, analyzer_over(axes)
    first = fields[0].load
    distances = [constant(analyzer.simplify(x.load.indices[0] - first.indices[0])) for x in fields]
    if None in distances or size > WORD_BYTES or len({(x.bits, x.is_signed) for x in fields}) > 1:
        return None
    offsets = [x.offset + 8 * size * (n or 0) for x, n in zip(fields, distances, strict=True)]
    bits = fields[0].bits
    if len(set(offsets)) < len(offsets) or not all(0 <= n < 32 and n % 8 + bits <= 8 for n in offsets):
        return None
    after = substitute(first.indices[0], {word: word + 1})
    if size < WORD_BYTES and not equal(after, first.indices[0] + WORD_BYTES // size):
        return None
    is_whole = size == WORD_BYTES or max(offsets) >= 32 - 8 * size  # Else a word could reach past the array.
    return (
        Packing(value, word, first, tuple(offsets), number, bits, fields[0].is_signed) if is_whole else None
    )


def _field_of(expr: ir.Expr) -> _Field | None:
    dtype = expr.ty.dtype
    is_signed = dtype.startswith("int")
    if isinstance(expr, ir.TensorLoad):
        return _Field(expr, 0, dtype.bits, is_signed) if "int" in dtype or dtype in FP8 else None
    inner = expr.value if isinstance(expr, tirx.Cast) else getattr(expr, "a", None)
    if "int" not in dtype or inner is None or "int" not in inner.ty.dtype:
        return None
    if isinstance(expr, tirx.RShift) and (raised := _shifted_left(inner)):  # It drops the highest bits.
        field, up, down = _field_of(raised[0]), raised[1], constant(expr.b)
        if not field or down is None or not 0 <= up <= down < dtype.bits <= field.bits + up:
            return None
        return _Field(field.load, field.offset + down - up, dtype.bits - down, is_signed)
    if not (field := _field_of(inner)):
        return None
    if isinstance(expr, tirx.Cast):
        if dtype.bits <= field.bits:
            return field._replace(bits=dtype.bits, is_signed=is_signed)
        return field if is_signed or not field.is_signed else None
    return _part_of(field, type(expr), constant(expr.b))


def _shifted_left(expr: ir.Expr) -> tuple[ir.Expr, int] | None:
    """The operand and the distance, also of a product with a power of two that wraps."""
    if isinstance(expr, tirx.LShift) and constant(expr.b) is not None:
        return expr.a, int(expr.b)
    factor = constant(expr.args[1]) if function_of(expr) is wrapping_multiply else None
    return (
        (expr.args[0], factor.bit_length() - 1) if factor and factor > 0 and factor.bit_count() == 1 else None
    )


def _part_of(field: _Field, operation: type, operand: int | None) -> _Field | None:
    """The bits that a shift or a mask leaves, also if it is written as a division by a power of two."""
    if operand is None or operand < 0:
        return None
    if operation in (tirx.FloorDiv, tirx.FloorMod) and operand.bit_count() == 1:
        is_shift = operation is tirx.FloorDiv
        operation, operand = (
            (tirx.RShift, operand.bit_length() - 1) if is_shift else (tirx.BitwiseAnd, operand - 1)
        )
    if operation is tirx.RShift and operand < field.bits:
        return field._replace(offset=field.offset + operand, bits=field.bits - operand)
    if operation is tirx.BitwiseAnd and (operand + 1).bit_count() == 1 and operand:
        if operand.bit_length() <= field.bits:
            return field._replace(bits=operand.bit_length(), is_signed=False)
        return None if field.is_signed else field
    return None
