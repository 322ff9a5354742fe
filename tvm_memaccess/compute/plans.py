"""What a rule would do with a computation, and how long that would take.

Estimates choose between right kernels, and never decide whether one is right. The rates are an H100's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tvm import ir, tirx

from ..core.arch import Device
from ..core.decisions import ESTIMATE
from ..ir.build import sequence
from ..ir.nodes import loads_in, nodes_in
from .computation import Computation
from .traffic import Traffic

CLOCK = 1.755  # cycles in a nanosecond
LAUNCH_NANOS = 1000  # that a dependent launch adds

# What an SM does in a nanosecond. Instructions are counted before the compiler merges any.
_SECTOR_BYTES, _REQUESTS, _INSTRUCTIONS = 65, 2, 300
FMAS, TENSOR_FMAS = 128 * CLOCK, 2048 * CLOCK  # in float32, and of 16-bit factors

_LONGEST = 1 << 60
_TRIP_NANOS = 110  # of a load that the next one waits for, and that other threads do not hide
_RESIDENT_THREADS = 1280  # on an SM, with the registers that a usual kernel takes
_CACHED_SHARE = 0.7  # of L2, which earlier kernels are assumed to have filled with the operands
_EXPOSED = 0.25  # the share of the lesser costs that the largest does not hide


@dataclass(frozen=True)
class Cost:
    """How many nanoseconds each part of the GPU works for one kernel. The parts mostly overlap.

    Attributes:
        start: What it takes beyond a launch, however little work it has.
    """

    memory: float = 0
    sectors: float = 0
    requests: float = 0
    instructions: float = 0
    latency: float = 0
    products: float = 0
    start: float = 0

    @property
    def nanos(self) -> float:
        parts = self.memory, self.sectors, self.requests, self.instructions, self.latency, self.products
        return LAUNCH_NANOS + self.start + max(parts) + (sum(parts) - max(parts)) * _EXPOSED


@dataclass(frozen=True)
class Plan:
    """The cost of each kernel that a rule would launch. No statement is built until `write` is called."""

    costs: tuple[Cost, ...]
    write: Callable[[], tirx.Stmt]

    @property
    def nanos(self) -> float:
        return sum(cost.nanos for cost in self.costs)


def in_sequence(plans: Iterable[Plan]) -> Plan:
    plans = list(plans)
    costs = tuple(cost for plan in plans for cost in plan.costs)
    return Plan(costs, lambda: sequence(plan.write() for plan in plans))


def allocating(workspace: ir.Var) -> Plan:
    return Plan((), lambda: tirx.AllocBuffer(workspace))


def memory_nanos(size: float, device: Device) -> float:
    """The time to move that many bytes. A small kernel finds some of its own in L2."""
    cached = min(device.l2_bytes * _CACHED_SHARE / max(size, 1), 1) ** 2
    return size * (1 - cached / 2) / device.bandwidth


def cost_of(traffic: Traffic, device: Device, blocks: float, threads: int, trips: float = 1) -> Cost:
    """The cost of a kernel in which each thread waits `trips` times for its loads."""
    sms = min(max(blocks, 1), device.sm_count)
    waves = math.ceil(blocks * threads / (device.sm_count * _RESIDENT_THREADS))
    return Cost(
        memory=memory_nanos(traffic.memory, device),
        sectors=traffic.sectors / (sms * _SECTOR_BYTES),
        requests=traffic.requests / (sms * _REQUESTS),
        instructions=traffic.instructions / (sms * _INSTRUCTIONS),
        latency=waves * trips * _TRIP_NANOS,
    )


def least_nanos(computation: Computation) -> float:
    """What any kernel would need, to move each byte once and to do its multiply-adds at the card's peak."""
    device = computation.arch.device
    moved: dict[ir.Var, float] = defaultdict(float)
    multiplying = 0.0
    for formula in computation.formulas:
        axes = formula.axes | formula.reduced
        loads = loads_in([formula.value, formula.target])
        for load in (load for load in loads if load.source in set(computation.views.values())):
            used = set(nodes_in(load.indices, ir.Var))
            moved[load.source] += computation.count({var: n for var, n in axes.items() if var in used})
        if formula.combine is tirx.Add and len(factors := loads_in(formula.value)) > 1:
            bits = min(max(load.ty.dtype.bits, 8) for load in factors)
            is_narrow = bits < 32 or (bits == 32 and computation.may_use_tf32)
            multiplying += computation.count(axes) / (TENSOR_FMAS * 16 / bits if is_narrow else FMAS)
    size = sum(min(count, computation.usual(x.shape[0])) * x.dtype.itemsize for x, count in moved.items())
    return LAUNCH_NANOS + max(memory_nanos(size, device), multiplying / device.sm_count)


def with_estimate(func: tirx.PrimFunc, nanos: float, least: float) -> tirx.PrimFunc:
    return func.with_attr(ESTIMATE, [round(min(each, _LONGEST)) for each in (nanos, min(least, nanos))])
