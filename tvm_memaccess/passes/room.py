"""Finds a pipeline's stages room. A block gets over 48 KB of shared memory only if all of it is dynamic."""

from __future__ import annotations

from tvm import tirx

from ..analysis.kernel import Kernel
from ..intrinsics import ops
from .context import Context
from .rewrite import replace_kernel, substitute


def _shared_bytes(kernel: Kernel) -> int:
    return sum(-(-size // 128) * 128 for storage, size in kernel.sizes.items() if storage.shared)


def _pipelined(func: tirx.PrimFunc, context: Context) -> list[Kernel]:
    if not any(d.code == "pipelined" and d.function == context.name for d in context.decisions):
        return []
    return context.kernels(func)


def opt_in(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """TVM's runtime then raises the kernel's limit."""
    for kernel in _pipelined(func, context):
        if _shared_bytes(kernel) > context.shared_limit:
            buffers = [
                stmt.buffer for stmt in ops.nodes_in(kernel.root.stmt, tirx.AllocBuffer, tirx.DeclBuffer)
            ]
            dynamic = {
                old: tirx.decl_buffer(
                    old.shape, old.ty.dtype, old.name, scope="shared.dyn", data_alignment=old.data_alignment
                )
                for old in buffers
                if old.scope() == "shared"
            }
            func = replace_kernel(func, kernel, [substitute(kernel.root.stmt, dynamic)])
    return func


def verify_room(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """TVM adds shared memory of its own after stages are chosen. Find out now if that is too much."""
    if any(_shared_bytes(kernel) > context.opt_in_limit for kernel in _pipelined(func, context)):
        raise RuntimeError("the pipeline's stages leave no room for TVM's own shared memory")
    return func
