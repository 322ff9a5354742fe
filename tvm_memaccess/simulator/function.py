"""Runs a host function and the kernels that it launches."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

from ..core.arch import Device, arch_of
from ..core.errors import MemaccessError, RaceError, SimulationError
from ..core.options import options_of
from ..core.recursion import deep_recursion
from .arguments import Arguments
from .delays import Delay, Signals
from .limits import require_launchable, require_whole_clusters, static_shared_bytes
from .memory import NEVER_WRITTEN, Pointer
from .operations import MOST_MBARRIERS
from .overlap import MemoryUse
from .program import Program
from .size import TooLarge, statements_a_thread
from .threads import Dim3, Launch
from .turns import Turns

MAX_THREADS, MAX_STATEMENTS = 1 << 24, 1 << 28
_LAUNCH, _DEPENDENT = "tirx.kernel_launch_params", "tirx.use_programtic_dependent_launch"

Blocks = Sequence[int | Sequence[int]] | str | None


@dataclass(frozen=True)
class Job:
    program: Program
    given: dict[ir.Var, Any]
    grid: Dim3
    shape: Dim3
    blocks: Any
    cluster: int = 1
    room: int = 1  # how many blocks the device holds at once
    dynamic_bytes: int = 0  # of shared memory


class Simulator:
    """Runs the functions of one lowered module.

    Args:
        mod: Host functions as they are before MakePackedAPI, and the kernels that they launch.
        blocks: Those to run, as `ma.simulate` takes them.
        lockstep: Give the values that the source means, whatever barriers it has for shared memory.
        flushes: Take subnormal float32 numbers for zero in kernels, as stock TVM's build does.
    """

    def __init__(
        self, mod: tvm.IRModule, blocks: Blocks = None, lockstep: bool = False, flushes: bool = False
    ) -> None:
        self.mod, self.blocks, self.lockstep, self.flushes = mod, blocks, lockstep, flushes
        self._programs: dict[str, Program] = {}
        self._in_flight: list[MemoryUse] = []
        self._time = 0

    def run(self, name: str, args: Sequence[Any]) -> list[Any]:
        """Calls a host function, in place on NumPy arrays. Returns those that it wrote.

        If a kernel polls, the function is run again on copies, once for each other order of its signals.
        """
        arguments = Arguments(self.mod[name], args)
        earlier = self._in_flight
        with np.errstate(all="ignore"), deep_recursion():
            runs = [self._launch(job).signals for job in self.jobs(name, arguments)]
            for number, signals in enumerate(runs):
                for delay in signals.delays():
                    self._in_flight = earlier
                    for i, job in enumerate(self.jobs(name, Arguments(self.mod[name], args))):
                        self._launch(job, delay if i == number else None, signals)
        return arguments.write_back()

    def synchronize(self) -> None:
        """Counts every kernel so far as ended, also for a dependent launch."""
        self._in_flight = []

    def jobs(self, name: str, arguments: Arguments) -> list[Job]:
        """Runs the host function, and returns its launches. It never reads what a kernel computes."""
        host = self._launch(Job(self._program(name, False), arguments.values, (1, 1, 1), (1, 1, 1), [0]))
        device = options_of(self.mod[name], self.mod).device
        return [self._job(kernel, args, device) for kernel, args in host.launch.spawned]

    def _program(self, name: str, is_kernel: bool) -> Program:
        if name not in self._programs:
            self._programs[name] = Program(name, self.mod[name], is_kernel, is_kernel and self.flushes)
        return self._programs[name]

    def _job(self, name: str, args: list[Any], device: Device | None) -> Job:
        kernel: tirx.PrimFunc = self.mod[name]
        given = dict(zip(kernel.params, args, strict=False))
        on_host = [p.name for p in given.values() if isinstance(p, Pointer) and p.memory.scope != "global"]
        if on_host:
            raise MemaccessError(f"TVM allocates {on_host[0]} on the host, and {name} cannot reach it there.")
        tags = [str(tag) for tag in kernel.attrs[_LAUNCH] if tag != _DEPENDENT]
        extents = {tag: int(n.data[0, 0]) for tag, n in zip(tags, args[len(given) :], strict=False)}
        grid, shape = _dimensions(extents, "blockIdx"), _dimensions(extents, "threadIdx")
        cluster = extents.get("clusterCtaIdx.x") or 1
        require_whole_clusters(name, kernel, grid, cluster)
        dynamic = extents.get("tirx.use_dyn_shared_memory", 0)
        if not self.lockstep:  # The source's shared buffers are yet to be shrunk and merged.
            require_launchable(name, kernel, grid, shape, dynamic)
        if self.blocks is None:
            _require_small(name, kernel, given, grid, shape)
        blocks = _chosen(name, self.blocks, grid)
        if cluster > 1:
            blocks = (np.unique(blocks // cluster)[:, None] * cluster + np.arange(cluster)).ravel()
        device = arch_of(kernel.attrs["target"], device).device
        room = device.resident_blocks(math.prod(shape), static_shared_bytes(kernel) + dynamic)
        return Job(self._program(name, True), given, grid, shape, blocks, cluster, room, dynamic)

    def _launch(self, job: Job, delay: Delay | None = None, known: Signals | None = None) -> Turns:
        program, compiler = job.program, job.program.compiler
        agents = MOST_MBARRIERS if compiler.has_mbarriers else 0
        launch = Launch(job.grid, job.shape, job.blocks, compiler.sites, self.lockstep, job.cluster, agents)
        launch.time = self._time
        launch.dynamic_bytes = job.dynamic_bytes
        pointers = [job.given[program.func.params[i]] for i in program.written]
        launch.written = {at.memory for at in pointers if isinstance(at, Pointer)}
        launch.written |= {memory.tensor_map.start.memory for memory in launch.written if memory.tensor_map}
        if program.is_kernel:  # The last ordinary launch waited for all before it.
            launch.in_flight = self._in_flight if _DEPENDENT in program.func.attrs[_LAUNCH] else []
            used = {at.memory for at in job.given.values() if isinstance(at, Pointer)}
            own = (
                MemoryUse(compiler.name, memory, memory in launch.written) for memory in used | launch.written
            )
            self._in_flight = [*launch.in_flight, *own]
        gated = known.statements if delay and known else ()
        turns = Turns(launch, program, program.variables(job.given), job.room, delay, gated)
        try:
            turns.run()
        except SimulationError as error:
            if isinstance(error, RaceError) or not launch.undefined:
                raise
        if launch.undefined:
            raise launch.undefined
        self._time = launch.time
        for memory in launch.written:
            memory.watcher = None  # The end of a kernel orders everything.
            if len(job.blocks) < math.prod(job.grid) and memory.taint is not None:
                memory.taint[memory.taint == NEVER_WRITTEN] = 0  # The other blocks may have written it.
        return turns


def _dimensions(extents: dict[str, int], tag: str) -> Dim3:
    x, y, z = (extents.get(f"{tag}.{axis}") or 1 for axis in "xyz")  # TVM launches 1 for an extent of 0.
    return x, y, z


def _require_small(
    name: str, kernel: tirx.PrimFunc, given: dict[ir.Var, Any], grid: Dim3, shape: Dim3
) -> None:
    scalars = {var: value.data[0, 0] for var, value in given.items() if not isinstance(value, Pointer)}
    numbers = {var: int(value) for var, value in scalars.items() if value.dtype.kind == "i"}
    threads = math.prod(grid) * math.prod(shape)
    statements = threads * statements_a_thread(kernel, numbers)
    if threads > MAX_THREADS or statements > MAX_STATEMENTS:
        raise TooLarge(
            f"{name} is too large to simulate whole: {threads:,} threads would run {statements:,} "
            f"statements, and the limits are {MAX_THREADS:,} and {MAX_STATEMENTS:,}. Run chosen blocks of "
            f'its {grid} grid: ma.simulate(..., blocks="corners") takes the first, the last and the ragged '
            "ones, and blocks=[0, -1] those that you list."
        )


def _chosen(name: str, blocks: Blocks, grid: Dim3) -> Any:
    count = math.prod(grid)
    if blocks is None:
        return np.arange(count)
    if isinstance(blocks, str) and blocks == "corners":
        blocks = list(itertools.product((0, -1), repeat=3))
    listed = isinstance(blocks, Sequence | np.ndarray) and not isinstance(blocks, str)
    if not listed or not len(blocks):
        raise MemaccessError(
            f'blocks must be "corners" or a list such as [0, -1, (3, 2)], and is {blocks!r}.'
        )
    return np.unique([_flat_index(name, block, grid) for block in blocks])


def _flat_index(name: str, block: Any, grid: Dim3) -> int:
    index, extents = (list(block), grid) if np.ndim(block) == 1 else ([block], (math.prod(grid),))
    pairs = list(zip(index, extents, strict=False))
    if len(index) > 3 or not all(isinstance(i, int | np.integer) and -n <= i < n for i, n in pairs):
        raise MemaccessError(f"{name} has no block {block!r}: its grid is {grid}.")
    return sum(int(i) % n * math.prod(extents[:axis]) for axis, (i, n) in enumerate(pairs))
