"""The few IR operations that scripts, schedules and the automatic passes all produce.

Memory operations stay ordinary loads and stores with a marker around the value, so that TVM's own
passes keep seeing, vectorising and relocating them. `passes.emit` turns them into PTX last of all.
"""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..errors import MemaccessError
from ..policy import Policy, encode

LOAD = "tirx.memaccess.loaded"  # (load, policy)
STORE = "tirx.memaccess.stored"  # (value, policy), as the value of a store
ASYNC_COPY = "tirx.memaccess.async_copy"  # (global load, predicate), as the value of a shared store
LANDED = "tirx.memaccess.landed"  # (), as the value of a shared store; gone once barriers are placed
COMMIT = "tirx.memaccess.commit"  # ()
WAIT = "tirx.memaccess.wait"  # (groups that may still be pending)
SYNC_WARP = "tirx.memaccess.sync_warp"  # (mask)
BARRIER = "tirx.memaccess.barrier"  # ("warp" or "block", origin); gone once barriers are placed
PIN = "tirx.memaccess.pin"  # (pointer); gone once buffers are compacted

STORAGE_SYNC = "tirx.tvm_storage_sync"
ACCESS_PTR = "tirx.tvm_access_ptr"


def name_of(node: Any) -> str | None:
    """The operation that `node` calls, if it is a call of one."""
    return node.op.name if isinstance(node, ir.Call) and isinstance(node.op, ir.Op) else None


def nodes_in(node: Any, *kinds: type) -> list[Any]:
    """Every occurrence of a node of these types, inner ones first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kinds, found.append))
    return found


def calls_in(node: Any, *names: str) -> list[ir.Call]:
    """Calls of the named operations, inner ones first."""
    return [call for call in nodes_in(node, ir.Call) if name_of(call) in names]


def hinted(op: str, value: ir.Expr, policy: Policy) -> ir.Call:
    return ir.Call(op, [value, ir.StringImm(encode(policy))], ret_ty=value.ty)


def async_copy(source: ir.Expr, predicate: ir.Expr) -> ir.Call:
    """Zeros are written, and nothing is read, where the predicate is false."""
    return ir.Call(ASYNC_COPY, [source, predicate], ret_ty=source.ty)


def landed(dtype: str) -> ir.Call:
    """Marks the wait at which an asynchronous copy reaches the bytes that this is stored to."""
    return ir.Call(LANDED, [], ret_ty=dtype)


def _statement(op: str, *args: ir.Expr) -> tirx.Stmt:
    return tirx.Evaluate(ir.Call(op, list(args), ret_ty="int32"))


def commit() -> tirx.Stmt:
    return _statement(COMMIT)


def wait(pending: int) -> tirx.Stmt:
    return _statement(WAIT, tirx.const(pending, "int32"))


def sync_warp(mask: ir.Expr) -> tirx.Stmt:
    return _statement(SYNC_WARP, mask)


def sync_block() -> tirx.Stmt:
    return _statement(STORAGE_SYNC, ir.StringImm("shared"))


def barrier(scope: str, origin: str) -> tirx.Stmt:
    """A barrier that may yet be narrowed. `origin` is "user", "pipeline" or "tvm"."""
    return _statement(BARRIER, ir.StringImm(scope), ir.StringImm(origin))


def pin(buffer: ir.Var) -> tirx.Stmt:
    return _statement(PIN, buffer.data)


def _needs_our_pipeline(call: ir.Call) -> ir.Expr:
    raise MemaccessError(
        "This kernel uses ma.load or ma.store, which TVM's default pipeline cannot turn into PTX. "
        'Pass tir_pipeline="memaccess" to tvm.compile, or call ma.compile.'
    )


for _op in (LOAD, STORE):
    ir.register_op_attr(_op, "TCallEffectKind", 2)  # reads state: may be dropped if unused, never moved
    ir.register_op_attr(_op, "TVectorizable", True)
    ir.register_op_attr(_op, "TScriptPrinterName", _op.removeprefix("tirx."))
    tirx.register_intrin_lowering(_op, "default", f=lambda call: call.args[0])
    tirx.register_intrin_lowering(_op, "cuda", f=_needs_our_pipeline)
for _op in (ASYNC_COPY, LANDED, COMMIT, WAIT, SYNC_WARP, BARRIER, PIN):
    ir.register_op_attr(_op, "TCallEffectKind", 3)  # opaque
    ir.register_op_attr(_op, "TScriptPrinterName", _op.removeprefix("tirx."))
