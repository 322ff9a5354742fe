"""Integer arithmetic."""

from typing import Any

import numpy as np

from ....ir.tvm_ptx import Instruction
from ...faults import unsupported
from .registers import Function, computes, element_type


def exact(instruction: Instruction, function: Function) -> Function:
    """Runs `function` on integers of twice the width, and wraps or saturates its result."""
    dtype = element_type(instruction, instruction.results[0])
    is_long = any(element_type(instruction, operand).itemsize == 8 for operand in instruction.types)
    saturates = instruction.has("sat")

    def run(*args: Any) -> Any:
        result = function(*(arg.astype(object if is_long else np.int64) for arg in args))
        if saturates:
            result = np.clip(result, np.iinfo(dtype).min, np.iinfo(dtype).max)
        return (result & (1 << 8 * dtype.itemsize) - 1).astype(f"u{dtype.itemsize}").view(dtype)

    return run


def width(instruction: Instruction) -> int:
    """The bits in an element of the first source."""
    return 8 * element_type(instruction, "a").itemsize


_SIMPLE: dict[str, Function] = {
    "add_int": np.add,
    "sub_int": np.subtract,
    "neg_int": np.negative,
    "abs": np.abs,
    "sad": lambda a, b, c: np.abs(a - b) + c,
}


@computes(*_SIMPLE)
def _simple(instruction: Instruction) -> Function:
    return exact(instruction, _SIMPLE[instruction.name])


@computes("mul_int", "mul_wide", "mad_int", "mad_wide")
def _multiply(instruction: Instruction) -> Function:
    dropped = width(instruction) if instruction.has("hi") else 0
    return exact(instruction, lambda a, b, c=0: (a * b >> dropped) + c)


@computes("div", "rem")
def _divide(instruction: Instruction) -> Function:
    def divide(a: Any, b: Any) -> Any:
        if (b == 0).any():
            raise unsupported(f"{instruction} by zero, whose result PTX leaves open")
        quotient = np.abs(a) // np.abs(b) * np.sign(a) * np.sign(b)
        return quotient if instruction.name == "div" else a - quotient * b

    return exact(instruction, divide)


@computes("dp4a", "dp2a")
def _dot(instruction: Instruction) -> Function:
    count = 4 if instruction.name == "dp4a" else 2
    first = 2 if instruction.has("hi") else 0

    def dot(a: Any, b: Any, c: Any) -> Any:
        left = a.view(f"{a.dtype.kind}{4 // count}").astype(np.int64)
        right = b.view(f"{b.dtype.kind}1")[:, first : first + count]
        return ((left * right).sum(1, keepdims=True) + c).astype(c.dtype)

    return dot
