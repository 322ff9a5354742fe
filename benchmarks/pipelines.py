"""Matmuls and convolutions beside stock TVM, Triton and cuBLAS: python -m benchmarks.pipelines"""

import argparse
import sys

import tvm_memaccess as ma
from schedules import convolution
from tvm_memaccess.runtime import gpu

from .measure import built, table, target, timed, torch_peer
from .products import Matmul

F32, SQUARE, SKINNY = "float32", (4096, 4096, 4096), (128, 8192, 8192)
PAUSE = 0.15  # before each round on tensor cores, for steady clocks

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
NEAR_CUBLAS = {Matmul(64, 8192, 8192): 1.35}
CONVOLUTIONS = {(4, 32, 32, 128): 1.15, (32, 56, 56, 64): 0}


def matmuls(xp, wanted):
    import torch

    from .triton_matmul import triton_matmul

    rows, misses = [], []
    for work in (work for work in MATMULS if wanted in str(work)):
        inputs = work.inputs(xp)
        result = work.reference(*inputs)
        launches = {
            "stock": built(work.func, inputs, result, stock=True),
            "ours": built(work.func, inputs, result),
        }
        if not work.fused:
            matrices = work.matrices(*inputs)
            launches["Triton"] = torch_peer(triton_matmul, matrices, result[0])
            launches["cuBLAS"] = torch_peer(torch.mm, matrices, result[0])
        times = timed(
            launches, 5, graph=True, pause=PAUSE * (work.dtype != F32 and work.m * work.n > 1 << 22)
        )
        stock, ours = times["stock"], times["ours"]
        names = "stock", "Triton", "cuBLAS", "ours"
        cells = (f"{times[name].micros:.1f}" if name in times else "" for name in names)
        rows.append(
            [work, *cells, f"{stock.micros / ours.micros:.2f}", f"{max(stock.spread, ours.spread):.1%}"]
        )
        far = work in NEAR_CUBLAS and ours.micros > NEAR_CUBLAS[work] * times["cuBLAS"].micros
        if far or stock.micros / ours.micros < MATMULS[work] or ours.is_slower_than(stock):
            misses.append(str(work))
    header = "stock TVM", "Triton", "cuBLAS", "memaccess"
    table(["M x N x K", *(f"{name} µs" for name in header), "speed-up", "spread"], rows)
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

    misses = matmuls(cupy, wanted) + convolutions(cupy, wanted)
    print(gpu.device_name())
    sys.exit(f"Below target: {misses}" if misses else 0)


if __name__ == "__main__":
    main()
