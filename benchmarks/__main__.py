"""Prints the tables of docs/benchmarks.md and docs/caches.md, and exits with 1 if a target is missed."""

import argparse
import importlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

from tvm_memaccess.runtime import gpu

from .harness.measure import target


class Suite(NamedTuple):
    """
    Attributes:
        runners: The parts of each module in `runners/`, which is imported only if one of them is chosen.
        flags: Those of `FLAGS` that the suite takes.
        needs_cupy: Whether it is refused at once without a GPU and CuPy.
    """

    summary: str
    runners: dict[str, list[str]]
    flags: str = ""
    needs_cupy: bool = True


SUITES = {
    "pytorch": Suite(
        "the torch.compile back end on models, whole programs and PyTorch's own operator tests",
        {"zoo": ["zoo", "further", "experts", "steps"], "programs": ["programs"], "op_db": ["op-db"]},
        "--jobs --deadline --builds --kernels --plot --seeds --processes --simulate",
        needs_cupy=False,
    ),
    "models": Suite(
        "Relax models: the 1B decoder beside PyTorch, and it and ResNet-18 beside stock TVM",
        {"models": ["decoder", "stock"]},
        "--kernels --no-graph",
    ),
    "operators": Suite(
        "single operators beside PyTorch, cuBLAS and cuDNN",
        {
            "operators": ["first", "further"],
            "tensor_cores": [
                "matmul",
                "4-bit",
                "8-bit",
                "formats",
                "convolution",
                "attention",
                "decode",
                "padded",
                "tf32-matmul",
                "tf32-convolution",
            ],
        },
        "--jobs --no-inductor",
    ),
    "kernels": Suite(
        "unscheduled TensorIR beside stock TVM and other libraries",
        {"matmuls": ["matmuls"], "memory": ["eight", "sweep"]},
        "--jobs",
    ),
    "remap": Suite(
        "other people's schedules, lowered by stock TVM and by our passes",
        {"remap": ["eight", "sweep", "compute", "awkward"]},
        "--jobs --merge --fold",
    ),
    "authors": Suite(
        "the three complete kernels of intrinsics/, beside cuBLAS and a copy",
        {"authors": ["int4-matmul", "dispatch", "quantise"]},
    ),
    "tiles": Suite("the kernels of tiles/, beside our rules and Triton", {"tiles": ["tiles"]}, "--jobs"),
    "export": Suite("exported CUDA, built by nvcc, beside ma.compile's", {"export": ["export"]}, "--jobs"),
    "passes": Suite(
        "scheduled kernels with and without one rewrite or cache hint",
        {
            "passes": ["demo", "convolution", "routes", "round-trips", "choices"],
            "caches": ["reuse", "residency"],
        },
        "--l2",
    ),
    "cost": Suite(
        "what compiling costs, beside stock TVM and as programs grow; it needs no GPU",
        {"cost": ["llama", "resnet", "kernels", "growth"]},
        needs_cupy=False,
    ),
}
FLAGS = {
    "--jobs": dict(type=int, metavar="N", help="processes at a time"),
    "--deadline": dict(type=float, default=3600, metavar="SECONDS", help="for each part"),
    "--builds": dict(nargs="+", default=["memaccess", "inductor"], help="zoo, programs: the back ends"),
    "--kernels": dict(type=int, metavar="N", help="also report that many of the slowest kernels"),
    "--plot": dict(type=Path, metavar="FILE", help="zoo: also plot the speed-ups in CUDA graphs"),
    "--seeds": dict(type=int, nargs="+", default=[0], metavar="N", help="op-db: each picks other samples"),
    "--processes": dict(type=int, default=16, metavar="N", help="op-db: processes for each seed"),
    "--simulate": dict(action="store_true", help="op-db: on the CPU, in the simulator"),
    "--no-graph": dict(action="store_true", help="stock: build both sides without CUDA graphs"),
    "--no-inductor": dict(action="store_true", help="first, further: leave out torch.compile"),
    "--merge": dict(type=int, action="append", default=[], metavar="N", help="also merge N blocks"),
    "--fold": dict(type=int, action="append", default=[], metavar="N", help="also fold N threads"),
    "--l2": dict(choices=["warm", "cold"], default="warm", help="demo: the state of L2 before a call"),
}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="suite", required=True, metavar="SUITE")
    for name, suite in SUITES.items():
        parts = [part for own in suite.runners.values() for part in own]
        command = commands.add_parser(name, help=suite.summary, description=suite.summary)
        command.add_argument("parts", nargs="*", choices=[*parts, []], metavar="PART", help=", ".join(parts))
        command.add_argument("-k", action="append", metavar="TEXT", help="only workloads whose name has TEXT")
        command.add_argument("--list", action="store_true", help="print the workloads, and run none")
        command.add_argument(
            "--json", default=os.devnull, metavar="FILE", help="append a line for each result"
        )
        for flag in suite.flags.split():
            command.add_argument(flag, **FLAGS[flag])
    return parser.parse_args()


def select(suite, parts, texts):
    """Yields each runner that has work, with the chosen names of each of its parts."""
    for module, own in suite.runners.items():
        wanted = [part for part in own if not parts or part in parts]
        if not wanted:
            continue
        runner = importlib.import_module(f"benchmarks.runners.{module}")
        workloads = runner.workloads()
        chosen = {}
        for part in wanted:
            if names := [name for name in workloads[part] if any(text in name for text in texts)]:
                chosen[part] = names
        if chosen:
            yield runner, chosen


def main():
    options = parse_arguments()
    suite = SUITES[options.suite]
    work = list(select(suite, options.parts, options.k or [""]))
    if not work:
        sys.exit(f"No workload's name contains any of {options.k}.")
    if options.list:
        for _, chosen in work:
            print(*(f"{part}: {name}" for part, names in chosen.items() for name in names), sep="\n")
        return
    if suite.needs_cupy:
        target()
    misses = [miss for runner, chosen in work for miss in runner.run(chosen, options)]
    if suite.needs_cupy:
        print(gpu.device_name())
    sys.exit("\n  ".join(["Below target:", *misses]) if misses else 0)


if __name__ == "__main__":
    main()
