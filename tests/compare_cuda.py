"""Compares the generated CUDA with that of another commit: python -m tests.compare_cuda COMMIT

It compiles every example, acceptance case and benchmark, and some generated kernels, and prints a diff for
each that differs. It needs no GPU. ResNet-18 is included where torch is installed.
"""

import argparse
import difflib
import functools
import importlib
import json
import multiprocessing
import random
import shutil
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tvm_memaccess as ma
from benchmarks.workloads import attention, dlight_kernels, llama, products, scheduled, searched, sweep
from schedules import convolution, gemv_chain
from tvm_memaccess.core.choices import KEY, Choice
from tvm_memaccess.demo.kernels import LEVERS

from .cases import CASES
from .fuzz_rules import random_computation, settings
from .support.compiled import TARGET, cuda, parse
from .support.generator import random_kernel

ROOT = Path(__file__).parent.parent


def examples():
    for path in sorted([*ROOT.glob("schedules/*.py"), *ROOT.glob("intrinsics/*.py")]):
        module = importlib.import_module(name := f"{path.parent.name}.{path.stem}")
        if hasattr(module, "schedule") or hasattr(module, "main"):
            yield name, lambda m=module: cuda(m.main if hasattr(m, "main") else m.schedule().mod)
    yield "schedules.gemv_chain", lambda: cuda(ma.keep_in_l2(gemv_chain.chain(), TARGET, ["W0", "W1"]))
    for case in CASES:
        yield f"case {case.name}", lambda c=case: cuda(c.build(), c.arch)


def benchmarks():
    for work in [*(make() for make in LEVERS.values()), *dlight_kernels.full_size()]:
        yield f"dlight {work.name}", lambda w=work: cuda(w.func, rules=False)
    for work in dlight_kernels.full_size():
        yield f"rule {work.name}", lambda w=work: cuda(w.func)
    for work in [*sweep.SWEEP, *products.MATMULS]:
        yield f"rule {work}", lambda w=work: cuda(w.func)
    for work in attention.ATTENTION:
        yield f"attention {work}", lambda w=work: cuda(w.func(TARGET))
    for shape in scheduled.CONVOLUTIONS:
        yield f"convolution {shape}", lambda s=shape: cuda(convolution.schedule(s).mod)
    for name, (blocks, _, _, body) in scheduled.CHOICES.items():
        yield f"choice {name}", lambda args=(blocks, body): cuda(scheduled.row_kernel(*args))
    for size in scheduled.SPLIT_K_SIZES:
        yield f"round trip {size}", lambda s=size: cuda(scheduled.asynchronous_split_k(*s))
    for loop in scheduled.STAGED_LOOPS:
        for via in (None, "bulk"):
            func = scheduled.staged_sum(*loop)[0].with_attr(KEY, Choice(via=via).encode())
            yield f"route {loop} {via}", functools.partial(cuda, func)
    for name, (operator, shapes, _) in searched.OPERATORS.items():
        sample = functools.partial(searched.sampled, operator, shapes, 3, "sm_90")
        yield f"searched {name}", lambda s=sample: "".join(map(cuda, s()))
    yield "model Llama", lambda: cuda(llama.llama(llama.Shape(), TARGET)[0])
    if importlib.util.find_spec("torch"):
        resnet = "benchmarks.workloads.resnet"
        yield "model ResNet-18", lambda: cuda(importlib.import_module(resnet).resnet()[0])


def generated(count):
    def computation(seed):
        arch, options = settings(seed)
        return cuda(random_computation(seed).func, arch, rules=options.rules, device=options.device)

    for seed in range(count):
        yield f"kernel {seed}", lambda s=seed: cuda(parse(random_kernel(random.Random(s)).script))
        yield f"computation {seed}", functools.partial(computation, seed)


@functools.cache
def builds(count):
    return dict([*examples(), *benchmarks(), *generated(count)])


def _built(count, name):
    """A refusal to compile is recorded too, as is each warning."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", ma.MemaccessWarning)
        try:
            source = builds(count)[name]()
        except ma.MemaccessError as error:
            source = f"raises: {error}"
    return source + "".join(f"\nwarns: {w.message}" for w in warned if w.category is ma.MemaccessWarning)


def record(options):
    names = [name for name in builds(options.count) if options.k in name]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        return dict(zip(names, pool.map(functools.partial(_built, options.count), names), strict=True))


def record_at(commit, options):
    """The commit's own copy of this command runs, since it knows that commit's modules."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "tree.tar")
        subprocess.run(["git", "archive", "-o", archive, "--end-of-options", commit], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder)
        flags = ["--save", "cuda.json", f"-k={options.k}", f"--count={options.count}"]
        subprocess.run([sys.executable, "-m", "tests.compare_cuda", *flags], cwd=folder, check=True)
        return json.loads(Path(folder, "cuda.json").read_text())


def differences(before, after):
    """The lines of a unified diff, for each build that both sides have and that differs."""
    changed = (name for name in after if before.get(name, after[name]) != after[name])
    pairs = {name: (before[name].splitlines(), after[name].splitlines()) for name in changed}
    return {name: list(difflib.unified_diff(*pair, name, name, lineterm="")) for name, pair in pairs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", nargs="?", help="a commit, or a file that --save wrote")
    parser.add_argument("--save", type=Path, help="write this tree's CUDA to a file, to compare with later")
    parser.add_argument("-k", default="", metavar="TEXT", help="only builds whose name contains TEXT")
    parser.add_argument("--count", type=int, default=150, help="generated kernels, and as many computations")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    if not (base := options.base) and not options.save:
        parser.error("give a commit to compare with, or --save")
    before = base and (
        json.loads(Path(base).read_text()) if Path(base).is_file() else record_at(base, options)
    )
    after = record(options)
    if options.save:
        options.save.write_text(json.dumps(after))
    if base:
        found, shared = differences(before, after), before.keys() & after.keys()
        print(*(line for lines in found.values() for line in lines), sep="\n")
        print(f"{len(found)} of {len(shared)} builds differ", *found, sep="\n  ")
        sys.exit(bool(found) or not shared)


if __name__ == "__main__":
    main()
