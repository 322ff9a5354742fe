"""Matmul, convolution and attention beside stock TVM, Triton and cuBLAS: python -m benchmarks.pipelines"""

import argparse
import statistics
import sys

import tvm_memaccess as ma
from schedules import convolution
from tvm_memaccess import driver
from tvm_memaccess.runtime import gpu
from tvm_memaccess.runtime.check import compare
from tvm_memaccess.runtime.program import Program

from .attention import Attention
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
WITH_DLIGHT = list(MATMULS)[:4]
NEAR_CUBLAS = {Matmul(64, 8192, 8192): 1.35}
CONVOLUTIONS = {(4, 32, 32, 128): 1.15, (32, 56, 56, 64): 0}
ATTENTION = [
    Attention("prefill", (1024,)),
    Attention("decode", (2048,) * 16),
    Attention("decode", (512,) * 128),
]


def matmuls(xp, wanted):
    import torch

    from .triton_matmul import triton_matmul

    rows, misses, ratios = [], [], []
    for work in (work for work in MATMULS if wanted in str(work)):
        inputs = work.inputs(xp)
        result = work.reference(*inputs)
        launches = {
            "stock": built(work.func, inputs, result, stock=True),
            "ours": built(work.func, inputs, result),
        }
        if work in WITH_DLIGHT:
            launches["dlight"] = built(work.func, inputs, result, options=ma.Options(rules=False))
        if not work.fused:
            matrices = work.matrices(*inputs)
            launches["Triton"] = torch_peer(triton_matmul, matrices, result[0])
            launches["cuBLAS"] = torch_peer(torch.mm, matrices, result[0])
        times = timed(
            launches, 5, graph=True, pause=PAUSE * (work.dtype != F32 and work.m * work.n > 1 << 22)
        )
        stock, ours = times["stock"], times["ours"]
        names = "stock", "dlight", "Triton", "cuBLAS", "ours"
        cells = (f"{times[name].micros:.1f}" if name in times else "" for name in names)
        rows.append(
            [work, *cells, f"{stock.micros / ours.micros:.2f}", f"{max(stock.spread, ours.spread):.1%}"]
        )
        far = work in NEAR_CUBLAS and ours.micros > NEAR_CUBLAS[work] * times["cuBLAS"].micros
        if far or stock.micros / ours.micros < MATMULS[work] or ours.is_slower_than(stock):
            misses.append(str(work))
        if work in WITH_DLIGHT:
            ratios.append(stock.micros / times["dlight"].micros)
            misses += [f"{work} with dlight's schedule"] * times["dlight"].is_slower_than(stock)
    header = "stock TVM", "our passes on its schedule", "Triton", "cuBLAS", "memaccess"
    table(["M x N x K", *(f"{name} µs" for name in header), "speed-up", "spread"], rows)
    if ratios:
        print(f"On dlight's schedules the mean is {(mean := statistics.geometric_mean(ratios)):.2f}.\n")
        misses += ["dlight's schedules"] * (mean < 1.05)
    return misses


def convolution_pair(xp, shape):
    inputs = convolution.inputs(shape, xp)
    result, plain = convolution.reference(*inputs), convolution.schedule(shape, pipelined=False).mod
    return {
        "before": built(plain, inputs, result, options=ma.Options(pipelines=False)),
        "after": built(convolution.schedule(shape).mod, inputs, result),
    }


def attention_pair(xp, work, rotary):
    func, args, launches = work.func(target()), work.arguments(xp, rotary), {}
    for name, build in (("before", driver.compile_baseline), ("after", driver.compile)):
        launches[name] = Program(func, build(func, target())).bind(list(args.values()))
        args["output"].fill(xp.nan)
        launches[name]()
        compare(xp, "the output", args["output"], work.reference(xp, args), None)
    return launches


def loops(xp, wanted):
    pairs = {
        f"convolution of {'x'.join(map(str, s))}": (n, convolution_pair, s) for s, n in CONVOLUTIONS.items()
    }
    for work, rotary in [*((work, 0) for work in ATTENTION), *((work, 1) for work in ATTENTION[:2])]:
        pairs[f"{work}{', with RoPE' * rotary}"] = 0, attention_pair, work, rotary
    rows, misses = [], []
    for name, (least, make, *args) in pairs.items():
        if wanted in name:
            before, after = timed(make(xp, *args)).values()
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

    misses = matmuls(cupy, wanted) + loops(cupy, wanted)
    print(gpu.device_name())
    sys.exit(f"Below target: {misses}" if misses else 0)


if __name__ == "__main__":
    main()
