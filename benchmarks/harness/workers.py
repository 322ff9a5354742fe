"""Processes that compile side by side, and take turns on the GPU.

A job that raises gives a message in place of its result, so that it does not cost the others theirs.
"""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

_SPAWN = multiprocessing.get_context("spawn")


def _start(lock, barrier=None):
    global _gpu_lock, _all_built
    _gpu_lock = lock
    _all_built = barrier
    if barrier:
        os.environ.setdefault("TVM_MEMACCESS_JOBS", str(max(os.cpu_count() // barrier.parties, 1)))


def gpu_turn():
    """In a worker, the lock to hold while it times kernels."""
    return _gpu_lock


def _tried(step, job, *args):
    try:
        return step(job, *args)
    except Exception as error:
        return f"{job} fails: {' '.join(str(error).split())[-300:]}"


def _rows_and_failures(results):
    return [[result for result in results if isinstance(result, kind)] for kind in (dict, str)]


def _build_then_measure(build, measure, jobs):
    import cupy

    builds = [_tried(build, job) for job in jobs]
    cupy.cuda.Device().synchronize()
    _all_built.wait()
    with gpu_turn():
        return [
            x if isinstance(x, str) else _tried(measure, job, x) for job, x in zip(jobs, builds, strict=True)
        ]


def measured(build, measure, jobs, processes=None):
    """`measure(job, build(job))` for each job, in order, and the failures.

    All are built first, so that they are timed on an otherwise idle machine.
    """
    count = max(min(processes or os.cpu_count(), len(jobs)), 1)
    shares = [jobs[i::count] for i in range(count)]
    results = [None] * len(jobs)
    with ProcessPoolExecutor(count, _SPAWN, _start, (_SPAWN.Lock(), _SPAWN.Barrier(count))) as pool:
        for i, own in enumerate(pool.map(functools.partial(_build_then_measure, build, measure), shares)):
            results[i::count] = own
    return _rows_and_failures(results)


def measured_in_turns(measure, jobs, processes):
    """`measure(job)` for each job, in order, and the failures. It takes `gpu_turn()` once it has compiled."""
    with ProcessPoolExecutor(processes, _SPAWN, _start, (_SPAWN.Lock(),)) as pool:
        return _rows_and_failures(list(pool.map(functools.partial(_tried, measure), jobs)))
