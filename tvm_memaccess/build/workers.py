"""Builds side by side, in forked processes.

A fork has the caller's pass context and everything that it has registered with TVM, and needs no imports.
"""

import gc
import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

from ..core.errors import MemaccessError

Result = TypeVar("Result")

_JOBS = "TVM_MEMACCESS_JOBS"
_LEAST_TASKS = 8
_MOST_WORKERS = 16
_work: list[Callable[[int], Any]] = []  # in a worker


def cores() -> int:
    """How many cores a build may use."""
    given = os.environ.get(_JOBS, "").strip() or str(len(os.sched_getaffinity(0)))
    if not given.isdecimal() or not int(given):
        raise MemaccessError(f"{_JOBS}={given!r} must be a number of cores, such as 1 or 8.")
    return int(given)


def each_of(work: Callable[[int], Result], tasks: list[int], may_fork: bool) -> Iterator[tuple[int, Result]]:
    """Yields each task with its result. This process does again a task that a worker fails, and so raises."""
    left = dict.fromkeys(tasks)
    count = min(cores(), len(tasks), _MOST_WORKERS)
    # A daemon, such as a worker of multiprocessing.Pool, may not have children.
    if may_fork and count > 1 and len(tasks) >= _LEAST_TASKS and not multiprocessing.current_process().daemon:
        for task, result in _in_workers(work, tasks, count):
            del left[task]
            yield task, result
    for task in left:
        yield task, work(task)


def _in_workers(work: Callable[[int], Result], tasks: list[int], count: int) -> Iterator[tuple[int, Result]]:
    pool = None
    try:
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which a worker does not use
            futures = {pool.submit(_do, task): task for task in tasks}
        for future in as_completed(futures):
            if future.exception() is None and (result := future.result()) is not None:
                yield futures[future], result
    except (OSError, RuntimeError):  # The system allows no more processes, or a worker has died.
        return
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _start(work: Callable[[int], Any]) -> None:
    gc.freeze()  # The caller's garbage may hold GPU memory, which a fork cannot free.
    _work.append(work)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _do(task: int) -> Any:
    try:
        return _work[0](task)
    except Exception:  # An error that cannot be unpickled would break the pool.
        return None
