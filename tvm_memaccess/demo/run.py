"""Shows what changes in each example's CUDA and, with a GPU, checks and times it."""

from __future__ import annotations

import difflib
import re

from rich.console import Console
from rich.syntax import Syntax

from .. import driver, toolchain
from ..options import cuda_target
from ..report.explain import explain
from ..runtime import gpu
from ..runtime.benchmark import benchmark
from ..runtime.check import check
from .kernels import LEVERS

_INSTRUCTIONS = re.compile(r"\b(?:bar\.|shfl\.|cp\.async\.|(?:ld|st)\.(?:global|shared))[\w.:]*")


def _kernel_lines(source: str) -> list[str]:
    """The kernel itself, without TVM's preamble or the casts around thread indices."""
    kernel = source[source.rindex('extern "C"') :].strip()
    return re.sub(r"\(\(int\)(\w+Idx\.\w)\)", r"\1", kernel).splitlines()


def run_demo(arch: str | None) -> None:
    console, absent = Console(highlight=False, markup=False, soft_wrap=True), gpu.why_no_gpu()
    arch = arch or ("sm_90" if absent else gpu.architecture())
    target = cuda_target(arch)
    if not absent and arch != gpu.architecture():
        absent = f"the GPU is an {gpu.architecture()}"
    for lever, make in LEVERS.items():
        example = make()
        console.rule(f"{lever}: {example.name}")
        console.print(f"{example.summary}\n\n{explain(example.func, target)}\n")
        sources = {
            "stock TVM": driver.cuda_source(driver.compile_baseline(example.func, target)),
            "memaccess": driver.cuda_source(driver.compile(example.func, target)),
        }
        before, after = map(_kernel_lines, sources.values())
        diff = difflib.unified_diff(before, after, "stock TVM", "memaccess", lineterm="")
        console.print(
            Syntax("\n".join(diff), "diff", background_color="default", word_wrap=True), soft_wrap=False
        )
        console.print()
        for name, source in sources.items():
            used = dict.fromkeys(_INSTRUCTIONS.findall(toolchain.to_ptx(source, arch)))
            console.print(f"PTX, {name}: {'  '.join(used)}")
        if not absent:
            inputs = example.inputs(gpu.require_cupy("The demo"))
            check(example.func, target, *inputs, reference=example.reference)
            console.print(f"\nThe results match CuPy.\n{benchmark(example.func, target, *inputs)}")
        console.print()
    if absent:
        console.print(f"Compiled for {arch}. Nothing was run or timed: {absent}.")
