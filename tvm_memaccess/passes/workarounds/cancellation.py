"""Keeps TVM from simplifying `(x + y) - x` to `y`, or `x - x` to 0, for floats.

That is wrong where x is infinite or the sum is rounded. Fusing loop nests brings such terms together.
"""

import tvm_ffi
from tvm import ir, tirx

from ...ir.build import mapped
from ..context import Context


def keep_differences(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Writes such a difference as a sum with a negated term, which is equal and which TVM keeps."""

    def difference(node: tirx.Sub) -> ir.Expr:
        if "float" not in (element := str(node.ty.dtype.with_lanes(1))):
            return node
        right = _terms(node.b)
        if not any(tvm_ffi.structural_equal(a, b) for a in _terms(node.a) for b in right):
            return node
        return node.a + node.b * tirx.const(-1, element)

    return mapped(func, (tirx.Sub, difference)) if context.is_automatic else func


def _terms(expr: ir.Expr) -> list[ir.Expr]:
    """The value and its summands, without their indices, which may be equal once simplified."""
    expr = mapped(expr, (ir.TensorLoad, lambda load: load.source[(0,) * len(load.indices)]))
    return [expr, expr.a, expr.b] if isinstance(expr, tirx.Add) else [expr]
