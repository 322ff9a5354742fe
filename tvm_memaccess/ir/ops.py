"""The few IR operations that scripts, schedules and the automatic passes all produce.

Memory operations stay ordinary loads and stores with a marker around the value, so that TVM's own
passes keep seeing, vectorising and relocating them. `passes.instructions` then chooses an instruction
for each, which is what the simulator runs, and `passes.emit` spells those in PTX.
"""

from __future__ import annotations

from typing import Any

from tvm import ir, tirx

from ..errors import MemaccessError
from ..policy import Policy, decode, encode
from .nodes import STORAGE_SYNC

LOAD = "tirx.memaccess.loaded"  # (load, policy[, exact]); an exact access must be one instruction
STORE = "tirx.memaccess.stored"  # (value, policy[, exact]), as the value of a store
STAGED = "tirx.memaccess.staged"  # (load), for ma.warp_stage
ASYNC_COPY = "tirx.memaccess.async_copy"  # (global load, predicate, policy, exact), stored to shared memory
LANDED = "tirx.memaccess.landed"  # (), as the value of a shared store; gone once barriers are placed
COMMIT = "tirx.memaccess.commit"  # ()
WAIT = "tirx.memaccess.wait"  # (groups that may still be pending)
SYNC_WARP = "tirx.memaccess.sync_warp"  # (mask)
SYNC_NAMED = "tirx.memaccess.sync_named"  # (number, threads)
PREFETCH = "tirx.memaccess.prefetch"  # (address, policy)
DISCARD = "tirx.memaccess.discard"  # (address)
CONCURRENT = "tirx.memaccess.concurrent"  # (pointer, scope)
SHUFFLE = "tirx.memaccess.shuffle"  # (mask, value, operand, width, "lane", "up", "down" or "xor")
REDUCE = "tirx.memaccess.reduce"  # (mask, value, width, operation)
WHOLE_WARP = "tirx.memaccess.whole_warp"  # (), as a mask
BARRIER = "tirx.memaccess.barrier"  # ("warp" or "block", origin); gone once barriers are placed
SAME_ARRAY = "tirx.memaccess.same_array"  # (address, address), on the host
PIN = "tirx.memaccess.pin"  # (pointer); keeps TVM from shrinking or reusing a buffer

# For a warp's matrices of 16-bit numbers.
LOAD_MATRICES = (
    "tirx.memaccess.load_matrices"  # (load of the lane's shared row of 8, transposed): ldmatrix.x4
)
MULTIPLY = "tirx.memaccess.multiply"  # (8 of A, 4 of B, 4 float32 of C): mma.m16n8k16

# A pipeline's bulk copies. An mbarrier has one arrival a phase, which says how many bytes to expect.
BULK_COPY = "tirx.memaccess.bulk_copy"  # (to, from, bytes, mbarrier, policy)
MBARRIER = "tirx.memaccess.mbarrier"  # (mbarrier, "init" or "inval" or "expect" or "wait", bytes or parity)
PROXY_FENCE = "tirx.memaccess.proxy_fence"  # (only for shared memory)

# Chosen instructions. `piece` is the bytes that each moves. A policy with a span adds (buffer, its bytes).
LD = "tirx.memaccess.ld"  # (address, policy, piece, may be hoisted)
ST = "tirx.memaccess.st"  # (address, value, policy, piece)
CP_ASYNC = "tirx.memaccess.cp_async"  # (to, from, piece, predicate, policy)
PACK = "tirx.memaccess.pack"  # (each lane of a vector)


def load_matrices(row: ir.Expr, transposed: bool) -> ir.Call:
    return call(LOAD_MATRICES, row, transposed, dtype=row.ty)


def multiply(a: ir.Expr, b: ir.Expr, c: ir.Expr) -> ir.Call:
    return call(MULTIPLY, a, b, c, dtype="float32x4")


def hinted(op: str, value: ir.Expr, policy: Policy, exact: bool = False) -> ir.Call:
    return call(op, value, policy, *[True] * exact, dtype=value.ty)


def async_copy(source: ir.Expr, predicate: ir.Expr, policy: Policy, exact: bool = False) -> ir.Call:
    """Zeros are written, and nothing is read, where the predicate is false."""
    return call(ASYNC_COPY, source, predicate, policy, exact, dtype=source.ty)


def landed(dtype: str) -> ir.Call:
    """Marks the wait at which an asynchronous copy reaches the bytes that this is stored to."""
    return ir.Call(LANDED, [], ret_ty=dtype)


def call(op: str, *args: Any, dtype: Any = "int32") -> ir.Call:
    """Arguments may be policies and Python values."""
    return ir.Call(op, list(map(_operand, args)), ret_ty=dtype)


def _operand(arg: Any) -> ir.Expr:
    if isinstance(arg, Policy | str):
        return ir.StringImm(encode(arg) if isinstance(arg, Policy) else arg)
    return tirx.const(arg) if isinstance(arg, int) else arg


def statement(op: str, *args: Any) -> tirx.Stmt:
    return tirx.Evaluate(call(op, *args))


def commit() -> tirx.Stmt:
    return statement(COMMIT)


def wait(pending: int) -> tirx.Stmt:
    return statement(WAIT, pending)


def sync_warp(mask: ir.Expr) -> tirx.Stmt:
    return statement(SYNC_WARP, mask)


def sync_block() -> tirx.Stmt:
    return statement(STORAGE_SYNC, "shared")


def barrier(scope: str, origin: str) -> tirx.Stmt:
    """A barrier that may yet be narrowed. `origin` is "user", "pipeline" or "tvm"."""
    return statement(BARRIER, scope, origin)


def pin(buffer: ir.Var) -> tirx.Stmt:
    return statement(PIN, buffer.data)


def _needs_our_pipeline(call: ir.Call) -> ir.Expr:
    raise MemaccessError(
        "This function uses intrinsics of tvm-memaccess, which TVM's default pipeline cannot lower. "
        'Pass tir_pipeline="memaccess" to tvm.compile, or call ma.compile.'
    )


def _plain_if_a_hint(call: ir.Call) -> ir.Expr:
    return _needs_our_pipeline(call) if decode(call.args[1].value).order else call.args[0]


_IN_SCRIPTS = (
    ASYNC_COPY,
    COMMIT,
    WAIT,
    SYNC_WARP,
    PREFETCH,
    DISCARD,
    CONCURRENT,
    SHUFFLE,
    REDUCE,
    WHOLE_WARP,
)
for _op in (LOAD, STORE, STAGED):
    ir.register_op_attr(_op, "TCallEffectKind", 2)  # reads state: may be dropped if unused, never moved
    ir.register_op_attr(_op, "TVectorizable", True)
    ir.register_op_attr(_op, "TScriptPrinterName", _op.removeprefix("tirx."))
    tirx.register_intrin_lowering(_op, "default", f=_plain_if_a_hint)
    tirx.register_intrin_lowering(_op, "cuda", f=_needs_our_pipeline)
for _op in (
    *_IN_SCRIPTS,
    LANDED,
    SYNC_NAMED,
    BARRIER,
    PIN,
    SAME_ARRAY,
    LD,
    ST,
    CP_ASYNC,
    PACK,
    LOAD_MATRICES,
    MULTIPLY,
    BULK_COPY,
    MBARRIER,
    PROXY_FENCE,
):
    ir.register_op_attr(_op, "TCallEffectKind", 3)  # opaque
    ir.register_op_attr(_op, "TScriptPrinterName", _op.removeprefix("tirx."))
for _op in _IN_SCRIPTS:
    tirx.register_intrin_lowering(_op, "default", f=_needs_our_pipeline)
# Not earlier, since TVM's passes for bfloat16 and fp8 fail on a pointer that is read as a number.
tirx.register_intrin_lowering(
    SAME_ARRAY, "default", f=lambda call: tirx.EQ(*(tirx.reinterpret("uint64", arg) for arg in call.args))
)
