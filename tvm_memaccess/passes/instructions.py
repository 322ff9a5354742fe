"""Chooses the instructions for hinted accesses and asynchronous copies: their width, policy and cache."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..analysis.kernel import Access
from ..decisions import Refusal
from ..errors import MemaccessError
from ..intrinsics import ops, ptx
from ..intrinsics.script import require_global
from ..policy import Direction, Policy, decode, require_legal, supported
from .context import Context
from .hints import fall_back, unmarked
from .rewrite import lane_of, new_buffer, sequence


def choose_instructions(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not ops.calls_in(func.body, ops.LOAD, ops.STORE, ops.ASYNC_COPY):
        return func
    return func.with_body(_Chooser(func, context).lower(func.body))


def _address(buffer: ir.Var, index: ir.Expr) -> ir.Expr:
    return tirx.address_of(tirx.BufferLoad(buffer, [index]))


def _first_load(expr: ir.Expr) -> ir.TensorLoad | None:
    """The load that a marker was put around. Legalising a dtype may since have wrapped it in casts."""
    found = tvm_ffi.structural_walk(expr, (ir.TensorLoad, tvm_ffi.VisitInterrupt), order="pre")
    return None if found is None else found.value


class _Chooser:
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
        how = policy, piece or size, read_only, movable
        text = ptx.instruction("ld", policy, piece or size, read_only)
        self.context.did("hint", f"load of {buffer.name}", "hinted", text)
        if piece:
            value = ops.call(ops.LD, _address(buffer, index), *how, dtype=dtype)
        else:
            lanes = (_address(buffer, lane_of(index, lane)) for lane in range(dtype.lanes))
            parts = (ops.call(ops.LD, address, *how, dtype=dtype.with_lanes(1)) for address in lanes)
            value = ops.call(ops.PACK, *parts, dtype=dtype)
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
            addresses = (_address(b, lane_of(i, 0)) for b, i in ends)
            return ops.statement(ops.CP_ASYNC, *addresses, dtype.itemsize, in_bounds)

        value = self.lower(unmarked(store.value, ops.STORE))
        policy = self._policy(markers[-1], buffer, "store")
        if policy is None:
            return tirx.BufferStore(buffer, value, [index])
        piece = self._piece(store, dtype)
        size = dtype.itemsize if piece else buffer.ty.dtype.dtype.itemsize
        text = ptx.instruction("st", policy, piece or size)
        self.context.did("hint", f"store of {buffer.name}", "hinted", text)
        if piece:
            return ops.statement(ops.ST, _address(buffer, index), value, policy, piece)
        held = new_buffer("held", dtype.lanes, dtype.with_lanes(1))
        lanes = (
            ops.statement(ops.ST, _address(buffer, lane_of(index, i)), held[i], policy, size)
            for i in range(dtype.lanes)
        )
        fill = tirx.BufferStore(held, value, [tirx.Ramp(0, 1, dtype.lanes)])
        return sequence([tirx.AllocBuffer(held), fill, *lanes])
