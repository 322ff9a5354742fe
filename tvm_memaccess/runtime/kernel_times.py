"""Each kernel's time, its share of the card's bandwidth and arithmetic, and what limits it."""

import functools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx

from . import gpu, timer
from .work import Work, flops_per_clock, work_of

_SATURATED = 0.5  # of the card's bandwidth or arithmetic
_LAUNCH_MICROS = 5  # A shorter call is mostly its start and its end.
HEADER = "kernel", "calls", "µs", "time", "bandwidth", "arithmetic", "limit"


@dataclass(frozen=True)
class KernelTime:
    """The calls of one PrimFunc in one run of a module.

    Attributes:
        micros: Their total time, in microseconds, when they run without the other kernels.
        bandwidth: The bytes of their arguments a second, over a copy's. Data in L2 can take it above 1.
        arithmetic: The operations in their sums of products a second, over the card's peak for that type.
            None for a kernel that is written with intrinsics, such as fused attention.
        limit: "bandwidth" or "arithmetic" if that share is the larger and at least half. Otherwise "launch"
            for calls under 5 µs, "latency" for longer ones, or "unknown" if `arithmetic` is None.
    """

    name: str
    calls: int
    micros: float
    bandwidth: float
    arithmetic: float | None
    limit: str


class Card(NamedTuple):
    sm: int
    clocks_per_micro: float  # summed over its SMs
    copy_gb_per_s: float


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]


def rated(name: str, works: Sequence[Work], micros: float, card: Card) -> KernelTime:
    bandwidth = sum(work.bytes for work in works) / micros / 1e3 / card.copy_gb_per_s
    arithmetic = None
    if all(work.flops is not None for work in works):
        flops: Counter[int] = sum((work.flops for work in works if work.flops), Counter())
        clocks = sum(count / flops_per_clock(card.sm, bits) for bits, count in flops.items())
        arithmetic = clocks / card.clocks_per_micro / micros
    share, limit = max((bandwidth, "bandwidth"), (arithmetic or 0, "arithmetic"))
    if share < _SATURATED:
        is_short = micros < _LAUNCH_MICROS * len(works)
        limit = "launch" if is_short else "unknown" if arithmetic is None else "latency"
    return KernelTime(name, len(works), micros, bandwidth, arithmetic, limit)


def rows_of(kernels: Sequence[KernelTime]) -> list[list[str]]:
    """The cells under `HEADER`."""
    total = sum(kernel.micros for kernel in kernels)

    def row(kernel: KernelTime) -> list[str]:
        shares = kernel.micros / total, kernel.bandwidth, kernel.arithmetic
        cells = ("?" if share is None else f"{share:.0%}" for share in shares)
        return [kernel.name, str(kernel.calls), f"{kernel.micros:.1f}", *cells, kernel.limit]

    return list(map(row, kernels))


def table_of(kernels: Sequence[KernelTime]) -> list[str]:
    """The kernels' times as lines of a table. Names come last, since fused functions have long ones."""
    rows = [list(HEADER), *rows_of(kernels)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([*map(str.rjust, figures, widths[1:]), limit.ljust(widths[-1]), name])
        for name, *figures, limit in rows
    ]


def calls_in_a_run(
    executable: Any, device: tvm.runtime.Device, entry: str, args: Sequence[Any], names: Collection[str]
) -> dict[str, list[Call]]:
    """Runs a Relax function, and keeps each call of the named PrimFuncs so that it can be made again.

    Relax reuses a tensor's memory, so indices are copied: later data would be out of range.
    """
    calls: dict[str, list[Call]] = defaultdict(list)

    def kept(arg: Any) -> Any:
        if not isinstance(arg, tvm_ffi.Tensor) or str(arg.dtype) not in ("int32", "int64"):
            return arg
        return tvm.runtime.from_dlpack(arg).copyto(arg.device)

    def watch(function: Any, name: str, is_before: bool, _: Any, *given: Any) -> int:
        if is_before and name in names:
            calls[str(name)].append(Call(function, list(map(kept, given))))
        return int(relax.VMInstrumentReturnKind.NO_OP)

    machine = relax.VirtualMachine(executable, device)
    machine.set_instrument(watch)
    machine[entry](*args)
    return calls


def timed(
    functions: dict[str, tirx.PrimFunc], calls: dict[str, list[Call]], rounds: int, cold: bool
) -> tuple[KernelTime, ...]:
    """Times each function, slowest first. All its calls run in turn, so each reads its own weights."""
    device = gpu.current()
    clocks = device.multi_processor_count * device.max_clock_rate / 1e3
    card = Card(int(gpu.architecture().removeprefix("sm_")), clocks, timer.copy_speed())
    launches = [functools.partial(_replay, each) for each in calls.values()]
    medians = map(statistics.median, timer.sample(launches, rounds, cold, graph=True))
    found = (
        rated(name, [work_of(functions[name], call.args) for call in each], max(micros, 1e-3), card)
        for (name, each), micros in zip(calls.items(), medians, strict=True)
    )
    return tuple(sorted(found, key=lambda kernel: -kernel.micros))


def _replay(calls: Sequence[Call]) -> None:
    for function, args in calls:
        function(*args)
