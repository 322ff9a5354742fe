"""`ma.benchmark`: times a module beside stock TVM's build of it."""

import contextlib
import math
import statistics
from dataclasses import dataclass
from typing import Any, Literal

from ..build import driver
from ..build.stock import compile_baseline
from ..core.arch import as_target
from ..core.errors import MemaccessError
from ..core.options import Options, as_module
from ..graph import automatic
from ..ir.nodes import prim_funcs
from . import gpu, kernel_times, timer
from .arrays import arrays_in, private_copies
from .kernel_times import Call, KernelTime
from .program import Program, with_entry


@dataclass(frozen=True)
class Measurement:
    """The timing of one build.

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
    """What `ma.benchmark` returns.

    Attributes:
        stock: None if stock TVM cannot compile the module.
        kernels: If they were asked for, each PrimFunc's figures in our build, with the slowest first.
    """

    device: str
    l2: str
    ours: Measurement
    stock: Measurement | None
    copy_gb_per_s: float
    kernels: tuple[KernelTime, ...] = ()

    @property
    def speedup(self) -> float | None:
        return self.stock.micros / self.ours.micros if self.stock else None

    def __str__(self) -> str:
        ratio = f", {self.speedup:.2f} times as fast" if self.speedup else ""
        table = ["", "", *kernel_times.table_of(self.kernels)] if self.kernels else []
        return (
            f"{self.device}, {self.l2} L2; a copy runs at {self.copy_gb_per_s:.0f} GB/s\n"
            f"stock TVM  {self.stock or 'cannot compile it'}\n"
            f"memaccess  {self.ours}{ratio}"
        ) + "\n".join(table)


def benchmark(
    mod: Any,
    target: Any,
    *args: Any,
    function: str | None = None,
    l2: Literal["warm", "cold"] = "warm",
    rounds: int = 9,
    pause: float = 0,
    kernels: bool = False,
    options: Options | None = None,
) -> Benchmark:
    """Time what `ma.compile` builds, in turn with stock TVM on your schedule without hints, or dlight's.

    It does not look at results; `ma.check` does. The caller's arrays are not modified.

    Args:
        args: The leading arguments, as `ma.check` takes them. The buffers after them are allocated.
        function: The one to run. By default `main`, or the module's only public function.
        l2: "warm" times calls back to back. "cold" empties L2 before each.
        rounds: How many samples of each to take.
        pause: Seconds to idle before each sample. Tensor-core kernels need about 0.15 for steady clocks.
        kernels: Also time each kernel, and say what limits it.
    """
    if l2 not in ("warm", "cold") or type(rounds) is not int or rounds < 1 or pause < 0:
        raise MemaccessError(
            'ma.benchmark takes l2="warm" or "cold", rounds of at least 1 and a pause of at least 0.'
        )
    mod = with_entry(mod, function)
    target = as_target(target)
    with gpu.holding(args, "ma.benchmark"):
        executable = driver.compile_for(mod, target, options, gpu.instead_of(target))
        programs = [Program(mod, executable)]
        with contextlib.suppress(RuntimeError, ValueError, MemaccessError):
            programs.append(Program(mod, compile_baseline(mod, target, gpu.instead_of(target))))
        xp = programs[0].arrays_for(args, gpu.require_cupy("ma.benchmark"))
        given = programs[0].completed(xp, private_copies(xp, args))
        launches = [program.bind(given) for program in programs]
        size = sum(array.nbytes for array in arrays_in(given)) + _bytes_in(launches[0]())
        ours, *stock = (_measured(each, size) for each in timer.sample(launches, rounds, l2 == "cold", pause))
        table: tuple[KernelTime, ...] = ()
        if kernels:
            program = programs[0]
            tensors = launches[0].args
            if program.returns:
                functions = dict(prim_funcs(automatic.fused(as_module(mod, options), target)))
                calls = kernel_times.calls_in_a_run(
                    executable, gpu.current(), program.name, tensors, functions
                )
            else:
                functions = {program.name: program.func}
                calls = {program.name: [Call(launches[0].func, tensors)]}
            table = kernel_times.timed(functions, calls, rounds, l2 == "cold")
        return Benchmark(gpu.device_name(), l2, ours, stock[0] if stock else None, timer.copy_speed(), table)


def _measured(samples: list[float], size: int) -> Measurement:
    median = statistics.median(samples)
    return Measurement(median, (max(samples) - min(samples)) / median, size / median / 1e3)


def _bytes_in(result: Any) -> int:
    if hasattr(result, "__dlpack__"):
        return int(math.prod(result.shape) * result.dtype.itemsize)
    return sum(map(_bytes_in, result)) if hasattr(result, "__len__") else 0
