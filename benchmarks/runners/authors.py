"""Three kernels as their authors would write them, at the sizes of a large model."""

import functools

import tvm_memaccess as ma
from intrinsics import dispatch, int4_matmul, quantise
from tvm_memaccess.runtime.check import compare
from tvm_memaccess.runtime.program import Program

from ..harness.measure import target, timed, torch_peer
from ..harness.tables import record, speed_up, spread_cell, table

NO_PASSES = ma.Options(barriers=False, shuffles=False, pipelines=False, hints=False, remap=False)
RUNS = 10_000


def launch_of(func, inputs, reference, options=None):
    """A launch that has given the reference's results, its arguments, and those results."""
    import cupy

    program = Program(func, ma.compile(func, target(), options=options))
    wanted = reference(*inputs)
    args = program.completed(cupy, inputs)
    launch = program.bind(args)
    launch()
    for got, value in zip(args[-len(wanted) :], wanted, strict=True):
        compare(cupy, "a result", got, value, None)
    return launch, args, wanted


def copy_of(size):
    """A copy that reads and writes `size` bytes in all."""
    import cupy

    source = cupy.random.random(size // 8, "float32")
    return functools.partial(cupy.empty_like(source).data.copy_from_device_async, source.data, source.nbytes)


def matmul_times(n=28672, k=8192, slices=2):
    import cupy
    import torch

    func, inputs = int4_matmul.matmul(n, k, slices), int4_matmul.inputs(n, k, cupy)
    launches = {
        "ours": launch_of(func, inputs, int4_matmul.reference)[0],
        "no passes": launch_of(func, inputs, int4_matmul.reference, NO_PASSES)[0],
    }
    x, weights = inputs[0], cupy.random.standard_normal((n, k), "float32").astype("float16")
    wanted = (x.astype("float32") @ weights.T.astype("float32")).astype("float16")
    launches["cuBLAS, float16"] = torch_peer(torch.nn.functional.linear, [x, weights], wanted)
    return timed(launches)


def dispatch_times(tokens=32768, width=7168, channels=528, slots=3):
    import cupy

    inputs = dispatch.inputs(tokens, width, channels, cupy)
    launch = launch_of(dispatch.dispatch(tokens, width, channels, slots), inputs, dispatch.reference)[0]
    return timed({"ours": launch, "a copy": copy_of(2 * inputs[0].nbytes)})


def wrong_dispatches(tokens=4096, width=7168, channels=528, slots=3):
    import cupy

    inputs = dispatch.inputs(tokens, width, channels, cupy)
    launch, args, wanted = launch_of(
        dispatch.dispatch(tokens, width, channels, slots), inputs, dispatch.reference
    )
    wrong = cupy.zeros((), "int32")
    for _ in range(RUNS):
        args[-1].fill(0)
        launch()
        wrong += (args[-1].view("uint64") != wanted[-1].view("uint64")).any() | args[-2].any()
    return int(wrong)


def quantise_times(rows=32768, width=4096):
    import cupy

    launch = launch_of(
        quantise.quantise(rows, width), quantise.inputs(rows, width, cupy), quantise.reference
    )[0]
    return timed({"ours": launch, "a copy": copy_of(3 * rows * width)})


# The function that times each part, and the least speed-up over each of its peers.
PARTS = {
    "int4-matmul": (matmul_times, {"no passes": 1.3, "cuBLAS, float16": 2.5}),
    "dispatch": (dispatch_times, {"a copy": 0.7}),
    "quantise": (quantise_times, {"a copy": 0.9}),
}


def workloads():
    return {part: [part] for part in PARTS}


def run(chosen, options):
    lines, misses = [], []
    for part in chosen:
        measure, targets = PARTS[part]
        times = measure()
        record(options.json, {"name": part, "times": times})
        for peer, least in targets.items():
            ratio = speed_up(times, peer, "ours")
            micros = (f"{times[name].micros:.1f}" for name in ("ours", peer))
            lines.append([part, peer, *micros, f"{ratio:.2f}", least, spread_cell(times, ["ours", peer])])
            if ratio < least:
                misses.append(f"{part} beside {peer}")
    table(["kernel", "beside", "ours µs", "theirs µs", "speed-up", "target", "spread"], lines)
    if "dispatch" in chosen:
        print(f"{(wrong := wrong_dispatches())} of {RUNS} dispatches were wrong.")
        if wrong:
            misses.append("the dispatch's results")
    return misses
