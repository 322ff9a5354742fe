"""Chooses the instructions for hinted accesses and asynchronous copies: their width, policy and cache."""

import math
import re
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...analysis.kernel import Access, Kernel
from ...core.arch import MAX_ACCESS_BYTES
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...core.policy import Policy, Use, decode, made_safe, ordering_of, require_legal, supported
from ...ir import ops
from ...ir.build import element_of, mutated, new_buffer, ramp, sequence
from ...ir.foreign_calls import waits_for_a_grid
from ...ir.nodes import calls_in, name_of, nodes_in
from ...ir.ops.accesses import instruction, prefetch_instruction
from ...ir.ops.copies import copy_instruction
from ..cache.aliasing import Aliasing
from ..cache.coherence import Concurrent
from ..context import Context, Freedom
from .fallbacks import fall_back, unmarked

_MARKERS = (ops.LOAD, ops.STORE, ops.ASYNC_COPY, ops.PREFETCH, ops.DISCARD)
_LINE_BYTES = 128
_HINTS_OFF = Refusal("switched-off", "Options(hints=False)")


def choose_instructions(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not calls_in(func.body, *_MARKERS):
        return func
    return func.with_body(_Chooser(func, context).lower(func.body))


def _address(buffer: ir.Var, index: ir.Expr) -> ir.Expr:
    return tirx.address_of(tirx.BufferLoad(buffer, [index]))


def _space(buffer: ir.Var) -> str:
    return str(buffer.scope().partition(".")[0])


def _span(policy: Policy, buffer: ir.Var) -> list[ir.Expr]:
    """The buffer's address and size, which `createpolicy.range` needs for a policy with a span."""
    size = buffer.shape[0].astype("int64") * buffer.dtype.itemsize
    return [_address(buffer, tirx.const(0)), size] if policy.span else []


def _first_load(expr: ir.Expr) -> ir.TensorLoad | None:
    """The load that a marker was put around. Legalising a dtype may since have wrapped it in casts."""
    found = tvm_ffi.structural_walk(expr, (ir.TensorLoad, tvm_ffi.VisitInterrupt), order="pre")
    return None if found is None else found.value


class _Chooser:
    def __init__(self, func: tirx.PrimFunc, context: Context) -> None:
        self.context = context
        self.accesses: dict[Any, list[Access]] = {}
        self.kernel: Kernel | None = None
        self.follows_a_grid = any(map(waits_for_a_grid, nodes_in(func.body, ir.Call)))
        markers = calls_in(func.body, *_MARKERS)
        is_proved = all(name_of(call) == ops.ASYNC_COPY and not call.args[3] for call in markers)
        if is_proved:
            return
        # If the kernel cannot be read, nothing in it is taken to be aligned or read-only.
        for self.kernel in context.kernels(func, Freedom.NONE):
            for access in self.kernel.accesses:
                key = access.address if access.node is None else access.node
                self.accesses.setdefault(key, []).append(access)

    def lower(self, node: Any) -> Any:
        return mutated(node, [(tirx.BufferStore, self._store), (ir.Call, self._operation)])

    def _operation(self, call: ir.Call, mutator: Any) -> ir.Expr:
        match name_of(call):
            case ops.LOAD:
                return self._load(call)
            case ops.STORE | ops.ASYNC_COPY:
                raise MemaccessError(
                    "A value marked by ma.store is no longer stored. Hint the final store instead."
                )
            case ops.PREFETCH:
                buffer = call.args[0].args[0].source
                policy = self._policy(call.args[1], buffer, "prefetch")
                if not self.context.options.hints:
                    return tirx.const(0)
                self._record("prefetch", buffer, prefetch_instruction(policy))
                return ops.call(ops.PREFETCH, self.lower(call.args[0]), policy)
            case ops.DISCARD:
                return self._discard(call)
        return mutator.default_mutate(call)

    def _policy(self, text: Any, buffer: ir.Var, use: Use) -> Policy:
        """The marker's policy, without what this target lacks or these options turn off."""
        asked = decode(text.value)
        subject = f"{use} of {buffer.name}"
        context = self.context
        require_legal(asked, use, buffer.name, buffer.scope())
        is_safe = context.options.safe or (asked.nc and not context.options.hints)
        policy = made_safe(asked) if is_safe else asked
        if policy != asked and context.options.safe:
            context.declined("hint", subject, Refusal("safe-mode", f"{asked} becomes {policy}"))
        if not context.options.hints and (asked != ordering_of(asked) or use == "prefetch"):
            context.declined("hint", subject, _HINTS_OFF)
            policy = ordering_of(policy)
        try:
            known = supported(policy, context.arch)
        except MemaccessError as error:
            raise MemaccessError(f"Cannot order the {subject}: {error} An order never falls back.") from None
        if known != policy:
            fall_back(context, subject, f"{context.arch.name} has only {known} of {policy}")
        return known

    def _alignment(self, node: Any, buffer: ir.Var, size: int) -> int:
        """The proved alignment of the address, or 0 if its `size` bytes may not be adjacent."""
        found = self.accesses.get(node, [])
        if not found or any(access.pattern.width != size for access in found):
            return 0
        buffers: list[Any] = [buffer, *(access.storage.root for access in found)]
        bases = (b.data_alignment for b in buffers if tirx.is_buffer_var(b))
        return math.gcd(*bases, *(a.pattern.address.divisor for a in found))

    def _piece(self, node: Any, buffer: ir.Var, dtype: Any, exact: bool) -> int:
        """The bytes in the widest aligned instruction for the access. 0 if its elements are apart."""
        element = buffer.dtype
        if element.bits < 8:
            raise MemaccessError(
                f"Cannot hint {buffer.name}: PTX moves whole bytes, and {element} is less. Pack it."
            )
        aligned = self._alignment(node, buffer, dtype.itemsize)
        if node.indices[0].ty.dtype.lanes == 1:
            aligned = max(aligned, element.itemsize & -element.itemsize)
        piece = math.gcd(max(aligned, element.bits // 8), dtype.itemsize, MAX_ACCESS_BYTES) if aligned else 0
        if exact and piece != dtype.itemsize:
            raise MemaccessError(
                f"Cannot move {dtype.itemsize} bytes of {buffer.name} in one instruction: the address must "
                f"be a multiple of {dtype.itemsize}, and is only sure to be one of "
                f"{piece or element.itemsize}. Make the index and the length of a row multiples of "
                f"{dtype.lanes}, or narrow the access."
            )
        return piece

    def _why_not_read_only(self, load: ir.TensorLoad) -> str | None:
        kernel = self.kernel
        name = load.source.name
        if kernel is None or load not in self.accesses:
            return "the kernel could not be analysed"
        if name in self.context.get(Concurrent):
            return f"{name} is declared as written concurrently"
        if self.follows_a_grid:
            return "the kernel waits for the previous grid, which may write until then"
        if self.context.get(Aliasing).views_overlap:
            return "a kernel of the function writes memory that it reaches through two buffers"
        if not self.context.get(Aliasing).noalias:
            return f"another argument may overlap {name}, since the function lacks tirx.noalias"
        storage = self.accesses[load][0].storage
        for written in (a.storage for a in kernel.accesses if a.writes):
            if replace(kernel, noalias=True).may_alias(written, storage):
                return (
                    "the kernel "
                    + ("writes" if written is storage else "makes a call that may write")
                    + f" {name}"
                )
        return None

    def _with_nc(self, policy: Policy, load: ir.TensorLoad) -> Policy:
        is_settled = policy.nc == "unsafe" or policy.order or policy.cache in ("lu", "cv")
        if is_settled or _space(load.source) != "global":
            return policy
        cause = self._why_not_read_only(load)
        if policy.nc and cause:
            raise MemaccessError(
                f"Cannot load {load.source.name} through .nc: {cause}. Nothing keeps that cache up to date "
                "while a kernel runs, so the load could return a stale value. Leave nc out of the policy."
            )
        # A kernel that acquires expects others to be writing, though it may not have said what.
        unasked = policy.nc is None and self.kernel is not None and self.kernel.noalias
        return replace(policy, nc=(not cause and (policy.nc or unasked)) or None)

    def _load(self, marker: ir.Call) -> ir.Expr:
        load = _first_load(marker.args[0])
        exact = len(marker.args) > 2
        if load is None:
            return self.lower(marker.args[0])
        buffer = load.source
        dtype = load.ty.dtype
        index = self.lower(load.indices[0])
        policy = self._policy(marker.args[1], buffer, "load")
        if policy == Policy() and not exact:
            return self.lower(marker.args[0])
        policy = self._with_nc(policy, load)
        piece = self._piece(load, buffer, dtype, exact)
        movable = policy.nc is True and not any(access.pattern.guards for access in self.accesses[load])
        size = piece or buffer.dtype.itemsize
        self._record("load", buffer, instruction("ld", policy, size, _space(buffer)), policy)
        how = policy, size, movable, *_span(policy, buffer)
        if piece:
            value = ops.call(ops.LD, _address(buffer, index), *how, dtype=dtype)
        else:
            addresses = (_address(buffer, element_of(index, i)) for i in range(dtype.lanes))
            parts = (ops.call(ops.LD, address, *how, dtype=dtype.with_lanes(1)) for address in addresses)
            value = ops.call(ops.PACK, *parts, dtype=dtype)
        swap = (ir.TensorLoad, lambda found, _: value if found.same_as(load) else found)
        return mutated(marker.args[0], swap)

    def _store(self, store: tirx.BufferStore, mutator: Any) -> tirx.Stmt:
        markers = calls_in(store.value, ops.STORE, ops.ASYNC_COPY)
        if not markers:
            return mutator.default_mutate(store)
        if name_of(markers[-1]) == ops.ASYNC_COPY:
            return self._copy(store, markers[-1])
        buffer = store.buffer
        dtype = store.value.ty.dtype
        index = self.lower(store.indices[0])
        value = self.lower(unmarked(store.value, ops.STORE))
        exact = len(markers[-1].args) > 2
        policy = self._policy(markers[-1].args[1], buffer, "store")
        if policy == Policy() and not exact:
            return tirx.BufferStore(buffer, value, [index])
        piece = self._piece(store, buffer, dtype, exact)
        size = piece or buffer.dtype.itemsize
        self._record("store", buffer, instruction("st", policy, size, _space(buffer)), policy)
        how = policy, size, *_span(policy, buffer)
        if piece:
            return ops.statement(ops.ST, _address(buffer, index), value, *how)
        held = new_buffer("held", dtype.lanes, dtype.with_lanes(1))
        addresses = (_address(buffer, element_of(index, i)) for i in range(dtype.lanes))
        parts = (ops.statement(ops.ST, address, held[i], *how) for i, address in enumerate(addresses))
        fill = tirx.BufferStore(held, value, [ramp(0, dtype.lanes)])
        return sequence([tirx.AllocBuffer(held), fill, *parts])

    def _copy(self, store: tirx.BufferStore, marker: ir.Call) -> tirx.Stmt:
        source, in_bounds, text, exact = marker.args
        load = _first_load(source)
        dtype = store.value.ty.dtype
        assert load is not None and load.ty.dtype == dtype, "cp.async cannot convert"
        ends = (store, store.buffer), (load, load.source)
        for node, buffer in ends if exact else ():  # A pipeline has proved its own.
            self._piece(node, buffer, dtype, exact=True)
        policy = self._policy(text, load.source, "copy")
        if exact or policy != Policy():
            words = f"{copy_instruction(policy, dtype.itemsize)}, {dtype.itemsize} bytes"
            self._record("copy", load.source, words, policy)
        to, source = (_address(buffer, element_of(self.lower(node.indices[0]), 0)) for node, buffer in ends)
        how = dtype.itemsize, self.lower(in_bounds), policy, *_span(policy, load.source)
        return ops.statement(ops.CP_ASYNC, to, source, *how)

    def _discard(self, call: ir.Call) -> ir.Expr:
        buffer = call.args[0].args[0].source
        options = self.context.options
        is_known = call.args[0] in self.accesses
        if not is_known or self._alignment(call.args[0], buffer, _LINE_BYTES) % _LINE_BYTES:
            raise MemaccessError(
                f"Cannot discard a line of {buffer.name}: its address must be a multiple of {_LINE_BYTES}. "
                f"Declare the buffer with align={_LINE_BYTES}, and index whole lines."
            )
        if options.safe or not options.hints:
            why = Refusal("safe-mode", "it is left out") if options.safe else _HINTS_OFF
            self.context.declined("hint", f"discard of {buffer.name}", why)
            return tirx.const(0)
        self._record("discard", buffer, "discard.global.L2")
        return ops.call(ops.DISCARD, self.lower(call.args[0]))

    def _record(self, use: str, buffer: ir.Var, words: str, policy: Policy | None = None) -> None:
        if policy and policy.l2:  # The priority is in an operand.
            part = " for bytes {} to {}".format(*policy.span) if policy.span else ""
            part += f" for {policy.fraction:.0%}" if policy.fraction else ""
            words += f" with {policy.l2}{part}" + (f", else {policy.rest}" if policy.rest else "")
        self.context.did("hint", f"{use} of {buffer.name}", "hinted", words, re.split("[ ,]", words)[0])
