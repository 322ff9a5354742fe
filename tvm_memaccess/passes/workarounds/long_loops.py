"""Keeps TVM from unrolling a very long loop until memory runs out.

It multiplies a loop's extent by its statements in 32 bits, and takes an overflow for a small number.
It leaves alone a loop whose extent holds a call.
"""

from tvm import tirx

from ...ir.build import loop_like, mapped
from ...ir.nodes import constant
from ..context import Context
from .reversed_indices import hidden

_LONG = 1 << 16


def hide_long_extents(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def guarded(loop: tirx.For) -> tirx.For:
        is_long = loop.kind == tirx.ForKind.SERIAL and (constant(loop.extent) or 0) >= _LONG
        return loop_like(loop, extent=hidden(loop.extent)) if is_long else loop

    return mapped(func, (tirx.For, guarded))
