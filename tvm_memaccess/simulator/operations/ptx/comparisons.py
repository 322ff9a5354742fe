"""Comparisons, and choices by their results."""

from typing import Any

import numpy as np

from ....ir.tvm_ptx import Instruction
from ...compiler import Code, Compiler
from ...threads import Threads
from ...values import is_float, selected
from .bits import LOGIC
from .floats import number
from .registers import Function, computes, element_type, models, sources, writer

_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "num": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


def _comparison(instruction: Instruction) -> Function:
    name = instruction.modifiers["cmp"]

    def compare(a: Any, b: Any) -> Any:
        if is_float(a.dtype):
            a, b = number(instruction, a), number(instruction, b)
        return ~_ORDERED[_OPPOSITES[name]](a, b) if name in _OPPOSITES else _ORDERED[name](a, b)

    return compare


def _combined(instruction: Instruction, truth: Any, other: Any) -> Any:
    return truth if other is None else LOGIC[instruction.modifiers["boolop"]](truth, other)


@computes(*(f"setp{a}{b}{c}" for a in ("", "_half") for b in ("", "_bool") for c in ("", "_pq")))
def _set_predicate(instruction: Instruction) -> Function:
    """A second result is for the upper half of a pair, and otherwise for the opposite comparison."""
    compare = _comparison(instruction)

    def run(a: Any, b: Any, other: Any = None) -> Any:
        truth = compare(a, b)
        if "q" not in instruction.results:
            return _combined(instruction, truth, other)
        both = np.hsplit(truth, 2) if truth.shape[1] == 2 else (truth, ~truth)
        return tuple(_combined(instruction, each, other) for each in both)

    return run


@computes("set", "set_bool", "set_half", "set_half_bool")
def _set(instruction: Instruction) -> Function:
    """True is 1.0 in a float, and all ones in an integer or in its half."""
    compare, dtype = _comparison(instruction), element_type(instruction, "d")

    def run(a: Any, b: Any, other: Any = None) -> Any:
        truth = _combined(instruction, compare(a, b), other)
        return truth.astype(dtype) if is_float(dtype) else -truth.astype(f"i{dtype.itemsize // a.shape[1]}")

    return run


@models("selp")
def _select(compiler: Compiler, instruction: Instruction) -> Code:
    then, orelse, condition = sources(compiler, instruction)
    assign = writer(compiler, instruction, "d")

    def run(threads: Threads) -> None:
        assign(threads, selected(condition(threads), then(threads), orelse(threads)))

    return run
