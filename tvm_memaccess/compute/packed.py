"""Reads quantised weights: small numbers, where they lie in their array, and what is made of each."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, tirx

from ..core.arch import MAX_ACCESS_BYTES
from ..ir.arithmetic import function_of, wrapping_multiply
from ..ir.build import mutated, substitute
from ..ir.casts import revealed
from ..ir.nodes import FP8, HALVES, constant, loads_in, nodes_in
from .axes import decided
from .computation import Axes, analyzer_over, equal, power_of_two
from .vector_code import choice_parts

WORD_BYTES, WORD_BITS = 4, 32
_PERIODS = 4, 8, 16, 32  # numbers in a run
_MOST_BITS = 8  # of a number


@dataclass(frozen=True)
class Weight:
    """A `value` in terms of its own `number`, which is an int32 of so many `bits`, or an fp8."""

    value: ir.Expr
    number: ir.Var
    bits: int
    is_signed: bool


@dataclass(frozen=True)
class Packing(Weight):
    """Its numbers lie in runs of one, two or four words, at least four in each word.

    The axis `run` counts the runs along K.

    Attributes:
        first: The load of a run's first element.
        offsets: For each step along K within a run, the lowest bit of its number.
    """

    run: ir.Var
    first: ir.TensorLoad
    offsets: tuple[int, ...]

    @property
    def period(self) -> int:
        return len(self.offsets)

    @property
    def words(self) -> int:
        return power_of_two(max(self.offsets) // WORD_BITS + 1)


class _Field(NamedTuple):
    """Some bits of a load, as an integer."""

    load: ir.TensorLoad
    offset: int
    bits: int
    is_signed: bool


def read_packing(value: ir.Expr, k: ir.Var, axes: Axes) -> Packing | None:
    """None unless all steps along `k` within a run compute the same from their numbers."""
    loads = loads_in(value)
    if value.ty.dtype not in HALVES or any(loads_in(load.indices) for load in loads):
        return None
    arrays = dict.fromkeys(x.source for x in loads if holds_numbers(x.source))
    for period in _PERIODS if arrays else ():
        if (constant(axes[k]) or 1) % period:
            break
        run = ir.Var("run", k.ty)
        known = axes | {run: axes[k] // period}
        elements = [decided(substitute(value, {k: run * period + i}), known) for i in range(period)]
        for array in arrays:
            if packing := _in_runs(elements, array, run, known):
                return packing
    return None


def holds_numbers(array: ir.Var) -> bool:
    return "int" in array.dtype or array.dtype in FP8


def _in_runs(elements: list[ir.Expr], array: ir.Var, run: ir.Var, axes: Axes) -> Packing | None:
    number = ir.Var("number", array.dtype if array.dtype in FP8 else "int32")
    fields: list[_Field] = []

    def visit(node: Any, mutator: Any) -> Any:
        field = _field_of(node) if ir.is_prim_expr(node) else None
        if field and field.load.source.same_as(array) and field.bits <= _MOST_BITS:
            fields.append(field)
            return number.astype(node.ty.dtype)
        return node if isinstance(node, ir.Var) else mutator.default_mutate(node)

    value, *others = (mutated(element, (ir.Expr, visit)) for element in elements)
    is_alike = all(tvm_ffi.structural_equal(value, other) for other in others)
    if len(fields) != len(elements) or not is_alike or array in set(nodes_in(value, ir.Var)):
        return None
    size, analyzer = array.dtype.itemsize, analyzer_over(axes)
    first, _, bits, is_signed = fields[0]
    distances = [constant(analyzer.simplify(x.load.indices[0] - first.indices[0])) for x in fields]
    if None in distances or size > WORD_BYTES or len({(x.bits, x.is_signed) for x in fields}) > 1:
        return None
    offsets = [x.offset + 8 * size * (n or 0) for x, n in zip(fields, distances, strict=True)]
    are_in_bytes = all(0 <= n < 8 * MAX_ACCESS_BYTES and n % 8 + bits <= 8 for n in offsets)
    if len(set(offsets)) < len(offsets) or not are_in_bytes or not always_loads(elements[0], first):
        return None
    packing = Packing(value, number, bits, is_signed, run, first, tuple(offsets))
    if packing.period < packing.words * WORD_BYTES:
        return None
    count = packing.words * WORD_BYTES // size
    if count > 1 and not equal(substitute(first.indices[0], {run: run + 1}), first.indices[0] + count):
        return None
    return packing if max(offsets) >= 8 * size * (count - 1) else None  # Else it could reach past the array.


def always_loads(expr: ir.Expr, load: ir.TensorLoad) -> bool:
    """Whether the expression makes this load, whichever way its choices go."""

    def visit(node: Any, mutator: Any) -> Any:
        if parts := choice_parts(node):
            test, *arms = (always_loads(part, load) for part in parts)
            found.append(test or all(arms))
        elif isinstance(node, tirx.And | tirx.Or):
            found.append(always_loads(node.a, load))
        else:
            found.append(tvm_ffi.structural_equal(node, load))
            mutator.default_mutate(node)
        return node

    found: list[bool] = []
    mutated(expr, ((ir.TensorLoad, ir.Call, tirx.Select, tirx.And, tirx.Or), visit))
    return any(found)


def read_number(value: ir.Expr, element: ir.Var) -> tuple[Weight, ir.Expr] | None:
    """For a weight that takes one number from the element, wherever that lies in it.

    The second result is a uint32 whose lowest bits are the number.
    """
    if element.ty.dtype in FP8:
        return Weight(value, element, 8, False), tirx.reinterpret("uint8", element).astype("uint32")
    number = ir.Var("number", "int32")
    found: list[ir.Expr] = []

    def visit(node: Any, mutator: Any) -> Any:
        if not ir.is_prim_expr(node) or element not in set(nodes_in(node, ir.Var)):
            return node
        if _bits_of(node)[0] > _MOST_BITS:
            return mutator.default_mutate(node)
        found.append(node)
        return number.astype(node.ty.dtype)

    value = mutated(value, (ir.Expr, visit))
    if element in set(nodes_in(value, ir.Var)) or not all(
        tvm_ffi.structural_equal(x, found[0]) for x in found
    ):
        return None
    bits, is_signed = _bits_of(found[0])
    word, shift = _shifted(found[0], bits)
    wide = word.astype("int32") if word.ty.dtype.bits < WORD_BITS else word
    return Weight(value, number, bits, is_signed), (wide >> shift.astype(wide.ty.dtype)).astype("uint32")


def _shifted(expr: ir.Expr, bits: int) -> tuple[ir.Expr, ir.Expr]:
    """An integer, and the right shift of it that has the same lowest bits as the expression."""
    expr = revealed(expr)
    if isinstance(expr, tirx.BitwiseAnd) and constant(expr.b) == (1 << bits) - 1:
        return _shifted(expr.a, bits)
    if isinstance(expr, tirx.Cast) and "int" in expr.value.ty.dtype:
        return _shifted(expr.value, bits)
    if isinstance(expr, tirx.RShift) and constant(expr.b) is not None:
        return expr.a, tirx.const(int(expr.b))
    if parts := choice_parts(expr):
        (a, first), (b, second) = (_shifted(arm, bits) for arm in parts[1:])
        if isinstance(a, ir.Var) and a.same_as(b) and not loads_in([first, second]):
            return a, tirx.Select(parts[0], first, second)
    return expr, tirx.const(0)


def _bits_of(expr: ir.Expr) -> tuple[int, bool]:
    """How many bits a mask, a shift or a narrow element leaves, and whether they have a sign."""
    dtype, unknown = expr.ty.dtype, (WORD_BITS, True)
    if "int" not in dtype:
        return unknown
    if parts := choice_parts(expr):
        return _bits_of(parts[1]) if _bits_of(parts[1]) == _bits_of(parts[2]) else unknown
    operand = constant(getattr(expr, "b", None)) or 0
    if isinstance(expr, tirx.BitwiseAnd) and operand > 0:
        return operand.bit_length(), False
    if isinstance(expr, tirx.FloorMod) and operand > 1:
        return (operand - 1).bit_length(), False
    if isinstance(expr, tirx.FloorDiv) and operand > 0:
        operand = operand.bit_length() - 1
    elif not isinstance(expr, ir.Var | tirx.RShift):
        return unknown
    return (dtype.bits - operand, dtype.startswith("int")) if 0 <= operand < dtype.bits else unknown


def _field_of(expr: ir.Expr) -> _Field | None:
    expr = revealed(expr)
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
