import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax, te, topi

import tvm_memaccess as ma
from tests.support.compiled import TARGET, kernel, parse
from tests.support.relax_graphs import graph, normal
from tvm_memaccess.build import driver, keys, toolchain
from tvm_memaccess.build import kernel as building
from tvm_memaccess.build.cache import Cache
from tvm_memaccess.build.kernel import Goal
from tvm_memaccess.core import records
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.core.choices import Choice
from tvm_memaccess.core.errors import warn
from tvm_memaccess.graph import automatic
from tvm_memaccess.passes import order
from tvm_memaccess.runtime import gpu

X, W = normal(8, 64), normal(64, 64)
KEY = "a" * 64
EXCHANGE = "S[t] = A[b, t]\nB[b, t] = S[127 - t]"


def model(weight=W, rows=X, **how):
    return graph(lambda x: relax.op.nn.softmax(relax.op.matmul(x, relax.const(weight))), rows, **how)


def row_sum(name="main", columns=64, source="A"):
    x = te.placeholder((8, columns), "float32", source)
    return te.create_prim_func([x, topi.sum(x, 1)]).with_attr("global_symbol", name)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_MEMACCESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TVM_MEMACCESS_CACHE_MB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def cache():
    return Cache.configured()


@pytest.fixture
def work(monkeypatch):
    """Returns how often a module was fused, a unit lowered and NVRTC called, since it was last asked."""
    counts = dict.fromkeys(("fused", "lower", "to_cubin"), 0)

    def counting(name, original):
        def call(*args):
            counts[name] += 1
            return original(*args)

        return call

    for module, name in zip((automatic, building, toolchain), counts, strict=True):
        monkeypatch.setattr(module, name, counting(name, getattr(module, name)))

    def since():
        found = tuple(counts.values())
        counts.update(dict.fromkeys(counts, 0))
        return found

    return since


@pytest.mark.parametrize("symbolic", [(), (8,)])
def test_a_hit_compiles_nothing_and_equals_a_fresh_build(symbolic, tmp_path, monkeypatch, work):
    def contents():
        executable = ma.compile(model(symbolic=symbolic), TARGET)
        executable.export_library(tmp_path / "model.so")
        return driver.cuda_source(executable), executable.as_text(), (tmp_path / "model.so").read_bytes()

    fresh = contents()
    assert min(work()) > 0
    assert [old == new for old, new in zip(fresh, contents(), strict=True)] == [True] * 3
    assert work() == (0, 0, 0)
    monkeypatch.setenv("TVM_MEMACCESS_CACHE", "off")
    assert contents()[:2] == fresh[:2]


def test_computed_sizes_are_stored_in_the_same_order_each_time(work):
    def reshaped(x):
        rows = x.ty.shape[0]
        return relax.Tuple([relax.op.reshape(x, (rows * k, 64 // k)) for k in (2, 4, 8, 16, 32)])

    def build():
        driver.build_for_the_machine(graph(reshaped, X, symbolic=[8]), Goal(TARGET), None)
        return work()

    assert build()[1] > 0
    assert [build() for _ in range(4)] == [(0, 0, 0)] * 4


@pytest.mark.gpu
def test_a_hit_gives_the_right_results(work):
    mod, target = model(symbolic=[8]), cuda_target(gpu.architecture())
    ma.compile(mod, target)
    work()
    got = relax.VirtualMachine(ma.compile(mod, target), tvm.cuda())["main"](tvm.runtime.tensor(X, tvm.cuda()))
    assert work() == (0, 0, 0)
    wanted = np.exp(X.astype("float64") @ W)
    np.testing.assert_allclose(got.numpy(), wanted / wanted.sum(1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: driver.cuda_source(ma.compile(row_sum(), TARGET)),
        lambda: driver.cuda_source(tvm.compile(kernel(EXCHANGE), TARGET, tir_pipeline="memaccess")),
        lambda: driver.cuda_source(
            tvm.compile(model(), TARGET, relax_pipeline="memaccess", tir_pipeline="memaccess")
        ),
        lambda: ma.explain(model(), TARGET),
    ],
    ids=["a function", "the TIR pipeline", "the Relax pipeline", "explain"],
)
def test_every_way_in_uses_it(build, work):
    fresh = build()
    assert work()[1] > 0
    assert build() == fresh and work() == (0, 0, 0)


@pytest.mark.parametrize("is_on", [True, False])
def test_equal_functions_are_built_once_under_their_own_names(is_on, work, monkeypatch):
    def source(names):
        return driver.cuda_source(ma.compile(tvm.IRModule({name: row_sum(name) for name in names}), TARGET))

    if not is_on:
        monkeypatch.setenv("TVM_MEMACCESS_CACHE", "off")
    both = source(["first", "second"])
    assert work() == (0, 1, 1)
    assert both.count(" first_kernel(") == both.count(" second_kernel(") == 2
    assert " third_kernel(" in source(["third"]) and work() == ((0, 0, 0) if is_on else (0, 1, 1))
    report = ma.explain(tvm.IRModule({name: row_sum(name) for name in "ab"}), TARGET)
    assert (
        {decision.function for decision in report.decisions}
        == {k.function for k in report.kernels}
        == {"a", "b"}
    )


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_120"])
def test_a_renamed_cubin_has_the_code_of_one_built_under_that_name(arch):
    _, (built,) = driver.build(kernel(EXCHANGE), Goal(cuda_target(arch), arch=arch))
    direct = toolchain.to_cubin(building.cuda_of(built.kernels), arch)
    assert built.cubin != direct
    assert toolchain.disassembled(built.cubin, "--print-code") == toolchain.disassembled(
        direct, "--print-code"
    )


@pytest.mark.gpu
def test_equal_functions_run_under_their_own_names():
    import cupy

    executable = ma.compile(
        tvm.IRModule({name: row_sum(name) for name in "ab"}), cuda_target(gpu.architecture())
    )
    for name in "ab":
        executable[name](cupy.asarray(X), sums := cupy.zeros(8, "float32"))
        np.testing.assert_allclose(sums.get(), X.sum(1), atol=1e-4)
        with pytest.raises(ValueError, match=rf"`{name}\(A: "):
            executable[name](sums, sums)


def test_a_model_with_one_layer_changed_builds_only_that_layer(work):
    def layers(first):
        def forward(x, *weights):
            x = first(x)
            for weight in weights:
                x = relax.op.nn.softmax(relax.op.matmul(x, weight))
            return x

        return graph(forward, X, normal(64, 32), normal(32, 16))

    ma.compile(layers(lambda x: relax.op.nn.softmax(x)), TARGET)
    assert work()[1] >= 3
    ma.compile(
        layers(lambda x: relax.op.sum(relax.op.exp(x) + x, 1, True) * x), TARGET
    )  # All later names change.
    assert work() == (1, 1, 1)


def test_functions_that_call_each_other_or_have_odd_names_are_kept_too(work):
    mod = parse("""
@I.ir_module
class Module:
    @T.prim_func(private=True, s_tir=True)
    def twice(x: T.float32) -> T.float32:
        return x + x

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((32,), "float32")):
        for t in T.thread_binding(32, "threadIdx.x"):
            A[t] = Module.twice(A[t])
""")
    for name in "a", "a_kernel", "a.b c":
        mod[name] = row_sum(name)
    sources = [driver.cuda_source(ma.compile(mod, TARGET)) for _ in range(2)]
    assert work() == (0, 2, 2) and sources[0] == sources[1]
    assert toolchain.to_ptx(sources[1], "sm_90").count(".entry") == 4


@pytest.mark.parametrize(("levels", "has_key"), [(290, True), (2100, False)])
def test_a_function_too_deep_to_print_has_no_key(levels, has_key):
    x = te.placeholder((32,), "float32")
    y = te.compute((32,), lambda i: functools.reduce(lambda a, _: te.tanh(a), range(levels), x[i]))
    assert bool(keys.of_unit(tvm.IRModule({"main": te.create_prim_func([x, y])}))) == has_key


def test_an_error_names_the_function():
    leaving = (
        "if t % 32 >= 16:\n    T.thread_return()\nacc[0] = T.tvm_warp_shuffle(T.uint32(0xFFFF), t, 0, 32, 32)"
    )
    with pytest.raises(ma.MemaccessError, match=r"^Cannot order the shared memory of main: "):
        ma.compile(kernel(f"{leaving}\nS[t] = 0\nS[127 - t] = 1\nB[b, t] = S[t]"), TARGET)


def test_a_damaged_entry_is_replaced(folder, cache, work):
    mod = graph(lambda x: x + x, X)
    source = driver.cuda_source(ma.compile(mod, TARGET))
    for path in list(folder.iterdir()):
        path.write_bytes(path.read_bytes()[:-10])
        work()
        assert driver.cuda_source(ma.compile(mod, TARGET)) == source
        assert 1 in work() and cache.read(path.stem) is not None


def test_whatever_changes_a_function_builds_it_again(monkeypatch, tmp_path, work):
    def is_built(func=None, target=TARGET, options=None):
        driver.build(row_sum() if func is None else func, Goal(target), options)
        return work()[1] == 1

    device = ma.Device(sm_count=2, l2_bytes=1 << 20, shared_bytes_per_sm=1 << 17)
    assert is_built() and is_built(row_sum(columns=65)) and is_built(row_sum(source="Other"))
    assert is_built(target=cuda_target("sm_80")) and is_built(target=cuda_target("sm_90a"))
    assert is_built(target=tvm.target.Target({**TARGET.export(), "max_threads_per_block": 256}))
    assert is_built(options=ma.Options(remap=False)) and is_built(options=ma.Options(device=device))
    writer = records.Writer(tmp_path)
    assert is_built(options=ma.Options(records=tmp_path))
    writer.add(row_sum(), TARGET, Choice(parts=2), [0.5])
    assert is_built(options=ma.Options(records=tmp_path))
    for how in {"config": {"tirx.disable_vectorize": True}}, {"disabled_pass": ["FuseOps"]}, {"opt_level": 0}:
        with tvm.transform.PassContext(**how):
            assert is_built()
    with monkeypatch.context() as patch:
        patch.setenv("TVM_MEMACCESS_SAFE", "1")
        assert is_built()
    assert not is_built()


def test_a_flag_for_nvrtc_assembles_again(monkeypatch, work):
    ma.compile(row_sum(), TARGET)
    monkeypatch.setenv("TVM_CUDA_PTXAS_EXTRA_OPTS", "-O1")
    work()
    ma.compile(row_sum(), TARGET)
    assert work() == (0, 0, 1)


def test_whatever_changes_a_graph_changes_its_key():
    nudged = W.copy()
    nudged[40, 40] += 1e-3
    mods = [model(), model(nudged), model(rows=normal(9, 64)), model(symbolic=[8])]
    found = [keys.of_graph(mod, TARGET) for mod in [*mods, ma.Options(rules=False).attach(model())]]
    found.append(keys.of_graph(model(), cuda_target("sm_80")))
    with tvm.transform.PassContext(disabled_pass=["FuseOps"]):
        found.append(keys.of_graph(model(), TARGET))
    assert None not in found and len(set(found)) == len(found)
    assert keys.of_graph(model(), TARGET) == found[0]


def test_a_graph_with_large_constants_is_not_kept():
    assert keys.of_graph(model(np.zeros((64, 1 << 19), "float32")), TARGET) is None


def test_a_build_that_is_watched_is_not_kept(folder):
    with tvm.transform.PassContext(instruments=[tvm.instrument.PassTimingInstrument()]):
        driver.build(model(), Goal(TARGET))
    assert not folder.exists()


def test_a_warning_costs_one_function_each_time(monkeypatch, work):
    def choose_hints(func, context):
        if int(func.params[0].shape[1]) == 32:
            warn(f"{context.name}: careful")
        return func

    monkeypatch.setattr(order, "choose_hints", choose_hints)
    for lowered in 2, 1:
        with pytest.warns(ma.MemaccessWarning, match="^narrow: careful"):
            ma.compile(tvm.IRModule({"wide": row_sum("wide"), "narrow": row_sum("narrow", 32)}), TARGET)
        assert work()[1] == lowered


@pytest.mark.parametrize(("name", "value"), [("TVM_MEMACCESS_CACHE", "off"), ("TVM_MEMACCESS_CACHE_MB", "0")])
def test_it_can_be_turned_off(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert Cache.configured() is None


def test_a_size_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("TVM_MEMACCESS_CACHE_MB", "1G")
    with pytest.raises(ma.MemaccessError, match="whole number of megabytes"):
        ma.compile(model(), TARGET)


def test_no_damage_gives_other_contents(folder, cache):
    cache.write(KEY, b"one" * 9)
    whole = (path := folder / f"{KEY}.entry").read_bytes()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(data)
            assert cache.read(KEY) is None
    (folder / f"{'b' * 64}.entry").write_bytes(whole)
    assert cache.read("b" * 64) is None


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file")
    assert "__global__" in driver.cuda_source(ma.compile(graph(lambda x: x + x, X), TARGET))


def test_a_full_disk_costs_only_time_and_leaves_nothing(folder, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert "__global__" in driver.cuda_source(ma.compile(row_sum(), TARGET))
    assert list(folder.iterdir()) == []


def test_writers_at_once_leave_one_whole_entry(folder, cache):
    versions = [os.urandom(1 << 16) for _ in range(4)]

    def write_and_read(data):
        cache.write(KEY, data)
        return cache.read(KEY) in versions

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, versions * 8))
    assert [path.name for path in folder.iterdir()] == [f"{KEY}.entry"]


def test_the_least_recently_used_go_and_other_files_stay(folder):
    cache = Cache(folder, 1 << 20)
    folder.mkdir()
    (folder / "mine.entry").write_bytes(bytes(2 << 20))
    for age, letter in enumerate("abc"):
        cache.write(letter * 64, os.urandom(300_000))
        os.utime(folder / f"{letter * 64}.entry", (age, age))
    assert cache.read("a" * 64)
    cache.write("d" * 64, os.urandom(300_000))
    cache.write("e" * 64, os.urandom(2 << 20))  # It alone is too large.
    cache.trim()
    assert sorted(path.name[0] for path in folder.iterdir()) == ["a", "c", "d", "m"]


def test_what_a_killed_writer_left_is_removed_in_time(folder):
    folder.mkdir()
    (old := folder / f"{KEY}.old.part").touch()
    (recent := folder / f"{KEY}.new.part").touch()
    os.utime(old, (0, 0))
    driver.build(row_sum(), Goal(TARGET))
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_legalization_or_a_lowering_of_your_own_is_heeded():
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

def lower_asinh(call):
    return tvm.tirx.call_pure_extern("float32", "cbrtf", call.args[0])
tvm.ir.register_op_attr("tirx.asinh", "cuda.FLowerIntrinsic", lower_asinh, level=99)
assert "cbrtf" in cuda_source(ma.compile(mod, TARGET))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])


def test_what_others_can_write_is_not_read(folder, cache):
    cache.write(KEY, b"code")
    (entry,) = folder.iterdir()
    assert cache.read(KEY) == b"code"
    entry.chmod(0o602)
    assert cache.read(KEY) is None
    folder.chmod(0o777)
    with pytest.warns(ma.MemaccessWarning, match="others can write"):
        ma.compile(row_sum(), TARGET)
    assert list(folder.iterdir()) == [entry]


def test_a_build_that_nvrtc_rejects_is_neither_returned_nor_kept(folder, cache):
    def unknown(x):
        return te.compute(x.shape, lambda *at: tvm.tirx.call_pure_extern("float32", "unheard_of", x[at]))

    for _ in range(2):
        with pytest.raises(ma.MemaccessError, match="unheard_of"):
            ma.compile(graph(lambda x: relax.BlockBuilder.current().emit_te(unknown, x), X), TARGET)
    assert [type(cache.read(path.stem)) for path in folder.iterdir()] == [tvm.IRModule]  # the fused graph
