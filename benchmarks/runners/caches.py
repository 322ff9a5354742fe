"""What cache hints gain, and each way to keep data in L2, with Nsight Compute's count of DRAM bytes."""

import contextlib
import csv
import dataclasses
import shutil
import subprocess
import sys
import warnings

import tvm

import tvm_memaccess as ma
from schedules import gemv_chain, lookup_table

from ..harness.measure import built, target, timed
from ..harness.tables import pair_table, record, speed_up, table
from ..workloads.scheduled import pin_kernel

H200_L2 = 60 << 20
REUSE_TARGETS = {"table": 1.2, "chain": 1.15}
RESIDENT = {
    f"{kind} of {size} MB": (kind, size)
    for kind, size in [("table", 4), ("table", 16), ("chain", 16), ("chain", 64)]
}
WARM_UP = 6
PLAIN = ma.Options(hints=False)


def reuse(names, options):
    """The sizes are for an H200, and follow the card's L2."""
    import cupy

    l2 = cupy.cuda.Device().attributes["L2CacheSize"]
    sm_count = cupy.cuda.Device().attributes["MultiProcessorCount"]
    hinted = ma.Options(device=ma.Device(sm_count=sm_count, l2_bytes=l2, shared_bytes_per_sm=228 << 10))
    plain = dataclasses.replace(hinted, hints=False)
    rows = []
    if "table" in names:
        sizes = 1 << 26, 4096 * l2 // H200_L2 * 1024
        mod = lookup_table.schedule(*sizes).mod
        inputs = lookup_table.inputs(*sizes, cupy)
        result = lookup_table.reference(*inputs)
        launches = {
            "plain": built(mod, inputs, result, options=plain),
            "hinted": built(mod, inputs, result, options=hinted),
        }
        rows.append({"name": f"table of {sizes[1] >> 18} MB", "times": timed(launches)})
    if "chain" in names:
        widths = 4096, 16 * l2 // H200_L2 * 256, 4096
        mod = gemv_chain.chain(widths)
        inputs = gemv_chain.inputs(widths, cupy)
        kept = ma.keep_in_l2(mod, target(), ["W0", "W1"], options=hinted)
        result = gemv_chain.reference(*inputs)
        # One after the other, since what one keeps would take L2 from the other.
        times = timed({"plain": built(mod, inputs, result, options=plain)}, graph=True)
        times |= timed({"hinted": built(kept, inputs, result)}, graph=True)
        rows.append({"name": f"chain of {widths[1] // 64} MB", "times": times})
    record(options.json, *rows)
    pair_table("kernel", rows, "plain", "hinted")
    return [
        row["name"]
        for name, row in zip(names, rows, strict=True)
        if speed_up(row["times"], "plain", "hinted") < REUSE_TARGETS[name]
    ]


def _resident(xp, kind, megabytes):
    """(module, inputs, result, the weights' names, the array for a window or a pin kernel)"""
    if kind == "table":
        sizes = 1 << 26, megabytes << 18
        inputs = lookup_table.inputs(*sizes, xp)
        return lookup_table.schedule(*sizes).mod, inputs, lookup_table.reference(*inputs), ["Lut"], inputs[1]
    widths = 4096, megabytes * 64, 4096
    inputs = gemv_chain.inputs(widths, xp)
    part = inputs[1].reshape(-1).view("float32")[: 5 << 20]
    return gemv_chain.chain(widths), inputs, gemv_chain.reference(*inputs), ["W0", "W1"], part


def ways(xp, names, stream):
    """Each workload's launch under each way, with that way in force while it is handed out."""
    from cuda.bindings import runtime

    most = runtime.cudaDeviceGetAttribute(runtime.cudaDeviceAttr.cudaDevAttrMaxPersistingL2CacheSize, 0)[1]
    for name in names:
        mod, inputs, result, weights, array = _resident(xp, *RESIDENT[name])
        plain = built(mod, inputs, result, options=PLAIN)
        kept = built(ma.keep_in_l2(mod, target(), weights), inputs, result)
        automatic = built(mod, inputs, result)
        pin = ma.compile(pin_kernel(array.size), target())
        settings = {
            "plain": (plain, None),
            "automatic": (automatic, None),
            "`keep_in_l2`": (kept, None),
            "window": (plain, ma.l2_window(array, stream=stream)),
            "window, equal set-aside": (plain, ma.l2_window(array, set_aside=array.nbytes, stream=stream)),
            "window, largest set-aside": (plain, ma.l2_window(array, set_aside=most, stream=stream)),
            "pin kernel": (plain, None),
        }
        for way, (launch, window) in settings.items():
            xp.cuda.Device().synchronize()
            runtime.cudaCtxResetPersistingL2Cache()
            with warnings.catch_warnings(action="ignore"), window or contextlib.nullcontext():
                if way == "pin kernel":
                    pin(tvm.runtime.from_dlpack(array))
                yield name, way, launch


def under_the_profiler(names):
    """One run of each way is profiled, after some that are not. A marker kernel ends it."""
    import cupy

    marker = cupy.RawKernel('extern "C" __global__ void marker() {}', "marker")
    for _, _, launch in ways(cupy, names, None):
        for _ in range(WARM_UP):
            launch()
        cupy.cuda.Device().synchronize()
        cupy.cuda.profiler.start()
        for _ in range(2):  # The profiler's start disturbs the first.
            launch()
            marker((1,), (1,), ())
        cupy.cuda.profiler.stop()


def megabytes_read(names):
    if not shutil.which("ncu"):
        sys.exit("DRAM bytes come from Nsight Compute, and ncu is not on the PATH.")
    flags = (
        "--metrics dram__bytes_read.sum --cache-control none --clock-control none --profile-from-start off"
    )
    program = f"from {__name__} import under_the_profiler; under_the_profiler({names!r})"
    command = ["ncu", *flags.split(), "--csv", "--print-units", "base", sys.executable, "-c", program]
    output = subprocess.run(command, capture_output=True, text=True)
    if output.returncode:
        sys.exit(f"ncu failed: {output.stdout[-500:]}{output.stderr[-500:]}")
    totals = [0.0]
    for row in csv.DictReader(line for line in output.stdout.splitlines() if line.startswith('"')):
        if row["Kernel Name"].startswith("marker"):
            totals.append(0.0)
        else:
            totals[-1] += float(row["Metric Value"].replace(",", "")) / 2**20
    return totals[1::2]


def residency(names, options):
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    cells = {}
    for (name, way, launch), read in zip(ways(cupy, names, stream), megabytes_read(names), strict=True):
        times = timed({way: launch}, graph=True, stream=stream)
        record(options.json, {"name": name, "times": times, "megabytes": read})
        cells.setdefault(way, []).append(f"{times[way].micros:.1f} µs, {read:.0f} MB")
    table(["way", *names], [[way, *row] for way, row in cells.items()])
    return []


def workloads():
    return {"reuse": list(REUSE_TARGETS), "residency": list(RESIDENT)}


def run(chosen, options):
    parts = {"reuse": reuse, "residency": residency}
    return [miss for part, names in chosen.items() for miss in parts[part](names, options)]
