"""Puts back into a vector's index what TVM's elimination of common subexpressions moved to the host.

As a parameter, an offset such as `n * 2048` is no longer known to be aligned. TVM then accesses the elements
one by one, and raises if there are more than four and the index has 64 bits.
"""

from tvm import ir, tirx

from ...ir.build import mapped, sequence, without_variables
from ...ir.nodes import kernels_in, nodes_in
from ..context import Context
from ..rewrite import map_launches


def restore_offsets(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    inner = set(nodes_in(kernels_in(func.body), tirx.Bind))
    binds = nodes_in(func.body, tirx.Bind)
    sums = [b for b in binds if ir.is_prim_expr(b.var) and not nodes_in(b.value, ir.TensorLoad, ir.Call)]
    if inner.issuperset(sums):
        return func
    on_device, on_host = (sequence([b for b in sums if (b in inner) == side]) for side in (True, False))

    def restored(ramp: tirx.Ramp) -> ir.Expr:
        spelled = without_variables(ramp.base, on_device)
        base = without_variables(spelled, on_host)
        return ramp if base.same_as(spelled) else tirx.Ramp(base, ramp.stride, ramp.lanes)

    return map_launches(func, lambda launch: mapped(launch, (tirx.Ramp, restored)))
