"""`ma.rules`: dlight rules for kernels that are bound by memory.

Each writes its kernel afresh, since no schedule primitive gives a vector its scalar tail, or a branch on
alignment. So the schedule that it returns has an empty trace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from ...decisions import Refusal
from ...options import Device, default_device, options_of, sm_of
from ...passes.rewrite import sequence
from .elementwise import elementwise
from .rows import rows
from .stages import Computation, read_computation
from .transpose import transpose

Writer = Callable[[Computation, Device], tirx.Stmt]


class Rule(dlight.base.ScheduleRule):
    def __init__(self, write: Writer) -> None:
        self.write = write

    def __repr__(self) -> str:
        return f"<tvm_memaccess rule {self.write.__name__}>"

    def apply(self, func: Any, target: Any, tunable: bool) -> s_tir.Schedule | None:
        if not isinstance(func, tirx.PrimFunc) or not sm_of(target):
            return None
        try:
            computation = read_computation(func, sm_of(target))
            kernel = self.write(
                computation, options_of(func, tvm.IRModule()).device or default_device(sm_of(target))
            )
        except Refusal:
            return None
        views = (tirx.DeclBuffer(view, data=buffer.data) for buffer, view in computation.views.items())
        root = func.body.block
        block = s_tir.SBlock(
            [], [], [], root.name_hint, sequence([*views, kernel]), annotations=root.annotations
        )
        return s_tir.Schedule(func.with_body(s_tir.SBlockRealize([], True, block)))


def rules() -> list[Any]:
    """Rules for `dlight.ApplyDefaultSchedule`, to go before dlight's own. `ma.compile` uses them so.

    They take element-wise, broadcast and gathering kernels, transposes, and reductions along rows with
    whatever is fused around them. They decline everything else.
    """
    return [Rule(transpose), Rule(elementwise), Rule(rows)]
