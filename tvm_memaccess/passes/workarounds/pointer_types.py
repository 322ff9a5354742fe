"""Repairs the pointers that StorageRewrite leaves when buffers of different types share storage.

It points the `tvm_access_ptr` of one buffer at the other, and TVM later rejects the mismatch. Growing a
tile into stages changes which buffers it pairs, so this could break a kernel that stock TVM compiles.
"""

import math

from tvm import ir, tirx

from ...ir.build import FLATTEN, mapped, new_buffer, sequence
from ...ir.nodes import ACCESS_PTR, name_of
from ..context import Context


def retype_pointers(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    views: dict[ir.Var, dict[str, ir.Var]] = {}

    def retype(call: ir.Call) -> ir.Expr:
        if name_of(call) != ACCESS_PTR or not tirx.is_buffer_var(buffer := call.args[1]):
            return call
        dtype = call.args[0].ty.dtype.with_lanes(1)
        if buffer.dtype.with_lanes(1) == dtype or not buffer.scope().startswith("shared"):
            return call
        size = math.prod(buffer.shape) * buffer.dtype.itemsize // dtype.itemsize
        view = new_buffer(f"{buffer.name}_{dtype}", size, dtype, buffer.scope())
        view = views.setdefault(buffer, {}).setdefault(dtype, view)
        return ir.Call(call.op, [call.args[0], view, *call.args[2:]], ret_ty=call.ty)

    def declare(stmt: tirx.AllocBuffer | tirx.DeclBuffer) -> tirx.Stmt:
        own = views.get(stmt.buffer, {}).values()
        return sequence([stmt, *(tirx.DeclBuffer(view, data=stmt.buffer.data) for view in own)])

    body = mapped(func.body, (ir.Call, retype))
    if not views:
        return func
    return func.with_body(mapped(body, [((tirx.AllocBuffer, tirx.DeclBuffer), declare), FLATTEN]))
