"""Two 16-bit floats in one register, and their conversions."""

from typing import Any

import numpy as np
import tvm
from tvm import ir

from .. import access, rounding
from ..compiler import Code, Compiler, arguments, label_of, operation
from ..threads import Threads
from ..values import Value, cast, computed, numpy_type, side_by_side

_WORD = np.dtype(np.uint32)
# TVM's helpers, each with the types that it converts from and to.
_CASTS = {
    f"tvm_builtin_cast_{source}x2_{target}x2": (source, target)
    for half in ("float16", "bfloat16")
    for source, target in ((half, "float32"), ("float32", half))
}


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


@operation("tirx.memaccess.widened")
def _widened(compiler: Compiler, call: ir.Call) -> Code:
    word, kind = compiler.value(call.args[0]), _kind(call)

    def widened(data: Any) -> Any:
        return cast(data[..., :2], np.dtype(np.float16))

    return lambda threads: computed(widened, word(threads).reinterpreted(kind)).reinterpreted(_WORD)


@operation("tirx.memaccess.masked")
def _masked(compiler: Compiler, call: ir.Call) -> Code:
    mask = _WORD.type(int(call.args[1]))
    return compiler.apply(lambda word, flipped: word & mask ^ flipped, call.args[0], call.args[2])


@operation("tirx.memaccess.permute")
def _permute(compiler: Compiler, call: ir.Call) -> Code:
    def permuted(a: Any, b: Any, selector: Any) -> Any:
        both = a.astype("u8") | b.astype("u8") << 32
        chosen = ((both >> 8 * (selector.astype("u8") >> 4 * i & 7) & 0xFF) << 8 * i for i in range(4))
        return np.asarray(sum(chosen)).astype(_WORD)

    return compiler.apply(permuted, *call.args)


@operation(*_CASTS)
def _cast_two(compiler: Compiler, call: ir.Call) -> Code:
    old, new = (numpy_type(tvm.DataType(name)) for name in _CASTS[label_of(call)])
    to, source = arguments(call)[:2]
    target, writing = compiler.pointer(to, writes=True), compiler.site
    pair, reading = compiler.source(source)

    def run(threads: Threads) -> None:
        found = access.load(threads, pair(threads), old, reading, access.Mode(2 * old.itemsize), 2)
        converted = computed(lambda data: cast(data, new), found)
        access.store(threads, target(threads), converted, writing, access.Mode(2 * new.itemsize))

    return run
