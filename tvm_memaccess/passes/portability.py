"""Takes out what the target lacks. A speed hint falls back and is reported; an order never does."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..decisions import Refusal
from ..errors import MemaccessError
from ..intrinsics import ops
from ..policy import FIRST_ASYNC_COPY, FIRST_DISCARD, Policy, decode, supported
from .context import Context
from .rewrite import zero

_FENCE = "tirx.ptx.fence"
_ONLY_CUDA = (_FENCE, ops.SHUFFLE, ops.REDUCE, ops.SYNC_WARP, "tirx.cuda.warp_sync", "tirx.cuda.mov_sreg")
_FIRST_WITH_FP8 = 89  # Before it, TVM widens fp8 in shared memory.


def portability(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    target = f"sm_{context.sm}" if context.sm else f"a {context.target.kind.name} target"
    for call in ops.calls_in(func.body, _FENCE) if context.sm else ():
        words = [str(arg.value) for arg in call.args]
        supported(Policy(order="relaxed", scope=words[1]), context.sm)

    def lacks(what: str, call: ir.Call, use: str) -> None:
        loads = ops.nodes_in(call.args[0], ir.TensorLoad) if use != "store" else []
        fall_back(context, f"{use} of {loads[-1].source.name}" if loads else use, f"{target} has no {what}")

    def portable(call: ir.Call) -> ir.Expr:
        name = ops.name_of(call)
        if name == ops.ASYNC_COPY:
            is_fp8 = call.ty.dtype.startswith("float8")
            if context.sm < (_FIRST_WITH_FP8 if is_fp8 else FIRST_ASYNC_COPY):
                lacks(f"cp.async{' of fp8' * is_fp8}, so the copy is synchronous", call, "copy")
                return synchronous(call)
        elif name in (ops.COMMIT, ops.WAIT) and context.sm < FIRST_ASYNC_COPY:
            return tirx.const(0)
        elif (name == ops.DISCARD and context.sm < FIRST_DISCARD) or (
            name == ops.PREFETCH and not context.sm
        ):
            lacks("such instruction", call, name.rpartition(".")[2])
            return tirx.const(0)
        elif name in (ops.LOAD, ops.STORE) and not context.sm:
            policy = decode(call.args[1].value)
            if policy.order:
                raise _no_fallback(f"order={policy.order!r}", target)
            if policy != Policy():
                lacks(str(policy), call, "load" if name == ops.LOAD else "store")
            return call.args[0]
        elif name in _ONLY_CUDA and not context.sm:
            raise _no_fallback(str(name).rpartition(".")[2], target)
        return call

    return func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, portable)))


def _no_fallback(what: str, target: str) -> MemaccessError:
    return MemaccessError(f"The function uses {what}, which {target} lacks and which has no safe substitute.")


def synchronous(copy: ir.Call) -> ir.Expr:
    return tirx.if_then_else(copy.args[1], copy.args[0], zero(copy.ty.dtype))


def fall_back(context: Context, subject: str, message: str) -> None:
    """A speed hint that the target lacks is reported, or in strict mode refused."""
    if context.options.strict:
        raise MemaccessError(
            f"Cannot hint the {subject}: {message}. Drop the hint, or pass Options(strict=False)."
        )
    context.declined("hint", subject, Refusal("architecture", message))


def without_hints(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """For stock TVM. An ordered access stays, so that its pipeline rejects the function."""

    def plain(call: ir.Call) -> ir.Expr:
        name = ops.name_of(call)
        if name in (ops.LOAD, ops.STORE) and not decode(call.args[1].value).order:
            return call.args[0]
        if name in (ops.COMMIT, ops.WAIT, ops.PREFETCH, ops.DISCARD):
            return tirx.const(0)
        return synchronous(call) if name == ops.ASYNC_COPY else call

    return func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, plain)))


def unmarked(node: Any, *markers: str) -> Any:
    return tvm_ffi.structural_map(node, (ir.Call, lambda c: c.args[0] if ops.name_of(c) in markers else c))
