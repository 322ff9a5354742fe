"""cvt, between integers, floats and packed pairs."""

from typing import Any

import numpy as np

from ....ir.tvm_ptx import Instruction
from ... import rounding
from ...values import is_float
from .floats import finisher, number, on_numbers, rounding_mode
from .integers import exact
from .registers import Function, computes, element_type


@computes("cvt", "cvt_tf32_f32", "cvt_f16x2_f8x2", "cvt_f8x2_fp16x2")
def _convert(instruction: Instruction) -> Function:
    source, target = element_type(instruction, "a"), element_type(instruction, "d")
    if not is_float(source):
        return _from_integer(instruction) if is_float(target) else exact(instruction, lambda a: a)
    mode = instruction.modifiers["rnd"]
    if not mode.endswith("i"):
        return on_numbers(instruction, lambda x: x)
    to_integer = rounding.TO_INTEGER[mode.removesuffix("i")]
    if is_float(target):
        return on_numbers(instruction, to_integer)
    return lambda a: _saturated(to_integer(number(instruction, a)), source, target)


def _from_integer(instruction: Instruction) -> Function:
    target, mode = element_type(instruction, "d"), rounding_mode(instruction)
    finish = finisher(instruction)

    def convert(a: Any) -> Any:
        if a.itemsize < 8:
            return finish(rounding.widened(a))
        high, low = rounding.widened(a >> 32) * 2.0**32, rounding.widened(a & 0xFFFFFFFF)
        return finish(rounding.total(high, low, target, mode))

    return convert


def _saturated(whole: Any, source: np.dtype[Any], target: np.dtype[Any]) -> Any:
    """Whole numbers in an integer type. NaN gives 0, or just the top bit if either type has 64."""
    limits = np.iinfo(target)
    for_nan = (limits.min or limits.max // 2 + 1) if 8 in (source.itemsize, target.itemsize) else 0
    result = np.maximum(np.nan_to_num(whole), limits.min).astype(target)
    return np.where(np.isnan(whole), for_nan, np.where(whole >= limits.max, limits.max, result))


@computes("cvt_f16x2_f32", "cvt_bf16x2_f32", "cvt_f8x2_f32")
def _convert_two(instruction: Instruction) -> Function:
    return on_numbers(instruction, lambda high, low: np.concatenate([low, high], 1))


@computes("cvt_pack", "cvt_pack_c")
def _pack(instruction: Instruction) -> Function:
    kind = instruction.modifiers["convert"]
    bits = int(kind[1:])
    lowest = -(1 << bits - 1) if kind.startswith("s") else 0
    mask = (1 << bits) - 1

    def pack(a: Any, b: Any, rest: Any = 0) -> Any:
        high, low = (np.clip(x, lowest, lowest + mask).astype(np.uint32) & mask for x in (a, b))
        return (rest << bits | high) << bits | low

    return pack
