"""Whole models beside stock TVM, with the time of each kernel: python -m benchmarks.models"""

import argparse
import collections
import functools
import statistics
import sys
import time

import tvm

from tvm_memaccess.build import driver
from tvm_memaccess.runtime import gpu
from tvm_memaccess.runtime.check import compare

from .llama import Session, Shape, llama, random_weights
from .measure import Time, kernel_times, table, target, torch_graph

CONTEXT, BATCH, ROUNDS, WORST = 1024, 16, 7, 5
BUILDS = {"stock": driver.compile_baseline, "ours": driver.compile}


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
        runs["Llama, decode at batch 1"][name] = functools.partial(session.run, "decode", [0], one)
        runs[f"Llama, decode at batch {BATCH}"][name] = functools.partial(
            session.run, "decode_batch", list(range(BATCH)), many
        )
        runs[f"Llama, prefill of {CONTEXT}"][name] = functools.partial(
            session.run, "prefill", [BATCH], prompts[0]
        )
    if with_torch:
        names, tokens = [name for name, _ in params], ([*prompts], one, many)
        for run, peers in zip(
            runs.values(), _in_torch(dict(zip(names, weights, strict=True)), *tokens), strict=True
        ):
            run |= peers
    return runs, 3e-2


def _in_torch(weights, prompts, one, many):
    """The same three steps, eager and compiled, each in a CUDA graph."""
    import torch

    from .torch_llama import TorchLlama

    model, prompts = TorchLlama(Shape(), weights, BATCH, CONTEXT), list(map(torch.from_dlpack, prompts))
    model.logits(torch.cat(prompts), 0)
    layers = {"eager": None, "torch.compile": torch.compile(model.layer, dynamic=False)}
    for step in (torch.from_dlpack(one), CONTEXT), (torch.from_dlpack(many), CONTEXT), (prompts[0], 0):
        yield {
            name: Replayed(functools.partial(model.logits, *step, layer)) for name, layer in layers.items()
        }


class Replayed:
    """A step in a CUDA graph. It keeps the step, whose memory the graph uses, and returns its result."""

    def __init__(self, step):
        self.step = step
        self.graph = torch_graph(self._run)

    def _run(self):
        self.result = None  # Nothing can be allocated during the capture, so it takes the warm-up's memory.
        self.result = self.step()

    def __call__(self):
        self.graph.replay()
        return self.result


def resnet_runs(xp, builds):
    from .resnet import resnet

    (mod, _), images = (
        resnet(BATCH),
        xp.random.default_rng(0).standard_normal((BATCH, 3, 224, 224), "float32"),
    )
    machines = {
        name: tvm.relax.VirtualMachine(build(mod, target()), tvm.cuda()) for name, build in builds.items()
    }
    runs = {
        name: functools.partial(vm["main"], tvm.runtime.from_dlpack(images)) for name, vm in machines.items()
    }
    return {f"ResNet-18, float32, batch {BATCH}": runs}, 1e-3


def wall_times(runs, calls=5):
    """End to end, with the host's part."""
    samples = {name: [] for name in runs}
    for _ in range(ROUNDS + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            for _ in range(calls):
                run()
            tvm.cuda().sync()
            samples[name].append((time.perf_counter() - start) * 1e6 / calls)
    kept = {name: (statistics.median(s[1:]), max(s[1:]) - min(s[1:])) for name, s in samples.items()}
    return {name: Time(median, width / median) for name, (median, width) in kept.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=["llama", "resnet", []], help="by default, both")
    parser.add_argument("--no-graph", action="store_true", help="build both sides without CUDA graphs")
    parser.add_argument("--kernels", type=int, default=WORST, help="how many of each model's to list")
    options = parser.parse_args()
    target()
    import cupy

    rows, kernels, ratios, misses = [], [], [], []
    for model in options.models or ("llama", "resnet"):
        with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": not options.no_graph}):
            workloads, tolerance = {"llama": llama_runs, "resnet": resnet_runs}[model](cupy, BUILDS)
        for name, runs in workloads.items():
            stock, ours = wall_times(runs).values()
            wanted, got = (cupy.from_dlpack(run()).copy() for run in runs.values())
            assert cupy.isfinite(wanted).all(), f"{name} overflows"
            compare(cupy, name, got, wanted, tolerance)
            error = float(cupy.linalg.norm(got - wanted) / cupy.linalg.norm(wanted))
            ratios.append(stock.micros / ours.micros)
            times = (f"{each.micros:.0f}" for each in (stock, ours))
            rows.append(
                [name, *times, f"{ratios[-1]:.2f}", f"{max(stock.spread, ours.spread):.1%}", f"{error:.0e}"]
            )
            misses += [name] * ours.is_slower_than(stock)
            before, after = map(kernel_times, runs.values())
            for function, micros in after.most_common(options.kernels):
                kernels.append([f"{name}: `{function}`", f"{before[function]:.0f}", f"{micros:.0f}"])
    table(["workload", "stock TVM µs", "memaccess µs", "speed-up", "spread", "difference"], rows)
    table(["function", "stock TVM µs", "memaccess µs"], kernels)
    print(
        f"The geometric mean is {(mean := statistics.geometric_mean(ratios)):.2f}, on an {gpu.device_name()}."
    )
    misses += ["the mean"] * (mean < 1.25)
    sys.exit(f"Below target: {misses}" if misses else 0)


if __name__ == "__main__":
    main()
