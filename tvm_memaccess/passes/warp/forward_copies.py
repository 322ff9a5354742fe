"""Turns a cp.async into a load to registers, if its thread waits for it at once and is the only reader.

The copies are made synchronous on trial, which a program free of races cannot tell. That is kept only if
`shuffles` then removes every buffer that they fill.
"""

from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...core.decisions import Refusal
from ...core.policy import Policy, decode
from ...ir import ops
from ...ir.build import FLATTEN, mapped, mutated, ramp, zero
from ...ir.nodes import ACCESS_PTR, attributes_in, buffer_of, calls_in, constant, loads_in, name_of
from ...ir.tvm_ptx import CP_ASYNC_FORMS, PREFIX, Instruction
from ..codegen.fallbacks import synchronous
from ..context import Context
from ..eligibility import check_eligibility
from ..requests import BufferRequests
from ..rewrite import map_launches
from .shuffles import shuffles
from .warp_buffers import WarpBuffers

_COMMIT, _WAIT, _WAIT_ALL = (f"{PREFIX}cp_async_{end}" for end in ("commit_group", "wait_group", "wait_all"))
_COPIES = [PREFIX + name for name in CP_ASYNC_FORMS]
_SCOPES = ("async_scope", "async_commit_queue_scope", "async_wait_queue_scope", "async_wait_inflight_count")


def forward_copies(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    return func if context.untouched else map_launches(func, lambda launch: _forwarded(func, launch, context))


def _forwarded(func: tirx.PrimFunc, launch: tirx.AttrStmt, context: Context) -> tirx.Stmt:
    if not (attributes_in(launch, "async_scope") or calls_in(launch, ops.ASYNC_COPY, *_COPIES)):
        return launch
    lifter = _Lifter()
    lifted = lifter.lift(launch)
    if lifter.refusal:
        context.declined("shuffle", "the asynchronous copies", lifter.refusal)
        return launch
    trial = replace(context, decisions=[], expected={})
    trial.put(BufferRequests({}, context.get(BufferRequests).forwarded & lifter.filled, set()))
    trial.put(WarpBuffers())
    alone = map_launches(func, lambda other: lifted if other.same_as(launch) else tirx.Evaluate(0))
    alone = check_eligibility(alone, trial)
    shuffles(alone, trial)
    verdicts = {d.subject: d for d in trial.decisions if d.lever == "shuffle"}
    for name in sorted(lifter.filled):
        verdict = verdicts.get(name)
        if verdict and verdict.code == "forwarded":
            continue
        why = trial.obstacle(alone.body) or Refusal("not-private", "threads read what others copied")
        if verdict and not verdict.applied:
            why = Refusal(verdict.code, verdict.message)
        context.declined("shuffle", name, Refusal(why.code, f"its copies stay asynchronous: {why.message}"))
        return launch
    return lifted


class _Lifter:
    """Makes a kernel's copies synchronous, and notes the buffers that they fill or why they must stay."""

    def __init__(self) -> None:
        self.filled: set[str] = set()
        self.refusal: Refusal | None = None  # One that was raised would lose its type in TVM's C++.
        self._in_flight = self._asynchronous = False

    def lift(self, body: tirx.Stmt) -> tirx.Stmt:
        callbacks = [(tirx.AttrStmt, self._scope), (tirx.Evaluate, self._call)]
        body = mutated(body, [*callbacks, (tirx.BufferStore, self._store)])
        self._require(not self._in_flight)
        return mapped(body, FLATTEN)

    def _require(self, immediate: bool) -> None:
        if not immediate:
            self.refusal = Refusal("overlapped", "they stay, since other work runs while they are in flight")

    def _wait(self, pending: ir.Expr) -> None:
        self._require(constant(pending) == 0)
        self._in_flight = False

    def _scope(self, stmt: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        if stmt.attr_key not in _SCOPES:
            return mutator.default_mutate(stmt)
        if stmt.attr_key == "async_wait_inflight_count":
            self._wait(stmt.value)
        outer = self._asynchronous
        self._asynchronous = outer or stmt.attr_key == "async_scope"
        body = mutator.default_mutate(stmt).body
        self._asynchronous = outer
        return body

    def _store(self, store: tirx.BufferStore, _: Any) -> tirx.Stmt:
        ours = name_of(store.value) == ops.ASYNC_COPY
        if ours or (self._asynchronous and store.buffer.scope().startswith("shared")):
            self.filled.add(store.buffer.name)
            self._in_flight = True
            if ours and decode(store.value.args[2].value) != Policy():
                self.refusal = Refusal("hinted", "they stay, since they carry a policy")
            return tirx.BufferStore(store.buffer, synchronous(store.value), store.indices) if ours else store
        if any(buffer_of(access).scope() != "local" for access in (store, *loads_in(store.value))):
            self._require(not self._in_flight)
        return store

    def _call(self, stmt: tirx.Evaluate, _: Any) -> tirx.Stmt:
        name = name_of(stmt.value)
        if name in _COPIES:
            self._in_flight = True
            try:
                return self._copy(Instruction(stmt.value))
            except Refusal as refusal:
                self.refusal = refusal
                return stmt
        if name in (ops.WAIT, _WAIT, _WAIT_ALL):
            self._wait(stmt.value.args[0] if name != _WAIT_ALL else tirx.const(0))
        elif name not in (ops.COMMIT, _COMMIT):
            self._require(not (self._in_flight and name))
            return stmt
        return tirx.Evaluate(0)

    def _copy(self, copy: Instruction) -> tirx.Stmt:
        operands = {name: args[0] for name, args in copy.operands.items() if args}
        to, place = _element(operands["dst_mem"])
        source, index = _element(operands["src_mem"])
        size = int(operands["cp_size"])
        length, rest = divmod(size, source.dtype.itemsize)
        if to.dtype != source.dtype or rest or source.dtype.lanes > 1 or copy.modifiers["cache"]:
            raise Refusal("not-plain", "they stay, since they change the type of the data or carry a policy")
        value = tirx.BufferLoad(source, [ramp(index, length)])
        if "ignore_src" in operands:
            value = tirx.if_then_else(_truth(operands["ignore_src"]), zero(value.ty.dtype), value)
        elif "src_size" in operands:
            if not _is_multiple(operands["src_size"], size):
                raise Refusal("not-plain", "they stay, since one may copy only a part of its bytes")
            value = tirx.if_then_else(_truth(operands["src_size"]), value, zero(value.ty.dtype))
        self.filled.add(to.name)
        store = tirx.BufferStore(to, value, [ramp(place, length)])
        return store if copy.predicate is None else tirx.IfThenElse(_truth(copy.predicate), store, None)


def _is_multiple(expr: ir.Expr, size: int) -> bool:
    match expr:
        case tirx.Cast():
            return _is_multiple(expr.value, size)
        case tirx.Mul():
            return _is_multiple(expr.a, size) or _is_multiple(expr.b, size)
        case tirx.Select():
            return _is_multiple(expr.true_value, size) and _is_multiple(expr.false_value, size)
        case ir.Call() if name_of(expr) == "prim.if_then_else":
            return all(_is_multiple(arm, size) for arm in expr.args[1:])
    return isinstance(expr, tirx.IntImm) and expr.value % size == 0


def _truth(expr: ir.Expr) -> ir.Expr:
    while isinstance(expr, tirx.Cast) and expr.value.ty.dtype == "bool":
        expr = expr.value
    return expr if expr.ty.dtype == "bool" else tirx.NE(expr, zero(expr.ty.dtype))


def _element(address: ir.Expr) -> tuple[ir.Var, ir.Expr]:
    if name_of(address) == "tirx.cuda.cvta_generic_to_shared":
        address = address.args[0]
    if name_of(address) == "tirx.address_of" and isinstance(address.args[0], ir.TensorLoad):
        return address.args[0].source, address.args[0].indices[0]
    if name_of(address) == ACCESS_PTR:
        kind, base, offset = address.args[:3]
        base = base.args[0] if name_of(base) == "tirx.buffer_data" else base
        if tirx.is_buffer_var(base) and base.dtype == kind.ty.dtype:
            return base, offset
    raise Refusal("not-plain", "they stay, since their addresses are not elements of buffers")
