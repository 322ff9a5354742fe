"""Finds a pipeline's stages room. A block gets over 48 KB of shared memory only if all of it is dynamic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import tirx

from ...ir import ops
from ...ir.build import substitute
from ...ir.nodes import calls_in, is_launch, nodes_in
from ..context import Context


def allocated_bytes(launch: tirx.Stmt, *scopes: str) -> int:
    """Of the buffers in those scopes whose sizes are constant, each padded as if all were aligned to 128."""
    buffers = (stmt.buffer for stmt in nodes_in(launch, tirx.AllocBuffer))
    own = (b for b in buffers if b.scope() in scopes and all(type(n) is tirx.IntImm for n in b.shape))
    return sum(-(-math.prod(map(int, b.shape)) * b.dtype.itemsize // 128) * 128 for b in own)


def _shared_bytes(launch: tirx.Stmt) -> int:
    return allocated_bytes(launch, "shared", "shared.dyn")


def _each_launch(
    func: tirx.PrimFunc, context: Context, change: Callable[[tirx.Stmt], tirx.Stmt]
) -> tirx.PrimFunc:
    def visit(stmt: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        return change(stmt) if is_launch(stmt) else mutator.default_mutate(stmt)

    return (
        func.with_body(tvm_ffi.structural_mutate(func.body, (tirx.AttrStmt, visit)))
        if context.is_pipelined
        else func
    )


def opt_in(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """TVM's runtime then raises the kernel's limit."""

    def change(launch: tirx.Stmt) -> tirx.Stmt:
        if _shared_bytes(launch) <= context.arch.static_shared:
            return launch
        buffers = (stmt.buffer for stmt in nodes_in(launch, tirx.AllocBuffer, tirx.DeclBuffer))
        dynamic = {
            old: tirx.decl_buffer(
                old.shape, old.ty.dtype, old.name, scope="shared.dyn", data_alignment=old.data_alignment
            )
            for old in buffers
            if old.scope() == "shared"
        }
        return substitute(launch, dynamic)

    return _each_launch(func, context, change)


def verify_room(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """TVM adds shared memory of its own after stages are chosen. Find out now if that is too much."""

    def verify(launch: tirx.Stmt) -> tirx.Stmt:
        if calls_in(launch, ops.BARRIER) and _shared_bytes(launch) > context.arch.opt_in_shared:
            raise RuntimeError("the pipeline's stages leave no room for TVM's own shared memory")
        return launch

    return _each_launch(func, context, verify)
