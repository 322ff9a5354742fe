"""Runs the waves of one launch in turns, with no more blocks at once than the device holds."""

import math
from collections.abc import Collection
from typing import Any

from .delays import Delay, Signals
from .faults import fault
from .operations import why_waiting
from .program import Program
from .scheduler import Scheduler
from .threads import Launch, Wave

_WAVE_THREADS, _WAVE_BLOCKS = 1 << 14, 256
_IDLE_ROUNDS = 2000  # with no change, after which threads that poll count as stuck
_SETTLING_ROUNDS = 3  # with no change, after which the threads that lead count as waiting for the others
_LONGEST_LEAD = 2000  # rounds


class Turns:
    """Runs one launch: starts waves as the device has room, and advances each in turn.

    Args:
        room: How many blocks the device holds at once.
        gated: The statements before which threads stop until `delay` lets them signal.
    """

    def __init__(
        self,
        launch: Launch,
        program: Program,
        variables: list[Any],
        room: int,
        delay: Delay | None = None,
        gated: Collection[int] = (),
    ) -> None:
        self.launch, self.program, self.variables = launch, program, variables
        self.room = max(room, launch.cluster) if program.may_wait else len(launch.blocks)
        self.delay, self.gated = delay, gated
        self.signals = Signals()
        self._resident: list[Scheduler] = []
        self._started = 0
        self._lead = 0

    def run(self) -> None:
        """Runs all blocks to their end. Raises a deadlock fault if they stop making progress."""
        idle = 0
        self._start_more()
        while self._resident:
            before = self.launch.changes, self._started, len(self._resident)
            has_signalled = self._signal(is_settled=idle >= _SETTLING_ROUNDS)
            for scheduler in self._resident:
                scheduler.advance()
            self._resident = [scheduler for scheduler in self._resident if not scheduler.finished]
            self._start_more()
            idle = idle + 1 if before == (self.launch.changes, self._started, len(self._resident)) else 0
            may_go_on = has_signalled or any(scheduler.spinning for scheduler in self._resident)
            if idle > (_IDLE_ROUNDS if may_go_on else 0):
                parties = list(self._resident[0].stuck())[:2]
                raise fault("deadlock", "threads wait for ever", parties, self._advice())

    def _start_more(self) -> None:
        launch, cluster = self.launch, self.launch.cluster
        while self._started < len(launch.blocks):
            free = self.room - sum(scheduler.blocks_running for scheduler in self._resident)
            count = min(_WAVE_THREADS // launch.size, _WAVE_BLOCKS, free, len(launch.blocks) - self._started)
            if count < cluster:
                return
            wave = Wave(launch, self._started, count // cluster * cluster, self.variables)
            self._started += wave.blocks
            scheduler = Scheduler(wave, self.program.instructions, self.signals, self.gated)
            scheduler.advance()
            if not scheduler.finished:
                self._resident.append(scheduler)

    def _signal(self, is_settled: bool) -> bool:
        """Lets the threads that lead signal, and the others too once those are stuck."""
        self._lead += 1
        delay = self.delay
        if is_settled or self._lead > _LONGEST_LEAD:
            delay, self._lead = None, 0
        return any([scheduler.signal(delay) for scheduler in self._resident])

    def _advice(self) -> str:
        advice = why_waiting(self._resident[0].wave) or "No thread that is still running will release them."
        blocks = math.prod(self.launch.grid)
        if self._started < len(self.launch.blocks):
            advice += (
                f" The device holds {self.room} of the {blocks} blocks at once, and the rest start as "
                "those end. Launch no more blocks than are resident, or wait only for earlier ones."
            )
        elif len(self.launch.blocks) < blocks:
            advice += " Add the block that they wait for to `blocks`."
        return advice
