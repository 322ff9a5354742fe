"""Replaces variables and scalar registers with the expressions that define them."""

import math
from typing import Any

from tvm import ir, tirx

from ..ir.build import mapped
from .kernel import Kernel, Loop, Step


def inline(kernel: Kernel, loop: Loop | None, expr: Any) -> Any:
    """`expr` with each variable or scalar that `loop` defines (None: the kernel) replaced by its value."""

    def expand(node: Any, before: float) -> Any:
        def use(found: ir.Var | ir.TensorLoad) -> ir.Expr:
            var = found.source if isinstance(found, ir.TensorLoad) else found
            step = definition_of(kernel, loop, var)
            if step is None or step.position >= before or tirx.is_buffer_var(found):
                return found
            return expand(step.stmt.value, step.position)

        return mapped(node, ((ir.Var, ir.TensorLoad), use))

    return expand(expr, math.inf)


def definition_of(kernel: Kernel, loop: Loop | None, var: ir.Var) -> Step | None:
    step = kernel.definitions.get(var)
    return step if step and (loop is None or loop in step.loops) else None
