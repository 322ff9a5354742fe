"""Proves that blocks, threads or iterations do not depend on each other, so that they can be regrouped."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tvm import ir

from ...analysis.kernel import ANY_GLOBAL, FENCE, Access, Kernel, Kind, Loop, Scope, Storage
from ...analysis.terms import Symbol, Term, term
from ...analysis.travel import Timing, Travel
from ...core.arch import MAX_GRID
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.foreign_calls import POINTER_OPS, Effect, effect_of, label_of, orders_memory
from ...ir.nodes import STORAGE_SYNC, name_of, nodes_in

_ARITHMETIC = {"prim.if_then_else", "prim.likely", "tirx.type_annotation", ops.LOAD, ops.STORE}
_WITHIN_A_BLOCK = {
    *POINTER_OPS,
    *(STORAGE_SYNC, "tirx.tvm_thread_invariant"),
    *(f"tirx.cuda.{name}" for name in ("cta_sync", "warp_sync", "warp_reduce")),
    *(ops.ASYNC_COPY, ops.LANDED, ops.COMMIT, ops.WAIT, ops.STAGED, ops.PIN, ops.PREFETCH),
    *(ops.BARRIER, ops.SYNC_WARP, ops.SHUFFLE, ops.REDUCE, ops.WHOLE_WARP, ops.LOAD_MATRICES, ops.MULTIPLY),
}


def is_arithmetic(call: ir.Call) -> bool:
    """Whether the call gives the same result for the same operands, in whichever thread it runs."""
    name = name_of(call) or ""
    is_foreign = name.startswith(("tirx.ptx.", "tirx.cuda.")) or name in _WITHIN_A_BLOCK
    return name in _ARITHMETIC or (not is_foreign and effect_of(call) is Effect.PURE)


def _stays_in_the_block(call: ir.Call) -> bool:
    name = name_of(call) or ""
    if name == "tirx.cuda.mov_sreg":
        return bool(call.args[1].value == "laneid")
    is_tvms = name.startswith(("tirx.tvm_", "tirx.mma_", "tirx.ptx_legacy.", "tirx.undef"))
    is_known = is_tvms and effect_of(call) in (Effect.REGISTERS, Effect.TILE)
    return is_known or name in _WITHIN_A_BLOCK or is_arithmetic(call)


def require_unordered(kernel: Kernel) -> None:
    """Raises unless plain loads and stores are the kernel's only contact with other blocks and kernels."""
    for call in nodes_in(kernel.root.stmt, ir.Call):
        if effect_of(call) is Effect.ATOMIC:
            raise Refusal("atomics", f"it calls {label_of(call)}, whose order among blocks would change")
        if name_of(call) == ops.BY_HAND:
            raise Refusal("communicates", "its threads wait for each other by their own means")
        if orders_memory(call) or (name_of(call) == STORAGE_SYNC and call.args[0].value == "global"):
            raise Refusal("communicates", "it has a fence or an ordered access, so others may wait for it")
        if not _stays_in_the_block(call):
            raise Refusal(
                "unknown-call",
                f"it calls {label_of(call)}, which may depend on the block or thread that runs it",
            )
    if any(access.storage in (FENCE, ANY_GLOBAL) or access.kind is Kind.ATOMIC for access in kernel.accesses):
        raise Refusal("communicates", "it uses memory that others may write while it runs")
    for axis in (axis for axis in kernel.launch.grid if axis.name not in MAX_GRID):
        raise Refusal("communicates", f"it is launched along {axis.name}")
    for storage in (storage for storage in kernel.allocations if storage.is_global):
        raise Refusal("not-plain", f"it allocates {storage.name} in global memory")


def read_only(kernel: Kernel) -> set[Storage]:
    """The global memory that the kernel cannot write."""
    storages = {access.storage for access in kernel.accesses if access.storage.is_global}
    written = {access.storage for access in kernel.accesses if access.writes}
    return {storage for storage in storages if not any(kernel.may_alias(storage, w) for w in written)}


def depends_on_data(value: Term) -> bool:
    return any(symbol.expr is None and not symbol.exhaustive for symbol in value.symbols)


def _pairs(kernel: Kernel, who: str, with_writes: bool = False) -> Iterator[tuple[Access, Access]]:
    """Pairs each global write with each read of it, or each access. Guards on data are left out."""
    distinct = {(a.storage, a.kind, a.pattern): a for a in kernel.accesses if a.storage.is_global}.values()
    for write, other in itertools.product((a for a in distinct if a.writes), distinct):
        if kernel.may_alias(write.storage, other.storage) and (with_writes or not other.writes):
            if write.storage is not other.storage:
                words = f"{write.name} may overlap {other.name}. Set tirx.noalias if arguments never do"
                raise Refusal("may-alias", words)
            if depends_on_data(write.pattern.address) or depends_on_data(other.pattern.address):
                raise Refusal("communicates", f"{who} may meet in {write.name}, at an index that is loaded")
            yield _without_data(write), _without_data(other)


def _without_data(access: Access) -> Access:
    guards = tuple(guard for guard in access.pattern.guards if not depends_on_data(guard))
    return replace(access, pattern=replace(access.pattern, guards=guards))


def _meet(travel: Travel, a: Access, b: Access, loop: Loop) -> bool:
    return any(travel.scope(x, y, Timing(carried=loop)) for x, y in ((a, b), (b, a)))


def _as_a_loop(axis: Symbol) -> Loop:
    """A stand-in loop over a grid axis. `Travel` knows one block, so it compares two as iterations."""
    loop = Loop(None, None)
    loop.counter = Symbol(axis.name, 0, axis.hi, uniform=True)
    loop.counter.loops.add(loop.counter)
    return loop


def require_independent_blocks(kernel: Kernel) -> None:
    """Raises unless no block can read what another in its row or column of the grid writes."""
    require_unordered(kernel)
    travel = Travel(kernel)
    loops = {axis: _as_a_loop(axis) for axis in kernel.launch.grid if axis.hi}
    for pair, (axis, loop) in itertools.product(_pairs(kernel, "blocks"), loops.items()):
        write, read = (replace(a, pattern=a.pattern.substitute({axis: term(loop.counter)})) for a in pair)
        if _meet(travel, write, read, loop):
            raise Refusal("communicates", f"a block may read an element of {write.name} that another writes")


def require_independent_threads(kernel: Kernel) -> None:
    """Raises unless each thread's results follow from its index and from memory that no other writes."""
    for storage in (storage for storage in kernel.allocations if storage.scope != "local"):
        raise Refusal("cooperates", f"its threads share {storage.name}")
    require_independent_blocks(kernel)
    for call in (call for call in nodes_in(kernel.root.stmt, ir.Call) if not is_arithmetic(call)):
        raise Refusal("cooperates", f"its threads work together, in {label_of(call)}")
    require_no_global_exchange(kernel)


def require_no_global_exchange(kernel: Kernel, with_writes: bool = False) -> None:
    """Raises if a thread may read, or `with_writes` overwrite, what another of its block wrote there."""
    travel = Travel(kernel)
    for write, other in _pairs(kernel, "threads", with_writes):
        if travel.scope(write, other, Timing()) > Scope.THREAD:
            verb = "write" if other.writes else "read"
            raise Refusal(
                "communicates", f"a thread may {verb} an element of {write.name} that another writes"
            )


def has_independent_iterations(kernel: Kernel, loop: Loop) -> bool:
    """Whether no two iterations of a loop around all the kernel's accesses meet in global memory."""
    travel = Travel(kernel)
    try:
        return not any(_meet(travel, a, b, loop) for a, b in _pairs(kernel, "iterations", with_writes=True))
    except Refusal:
        return False
