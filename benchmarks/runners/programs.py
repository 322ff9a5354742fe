"""Programs that people write around a model, through the back end and Inductor.

Runs after the first are timed by the wall clock, host and all, and are compared with an eager run.
"Graphs" is mode="reduce-overhead".
"""

import functools

import torch

from ..harness.isolation import alone
from ..harness.tables import table
from ..harness.torch_timing import (
    INDUCTOR,
    OURS,
    backend_named,
    distance,
    first_call,
    measure_each_build,
    micros,
    slowest_kernels,
)
from ..workloads.torch_programs import PROGRAMS

TOLERANCE = 0.03


def measure(name, build, kernels):
    make, mode, _ = PROGRAMS[name]

    def program(compile_):
        torch.manual_seed(0)
        with torch.device("cuda"):
            return make(compile_)

    eager = program(functools.partial(lambda model: model))
    run = program(functools.partial(torch.compile, backend=backend_named(build), mode=mode))
    _, first, warned = first_call(run)
    for _ in range(3):
        run()
    row = {"first": first, "warned": warned, "error": distance(run(), eager())}
    row["compiles"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with alone():
        row["micros"] = micros(run)
        if build == INDUCTOR:
            row["eager"] = micros(eager)
        if kernels:
            row["slowest"] = slowest_kernels(run, kernels)
    return row


def report(results):
    rows = []
    misses = []
    for name, builds in results.items():
        if failures := [row["failed"] for row in builds.values() if "failed" in row]:
            misses.append(f"{name}: {failures[0]}")
        if failures or len(builds) < 2:
            continue
        ours, theirs = builds[OURS], builds[INDUCTOR]
        ratio = theirs["micros"] / ours["micros"]
        times = (f"{time:.0f}" for time in (theirs["eager"], theirs["micros"], ours["micros"]))
        firsts = (f"{row['first']:.0f} s, {row['compiles']}" for row in (theirs, ours))
        rows.append([name, *times, f"{ratio:.2f}", *firsts, f"{ours['error']:.0e}"])
        if (
            ratio < PROGRAMS[name][2]
            or ours["compiles"] > theirs["compiles"]
            or not ours["error"] <= TOLERANCE
        ):
            misses.append(f"{name} misses a target")
    times = "eager µs", "Inductor µs", "ours µs", "speed-up"
    table(["program", *times, "Inductor's first run and compiles", "ours", "our error"], rows)
    return misses


def workloads():
    return {"programs": list(PROGRAMS)}


def run(chosen, options):
    return report(measure_each_build(measure, chosen["programs"], options))
