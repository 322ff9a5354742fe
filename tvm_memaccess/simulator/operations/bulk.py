"""Bulk copies, which go through the asynchronous proxy. Loads end at an mbarrier, and stores at a wait."""

import numpy as np
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, operation
from ..faults import Site, fault
from ..memory import Pointer
from ..threads import Threads
from ..values import Value
from .copies import track
from .mbarriers import mbarriers_at

CHUNK = 16  # bytes
PROXY = access.Mode(proxy=True)


def integers(thread: Threads, operands: list[Code], site: Site) -> list[int]:
    """One thread's sizes or coordinates."""
    values = [operand(thread) for operand in operands]
    for value in values:
        thread.require_defined(value, "an address", site)
    return [int(value.data[0, 0]) for value in values]


def deliver(
    threads: Threads, to: Pointer, value: Value, counter: Pointer, site: Site, blocks: list[int] | None
) -> None:
    """Starts each thread's copy of `value` to `to`, in the cluster's `blocks` or else in its own."""
    size = value.data.itemsize * value.data.shape[1]
    own = access.locate(threads, to, size // to.offset.data.shape[1], site, CHUNK)
    cells = value.reinterpreted(to.memory.data.dtype).spread(threads.count)
    for ranks in [None] if blocks is None else [np.full(threads.count, rank) for rank in blocks]:
        mbarriers = mbarriers_at(threads, counter, site, ranks, proxy=True)
        keys = own if ranks is None else access.in_block(threads, to, own, ranks)
        access.watch(threads, to, keys, site, PROXY, cells.data.ravel())
        access.deposit(to, keys, cells)  # Nothing may look before the wait.
        to.memory.watcher.mark_in_flight(keys)
        for mbarrier, chosen in mbarriers:
            starters = threads.where(chosen)
            mbarrier.expect(starters, -size * starters.count, site)
            mbarrier.await_copies(starters, to, keys[chosen], site)
            mbarrier.end_if_complete(site)


def send(threads: Threads, to: Pointer, source: Pointer, size: int, site: Site) -> None:
    """Starts each thread's copy of `size` bytes at each offset, from shared to global memory."""
    dtype = np.dtype(f"u{min(size, 4)}")
    mode = PROXY._replace(alignment=min(size, CHUNK))
    value = access.load(threads, source, dtype, site, mode, size // dtype.itemsize)
    track(threads, source, size, site, is_source=True, is_bulk=True)
    access.store(threads, to, value, site, mode)  # Nothing may look before the wait.
    if to.memory.watcher:
        to.memory.watcher.mark_in_flight(access.locate(threads, to, size, site))
    track(threads, to, size, site, is_source=False, is_bulk=True)


def _require_legal(threads: Threads, shared: Pointer, far: Pointer, size: int, site: Site) -> None:
    if size % CHUNK or (shared.memory.scope, far.memory.scope) != ("shared", "global"):
        party = threads.party(0, "starts it", site)
        advice = "It moves multiples of 16 bytes, between global and shared memory."
        raise fault("misaligned", "an illegal bulk copy", [party], advice, shared.name, 0)


def start_load(
    threads: Threads,
    to: Pointer,
    source: Pointer,
    size: int,
    counter: Pointer,
    site: Site,
    blocks: list[int] | None = None,
) -> None:
    _require_legal(threads, to, source, size, site)
    if size:
        value = access.load(threads, source, np.dtype("u4"), site, PROXY._replace(alignment=CHUNK), size // 4)
        deliver(threads, to, value, counter, site, blocks)


def start_store(threads: Threads, to: Pointer, source: Pointer, size: int, site: Site) -> None:
    _require_legal(threads, source, to, size, site)
    if size:
        send(threads, to, source, size, site)


@operation("tirx.memaccess.bulk_copy")
def _bulk_copy(compiler: Compiler, call: ir.Call) -> Code:
    to, source, counter = (compiler.pointer(call.args[i], writes=i != 1) for i in (0, 1, 3))
    size = int(call.args[2])
    site = compiler.site
    return lambda threads: start_load(threads, to(threads), source(threads), size, counter(threads), site)
