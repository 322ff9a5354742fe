import json
import os
import re
import runpy
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
import tvm
from tvm import topi
from typer.testing import CliRunner

import tvm_memaccess as ma
from benchmarks.workloads.sweep import Entry
from tests.support.compiled import TARGET, kernel
from tests.support.tensors import function, graph, normal, over, tensor
from tvm_memaccess.build import environment
from tvm_memaccess.cli import app, main
from tvm_memaccess.demo.kernels import warp_exchange
from tvm_memaccess.runtime import gpu

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted([*ROOT.glob("intrinsics/*.py"), *ROOT.glob("schedules/*.py")])
each_example = pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)


def run(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stdout


def test_demo():
    command, env = [sys.executable, "-m", "tvm_memaccess", "demo"], os.environ | {"COLUMNS": "80"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert [line for line in done.stdout.splitlines() if len(line) > 80] == []
    for text in ("-    __syncthreads();", "shfl.sync", "cp.async.cg.shared.global", "ld.global.cs.nc.v4.b32"):
        assert text in done.stdout
    assert done.stdout.count("The results match CuPy") == (0 if "Nothing was timed" in done.stdout else 3)
    assert done.stdout.count("In the simulator") == (3 if "Nothing was timed" in done.stdout else 0)


@pytest.mark.parametrize("path", ["intrinsics/stream_scale.py", "schedules/bias_add.py"])
@pytest.mark.parametrize(
    ("form", "text"), [("cuda", "__global__"), ("ptx", "st.global.cs.v4.b32"), ("sass", "STG.E.EF.128")]
)
def test_show(path, form, text):
    assert text in run("show", ROOT / path, "--emit", form, "--arch", "sm_80")


@pytest.mark.anywhere
@each_example
def test_examples_match_their_references(path):
    example = runpy.run_path(str(path))
    ma.check(example["main"], TARGET, *example["inputs"](), reference=example["reference"])


def test_export(tmp_path):
    run("export", ROOT / "intrinsics/stream_scale.py", "-o", path := tmp_path / "scale.cu", "--name", "scale")
    assert 'extern "C" cudaError_t scale(const half* A, half* B, cudaStream_t stream)' in path.read_text()


def test_explain_reads_a_printed_script(tmp_path):
    (path := tmp_path / "printed.py").write_text(kernel("S[t] = A[b, t]\nB[b, t] = S[t ^ 1]").script())
    assert "[shuffled]" in run("explain", path)
    assert json.loads(run("explain", path, "--json"))["functions"] == ["main"]


def status(monkeypatch, capsys, *args):
    """The exit code, stdout and stderr."""
    monkeypatch.setattr(sys, "argv", ["tvm-memaccess", *map(str, args)])
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code, *capsys.readouterr()


PRINTED = Entry("softmax", 8, 64, "float32", "m").func.script()
SAVED = {
    "as printed": PRINTED.encode(),
    "CRLF and a BOM": PRINTED.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs": PRINTED.replace("    ", "\t").encode(),
    "some tabs": PRINTED.replace("\n        ", "\n\t\t", 3).encode(),
    "a module": tvm.IRModule({"main": Entry("softmax", 8, 64, "float32", "m").func}).script().encode(),
    "Python with tabs": (ROOT / "intrinsics/stream_scale.py")
    .read_text()
    .replace("    ", "\t")
    .encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_however_it_was_saved(name, tmp_path):
    (path := tmp_path / "kernel.py").write_bytes(SAVED[name])
    assert "main_kernel" in run("show", path)


OLDER = "from tvm.script import tir as T\n@T.prim_func\ndef main(A: T.Buffer((4,))):\n    with T.block('a'):\n        A[0] = 1\n"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("x = 1", [], "has no kernel"),
        ("", [], "has no kernel"),
        ("\ndef (", [], "line 2 failed: SyntaxError"),
        ("raise SystemExit(0)", [], "SystemExit"),
        (OLDER, [], "a TVM before 0.27"),
        ("# " + OLDER, [], "a TVM before 0.27"),
        (PRINTED.replace("T.exp", "T.no_such"), [], "no_such"),
        (PRINTED, ["--arch", "hopper"], "Unknown architecture"),
        (PRINTED, ["--arch", "sm_77"], "NVRTC compiles for sm_75"),
        (PRINTED, ["--html", "/no/such/folder/page.html"], "Cannot write"),
        (None, [], "Cannot read"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_errors_are_one_line(tmp_path, text, flags, message, monkeypatch, capsys):
    if text is not None:
        (tmp_path / "kernel.py").write_text(text)
    code, _, errors = status(monkeypatch, capsys, "explain", tmp_path / "kernel.py", *flags)
    assert (code, len(errors.splitlines()), message in errors) == (2, 1, True), errors


def test_show_a_diff():
    lines = run("show", ROOT / "schedules/pipelined_matmul.py", "--diff").splitlines()
    assert any(line.startswith("+") and "copy_async" in line for line in lines)
    assert any(line.startswith("-") and "__syncthreads" in line for line in lines)


@pytest.mark.anywhere
def test_check(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "kernel.py").write_text(PRINTED)
    assert status(monkeypatch, capsys, "check", path)[::2] == (
        2,
        "error: The kernel needs a value for m. Give one, as in --size m=1024 or sizes={'m': 1024}.\n",
    )
    assert "match stock TVM's" in status(monkeypatch, capsys, "check", path, "--size", "m=5")[1]
    example = (ROOT / "schedules/bias_add.py").read_text()
    path.write_text(example)
    assert status(monkeypatch, capsys, "check", path)[0] == 0
    path.write_text(f"{example}\nright = reference\nreference = lambda *args: right(*args) + 1\n")
    code, _, errors = status(monkeypatch, capsys, "check", path)
    assert code == 1 and "values are wrong" in errors


def test_check_without_a_gpu_finds_races_and_takes_corners(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "why_no_gpu", lambda: "the test hides it")
    (path := tmp_path / "kernel.py").write_text(kernel("B[0, 0] = t + b").script())
    code, _, errors = status(monkeypatch, capsys, "check", path, "--size", "n=1")
    assert code == 1 and "race" in errors
    path.write_text(warp_exchange(1056, 1000).func.script().replace("range(1000)", "range(700)"))
    assert "first and last blocks" in status(monkeypatch, capsys, "check", path)[1]
    assert [status(monkeypatch, capsys, command, path)[0] for command in ("bench", "tune")] == [2, 2]


@pytest.mark.gpu
def test_bench_and_tune(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "kernel.py").write_text(Entry("add", 4096, 4096, "float16").func.script())
    assert "main: " in status(monkeypatch, capsys, "tune", path, "--work-dir", tmp_path)[1]
    code, output, _ = status(
        monkeypatch, capsys, "bench", path, "--html", tmp_path / "page.html", "--records", tmp_path
    )
    assert code == 0 and "times as fast" in output and "<svg" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("where", ["here", pytest.param("with a GPU", marks=pytest.mark.gpu)])
def test_doctor(where, monkeypatch, capsys):
    code, output, _ = status(monkeypatch, capsys, "doctor")
    assert code == 0 and "compiles for sm_" in output
    monkeypatch.setattr(gpu, "why_no_gpu", lambda: "CuPy is not installed")
    assert status(monkeypatch, capsys, "doctor")[0] == 1


@pytest.mark.parametrize(("package", "version"), [("apache-tvm", "0.26.0"), ("apache-tvm-ffi", "0.1.15")])
def test_a_wrong_version_is_refused_at_import(tmp_path, package, version):
    (folder := tmp_path / f"{package.replace('-', '_')}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import tvm_memaccess"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    message = rf"ImportError: tvm-memaccess needs {package}\S+ but found {version}: pip install .*"
    assert re.fullmatch(message, done.stderr.splitlines()[-1])


def test_the_version_check_matches_the_pins():
    pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {name + pin for name, pin in environment.REQUIRED.items()} <= set(pins)


def test_it_reads_a_script_with_constants(tmp_path):
    mod = graph(lambda x: x + tvm.relax.const(normal(64)), ((*over("n"), 64), "float32"))
    (path := tmp_path / "model.py").write_text(mod.script(show_meta=True))
    assert "The results match" in run("check", path, "--size", "n=3")


def test_check_does_not_blame_us_for_stocks_16_bit_sum_or_wrong_schedule(tmp_path):
    mod = graph(tvm.relax.op.matmul, ((8, 2048), "float16"), ((2048, 32), "float16"))
    mod["padded"] = function(x := tensor((12, 65, 9)), topi.nn.pad(topi.sum(x, 1), [1, 0])).without_attr(
        "global_symbol"
    )
    (path := tmp_path / "model.py").write_text(mod.script())
    for name in ("main", "padded"):
        assert "The results match" in run("check", path, "--function", name)
