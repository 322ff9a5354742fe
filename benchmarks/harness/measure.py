"""Builds whose results are checked, and ways to time them in turn."""

import collections
import functools
import re
import statistics
import sys
import time
from dataclasses import dataclass

import tvm
import tvm_ffi

from tvm_memaccess.build import driver
from tvm_memaccess.build.stock import compile_baseline
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu, timer
from tvm_memaccess.runtime.check import compare
from tvm_memaccess.runtime.program import Program


@dataclass(frozen=True)
class Time:
    micros: float
    spread: float

    @classmethod
    def of(cls, samples):
        median = statistics.median(samples)
        return cls(median, (max(samples) - min(samples)) / median)

    def is_slower_than(self, other):
        return self.micros > other.micros * (1 + max(0.03, self.spread, other.spread))


@functools.cache
def target():
    if reason := gpu.why_no_gpu():
        sys.exit(f"The benchmarks need a GPU, and {reason}.")
    return cuda_target({"sm_90": "sm_90a"}.get(arch := gpu.architecture(), arch))


def plain_target():
    """`target()`, but with sm_90 in place of sm_90a."""
    return cuda_target(gpu.architecture())


def built(mod, inputs, wanted, tolerance=None, stock=False, options=None, of=None):
    """A launch of our build or of stock TVM's, once it has given `wanted`. `of` is another target."""
    import cupy

    of = of or target()
    executable = compile_baseline(mod, of) if stock else driver.compile(mod, of, options=options)
    program = Program(mod, executable)
    outputs = [cupy.full(wanted.shape, 91, str(param.dtype)) for param, _ in program.missing(inputs)]
    launch = program.bind([*inputs, *outputs])
    result = launch()
    compare(cupy, "the result", outputs[0] if outputs else cupy.from_dlpack(result), wanted, tolerance)
    return launch


def peer(function, inputs, wanted, tolerance=None):
    """The same for a function of CuPy arrays."""
    import cupy

    cupy.cuda.Device().synchronize()  # It may use a stream of its own.
    result = function(*inputs)
    cupy.cuda.Device().synchronize()
    compare(cupy, "a peer's result", cupy.from_dlpack(result), wanted, tolerance)
    return functools.partial(function, *inputs)


def torch_peer(function, inputs, wanted, tolerance=None):
    import cupy
    import torch

    def on_our_stream(*tensors):
        with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
            return function(*tensors)

    return peer(on_our_stream, [torch.from_dlpack(array) for array in inputs], wanted, tolerance)


def timed(launches, rounds=9, **how):
    """The time of each, by name."""
    import cupy

    samples = timer.sample(list(launches.values()), rounds, **how)
    cupy.get_default_memory_pool().free_all_blocks()
    return dict(zip(launches, map(Time.of, samples), strict=True))


def wall_times(runs, rounds=7, calls=5):
    """The time of each by the wall clock, with the host's part, after one round that warms up."""
    samples = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            for _ in range(calls):
                run()
            tvm.cuda().sync()
            samples[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: Time.of(own[1:]) for name, own in samples.items()}


def torch_timed(functions, rounds=5, calls=10, **how):
    """`timed` for functions that launch on torch's current stream, each in a CUDA graph."""
    import cupy
    import torch

    def replay(graph):
        with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
            graph.replay()

    launches = {name: functools.partial(replay, torch_graph(run, calls)) for name, run in functions.items()}
    times = timed(launches, rounds, **how)
    return {name: Time(each.micros / calls, each.spread) for name, each in times.items()}


def on_torchs_stream(function):
    """For a function that launches through TVM."""
    import torch

    def run(*_):
        with tvm_ffi.use_raw_stream(gpu.current(), torch.cuda.current_stream().cuda_stream):
            return function()

    return run


def torch_graph(function, calls=1):
    """Captured by torch, whose allocator then keeps the graph's memory."""
    import torch

    for _ in range(2):  # TVM's virtual machine keeps its last result, so its pool needs room for two.
        function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(calls):
            function()
    return graph


class Replayed:
    """A step in a CUDA graph. It keeps the step, whose memory the graph uses, and returns its result."""

    def __init__(self, step):
        self.step = step
        self.graph = torch_graph(self._run)

    def _run(self):
        self.result = None  # Nothing can be allocated during the capture, so it takes the warm-up's memory.
        self.result = self.step()

    def __call__(self):
        self.graph.replay()
        return self.result


def kernel_times(run):
    """Microseconds in the kernels of each function."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        tvm.cuda().sync()
    totals = collections.Counter()
    for event in profiler.key_averages():
        totals[re.sub(r"_kernel(_\d+)?$", "", event.key)] += event.device_time_total
    return +totals
