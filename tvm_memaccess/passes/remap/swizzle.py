"""Lays shared buffers out anew, so that a warp's lanes use different banks."""

from typing import Any

from tvm import ir, tirx

from ...analysis.estimates.occupancy import blocks_per_sm
from ...analysis.kernel import Kernel, aligned_size
from ...analysis.terms import Symbol, term
from ...analysis.values import to_expr
from ...core.arch import RESERVED_SHARED_BYTES
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir.build import at_index, buffer_like, mutated, substitute
from ...ir.foreign_calls import polls_global
from ...ir.nodes import allocated_in, buffer_of
from ..context import Context
from ..pipeline.pipelines import Pipelined
from ..requests import BufferRequests
from ..rewrite import map_launches
from .room import shared_bytes, shared_limit
from .scope import is_automatic, spills
from .swizzle_plan import (
    BankLayout,
    SwizzlePlan,
    has_conflicts,
    is_seen,
    plan_swizzle,
    tile_call,
    vector_stride,
)

_WORTHWHILE = 0.8  # of a buffer's cost
_GROWTH = 1 / 7  # of a block's shared memory, that padding may add even if fewer blocks then fit on an SM
_FEW_BLOCKS = 2  # on an SM, up to which padding may cost none of them


def swizzle_buffers(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    asked = context.get(BufferRequests).swizzled
    met: set[str] = set()

    def change(launch: tirx.AttrStmt) -> tirx.Stmt:
        names = {buffer.name for buffer in allocated_in(launch) if buffer.scope().startswith("shared")}
        met.update(names)
        if why := context.obstacle(launch):
            for name in sorted(names & asked):
                raise _cannot(name, why)
        elif names & asked or (names and is_automatic(context)):
            return _swizzled(context.read(func, launch), asked, context)
        return launch

    func = map_launches(func, change)
    for name in sorted(asked - met):
        if not any(d.applied and (d.function, d.subject) == (context.name, name) for d in context.decisions):
            why = Refusal("not-plain", "the function no longer has a shared buffer of that name")
            raise _cannot(name, why)
        context.did("remap", name, "no-conflicts", "it is kept in registers, which have no banks")
    return func


def _cannot(name: str, why: Refusal) -> MemaccessError:
    return MemaccessError(f"swizzle on {name}: {why.message}. Drop the request, or change how it is indexed.")


def _swizzled(kernel: Kernel, asked: set[str], context: Context) -> tirx.Stmt:
    device = context.arch.device
    used = shared_bytes(kernel)
    spare = shared_limit(kernel, context.arch, context.get(Pipelined).any_loop) - used
    by_memory = device.shared_bytes_per_sm // (used + RESERVED_SHARED_BYTES)
    blocks = min(blocks_per_sm(kernel.launch, device), by_memory)
    free = device.shared_bytes_per_sm // max(blocks, 1) - RESERVED_SHARED_BYTES - used
    may_crowd = blocks > _FEW_BLOCKS and not polls_global(kernel.root.stmt)  # Waiting blocks must all fit.
    spare = min(spare, max(free, used * _GROWTH) if may_crowd else free)
    plans = []
    for storage in (storage for storage in kernel.allocations if storage.shared):
        if not has_conflicts(kernel, storage):
            if storage.name in asked:
                if not all(map(is_seen, kernel.accesses_to(storage))):
                    words = "it is used through a pointer, whose addresses are not seen"
                    raise _cannot(storage.name, Refusal("not-plain", words))
                context.did("remap", storage.name, "no-conflicts", "it has no bank conflicts as it is")
        elif storage.name in asked or is_automatic(context):
            try:
                if storage.name not in asked and (overflow := spills(kernel)):
                    raise overflow
                plan = plan_swizzle(kernel, storage, max(spare, 0))
                if plan.after > _WORTHWHILE * plan.before and storage.name not in asked:
                    raise Refusal("unprofitable", "the best layout would save less than a fifth of its cost")
            except Refusal as why:
                why = Refusal(why.code, f"its bank conflicts stay: {why.message}")
                if storage.name in asked:
                    raise _cannot(storage.name, why) from None
                context.declined("remap", storage.name, why)
                continue
            plans.append(plan)
            spare -= aligned_size(plan.layout.size(kernel.sizes[storage]) - kernel.sizes[storage])
            times = f"{plan.after:.1f} times the least time, not {plan.before:.1f}"
            words = f"{plan.layout}: accesses take {times}"
            context.did("remap", storage.name, "padded" if plan.layout.is_padded else "swizzled", words)
    return _laid_out(kernel, plans) if plans else kernel.root.stmt


def _in_layout(tile: ir.Call, layout: BankLayout) -> ir.Call:
    """A load or store of wmma's, on padded rows."""
    pointer, stride = tile.args[5], tile.args[6]
    kind, data, offset, extent, use = pointer.args
    unit = kind.ty.dtype.itemsize
    offset, extent = (
        to_expr(layout.place(term(Symbol("index", 0, expr=x)), unit), x.ty.dtype) for x in (offset, extent)
    )
    pointer = ir.Call(pointer.op, [kind, data, offset, extent, use], pointer.attrs, ret_ty=pointer.ty)
    args = [*tile.args[:5], pointer, stride + layout.granule // unit, *tile.args[7:]]
    return ir.Call(tile.op, args, tile.attrs, ret_ty=tile.ty)


def _laid_out(kernel: Kernel, plans: list[SwizzlePlan]) -> tirx.Stmt:
    layouts: dict[ir.Var, BankLayout] = {plan.storage.root: plan.layout for plan in plans}
    vectors = {a.node: a for plan in plans for a in kernel.accesses_to(plan.storage) if a.element}
    tiles = {tile_call(a): plan.layout for plan in plans for a in kernel.accesses_to(plan.storage)}

    def moved(old: ir.TensorLoad | tirx.BufferStore, mutator: Any) -> ir.TensorLoad | tirx.BufferStore:
        new = mutator.default_mutate(old)
        buffer = buffer_of(old)
        if buffer not in layouts:
            return new
        index = new.indices[0]
        unit = buffer.dtype.itemsize
        first = index.base if old in vectors else index
        first = to_expr(layouts[buffer].place(term(Symbol("index", 0, expr=first)), unit), first.ty.dtype)
        if old not in vectors:
            return at_index(new, first)
        stride = tirx.const((vector_stride(vectors[old], layouts[buffer]) or 0) // unit, first.ty.dtype)
        return at_index(new, tirx.Ramp(first, stride, index.lanes))

    def moved_tile(old: ir.Call, mutator: Any) -> ir.Expr:
        new = mutator.default_mutate(old)
        return _in_layout(new, tiles[old]) if old in tiles else new

    stmt = mutated(kernel.root.stmt, [((ir.TensorLoad, tirx.BufferStore), moved), (ir.Call, moved_tile)])
    sizes = {old: layout.size(kernel.sizes[kernel.storages[old]]) for old, layout in layouts.items()}
    grown = {old: buffer_like(old, (size // old.dtype.itemsize,), old.scope()) for old, size in sizes.items()}
    return substitute(stmt, grown)
