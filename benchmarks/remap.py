"""Other people's schedules, lowered by stock TVM and by our passes: python -m benchmarks.remap"""

import argparse
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tvm_memaccess as ma
from tvm_memaccess.build import driver
from tvm_memaccess.core.choices import KEY, Choice
from tvm_memaccess.runtime import gpu
from tvm_memaccess.runtime.check import compare
from tvm_memaccess.runtime.program import Program

from . import dlight_kernels, searched
from .attention import Attention
from .measure import table, target, timed
from .pipelines import MATMULS, PAUSE
from .sweep import SWEEP

TARGETS = {"eight": 1.6, "sweep": 1.4, "compute": 1.25}  # geometric means over stock TVM
LARGE = 1 << 20  # bytes, from which a kernel counts in its part's mean
SAMPLES = 6  # of MetaSchedule's, for each operator
ATTENTION = [
    Attention("prefill", (1024,)),
    Attention("decode", (2048,) * 16),
    Attention("decode", (512,) * 128),
]


@dataclasses.dataclass(frozen=True)
class Work:
    """`data(cupy)` gives the arguments, or the leading ones, and the result wanted in `output`."""

    part: str
    family: str
    name: str
    mod: Callable
    data: Callable
    output: int = -1
    pause: float = 0


def _checked(inputs, reference):
    return lambda xp: (arrays := inputs(xp), reference(*arrays))


def _sample(operator, shapes, number):
    mods = searched.sampled(operator, shapes, 3 * SAMPLES, str(target().attrs["arch"]))
    return next(itertools.islice(filter(searched.is_asynchronous, mods), number, None), None)


def _attention(work, rotary, xp):
    args = work.arguments(xp, rotary)
    return list(args.values()), work.reference(xp, args)


@functools.cache
def works():
    found = []
    for w in [*dlight_kernels.full_size()[:7], dlight_kernels.gemv(28672, 8192, "float32")]:
        found.append(Work("eight", "", w.name, lambda w=w: w.func, _checked(w.inputs, w.reference)))
    for e in SWEEP:
        data = _checked(e.inputs, e.operator.reference)
        found.append(Work("sweep", e.operator.family, str(e), lambda e=e: e.func, data))
    for m in list(MATMULS)[:4]:
        data, pause = _checked(m.inputs, m.reference), PAUSE * (m.dtype == "float16")
        found.append(
            Work("compute", "dlight's matmuls", f"matmul {m}", lambda m=m: m.func, data, pause=pause)
        )
    for name, (operator, shapes, reference) in searched.OPERATORS.items():
        data = _checked(lambda xp, shapes=shapes: [xp.random.random(s, "float32") for s in shapes], reference)
        for number in range(SAMPLES):
            mod = functools.partial(_sample, operator, shapes, number)
            found.append(Work("compute", "MetaSchedule's samples", f"{name}, sample {number + 1}", mod, data))
    kernels = [*ATTENTION, Attention("ragged prefill", (1024,))]
    for a, rotary in [*((a, 0) for a in kernels), *((a, 1) for a in ATTENTION[:2])]:
        name, data = f"{a}{', with RoPE' * rotary}", functools.partial(_attention, a, rotary)
        output = -6 if a.kind == "decode" else -7
        found.append(Work("compute", "Relax's attention", name, lambda a=a: a.func(target()), data, output))
    return found


def _start(lock):
    global on_the_gpu
    on_the_gpu = lock


def measure(number, factors):
    """Workers compile side by side, and take turns on the GPU."""
    import cupy

    work = works()[number]
    if (source := work.mod()) is None:
        return None
    mod = driver.as_stock(source, target())
    builds = {
        "stock": driver.compile_baseline(mod, target()),
        "unmapped": ma.compile(mod, target(), options=ma.Options(remap=False)),
        "ours": ma.compile(mod, target()),
    }
    for factor in factors:
        forced = next(iter(mod.functions.values())).with_attr(KEY, Choice(merge=factor).encode())
        builds[f"merge={factor}"] = ma.compile(forced, target())
    with on_the_gpu:
        (args, wanted), launches, results = work.data(cupy), {}, {}
        for name, build in builds.items():
            program = Program(mod, build)
            args = program.completed(cupy, args)
            args[work.output].fill(91)
            launches[name] = program.bind(args)
            launches[name]()
            results[name] = args[work.output].copy()
        compare(cupy, work.name, results["ours"], wanted.reshape(results["ours"].shape), None)
        bits = [result.view("uint8") for name, result in results.items() if name != "stock"]
        is_equal = all(bool((each == bits[0]).all()) for each in bits)
        size = sum(getattr(arg, "nbytes", 0) for arg in args)
        times = timed(launches, 5, pause=work.pause)
        del args, wanted, launches, results, bits
        cupy.get_default_memory_pool().free_all_blocks()
    return {
        "part": work.part,
        "family": work.family,
        "kernel": work.name,
        "bytes": size,
        "equal": is_equal,
        "times": times,
    }


def _measured(number, factors):
    """One kernel's failure does not cost the others' results."""
    try:
        return measure(number, factors)
    except Exception as error:
        return f"{works()[number].name} fails: {' '.join(str(error).split())[-300:]}"


def _ratio(row, build="ours"):
    return row["times"]["stock"].micros / row["times"][build].micros


def report(part, rows):
    """Prints a part's tables, and returns what misses its target."""
    headers = {"stock": "stock TVM", "unmapped": "`remap=False`", "ours": "memaccess"}
    table(
        ["kernel", *(f"{headers.get(name, name)} µs" for name in rows[0]["times"]), "speed-up", "spread"],
        (
            [
                row["kernel"],
                *(f"{time.micros:.1f}" for time in row["times"].values()),
                f"{_ratio(row):.2f}",
                f"{max(row['times'][name].spread for name in ('stock', 'ours')):.1%}",
            ]
            for row in rows
        ),
    )
    large, families = [row for row in rows if row["bytes"] >= LARGE], {}
    for family, row in [
        *((row["family"], row) for row in large if row["family"]),
        *(("all", r) for r in large),
    ]:
        families.setdefault(family, []).append(row)
    means = {
        f: [statistics.geometric_mean(_ratio(r, b) for r in rs) for b in ("unmapped", "ours")]
        for f, rs in families.items()
    }
    table(
        ["family", "kernels", "mean with `remap=False`", "geometric mean", "least"],
        (
            [f, len(rs), *(f"{m:.2f}" for m in means[f]), f"{min(map(_ratio, rs)):.2f}"]
            for f, rs in families.items()
        ),
    )
    misses = [
        f"{row['kernel']} is slower"
        for row in rows
        if row["times"]["ours"].is_slower_than(row["times"]["stock"])
    ]
    misses += [f"{row['kernel']} changes bits" for row in rows if not row["equal"]]
    return misses + [f"the mean of {part}"] * bool(large and means["all"][1] < TARGETS[part])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*TARGETS, []], help="by default, all")
    parser.add_argument("-k", action="append", metavar="TEXT", help="only kernels whose name contains TEXT")
    parser.add_argument(
        "--merge", type=int, action="append", default=[], metavar="N", help="also merge N blocks"
    )
    parser.add_argument(
        "--jobs", type=int, default=max(os.cpu_count() // 2, 1), help="processes that compile"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    target()
    parts, texts = options.parts or TARGETS, options.k or [""]
    numbers = [
        i for i, work in enumerate(works()) if work.part in parts and any(t in work.name for t in texts)
    ]
    if not numbers:
        sys.exit(f"No kernel's name contains any of {texts}.")
    with ProcessPoolExecutor(options.jobs, spawn, _start, (spawn.Lock(),)) as pool:
        results = list(pool.map(functools.partial(_measured, factors=options.merge), numbers))
    rows, failures = ([result for result in results if isinstance(result, kind)] for kind in (dict, str))
    by_part = {part: [row for row in rows if row["part"] == part] for part in parts}
    misses = failures + [miss for part, own in by_part.items() if own for miss in report(part, own)]
    print(gpu.device_name())
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1, default=dataclasses.asdict))
    sys.exit(f"Below target: {misses}" if misses else 0)


if __name__ == "__main__":
    main()
