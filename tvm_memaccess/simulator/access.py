"""Loads, stores and atomic updates through pointers, with checks of bounds, alignment and races."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .clocks import SOME_LANE
from .faults import Site, fault
from .handovers import Signal
from .happens_before import Reach
from .memory import NEVER_WRITTEN, Pointer
from .overlap import require_waited
from .races import Kind, Touches
from .threads import Threads
from .values import Value, flushing


class Mode(NamedTuple):
    """How an instruction accesses memory.

    Attributes:
        alignment: Bytes that the first address must be a multiple of, beyond the size of an element.
        cached: A .nc load.
        collective: The warp makes the access together, and any lane may touch any of its bytes.
        proxy: It goes through the asynchronous proxy, as those of bulk copies, TMA and wgmma do.
    """

    alignment: int = 1
    reach: Reach = Reach.WEAK
    acquire: bool = False
    release: bool = False
    cached: bool = False
    collective: bool = False
    proxy: bool = False


PLAIN = Mode()


def locate(threads: Threads, at: Pointer, width: int, site: Site, alignment: int = 1) -> Any:
    """Checks bounds and alignment. Returns the keys of `width` bytes at each offset, a row a thread."""
    offsets = at.offset.data
    threads.require_defined(at.offset, "an address", site)

    def refuse(kind: str, wrong: Any, what: str, advice: str) -> None:
        row, lane = np.argwhere(wrong)[0]
        party = threads.party(row, "accesses it", site)
        raise fault(kind, what, [party], advice, at.name, offsets[row, lane] - at.start)

    if offsets.min() < at.start or offsets.max() + width > at.stop:
        advice = f"{at.name} has {at.stop - at.start} bytes. Guard the access, or enlarge the buffer."
        refuse("out-of-bounds", (offsets < at.start) | (offsets + width > at.stop), "out of bounds", advice)
    bits = int(np.bitwise_or.reduce(offsets, None))
    skew = at.memory.skew
    if (bits | skew) % alignment and (wrong := (offsets[:, :1] + skew) % alignment).any():
        advice = f"The address must be a multiple of {alignment} bytes. Align it, or narrow the access."
        refuse("misaligned", wrong, "a misaligned access", advice)
    at.memory.refine(bits | width)
    return at.memory.keys(threads.rows_in(at.memory), offsets, width)


def touches(threads: Threads, keys: Any, site: Site, collective: bool = False) -> Touches:
    actors = threads.actor & -64 | SOME_LANE if collective else threads.actor
    actors = actors if keys.shape[1] == 1 else np.repeat(actors, keys.shape[1])
    time = np.int32(threads.launch.order.tick(site))
    return Touches(keys.ravel(), actors, np.ndarray(keys.size, np.int32, time.data, strides=(0,)))


def watch(threads: Threads, at: Pointer, keys: Any, site: Site, mode: Mode, new: Any = None) -> None:
    memory = at.memory
    if threads.launch.in_flight and memory.scope == "global":
        require_waited(threads, at, site, new is not None, mode.cached)
    if memory.watcher is None and memory in threads.launch.written:
        threads.launch.watch(memory)
    if memory.watcher:
        kind = Kind(new is not None, mode.reach, mode.cached, mode.proxy and new is None)
        memory.watcher.access(touches(threads, keys, site, mode.collective), kind, at, new, mode.proxy)


def in_block(threads: Threads, at: Pointer, keys: Any, ranks: Any) -> Any:
    """The keys of the same bytes of shared memory in the cluster's blocks of those ranks."""
    distance = ranks - threads.block % threads.launch.cluster
    return keys + (distance * (at.memory.size // at.memory.cell))[:, None]


def fetch(threads: Threads, at: Pointer, keys: Any, site: Site) -> Value:
    """Reads the cells at `keys`, with no check."""
    memory = at.memory
    taint = None
    if memory.taint is not None and (found := memory.taint.take(keys)).any():
        taint = np.where(found == NEVER_WRITTEN, threads.taint(site, memory.byte_of(keys) - at.start), found)
    return Value(memory.data.take(keys), taint)


def deposit(at: Pointer, keys: Any, cells: Value) -> None:
    memory = at.memory
    memory.data[keys] = cells.data
    memory.written = True
    if memory.taint is not None:
        memory.taint[keys] = 0 if cells.taint is None else cells.taint


def load(threads: Threads, at: Pointer, dtype: Any, site: Site, mode: Mode = PLAIN, count: int = 1) -> Value:
    """Loads `count` adjacent elements at each offset."""
    keys = locate(threads, at, dtype.itemsize * count, site, max(mode.alignment, dtype.itemsize))
    watch(threads, at, keys, site, mode)
    if at.memory.wgmma_uses:
        at.memory.wgmma_uses.access(threads, at, keys, site, writes=False)
    cells = fetch(threads, at, keys, site)
    if mode.reach:
        _note_poll(threads, keys, cells, site)
        _synchronise(threads, at, site, mode, reads=True, writes=False)
    return cells.reinterpreted(dtype)


def store(threads: Threads, at: Pointer, value: Value, site: Site, mode: Mode = PLAIN) -> None:
    """Stores a value. If the pointer has several offsets for each thread, they share out its elements."""
    memory = at.memory
    width = value.data.itemsize * value.data.shape[1] // at.offset.data.shape[1]
    keys = locate(threads, at, width, site, max(mode.alignment, value.data.itemsize))
    cells = value.reinterpreted(memory.data.dtype)
    if memory.scope != "local":
        if memory.scope == "global":
            threads.require_defined(value, "a global store", site)
        watch(threads, at, keys, site, mode, cells.spread(threads.count).data.ravel())
        threads.launch.changes += 1
    elif memory.wgmma_uses:
        memory.wgmma_uses.access(threads, at, keys, site, writes=True)
    deposit(at, keys, cells)
    if mode.reach:
        _synchronise(threads, at, site, mode, reads=False, writes=True)


def update(
    threads: Threads, at: Pointer, change: Callable[..., Any], args: list[Value], site: Site, mode: Mode
) -> Value:
    """Atomically sets each element to `change(element, *args)`, thread by thread. Returns the old values."""
    memory, dtype = at.memory, args[0].data.dtype
    if change is np.add and memory.scope == "global":  # There the instruction always has .ftz.
        change = flushing(change)
    width = dtype.itemsize * args[0].data.shape[1]
    keys = locate(threads, at, width, site, width)
    _synchronise(threads, at, site, mode, reads=True, writes=True)
    watch(threads, at, keys, site, mode, keys)
    before = fetch(threads, at, keys, site)
    for value in (before, *args):
        threads.require_defined(value, "an atomic update", site)
    old = before.data.copy()
    operands = [arg.spread(threads.count).data for arg in args]
    for batch in _batches(keys[:, 0]):
        old[batch] = cells = memory.data[keys[batch]]
        new = change(cells.view(dtype), *(operand[batch] for operand in operands))
        memory.data[keys[batch]] = new.astype(dtype).view(cells.dtype)
    memory.written = True
    threads.launch.changes += not np.array_equal(memory.data[keys], before.data)
    _note_poll(threads, keys, Value(old), site)
    return Value(old.view(dtype))


def _batches(keys: Any) -> list[Any]:
    """Splits the positions into batches in which no key occurs twice."""
    by_key = np.argsort(keys, kind="stable")
    rank = np.arange(len(keys)) - np.searchsorted(keys[by_key], keys[by_key])
    return np.split(by_key[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])


def _note_poll(threads: Threads, keys: Any, cells: Value, site: Site) -> None:
    wave = threads.wave
    last = wave.state.setdefault(("polls", site), np.full((wave.count, 2), -1))
    seen = np.stack([keys[:, 0], cells.data[:, 0].astype(np.int64)], 1)
    wave.polled |= bool((last[threads.ids] == seen).all(1).any())
    last[threads.ids] = seen


def _synchronise(threads: Threads, at: Pointer, site: Site, mode: Mode, reads: bool, writes: bool) -> None:
    order = threads.launch.order
    threads.launch.polls += reads
    threads.launch.signals += writes
    if at.memory.scope == "global":
        time, is_wide = order.tick(), mode.reach == Reach.DEVICE
        for block in np.unique(order.block_of(threads.actor)).tolist():
            if reads:
                order.handovers.loads[block][at.memory] = Signal(site, time, mode.acquire, is_wide)
            if writes:
                order.handovers.stores[block][at.memory] = Signal(site, time, mode.release, is_wide)
    if not (mode.release or order.has_releases):
        return
    rows, offsets = threads.rows_in(at.memory), at.offset.spread(threads.count).data[:, 0]
    for actor, row, offset in zip(threads.actor.tolist(), rows.tolist(), offsets.tolist(), strict=True):
        if reads:
            order.observe(actor, (at.memory, row, offset), mode.reach, mode.acquire)
        if writes:
            order.publish(actor, (at.memory, row, offset), mode.reach, mode.release, replace=not reads)
