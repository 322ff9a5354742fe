"""Ways to keep data in L2, with times and Nsight Compute's DRAM bytes: python -m benchmarks.residency"""

import contextlib
import csv
import shutil
import subprocess
import sys
import warnings

import tvm
from tvm.script import tirx as T

import tvm_memaccess as ma
from schedules import gemv_chain, lookup_table
from tvm_memaccess.runtime import gpu

from .measure import built, table, target, timed

WARM_UP = 6
PLAIN = ma.Options(hints=False)


def pin_kernel(words):
    @T.prim_func(s_tir=True)
    def pin(A: T.Buffer((words,), "float32")):
        for b in T.thread_binding(words // 8192, "blockIdx.x"):
            for t in T.thread_binding(256, "threadIdx.x"):
                ma.prefetch(A[(b * 256 + t) * 32], ma.KEEP)

    return ma.compile(pin, target())


def workloads(xp):
    """(name, module, inputs, result, the weights' names, the array for a window or a pin kernel)"""
    for megabytes in (4, 16):
        sizes = 1 << 26, megabytes << 18
        inputs = lookup_table.inputs(*sizes, xp)
        mod, result = lookup_table.schedule(*sizes).mod, lookup_table.reference(*inputs)
        yield f"table of {megabytes} MB", mod, inputs, result, ["Lut"], inputs[1]
    for megabytes in (16, 64):
        widths = 4096, megabytes * 64, 4096
        inputs = gemv_chain.inputs(widths, xp)
        part = inputs[1].reshape(-1).view("float32")[: 5 << 20]
        result = gemv_chain.reference(*inputs)
        yield f"chain of {megabytes} MB", gemv_chain.chain(widths), inputs, result, ["W0", "W1"], part


def ways(xp, stream):
    """Each workload's launch under each way, with that way in force while it is handed out."""
    from cuda.bindings import runtime

    most = runtime.cudaDeviceGetAttribute(runtime.cudaDeviceAttr.cudaDevAttrMaxPersistingL2CacheSize, 0)[1]
    for name, mod, inputs, result, weights, array in workloads(xp):
        plain = built(mod, inputs, result, options=PLAIN)
        kept = built(ma.keep_in_l2(mod, target(), weights), inputs, result)
        automatic, pin = built(mod, inputs, result), pin_kernel(array.size)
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


def under_the_profiler(xp):
    """One run of each way is profiled, after some that are not. A marker kernel ends it."""
    marker = xp.RawKernel('extern "C" __global__ void marker() {}', "marker")
    for _, _, launch in ways(xp, None):
        for _ in range(WARM_UP):
            launch()
        xp.cuda.Device().synchronize()
        xp.cuda.profiler.start()
        for _ in range(2):  # The profiler's start disturbs the first.
            launch()
            marker((1,), (1,), ())
        xp.cuda.profiler.stop()


def megabytes_read():
    if not shutil.which("ncu"):
        sys.exit("DRAM bytes come from Nsight Compute, and ncu is not on the PATH.")
    flags = (
        "--metrics dram__bytes_read.sum --cache-control none --clock-control none --profile-from-start off"
    )
    command = [
        "ncu",
        *flags.split(),
        "--csv",
        "--print-units",
        "base",
        sys.executable,
        "-m",
        __spec__.name,
        "profiled",
    ]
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


def main():
    target()
    import cupy

    if sys.argv[1:] == ["profiled"]:
        return under_the_profiler(cupy)
    cells, stream = {}, cupy.cuda.Stream(non_blocking=True)
    for (name, way, launch), read in zip(ways(cupy, stream), megabytes_read(), strict=True):
        time = timed({way: launch}, graph=True, stream=stream)[way]
        cells.setdefault(way, {})[name] = f"{time.micros:.1f} µs, {read:.0f} MB"
    table(["way", *cells["plain"]], [[way, *row.values()] for way, row in cells.items()])
    print(gpu.device_name())


if __name__ == "__main__":
    main()
