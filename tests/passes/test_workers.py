"""A large module is lowered in several processes, to the same result."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import tvm
from tvm import tirx

import tvm_memaccess as ma
from tests.support.compiled import TARGET
from tests.support.hopper import HOPPER, draws, graph_of
from tvm_memaccess.build import driver
from tvm_memaccess.core.errors import warn
from tvm_memaccess.passes.workers import lowered_side_by_side

JOBS = "TVM_MEMACCESS_JOBS"


def model():
    def layers(x, w):
        x, op = tvm.relax.op.linear(x, w), tvm.relax.op
        return tuple(op.nn.softmax(op.sum(op.reshape(x, (1 << n, 2048 >> n)), 0)) for n in range(4))

    return graph_of(layers, draws("float16", (64, 64), (32, 64)))


def functions():
    func = tirx.PrimFunc([], tirx.Evaluate(0))
    return tvm.IRModule({f"f{n}": func.with_attr("global_symbol", f"f{n}") for n in range(8)})


def signed(mod):
    return tvm.IRModule(
        {name: func.with_attr("process", os.getpid()) for name, func in mod.functions_items()}
    )


def processes(mod):
    return {int(func.attrs["process"]) for func in mod.functions.values()}


def test_the_cuda_is_the_same(monkeypatch):
    sources, forks, fork = [], [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(os.environ[JOBS]) or fork())
    for jobs in "12":
        monkeypatch.setenv(JOBS, jobs)
        sources.append(driver.cuda_source(ma.compile(model(), HOPPER)))
    assert forks == ["2", "2"] and sources[0] == sources[1]


def test_other_processes_do_the_work(monkeypatch):
    monkeypatch.setenv(JOBS, "2")
    lowered = lowered_side_by_side(functions(), signed)
    assert len(lowered.functions) == 8 and os.getpid() not in processes(lowered)


@pytest.mark.parametrize("trouble", [lambda: os._exit(1), lambda: 1 / 0, lambda: warn("slow")])
def test_the_caller_does_it_again_if_a_worker_dies_raises_or_warns(monkeypatch, trouble):
    def lower(mod, caller=os.getpid()):  # noqa: B008
        with warnings.catch_warnings(action="ignore"):
            _ = os.getpid() != caller and trouble()
        return signed(mod)

    monkeypatch.setenv(JOBS, "2")
    assert processes(lowered_side_by_side(functions(), lower)) == {os.getpid()}


@pytest.mark.parametrize("text", ["0", "many"])
def test_a_bad_number_of_cores_is_refused(monkeypatch, text):
    monkeypatch.setenv(JOBS, text)
    with pytest.raises(ma.MemaccessError, match=f"{JOBS}='{text}' must be a number of cores"):
        ma.compile(model(), TARGET)


def test_workers_end_with_their_parent():
    program = """
import os, time
from tests.passes.test_workers import functions, lowered_side_by_side
lowered_side_by_side(functions(), lambda _: os.write(1, b"%d\\n" % os.getpid()) and time.sleep(600))
"""
    how = {"env": os.environ | {JOBS: "2"}, "cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **how) as parent:
        workers = {int(parent.stdout.readline()) for _ in range(2)}
        parent.kill()
        assert len(workers) == 2
        assert parent.communicate(timeout=30)[0] == b""  # The pipe ends only with its last writer.
