"""`ma.benchmark`."""

from __future__ import annotations

import contextlib
import math
import statistics
from dataclasses import dataclass
from typing import Any, Literal

from .. import driver
from ..errors import MemaccessError
from ..options import Options
from . import gpu, timer
from .arrays import private_copies
from .program import Program


@dataclass(frozen=True)
class Measurement:
    """
    Attributes:
        micros: The median time of one call, in microseconds.
        spread: The slowest round less the fastest, as a fraction of the median.
        gb_per_s: The size of all arguments and results, over the median time.
    """

    micros: float
    spread: float
    gb_per_s: float

    def __str__(self) -> str:
        return f"{self.micros:.1f} µs (spread {self.spread:.1%}), {self.gb_per_s:.0f} GB/s"


@dataclass(frozen=True)
class Benchmark:
    """`stock` is None if stock TVM cannot compile the module."""

    device: str
    l2: str
    ours: Measurement
    stock: Measurement | None
    copy_gb_per_s: float

    @property
    def speedup(self) -> float | None:
        return self.stock.micros / self.ours.micros if self.stock else None

    def __str__(self) -> str:
        ratio = f", {self.speedup:.2f} times as fast" if self.speedup else ""
        return (
            f"{self.device}, {self.l2} L2; a copy runs at {self.copy_gb_per_s:.0f} GB/s\n"
            f"stock TVM  {self.stock or 'cannot compile it'}\n"
            f"memaccess  {self.ours}{ratio}"
        )


def benchmark(
    mod: Any,
    target: Any,
    *args: Any,
    l2: Literal["warm", "cold"] = "warm",
    rounds: int = 9,
    pause: float = 0,
    options: Options | None = None,
) -> Benchmark:
    """Time what `ma.compile` builds, in turn with stock TVM on your schedule without hints, or dlight's.

    It does not look at results; `ma.check` does. The caller's arrays are not modified.

    Args:
        args: The leading arguments: numbers, and CuPy, NumPy, torch or TVM arrays. The buffers after
            them are allocated.
        l2: "warm" times calls back to back. "cold" empties L2 before each.
        rounds: How many samples of each to take.
        pause: Seconds to idle before each sample. Tensor-core kernels need about 0.15 for steady clocks.
    """
    if l2 not in ("warm", "cold") or type(rounds) is not int or rounds < 1 or pause < 0:
        raise MemaccessError(
            'ma.benchmark takes l2="warm" or "cold", rounds of at least 1 and a pause of at least 0.'
        )
    cupy = gpu.require_cupy("ma.benchmark")
    programs = [Program(mod, driver.compile(mod, target, options=options))]
    with contextlib.suppress(RuntimeError, MemaccessError):
        programs.append(Program(mod, driver.compile_baseline(mod, target)))
    given = private_copies(cupy, args)
    for param, shape in programs[0].missing(given):
        if shape is None:
            raise MemaccessError(
                f"The shape of {param.name} does not follow from the arguments given. Pass it too."
            )
        given.append(cupy.zeros(shape, str(param.dtype)))
    launches = [program.bind(given) for program in programs]
    size = sum({id(arg): getattr(arg, "nbytes", 0) for arg in given}.values()) + _bytes_in(launches[0]())

    def measurement(samples: list[float]) -> Measurement:
        median = statistics.median(samples)
        return Measurement(median, (max(samples) - min(samples)) / median, size / median / 1e3)

    ours, *stock = map(measurement, timer.sample(launches, rounds, l2 == "cold", pause))
    return Benchmark(gpu.device_name(), l2, ours, stock[0] if stock else None, timer.copy_speed())


def _bytes_in(result: Any) -> int:
    if hasattr(result, "__dlpack__"):
        return int(math.prod(result.shape) * result.dtype.itemsize)
    return sum(map(_bytes_in, result)) if hasattr(result, "__len__") else 0
