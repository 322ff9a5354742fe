"""Which kernels are remapped unasked."""

from __future__ import annotations

from tvm import tirx

from ...analysis.kernel import Kernel
from ...decisions import Refusal
from ..context import Context


def switched_off(context: Context) -> Refusal | None:
    if context.options.safe:
        return Refusal("safe-mode", "safe mode keeps the schedule's threads and accesses as they are")
    return None if context.options.remap else Refusal("switched-off", "Options(remap=False)")


def is_automatic(context: Context) -> bool:
    """A rule has placed its work already."""
    return not (context.by_a_rule or switched_off(context))


def remappable(func: tirx.PrimFunc, context: Context) -> list[Kernel]:
    return context.kernels(func) if is_automatic(context) else []
