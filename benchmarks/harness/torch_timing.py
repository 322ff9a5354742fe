"""What the benchmarks of `torch.compile` share. They leave PyTorch's settings as its users find them."""

import collections
import time
import warnings

import torch
from torch.utils._pytree import tree_leaves

from .isolation import cpu_seconds, run_all

OURS, INDUCTOR = "memaccess", "inductor"


def backend_named(name):
    if name == INDUCTOR:
        return name
    from tvm_memaccess.torch_backend.backend import backend  # A clone need not be installed.

    return backend


def measure_each_build(measure, names, options):
    """What `measure(name, build, kernels)` returns in a process of its own, by name and then by build."""
    jobs = [(name, build, options.kernels or 0) for name in names for build in options.builds]
    results = {name: {} for name in names}
    for (name, build, _), row in run_all(measure, jobs, options):
        results[name][build] = row
    return results


def first_call(run):
    """Its result, the CPU seconds that it took, and our warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start = cpu_seconds()
        result = run()
        torch.cuda.synchronize()
    warned = [str(each.message) for each in caught if each.category.__name__ == "MemaccessWarning"]
    return result, cpu_seconds() - start, warned


def micros(run):
    """By the wall clock, the best of five rounds of about 8 ms, or of two for a long call."""

    def clock(calls):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    once = clock(1)
    return min(clock(max(1, min(200, int(8000 / once)))) for _ in range(5 if once < 5e4 else 2))


def tensors_of(results):
    return [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.numel()]


def distance(got, wanted):
    """The largest relative error of any tensor, by its norm."""
    errors = []
    for pair in zip(tensors_of(got), tensors_of(wanted), strict=True):
        ours, theirs = (x.float().nan_to_num(1e9, 1e9, -1e9) for x in pair)
        errors.append(((ours - theirs).norm() / theirs.norm().clamp_min(1e-30)).item())
    return max(errors)


def _kernels_of(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    events = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sorted(events, key=lambda event: event.time_range.end)


def start_the_profiler():
    """Its first use takes seconds, for which other jobs need not be paused."""
    _kernels_of(lambda: torch.ones(1, device="cuda"))


def kernel_times(run):
    """By its name, how often each kernel runs, and the microseconds by which it delays the end.

    A kernel that is launched dependently starts early, so its time counts from the end of the one before it.
    """
    times = collections.defaultdict(lambda: [0, 0.0])
    end = 0
    for event in _kernels_of(run):
        times[event.name][0] += 1
        times[event.name][1] += event.time_range.end - max(event.time_range.start, end)
        end = event.time_range.end
    return dict(times)


def slowest_kernels(run, count):
    times = {f"{name[:90]} x{calls}": round(micros) for name, (calls, micros) in kernel_times(run).items()}
    return collections.Counter(times).most_common(count)
