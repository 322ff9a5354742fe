"""`ma.rules`: dlight rules for kernels that are bound by memory, and for matmuls.

Each writes its kernel afresh, since no schedule primitive gives a vector its scalar tail, or a branch on
alignment. So the schedule that it returns has an empty trace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tvm import s_tir, tirx
from tvm.s_tir import dlight

from ...decisions import Refusal
from ...options import sm_of
from ...passes.rewrite import sequence
from .elementwise import elementwise
from .matmul import matmul
from .rows import rows
from .stages import Computation, read_computation
from .transpose import transpose

Writer = Callable[[Computation], tirx.Stmt]
Reader = Callable[[tirx.PrimFunc, int], Computation]


class Rule(dlight.base.ScheduleRule):
    def __init__(self, read: Reader, write: Writer) -> None:
        self.read, self.write = read, write

    def __repr__(self) -> str:
        return f"<tvm_memaccess rule {self.write.__name__}>"

    def apply(self, func: Any, target: Any, tunable: bool) -> s_tir.Schedule | None:
        if not isinstance(func, tirx.PrimFunc) or not sm_of(target):
            return None
        try:
            return s_tir.Schedule(self.rewritten(func, sm_of(target)))
        except Refusal:
            return None

    def rewritten(self, func: tirx.PrimFunc, sm: int) -> tirx.PrimFunc:
        """Raises Refusal if the rule does not suit it."""
        computation = self.read(func, sm)
        kernel = self.write(computation)
        views = (tirx.DeclBuffer(view, data=buffer.data) for buffer, view in computation.views.items())
        root = func.body.block
        block = s_tir.SBlock(
            [], [], [], root.name_hint, sequence([*views, kernel]), annotations=root.annotations
        )
        return func.with_body(s_tir.SBlockRealize([], True, block))


def rules() -> list[Any]:
    """Rules for `dlight.ApplyDefaultSchedule`, to go before dlight's own. `ma.compile` uses them so.

    They take element-wise, broadcast and gathering kernels, transposes, matmuls, and reductions along
    any axis, with whatever is fused around them. They decline everything else.
    """
    read = functools.lru_cache(1)(read_computation)
    return [Rule(read, write) for write in (transpose, elementwise, matmul, rows)]
