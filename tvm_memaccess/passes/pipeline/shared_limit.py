"""Makes a pipelined kernel's shared buffers dynamic when they exceed 48 KB, CUDA's limit for static ones."""

import math

from tvm import tirx

from ...analysis.kernel import aligned_size
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.build import buffer_like, substitute
from ...ir.nodes import allocated_in, bytes_of, calls_in, kernels_in, nodes_in
from ..context import Context, Mode, Retry
from ..rewrite import map_launches
from .pipelines import Pipelined


def allocated_bytes(launch: tirx.Stmt, *scopes: str) -> int:
    """The bytes of the constant-size buffers in those scopes, each rounded up to a multiple of 128."""
    sizes = (bytes_of(buffer) for buffer in allocated_in(launch) if buffer.scope() in scopes)
    return sum(aligned_size(size) for size in sizes if size < math.inf)


def opt_in(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Makes shared buffers dynamic before they are merged. TVM's runtime opts in to more only for those."""

    def change(launch: tirx.Stmt) -> tirx.Stmt:
        if allocated_bytes(launch, "shared", "shared.dyn") <= context.arch.static_shared:
            return launch
        buffers = (stmt.buffer for stmt in nodes_in(launch, tirx.AllocBuffer, tirx.DeclBuffer))
        static = (old for old in buffers if old.scope() == "shared")
        return substitute(launch, {old: buffer_like(old, old.shape, "shared.dyn") for old in static})

    return map_launches(func, change) if context.get(Pipelined).any_loop else func


def verify_room(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Retries without pipelines if the buffers that TVM added later exceed the shared memory limit."""
    if not context.get(Pipelined).any_loop:
        return func
    most = context.arch.opt_in_shared
    for launch in kernels_in(func.body):
        size = allocated_bytes(launch, "shared", "shared.dyn")
        if size > most and calls_in(launch, ops.BARRIER):
            words = f"with its stages and TVM's own buffers, a block needs {size} bytes of shared memory"
            why = Refusal("no-room", f"{words} and may use {most}. Use fewer stages")
            raise Retry(Mode.NO_PIPELINES, why)
    return func
