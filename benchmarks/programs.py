"""Programs that people write around a model, through the back end and Inductor: python -m benchmarks.programs

Runs after the first are timed by the wall clock, host and all, and are compared with an eager run.
"Graphs" is mode="reduce-overhead".
"""

import collections
import functools
import sys

import torch

from .isolation import alone, arguments, run_all
from .measure import table
from .torch_models import BRAIN, DECODER, FLOAT, HALF, tokens, transformer, vision
from .torch_timing import INDUCTOR, OURS, backend_named, distance, first_call, micros, slowest_kernels

TOLERANCE = 0.03


def generating(cache, compile_):
    from transformers import CompileConfig

    model = transformer("LlamaForCausalLM", HALF, **DECODER | {"use_cache": True})
    prompt = torch.randint(5, 1000, (1, 40))
    how = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "cache_implementation": cache}
    if cache == "static" and compile_.keywords:  # transformers itself compiles the steps after the prompt.
        how["compile_config"] = CompileConfig(**{"mode": None} | compile_.keywords)
    else:
        how["disable_compile"] = True
        model.forward = compile_(model.forward)
    return lambda: model.generate(prompt, **how, output_logits=True, return_dict_in_generate=True).logits[:2]


def varying_shapes(compile_):
    model = compile_(transformer("BertModel", HALF, num_hidden_layers=4))
    batches = [tokens(2 + 3 * i % 13, 17 + 29 * i, True)() for i in range(12)]
    return torch.no_grad()(lambda: [model(**batch).pooler_output for batch in batches])


def autocast(compile_):
    model, (x,), _ = vision("resnet18", FLOAT, 64, 3, 224, 224)()
    model = compile_(model)
    return torch.inference_mode()(torch.autocast("cuda", BRAIN)(lambda: model(x)))


def training(compile_):
    model = transformer("LlamaForCausalLM", BRAIN, **DECODER).train()
    ids, forward = torch.randint(5, 32000, (4, 1024)), compile_(model)

    def step():
        model.zero_grad()
        loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss.detach(), model.model.layers[0].self_attn.q_proj.weight.grad

    return step


def small_call(compile_):
    relu, x = compile_(lambda x: x.relu()), torch.randn(1024)
    return lambda: relu(x)


# Each with its mode, and the least speed-up over Inductor that is its target.
PROGRAMS = {
    "training step": (training, None, 0.95),
    "generate": (functools.partial(generating, "dynamic"), None, 1),
    "12 batches of varying shape": (varying_shapes, None, 1),
    "generate, static cache": (functools.partial(generating, "static"), None, 1),
    "generate, static cache, graphs": (functools.partial(generating, "static"), "reduce-overhead", 1),
    "autocast": (autocast, None, 1),
    "autocast, graphs": (autocast, "reduce-overhead", 1),
    "a ReLU of 1024 elements": (small_call, None, 1),
}


def measure(name, build, kernels):
    make, mode, _ = PROGRAMS[name]

    def program(compile_):
        torch.manual_seed(0)
        with torch.device("cuda"):
            return make(compile_)

    eager = program(functools.partial(lambda model: model))
    run = program(functools.partial(torch.compile, backend=backend_named(build), mode=mode))
    _, first, warned = first_call(run)
    for _ in range(3):
        run()
    row = {"first": first, "warned": warned, "error": distance(run(), eager())}
    row["compiles"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with alone():
        row["micros"] = micros(run)
        if build == INDUCTOR:
            row["eager"] = micros(eager)
        if kernels:
            row["slowest"] = slowest_kernels(run, kernels)
    return row


def main():
    parser = arguments(__doc__)
    parser.add_argument("--builds", nargs="+", default=[OURS, INDUCTOR])
    parser.add_argument("--kernels", type=int, default=0, help="put that many of the slowest in the JSON")
    options = parser.parse_args()
    names = [name for name in PROGRAMS if any(text in name for text in options.k or [""])]
    jobs = [(name, build, options.kernels) for name in names for build in options.builds]
    results = collections.defaultdict(dict)
    for (name, build, _), row in run_all("benchmarks.programs.measure", jobs, options):
        results[name][build] = row
    rows, misses = [], []
    for name, builds in results.items():
        if failures := [row["failed"] for row in builds.values() if "failed" in row]:
            misses.append(f"{name}: {failures[0]}")
        if failures or len(builds) < 2:
            continue
        ours, theirs = builds[OURS], builds[INDUCTOR]
        ratio = theirs["micros"] / ours["micros"]
        times = (f"{time:.0f}" for time in (theirs["eager"], theirs["micros"], ours["micros"]))
        firsts = (f"{row['first']:.0f} s, {row['compiles']}" for row in (theirs, ours))
        rows.append([name, *times, f"{ratio:.2f}", *firsts, f"{ours['error']:.0e}"])
        if (
            ratio < PROGRAMS[name][2]
            or ours["compiles"] > theirs["compiles"]
            or not ours["error"] <= TOLERANCE
        ):
            misses.append(f"{name} misses a target")
    times = "eager µs", "Inductor µs", "ours µs", "speed-up"
    table(["program", *times, "Inductor's first run and compiles", "ours", "our error"], rows)
    sys.exit("\n".join(misses) or 0)


if __name__ == "__main__":
    main()
