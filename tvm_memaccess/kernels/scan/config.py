"""How threads divide a scan. These are heuristics: they never decide whether code is right."""

import math
from dataclasses import dataclass, replace

from tvm import ir, tirx

from ...compute.computation import Computation, expressions_of, may_be_at_most, power_of_two, size_of
from ...compute.plans import Cost, cost_of
from ...compute.traffic import traffic_of
from ...core.arch import WARP_SIZE
from ...ir.nodes import constant, loads_in
from .match import Scan

_THREADS = 256
_THREAD_BYTES, _LINE_BYTES = 32, 128
_MOST_RUN, _MOST_ROWS = 16, 4  # in a thread: adjacent terms, and interleaved rows
_BLOCKS_PER_SM = 8
_SMS_PER_BLOCK = 16  # assumed for a symbolic number of rows, where splitting them is weighed
_LEAST_STEPS = 16  # of a row that is split. Fewer take less time than another launch.
_UNKNOWN = 1 << 20  # stands for a symbolic size


@dataclass(frozen=True)
class ScanConfig:
    """In each step, a row's `threads` take `run` adjacent terms each, of `rows` adjacent rows.

    Attributes:
        groups: How many such sets of threads a block has.
        parts: How many blocks share a row. If there are several, an earlier kernel sums each part.
    """

    run: int
    rows: int
    threads: int
    groups: int
    parts: int = 1


def choose_configs(computation: Computation, scan: Scan) -> list[tuple[ir.Expr | bool, ScanConfig]]:
    """Each config with the condition on the sizes under which it runs. The last one's is True."""
    sizes = [size_of(axes, computation.index) for axes in (scan.total.axes, scan.total.reduced)]
    count, length = map(constant, sizes)
    sm_count = computation.arch.device.sm_count
    whole = _whole(computation, scan, count or _UNKNOWN, length or _UNKNOWN)
    split = whole
    if not scan.is_interleaved and whole.threads > _THREADS:  # Small blocks overlap each other's waits.
        split = replace(whole, threads=_THREADS)
    rows = split.groups * split.rows
    step = split.threads * split.run
    blocks = -(-count // rows) if count else max(sm_count // _SMS_PER_BLOCK, 1)
    parts = min(_BLOCKS_PER_SM * sm_count // blocks, (length or _UNKNOWN) // step // 2)
    parts = computation.choice.parts or (parts if 2 * blocks <= sm_count else 1)
    few = sm_count // 4 * rows
    long = _LEAST_STEPS * step
    if parts < 2 or (length or long) < long or (not count and not may_be_at_most(sizes[0], few)):
        return [(True, whole)]
    split = replace(split, parts=parts)
    tests = [] if count else [sizes[0] <= few]
    if not length:
        tests.append(sizes[1] >= long)
    return [(tirx.all(*tests), split), (True, whole)] if tests else [(True, split)]


def _whole(computation: Computation, scan: Scan, count: int, length: int) -> ScanConfig:
    buffers = [load.source for load in loads_in([scan.total.value, *(f.target for f in scan.outputs)])]
    size = max(buffer.dtype.itemsize for buffer in buffers)
    most = computation.arch.power_of_two_threads
    block = max(min(_THREADS, most), WARP_SIZE)
    sm_count = computation.arch.device.sm_count
    if not scan.is_interleaved:
        run = min(_THREAD_BYTES // size, _MOST_RUN, power_of_two(length))
        threads = min(power_of_two(-(-length // run)), block // 2 if length == _UNKNOWN else block)
        if threads == block and count < 2 * sm_count:
            block = threads = min(power_of_two(-(-length // run)), most)
        return ScanConfig(run, 1, threads, block // threads)
    width = constant(list(scan.total.axes.values())[-1])
    rows = math.gcd(min(map(computation.widest, buffers)), width or 1, _MOST_ROWS)
    run = min(_MOST_RUN // 2 if rows > 1 else _MOST_RUN, power_of_two(length))
    groups = min(_LINE_BYTES // (rows * size), WARP_SIZE, power_of_two(count // rows))
    if count // rows < 4 * sm_count * groups:
        block = min(2 * block, most)
    threads = min(block // groups, power_of_two(-(-length // run)))
    while threads > 1 and count // rows * threads >= 2 * sm_count * computation.arch.device.threads_per_sm:
        threads //= 2
    return ScanConfig(run, rows, threads, block // threads)


def costs_of(computation: Computation, scan: Scan, config: ScanConfig) -> tuple[Cost, ...]:
    """One for each kernel."""
    total = scan.total
    order = total.reduced | total.axes if scan.is_interleaved else total.axes | total.reduced
    vector = config.rows if scan.is_interleaved else config.run
    traffic = traffic_of(computation, [total.value, *expressions_of(scan.outputs)], order, vector)
    blocks = -(-computation.count(total.axes) // (config.groups * config.rows)) * config.parts
    steps = math.ceil(computation.count(total.reduced) / (config.parts * config.threads * config.run))
    cost = cost_of(traffic, computation.arch.device, blocks, config.threads * config.groups, steps)
    return (cost,) if config.parts == 1 else (Cost(memory=cost.memory / 2), cost)
