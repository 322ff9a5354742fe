import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax, te
from tvm_memaccess.build.entries import Entry

import tvm_memaccess as ma
from tvm_memaccess.build import cache, driver, toolchain
from tvm_memaccess.core import errors, records
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.graph import automatic
from tvm_memaccess.passes import lowering
from tvm_memaccess.runtime import gpu

from .support.compiled import TARGET
from .support.relax_graphs import graph, normal

X, W = normal(8, 64), normal(64, 64)
KEY = "a" * 64


def model(weight=W, rows=X, **how):
    return graph(lambda x: relax.op.nn.softmax(relax.op.matmul(x, relax.const(weight))), rows, **how)


def key(mod=None, target=TARGET, options=None):
    return Entry.of(model() if mod is None else mod, target, options, target.attrs["arch"]).key


def forbid_compiling(monkeypatch):
    for module, name in ((driver, "build"), (lowering, "lower"), (toolchain, "to_cubin")):
        monkeypatch.setattr(module, name, lambda *_, name=name: pytest.fail(f"{name} was called"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_MEMACCESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TVM_MEMACCESS_CACHE_MB", raising=False)
    return tmp_path / "cache"


@pytest.mark.parametrize("symbolic", [(), (8,)])
def test_a_hit_compiles_nothing_and_equals_a_fresh_build(symbolic, tmp_path, monkeypatch):
    def contents(executable):
        executable.export_library(tmp_path / "model.so")
        return driver.cuda_source(executable), executable.as_text(), (tmp_path / "model.so").read_bytes()

    fresh = contents(ma.compile(model(symbolic=symbolic), TARGET))
    forbid_compiling(monkeypatch)
    hit = contents(ma.compile(model(symbolic=symbolic), TARGET))
    assert [old == new for old, new in zip(fresh, hit, strict=True)] == [True] * 3


@pytest.mark.gpu
def test_a_hit_gives_the_right_results(monkeypatch):
    mod, target = model(symbolic=[8]), cuda_target(gpu.architecture())
    ma.compile(mod, target)
    forbid_compiling(monkeypatch)
    got = relax.VirtualMachine(ma.compile(mod, target), tvm.cuda())["main"](tvm.runtime.tensor(X, tvm.cuda()))
    wanted = np.exp(X.astype("float64") @ W)
    np.testing.assert_allclose(got.numpy(), wanted / wanted.sum(1, keepdims=True), atol=1e-4)


def test_the_report_is_the_same_with_an_entry_and_a_damaged_one_is_replaced(folder):
    mod = graph(lambda x: x + x, X)
    report, source = ma.explain(mod, TARGET), driver.cuda_source(ma.compile(mod, TARGET))
    assert ma.explain(mod, TARGET) == report
    (path,) = folder.iterdir()
    parts = cache.read(folder, path.stem)
    for damage in (
        lambda: path.write_bytes(path.read_bytes()[:-100]),
        lambda: cache.write(folder, path.stem, parts | {"relax.json": tvm.ir.save_json(mod).encode()}),
    ):
        damage()
        damaged = cache.read(folder, path.stem)
        assert driver.cuda_source(ma.compile(mod, TARGET)) == source
        assert cache.read(folder, path.stem) not in (None, damaged)


def test_whatever_changes_the_build_changes_the_key(monkeypatch, tmp_path):
    nudged = W.copy()
    nudged[40, 40] += 1e-3
    device = ma.Device(sm_count=2, l2_bytes=1 << 20, shared_bytes_per_sm=1 << 17)
    keys = [key(), key(model(nudged)), key(model(rows=normal(9, 64))), key(model(symbolic=[8]))]
    keys += [key(target=cuda_target(arch)) for arch in ("sm_80", "sm_90a")]
    keys += [key(target=tvm.target.Target({**TARGET.export(), "max_threads_per_block": 256}))]
    keys += [key(options=options) for options in (ma.Options(remap=False), ma.Options(device=device))]
    for text in ("", "\n"):
        for name in records.FILES:
            (tmp_path / name).write_text(text)
        keys.append(key(options=ma.Options(records=tmp_path)))
    for how in (
        {"config": {"tirx.disable_vectorize": True}},
        {"disabled_pass": ["FuseOps"]},
        {"opt_level": 0},
    ):
        with tvm.transform.PassContext(**how):
            keys.append(key())
    for name, value in (("TVM_MEMACCESS_SAFE", "1"), ("TVM_CUDA_NVRTC_EXTRA_OPTS", "--fmad=false")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            keys.append(key())
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key() == keys[0]


def test_a_model_with_large_constants_is_not_kept():
    assert key(model(np.zeros((64, 1 << 19), "float32"))) is None


def test_a_build_that_is_watched_is_not_kept():
    with tvm.transform.PassContext(instruments=[tvm.instrument.PassTimingInstrument()]):
        assert key() is None


def test_a_build_that_warns_is_not_kept(folder, monkeypatch):
    fused = automatic.fused
    monkeypatch.setattr(automatic, "fused", lambda *args: errors.warn("careful") or fused(*args))
    with pytest.warns(ma.MemaccessWarning, match="careful"):
        ma.compile(graph(lambda x: x + x, X), TARGET)
    assert not folder.exists()


@pytest.mark.parametrize(("name", "value"), [("TVM_MEMACCESS_CACHE", "off"), ("TVM_MEMACCESS_CACHE_MB", "0")])
def test_it_can_be_turned_off(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert key() is None


def test_a_size_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("TVM_MEMACCESS_CACHE_MB", "1G")
    with pytest.raises(ma.MemaccessError, match="whole number of megabytes"):
        ma.compile(model(), TARGET)


def test_no_damage_gives_other_contents(folder):
    cache.write(folder, KEY, parts := {"first": b"one" * 9, "second": b"two" * 9})
    whole = (path := folder / f"{KEY}.zip").read_bytes()
    for at in range(0, len(whole), 2):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(data)
            assert cache.read(folder, KEY) in (None, parts)
    (folder / f"{'b' * 64}.zip").write_bytes(whole)
    assert cache.read(folder, "b" * 64) is None


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file")
    assert "__global__" in driver.cuda_source(ma.compile(graph(lambda x: x + x, X), TARGET))


def test_writers_at_once_leave_one_whole_entry(folder):
    versions = [{"part": os.urandom(1 << 16)} for _ in range(4)]

    def write_and_read(parts):
        cache.write(folder, KEY, parts)
        return cache.read(folder, KEY) in versions

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, versions * 8))
    assert [path.name for path in folder.iterdir()] == [f"{KEY}.zip"]


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("TVM_MEMACCESS_CACHE_MB", "1")
    folder.mkdir()
    (folder / "mine.zip").write_bytes(bytes(2 << 20))
    for age, letter in enumerate("abc"):
        cache.write(folder, letter * 64, {"part": os.urandom(300_000)})
        os.utime(folder / f"{letter * 64}.zip", (age, age))
    assert cache.read(folder, "a" * 64)
    cache.write(folder, "d" * 64, {"part": os.urandom(300_000)})
    cache.write(folder, "e" * 64, {"part": os.urandom(2 << 20)})  # It alone is too large.
    assert sorted(path.name[0] for path in folder.iterdir()) == ["a", "c", "d", "m"]


def test_what_a_killed_writer_left_is_removed_in_time(folder):
    folder.mkdir()
    (old := folder / f"{KEY}.old.part").touch()
    (recent := folder / f"{KEY}.new.part").touch()
    os.utime(old, (0, 0))
    cache.write(folder, KEY, {})
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_legalization_of_your_own_is_heeded(tmp_path):
    """It changes the whole process. We have one of our own for this operator."""
    program = """
import tvm_memaccess as ma, tvm
from tests.support.compiled import TARGET
from tests.support.relax_graphs import graph, normal
from tvm_memaccess.build.driver import cuda_source

mod = graph(tvm.relax.op.nn.relu, normal(64))
assert "erf" not in cuda_source(ma.compile(mod, TARGET))
for level, name in (20, "erf"), (21, "asinh"):
    def legalize(builder, call, name=name):
        return builder.call_te(getattr(tvm.topi, name), call.args[0])
    tvm.ir.register_op_attr("relax.nn.relu", "FLegalize", legalize, level=level)
    assert name in cuda_source(ma.compile(mod, TARGET))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])


def test_what_others_can_write_is_not_read(folder):
    cache.write(folder, KEY, parts := {"part": b"code"})
    (entry,) = folder.iterdir()
    for path in folder, entry:
        mode = path.stat().st_mode
        path.chmod(mode | 0o002)
        assert cache.read(folder, KEY) is None
        path.chmod(mode)
    assert cache.read(folder, KEY) == parts
    folder.chmod(0o777)
    with pytest.warns(ma.MemaccessWarning, match="others can write"):
        cache.write(folder, "b" * 64, parts)
    assert list(folder.iterdir()) == [entry]


def test_a_build_that_nvrtc_rejects_is_neither_returned_nor_kept(folder):
    def unknown(x):
        return te.compute(x.shape, lambda *at: tvm.tirx.call_pure_extern("float32", "unheard_of", x[at]))

    with pytest.raises(ma.MemaccessError, match="unheard_of"):
        ma.compile(graph(lambda x: relax.BlockBuilder.current().emit_te(unknown, x), X), TARGET)
    assert not folder.exists()
