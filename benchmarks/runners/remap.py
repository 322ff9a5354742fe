"""Other people's schedules, lowered by stock TVM and by our passes."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable

import tvm

import tvm_memaccess as ma
from tvm_memaccess.build.stock import as_stock, compile_baseline
from tvm_memaccess.core.choices import KEY, Choice
from tvm_memaccess.runtime.check import compare
from tvm_memaccess.runtime.program import Program

from ..harness.measure import target, timed
from ..harness.tables import (
    by_family,
    least_speed_up,
    mean_speed_up,
    record,
    speed_up,
    spread_cell,
    table,
    time_cells,
)
from ..harness.workers import gpu_turn, measured_in_turns
from ..workloads import dlight_kernels, searched
from ..workloads.attention import ATTENTION, Attention
from ..workloads.products import MATMULS
from ..workloads.sweep import SWEEP, Entry
from .matmuls import PAUSE

PARTS = "eight", "sweep", "compute", "awkward"
TARGETS = {"sweep": 2.6, "compute": 1.35}  # geometric means over stock TVM
OF_THE_RULES = 0.9  # of their speed, for each of the eight
AWKWARD = [
    Entry("column max", 100000, 1000, "float32"),
    Entry("column sum", 100000, 1000, "float32", "m"),
    Entry("row sum", 8192, 3001, "float32", "n"),
    Entry("softmax", 262144, 300, "float32", "mn"),
    Entry("transpose", 5001, 12000, "float32"),
]
LARGE = 1 << 20  # bytes, from which a kernel counts in its part's mean
SAMPLES = 6  # of MetaSchedule's, for each operator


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
    """By name."""
    found = []
    for w in dlight_kernels.memory_bound():
        found.append(Work("eight", "", w.name, lambda w=w: w.func, _checked(w.inputs, w.reference)))
    for part, entries in ("sweep", SWEEP), ("awkward", AWKWARD):
        for e in entries:
            data = _checked(e.inputs, e.operator.reference)
            found.append(Work(part, e.operator.family, str(e), lambda e=e: e.func, data))
    for m in list(MATMULS)[:4]:
        data = _checked(m.inputs, m.reference)
        pause = PAUSE if m.dtype == "float16" else 0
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
        name = f"{a}, with RoPE" if rotary else str(a)
        data = functools.partial(_attention, a, rotary)
        output = -6 if a.kind == "decode" else -7
        found.append(Work("compute", "Relax's attention", name, lambda a=a: a.func(target()), data, output))
    return {work.name: work for work in found}


def _lowered(mod, options):
    """By our passes alone. `ma.compile` would put our own attention in place of Relax's."""
    return tvm.compile(options.attach(mod), target(), tir_pipeline="memaccess")


def measure(kernel, choices):
    """None if MetaSchedule drew too few asynchronous schedules to give this sample."""
    import cupy

    work = works()[kernel]
    if (source := work.mod()) is None:
        return None
    mod = as_stock(source, target())
    builds = {
        "stock": compile_baseline(mod, target()),
        "unmapped": _lowered(mod, ma.Options(remap=False)),
        "ours": _lowered(mod, ma.Options()),
    }
    if work.part != "compute":
        builds["rules"] = ma.compile(source, target())
    for choice in choices:
        forced = next(iter(mod.functions.values())).with_attr(KEY, choice.encode())
        builds[str(choice)] = ma.compile(forced, target())
    with gpu_turn():
        args, wanted = work.data(cupy)
        launches = {}
        results = {}
        for name, build in builds.items():
            program = Program(mod, build)
            args = program.completed(cupy, args)
            args[work.output].fill(91)
            launches[name] = program.bind(args)
            launches[name]()
            results[name] = args[work.output].copy()
        compare(cupy, work.name, results["ours"], wanted.reshape(results["ours"].shape), None)
        bits = [result.view("uint8") for name, result in results.items() if name not in ("stock", "rules")]
        is_equal = all(bool((each == bits[0]).all()) for each in bits)
        size = sum(getattr(arg, "nbytes", 0) for arg in args)
        times = timed(launches, 5, pause=work.pause)
        del args, wanted, launches, results, bits
        cupy.get_default_memory_pool().free_all_blocks()
    return {
        "part": work.part,
        "family": work.family,
        "name": work.name,
        "bytes": size,
        "equal": is_equal,
        "times": times,
    }


def report(part, rows):
    """Prints a part's tables, and returns what misses its target."""
    headers = {"stock": "stock TVM", "unmapped": "`remap=False`", "ours": "memaccess", "rules": "unscheduled"}
    lines = []
    misses = []
    for row in rows:
        times = row["times"]
        ratio = speed_up(times, "stock", "ours")
        lines.append([row["name"], *time_cells(times), f"{ratio:.2f}", spread_cell(times, ["stock", "ours"])])
        if times["ours"].is_slower_than(times["stock"]):
            misses.append(f"{row['name']} is slower")
        if part == "eight" and speed_up(times, "rules", "ours") < OF_THE_RULES:
            misses.append(f"{row['name']} is behind our rules")
        if not row["equal"]:
            misses.append(f"{row['name']} changes bits")
    table(["kernel", *(f"{headers.get(build, build)} µs" for build in times), "speed-up", "spread"], lines)
    large = [row for row in rows if row["bytes"] >= LARGE]
    lines = []
    for family, own in by_family(large).items():
        means = (f"{mean_speed_up(own, 'stock', build):.2f}" for build in ("unmapped", "ours"))
        lines.append([family, len(own), *means, f"{least_speed_up(own, 'stock', 'ours'):.2f}"])
    table(["family", "kernels", "mean with `remap=False`", "geometric mean", "least"], lines)
    if large and mean_speed_up(large, "stock", "ours") < TARGETS.get(part, 0):
        misses.append(f"the mean of {part}")
    return misses


def workloads():
    return {part: [name for name, work in works().items() if work.part == part] for part in PARTS}


def run(chosen, options):
    jobs = [name for names in chosen.values() for name in names]
    processes = options.jobs or max(os.cpu_count() // 2, 1)
    choices = [Choice(merge=n) for n in options.merge] + [Choice(fold=n) for n in options.fold]
    rows, misses = measured_in_turns(functools.partial(measure, choices=choices), jobs, processes)
    record(options.json, *rows)
    for part in chosen:
        if own := [row for row in rows if row["part"] == part]:
            misses += report(part, own)
    return misses
