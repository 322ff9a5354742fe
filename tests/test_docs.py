import inspect
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tvm_memaccess as ma
from tiles import attention, matmul, softmax
from tvm_memaccess.demo.kernels import staged_loop

from .support.compiled import TARGET, cuda, kernel

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("with_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("tutorial", "guide", "intrinsics", "caches", "tuning", "simulator")),
        *(f"docs/{name}.md" for name in ("tiles", "hopper", "models", "decoding", "pytorch", "export")),
    ],
)
def test_the_examples_run(page, with_gpu, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    (script := tmp_path / "page.py").write_text("\n".join(b for b in blocks if with_gpu or "cupy" not in b))
    runpy.run_path(str(script))
    printed = capsys.readouterr().out
    assert blocks
    for shown in re.findall(r"```text\n(.*?)```", (ROOT / page).read_text(), re.S):
        assert shown in printed
    for program in re.findall(r"```cpp\n(.*?)```", (ROOT / page).read_text(), re.S):
        (tmp_path / "main.cpp").write_text(program)
        subprocess.run(re.search("`(nvcc .*main.cpp.*)`", (ROOT / page).read_text())[1].split(), check=True)
        if with_gpu:
            assert (
                subprocess.check_output("./main", text=True).strip()
                == program.rpartition("// ")[2].split("\n")[0]
            )


def test_the_sample_report_is_current():
    assert str(ma.explain(staged_loop().func, TARGET)) in (ROOT / "docs/report.md").read_text()


def test_every_reason_code_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "tvm_memaccess").rglob("*.py"))
    codes = set(re.findall(r'(?:Refusal|obstacles\.setdefault)\(\s*"([\w-]+)"', source)) - {"stock"}
    assert codes - set(re.findall(r"`([\w-]+)`", (ROOT / "docs/report.md").read_text())) == set()


def test_the_reference_has_every_public_name():
    assert set(re.findall(r"^\| `ma\.(\w+)", (ROOT / "docs/reference.md").read_text(), re.M)) == set(
        ma.__all__
    )


def test_the_tiles_page_has_every_name_and_the_kernels_that_are_benchmarked():
    page = (ROOT / "docs/tiles.md").read_text()
    assert set(re.findall(r"`@?tile\.(\w+)", page)) == set(ma.tile.__all__)
    for kernel_, most_lines in ((softmax.softmax, 15), (matmul.linear, 25), (attention.attention, 70)):
        source = inspect.getsource(kernel_)
        assert source in page and source.count("\n") <= most_lines


def test_every_fault_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "tvm_memaccess/simulator").rglob("*.py"))
    kinds = set(re.findall(r'\b(?:fault|refuse)\(\s*"([\w-]+)"', source))
    assert kinds - set(re.findall(r"`([\w-]+)`", (ROOT / "docs/simulator.md").read_text())) == set()


def test_every_spelling_on_the_porting_page_parses():
    rows = re.findall(r"^\| .* \| `(.*ma\..*)` \|$", (ROOT / "docs/porting.md").read_text(), re.M)
    assert len(rows) > 30
    for row in rows:
        statement = (
            row.replace("A[i]", "A[b, t * 4]").replace("B[i]", "B[b, t * 4]").replace("S[i]", "S[t * 4]")
        )
        cuda(kernel(f"ok = t < n\nv = t\n{statement.removeprefix('v = ')}\nB[b, 4095] = v", shared=512))


def test_the_extending_page_adds_a_pass_and_an_instruction(tmp_path):
    for name in ("tvm_memaccess", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    page = (ROOT / "docs/extending.md").read_text()
    files = re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.S)
    for path, code in files:
        with (tmp_path / path).open("a") as file:
            file.write(code)
    order = tmp_path / "tvm_memaccess/passes/order.py"
    for added, below in re.findall(r"^\+(.*\n) (.*\n)", page, re.M):
        order.write_text(order.read_text().replace(below, added + below))
    tests = [path for path, _ in files if path.startswith("tests/")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", *tests]
    assert "3 passed" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout


def test_every_path_and_link_in_the_docs_exists():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for path in re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", prose):
            assert (ROOT / path).exists() or any(ROOT.glob(f"tvm_memaccess/**/{path}")), (
                f"{page.name}: {path}"
            )
        for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", prose):
            titles = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, f"{page.name}: {path}#{anchor}"
