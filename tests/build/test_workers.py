"""A large module is built in several processes, to the same result."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tvm

import tvm_memaccess as ma
from tests.support.compiled import TARGET
from tests.support.hopper import HOPPER, draws, graph_of
from tvm_memaccess.build import driver
from tvm_memaccess.build.kernel import Goal
from tvm_memaccess.build.workers import each_of
from tvm_memaccess.core.errors import warn
from tvm_memaccess.passes import order

JOBS = "TVM_MEMACCESS_JOBS"


def model():
    def layers(x, w):
        x, op = tvm.relax.op.linear(x, w), tvm.relax.op
        return tuple(op.nn.softmax(op.sum(op.reshape(x, (1 << n, 2048 >> n)), 0)) for n in range(4))

    return graph_of(layers, draws("float16", (64, 64), (32, 64)))


def processes(work=lambda _: os.getpid()):
    """The process that gave each of 8 results."""
    return [result for _, result in sorted(each_of(work, list(range(8)), may_fork=True))]


def test_the_cuda_is_the_same(monkeypatch):
    sources, forks, fork = [], [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(os.environ[JOBS]) or fork())
    for jobs in "12":
        monkeypatch.setenv(JOBS, jobs)
        sources.append(driver.cuda_source(ma.compile(model(), HOPPER)))
    assert forks == ["2", "2"] and sources[0] == sources[1]


@pytest.mark.gpu
def test_workers_assemble_after_the_caller_has_used_the_gpu(monkeypatch):
    def sums(x):
        return tuple(tvm.relax.op.sum(tvm.relax.op.reshape(x, (2 << n, 512 >> n)), 1) for n in range(8))

    (x,) = draws("float32", (1024,))
    tvm.runtime.tensor(x, tvm.cuda())
    monkeypatch.setenv(JOBS, "2")
    wanted = tuple(x.reshape(2 << n, -1).sum(1) for n in range(8))
    ma.check(graph_of(sums, [x]), TARGET, x, reference=lambda _: wanted)


def test_other_processes_do_the_work(monkeypatch):
    monkeypatch.setenv(JOBS, "2")
    assert len(found := processes()) == 8 and os.getpid() not in found


def test_the_caller_does_again_only_what_a_worker_failed(monkeypatch):
    def work(task, caller=os.getpid()):  # noqa: B008
        return os.getpid() // (task != 3 or os.getpid() == caller)

    monkeypatch.setenv(JOBS, "2")
    assert [task for task, process in enumerate(processes(work)) if process == os.getpid()] == [3]


def test_the_caller_finishes_if_a_worker_dies(monkeypatch):
    def work(task, caller=os.getpid()):  # noqa: B008
        return caller if os.getpid() == caller else os._exit(1)

    monkeypatch.setenv(JOBS, "2")
    assert processes(work) == [os.getpid()] * 8


def test_a_workers_warning_reaches_the_caller(monkeypatch):
    def choose_hints(func, context):
        warn(f"{context.name} in {os.getpid()}")
        return func

    monkeypatch.setenv(JOBS, "2")
    monkeypatch.setattr(order, "choose_hints", choose_hints)
    with pytest.warns(ma.MemaccessWarning) as warned:
        builts = driver.build(model(), Goal(HOPPER))[1]
    assert len(warned) == len(builts) and not any(str(w.message).endswith(f" {os.getpid()}") for w in warned)


@pytest.mark.parametrize("text", ["0", "many"])
def test_a_bad_number_of_cores_is_refused(monkeypatch, text):
    monkeypatch.setenv(JOBS, text)
    with pytest.raises(ma.MemaccessError, match=f"{JOBS}='{text}' must be a number of cores"):
        ma.compile(model(), TARGET)


def test_workers_end_with_their_parent():
    program = """
import os, time
from tests.build.test_workers import processes
processes(lambda _: os.write(1, b"%d\\n" % os.getpid()) and time.sleep(600))
"""
    how = {"env": os.environ | {JOBS: "2"}, "cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **how) as parent:
        workers = {int(parent.stdout.readline()) for _ in range(2)}
        parent.kill()
        assert len(workers) == 2
        assert parent.communicate(timeout=30)[0] == b""  # The pipe ends only with its last writer.
