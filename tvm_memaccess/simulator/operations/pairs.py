"""Two 16-bit floats in one register."""

from typing import Any

import numpy as np
import tvm
from tvm import ir

from .. import rounding
from ..compiler import Code, Compiler, operation
from ..threads import Threads
from ..values import Value, cast, computed, numpy_type, side_by_side

_WORD = np.dtype(np.uint32)


def _kind(call: ir.Call) -> Any:
    return numpy_type(tvm.DataType(call.args[-1].value))


@operation("tirx.memaccess.pair")
def _pair(compiler: Compiler, call: ir.Call) -> Code:
    kind = _kind(call)
    halves = [compiler.apply(lambda data: cast(data, kind), half) for half in call.args[:2]]
    return lambda threads: side_by_side([half(threads) for half in halves]).reinterpreted(_WORD)


@operation("tirx.memaccess.pairwise")
def _pairwise(compiler: Compiler, call: ir.Call) -> Code:
    pairs, kind = list(map(compiler.value, call.args[1:3])), _kind(call)
    exact = rounding.arithmetic(call.args[0].value, kind)

    def function(*halves: Any) -> Any:
        return rounding.narrowed(rounding.rounded(exact(*map(rounding.widened, halves)), kind, "rn"), kind)

    def run(threads: Threads) -> Value:
        return computed(function, *(pair(threads).reinterpreted(kind) for pair in pairs)).reinterpreted(_WORD)

    return run


@operation("tirx.memaccess.nibbles")
def _nibbles(compiler: Compiler, call: ir.Call) -> Code:
    kind, zero = _kind(call), int(call.args[2])

    def unpack(word: Any, byte: Any) -> Any:
        nibbles = (word.astype("i8") >> (byte * 8 + [0, 4])) & 15
        return (nibbles - zero).astype("f4").astype(kind)

    both = compiler.apply(unpack, *call.args[:2])
    return lambda threads: both(threads).reinterpreted(_WORD)
