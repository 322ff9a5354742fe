"""mbarriers. A phase ends after all its arrivals and bytes, and a wait for it suspends the warp until then.

A wait names a phase only by its parity. So the model also checks that no other order of the warps could
count an arrival in another phase, let a wait pass on an older one, or end two before a wait has looked.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import ir

from .. import access
from ..clocks import Clock, joined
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
        maker: The actor that initialised it.
        gathered: What is ordered before this phase's arrivals. `passed` is that of the previous phase.
        lanes_gathered: What single lanes add to that. `lanes_passed` is that of the previous phase.
        ended: When the last two phases ended, the newest first.
        waits: The warps that have passed on the previous phase, each with its time.
        is_polled: A test has found this phase incomplete.
        is_fenced: Its maker has passed a fence.mbarrier_init, so that copies need no proxy fence for it.
    """

    wave: Wave
    name: str
    agent: int
    maker: int
    count: int
    pending: int
    phase: int = 0
    bytes_due: int = 0
    gathered: Any = 0
    passed: Any = 0
    lanes_gathered: Clock | None = None
    lanes_passed: Clock | None = None
    is_polled: bool = False
    is_fenced: bool = False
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

    def count_bytes(self, threads: Threads, size: int, site: Site) -> None:
        what = "an arrival or a copy may count in an earlier phase"
        self._require_after(threads, self.ended[0], site, what)
        self.bytes_due += size

    def expect(self, threads: Threads, size: int, site: Site) -> None:
        """Adds `size` pending bytes. Only a __syncwarp orders other lanes' writes before the waiters."""
        self.count_bytes(threads, size, site)
        known = threads.launch.order.known[np.unique(threads.actor >> 6)]
        self.gathered = np.maximum(self.gathered, known.max(0))

    def release(self, threads: Threads) -> None:
        """Orders the threads' own accesses before the waiters, even those since their last barrier."""
        order = threads.launch.order
        time, whole = order.tick(), threads.lanes_present == threads.lanes_existing
        own = np.zeros_like(order.known[0])
        own[Path.ANY, order.column[threads.actor[whole] >> 6]] = time
        self.gathered = np.maximum(self.gathered, own)
        lanes = None if whole.all() else Clock(dict.fromkeys(threads.actor[~whole].tolist(), time))
        self.lanes_gathered = joined([self.lanes_gathered, lanes, order.learned_by(threads.actor.tolist())])

    def take_copies(self, threads: Threads, site: Site) -> None:
        """Makes this phase await the cp.async copies that the threads have in flight."""
        for starters, target, size in hand_over(threads):
            self.await_copies(starters, target, access.locate(starters, target, size, site), site)

    def await_copies(self, threads: Threads, at: Pointer, keys: Any, site: Site) -> None:
        threads.launch.order.starters[self.agent] = int(threads.actor[0])
        self.flights.append(Flight(at, keys.ravel(), at.memory.cell, threads.party(0, "starts it", site)))

    def arrive(self, threads: Threads, site: Site, size: int = 0, count: int | None = None) -> None:
        """The threads expect `size` bytes in all, and arrive `count` times in all, by default once each."""
        self.expect(threads, size, site)
        self.pending -= threads.count if count is None else count
        if self.pending < 0:
            what = "more arrivals than an mbarrier's phase has"
            raise self.refuse("in-flight", threads, site, what, "Wait for its phase first.")
        self.end_if_complete(site)

    def _follows(self, threads: Threads, time: int) -> bool:
        """Whether this phase's arrivals come after what some lane of each of the warps did at that time."""
        columns = threads.launch.order.column[threads.actor >> 6]
        unknown = threads.actor[self.gathered[Path.ANY, columns] <= time].tolist()
        lanes = self.lanes_gathered
        return {a >> 6 for a in unknown} == {a >> 6 for a in unknown if lanes and lanes.covers(a, time)}

    def end_if_complete(self, site: Site) -> None:
        if self.pending or self.bytes_due:
            return
        order = self.wave.launch.order
        for threads, where, time in self.waits:
            if not self._follows(threads, time):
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
        self.lanes_passed, self.lanes_gathered = self.lanes_gathered, None
        self.is_polled = False
        self.ended = time, self.ended[0]
        self.phase += 1
        self.pending = self.count
        self.flights, self.waits = [], []
        self.wave.launch.changes += 1
        while self.sleepers:
            self.wave.wake(self.sleepers[-1][0].ids)
            self._pass(*self.sleepers.pop())

    def _pass_if_over(self, threads: Threads, parities: Any, site: Site) -> Any:
        """Lets those threads pass that name the phase before, which is over, and returns which they are."""
        is_over = parities & 1 != self.phase % 2
        if is_over.any():
            self._pass(threads.where(is_over), site)
        return is_over

    def wait(self, threads: Threads, parities: Any, site: Site) -> None:
        rest = threads.where(~self._pass_if_over(threads, parities, site))
        if rest.count:
            self.sleepers.append((rest, site))
            self.wave.waiting[rest.ids] = True

    def test(self, threads: Threads, parities: Any, site: Site) -> Any:
        """Whether each thread's phase is over. A loop in which it is not lets the other threads run."""
        is_over = self._pass_if_over(threads, parities, site)
        if not is_over.all():
            self.is_polled = self.wave.polled = True
        return is_over

    def _pass(self, threads: Threads, site: Site) -> None:
        self._require_after(threads, self.ended[1], site, "a wait may pass on an earlier phase of its parity")
        order = threads.launch.order
        warps = np.unique(threads.actor >> 6)
        order.known[warps] = np.maximum(order.known[warps], self.passed)
        if self.lanes_passed:
            order.learn(threads.actor.tolist(), self.lanes_passed)
        self.waits.append((threads, site, order.tick()))


def mbarriers_at(
    threads: Threads, at: Pointer, site: Site, ranks: Any = None, proxy: bool = False
) -> list[tuple[Mbarrier, Any]]:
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
    found = [(threads.wave.state[_ALL][key], chosen) for key, chosen in _places(threads, at, blocks)]
    needs_fence = proxy and not all(mbarrier.is_fenced for mbarrier, _ in found)
    access.watch(threads, at, keys, site, access.Mode(proxy=needs_fence))
    return found


def _places(threads: Threads, at: Pointer, blocks: Any) -> list[tuple[Any, Any]]:
    places = blocks << 32 | at.offset.spread(threads.count).data[:, 0]
    return [((at.memory, int(place)), places == place) for place in np.unique(places)]


def initialise(threads: Threads, at: Pointer, counts: Any, site: Site) -> None:
    _clear(threads, at, site)
    wave, order = threads.wave, threads.launch.order
    numbers = wave.state.setdefault(_NUMBERS, {})
    for key, chosen in _places(threads, at, threads.block):
        block, offset = divmod(key[1], 1 << 32)
        number = numbers.setdefault((at.memory, offset), len(numbers))
        if number >= order.agents:
            raise unsupported(f"more than {order.agents} mbarriers in a block")
        agent = order.real + (wave.first + block) * order.agents + number
        count, maker = int(counts[chosen][0]), int(threads.actor[chosen][0])
        wave.state.setdefault(_ALL, {})[key] = Mbarrier(wave, at.name, agent, maker, count, count)


def _clear(threads: Threads, at: Pointer, site: Site) -> None:
    access.store(threads, at, Value(np.zeros((threads.count, 1), np.uint64)), site)
    for key, _ in _places(threads, at, threads.block):
        threads.wave.state.get(_ALL, {}).pop(key, None)


def invalidate(threads: Threads, at: Pointer, site: Site) -> None:
    for mbarrier, chosen in mbarriers_at(threads, at, site):
        if mbarrier.flights or mbarrier.pending < mbarrier.count:
            what = "an mbarrier is reused while its copies are in flight"
            raise mbarrier.refuse("in-flight", threads.where(chosen), site, what, "Wait for its phase first.")
    _clear(threads, at, site)


def fence_initialisation(threads: Threads) -> None:
    for mbarrier in threads.wave.state.get(_ALL, {}).values():
        mbarrier.is_fenced |= mbarrier.maker in threads.actor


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
            return initialise(threads, at, values, site)
        if step == "inval":
            return invalidate(threads, at, site)
        if step == "wait":
            require_whole_warps(threads, site)
        for mbarrier, chosen in mbarriers_at(threads, at, site, values if step == "arrive_at" else None):
            own = threads.where(chosen)
            if step == "copies":
                mbarrier.take_copies(own, site)
            if step == "wait":
                mbarrier.wait(own, values[chosen], site)
            else:
                mbarrier.arrive(own, site, int(values[chosen].sum()) if step == "expect" else 0)

    return run


@operation("tirx.memaccess.proxy_fence")
def _fence(compiler: Compiler, call: ir.Call) -> Code:
    paths = [Path.SHARED_FENCE] if call.args[0] else [Path.SHARED_FENCE, Path.GLOBAL_FENCE]
    return lambda threads: threads.launch.order.fence_proxies(np.unique(threads.actor >> 6), paths)


def why_waiting(wave: Wave) -> str | None:
    """Says what an awaited mbarrier still lacks, or None if no warp waits. A wrong byte count comes first."""
    awaited = [each for each in wave.state.get(_ALL, {}).values() if each.sleepers or each.is_polled]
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
