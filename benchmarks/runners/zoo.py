"""Unmodified models through the back end, beside eager PyTorch and Inductor.

"Graph" is the replay of a CUDA graph, and "call" a plain call by the wall clock. Each speed-up is over the
better peer. "First" is the CPU time of the first call, which compiles. Memory is the peak of one call,
without what was allocated before it.
"""

import contextlib
import copy
import re
import statistics

import torch
from torch.utils._pytree import tree_map_only

import tvm_memaccess as ma

from ..harness.isolation import alone
from ..harness.plot import plot_speed_ups
from ..harness.tables import table
from ..harness.torch_timing import (
    INDUCTOR,
    OURS,
    backend_named,
    distance,
    first_call,
    kernel_times,
    measure_each_build,
    micros,
    start_the_profiler,
)
from ..workloads.torch_models import EXPERTS, FURTHER, STEPS, ZOO

MEDIANS = {"graph": 1.45, "call": 1.6}
LEAST, MOST_MEMORY = 0.95, 1.1  # over the better peer in a graph, and over Inductor's
CLOSE, CLOSE_SHARE = 1.5, 0.9  # Of the estimates, this share should be within this factor.
WAYS = "graph", "call"


def _captured(run):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        run()
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        run()
    return graph


def _in_float32(model, args, named):
    args, named = tree_map_only(
        torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, named)
    )
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = copy.deepcopy(model).float()(*args, **named)
    torch.set_float32_matmul_precision(precision)
    return exact


def _peak_bytes(run):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def _beside_estimates(compiled, times):
    """For each of our functions, its calls, and the measured and the estimated microseconds of one."""
    parts = (part for graph in ma.explain(compiled).graphs for each in graph.compiles for part in each.parts)
    functions = {}
    for kernel in (kernel for part in parts for kernel in part.kernels):
        pattern = re.compile(rf"{kernel.name}_kernel(_\d+)?")
        measured = sum(micros for name, (_, micros) in times.items() if pattern.fullmatch(name))
        functions[kernel.name] = (
            kernel.calls,
            measured / kernel.calls,
            kernel.estimate and kernel.estimate.micros,
        )
    return functions


@torch.no_grad()
def measure(name, build, _):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, args, named = (ZOO | FURTHER | EXPERTS | STEPS)[name]()
    compiled = torch.compile(model, backend=backend_named(build))
    runs = {build: lambda: compiled(*args, **named), "eager": lambda: model(*args, **named)}
    got, first, warned = first_call(runs[build])
    row = {"first": first, "warned": warned, "device": torch.cuda.get_device_name()}
    if build == OURS:
        exact = _in_float32(model, args, named)
        row |= {"error": distance(got, exact), "eager error": distance(runs.pop("eager")(), exact)}
        start_the_profiler()
    for run in runs.values():
        run()
    row["bytes"] = _peak_bytes(runs[build])
    graphs = {}
    for side, run in runs.items():
        with contextlib.suppress(RuntimeError):  # A model that reads a tensor on the host has no graph.
            graphs[side] = _captured(run)
    with alone():
        row |= {f"{side} call": micros(run) for side, run in runs.items()}
        row |= {f"{side} graph": micros(graph.replay) for side, graph in graphs.items()}
        if build == OURS:
            row["kernels"] = kernel_times(graphs[OURS].replay if OURS in graphs else runs[OURS])
    if build == OURS:
        row["functions"] = _beside_estimates(compiled, row["kernels"])
    return row


def _fault(ours):
    if "failed" in ours:
        return ours["failed"]
    is_right = ours["error"] <= max(3 * ours["eager error"], 1e-4)
    return None if is_right else f"its error is {ours['error']:.0e}, and PyTorch's {ours['eager error']:.0e}"


def _report_speed(results, plot):
    rows = []
    ratios = {way: {} for way in WAYS}
    memory = {}
    for name, builds in results.items():
        ours, theirs = builds[OURS], builds.get(INDUCTOR, {})
        cells = []
        for way in WAYS:
            sides = (theirs, "eager"), (theirs, INDUCTOR), (ours, OURS)
            *peers, own = (row.get(f"{side} {way}") for row, side in sides)
            if own and any(peers):
                ratios[way][name] = min(filter(None, peers)) / own
            cells += [f"{time:.0f}" if time else "" for time in (*peers, own)]
            cells.append(f"{ratios[way][name]:.2f}" if name in ratios[way] else "")
        if theirs.get("bytes"):
            memory[name] = ours["bytes"] / theirs["bytes"]
        cells += [f"{row.get('first', 0):.0f}" for row in (theirs, ours)]
        rows.append([name, *cells, f"{memory[name]:.2f}" if name in memory else ""])
        print(*(f"{name}: {message}\n" for message in ours["warned"]), sep="", end="")
    times = (f"{way}: {side}" for way in WAYS for side in ("eager µs", "Inductor µs", "ours µs", "speed-up"))
    table(["model", *times, "first: Inductor s", "ours s", "memory over Inductor's"], rows)
    misses = [f"{name}: {ratio:.2f} in a graph" for name, ratio in ratios["graph"].items() if ratio < LEAST]
    misses += [f"{name}: {ratio:.2f} of the memory" for name, ratio in memory.items() if ratio > MOST_MEMORY]
    for way, each in ratios.items():
        if each:
            median = statistics.median(each.values())
            print(f"{way}: a median of {median:.2f}, and at least {min(each.values()):.2f}")
            misses += [f"the median of {way}s is under {MEDIANS[way]}"] if median < MEDIANS[way] else []
    print(device := next(iter(results.values()))[OURS]["device"])
    if plot:
        plot_speed_ups(dict(sorted(ratios["graph"].items(), key=lambda item: -item[1])), device, plot)
    return misses


def _report_estimates(results, count):
    """Lists each model's `count` longest functions. One with no estimate counts as a miss."""
    rows, close = [], []
    for name, builds in results.items():
        functions = sorted(builds[OURS]["functions"].items(), key=lambda item: -item[1][0] * item[1][1])
        for function, (calls, measured, estimate) in functions[:count]:
            rows.append([name, function, calls, f"{measured:.1f}", f"{estimate:.1f}" if estimate else ""])
        close += [
            measured / CLOSE <= (guess or 0) <= measured * CLOSE for _, (_, measured, guess) in functions
        ]
    if rows:
        table(["model", "function", "calls", "measured µs", "estimated µs"], rows)
    share = statistics.mean(close or [1])
    print(
        f"Of {len(close)} functions, {share:.0%} have an estimate within {CLOSE} times their measured time."
    )
    return [f"under {CLOSE_SHARE:.0%} of the estimates are close"] if share < CLOSE_SHARE else []


def workloads():
    return {"zoo": list(ZOO), "further": list(FURTHER), "experts": list(EXPERTS), "steps": list(STEPS)}


def run(chosen, options):
    results = measure_each_build(measure, [name for names in chosen.values() for name in names], options)
    faults = {name: _fault(builds[OURS]) for name, builds in results.items() if OURS in builds}
    misses = [f"{name}: {fault}" for name, fault in faults.items() if fault]
    if right := {name: results[name] for name, fault in faults.items() if not fault}:
        misses += _report_speed(right, options.plot) + _report_estimates(right, options.kernels or 0)
    return misses
