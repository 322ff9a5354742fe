"""Turns buffers of "warp" scope into shared ones, which `shuffles` then moves to registers if it can.

TVM's own lowering takes few index patterns, and shuffles under `__activemask()`. It keeps the buffers
that tensor-core instructions use.
"""

import itertools

from tvm import ir, tirx

from ...analysis.kernel import Kernel, Scope, Storage
from ...analysis.terms import Term, apply
from ...analysis.travel import Timing, Travel
from ...analysis.values import to_expr
from ...core.arch import WARP_SIZE
from ...core.decisions import Refusal
from ...ir.build import at_index, mapped, new_buffer, shifted, substitute
from ...ir.nodes import buffer_of
from ..context import Context, Freedom
from ..rewrite import replace_kernel


class WarpBuffers(set[ir.Var]):
    """The shared buffers that were in warp scope in the source, and so are meant for registers."""


def share_warp_buffers(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Gives the threads along threadIdx.x one copy of the buffer between them, as TVM does.

    If they are several warps that write the same elements, each warp has its own.
    """
    made = WarpBuffers()
    context.put(made)
    for number, kernel in enumerate(context.kernels(func, Freedom.ADD_BARRIERS)):
        for root in [storage.root for storage in kernel.allocations if storage.scope == "warp"]:
            storage = kernel.storages[root]
            row = kernel.launch.threads[0].count
            plain = all(a.node is not None and a.buffer.same_as(root) for a in kernel.accesses_to(storage))
            if not plain or storage not in kernel.sizes or list(kernel.storages.values()).count(storage) > 1:
                context.declined("shuffle", storage.name, Refusal("not-plain", "it is left to TVM"))
                continue
            shared, body = _with_copies(kernel, storage, row)
            if row > WARP_SIZE:
                trial = context.read(func, body)
                if _warps_collide(trial, trial.storages[shared]):
                    shared, body = _with_copies(kernel, storage, WARP_SIZE)
            made.add(shared)
            func = replace_kernel(func, kernel, [body])
            kernel = context.kernels(func, Freedom.ADD_BARRIERS)[number]
    return func


def _with_copies(kernel: Kernel, storage: Storage, threads: int) -> tuple[ir.Var, tirx.Stmt]:
    old: ir.Var = storage.root
    length = kernel.sizes[storage] // old.dtype.itemsize
    new = new_buffer(old.name, length * -(-kernel.launch.size // threads), old.dtype, "shared")
    start = to_expr(apply("div", kernel.launch.thread, Term(threads)) * length)

    def moved(node: ir.TensorLoad | tirx.BufferStore) -> ir.TensorLoad | tirx.BufferStore:
        return at_index(node, shifted(node.indices[0], start)) if buffer_of(node).same_as(old) else node

    return new, substitute(mapped(kernel.root.stmt, ((ir.TensorLoad, tirx.BufferStore), moved)), {old: new})


def _warps_collide(kernel: Kernel, storage: Storage) -> bool:
    travel = Travel(kernel)
    pairs = itertools.combinations_with_replacement((a for a in kernel.accesses_to(storage) if a.writes), 2)
    return any(travel.scope(a, b, Timing()) == Scope.BLOCK for a, b in pairs)
