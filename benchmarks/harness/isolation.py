"""Runs jobs side by side, each in a process of its own with one core and empty caches.

A crash or a hang then costs one job. While one is timed, the others are paused.
"""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .tables import record

# A folder with a file for each running job, named by its process id. Runs that share it pause each other.
FOLDER = "BENCHMARK_RUN"


def _signal_the_others(number):
    for file in Path(os.environ[FOLDER]).glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError):
            if int(file.name) != os.getpid():
                os.kill(int(file.name), number)


@contextlib.contextmanager
def _locked():
    with open(f"{os.environ[FOLDER]}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            _signal_the_others(signal.SIGCONT)


@contextlib.contextmanager
def alone():
    with _locked():
        _signal_the_others(signal.SIGSTOP)
        time.sleep(0.05)  # Their queued kernels end.
        yield


def cpu_seconds():
    return sum(os.times()[:4])


def _work(pipe, function, job):
    folder = tempfile.mkdtemp()
    caches = "TVM_MEMACCESS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
    os.environ |= {name: f"{folder}/{name}" for name in caches}
    try:
        pipe.send(function(*job))
    except BaseException as error:
        pipe.send({"failed": f"{type(error).__name__}: {str(error).strip()[:300]}"})
    os._exit(0)


def _isolated(function, job, seconds):
    if seconds <= 0:
        return {"failed": "not started"}
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_work, args=(theirs, function, job))).start()
    theirs.close()
    (running := Path(os.environ[FOLDER], str(process.pid))).touch()
    try:
        return ours.recv() if ours.poll(seconds) else {"failed": "no answer by the deadline"}
    except EOFError:
        return {"failed": "the process died"}
    finally:
        running.unlink()
        process.kill()
        with _locked():  # It may have died while the others were paused.
            pass


def run_all(function, jobs, options):
    """Yields each job with what `function` returned for it, or with {"failed": why}."""
    os.environ.setdefault(FOLDER, tempfile.mkdtemp())
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TVM_MEMACCESS_JOBS": "1", "OMP_NUM_THREADS": "1"}
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])
    end = time.time() + options.deadline

    def one(job):
        row = _isolated(function, job, end - time.time())
        record(options.json, {"job": job, **row})
        return job, row

    with ThreadPoolExecutor(options.jobs or os.cpu_count()) as threads:
        yield from threads.map(one, jobs)
