"""Removes what the target lacks. A speed hint falls back and is reported. A missing order is an error."""

from typing import Any

from tvm import ir, tirx

from ...core.arch import Feature
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...core.policy import Policy, decode, supported
from ...ir import ops
from ...ir.build import element_of, mapped, sequence, zero
from ...ir.nodes import loads_in, name_of
from ..context import Context

_FENCE = "tirx.ptx.fence"
_ONLY_CUDA = (_FENCE, "tirx.cuda.warp_sync", "tirx.cuda.mov_sreg")


def apply_fallbacks(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    port = _Port(context)
    return mapped(func, [(ir.Call, port.call), (tirx.BufferStore, port.store)])


class _Port:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.arch = context.arch

    def _lacks(self, subject: str, what: object) -> None:
        fall_back(self.context, subject, f"{self.arch.name} has no {what}")

    def store(self, store: tirx.BufferStore) -> tirx.Stmt:
        marker = store.value
        name = name_of(store.value)
        if name == ops.STORE:
            return tirx.BufferStore(store.buffer, self._access(marker, "store", store.buffer), store.indices)
        emulated = self.arch.emulates(marker.ty.dtype)
        if name != ops.ASYNC_COPY or (self.arch.has(Feature.CP_ASYNC) and not emulated):
            return store
        source, in_bounds = marker.args[:2]
        subject = f"copy of {source.source.name}"
        self._lacks(subject, f"cp.async of {store.buffer.dtype}, so it is synchronous")
        if not emulated:
            return tirx.BufferStore(store.buffer, synchronous(marker), store.indices)
        stores = []
        for i in range(marker.ty.dtype.lanes):
            to, at = ([element_of(index, i) for index in end.indices] for end in (store, source))
            value = tirx.if_then_else(in_bounds, tirx.BufferLoad(source.source, at), zero(store.buffer.dtype))
            stores.append(tirx.BufferStore(store.buffer, value, to))
        return tirx.IfThenElse(tirx.const(True), sequence(stores), None)

    def call(self, call: ir.Call) -> ir.Expr:
        name = name_of(call) or ""
        word = name.rpartition(".")[2]
        if name == ops.LOAD and isinstance(call.args[0], ir.TensorLoad):
            return self._access(call, "load", call.args[0].source)
        if (op := ops.definition_of(call)) and op.needs and not self.arch.has(op.needs):
            if not op.fallback:
                raise _no_fallback(word, self.arch.name)
            if op.fallback == "hint":
                buffers = (f" of {load.source.name}" for load in loads_in(call.args[:1])[-1:])
                self._lacks(word + "".join(buffers), "such instruction")
            return tirx.const(0)
        if name in _ONLY_CUDA and not self.arch.is_cuda:
            raise _no_fallback(word, self.arch.name)
        if name == _FENCE:
            supported(Policy(order="relaxed", scope=str(call.args[1].value)), self.arch)
        return call

    def _access(self, marker: ir.Call, use: str, buffer: ir.Var) -> ir.Expr:
        policy = decode(marker.args[1].value)
        dtype = marker.ty.dtype
        widened = dtype.lanes > 1 or (buffer.scope() != "global" and len(marker.args) > 2)
        if self.arch.emulates(dtype) and widened:
            raise MemaccessError(
                f"Cannot move {dtype.itemsize} bytes of {buffer.name} in one instruction: TVM widens "
                f"{buffer.dtype} on {self.arch.name}. Declare the buffer as uint{dtype.bits} instead."
            )
        if self.arch.is_cuda:
            return marker
        if policy.order:
            raise _no_fallback(f"order={policy.order!r}", self.arch.name)
        if policy != Policy():
            self._lacks(f"{use} of {buffer.name}", policy)
        return marker.args[0]


def _no_fallback(what: str, target: str) -> MemaccessError:
    return MemaccessError(f"The function uses {what}, which {target} lacks and which has no safe substitute.")


def synchronous(copy: ir.Call) -> ir.Expr:
    return tirx.if_then_else(copy.args[1], copy.args[0], zero(copy.ty.dtype))


def fall_back(context: Context, subject: str, message: str) -> None:
    """Reports a speed hint that the target lacks, or raises in strict mode."""
    if context.options.strict:
        raise MemaccessError(
            f"Cannot hint the {subject}: {message}. Drop the hint, or pass Options(strict=False)."
        )
    context.declined("hint", subject, Refusal("architecture", message))


def without_hints(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function without speed hints, for stock TVM. Ordered accesses stay, so that TVM rejects them."""

    def plain(call: ir.Call) -> ir.Expr:
        name = name_of(call)
        if name in (ops.LOAD, ops.STORE) and not decode(call.args[1].value).order:
            return call.args[0]
        if (op := ops.definition_of(call)) and op.fallback:
            return tirx.const(0)
        return synchronous(call) if name == ops.ASYNC_COPY else call

    return mapped(func, (ir.Call, plain))


def unmarked(node: Any, *markers: str) -> Any:
    return mapped(node, (ir.Call, lambda c: c.args[0] if name_of(c) in markers else c))
