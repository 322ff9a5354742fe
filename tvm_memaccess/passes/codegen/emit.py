"""The last pass: each chosen instruction becomes a call of a CUDA helper that holds its PTX."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from ...errors import MemaccessError
from ...ir import ops, ptx
from ...ir.build import lane_of
from ...ir.nodes import name_of
from ...options import sm_of
from ...policy import decode
from ..context import Context

_FIRST_REDUX = 80


def emit(func: tirx.PrimFunc, context: Context | None = None) -> tirx.PrimFunc:
    if not (sm := sm_of(func.attrs["target"])):
        return func
    callbacks = [(ir.Call, lambda call: _spelled(call, sm)), (tirx.Broadcast, _repeated)]
    return func.with_body(tvm_ffi.structural_map(func.body, callbacks))


def _repeated(vector: tirx.Broadcast) -> ir.Expr:
    """TVM's CUDA for most vectors of one small number does not compile."""
    dtype = vector.ty.dtype
    small = dtype.startswith(("int8", "uint8", "int16", "uint16", "float8")) and dtype.itemsize <= 16
    fine = dtype.lanes == 4 and (dtype.bits == 16 or isinstance(vector.value, tirx.IntImm | tirx.FloatImm))
    if fine or not small:
        return vector
    return helper_call(
        ptx.repeat(dtype.lanes, dtype.bits if "int" in dtype else None), vector.value, dtype=dtype
    )


def helper_call(helper: ptx.Helper, *args: ir.Expr, dtype: Any = "void") -> ir.Expr:
    return cuda_func_call(helper.name, *args, source_code=helper.source, return_type=dtype)


def _spelled(call: ir.Call, sm: int) -> ir.Expr:
    match name_of(call), list(call.args):
        case ops.LD, [address, policy, piece, movable, *span]:
            dtype = call.ty.dtype
            helper = ptx.load(
                decode(policy.value), dtype.itemsize, int(piece), bool(movable), _space(address)
            )
            return helper_call(helper, address, *span, dtype=dtype)
        case ops.ST, [address, value, policy, piece, *span]:
            helper = ptx.store(decode(policy.value), value.ty.dtype.itemsize, int(piece), _space(address))
            return helper_call(helper, address, value, *span)
        case ops.PACK, parts:
            return helper_call(ptx.pack(len(parts)), *parts, dtype=call.ty.dtype)
        case ops.CP_ASYNC, [to, source, piece, in_bounds, policy, *span]:
            flag = [] if isinstance(in_bounds, tirx.IntImm) and in_bounds.value else [in_bounds]
            return helper_call(
                ptx.async_copy(decode(policy.value), int(piece), bool(flag)), to, source, *flag, *span
            )
        case ops.PREFETCH, [address, policy]:
            return helper_call(ptx.prefetch(decode(policy.value)), address)
        case ops.DISCARD, [address]:
            return helper_call(ptx.discard(), address)
        case ops.SHUFFLE, [*operands, mode]:
            return helper_call(
                ptx.shuffle(_known(mode, ("lane", "up", "down", "xor"))), *operands, dtype=call.ty.dtype
            )
        case ops.REDUCE, [mask, value, width, operation]:
            in_hardware = sm >= _FIRST_REDUX and int(width) == 32 and call.ty.dtype in ("int32", "uint32")
            name, whole = _known(operation, ptx.COMBINERS | ptx.BITWISE), _has_whole_groups(mask, int(width))
            helper = ptx.warp_reduce(name, int(width), in_hardware, whole)
            return helper_call(helper, mask, value, dtype=call.ty.dtype)
        case ops.LOAD_MATRICES, [row, transposed]:
            address = tirx.address_of(tirx.BufferLoad(row.source, [lane_of(row.indices[0], 0)]))
            return helper_call(ptx.load_matrices(bool(transposed)), address, dtype=call.ty.dtype)
        case ops.MULTIPLY, [a, b, c]:
            return helper_call(ptx.multiply(a.ty.dtype), a, b, c, dtype=call.ty.dtype)
        case ops.BULK_COPY, [*operands, policy]:
            return helper_call(ptx.bulk_copy(decode(policy.value)), *operands)
        case ops.MBARRIER, [address, step, operand]:
            return helper_call(ptx.mbarrier(_known(step, ptx.MBARRIER_STEPS)), address, operand)
        case ops.PROXY_FENCE, [only_shared]:
            return helper_call(ptx.proxy_fence(bool(only_shared)))
        case ops.COMMIT, []:
            return helper_call(ptx.commit())
        case ops.WAIT, [pending]:
            return helper_call(ptx.wait(int(pending)))
        case ops.SYNC_WARP, [mask]:
            return tirx.call_extern("void", "__syncwarp", mask)
        case ops.SYNC_NAMED, [number, threads]:
            return helper_call(ptx.sync_named(), number, threads)
    return call


def _has_whole_groups(mask: ir.Expr, width: int) -> bool:
    if isinstance(mask, tirx.Select):
        return _has_whole_groups(mask.true_value, width) and _has_whole_groups(mask.false_value, width)
    group = (1 << width) - 1
    return isinstance(mask, tirx.IntImm) and all(
        int(mask) >> i & group in (0, group) for i in range(0, 32, width)
    )


def _space(address: ir.Call) -> str:
    return "global" if address.args[0].source.scope() == "global" else "shared"


def _known(word: Any, choices: Container[str]) -> str:
    """A saved module may have been edited, and the word goes into CUDA."""
    if word.value not in choices:
        raise MemaccessError(f"{word.value!r} is no mode of an intrinsic: the module is damaged.")
    return str(word.value)


for _op in (ops.LOAD_MATRICES, ops.MULTIPLY):  # So that the matmul rule works under TVM's own pipeline too.
    tirx.register_intrin_lowering(_op, "cuda", f=lambda call: _spelled(call, 0))
