"""Unscheduled matmuls beside stock TVM, Triton and cuBLAS."""

import functools
import statistics

from ..harness.measure import built, plain_target, target, timed, torch_peer
from ..harness.tables import record, speed_up, spread_cell, table, time_cells
from ..harness.workers import measured
from ..workloads.products import F32, MATMULS

WORKS = {str(work): work for work in MATMULS}
PAUSE = 0.05  # before each round on tensor cores, for steady clocks
MEAN, LEAST = 1.0, 0.85  # of cuBLAS's speed, in 16 bits
BUILDS = "stock TVM", "Triton", "cuBLAS", "by `mma`", "memaccess"


def _built(name):
    import cupy
    import torch

    from ..workloads.triton_matmul import triton_matmul

    work = WORKS[name]
    inputs = work.inputs(cupy)
    result = work.reference(*inputs)
    build = functools.partial(built, work.func, inputs, result)
    launches = {"stock TVM": build(stock=True), "memaccess": build()}
    if work.dtype != F32 and plain_target().attrs["arch"] != target().attrs["arch"]:
        launches["by `mma`"] = build(of=plain_target())
    if not work.fused:
        matrices = work.matrices(*inputs)
        launches["Triton"] = torch_peer(triton_matmul, matrices, result[0])
        launches["cuBLAS"] = torch_peer(torch.mm, matrices, result[0])
    return launches


def _timed(name, launches):
    from ..workloads.triton_matmul import tune_again

    tune_again()
    if "Triton" in launches:
        launches["Triton"]()
    work = WORKS[name]
    pause = PAUSE if work.dtype != F32 and work.m * work.n > 1 << 22 else 0
    return {"name": name, "times": timed(launches, 5, graph=True, pause=pause)}


def report(rows):
    lines = []
    ratios = []
    misses = []
    for row in rows:
        work = WORKS[row["name"]]
        times = row["times"]
        lines.append([work, *time_cells(times, BUILDS), spread_cell(times, ["stock TVM", "memaccess"])])
        is_missed = speed_up(times, "stock TVM", "memaccess") < MATMULS[work]
        is_missed |= times["memaccess"].is_slower_than(times["stock TVM"])
        if work.dtype != F32 and "cuBLAS" in times:
            ratios.append(speed_up(times, "cuBLAS", "memaccess"))
            is_missed |= ratios[-1] < LEAST or speed_up(times, "Triton", "memaccess") < 1
        if is_missed:
            misses.append(row["name"])
    table(["M x N x K", *(f"{build} µs" for build in BUILDS), "spread"], lines)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"Over cuBLAS in 16 bits: {mean:.2f}, and at least {min(ratios):.2f}.\n")
        if mean < MEAN:
            misses.append("the mean over cuBLAS")
    return misses


def workloads():
    return {"matmuls": list(WORKS)}


def run(chosen, options):
    rows, failures = measured(_built, _timed, chosen["matmuls"], options.jobs)
    record(options.json, *rows)
    return failures + report(rows)
