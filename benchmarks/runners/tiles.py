"""The kernels of `tiles/` beside our rules, and beside the same kernels in Triton."""

import functools
import math

import torch
import tvm
from torch.nn import functional as nn
from tvm import relax

import tvm_memaccess as ma
from tiles.attention import attention
from tiles.matmul import linear
from tiles.softmax import softmax

from ..harness.measure import on_torchs_stream, target, torch_timed
from ..harness.tables import record, speed_up, spread_cell, table, time_cells
from ..harness.workers import measured
from ..workloads import torch_products
from ..workloads.torch_operators import HALF, Operator, imported

PAUSE = 0.03  # before each round, for steady clocks
LEAST_OF_THE_RULE, MOST_ERROR = 0.9, 1e-3
BUILDS = "tiles", "our rule", "Triton"


def _softmax(rows, columns):
    width = 1 << math.ceil(math.log2(columns))
    return Operator(lambda x: x.softmax(1), HALF, (rows, columns)), functools.partial(softmax, width=width)


def _linear(m, n, k):
    return Operator(lambda *xs: nn.linear(*xs).relu(), HALF, (m, k), (n, k), (n,)), linear


def _attention(sequences, heads, tokens, width):
    return torch_products.attention(sequences, heads, tokens, tokens, width, is_causal=True), attention


CASES = {
    "softmax 16384 x 4096": _softmax(16384, 4096),
    "softmax 65536 x 1000": _softmax(65536, 1000),
    "linear 4096 x 4096 x 4096": _linear(4096, 4096, 4096),
    "linear 8192 x 4096 x 1024": _linear(8192, 4096, 1024),
    "attention 4 x 4096, width 128": _attention(4, (32, 8), 4096, 128),
    "attention 8 x 1024, width 64": _attention(8, (16, 16), 1024, 64),
}


def _built(name):
    from ..workloads import triton_tiles

    operator, kernel = CASES[name]
    inputs = operator.inputs("cuda")
    wanted = operator(*(x.float() for x in inputs))
    out = torch.empty(wanted.shape, dtype=HALF, device="cuda")
    tensors = list(map(tvm.runtime.from_dlpack, (*inputs, out)))
    ours = ma.compile(kernel(*inputs, out), target())
    rule = relax.VirtualMachine(ma.compile(imported(operator), target()), tvm.cuda())["main"]
    runs = {
        "tiles": on_torchs_stream(lambda: ours(*tensors)),
        "our rule": on_torchs_stream(lambda: rule(*tensors[:-1])),
    }
    runs |= enumerate(getattr(triton_tiles, name.split()[0])(*inputs, out))
    for build, run in runs.items():
        out.fill_(math.nan)
        result = run()
        got = torch.from_dlpack(result) if build == "our rule" else out
        if not (error := float((got - wanted).norm() / wanted.norm())) < MOST_ERROR:
            raise ma.MemaccessError(f"the error of {build} is {error:.1e}")
    return runs


def _timed(name, runs):
    settings = torch_timed({build: run for build, run in runs.items() if build not in BUILDS}, 3, pause=PAUSE)
    runs["Triton"] = runs[min(settings, key=lambda build: settings[build].micros)]
    return {"name": name, "times": torch_timed({build: runs[build] for build in BUILDS}, 9, pause=PAUSE)}


def workloads():
    return {"tiles": list(CASES)}


def run(chosen, options):
    rows, misses = measured(_built, _timed, chosen["tiles"], options.jobs)
    record(options.json, *rows)
    lines = []
    for row in rows:
        times = row["times"]
        of_rule, of_triton = (speed_up(times, peer, "tiles") for peer in BUILDS[1:])
        cells = f"{of_rule:.2f}", f"{of_triton:.2f}", spread_cell(times)
        lines.append([row["name"], *time_cells(times, BUILDS), *cells])
        if of_rule < LEAST_OF_THE_RULE or of_triton < 1:
            misses.append(row["name"])
    table(["kernel", *(f"{build} µs" for build in BUILDS), "over the rule", "over Triton", "spread"], lines)
    return misses
