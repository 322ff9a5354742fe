"""Spells out what TVM's CUDA helpers do, so that the analysis and the simulator can see it."""

import math

from tvm import ir, tirx

from ...core.arch import ALL_LANES, WARP_SIZE
from ...ir import ops
from ...ir.build import FLATTEN, in_register, mapped, sequence, sync_block, when
from ...ir.foreign_calls import label_of
from ...ir.nodes import always_calls, calls_in, constant, name_of, nodes_in, thread_axes
from ..rewrite import map_launches

_BLOCK_REDUCE = "tirx.cuda.cta_reduce"
_WARP_REDUCE = "tirx.cuda.warp_reduce"
_WARP_INDEX = "warp_id_in_cta"
_IDENTITIES = {"sum": 0, "max": -math.inf, "min": math.inf}


def without_helpers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def change(launch: tirx.AttrStmt) -> tirx.Stmt:
        thread = tirx.const(0)
        for axis in thread_axes(launch):
            thread = thread * axis.value.astype("int32") + axis.node.var.astype("int32")
        uses = nodes_in(launch, ir.Var)

        def on_bind(bind: tirx.Bind) -> tirx.Stmt:
            if _is_warp_index(bind) and sum(var.same_as(bind.var) for var in uses) <= 1:
                return sequence([])
            return _without_block_reductions(_with_plain_pointer(bind), thread)

        on_store = tirx.BufferStore, lambda store: _without_block_reductions(store, thread)
        return mapped(launch, [(ir.Call, _our_warp_reduction), (tirx.Bind, on_bind), on_store, FLATTEN])

    return map_launches(func, change)


def with_plain_warp_index(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM takes a warp's index from its first lane, which tells the assembler that all lanes agree on it."""

    def plain(bind: tirx.Bind) -> tirx.Stmt:
        return tirx.Bind(bind.var, bind.value.args[1]) if _is_warp_index(bind) else bind

    return mapped(func, (tirx.Bind, plain))


def _is_warp_index(bind: tirx.Bind) -> bool:
    if bind.var.name != _WARP_INDEX or name_of(bind.value) != "tirx.tvm_warp_shuffle":
        return False
    value = bind.value.args[1]
    is_quotient = isinstance(value, tirx.FloorDiv) and constant(value.b) == WARP_SIZE
    return is_quotient or isinstance(value, tirx.IntImm)


def _with_plain_pointer(bind: tirx.Bind) -> tirx.Bind:
    call = bind.value
    if name_of(call) != "tirx.cuda.func_call" or label_of(call) != "tvm_builtin_pointer_offset":
        return bind
    pointer, offset = call.args[1:3]
    if name_of(pointer) != "tirx.address_of" or pointer.args[0].ty.dtype.bits % 8:
        return bind
    size = offset.astype("int64") * pointer.args[0].ty.dtype.itemsize
    return tirx.Bind(bind.var, ir.Call("tirx.handle_add_byte_offset", [pointer, size], ret_ty=call.ty))


def _is_reducible(call: ir.Call) -> bool:
    return str(call.ty.dtype) in ("float32", "float64") and call.args[1].value in _IDENTITIES


def _reduced(value: ir.Expr, operation: str, width: int = WARP_SIZE) -> ir.Expr:
    return ops.call(ops.REDUCE, tirx.const(ALL_LANES, "uint32"), value, width, operation)


def _our_warp_reduction(call: ir.Call) -> ir.Expr:
    if name_of(call) != _WARP_REDUCE or not _is_reducible(call):
        return call
    return _reduced(call.args[0], call.args[1].value, int(call.args[2]))


def _without_block_reductions(stmt: tirx.Bind | tirx.BufferStore, thread: ir.Expr) -> tirx.Stmt:
    """Each warp's result goes to `scratch`. The first warp combines those, and leaves the total there."""
    if not calls_in(stmt.value, _BLOCK_REDUCE) or not always_calls(stmt.value, _BLOCK_REDUCE):
        return stmt
    stmts: list[tirx.Stmt] = []
    warp, lane = thread // WARP_SIZE, thread % WARP_SIZE

    def spelled(call: ir.Call) -> ir.Expr:
        if name_of(call) != _BLOCK_REDUCE or not _is_reducible(call):
            return call
        value, operation, warps, pointer = call.args
        first = pointer.args[0] if name_of(pointer) == "tirx.address_of" else None
        if first is None or len(first.indices) > 1 or first.ty.dtype != call.ty.dtype:
            return call
        scratch, start = first.source, first.indices[0]
        own = in_register("partial", _reduced(value, operation.value), stmts)
        stmts.extend([when(lane.equal(0), tirx.BufferStore(scratch, own, [start + warp])), sync_block()])
        identity = tirx.const(_IDENTITIES[operation.value], call.ty.dtype)
        last: list[tirx.Stmt] = []
        part = in_register("partial", tirx.if_then_else(lane < warps, scratch[start + lane], identity), last)
        total = in_register("total", _reduced(part, operation.value), last)
        last.append(when(lane.equal(0), tirx.BufferStore(scratch, total, [start])))
        stmts.extend([when(warp.equal(0), sequence(last)), sync_block()])
        return in_register("total", first, stmts)

    value = mapped(stmt.value, (ir.Call, spelled))
    if isinstance(stmt, tirx.Bind):
        return sequence([*stmts, tirx.Bind(stmt.var, value)])
    return sequence([*stmts, tirx.BufferStore(stmt.buffer, value, stmt.indices)])
