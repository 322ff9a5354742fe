"""Gives each call its own workspaces, from CUDA's allocator that is ordered on the call's stream.

TVM's pool hands one block to calls on different streams, and may free one that a CUDA graph still uses.
While a graph is captured, CUDA's allocator gives the graph memory of its own.
"""

import math
from typing import Any

from tvm import ir, tirx

from ...core.decisions import Refusal
from ...ir.build import mapped, sequence, when, with_body
from ...ir.nodes import attributes_in, is_kernel, nodes_in
from ..context import Context
from .host_memory import ON_THE_STACK

_CUDA = 2  # DLPack's code
_MOST_DEVICES = 256
_RTLD_NOW = 2
_RELEASE_THRESHOLD = 4
_RESERVED_BYTES = 5  # CUDA's codes for two attributes of a pool
# TensorIR cannot call through a pointer, and TVM loads the driver with its symbols hidden.
_TRAMPOLINE = """define i32 @ma_call(i64 %address, i64 %a, i64 %b, i64 %c) {
  %function = inttoptr i64 %address to ptr
  %status = call i32 %function(i64 %a, i64 %b, i64 %c)
  ret i32 %status
}
"""


def allocate_on_streams(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Runs once a host function has TVM's calling convention, and so knows its device."""
    if is_kernel(func) or not any(map(_is_workspace, nodes_in(func.body, tirx.AllocBuffer))):
        return func
    if not (devices := attributes_in(func.body, "device_id")):
        return func
    if func.attrs["target"].kind.name != "llvm":
        words = "they come from TVM's pool, which all streams share. Use an llvm host"
        context.warn("launch", "workspaces", Refusal("architecture", words))
        return func

    def replaced(stmts: tirx.SeqStmt) -> tirx.Stmt:
        body = []
        releases: list[tirx.Stmt] = []
        for stmt in stmts.seq:
            if _is_workspace(stmt):
                stmt, release = _allocated(stmt.buffer, devices[0].value)
                releases.append(release)
            body.append(stmt)
        return sequence([*body, *reversed(releases)]) if releases else stmts

    def in_scope(scope: tirx.AttrStmt) -> tirx.Stmt:
        if scope.attr_key != "compute_scope":
            return scope
        body = mapped(mapped(scope.body, (tirx.SeqStmt, _in_their_arms)), (tirx.SeqStmt, replaced))
        return with_body(scope, tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(_TRAMPOLINE), body))

    return mapped(func, (tirx.AttrStmt, in_scope))


def _is_workspace(stmt: tirx.Stmt) -> bool:
    return isinstance(stmt, tirx.AllocBuffer) and ON_THE_STACK not in stmt.annotations


def _in_their_arms(stmts: tirx.SeqStmt) -> tirx.Stmt:
    """TVM allocates all at the function's start. A call that takes another arm should not pay for that."""
    body = list(stmts.seq)
    for allocation in filter(_is_workspace, reversed(stmts.seq)):
        rest = [stmt for stmt in body if not stmt.same_as(allocation)]
        body = _in_its_arm(allocation, rest) or body
    return sequence(body)


def _in_its_arm(allocation: tirx.AllocBuffer, stmts: list[tirx.Stmt]) -> list[tirx.Stmt] | None:
    """The statements with the allocation inside, if just one arm of a branch uses its buffer."""

    def uses(stmt: tirx.Stmt | None) -> bool:
        return stmt is not None and allocation.buffer in set(nodes_in(stmt, ir.Var))

    users = [i for i, stmt in enumerate(stmts) if uses(stmt)]
    if len(users) != 1 or not isinstance(branch := stmts[users[0]], tirx.IfThenElse):
        return None
    arms = [branch.then_case, branch.else_case]
    if sum(map(uses, arms)) != 1 or uses(branch.condition):
        return None
    side = int(uses(arms[1]))
    own = list(tirx.stmt_list(arms[side]))
    arms[side] = sequence(_in_its_arm(allocation, own) or [allocation, *own])
    return [*stmts[: users[0]], tirx.IfThenElse(branch.condition, *arms), *stmts[users[0] + 1 :]]


def _allocated(buffer: ir.Var, device: ir.Expr) -> tuple[tirx.Stmt, tirx.Stmt]:
    """What declares the buffer in new memory, and what frees that once the stream has run its kernels."""
    stream = ir.Var("stream", "int64")
    memory, declared = _word("memory", tirx.tvm_stack_alloca("shape", 1))
    size = math.prod((n.astype("int64") for n in buffer.shape), start=_number(buffer.dtype.itemsize))
    allocate = [
        tirx.Bind(stream, _number(tirx.call_extern("handle", "TVMFFIEnvGetStream", _CUDA, device))),
        declared,
        _driver("cuMemAllocAsync", memory.data, tirx.max(size, 1), stream),
        _keep_in_the_pool(device, stream, size),
        tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, memory[0].astype("uint64"))),
    ]
    return sequence(allocate), _driver("cuMemFreeAsync", memory[0], stream, 0)


def _keep_in_the_pool(device: ir.Expr, stream: ir.Expr, size: ir.Expr) -> tirx.Stmt:
    """By default the pool gives its memory back at each synchronisation, and takes long to get it again.

    A call with the same size and device as the last has nothing to do.
    """
    words = [_word(name, tirx.tvm_stack_alloca("shape", 1)) for name in ("capturing", "pool", "has", "keeps")]
    capturing, pool, has, keeps = (word for word, _ in words)
    last, declared = _static_word("last")
    this = size * _MOST_DEVICES + _number(device)
    grows = has[0].astype("uint64") > keeps[0].astype("uint64")
    keep = [
        _driver("cuDeviceGetMemPool", pool.data, device, 0),
        _driver("cuMemPoolGetAttribute", pool[0], _RESERVED_BYTES, has.data),
        _driver("cuMemPoolGetAttribute", pool[0], _RELEASE_THRESHOLD, keeps.data),
        when(grows, _driver("cuMemPoolSetAttribute", pool[0], _RELEASE_THRESHOLD, has.data)),
        tirx.BufferStore(last, this, [0]),
    ]
    unless_capturing = [
        *(declaration for _, declaration in words),
        tirx.BufferStore(capturing, _number(0), [0]),
        _driver("cuStreamIsCapturing", stream, capturing.data, 0),
        when(capturing[0].equal(0), sequence(keep)),
    ]
    return sequence([declared, when(tirx.NE(last[0], this), sequence(unless_capturing))])


def _static_word(name: str) -> tuple[ir.Var, tirx.Stmt]:
    """One that starts as 0, and keeps its value from call to call."""
    return _word(name, ir.Call("tirx.tvm_static_handle", [], ret_ty=ir.PointerType(ir.PrimType("void"))))


def _word(name: str, pointer: ir.Expr) -> tuple[ir.Var, tirx.Stmt]:
    word = tirx.decl_buffer((1,), "int64", name, data_alignment=8)
    return word, tirx.DeclBuffer(word, data=tirx.reinterpret(word.data.ty, pointer))


def _number(value: Any) -> ir.Expr:
    is_pointer = not isinstance(value, int) and not ir.is_prim_expr(value)
    return (tirx.reinterpret("uint64", value) if is_pointer else tirx.convert(value)).astype("int64")


def _driver(name: str, *args: Any) -> tirx.Stmt:
    """Calls a function of CUDA's driver, which is looked up once, and raises if it fails."""
    function, declared = _static_word("function")
    library = tirx.call_extern("handle", "dlopen", "libcuda.so.1", _RTLD_NOW)
    look_up = tirx.BufferStore(function, _number(tirx.call_extern("handle", "dlsym", library, name)), [0])
    status = tirx.call_extern("int32", "ma_call", function[0], *map(_number, args))
    message = f"{name} failed for a workspace. The GPU may be out of memory, or an earlier kernel has failed."
    check = tirx.AssertStmt(status.equal(0), ir.StringImm("RuntimeError"), [ir.StringImm(message)])
    return sequence([declared, when(function[0].equal(0), look_up), check])
