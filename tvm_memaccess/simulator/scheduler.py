"""Decides which threads of a wave run next.

Those furthest back in the program go first, which keeps a block in lockstep. Threads that poll memory go
to sleep and those at a named barrier or an mbarrier wait, so that the others can overtake them.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from tvm import tirx

from .compiler import Gate
from .delays import Delay, Signals
from .faults import Party
from .operations import require_landed, require_outlived, require_sent, why_waiting
from .program import Instruction
from .threads import Threads, Wave

_PATIENCE = 1024  # Iterations of a while loop after which it yields, though it shows no sign of polling.

Places = dict[int, Threads]


def _put(places: Places, pc: int, threads: Threads) -> None:
    if threads.count:
        places[pc] = threads.united(places.get(pc))


def _groups(threads: Threads, gate: Gate) -> tuple[Any, int]:
    """Each thread's group, and how many threads a group has."""
    launch = threads.launch
    if gate == Gate.WARPGROUP:
        return threads.block * launch.order.warps + threads.index // 128, 128
    if gate == Gate.CLUSTER:
        return threads.block // launch.cluster, launch.size * launch.cluster
    return (threads.block, launch.size) if gate == Gate.BLOCK else (threads.warp, 32)


class Scheduler:
    def __init__(
        self, wave: Wave, instructions: list[Instruction], signals: Signals, gated: Collection[int]
    ) -> None:
        self.wave, self.instructions = wave, instructions
        self.signals, self.gated = signals, gated
        self._held: Places = {}  # before a statement in `gated`
        self._ready: Places = {0: wave.everyone}
        self._asleep: Places = {}
        self._waiting: Places = {}  # past a barrier that has yet to complete
        self._gathering: Places = {}  # before a statement that needs more threads
        self._rounds: Counter[int] = Counter()

    @property
    def finished(self) -> bool:
        return not (self._asleep or self._waiting or self._gathering or self._held)

    @property
    def spinning(self) -> bool:
        return bool(self._asleep or self._held)

    @property
    def blocks_running(self) -> int:
        places = self._asleep, self._waiting, self._gathering, self._held
        running = (threads for place in places for threads in place.values())
        return len({block for threads in running for block in np.unique(threads.block)})

    def signal(self, delay: Delay | None) -> bool:
        """Runs the waiting signals, except those that `delay` holds back. Returns whether any ran."""
        has_run = False
        for pc in sorted(self._held):
            threads = self._held.pop(pc)
            stays = delay.holds(pc, threads) if delay else np.zeros(threads.count, bool)
            _put(self._held, pc, threads.where(stays))
            if not stays.all():
                self._run(pc, threads.where(~stays))
                has_run = True
        return has_run

    def stuck(self) -> Iterator[Party]:
        for pc, threads in (*self._asleep.items(), *self._held.items()):
            yield threads.party(0, "spins", self.instructions[pc].site)
        for pc, threads in self._waiting.items():
            yield threads.party(0, "waits", self.instructions[pc - 1].site)

    def advance(self) -> None:
        """Runs until every thread has ended or is held up."""
        while self._asleep:
            _put(self._ready, *self._asleep.popitem())
        while self._ready or self._release():
            pc = min(self._ready)
            threads = self._ready.pop(pc)
            if pc < len(self.instructions):
                self.wave.in_step |= threads.whole
                if self.instructions[pc].gate and not self.wave.in_step:
                    threads = self._gather(pc, threads)
                if pc in self.gated:
                    _put(self._held, pc, threads)
                    self.wave.in_step = False
                elif threads.count:
                    self._run(pc, threads)
        if self.finished:
            require_outlived(self.wave)
            require_landed(self.wave)
            require_sent(self.wave)

    def _run(self, pc: int, threads: Threads) -> None:
        instruction, wave = self.instructions[pc], self.wave
        signals, polls = wave.launch.signals, wave.launch.polls
        result = instruction.code and instruction.code(threads)
        if wave.launch.signals != signals and not instruction.gate:
            self.signals.note(pc, threads)
        self.signals.polls |= instruction.may_wait and wave.launch.polls != polls
        if instruction.target is None:
            if instruction.gate and wave.waiting.any():
                waits = wave.waiting[threads.ids]
                wave.in_step = False
                _put(self._waiting, pc + 1, threads.where(waits))
                threads = threads.where(~waits)
            _put(self._ready, pc + 1, threads)
            if wave.woken:
                self._wake()
        elif result is None:
            _put(self._asleep if self._yields(pc) else self._ready, instruction.target, threads)
        else:
            threads.require_defined(result, "a branch", instruction.site)
            holds = result.data[:, 0] != 0
            if holds.all() or not holds.any():
                _put(self._ready, pc + 1 if holds[0] else instruction.target, threads)
            else:
                _put(self._ready, pc + 1, threads.where(holds))
                _put(self._ready, instruction.target, threads.where(~holds))

    def _yields(self, pc: int) -> bool:
        """Whether the threads that take this jump should let others run first."""
        instruction, wave = self.instructions[pc], self.wave
        if instruction.target is None or instruction.target > pc:
            return False
        self._rounds[pc] += isinstance(instruction.site.stmt, tirx.While)
        if not wave.polled and self._rounds[pc] < _PATIENCE:
            return False
        wave.launch.changes += instruction.counted
        self._rounds[pc], wave.polled, wave.in_step = 0, False, False
        return True

    def _wake(self) -> None:
        self.wave.woken = False
        for pc in list(self._waiting):
            threads = self._waiting.pop(pc)
            waits = self.wave.waiting[threads.ids]
            _put(self._waiting, pc, threads.where(waits))
            _put(self._ready, pc, threads.where(~waits))

    def _gather(self, pc: int, threads: Threads) -> Threads:
        """Holds back the threads whose warp or block is not all here, and returns the rest."""
        threads = threads.united(self._gathering.pop(pc, None))
        if (gate := self.instructions[pc].gate) == Gate.WARP:
            complete = threads.lanes_present == threads.lanes_existing
        else:
            group, size = _groups(threads, gate)
            complete = np.bincount(group)[group] == size
        _put(self._gathering, pc, threads.where(~complete))
        return threads.where(complete)

    def _release(self) -> bool:
        """Runs the earliest threads that wait for others in vain, so that their statement reports it."""
        for pc in sorted(self._gathering, key=lambda pc: (self.instructions[pc].gate, pc)):
            threads = self._gathering.pop(pc)
            gate = self.instructions[pc].gate
            hopeful = np.zeros(threads.count, bool)
            may_come = [*self._asleep.values(), *self._held.values()]
            if why_waiting(self.wave):  # Blame the mbarrier instead.
                may_come += self._waiting.values()
            for others in may_come:
                hopeful |= np.isin(_groups(threads, gate)[0], _groups(others, gate)[0])
            _put(self._gathering, pc, threads.where(hopeful))
            if not hopeful.all():
                self._run(pc, threads.where(~hopeful))
                return bool(self._ready) or self._release()
        return False
