"""Times launches with device events."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi

from . import gpu

Launch = Callable[[], Any]

_WARM_UP = 3
_SAMPLE_MICROS = 2000
_MAX_LAUNCHES = 200
_GRAPH_BELOW_MICROS = 20  # Shorter kernels would otherwise measure the host.
_COLD_LAUNCHES = 5
_COPY_BYTES = 512 << 20


def sample(
    launches: Sequence[Launch],
    rounds: int,
    cold: bool = False,
    pause: float = 0,
    graph: bool = False,
    stream: Any = None,
) -> list[list[float]]:
    """Times each launch `rounds` times, in microseconds. They take turns, so that drift hits all alike.

    With `graph`, even a long launch is replayed from a CUDA graph, since it may be a chain of short kernels.
    """
    import cupy

    cupy.cuda.Device().synchronize()
    stream = stream or cupy.cuda.Stream(non_blocking=True)
    with stream, tvm_ffi.use_raw_stream(gpu.current(), stream.ptr):
        samplers = [_cold(launch, stream) if cold else _warm(launch, stream, graph) for launch in launches]
        samples: list[list[float]] = [[] for _ in launches]
        for turn in range(rounds):
            for i in range(len(launches))[:: -1 if turn % 2 else 1]:
                time.sleep(pause)
                samples[i].append(samplers[i]())
    return samples


def _micros(work: Launch, stream: Any, before: Launch) -> float:
    """The device time of `work`. `before` keeps the GPU busy while the host queues it."""
    import cupy

    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    before()
    start.record(stream)
    work()
    end.record(stream)
    end.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end)) * 1000


def _repeated(launch: Launch, count: int) -> Launch:
    return lambda: [launch() for _ in range(count)]


def _estimate(launch: Launch, stream: Any) -> float:
    return _micros(_repeated(launch, _WARM_UP), stream, before=_repeated(launch, _WARM_UP)) / _WARM_UP


def _captured(work: Launch, stream: Any) -> Launch:
    stream.begin_capture()
    try:
        work()
    finally:
        graph = stream.end_capture()
    return functools.partial(graph.launch, stream)


def _warm(launch: Launch, stream: Any, graph: bool) -> Callable[[], float]:
    estimate = _estimate(launch, stream)
    count = int(min(max(_SAMPLE_MICROS / estimate, _WARM_UP), _MAX_LAUNCHES))
    batch = _repeated(launch, count)
    if graph or estimate < _GRAPH_BELOW_MICROS:
        launch = batch = _captured(batch, stream)
    return lambda: _micros(batch, stream, before=launch) / count


def _cold(launch: Launch, stream: Any) -> Callable[[], float]:
    """Times a launch after reading other data, which empties L2 and leaves no dirty lines to write back."""
    import cupy

    other = cupy.ones(cupy.cuda.Device().attributes["L2CacheSize"], "float32")
    if _estimate(launch, stream) < _GRAPH_BELOW_MICROS:
        launch = _captured(launch, stream)
    return lambda: statistics.median(_micros(launch, stream, other.sum) for _ in range(_COLD_LAUNCHES))


def copy_speed() -> float:
    """GB/s of a large copy on the current GPU, counting bytes read and bytes written."""
    return _copy_speed(gpu.current().index)


@functools.cache
def _copy_speed(_: int) -> float:
    import cupy

    size = min(_COPY_BYTES, cupy.cuda.Device().mem_info[0] // 4) // 4
    source, to = cupy.random.random(size, "float32"), cupy.empty(size, "float32")
    (samples,) = sample([lambda: to.data.copy_from_device_async(source.data, source.nbytes)], rounds=5)
    return float(2 * source.nbytes / statistics.median(samples) / 1e3)
