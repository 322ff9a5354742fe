"""The last pass: each chosen instruction becomes a call of a CUDA helper that holds its PTX."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from ..intrinsics import ops, ptx
from ..policy import decode
from .context import Context
from .rewrite import zero


def emit(func: tirx.PrimFunc, context: Context | None = None) -> tirx.PrimFunc:
    return func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, _spelled)))


def _call(helper: ptx.Helper, *args: ir.Expr, dtype: Any = "void") -> ir.Expr:
    return cuda_func_call(helper.name, *args, source_code=helper.source, return_type=dtype)


def _spelled(call: ir.Call) -> ir.Expr:
    match ops.name_of(call), list(call.args):
        case ops.LD, [address, policy, piece, cached, movable]:
            dtype = call.ty.dtype
            helper = ptx.load(decode(policy.value), dtype.itemsize, int(piece), bool(cached), bool(movable))
            return _call(helper, address, dtype=dtype)
        case ops.ST, [address, value, policy, piece]:
            return _call(ptx.store(decode(policy.value), value.ty.dtype.itemsize, int(piece)), address, value)
        case ops.PACK, parts:
            return _call(ptx.pack(), zero(call.ty.dtype), *parts, dtype=call.ty.dtype)
        case ops.CP_ASYNC, [to, source, piece, in_bounds]:
            always = isinstance(in_bounds, tirx.IntImm) and bool(in_bounds.value)
            return _call(ptx.async_copy(int(piece), not always), to, source, *([] if always else [in_bounds]))
        case ops.COMMIT, []:
            return _call(ptx.commit())
        case ops.WAIT, [pending]:
            return _call(ptx.wait(int(pending)))
        case ops.SYNC_WARP, [mask]:
            return tirx.call_extern("void", "__syncwarp", mask)
        case ops.SYNC_NAMED, [number, threads]:
            return _call(ptx.sync_named(), number, threads)
    return call
