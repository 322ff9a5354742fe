"""Whole Relax models beside PyTorch and beside stock TVM, with the time of each kernel."""

import collections
import functools
import statistics

import tvm

import tvm_memaccess as ma
from tvm_memaccess.build import driver
from tvm_memaccess.build.stock import compile_baseline
from tvm_memaccess.runtime.check import compare

from ..harness.measure import Replayed, kernel_times, on_torchs_stream, target, wall_times
from ..harness.tables import record, speed_up, spread_cell, table, time_cells
from ..workloads.llama import Session, Shape, in_four_bits, llama, random_weights

CONTEXT = 1024
BATCH = 16
TOLERANCE = 3e-2  # of the decoder's logits
DECODE = "Llama, decode at batch 1"
DECODE_BATCH = f"Llama, decode at batch {BATCH}"
FOUR_BITS = "Llama with 4-bit weights, decode at batch 1"
PREFILL = f"Llama, prefill of {CONTEXT}"
RESNET = f"ResNet-18, float32, batch {BATCH}"

LEAST_OVER_PYTORCH = {DECODE: 1.2, DECODE_BATCH: 1.2, PREFILL: 1.0}
FOUR_BITS_OVER_SIXTEEN = 2
MEAN_OVER_STOCK = 1.25
SLOWEST_KERNELS = 5  # that are listed beside stock TVM's, without --kernels
WHOLE = "memaccess"
BY_THE_VM = "memaccess with the host's part"


def llama_runs(xp, builds, with_torch=False):
    """Each sequence has a context of 1024 tokens when it decodes."""
    mod, params = llama(shape := Shape(), target(), BATCH)
    weights, rng = [tvm.runtime.from_dlpack(w) for w in random_weights(xp, params)], xp.random.default_rng(1)
    sizes = [(1, CONTEXT)] * BATCH + [(1, 1), (BATCH, 1)]
    *prompts, one, many = (
        tvm.runtime.from_dlpack(rng.integers(0, shape.vocabulary, s, "int32")) for s in sizes
    )
    runs = collections.defaultdict(dict)
    for name, build in builds.items():
        session = Session(build(mod, target()), weights, BATCH, CONTEXT)
        for sequence, prompt in enumerate(prompts):
            session.run("prefill", [sequence], prompt, keep=True)
        runs[DECODE][name] = functools.partial(session.run, "decode", [0], one)
        runs[DECODE_BATCH][name] = functools.partial(session.run, "decode_batch", list(range(BATCH)), many)
        runs[PREFILL][name] = functools.partial(session.run, "prefill", [BATCH], prompts[0])
    if with_torch:
        names, tokens = [name for name, _ in params], ([*prompts], one, many)
        for run, peers in zip(
            runs.values(), _in_torch(dict(zip(names, weights, strict=True)), *tokens), strict=True
        ):
            run |= peers
    return runs, TOLERANCE


def _in_torch(weights, prompts, one, many):
    """The same three steps, eager and compiled, each in a CUDA graph."""
    import torch

    from ..workloads.torch_llama import TorchLlama

    model, prompts = TorchLlama(Shape(), weights, BATCH, CONTEXT), list(map(torch.from_dlpack, prompts))
    model.logits(torch.cat(prompts), 0)
    layers = {"eager": None, "torch.compile": torch.compile(model.layer, dynamic=False)}
    for step in (torch.from_dlpack(one), CONTEXT), (torch.from_dlpack(many), CONTEXT), (prompts[0], 0):
        yield {
            name: Replayed(functools.partial(model.logits, *step, layer)) for name, layer in layers.items()
        }


def resnet_runs(xp, builds):
    from ..workloads.resnet import resnet

    mod, _ = resnet(BATCH)
    images = xp.random.default_rng(0).standard_normal((BATCH, 3, 224, 224), "float32")
    machines = {
        name: tvm.relax.VirtualMachine(build(mod, target()), tvm.cuda()) for name, build in builds.items()
    }
    runs = {
        name: functools.partial(vm["main"], tvm.runtime.from_dlpack(images)) for name, vm in machines.items()
    }
    return {RESNET: runs}, 1e-3


def with_graphs(mod, target):
    """The virtual machine captures what lies between two calls of the KV cache."""
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        return ma.compile(mod, target)


def beside_pytorch(names, options):
    import cupy

    steps, tolerance = llama_runs(cupy, {WHOLE: ma.compile, BY_THE_VM: with_graphs}, with_torch=True)
    rows = []
    kernels = []
    misses = []
    for name in names:
        runs = steps[name]
        runs[WHOLE] = runs[WHOLE](how=lambda call: Replayed(on_torchs_stream(call)))
        times = wall_times(runs)
        wanted = cupy.from_dlpack(runs["eager"]()).astype("float32")
        for build in WHOLE, BY_THE_VM:
            compare(cupy, name, cupy.from_dlpack(runs[build]()), wanted, tolerance)
        record(options.json, {"name": name, "times": times})
        ratio = min(speed_up(times, peer, WHOLE) for peer in ("eager", "torch.compile"))
        rows.append([name, *time_cells(times, digits=0), f"{ratio:.2f}", spread_cell(times)])
        slowest = kernel_times(runs[WHOLE]).most_common(options.kernels or 0)
        kernels += [[f"{name}: `{function}`", f"{micros:.0f}"] for function, micros in slowest]
        if ratio < LEAST_OVER_PYTORCH[name]:
            misses.append(name)
    if kernels:
        table(["function", "µs"], kernels)
    table(["workload", *(f"{build} µs" for build in times), "speed-up", "spread"], rows)
    return misses


def beside_float16(_, options):
    """The float16 decoder has the very values that the 4-bit weights stand for."""
    import cupy

    drawn = random_weights(cupy, llama(Shape(), target())[1])
    rng = cupy.random.default_rng(1)
    prompt, token = (
        tvm.runtime.from_dlpack(rng.integers(0, Shape.vocabulary, (1, n), "int32")) for n in (CONTEXT, 1)
    )
    runs, sessions = {}, []
    for bits, weights in zip((4, 16), in_four_bits(cupy, drawn), strict=True):
        mod, _ = llama(Shape(bits=bits), target())
        del mod["decode_batch"]
        sessions.append(
            session := Session(
                ma.compile(mod, target()), list(map(tvm.runtime.from_dlpack, weights)), 1, CONTEXT
            )
        )
        session.run("prefill", [0], prompt, keep=True)
        runs[bits] = session.run("decode", [0], token, how=lambda call: Replayed(on_torchs_stream(call)))
    times = wall_times(runs)
    compare(cupy, FOUR_BITS, *(cupy.from_dlpack(run()) for run in runs.values()), TOLERANCE)
    record(options.json, {"name": FOUR_BITS, "times": times})
    if slowest := kernel_times(runs[4]).most_common(options.kernels or 0):
        table(["function", "µs"], [[f"`{function}`", f"{micros:.0f}"] for function, micros in slowest])
    ratio = speed_up(times, 16, 4)
    row = [FOUR_BITS, *time_cells(times, digits=0), f"{ratio:.2f}", spread_cell(times)]
    table(["workload", "4 bits µs", "float16 µs", "speed-up", "spread"], [row])
    return [FOUR_BITS] if ratio < FOUR_BITS_OVER_SIXTEEN else []


def _stock_and_our_runs(xp, names, with_cuda_graphs):
    """Yields each name with its two runs and their tolerance. A model is built when its turn comes."""
    for make, own in (llama_runs, [DECODE, DECODE_BATCH, PREFILL]), (resnet_runs, [RESNET]):
        if chosen := [name for name in own if name in names]:
            with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": with_cuda_graphs}):
                runs, tolerance = make(xp, {"stock": compile_baseline, "ours": driver.compile})
            yield from ((name, runs[name], tolerance) for name in chosen)


def beside_stock(names, options):
    import cupy

    listed = SLOWEST_KERNELS if options.kernels is None else options.kernels
    rows = []
    kernels = []
    ratios = []
    misses = []
    for name, runs, tolerance in _stock_and_our_runs(cupy, names, not options.no_graph):
        times = wall_times(runs)
        wanted, got = (cupy.from_dlpack(run()).copy() for run in runs.values())
        assert cupy.isfinite(wanted).all(), f"{name} overflows"
        compare(cupy, name, got, wanted, tolerance)
        error = float(cupy.linalg.norm(got - wanted) / cupy.linalg.norm(wanted))
        record(options.json, {"name": name, "times": times, "difference": error})
        ratios.append(speed_up(times, "stock", "ours"))
        rows.append(
            [name, *time_cells(times, digits=0), f"{ratios[-1]:.2f}", spread_cell(times), f"{error:.0e}"]
        )
        if times["ours"].is_slower_than(times["stock"]):
            misses.append(name)
        before, after = map(kernel_times, runs.values())
        for function, micros in after.most_common(listed):
            kernels.append([f"{name}: `{function}`", f"{before[function]:.0f}", f"{micros:.0f}"])
    table(["workload", "stock TVM µs", "memaccess µs", "speed-up", "spread", "difference"], rows)
    table(["function", "stock TVM µs", "memaccess µs"], kernels)
    mean = statistics.geometric_mean(ratios)
    print(f"The geometric mean is {mean:.2f}.\n")
    if mean < MEAN_OVER_STOCK:
        misses.append("the mean over stock TVM")
    return misses


def workloads():
    return {
        "decoder": [DECODE, DECODE_BATCH, PREFILL],
        "4-bit": [FOUR_BITS],
        "stock": [DECODE, DECODE_BATCH, PREFILL, RESNET],
    }


def run(chosen, options):
    parts = {"decoder": beside_pytorch, "4-bit": beside_float16, "stock": beside_stock}
    return [miss for part, names in chosen.items() for miss in parts[part](names, options)]
