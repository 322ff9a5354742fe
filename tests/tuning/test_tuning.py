"""`ma.tune`, its records, and our primitives in a MetaSchedule search.

Without a GPU the search itself runs on CPU functions, which stand in for the candidates.
"""

import time

import numpy as np
import pytest
import tvm
from tvm.s_tir import meta_schedule as ms

import tvm_memaccess as ma
from benchmarks.workloads.sweep import Entry
from schedules import gemv_chain, pipelined_matmul
from tests.support.compiled import TARGET, codes, cuda, parse, stock_cuda
from tvm_memaccess.build import driver
from tvm_memaccess.core import records
from tvm_memaccess.core.choices import STOCK, Choice
from tvm_memaccess.demo.kernels import staged_loop
from tvm_memaccess.graph.automatic import fused
from tvm_memaccess.ir.nodes import prim_funcs
from tvm_memaccess.tuning import candidates, search, workers

ADD, CPU = Entry("add", 512, 4096, "float16"), tvm.target.Target("llvm")


def on_the_cpu(statement):
    return parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float32")):
    for i in range(64):
        {statement}
""")


RIGHT = on_the_cpu("B[i] = A[i] * 2")
STAND_INS = {
    STOCK: RIGHT,
    Choice(width=4): on_the_cpu('T.call_extern("void", "abort")'),
    Choice(width=8): on_the_cpu("B[i] = A[i] * 3"),
    Choice(): RIGHT,
}


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr(candidates.Candidates, "first", lambda self: list(STAND_INS))
    monkeypatch.setattr(search, "module_for", lambda _, choice: tvm.IRModule({"main": STAND_INS[choice]}))


def assert_survived(trials):
    outcome = {trial.choice: trial for trial in trials}
    assert [name for name, trial in outcome.items() if trial.micros] == ["stock", "default"]
    assert outcome["width=4"].error and sum(trial.best for trial in trials) == 1
    assert "B: 64 of 64 values are wrong" in outcome["width=8"].error


def test_it_survives_crashes_and_resumes(stand_ins, tmp_path, capsys):
    first = ma.tune(RIGHT, CPU, tmp_path)
    assert_survived(first)
    assert "main: width=8: failed" in capsys.readouterr().err
    log = tmp_path / records.FILES[1]
    log.write_bytes(log.read_bytes()[:-40])  # as if killed while writing the last
    second = ma.tune(RIGHT, CPU, tmp_path)
    assert [line.split(": ")[1] for line in capsys.readouterr().err.splitlines() if "main: " in line] == [
        "default"
    ]
    assert (second[0].micros, len(ms.database.JSONDatabase(work_dir=str(tmp_path)))) == (first[0].micros, 4)


@pytest.fixture
def two_servers(monkeypatch):
    pytest.importorskip("tornado")
    from tvm.rpc import server, tracker

    monkeypatch.setenv("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
    hub = tracker.Tracker("127.0.0.1", 9190, 9990, silent=True)
    servers = [
        server.Server("127.0.0.1", 9190, 9990, tracker_addr=("127.0.0.1", hub.port), key="card", silent=True)
        for _ in "ab"
    ]
    config = ms.runner.RPCConfig("127.0.0.1", hub.port, "card", session_timeout_sec=60)
    for _ in range(100):
        if config.count_num_servers() < 2:
            time.sleep(0.1)
    yield config
    for process in (*servers, hub):
        process.terminate()


def test_through_a_tracker(stand_ins, two_servers, tmp_path):
    assert_survived(ma.tune(RIGHT, CPU, tmp_path, rpc=two_servers))
    with pytest.raises(ma.MemaccessError, match="no server"):
        ma.tune(RIGHT, CPU, tmp_path, rpc=two_servers._replace(tracker_key="other"))


def test_the_candidates_are_distinct_and_cover_each_lever():
    names = [str(choice) for choice in candidates.Candidates(ADD.func, TARGET).first()]
    assert names[:2] == ["stock", "default"] and {"width=8", "streams=evict_first", "threads=2"} < set(names)
    assert not {"width=16", "stages=2", "parts=2"} & set(names)
    assert Choice(stages=3) in candidates.Candidates(staged_loop(2, 20).func, TARGET).first()


def test_changes_that_paid_are_combined():
    seconds = {
        Choice(): 10,
        Choice(width=8): 8,
        Choice(width=4): 9,
        Choice(threads=2): 9.5,
        Choice(streams="l2_only"): 11,
    }
    assert candidates.Candidates(ADD.func, TARGET).combined(seconds)[-1] == Choice(width=8, threads=2)


def recorded(folder, func, seconds, target=TARGET):
    writer = records.Writer(folder)
    for choice, value in seconds.items():
        writer.add(func, target, choice, [value])
    return folder


def test_compile_uses_the_best_record(tmp_path):
    folder = recorded(tmp_path, ADD.func, {Choice(): 2, STOCK: 1, Choice(width=8): records.FAILED})
    assert cuda(ADD.func, records=folder) == stock_cuda(ADD.func) != cuda(ADD.func)
    assert codes(ADD.func, "compile", records=folder) == ["tuned"]
    assert cuda(ADD.func, "sm_80", records=folder) == cuda(ADD.func, "sm_80")
    assert codes(Entry("add", 512, 2048, "float16").func, "compile", records=folder) == []


def test_noise_does_not_unseat_the_default(tmp_path):
    assert cuda(ADD.func, records=recorded(tmp_path, ADD.func, {Choice(): 1, STOCK: 0.99})) == cuda(ADD.func)


def test_records_reach_the_named_pipeline_and_relax(tmp_path):
    func, chain = staged_loop(2, 20).func, gemv_chain.chain()
    options = ma.Options(records=recorded(tmp_path, func, {Choice(stages=3): 1}))
    assert "wait_group 1;" in driver.cuda_source(
        tvm.compile(options.attach(func), TARGET, tir_pipeline="memaccess")
    )
    recorded(tmp_path, prim_funcs(fused(chain, TARGET))[0][1], {Choice(width=4): 1})
    assert codes(chain, "compile", records=tmp_path) == ["tuned"]


def test_bad_input(tmp_path):
    with pytest.raises(ma.MemaccessError, match="no tuning records"):
        cuda(ADD.func, records=tmp_path / "missing")
    with pytest.raises(ma.MemaccessError, match="needs a value for m"):
        ma.tune(Entry("add", 4, 4, "float32", "m").func, CPU, tmp_path / "missing")
    assert not (tmp_path / "missing").exists()
    (log := recorded(tmp_path, ADD.func, {STOCK: 1}) / records.FILES[1]).write_text("[7]\n")
    for call in (lambda: cuda(ADD.func, records=tmp_path), lambda: ma.tune(RIGHT, CPU, tmp_path)):
        with pytest.raises(ma.MemaccessError, match="damaged"):
            call()
    assert log.read_text() == "[7]\n"


def space(sch):
    ma.pipeline(sch, pipelined_matmul.tiled(sch), sch.sample_categorical([2, 4], [0.5, 0.5]))


def test_the_primitives_work_in_a_search_of_the_users(tmp_path):
    func = pipelined_matmul.matmul()
    generator = ms.space_generator.ScheduleFn(space, [], [], {})
    context = ms.TuneContext(
        func, target=TARGET, space_generator=generator, search_strategy="replay-trace", rand_state=1
    )
    context.pre_tuning(8, 8)
    found = [candidate.sch for candidate in context.generate_measure_candidates()]
    sources = [
        driver.cuda_source(tvm.runtime.Executable(workers.build(None, sch.mod, TARGET))) for sch in found
    ]
    assert {"wait_group 0;" in source for source in sources} == {True, False}
    assert all("L2::evict_first" in source for source in sources)
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    database.commit_tuning_record(
        ms.database.TuningRecord(found[0].trace, database.commit_workload(context.mod), [1.0], TARGET, [])
    )
    assert cuda(func, records=tmp_path) == sources[0]


@pytest.mark.gpu
@pytest.mark.parametrize("remote", [False, True])
def test_on_a_gpu(remote, request, tmp_path):
    entry = Entry("row sum", 4096, 1000, "float32", "m")
    rpc = request.getfixturevalue("two_servers") if remote else None
    trials = ma.tune(entry.func, TARGET, tmp_path, *entry.inputs(np), rpc=rpc)
    assert len(trials) > 5 and [trial.error for trial in trials if trial.error] == []
    ma.check(
        entry.func,
        TARGET,
        *entry.inputs(np),
        reference=entry.operator.reference,
        options=ma.Options(records=tmp_path),
    )


@pytest.mark.gpu
def test_a_whole_search_on_a_gpu(tmp_path):
    func, generator = pipelined_matmul.matmul(), ms.space_generator.ScheduleFn(space, [], [], {})
    bench = ms.runner.LocalRunner(
        f_alloc_argument=lambda device, infos, _: [[tvm.runtime.empty(s, t, device) for _, t, s in infos]]
    )
    settings = {
        "space": generator,
        "strategy": "replay-trace",
        "cost_model": "random",
        "builder": ma.builder(),
        "runner": bench,
    }
    ms.tune_tir(func, TARGET, str(tmp_path), 2, **settings)
    assert "cp.async" in cuda(func, records=tmp_path) and "L2::evict_first" in cuda(func, records=tmp_path)
