"""Shows what changes in each example's CUDA and checks it; with a GPU, times it too."""

import re
import textwrap

import numpy as np
from rich.console import Console
from rich.syntax import Syntax
from tvm.target import Target

from ..build import driver, toolchain
from ..build.stock import compile_baseline
from ..core.arch import cuda_target
from ..report.explain import explain
from ..runtime import gpu
from ..runtime.benchmark import benchmark
from ..runtime.check import check
from ..runtime.simulate import simulate
from .kernels import LEVERS, SMALL, Example

_INSTRUCTIONS = re.compile(r"\b(?:bar\.|shfl\.|cp\.async\.|(?:ld|st)\.(?:global|shared))[\w.:]*")


def _simulate(example: Example, target: Target) -> None:
    inputs = example.inputs(np)
    wanted = example.reference(*inputs)
    got = np.full(wanted.shape, np.nan, np.float32)
    simulate(example.func, target, *inputs, got)
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


def wrapped(text: str, width: int) -> str:
    """Breaks long lines at spaces, and indents each continuation by four more than its line."""
    lines = []
    for line in text.split("\n"):
        indent = " " * min(len(line) - len(line.lstrip()) + 4, width // 2)
        lines += textwrap.wrap(line, width, subsequent_indent=indent, break_on_hyphens=False) or [""]
    return "\n".join(lines)


def run_demo(arch: str) -> None:
    console = Console(highlight=False, markup=False)
    why_untimed = gpu.why_no_gpu()
    target = cuda_target(arch)

    def say(text: str) -> None:
        console.print(wrapped(text, console.width))

    if not why_untimed and arch != gpu.architecture():
        why_untimed = f"the GPU is an {gpu.architecture()}"
    for lever, make in LEVERS.items():
        example = make()
        console.rule(f"{lever}: {example.name}")
        report = explain(example.func, target)
        say(f"{example.summary}\n\n{report}\n")
        sources = {
            "stock TVM": driver.cuda_source(compile_baseline(example.func, target)),
            "memaccess": driver.cuda_source(driver.compile(example.func, target)),
        }
        diff = [line for name in report.functions for line in report.diff(name)]
        console.print(Syntax("\n".join(diff), "diff", background_color="default", word_wrap=True))
        console.print()
        for name, source in sources.items():
            used = dict.fromkeys(_INSTRUCTIONS.findall(toolchain.to_ptx(source, arch)))
            say(f"PTX, {name}: {'  '.join(used)}")
        if why_untimed:
            _simulate(make(*SMALL[lever]), target)
            say("\nIn the simulator, a smaller launch has no race and matches NumPy.")
        else:
            inputs = example.inputs(gpu.require_cupy("The demo"))
            check(example.func, target, *inputs, reference=example.reference)
            say(f"\nThe results match CuPy.\n{benchmark(example.func, target, *inputs)}")
        console.print()
    if why_untimed:
        say(f"Compiled for {arch}. Nothing was timed: {why_untimed}.")
