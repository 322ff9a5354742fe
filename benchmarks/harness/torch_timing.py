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


def slowest_kernels(run, count):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    events = (event for event in profiler.key_averages() if event.device_time_total)
    return collections.Counter(
        {f"{e.key[:90]} x{e.count}": round(e.device_time_total) for e in events}
    ).most_common(count)
