"""Atomic updates and fences."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir

from .. import access
from ..access import Mode
from ..compiler import Code, Compiler, arguments, label_of, operation
from ..happens_before import Reach
from ..values import cast, numpy_type

UPDATES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
_IN_CUDA = {
    f"atomic{'CAS' if name == 'cas' else name.title()}{suffix}": name
    for name in UPDATES
    for suffix in ("", "_block", "_system")
}
_NAMES = {"tirx.cuda.atomic_add": "add", "tirx.cuda.atomic_cas": "cas", **_IN_CUDA}


def _reach(call: ir.Call) -> Reach:
    return Reach.BLOCK if label_of(call).endswith("_block") else Reach.DEVICE


@operation(*_NAMES)
def _atomic(compiler: Compiler, call: ir.Call) -> Code:
    address, *operands = arguments(call)
    at, site = compiler.source(address, writes=True)
    element = getattr(address.ty, "element_type", None)
    typed = getattr(element, "dtype", "") not in ("", "void")
    dtype = numpy_type(element.dtype if typed else operands[0].ty.dtype)  # type: ignore[union-attr]
    args = [compiler.apply(lambda data: cast(data, dtype), operand) for operand in operands]
    change = UPDATES[_NAMES[label_of(call)]]
    mode = Mode(reach=_reach(call))
    return lambda threads: access.update(threads, at(threads), change, [a(threads) for a in args], site, mode)


_SCATTERS: dict[str, Callable[..., Any]] = {
    "assign": UPDATES["exch"],
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
}


@operation("tirx.memaccess.scatter")
def _scatter(compiler: Compiler, call: ir.Call) -> Code:
    address, operand, word, kind = call.args
    at, site = compiler.source(address, writes=True)
    dtype = numpy_type(tvm_ffi.dtype(str(kind.value)))
    value = compiler.apply(lambda data: cast(data, dtype), operand)
    change = _SCATTERS[word.value]
    mode = Mode(reach=Reach.DEVICE)
    return lambda threads: access.update(threads, at(threads), change, [value(threads)], site, mode)


@operation("tirx.cuda.thread_fence", "__threadfence", "__threadfence_block", "__threadfence_system")
def _fence(compiler: Compiler, call: ir.Call) -> Code:
    reach = _reach(call)
    return lambda threads: threads.launch.order.fence(threads.actor.tolist(), reach)
