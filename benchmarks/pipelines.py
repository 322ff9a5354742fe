"""Matmuls and convolutions beside stock TVM, Triton and cuBLAS: python -m benchmarks.pipelines"""

import argparse
import functools
import statistics
import sys

import tvm_memaccess as ma
from schedules import convolution
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu

from .measure import built, table, target, timed, torch_peer
from .products import Matmul
from .workers import measured

F32, SQUARE, SKINNY = "float32", (4096, 4096, 4096), (128, 8192, 8192)
PAUSE = 0.05  # before each round on tensor cores, for steady clocks

# Each with the least speed-up over stock TVM. Those with 0 must only not be slower.
MATMULS = {
    Matmul(*SQUARE, F32): 2.5,
    Matmul(*SQUARE): 1.6,
    Matmul(*SKINNY, F32): 1.9,
    Matmul(*SKINNY): 1.9,
    Matmul(64, 8192, 8192): 0,
    Matmul(16, 8192, 8192, symbolic="m"): 0,
    Matmul(2000, 4096, 4096, symbolic="m", fused=True): 0,
    Matmul(*SQUARE, layout="kt"): 0,
    Matmul(*SQUARE, layout="tk"): 0,
    Matmul(*SQUARE, F32, "tt"): 0,
    Matmul(4097, 4095, 4099): 0,
    Matmul(1000, 1001, 1003): 0,
    Matmul(1000, 1001, 1003, F32): 0,
    Matmul(127, 4097, 4099): 0,
    Matmul(256, 256, 256): 0,
}
MEAN, LEAST = 1.0, 0.85  # of cuBLAS's speed, in 16 bits
CONVOLUTIONS = {(4, 32, 32, 128): 1.15, (32, 56, 56, 64): 0}


def _built(work):
    import cupy
    import torch

    from .triton_matmul import triton_matmul

    inputs = work.inputs(cupy)
    build = functools.partial(built, work.func, inputs, result := work.reference(*inputs))
    launches = {"stock TVM": build(stock=True), "memaccess": build()}
    if (
        work.dtype != F32
        and (plain := cuda_target(gpu.architecture())).attrs["arch"] != target().attrs["arch"]
    ):
        launches["by `mma`"] = build(of=plain)
    if not work.fused:
        matrices = work.matrices(*inputs)
        launches["Triton"] = torch_peer(triton_matmul, matrices, result[0])
        launches["cuBLAS"] = torch_peer(torch.mm, matrices, result[0])
    return launches


def _timed(work, launches):
    from .triton_matmul import tune_again

    tune_again()
    launches.get("Triton", list)()
    pause = PAUSE * (work.dtype != F32 and work.m * work.n > 1 << 22)
    return {"work": work, "times": timed(launches, 5, graph=True, pause=pause)}


def matmuls(wanted):
    results, misses = measured(_built, _timed, [work for work in MATMULS if wanted in str(work)])
    names, rows, ratios = ("stock TVM", "Triton", "cuBLAS", "by `mma`", "memaccess"), [], []
    for work, times in ((result["work"], result["times"]) for result in results):
        stock, ours = times["stock TVM"], times["memaccess"]
        cells = [f"{times[name].micros:.1f}" if name in times else "" for name in names]
        rows.append([work, *cells, f"{max(stock.spread, ours.spread):.1%}"])
        is_missed = stock.micros / ours.micros < MATMULS[work] or ours.is_slower_than(stock)
        if work.dtype != F32 and "cuBLAS" in times:
            ratios.append(times["cuBLAS"].micros / ours.micros)
            is_missed |= ratios[-1] < LEAST or times["Triton"].micros < ours.micros
        misses += [str(work)] * is_missed
    table(["M x N x K", *(f"{name} µs" for name in names), "spread"], rows)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"Over cuBLAS in 16 bits: {mean:.2f}, and at least {min(ratios):.2f}.\n")
        misses += ["the mean"] * (mean < MEAN)
    return misses


def convolution_pair(xp, shape):
    inputs = convolution.inputs(shape, xp)
    result, plain = convolution.reference(*inputs), convolution.schedule(shape, pipelined=False).mod
    return {
        "before": built(plain, inputs, result, options=ma.Options(pipelines=False)),
        "after": built(convolution.schedule(shape).mod, inputs, result),
    }


def convolutions(xp, wanted):
    rows, misses = [], []
    for shape, least in CONVOLUTIONS.items():
        if wanted in (name := f"convolution of {'x'.join(map(str, shape))}"):
            before, after = timed(convolution_pair(xp, shape)).values()
            ratio, spread = before.micros / after.micros, max(before.spread, after.spread)
            rows.append(
                [name, f"{before.micros:.1f}", f"{after.micros:.1f}", f"{ratio:.2f}", f"{spread:.1%}"]
            )
            misses += [name] * (ratio < least or after.is_slower_than(before))
    table(["kernel", "before µs", "pipelined µs", "speed-up", "spread"], rows)
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="TEXT", help="only kernels whose name contains TEXT")
    wanted = parser.parse_args().k
    target()
    import cupy

    misses = matmuls(wanted) + convolutions(cupy, wanted)
    print(gpu.device_name())
    sys.exit(f"Below target: {misses}" if misses else 0)


if __name__ == "__main__":
    main()
