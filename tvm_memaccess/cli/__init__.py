"""The `tvm-memaccess` command."""

import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import tvm_memaccess as ma

from ..build import driver, nvrtc, toolchain
from ..build.stock import compile_baseline
from ..core.arch import cuda_target
from ..demo.run import run_demo
from ..export.files import readable_cuda
from ..report.source import diff_of
from ..runtime import gpu
from . import doctor as health
from .files import last_line, load
from .running import arguments_of, run_check

FINDING = 1
BAD_INPUT = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    help="Make TVM's CUDA kernels move data well. Each FILE is executed. "
    "The exit code is 0 if all is well, 1 for a finding, and 2 if the command could not run.",
)

File = Annotated[
    Path, typer.Argument(help="Python that defines kernels, or what mod.script() printed. It is executed.")
]
Arch = Annotated[str, typer.Option(help="The architecture to compile for.")]
OwnArch = Annotated[str | None, typer.Option(help="By default the GPU's, or sm_90.")]
Records = Annotated[Path | None, typer.Option(help="A folder of tuning records to follow.")]
Sizes = Annotated[
    list[str] | None, typer.Option("--size", help="NAME=VALUE for a symbolic size or a scalar.")
]
Function = Annotated[str | None, typer.Option(help="The function to run. By default main, or the only one.")]
WorkDir = Annotated[Path, typer.Option(help="The folder for the records. Running again resumes.")]
Page = Annotated[Path | None, typer.Option(help="Also write the report to this file, as one page.")]


class Form(StrEnum):
    cuda = "cuda"
    ptx = "ptx"
    sass = "sass"


def _working(words: str) -> Any:
    """A spinner on a terminal, and nothing in a log."""
    return Console(stderr=True).status(words)


def _target(arch: str | None) -> Any:
    target = cuda_target(arch := arch or ("sm_90" if gpu.why_no_gpu() else gpu.architecture()))
    nvrtc.require_known(arch)
    return target


def _options(records: Path | None) -> ma.Options | None:
    """None leaves the module the options that it may carry."""
    return ma.Options(records=records) if records else None


def _sizes(pairs: list[str] | None) -> dict[str, Any]:
    try:
        items = (pair.split("=") for pair in pairs or ())
        return {name: int(value) if value.lstrip("-").isdigit() else float(value) for name, value in items}
    except ValueError:
        raise ma.MemaccessError(f"--size takes NAME=NUMBER, and got {pairs}.") from None


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise ma.MemaccessError(f"Cannot write {path}: {error.strerror}.") from None


@app.command()
def demo(arch: OwnArch = None) -> None:
    """Show the CUDA that each lever changes, and check it. With a GPU, also time it."""
    run_demo(str(_target(arch).attrs["arch"]))


@app.command()
def explain(
    file: File,
    arch: Arch = "sm_90",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Page = None,
    records: Records = None,
) -> None:
    """Say what is done to each access, barrier and loop, and why not more."""
    target = _target(arch)
    mod = load(file).mod
    with _working("Compiling and assembling"):
        report = ma.explain(mod, target, options=_options(records))
        output = report.to_json() if as_json else str(report)
    if html:
        _write(html, report.to_html())
    print(output)


@app.command()
def show(
    file: File,
    emit: Annotated[Form, typer.Option(help="What to print.")] = Form.cuda,
    arch: Arch = "sm_90",
    diff: Annotated[bool, typer.Option("--diff", help="Print how it differs from stock TVM's.")] = False,
    records: Records = None,
) -> None:
    """Print the generated code."""
    target = _target(arch)
    mod = load(file).mod
    options = _options(records)
    with _working("Compiling"):
        if emit != Form.cuda:
            translate = toolchain.to_ptx if emit == Form.ptx else toolchain.to_sass
            output = translate(driver.cuda_source(ma.compile(mod, target, options=options)), arch)
            if diff:
                stock = translate(driver.cuda_source(compile_baseline(mod, target)), arch)
                output = "\n".join(diff_of(stock.splitlines(), output.splitlines()))
        elif diff:
            report = ma.explain(mod, target, options=options)
            output = "\n".join(line for name in report.functions for line in report.diff(name))
        else:
            output = readable_cuda(mod, target, options)
    print(output or "It is the same as stock TVM's.")


@app.command()
def export(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .cu file to write.")],
    arch: Arch = "sm_90",
    name: Annotated[
        str | None, typer.Option(help="The launcher's name for main. By default run_main.")
    ] = None,
    records: Records = None,
) -> None:
    """Write one CUDA file, with a launcher for each function, that builds with nvcc alone."""
    target = _target(arch)
    if output.exists() and file.exists() and output.samefile(file):
        raise ma.MemaccessError(f"{output} is the file to read. Give -o another name.")
    mod = load(file).mod
    with _working("Compiling"):
        source = ma.export_cuda(mod, target, name=name, options=_options(records))
    _write(output, source)


@app.command()
def check(
    file: File, arch: OwnArch = None, size: Sizes = None, records: Records = None, function: Function = None
) -> None:
    """Check the results on the GPU, or without one in the simulator, which also finds races.

    It uses the file's inputs() and reference(*inputs), or else random data and stock TVM's results,
    with 16-bit sums kept in float32.
    """
    target = _target(arch)
    loaded = load(file, function)
    with _working("Checking"):
        outcome = run_check(loaded, target, _sizes(size), _options(records))
    print(outcome)


@app.command()
def bench(
    file: File,
    size: Sizes = None,
    cold: Annotated[bool, typer.Option("--cold", help="Empty L2 before each call.")] = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="Also time each kernel.")] = False,
    html: Page = None,
    records: Records = None,
    function: Function = None,
    arch: OwnArch = None,
) -> None:
    """Check the results, and time the kernel beside stock TVM's. It is a finding if ours is slower."""
    loaded = load(file, function)
    options = _options(records)
    gpu.require_cupy("bench")
    target = _target(arch)
    with _working("Checking and timing"):
        outcome = run_check(loaded, target, _sizes(size), options)
        args = arguments_of(loaded, _sizes(size))
        result = ma.benchmark(
            loaded.mod, target, *args, l2="cold" if cold else "warm", kernels=kernels, options=options
        )
        if html:
            _write(html, ma.explain(loaded.mod, target, options=options).to_html(result))
    print(f"{outcome}\n{result}")
    ours, stock = result.ours, result.stock
    if stock and ours.micros > stock.micros * (1 + max(0.03, ours.spread, stock.spread)):
        raise typer.Exit(FINDING)


@app.command()
def tune(file: File, work_dir: WorkDir = Path("tuning"), size: Sizes = None, arch: OwnArch = None) -> None:
    """Measure variants of each kernel, and record the best for --records."""
    loaded = load(file)
    gpu.require_cupy("tune")
    args = loaded.inputs() if loaded.inputs and not driver.is_relax(loaded.mod) else ()
    for trial in ma.tune(loaded.mod, _target(arch), work_dir, *args, sizes=_sizes(size)):
        if trial.best:
            print(f"{trial.function}: {trial.choice}, {trial.micros:.1f} µs")


@app.command()
def doctor() -> None:
    """Show the versions, the compiler and the GPU, and anything that is known not to work."""
    findings = list(health.findings())
    print("\n".join(f"{verdict:<8} {subject:<15} {words}" for verdict, subject, words in findings))
    if any(verdict == "problem" for verdict, *_ in findings):
        raise typer.Exit(FINDING)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="tvm-memaccess")
    except Exception as error:
        is_finding = isinstance(error, ma.CheckError | ma.SimulationError)
        words = error if isinstance(error, ma.MemaccessError) else f"TVM failed: {last_line(error)}"
        print(f"error: {words}", file=sys.stderr)
        sys.exit(FINDING if is_finding else BAD_INPUT)
