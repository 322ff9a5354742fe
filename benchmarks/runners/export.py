"""What `ma.export_cuda` writes, built by nvcc, beside what `ma.compile` builds."""

import functools
import statistics

import tvm_memaccess as ma
from intrinsics import dispatch, int4_matmul, quantise
from tests.support.exported import Exported
from tvm_memaccess.build.stock import as_stock
from tvm_memaccess.runtime.program import Program

from ..harness.measure import target, timed
from ..harness.tables import record, speed_up, spread_cell, table, time_cells
from ..harness.workers import measured
from ..workloads import dlight_kernels
from ..workloads.attention import ATTENTION
from ..workloads.products import MATMULS
from ..workloads.sweep import SWEEP
from .matmuls import PAUSE


@functools.cache
def works():
    """By name: a function that gives the module, and one that gives its leading arguments."""
    found = {str(w): (lambda w=w: w.func, w.inputs) for w in [*SWEEP, *MATMULS]}
    for w in dlight_kernels.full_size():
        found[f"dlight's {w.name}"] = lambda w=w: as_stock(w.func, target()), w.inputs
    for a in ATTENTION:
        found[str(a)] = lambda a=a: a.func(target()), lambda xp, a=a: list(a.arguments(xp, 0).values())
    sized = {
        "int4_matmul.py": (int4_matmul.matmul, (28672, 8192, 2), int4_matmul.inputs, (28672, 8192)),
        "dispatch.py": (dispatch.dispatch, (32768, 7168, 528, 3), dispatch.inputs, (32768, 7168, 528)),
        "quantise.py": (quantise.quantise, (32768, 4096), quantise.inputs, (32768, 4096)),
    }
    for name, (make, sizes, inputs, shape) in sized.items():
        found[name] = functools.partial(make, *sizes), functools.partial(inputs, *shape)
    return found


def build(name):
    mod = works()[name][0]()
    return Program(mod, ma.compile(mod, target())), Exported(mod, target())


def measure(name, built):
    import cupy

    program, exported = built
    args = program.completed(cupy, works()[name][1](cupy))
    copies = [arg.copy() if hasattr(arg, "copy") else arg for arg in args]
    launches = {"compiled": program.bind(args), "exported": exported.bind(copies)}
    for launch in launches.values():
        launch()
    pairs = (pair for pair in zip(args, copies, strict=True) if hasattr(pair[0], "view"))
    is_equal = all(bool((a.ravel().view("uint8") == b.ravel().view("uint8")).all()) for a, b in pairs)
    launches["exported"] = exported.bind(args)  # Where an array lies can change a kernel's time.
    pause = PAUSE if "matmul" in name or name in map(str, MATMULS) else 0
    return {"name": name, "equal": is_equal, "times": timed(launches, 3, pause=pause)}


def workloads():
    return {"export": list(works())}


def run(chosen, options):
    rows, misses = measured(build, measure, chosen["export"], options.jobs)
    record(options.json, *rows)
    ratios = [speed_up(row["times"], "compiled", "exported") for row in rows]
    lines = []
    for row, ratio in zip(rows, ratios, strict=True):
        times = row["times"]
        lines.append([row["name"], *time_cells(times), f"{ratio:.2f}", spread_cell(times, list(times))])
        if times["exported"].is_slower_than(times["compiled"]):
            misses.append(f"{row['name']} is slower")
        if not row["equal"]:
            misses.append(f"{row['name']} has other bits")
    table(["kernel", "`ma.compile` µs", "exported µs", "speed", "spread"], lines)
    least, median, most = min(ratios), statistics.median(ratios), max(ratios)
    print(f"{len(rows)} kernels: a median of {median:.3f}, from {least:.2f} to {most:.2f}")
    return misses
