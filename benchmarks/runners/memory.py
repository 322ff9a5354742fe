"""Unscheduled memory-bound kernels beside stock TVM, PyTorch, Inductor, CuPy and a copy."""

import statistics

from tvm_memaccess.runtime import timer

from ..harness.measure import built, peer, timed, torch_peer
from ..harness.tables import (
    by_family,
    least_speed_up,
    mean_speed_up,
    pair_table,
    record,
    speed_up,
    spread_cell,
    table,
    time_cells,
)
from ..harness.workers import measured
from ..workloads import dlight_kernels
from ..workloads.sweep import SWEEP

STOCK, OURS = "stock TVM", "memaccess"
PEERS = ("PyTorch eager", "Inductor", "CuPy")
EIGHT = {work.name: work for work in dlight_kernels.memory_bound()}
ENTRIES = {str(entry): entry for entry in SWEEP}

OF_A_COPY = 0.95
TRANSPOSE_OF_A_COPY = 0.9
SWEEP_MEAN = 1.5  # over stock TVM


def in_torch(name):
    import torch

    functions = {
        "add": torch.add,
        "softmax": lambda a: a.softmax(1),
        "RMSNorm": lambda a, w: torch.nn.functional.rms_norm(a, w.shape, w, 1e-5),
        "row": lambda a: a.sum(1),
        "transpose": lambda a: a.t().contiguous(),
        "GEMV": lambda a, b: a @ b.t(),
    }
    return functions[name.split()[0]]


def in_cupy(work):
    functions = {
        "RMSNorm": lambda a, w: work.reference(a, w).astype(a.dtype),
        "transpose": lambda a: a.T.copy(order="C"),
        "GEMV": lambda a, b: (b @ a[0, 0])[None, None],
    }
    return functions.get(work.name.split()[0], work.reference)


def _beside_peers(work):
    import cupy
    import torch

    inputs = work.inputs(cupy)
    result = work.reference(*inputs)
    eager = in_torch(work.name)
    torch.compiler.reset()
    launches = {
        STOCK: built(work.func, inputs, result, stock=True),
        "PyTorch eager": torch_peer(eager, inputs, result),
        "Inductor": torch_peer(torch.compile(eager, dynamic=False), inputs, result),
        "CuPy": peer(in_cupy(work), inputs, result),
        OURS: built(work.func, inputs, result),
    }
    size = sum(array.nbytes for array in inputs) + result.size * inputs[0].itemsize
    return {"name": work.name, "bytes": size, "times": timed(launches)}


def eight(names, options):
    copy_speed = timer.copy_speed()
    lines = []
    ratios = []
    misses = []
    for name in names:
        row = _beside_peers(EIGHT[name])
        times = row["times"]
        share = row["bytes"] / times[OURS].micros / 1e3 / copy_speed
        record(options.json, row | {"of_copy": share})
        ratios.append(min(speed_up(times, other, OURS) for other in PEERS))
        lines.append(
            [name, *time_cells(times), f"{share:.0%}", f"{ratios[-1]:.2f}", spread_cell(times, [OURS])]
        )
        if share < (TRANSPOSE_OF_A_COPY if "transpose" in name else OF_A_COPY):
            misses.append(name)
    table(["kernel", *(f"{build} µs" for build in times), "of a copy", "best peer ÷ ours", "spread"], lines)
    mean = statistics.geometric_mean(ratios)
    print(f"The geometric mean over the best peer is {mean:.2f}. A copy runs at {copy_speed:.0f} GB/s.\n")
    if mean <= 1:
        misses.append("the mean over the best peer")
    return misses


def _built(name):
    import cupy

    entry = ENTRIES[name]
    func = entry.func
    inputs = entry.inputs(cupy)
    result = entry.operator.reference(*inputs)
    launches = {STOCK: built(func, inputs, result, stock=True), OURS: built(func, inputs, result)}
    cupy.get_default_memory_pool().free_all_blocks()
    return launches


def _timed(name, launches):
    return {"name": name, "family": ENTRIES[name].operator.family, "times": timed(launches, 5)}


def sweep(names, options):
    rows, misses = measured(_built, _timed, names, options.jobs)
    record(options.json, *rows)
    pair_table("kernel", rows, STOCK, OURS)
    table(
        ["family", "kernels", "geometric mean", "least"],
        (
            [
                family,
                len(own),
                f"{mean_speed_up(own, STOCK, OURS):.2f}",
                f"{least_speed_up(own, STOCK, OURS):.2f}",
            ]
            for family, own in by_family(rows).items()
        ),
    )
    misses += [row["name"] for row in rows if row["times"][OURS].is_slower_than(row["times"][STOCK])]
    if rows and mean_speed_up(rows, STOCK, OURS) < SWEEP_MEAN:
        misses.append("the sweep's mean")
    return misses


def workloads():
    return {"eight": list(EIGHT), "sweep": list(ENTRIES)}


def run(chosen, options):
    parts = {"eight": eight, "sweep": sweep}
    return [miss for part, names in chosen.items() for miss in parts[part](names, options)]
