"""Reads the FILE of a command."""

import ast
import contextlib
import re
import runpy
import sys
import tempfile
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm.script import ir, relax, tirx

from ..core.errors import MemaccessError
from ..runtime.program import with_entry

_OLD_SYNTAX = re.compile(
    r"from tvm\.script import .*\btir\b|\bT\.block\(|@tvm\.script\.tir\b|from tvm import .*\btir\b"
)
_HEADER = re.compile(r"(TypeVar|tvm\.ir\.load_json)\(")
_HOW_TO_PORT = "Import `tirx as T`, and write `@T.prim_func(s_tir=True)` and `T.sblock` for `T.block`"


@dataclass(frozen=True)
class Loaded:
    """A loaded file: its module, and its functions named `inputs` and `reference`, if it has them."""

    mod: tvm.IRModule
    inputs: Any = None
    reference: Any = None


def last_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    cause = next((line for line in lines if line.startswith("error:")), lines[-1] if lines else "")
    return f"{type(error).__name__}: {cause.removeprefix('error: ')[:300]}"


def load(file: Path, function: str | None = None) -> Loaded:
    """Loads the file's last IRModule, or else its last Schedule's module, or else all its PrimFuncs."""
    try:
        with tokenize.open(file) as stream:
            text = stream.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise MemaccessError(f"Cannot read {file} ({last_line(error)}). Save it as UTF-8.") from None
    try:
        names = _parse_printed(text) if _is_printed(text) else _run(file, text)
    except MemaccessError:
        raise
    except (Exception, SystemExit) as error:
        if _OLD_SYNTAX.search(text):
            raise MemaccessError(f"{file} is written for a TVM before 0.27. {_HOW_TO_PORT}.") from None
        if "metadata[" in text and "metadata =" not in text:
            advice = "Print it with script(show_meta=True)."
            raise MemaccessError(f"{file} lacks its constants. {advice}") from None
        place = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        cause = f"{type(error).__name__}: {error.msg}" if isinstance(error, SyntaxError) else last_line(error)
        raise MemaccessError(f"Running {file}{place} failed: {cause}") from error
    functions = {n: f.with_attr("global_symbol", n) for n, f in names.items() if type(f) is tvm.tirx.PrimFunc}
    scheduled = [value.mod for value in names.values() if isinstance(value, tvm.s_tir.Schedule)]
    modules = [value for value in names.values() if isinstance(value, tvm.IRModule) and value.functions]
    found = modules or scheduled or ([tvm.IRModule(functions)] if functions else [])
    if not found:
        raise MemaccessError(
            f"{file} has no kernel. Assign a PrimFunc, an IRModule or a Schedule to a top-level name."
        )
    return Loaded(with_entry(found[-1], function), names.get("inputs"), names.get("reference"))


def _indented(text: str) -> str:
    """The text with leading tabs as spaces, since an editor may have used tabs on only some lines."""
    return re.sub(r"^[ \t]+", lambda indent: indent[0].expandtabs(4), text, flags=re.M)


def _run(file: Path, text: str) -> dict[str, Any]:
    """Runs the file and returns its globals. Its output goes to stderr, so that ours can be piped."""
    sys.path.insert(0, str(file.resolve().parent))
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            if _indented(text) != text:  # TVM's parser reads a function from its file.
                file = Path(folder, file.name)
                file.write_text(_indented(text), "utf-8")
            return runpy.run_path(str(file), {"I": ir, "R": relax, "T": tirx})
    finally:
        sys.path.pop(0)


def _is_printed(text: str) -> bool:
    """Whether the text is as `script()` prints it: constants and sizes, then one module or function."""
    *sizes, last = ast.parse(_indented(text)).body or [ast.Pass()]
    is_definition = isinstance(last, ast.ClassDef | ast.FunctionDef) and bool(last.decorator_list)
    return is_definition and all(type(n) is ast.Assign and _HEADER.match(ast.unparse(n.value)) for n in sizes)


def _parse_printed(text: str) -> dict[str, Any]:
    """Parses a printed script. Python cannot: it has no imports, and may use a size before defining it."""
    parsed = tvm.script.from_source(_indented(text))
    is_function = isinstance(parsed, tvm.tirx.PrimFunc)
    return {str(parsed.attrs.get("global_symbol", "main")) if is_function else "": parsed}
