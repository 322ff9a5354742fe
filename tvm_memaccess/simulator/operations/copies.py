"""Models cp.async. From its start until its thread waits for it, any access to its target is a race.

Bulk copies to global memory are waited for in the same way, in groups of their own.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, operation
from ..faults import Site, fault
from ..memory import Pointer
from ..threads import Threads, Wave
from ..values import Value, computed
from .pointers import moved

_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.uint32)


@dataclass(frozen=True)
class _CopyEnd:
    """The source or target of copies that began at `time`. `groups` is each thread's commit count then."""

    threads: Threads
    groups: Any
    at: Pointer
    size: int
    site: Site
    time: int
    is_source: bool

    def of(self, chosen: Any) -> _CopyEnd:
        threads, groups = self.threads.where(chosen), self.groups[chosen]
        return replace(self, threads=threads, groups=groups, at=self.at.take(chosen))


def _queue(wave: Wave, is_bulk: bool = False) -> tuple[Any, list[_CopyEnd]]:
    if ("copies", is_bulk) not in wave.state:
        wave.state["copies", is_bulk] = np.zeros(wave.count, np.int64), []
    return wave.state["copies", is_bulk]


def track(
    threads: Threads, at: Pointer, size: int, site: Site, is_source: bool, is_bulk: bool = False
) -> None:
    """Adds one end of the threads' copies to their uncommitted group."""
    committed, flights = _queue(threads.wave, is_bulk)
    time = threads.launch.order.tick(site)
    if at.memory.watcher:
        flights.append(_CopyEnd(threads, committed[threads.ids], at, size, site, time, is_source))


def start_copy(threads: Threads, to: Pointer, source: Pointer, size: int, read: Any, site: Site) -> None:
    """Each thread copies the first `read` of `size` bytes, and fills the rest with zeros."""
    if (to.memory.scope, source.memory.scope) != ("shared", "global") or size not in (4, 8, 16):
        advice = "cp.async moves 4, 8 or 16 bytes from global to shared memory."
        party = threads.party(0, "starts it", site)
        raise fault("misaligned", "an illegal copy", [party], advice, to.name, 0)
    read = np.broadcast_to(read, threads.count)
    mode = access.Mode(size)
    value = Value(np.zeros((threads.count, size // 4), _WORD))
    for count in map(int, np.unique(read[read > 0])):
        if count > size:
            advice = f"It may read at most {size} bytes."
            party = threads.party(0, f"reads {count}", site)
            raise fault("out-of-bounds", "a copy reads more than it writes", [party], advice, source.name, 0)
        chosen = read == count
        readers, at = (threads, source) if chosen.all() else (threads.where(chosen), source.take(chosen))
        part = access.load(readers, at, _BYTE, site, mode, count)
        part = part.map(lambda data, n=count: np.pad(data, ((0, 0), (0, size - n))))  # type: ignore[misc]
        value = part.reinterpreted(_WORD).put(chosen, value, threads.count)
        track(readers, at, count, site, is_source=True)
    # Nothing may look before the wait, so the bytes can be put in place now.
    access.store(threads, to, value, site, mode)
    to.memory.watcher.mark_in_flight(access.locate(threads, to, size, site))
    track(threads, to, size, site, is_source=False)


def commit_copies(threads: Threads, is_bulk: bool = False) -> None:
    _queue(threads.wave, is_bulk)[0][threads.ids] += 1


def wait_code(pending: int, is_bulk: bool = False, sources_only: bool = False) -> Code:
    def run(threads: Threads) -> None:
        committed, flights = _queue(threads.wave, is_bulk)
        due = np.full(threads.wave.count, -1)
        due[threads.ids] = committed[threads.ids] - pending
        still = []
        for flight in flights:
            lands = (flight.groups < due[flight.threads.ids]) & (flight.is_source or not sources_only)
            if lands.any():
                _land(flight if lands.all() else flight.of(lands), is_bulk)
            if not lands.all():
                still.append(flight.of(~lands) if lands.any() else flight)
        flights[:] = still

    return run


def hand_over(threads: Threads) -> list[tuple[Threads, Pointer, int]]:
    """Takes the threads' copies in flight off their queue, for an mbarrier to await. Returns the targets."""
    _, flights = _queue(threads.wave)
    targets, still = [], []
    for flight in flights:
        taken = np.isin(flight.threads.ids, threads.ids)
        if not taken.all():
            still.append(flight.of(~taken))
        if taken.any():
            own = flight.of(taken)
            if own.is_source:
                _land(own)
            else:
                targets.append((own.threads, own.at, own.size))
    flights[:] = still
    return targets


def require_sent(wave: Wave) -> None:
    """Raises if a block has ended while a bulk copy may still read its shared memory."""
    for flight in _queue(wave, is_bulk=True)[1]:
        if flight.is_source:
            what = "a block may end while a copy from it is in flight"
            party = flight.threads.party(0, "starts it", flight.site)
            raise fault("in-flight", what, [party], "Commit the copy and wait for it.", flight.at.name, 0)


def _land(flight: _CopyEnd, is_bulk: bool = False) -> None:
    threads, at, watcher = flight.threads, flight.at, flight.at.memory.watcher
    keys = access.locate(threads, at, flight.size, flight.site)
    now = access.touches(threads, keys, flight.site)
    if flight.is_source:
        watcher.require_unchanged(now._replace(times=np.full(keys.size, flight.time)), at)
        access.watch(threads, at, keys, flight.site, access.Mode(proxy=is_bulk))
    else:
        watcher.land(now)


def _copy(compiler: Compiler, to: Code, source: Code, size: int, condition: ir.Expr, origin: ir.Expr) -> Code:
    test, site = compiler.value(condition), compiler.site_of_load(origin)

    def run(threads: Threads) -> None:
        read = computed(lambda holds: (holds != 0) * size, test(threads))
        threads.require_defined(read, "a branch", site)
        start_copy(threads, to(threads), source(threads), size, read.data[:, 0], site)

    return run


@operation("tirx.memaccess.cp_async")
def _cp_async(compiler: Compiler, call: ir.Call) -> Code:
    to, source, size, condition, *_ = call.args
    ends = compiler.pointer(to, writes=True), compiler.pointer(source, writes=False)
    return _copy(compiler, *ends, int(size), condition, source)


@operation("tirx.s_tir.cp_async_raw")
def _stock_cp_async(compiler: Compiler, call: ir.Call) -> Code:
    args = list(call.args)
    to, source = (
        moved(compiler, args[i], args[i + 1], max(args[i].ty.element_type.dtype.bits // 8, 1), writes=i == 0)
        for i in (0, 2)
    )
    return _copy(compiler, to, source, int(args[4]), args[5] if len(args) > 5 else args[4], args[2])


@operation("tirx.memaccess.commit")
def _commit(compiler: Compiler, call: ir.Call) -> Code:
    return commit_copies


@operation("tirx.memaccess.wait")
def _wait(compiler: Compiler, call: ir.Call) -> Code:
    return wait_code(int(call.args[0]))
