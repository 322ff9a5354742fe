"""Builds many kernels side by side, and then times them one after another on an otherwise idle machine."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def _start(barrier, lock):
    global together, on_the_gpu
    together, on_the_gpu = barrier, lock
    os.environ.setdefault("TVM_MEMACCESS_JOBS", str(max(os.cpu_count() // barrier.parties, 1)))


def _tried(step, name, *args):
    """One failure does not cost the others' results."""
    try:
        return step(name, *args)
    except Exception as error:
        return f"{name} fails: {' '.join(str(error).split())[-300:]}"


def _work(build, measure, names):
    import cupy

    builds = [_tried(build, name) for name in names]
    cupy.cuda.Device().synchronize()
    together.wait()
    with on_the_gpu:
        return [
            x if isinstance(x, str) else _tried(measure, name, x)
            for name, x in zip(names, builds, strict=True)
        ]


def measured(build, measure, names, jobs=None):
    """`measure(name, build(name))` for each name that works, in order, and a message for each that fails."""
    jobs, spawn = max(min(jobs or os.cpu_count(), len(names)), 1), multiprocessing.get_context("spawn")
    shares = [names[i::jobs] for i in range(jobs)]
    with ProcessPoolExecutor(jobs, spawn, _start, (spawn.Barrier(jobs), spawn.Lock())) as pool:
        each = zip(shares, pool.map(_work, [build] * jobs, [measure] * jobs, shares), strict=True)
        results = {name: result for share, own in each for name, result in zip(share, own, strict=True)}
    return [[results[name] for name in names if isinstance(results[name], kind)] for kind in (dict, str)]
