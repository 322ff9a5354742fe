"""The `tvm-memaccess` command."""

import runpy
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import tvm
import typer

from . import driver, toolchain
from .demo.run import run_demo
from .errors import MemaccessError
from .options import cuda_target
from .report.explain import explain as explain_module

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    help="Make TVM's CUDA kernels move data well.",
)

File = Annotated[
    Path,
    typer.Argument(
        exists=True,
        dir_okay=False,
        help="Python that defines PrimFuncs or an IRModule. The file is executed.",
    ),
]
Arch = Annotated[str, typer.Option(help="The architecture to compile for.")]


class Form(StrEnum):
    cuda = "cuda"
    ptx = "ptx"
    sass = "sass"


@app.command()
def demo(arch: Annotated[str | None, typer.Option(help="By default the GPU's, or sm_90.")] = None) -> None:
    """Show the CUDA that each lever changes, and check it. With a GPU, also time it."""
    run_demo(arch)


@app.command()
def explain(
    file: File,
    arch: Arch = "sm_90",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what is done to each buffer, barrier, loop and hint, and why not more."""
    report = explain_module(_module_in(file), cuda_target(arch))
    print(report.to_json() if as_json else report)


@app.command()
def show(
    file: File, emit: Annotated[Form, typer.Option(help="What to print.")] = Form.cuda, arch: Arch = "sm_90"
) -> None:
    """Print the generated code."""
    source = driver.cuda_source(driver.compile(_module_in(file), cuda_target(arch)))
    translate = {Form.ptx: toolchain.to_ptx, Form.sass: toolchain.to_sass}.get(emit)
    print(translate(source, arch) if translate else source)


def _module_in(file: Path) -> Any:
    """The last IRModule that the file defines, or else all its PrimFuncs."""
    from tvm.script import ir, relax, tirx

    try:  # A printed script has its imports as comments.
        names = runpy.run_path(str(file), {"I": ir, "R": relax, "T": tirx})
    except Exception as error:
        raise MemaccessError(f"Running {file} failed: {type(error).__name__}: {error}") from error
    modules = [value for value in names.values() if isinstance(value, tvm.IRModule)]
    functions = {name: value for name, value in names.items() if isinstance(value, tvm.tirx.PrimFunc)}
    if not modules and not functions:
        raise MemaccessError(f"{file} has no kernel. Assign a PrimFunc or an IRModule to a top-level name.")
    return (
        modules[-1]
        if modules
        else tvm.IRModule({n: f.with_attr("global_symbol", n) for n, f in functions.items()})
    )


def main() -> None:
    try:
        app(prog_name="tvm-memaccess")
    except MemaccessError as error:
        sys.exit(f"error: {error}")
