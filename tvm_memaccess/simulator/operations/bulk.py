"""The bulk copies of our pipelines, and the mbarriers that count their bytes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, Gate, operation
from ..faults import Site, fault
from ..memory import Pointer
from ..races import Touches
from ..threads import Threads
from ..values import Value

_WORD = np.dtype(np.uint32)
_ALIGNMENT = 16
_FENCE = "Put a proxy fence and a barrier between the two."


@dataclass
class _Mbarrier:
    """An mbarrier. A phase ends after its one arrival and all its bytes. Copies land at the first wait."""

    maker: int
    made: int
    phase: int = 0
    arrived: bool = False
    bytes_due: int = 0
    flights: list[tuple[Threads, Pointer, int]] = field(default_factory=list)


def _fences(threads: Threads, space: str = "shared") -> dict[int, int]:
    """When each actor last passed a proxy fence that covers this state space."""
    return threads.wave.state.setdefault(f"{space} proxy fences", {})


def _refuse(kind: str, threads: Threads, at: Pointer, site: Site, what: str, advice: str) -> Exception:
    party = threads.party(0, "does it", site)
    return fault(kind, what, [party], advice, at.name, at.offset.data[0, 0] - at.start)


def _each(threads: Threads, at: Pointer) -> list[tuple[Any, Any]]:
    """Each mbarrier's key, and which of the threads name it."""
    places = threads.block << 32 | at.offset.spread(threads.count).data[:, 0]
    return [((at.memory, int(place)), places == place) for place in np.unique(places)]


def _state(threads: Threads, key: Any, at: Pointer, site: Site) -> _Mbarrier:
    if key not in threads.wave.state:
        raise _refuse("uninitialised", threads, at, site, "an mbarrier is not initialised", "Initialise it.")
    return threads.wave.state[key]


def _require_fenced(threads: Threads, at: Pointer, keys: Any, site: Site, space: str) -> None:
    """Reports a race unless a proxy fence follows the last ordinary store to these bytes."""
    if at.memory.watcher:
        stores = set(zip(*at.memory.watcher.last_stores(keys), strict=True))
        if any(_fences(threads, space).get(actor, 0) < time for actor, time in stores):
            what = "a bulk copy is not ordered after an ordinary store"
            raise _refuse("race", threads, at, site, what, _FENCE)


@operation("tirx.memaccess.proxy_fence")
def _fence(compiler: Compiler, call: ir.Call) -> Code:
    def run(threads: Threads) -> None:
        times = dict.fromkeys(threads.actor.tolist(), threads.launch.order.tick())
        for space in ("shared",) if call.args[0] else ("shared", "global"):
            _fences(threads, space).update(times)

    return run


@operation("tirx.memaccess.bulk_copy")
def _copy(compiler: Compiler, call: ir.Call) -> Code:
    to, source, counter = (compiler.pointer(call.args[i], writes=i != 1) for i in (0, 1, 3))
    size, site, mode = int(call.args[2]), compiler.site, access.Mode(_ALIGNMENT)

    def run(threads: Threads) -> None:
        target, origin, at = to(threads), source(threads), counter(threads)
        if size % _ALIGNMENT:
            advice = "It moves multiples of 16 bytes."
            raise _refuse("misaligned", threads, target, site, "an illegal bulk copy", advice)
        for end, space in ((target, "shared"), (origin, "global")):
            _require_fenced(threads, end, access.locate(threads, end, size, site), site, space)
        read = target.memory.watcher.last_loads(access.locate(threads, target, size, site))
        fenced = np.array([_fences(threads).get(actor, 0) for actor in threads.actor.tolist()])
        if (read.reshape(threads.count, -1).max(1) > fenced).any():
            what = "a bulk copy is not ordered after an ordinary load"
            raise _refuse("race", threads, target, site, what, "Put a proxy fence after the barrier.")
        access.store(threads, target, access.load(threads, origin, _WORD, site, mode, size // 4), site, mode)
        target.memory.watcher.take_off(access.locate(threads, target, size, site))
        for key, chosen in _each(threads, at):
            state = _state(threads, key, at, site)
            if _fences(threads).get(state.maker, 0) < state.made:
                raise _refuse("race", threads, at, site, "a bulk copy may not see its mbarrier made", _FENCE)
            state.bytes_due -= size * int(chosen.sum())
            state.flights.append((threads.where(chosen), target.take(chosen), size))

    return run


@operation("tirx.memaccess.mbarrier")
def _mbarrier(compiler: Compiler, call: ir.Call) -> Code:
    pointer, operand = compiler.pointer(call.args[0], True), compiler.value(call.args[2])
    step, site = call.args[1].value, compiler.site
    compiler.needs(Gate.BLOCK if step == "wait" else Gate.NONE)

    def run(threads: Threads) -> None:
        at, values = pointer(threads), operand(threads).spread(threads.count).data[:, 0]
        if step == "wait":
            access.load(threads, at, np.dtype(np.uint64), site)
        else:  # A phase may begin only after every wait for the last one, as if this were a store.
            access.store(threads, at, Value(np.zeros((threads.count, 1), np.uint64)), site)
        for key, chosen in _each(threads, at):
            if step == "init":
                maker = int(threads.actor[chosen][0])
                threads.wave.state[key] = _Mbarrier(maker, threads.launch.order.tick())
            else:
                _advance(threads.where(chosen), at.take(chosen), key, step, int(values[chosen][0]), site)

    return run


def _advance(threads: Threads, at: Pointer, key: Any, step: str, operand: int, site: Site) -> None:
    state = _state(threads, key, at, site)
    if step != "wait" and (state.arrived or (step == "inval" and state.flights)):
        what = "an mbarrier is reused while its copies are in flight"
        raise _refuse("in-flight", threads, at, site, what, "Wait for its phase first.")
    if step == "inval":
        del threads.wave.state[key]
    elif step == "expect":
        state.arrived, state.bytes_due = True, state.bytes_due + operand
    elif operand == state.phase % 2:  # Otherwise it names the phase before, which is over.
        if not state.arrived or state.bytes_due:
            what, advice = "a wait for a phase that nothing ends", "Expect exactly the bytes that are copied."
            raise _refuse("deadlock", threads, at, site, what, advice)
        for starters, target, size in state.flights:
            keys = access.locate(starters, target, size, site).ravel()
            # If only some wait, the others must be ordered after the first of those.
            time = 0 if threads.count == threads.launch.size else threads.launch.order.tick(site)
            landed = Touches(keys, np.full(keys.size, threads.actor[0]), np.full(keys.size, time))
            target.memory.watcher.land(landed)
        threads.wave.state[key] = _Mbarrier(state.maker, state.made, state.phase + 1)
