"""Fails if compute-sanitizer flags a mutant that the simulator passes.

python -m tests.sanitize_mutants

It runs every such mutant, and as a control some that the simulator flags. Kernels start from a small
C++ program, since racecheck can crash a Python process as it reports.
"""

import functools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tvm_memaccess.build import toolchain
from tvm_memaccess.passes.codegen.emit import emit
from tvm_memaccess.simulator.arguments import Arguments
from tvm_memaccess.simulator.function import Simulator
from tvm_memaccess.simulator.memory import Pointer

# isort: split
import tvm

from .simulator.test_mutants import SUBJECTS
from .support.compiled import TARGET
from .support.mutants import mutants, verdict

CONTROLS = [
    *(f"hazard: {name}" for name in ("xor in warp", "write after write", "back edge across warps")),
    *("pipeline: vector", "shuffle: rotate", "teams: neighbouring warps", "reduction: 100 threads", "wmma"),
]


def command(mutant, args, folder):
    """Writes the cubin and the arrays, and returns the launcher's arguments."""
    device = tvm.tirx.get_tir_pipeline("s_tir")[2]()(
        tvm.IRModule({"main_kernel": emit(mutant["main_kernel"])})
    )
    source = tvm.get_global_func("target.build.cuda")(device, TARGET).inspect_source("cuda")
    (cubin := folder / "kernel.cubin").write_bytes(toolchain.to_cubin(source, "sm_90"))
    (job,) = Simulator(mutant).jobs("main", Arguments(mutant["main"], args))
    words = [cubin, *job.grid, *job.shape, 48 << 10 if "extern __shared__" in source else 0]
    for value in job.given.values():
        if isinstance(value, Pointer):
            value.memory.data.tofile(path := folder / value.memory.name)
        words.append(path if isinstance(value, Pointer) else f"={value.data[0, 0]}")
    return list(map(str, words))


def sanitizer_verdict(launcher, words, tool):
    run = ["compute-sanitizer", "--tool", tool, "--print-limit", "1", launcher, *words]
    try:
        output = subprocess.run(run, capture_output=True, text=True, timeout=60).stdout
    except subprocess.TimeoutExpired:
        return "times out"
    summary = re.search(r"(?:RACECHECK|ERROR) SUMMARY: (\d+)", output)
    return "crashes" if not summary else "flags" if int(summary[1]) else "passes"


def compare(launcher, name):
    tvm.register_global_func("tvm_callback_cuda_compile", lambda *_: b"//", override=True)  # NVRTC runs once.
    func, runs, options = SUBJECTS[name]()
    rows = []
    for label, mutant in mutants(func, **options):
        ours, theirs = "flags" if verdict(mutant, runs[:1]) else "passes", "not run"
        if ours == "passes" or name in CONTROLS:
            with tempfile.TemporaryDirectory() as folder:
                words = command(mutant, runs[0], Path(folder))
                theirs = sanitizer_verdict(launcher, words, "synccheck" if "mask" in label else "racecheck")
        rows.append((name, label, ours, theirs))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    return rows


def main():
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool() as pool:
        source, launcher = Path(__file__).parent / "support" / "launcher.cu", f"{folder}/launcher"
        subprocess.run(["nvcc", source, "-o", launcher, "-lcuda"], check=True)
        rows = [
            row
            for found in pool.imap_unordered(functools.partial(compare, launcher), SUBJECTS)
            for row in found
        ]
    print("| mutation | simulator | compute-sanitizer | mutants |\n|---|---|---|--:|")
    counts = Counter((label.rpartition(" ")[0], ours, theirs) for _, label, ours, theirs in rows)
    for key, count in sorted(counts.items()):
        print("|", " | ".join(key), "|", count, "|")
    missed = [f"{name}: {label}" for name, label, ours, theirs in rows if ours == "passes" != theirs]
    sys.exit(f"The simulator misses {missed}" if missed else 0)


if __name__ == "__main__":
    main()
