"""Unmodified models through the back end, beside eager PyTorch and Inductor.

"Graph" is the replay of a CUDA graph, and "call" a plain call by the wall clock. Each speed-up is over the
better peer. "First" is the CPU time of the first call, which compiles.
"""

import contextlib
import copy
import statistics

import torch
from torch.utils._pytree import tree_map_only

from ..harness.isolation import alone
from ..harness.plot import plot_speed_ups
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
from ..workloads.torch_models import ZOO

MEDIAN_OF_CALLS = 1.6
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


@torch.no_grad()
def measure(name, build, kernels):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, args, named = ZOO[name]()
    compiled = torch.compile(model, backend=backend_named(build))
    runs = {build: lambda: compiled(*args, **named), "eager": lambda: model(*args, **named)}
    got, first, warned = first_call(runs[build])
    row = {"first": first, "warned": warned, "device": torch.cuda.get_device_name()}
    if build == OURS:
        exact = _in_float32(model, args, named)
        row |= {"error": distance(got, exact), "eager error": distance(runs.pop("eager")(), exact)}
    for run in runs.values():
        run()
    with alone():
        for side, run in runs.items():
            row[f"{side} call"] = micros(run)
        if kernels:
            row["slowest"] = slowest_kernels(runs[build], kernels)
        for side, run in runs.items():
            with contextlib.suppress(RuntimeError):  # A model that reads a tensor on the host has no graph.
                row[f"{side} graph"] = micros(_captured(run).replay)
    return row


def _fault(ours):
    if "failed" in ours:
        return ours["failed"]
    is_right = ours["error"] <= max(3 * ours["eager error"], 1e-4)
    return None if is_right else f"its error is {ours['error']:.0e}, and PyTorch's {ours['eager error']:.0e}"


def report(results, plot):
    rows = []
    misses = []
    ratios = {way: {} for way in WAYS}
    device = ""
    for name, builds in results.items():
        if OURS not in builds:
            continue
        ours = builds[OURS]
        theirs = builds.get(INDUCTOR, {})
        if fault := _fault(ours):
            misses.append(f"{name}: {fault}")
            continue
        device = ours["device"]
        cells = []
        for way in WAYS:
            *peers, own = (
                row.get(f"{side} {way}")
                for row, side in ((theirs, "eager"), (theirs, INDUCTOR), (ours, OURS))
            )
            if own and any(peers):
                ratios[way][name] = min(filter(None, peers)) / own
            cells += [f"{time:.0f}" if time else "" for time in (*peers, own)]
            cells.append(f"{ratios[way][name]:.2f}" if name in ratios[way] else "")
        rows.append([name, *cells, *(f"{row.get('first', 0):.0f}" for row in (theirs, ours))])
        print(*(f"{name}: {message}\n" for message in ours["warned"]), sep="", end="")
    sides = "eager µs", "Inductor µs", "ours µs", "speed-up"
    table(
        ["model", *(f"{way}: {side}" for way in WAYS for side in sides), "first: Inductor s", "ours s"], rows
    )
    for way, each in ratios.items():
        if each:
            median, worst = statistics.median(each.values()), min(each.values())
            print(f"{way}: a median of {median:.2f}, and at least {worst:.2f}")
    if ratios["call"] and statistics.median(ratios["call"].values()) < MEDIAN_OF_CALLS:
        misses.append(f"the median of plain calls is under {MEDIAN_OF_CALLS}")
    print(device)
    if plot:
        plot_speed_ups(dict(sorted(ratios["call"].items(), key=lambda item: -item[1])), device, plot)
    return misses


def workloads():
    return {"zoo": list(ZOO)}


def run(chosen, options):
    return report(measure_each_build(measure, chosen["zoo"], options), options.plot)
