"""Logic, shifts, bit fields, and moves of bytes."""

from typing import Any

import numpy as np

from ....ir.tvm_ptx import Instruction
from ...compiler import Code, Compiler
from ...threads import Threads
from ...values import computed, side_by_side
from ..mathematics import bits_of, leading_zeros
from .integers import exact, width
from .registers import Function, computes, element_type, models, sources, writer

LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_SIMPLE: dict[str, Function] = {
    **LOGIC,
    "not": np.invert,
    "cnot": lambda a: (a == 0).astype(a.dtype),
    "popc": lambda a: bits_of(a).sum(-1, dtype=np.uint32),
    "clz": lambda a: leading_zeros(a).astype(np.uint32),
    "brev": lambda a: np.packbits(bits_of(a)[:, 0, ::-1], -1, bitorder="little").view(a.dtype),
}
# For each mode of prmt and each value of the selector's last two bits, the general selector that it means.
_SELECTORS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@computes(*_SIMPLE)
def _simple(instruction: Instruction) -> Function:
    return _SIMPLE[instruction.name]


def _look_up(a: Any, b: Any, c: Any, table: Any) -> Any:
    result = np.zeros_like(a)
    for row in range(8):
        if int(table[0, 0]) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


@computes("lop3", "lop3_bool", "lop3_bool_sink")
def _lop3(instruction: Instruction) -> Function:
    if instruction.name == "lop3":
        return _look_up
    combine = LOGIC[instruction.modifiers["boolop"]]

    def with_predicate(*args: Any) -> Any:
        word = _look_up(*args[:4])
        truth = combine(word != 0, args[4])
        return (word, truth) if "d" in instruction.results else truth

    return with_predicate


@models("prmt")
def _permute(compiler: Compiler, instruction: Instruction) -> Code:
    low, high, selector = sources(compiler, instruction)
    assign = writer(compiler, instruction, "d")
    mode = instruction.modifiers["mode"]

    def run(threads: Threads) -> None:
        given = selector(threads)
        digits = (np.take(_SELECTORS[mode], given.data & 3) if mode else given.data) >> np.arange(0, 16, 4)
        pool = side_by_side([low(threads), high(threads)]).spread(threads.count).reinterpreted(np.dtype("i1"))
        chosen = pool.map(lambda data: np.take_along_axis(data, digits & 7, 1))
        assign(threads, computed(lambda data, _: np.where(digits & 8, data >> 7, data), chosen, given))

    return run


@models(
    "mov",
    *(f"mov_{way}_{parts}" for way in ("pack", "unpack") for parts in ("b16x2", "b16x4", "b32x2")),
)
def _move(compiler: Compiler, instruction: Instruction) -> Code:
    (value,), assign = sources(compiler, instruction), writer(compiler, instruction, "d")
    return lambda threads: assign(threads, value(threads))


def _amount(instruction: Instruction, count: Any) -> Any:
    """A shift or a length, at most the width of the type."""
    return count & 31 if instruction.has("wrap") else np.minimum(count, width(instruction))


def _extended(instruction: Instruction, a: Any, length: Any) -> Any:
    """The low `length` bits, extended by their sign if the type has one."""
    field = a & (1 << length) - 1
    return field - (field << 1 & 1 << length) if element_type(instruction, "a").kind == "i" else field


@computes("shl", "shr")
def _shift(instruction: Instruction) -> Function:
    shift = np.left_shift if instruction.name == "shl" else np.right_shift
    return exact(instruction, lambda a, b: shift(a, _amount(instruction, b)))


@computes("shf")
def _funnel_shift(instruction: Instruction) -> Function:
    def shift(low: Any, high: Any, count: Any) -> Any:
        count = _amount(instruction, count)
        return (high << 32 | low) >> (32 - count if instruction.has("l") else count)

    return exact(instruction, shift)


@computes("bfe")
def _extract(instruction: Instruction) -> Function:
    def extract(a: Any, start: Any, length: Any) -> Any:
        start, length = (_amount(instruction, count & 255) for count in (start, length))
        return _extended(instruction, a >> start, length)

    return exact(instruction, extract)


@computes("bfi")
def _insert(instruction: Instruction) -> Function:
    def insert(field: Any, base: Any, start: Any, length: Any) -> Any:
        start, length = (_amount(instruction, count & 255) for count in (start, length))
        mask = (1 << length) - 1 << start
        return base & ~mask | field << start & mask

    return exact(instruction, insert)


@computes("szext")
def _extend(instruction: Instruction) -> Function:
    return exact(instruction, lambda a, length: _extended(instruction, a, _amount(instruction, length)))


@computes("bmsk")
def _mask(instruction: Instruction) -> Function:
    return exact(instruction, lambda a, b: (1 << _amount(instruction, b)) - 1 << _amount(instruction, a))


@computes("bfind")
def _find(instruction: Instruction) -> Function:
    top = width(instruction) - 1

    def find(a: Any) -> Any:
        zeros = leading_zeros(np.where(a < 0, ~a, a))
        found = zeros if instruction.has("shiftamt") else top - zeros
        return np.where(zeros > top, -1, found).astype(np.uint32)

    return find
