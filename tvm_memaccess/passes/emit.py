"""The last pass: our IR operations become calls of CUDA helpers that hold their PTX."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from ..analysis.kernel import Access
from ..decisions import Refusal
from ..errors import MemaccessError
from ..intrinsics import ops, ptx
from ..intrinsics.script import require_global
from ..policy import Direction, Policy, decode, require_legal, supported
from .context import Context
from .hints import fall_back, unmarked
from .rewrite import lane_of, new_buffer, sequence, zero


def emit(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not ops.calls_in(func.body, ops.LOAD, ops.STORE, ops.ASYNC_COPY, ops.SYNC_WARP):
        return func
    return func.with_body(_Emitter(func, context).lower(func.body))


def _call(helper: ptx.Helper, *args: ir.Expr, dtype: Any = "void") -> ir.Expr:
    return cuda_func_call(helper.name, *args, source_code=helper.source, return_type=dtype)


def _first_load(expr: ir.Expr) -> ir.TensorLoad | None:
    """The load that a marker was put around. Legalising a dtype may since have wrapped it in casts."""
    found = tvm_ffi.structural_walk(expr, (ir.TensorLoad, tvm_ffi.VisitInterrupt), order="pre")
    return None if found is None else found.value


class _Emitter:
    def __init__(self, func: tirx.PrimFunc, context: Context) -> None:
        self.context = context
        self.accesses: dict[Any, list[Access]] = {}
        self.read_only: set[ir.Var] = set()
        with contextlib.suppress(Refusal):  # Then nothing is taken to be aligned or read-only.
            for kernel in context.kernels(func) if ops.calls_in(func.body, ops.LOAD, ops.STORE) else ():
                written = {access.storage for access in kernel.accesses if access.writes}
                for access in (a for a in kernel.accesses if a.storage.is_global and a.node is not None):
                    self.accesses.setdefault(access.node, []).append(access)
                    if kernel.noalias and not any(kernel.may_alias(access.storage, w) for w in written):
                        self.read_only.add(access.buffer)

    def lower(self, node: Any) -> Any:
        return tvm_ffi.structural_mutate(node, [(tirx.BufferStore, self._store), (ir.Call, self._operation)])

    def _operation(self, call: ir.Call, mutator: Any) -> ir.Expr:
        match ops.name_of(call):
            case ops.LOAD:
                return self._hinted(call)
            case ops.STORE:
                raise MemaccessError(
                    "A value marked by ma.store is no longer stored. Hint the final store instead."
                )
            case ops.COMMIT:
                return _call(ptx.commit())
            case ops.WAIT:
                return _call(ptx.wait(int(call.args[0])))
            case ops.SYNC_WARP:
                return tirx.call_extern("void", "__syncwarp", call.args[0])
        return mutator.default_mutate(call)

    def _policy(self, marker: ir.Call, buffer: ir.Var, direction: Direction) -> Policy | None:
        """What is left of the marker's policy on this target."""
        asked, subject = decode(marker.args[1].value), f"{direction} of {buffer.name}"
        require_global(buffer, direction)
        require_legal(asked, direction, buffer.name)
        if not self.context.options.hints:
            self.context.declined("hint", subject, Refusal("switched-off", "Options(hints=False)"))
            return None
        policy = supported(asked, self.context.sm)
        if policy != asked:
            fall_back(self.context, subject, f"sm_{self.context.sm} has only {policy} of {asked}")
        return None if policy == Policy() else policy

    def _piece(self, node: Any, dtype: Any) -> int | None:
        """Bytes in the widest aligned instruction for the access, or None if its lanes are not adjacent."""
        buffer = node.buffer if isinstance(node, tirx.BufferStore) else node.source
        element, index = buffer.ty.dtype.dtype, node.indices[0]
        if element.bits < 8:
            raise MemaccessError(
                f"Cannot hint {buffer.name}: {element} is less than a byte. View it as uint8."
            )
        stride = getattr(index, "stride", None)
        if index.ty.dtype.lanes > 1 and not (isinstance(stride, tirx.IntImm) and stride.value == 1):
            return None
        addresses = [access.pattern.address.divisor for access in self.accesses.get(node, ())]
        aligned = math.gcd(*addresses, buffer.data_alignment) if addresses else element.itemsize
        return math.gcd(max(aligned, element.bits // 8), dtype.itemsize, ptx.MAX_ACCESS_BYTES)

    def _hinted(self, marker: ir.Call) -> ir.Expr:
        load = _first_load(marker.args[0])
        policy = None if load is None else self._policy(marker, load.source, "load")
        if load is None or policy is None:
            return self.lower(marker.args[0])
        buffer, dtype, index = load.source, load.ty.dtype, self.lower(load.indices[0])
        read_only, piece = buffer in self.read_only, self._piece(load, dtype)
        movable = read_only and not any(access.pattern.guards for access in self.accesses[load])
        size = dtype.itemsize if piece else buffer.ty.dtype.dtype.itemsize
        helper = ptx.load(policy, size, piece or size, read_only, movable)
        self.context.did("hint", f"load of {buffer.name}", "hinted", helper.instruction)
        if piece:
            value = _call(helper, tirx.address_of(tirx.BufferLoad(buffer, [index])), dtype=dtype)
        else:
            lanes = (tirx.address_of(buffer[lane_of(index, lane)]) for lane in range(dtype.lanes))
            parts = (_call(helper, address, dtype=dtype.with_lanes(1)) for address in lanes)
            value = _call(ptx.pack(), zero(dtype), *parts, dtype=dtype)
        swap = (ir.TensorLoad, lambda found, _: value if found.same_as(load) else found)
        return tvm_ffi.structural_mutate(marker.args[0], swap)

    def _store(self, store: tirx.BufferStore, mutator: Any) -> tirx.Stmt:
        markers = ops.calls_in(store.value, ops.STORE, ops.ASYNC_COPY)
        if not markers:
            return mutator.default_mutate(store)
        buffer, dtype, index = store.buffer, store.value.ty.dtype, self.lower(store.indices[0])
        if ops.name_of(markers[-1]) == ops.ASYNC_COPY:
            load, in_bounds = _first_load(markers[-1].args[0]), markers[-1].args[1]
            assert load is not None and load.ty.dtype == dtype, "cp.async cannot convert"
            ends = (buffer, index), (load.source, load.indices[0])
            address, source = (tirx.address_of(tirx.BufferLoad(b, [lane_of(i, 0)])) for b, i in ends)
            always = isinstance(in_bounds, tirx.IntImm) and bool(in_bounds.value)
            args = [address, source] if always else [address, source, in_bounds]
            return tirx.Evaluate(_call(ptx.async_copy(dtype.itemsize, not always), *args))

        value = self.lower(unmarked(store.value, ops.STORE))
        policy = self._policy(markers[-1], buffer, "store")
        if policy is None:
            return tirx.BufferStore(buffer, value, [index])
        piece = self._piece(store, dtype)
        size = dtype.itemsize if piece else buffer.ty.dtype.dtype.itemsize
        helper = ptx.store(policy, size, piece or size)
        self.context.did("hint", f"store of {buffer.name}", "hinted", helper.instruction)
        if piece:
            return tirx.Evaluate(_call(helper, tirx.address_of(tirx.BufferLoad(buffer, [index])), value))
        held = new_buffer("held", dtype.lanes, dtype.with_lanes(1))
        lanes = (
            _call(helper, tirx.address_of(buffer[lane_of(index, i)]), held[i]) for i in range(dtype.lanes)
        )
        fill = tirx.BufferStore(held, value, [tirx.Ramp(0, 1, dtype.lanes)])
        return sequence([tirx.AllocBuffer(held), fill, *map(tirx.Evaluate, lanes)])
