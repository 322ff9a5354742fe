"""Floating-point arithmetic, on scalars and pairs. An approximate instruction gives the nearest value."""

from typing import Any

import numpy as np

from ....ir.tvm_ptx import Instruction
from ... import rounding
from ...values import is_float, maximum, minimum
from .registers import Function, computes, element_type, refusal

_FUNCTIONS: dict[str, Function] = {
    "abs": np.abs,
    "neg": np.negative,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def rounding_mode(instruction: Instruction) -> str:
    return next(filter(instruction.has, rounding.TO_INTEGER), "rn")


def _flushes(instruction: Instruction, dtype: np.dtype[Any]) -> bool:
    return instruction.has("ftz") and (instruction.mnemonic != "cvt" or dtype == np.float32)


def number(instruction: Instruction, data: Any) -> Any:
    """A source as float64, after .ftz."""
    x = rounding.widened(data)
    return rounding.without_subnormals(x, data.dtype) if _flushes(instruction, data.dtype) else x


def finisher(instruction: Instruction) -> Function:
    """The function that rounds a float64 to the result's type, and applies the modifiers."""
    dtype, mode = element_type(instruction, "d"), rounding_mode(instruction)
    spare_bits = rounding.TF32_SPARE_BITS if instruction.types["d"] == "tf32" else 0
    if dtype == np.float64:
        for modifier in filter(instruction.has, (*rounding.DIRECTED, "approx")):
            raise refusal(instruction, modifier)

    def finish(x: Any) -> Any:
        x = rounding.rounded(x, dtype, mode, spare_bits, instruction.has("satfinite"))
        if _flushes(instruction, dtype):
            x = rounding.without_subnormals(x, dtype)
        if instruction.has("sat"):
            x = np.where(x > 0, np.minimum(x, 1), 0.0)
        if instruction.has("relu"):
            x = np.where(x <= 0, 0.0, x)
        return rounding.narrowed(x, dtype)

    return finish


def on_numbers(instruction: Instruction, function: Function) -> Function:
    """The instruction that computes a function of float64 numbers."""
    finish = finisher(instruction)
    return lambda *args: finish(function(*(number(instruction, arg) for arg in args)))


@computes(
    *(name + kind for name in ("add", "sub", "mul", "fma") for kind in ("", "_half")),
    "mad_f",
    refusing=["oob"],
)
def _arithmetic(instruction: Instruction) -> Function:
    name = "fma" if instruction.mnemonic == "mad" else instruction.mnemonic
    dtype, mode = element_type(instruction, "d"), rounding_mode(instruction)
    return on_numbers(instruction, rounding.arithmetic(name, dtype, mode))


def _quick_quotient(a: Any, b: Any) -> Any:
    """div.approx multiplies by a reciprocal, which is zero for the largest divisors."""
    return a * rounding.without_subnormals(1 / b, np.dtype(np.float32))


@computes(
    *("neg", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh", "abs_f", "div_f"),
    *(f"{name}_half" for name in ("abs", "neg", "ex2", "tanh")),
)
def _function(instruction: Instruction) -> Function:
    is_quick = instruction.mnemonic == "div" and instruction.has("approx")
    return on_numbers(instruction, _quick_quotient if is_quick else _FUNCTIONS[instruction.mnemonic])


@computes("copysign")
def _copysign(instruction: Instruction) -> Function:
    return lambda sign, size: np.copysign(size, sign)


@computes("min", "max")
def _extreme(instruction: Instruction) -> Function:
    choose = minimum if instruction.name == "min" else maximum
    if not is_float(element_type(instruction, "d")):
        return (lambda a, b: np.maximum(choose(a, b), 0)) if instruction.has("relu") else choose

    def extreme(a: Any, b: Any) -> Any:
        if instruction.has("xorsign"):
            result = choose(np.abs(a), np.abs(b)) * np.where(np.signbit(a) ^ np.signbit(b), -1, 1)
        else:
            result = choose(a, b)
        return np.where(np.isnan(a) | np.isnan(b), np.nan, result) if instruction.has("NaN") else result

    return on_numbers(instruction, extreme)
