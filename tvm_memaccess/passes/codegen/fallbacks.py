"""Takes out what the target lacks. A speed hint falls back and is reported; an order never does."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...arch import is_emulated
from ...decisions import Refusal
from ...errors import MemaccessError
from ...ir import ops
from ...ir.build import lane_of, sequence, zero
from ...ir.nodes import name_of
from ...policy import FIRST_ASYNC_COPY, FIRST_DISCARD, Policy, decode, supported
from ..context import Context

_FENCE = "tirx.ptx.fence"
_ONLY_CUDA = (_FENCE, ops.SHUFFLE, ops.REDUCE, ops.SYNC_WARP, "tirx.cuda.warp_sync", "tirx.cuda.mov_sreg")


def portability(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    port = _Port(context)
    return func.with_body(
        tvm_ffi.structural_map(func.body, [(ir.Call, port.call), (tirx.BufferStore, port.store)])
    )


class _Port:
    def __init__(self, context: Context) -> None:
        self.context, self.sm = context, context.sm
        self.target = f"sm_{self.sm}" if self.sm else f"a {context.target.kind.name} target"

    def _lacks(self, subject: str, what: object) -> None:
        fall_back(self.context, subject, f"{self.target} has no {what}")

    def store(self, store: tirx.BufferStore) -> tirx.Stmt:
        marker, name = store.value, name_of(store.value)
        if name == ops.STORE:
            return tirx.BufferStore(store.buffer, self._access(marker, "store", store.buffer), store.indices)
        emulated = is_emulated(marker.ty.dtype, self.sm)
        if name != ops.ASYNC_COPY or (self.sm >= FIRST_ASYNC_COPY and not emulated):
            return store
        source, in_bounds = marker.args[:2]
        self._lacks(
            f"copy of {source.source.name}", f"cp.async of {store.buffer.dtype}, so it is synchronous"
        )
        if not emulated:
            return tirx.BufferStore(store.buffer, synchronous(marker), store.indices)
        stores = []
        for lane in range(marker.ty.dtype.lanes):
            to, at = ([lane_of(index, lane) for index in end.indices] for end in (store, source))
            value = tirx.if_then_else(in_bounds, tirx.BufferLoad(source.source, at), zero(store.buffer.dtype))
            stores.append(tirx.BufferStore(store.buffer, value, to))
        return tirx.IfThenElse(tirx.const(True), sequence(stores), None)

    def call(self, call: ir.Call) -> ir.Expr:
        name = name_of(call) or ""
        word = name.rpartition(".")[2]
        if name == ops.LOAD and isinstance(call.args[0], ir.TensorLoad):
            return self._access(call, "load", call.args[0].source)
        if name in (ops.COMMIT, ops.WAIT) and self.sm < FIRST_ASYNC_COPY:
            return tirx.const(0)
        if (name == ops.DISCARD and self.sm < FIRST_DISCARD) or (name == ops.PREFETCH and not self.sm):
            self._lacks(f"{word} of {call.args[0].args[0].source.name}", "such instruction")
            return tirx.const(0)
        if name in _ONLY_CUDA and not self.sm:
            raise _no_fallback(word, self.target)
        if name == _FENCE:
            supported(Policy(order="relaxed", scope=str(call.args[1].value)), self.sm)
        return call

    def _access(self, marker: ir.Call, use: str, buffer: ir.Var) -> ir.Expr:
        policy, dtype = decode(marker.args[1].value), marker.ty.dtype
        widened = dtype.lanes > 1 or (buffer.scope() != "global" and len(marker.args) > 2)
        if is_emulated(dtype, self.sm) and widened:
            raise MemaccessError(
                f"Cannot move {dtype.itemsize} bytes of {buffer.name} in one instruction: TVM widens "
                f"{buffer.dtype} on {self.target}. Declare the buffer as uint{dtype.bits} instead."
            )
        if self.sm:
            return marker
        if policy.order:
            raise _no_fallback(f"order={policy.order!r}", self.target)
        if policy != Policy():
            self._lacks(f"{use} of {buffer.name}", policy)
        return marker.args[0]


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
        name = name_of(call)
        if name in (ops.LOAD, ops.STORE) and not decode(call.args[1].value).order:
            return call.args[0]
        if name in (ops.COMMIT, ops.WAIT, ops.PREFETCH, ops.DISCARD):
            return tirx.const(0)
        return synchronous(call) if name == ops.ASYNC_COPY else call

    return func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, plain)))


def unmarked(node: Any, *markers: str) -> Any:
    return tvm_ffi.structural_map(node, (ir.Call, lambda c: c.args[0] if name_of(c) in markers else c))
