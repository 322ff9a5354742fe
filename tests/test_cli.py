import json
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tvm_memaccess as ma
from tvm_memaccess import _environment
from tvm_memaccess.cli import app

from .support.compiled import TARGET, kernel

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted([*ROOT.glob("intrinsics/*.py"), *ROOT.glob("schedules/*.py")])
each_example = pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)


def run(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stdout


def test_demo():
    done = subprocess.run(
        [sys.executable, "-m", "tvm_memaccess", "demo"], capture_output=True, text=True, check=True
    )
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


def test_explain_reads_a_printed_script(tmp_path):
    (path := tmp_path / "printed.py").write_text(kernel("S[t] = A[b, t]\nB[b, t] = S[t ^ 1]").script())
    assert "[shuffled]" in run("explain", path)
    assert json.loads(run("explain", path, "--json"))["functions"] == ["main"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("x = 1", [], "has no kernel"),
        ("def (", [], "SyntaxError"),
        (EXAMPLES[0].read_text(), ["--arch", "hopper"], "Unknown architecture"),
    ],
    ids=["empty", "syntax", "arch"],
)
def test_errors_are_one_line(tmp_path, text, flags, message):
    (path := tmp_path / "kernel.py").write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "tvm_memaccess", "explain", path, *flags], capture_output=True, text=True
    )
    assert (done.returncode, len(done.stderr.splitlines()), message in done.stderr) == (1, 1, True)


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
    assert {name + pin for name, pin in _environment.REQUIRED.items()} <= set(pins)
