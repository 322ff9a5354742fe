"""mbarriers. A phase ends after all its arrivals and bytes, and a wait for it suspends the warp until then.

A wait names a phase only by its parity. So the model also checks that no other order of the warps could
count an arrival in another phase, let a wait pass on an older one, or end two before a wait has looked.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, Gate, operation
from ..faults import Party, Site, fault, unsupported
from ..happens_before import Path
from ..memory import Pointer
from ..races import Touches
from ..threads import Threads, Wave
from ..values import Value
from .barriers import require_whole_warps
from .clusters import note_remote
from .copies import hand_over

MOST_MBARRIERS = 96  # in a block
_ALL, _NUMBERS = "mbarriers", "mbarrier numbers"


@dataclass
class Flight:
    """Copies that an mbarrier awaits. They write the cells `keys`, `cell` bytes wide when they began."""

    at: Pointer
    keys: Any
    cell: int
    party: Party


@dataclass
class Mbarrier:
    """One mbarrier. `agent` is its number among the launch's warps.

    Attributes:
        gathered: What is ordered before this phase's arrivals. `passed` is that of the previous phase.
        ended: When the last two phases ended, the newest first.
        waits: The warps that have passed on the previous phase, each with its time.
    """

    wave: Wave
    name: str
    agent: int
    count: int
    pending: int
    phase: int = 0
    bytes_due: int = 0
    gathered: Any = 0
    passed: Any = 0
    ended: tuple[int, int] = (0, 0)
    flights: list[Flight] = field(default_factory=list)
    sleepers: list[tuple[Threads, Site]] = field(default_factory=list)
    waits: list[tuple[Threads, Site, int]] = field(default_factory=list)

    def refuse(self, kind: str, threads: Threads, site: Site, what: str, advice: str) -> Exception:
        return fault(kind, what, [threads.party(0, "does it", site)], advice, self.name, 0)

    def _require_after(self, threads: Threads, time: int, site: Site, what: str) -> None:
        order = threads.launch.order
        if (order.known[threads.actor >> 6, Path.ANY, order.column[self.agent]] < time).any():
            raise self.refuse("race", threads, site, what, "Wait for each phase in turn, with its parity.")

    def expect(self, threads: Threads, size: int, site: Site) -> None:
        """Models mbarrier.expect_tx: adds `size` pending bytes.

        Other lanes' writes are ordered before the waiters only after a __syncwarp.
        """
        what = "an arrival or a copy may count in an earlier phase"
        self._require_after(threads, self.ended[0], site, what)
        self.bytes_due += size
        known = threads.launch.order.known[np.unique(threads.actor >> 6)]
        self.gathered = np.maximum(self.gathered, known.max(0))

    def await_copies(self, threads: Threads, at: Pointer, keys: Any, site: Site) -> None:
        threads.launch.order.starters[self.agent] = int(threads.actor[0])
        self.flights.append(Flight(at, keys.ravel(), at.memory.cell, threads.party(0, "starts it", site)))

    def arrive(self, threads: Threads, site: Site, size: int = 0) -> None:
        self.expect(threads, size * threads.count, site)
        self.pending -= threads.count
        if self.pending < 0:
            what = "more arrivals than an mbarrier's phase has"
            raise self.refuse("in-flight", threads, site, what, "Wait for its phase first.")
        self.end_if_complete(site)

    def end_if_complete(self, site: Site) -> None:
        if self.pending or self.bytes_due:
            return
        order = self.wave.launch.order
        for threads, where, time in self.waits:
            if (self.gathered[Path.ANY, order.column[threads.actor >> 6]] <= time).any():
                what = "two phases may end before a wait looks"
                raise self.refuse("deadlock", threads, where, what, "Let each warp that waits also arrive.")
        for flight in self.flights:
            factor = flight.cell // flight.at.memory.cell
            keys = (flight.keys[:, None] * factor + np.arange(factor)).ravel()
            actors = np.full(keys.size, self.agent << 6, np.int32)
            times = np.full(keys.size, order.tick(flight.party.site), np.int32)
            flight.at.memory.watcher.land(Touches(keys, actors, times))
        self.gathered[Path.ANY, order.column[self.agent]] = time = order.tick()
        self.passed, self.gathered = self.gathered, 0
        self.ended = time, self.ended[0]
        self.phase += 1
        self.pending = self.count
        self.flights, self.waits = [], []
        self.wave.launch.changes += 1
        while self.sleepers:
            self.wave.wake(self.sleepers[-1][0].ids)
            self._pass(*self.sleepers.pop())

    def wait(self, threads: Threads, parity: int, site: Site) -> None:
        if parity == self.phase % 2:
            self.sleepers.append((threads, site))
            self.wave.waiting[threads.ids] = True
        else:  # It names the phase before, which is over.
            self._pass(threads, site)

    def _pass(self, threads: Threads, site: Site) -> None:
        self._require_after(threads, self.ended[1], site, "a wait may pass on an earlier phase of its parity")
        order = threads.launch.order
        warps = np.unique(threads.actor >> 6)
        order.known[warps] = np.maximum(order.known[warps], self.passed)
        self.waits.append((threads, site, order.tick()))


def mbarriers_at(
    threads: Threads, at: Pointer, site: Site, ranks: Any = None, proxy: bool = False
) -> Iterator[tuple[Mbarrier, Any]]:
    """Each mbarrier that `at` points to, with the threads that do. With `ranks`, it is in those blocks."""
    keys = access.locate(threads, at, 8, site, 8)
    blocks = threads.block
    if ranks is not None:
        note_remote(threads, at, ranks, site)
        keys = access.in_block(threads, at, keys, ranks)
        blocks = blocks - blocks % threads.launch.cluster + ranks
    for key, chosen in _places(threads, at, blocks):
        if key not in threads.wave.state.get(_ALL, ()):
            parties = [threads.party(chosen.argmax(), "uses it", site)]
            what = "an mbarrier is not initialised"
            raise fault("uninitialised", what, parties, "Initialise it.", at.name, 0)
    access.watch(threads, at, keys, site, access.Mode(proxy=proxy))
    return ((threads.wave.state[_ALL][key], chosen) for key, chosen in _places(threads, at, blocks))


def _places(threads: Threads, at: Pointer, blocks: Any) -> list[tuple[Any, Any]]:
    places = blocks << 32 | at.offset.spread(threads.count).data[:, 0]
    return [((at.memory, int(place)), places == place) for place in np.unique(places)]


def _init(threads: Threads, at: Pointer, counts: Any) -> None:
    wave, order = threads.wave, threads.launch.order
    numbers = wave.state.setdefault(_NUMBERS, {})
    for key, chosen in _places(threads, at, threads.block):
        block, offset = divmod(key[1], 1 << 32)
        number = numbers.setdefault((at.memory, offset), len(numbers))
        if number >= order.agents:
            raise unsupported(f"more than {order.agents} mbarriers in a block")
        agent = order.real + (wave.first + block) * order.agents + number
        count = int(counts[chosen][0])
        wave.state.setdefault(_ALL, {})[key] = Mbarrier(wave, at.name, agent, count, count)


def _clear(threads: Threads, at: Pointer, site: Site) -> None:
    access.store(threads, at, Value(np.zeros((threads.count, 1), np.uint64)), site)
    for key, _ in _places(threads, at, threads.block):
        threads.wave.state.get(_ALL, {}).pop(key, None)


@operation("tirx.memaccess.mbarrier")
def _mbarrier(compiler: Compiler, call: ir.Call) -> Code:
    pointer, operand = compiler.pointer(call.args[0], True), compiler.value(call.args[2])
    step = call.args[1].value
    site = compiler.site
    compiler.has_mbarriers = True
    compiler.needs(Gate.WARP if step == "wait" else Gate.NONE)

    def run(threads: Threads) -> None:
        at, values = pointer(threads), operand(threads).spread(threads.count).data[:, 0]
        if step == "init":
            _clear(threads, at, site)
            return _init(threads, at, values)
        if step == "wait":
            require_whole_warps(threads, site)
        for mbarrier, chosen in mbarriers_at(threads, at, site, values if step == "arrive_at" else None):
            own = threads.where(chosen)
            if step == "wait":
                for parity in np.unique(values[chosen] & 1):
                    mbarrier.wait(own.where(values[chosen] & 1 == parity), parity, site)
            elif step == "inval":
                if mbarrier.flights or mbarrier.pending < mbarrier.count:
                    what = "an mbarrier is reused while its copies are in flight"
                    raise mbarrier.refuse("in-flight", own, site, what, "Wait for its phase first.")
            elif step == "copies":
                for starters, target, size in hand_over(own):
                    mbarrier.await_copies(starters, target, access.locate(starters, target, size, site), site)
                mbarrier.arrive(own, site)
            else:
                mbarrier.arrive(own, site, int(values[chosen][0]) if step == "expect" else 0)
        if step == "inval":
            _clear(threads, at, site)

    return run


@operation("tirx.memaccess.proxy_fence")
def _fence(compiler: Compiler, call: ir.Call) -> Code:
    path = Path.SHARED_FENCE if call.args[0] else Path.GLOBAL_FENCE
    return lambda threads: threads.launch.order.fence_proxies(np.unique(threads.actor >> 6), path)


def why_waiting(wave: Wave) -> str | None:
    """Says what an awaited mbarrier still lacks, or None if no warp waits. A wrong byte count comes first."""
    awaited = [mbarrier for mbarrier in wave.state.get(_ALL, {}).values() if mbarrier.sleepers]
    if not awaited:
        return None
    stuck = min(awaited, key=lambda mbarrier: bool(mbarrier.pending))
    start = f"Phase {stuck.phase} of an mbarrier in {stuck.name} never ends"
    if not stuck.pending:
        words = f"{abs(stuck.bytes_due)} bytes {'fewer' if stuck.bytes_due > 0 else 'more'} than it expects"
        return f"{start}: its copies bring {words}. Expect exactly the bytes that are copied."
    words = f"{stuck.pending} of its {stuck.count} arrivals are missing"
    return f"{start}: {words}. Check the parity and the trips."


def require_landed(wave: Wave) -> None:
    """Raises if a block that has ended need not have seen all copies to its shared memory land."""
    for each in wave.state.get(_ALL, {}).values():
        if each.flights:
            party = each.flights[0].party
        elif each.agent in wave.launch.order.starters and not each.waits:
            party = wave.launch.party(each.agent << 6, "starts it", each.ended[0] - 1)
        else:
            continue
        what = "a block may end while a copy to it is in flight"
        raise fault("in-flight", what, [party], "Use every stage that is filled.", each.name, 0)
