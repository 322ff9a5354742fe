"""Matmuls, convolutions and attention beside cuBLAS and cuDNN: python -m benchmarks.tensor_cores"""

import argparse
import functools
import statistics
import sys

import numpy as np
import torch
import tvm
from torch.nn import functional as nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tvm import relax, te, tirx

import tvm_memaccess as ma
from tvm_memaccess.runtime import gpu
from tvm_memaccess.runtime.program import Program

from .attention import Attention
from .measure import on_torchs_stream, table, target, torch_timed
from .torch_operators import BRAIN, HALF, Operator, imported
from .triton_matmul import triton_matmul, tune_again
from .workers import measured

PAUSE = 0.03  # before each round, for steady clocks


def matmuls(linear, product):
    """With those two functions for the products themselves."""
    return {
        "4096 cubed": Operator(linear, HALF, (4096, 4096), (4096, 4096)),
        "bias and GELU": Operator(
            lambda x, w, b: nn.gelu(linear(x, w, b)), BRAIN, (8, 1024, 1024), (4096, 1024), (4096,)
        ),
        "gated pair": Operator(
            lambda x, g, u: nn.silu(linear(x, g)) * linear(x, u), BRAIN, (1024, 2048), *[(8192, 2048)] * 2
        ),
        "batch of 64": Operator(product, HALF, (64, 1024, 512), (64, 512, 1024)),
        "64 rows": Operator(linear, HALF, (64, 8192), (28672, 8192)),
    }


def by_triton(x, w, bias=None):
    y = triton_matmul(x.flatten(0, -2), w.T).unflatten(0, x.shape[:-1])
    return y if bias is None else y + bias


CONVOLUTIONS = {
    "3x3": Operator(
        lambda x, w, b: nn.conv2d(x, w, b, padding=1).relu(),
        HALF,
        (64, 256, 28, 28),
        (256, 256, 3, 3),
        (256,),
    ),
    "1x1": Operator(nn.conv2d, HALF, (128, 256, 56, 56), (64, 256, 1, 1)),
    "7x7 stem": Operator(lambda x, w: nn.conv2d(x, w, None, 2, 3), HALF, (64, 3, 224, 224), (64, 3, 7, 7)),
    "grouped": Operator(
        lambda x, w: nn.conv2d(x, w, padding=1, groups=32), HALF, (64, 256, 28, 28), (256, 8, 3, 3)
    ),
    "transposed": Operator(
        lambda x, w: nn.conv_transpose2d(x, w, None, 2, 1), HALF, (32, 256, 32, 32), (256, 128, 4, 4)
    ),
}


def attention(sequences, heads, queries, keys, width, dtype=HALF, mask=(), **how):
    shapes = (sequences, heads[0], queries, width), *[(sequences, heads[1], keys, width)] * 2
    attend = functools.partial(nn.scaled_dot_product_attention, enable_gqa=heads[0] != heads[1], **how)
    return Operator(attend, dtype, *shapes, *mask)


ATTENTION = {
    "1 x 1024, width 64, causal": attention(1, (32, 8), 1024, 1024, 64, is_causal=True),
    "1 x 1024, width 128, causal": attention(1, (32, 8), 1024, 1024, 128, is_causal=True),
    "4 x 4096, width 128, causal": attention(4, (32, 8), 4096, 4096, 128, is_causal=True),
    "2 x 2048, width 128, causal": attention(2, (32, 32), 2048, 2048, 128, is_causal=True),
    "16 x 512, width 64": attention(16, (12, 12), 512, 512, 64),
    "8 x 1024, width 64, added mask": attention(8, (16, 16), 1024, 1024, 64, BRAIN, [(8, 1, 1024, 1024)]),
    "16 x 1 query, 2048 keys": attention(16, (32, 32), 1, 2048, 128),
}
DECODING = {
    f"{b} x {n}, width {d}": Attention("decode", (n,) * b, width=d)
    for b, n, d in ((1, 1024, 64), (16, 2048, 128), (128, 512, 128))
}
QUANTISED = {
    f"{rows} x {n} x {k}": (rows, n, k) for rows in (1, 16) for n, k in ((8192, 28672), (28672, 8192))
}
QUANTISED["2048 x 8192 x 8192"] = 2048, 8192, 8192
# Each part's cases, its main peer, and the targets for the geometric mean and for each case.
PARTS = {
    "matmul": (matmuls(nn.linear, torch.matmul), "PyTorch", 1.0, 0.85),
    "4-bit": (QUANTISED, "PyTorch", 0, 0),
    "convolution": (CONVOLUTIONS, "PyTorch", 0.9, 0.6),
    "attention": (ATTENTION, "cuDNN", 0.85, 0),
    "decode": (DECODING, "cuDNN", 0.95, 0),
}


def _main_of(mod):
    return relax.VirtualMachine(ma.compile(mod, target()), tvm.cuda())["main"]


def _spelled_out(operator):
    """An attention as the matmuls and the softmax that PyTorch writes it in."""
    with sdpa_kernel(SDPBackend.MATH):
        program = torch.export.export(operator, tuple(operator.inputs("meta"))).run_decompositions()
    return ma.from_torch(program.module(), *operator.inputs("meta"))


def _on_tensors(main, inputs):
    tensors = list(map(tvm.runtime.from_dlpack, inputs))
    return on_torchs_stream(lambda: torch.from_dlpack(main(*tensors)))


def _back_ends(operator, inputs):
    def run(back_end):
        with sdpa_kernel(back_end):
            return operator(*inputs)

    peers = {"cuDNN": SDPBackend.CUDNN_ATTENTION} | (
        {} if inputs[3:] else {"FlashAttention": SDPBackend.FLASH_ATTENTION}
    )
    return {name: functools.partial(run, back_end) for name, back_end in peers.items()}


def _four_bits(rows, n, k, group=32):
    def unpacked(words, scales):
        def element(j, i):
            number = words[j, i // 8] >> (i % 8 * 4).astype("uint32") & tirx.const(15, "uint32")
            return (number.astype("float16") - tirx.const(7, "float16")) * scales[j, i // group]

        return te.compute([tirx.const(size, "int64") for size in (n, k)], element)

    kinds = ((rows, k), "float16"), ((n, k // 8), "uint32"), ((n, k // group), "float16")
    builder, params = relax.BlockBuilder(), [relax.Var("x", relax.TensorType(*kind)) for kind in kinds]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(relax.op.linear(params[0], builder.emit_te(unpacked, *params[1:])))
        builder.emit_func_output(result)
    x, scales = (torch.randn(kinds[i][0], dtype=HALF, device="cuda") for i in (0, 2))
    words = torch.randint(-(2**31), 2**31, kinds[1][0], dtype=torch.int32, device="cuda")
    numbers = (words[:, :, None] >> torch.arange(0, 32, 4, dtype=torch.int32, device="cuda") & 15).flatten(1)
    weights = (numbers.half() - 7) * scales.repeat_interleave(group, 1)
    ours = _on_tensors(_main_of(builder.get()), [x, words.view(torch.uint32), scales])
    return {"PyTorch": lambda: nn.linear(x, weights), "ours": ours}, lambda: nn.linear(
        x.float(), weights.float()
    )


def _paged(work):
    import cupy

    args = work.arguments(cupy)
    launch = Program(func := work.func(target()), ma.compile(func, target())).bind(list(args.values()))
    q, pages, numbers, output = (
        torch.from_dlpack(args[name]) for name in ("q", "pages", "page_numbers", "output")
    )
    k, v = pages[numbers].unflatten(0, (len(q), -1)).permute(2, 0, 3, 1, 4, 5).flatten(3, 4).contiguous()
    operator, inputs = (
        attention(len(q), (work.heads, work.kv_heads), 1, k.shape[2], work.width),
        [q[:, :, None], k, v],
    )
    ours = on_torchs_stream(lambda: launch() or output[:, :, None])
    return _back_ends(operator, inputs) | {"ours": ours}, functools.partial(_exact, operator, inputs)


def _exact(operator, inputs):
    """In float64, a sequence at a time, since the scores of all would not fit."""
    return torch.cat([operator(*(x[i : i + 1].double() for x in inputs)) for i in range(len(inputs[0]))])


def _built(job):
    """The functions to time, by name, and one for the exact result."""
    (part, name), torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = job, True, False
    if part in ("4-bit", "decode"):
        return _four_bits(*QUANTISED[name]) if part == "4-bit" else _paged(DECODING[name])
    inputs = (operator := PARTS[part][0][name]).inputs("cuda")
    ours = {"ours": _on_tensors(_main_of(imported(operator)), inputs)}
    if part == "attention":
        ours["ours, spelled out"] = _on_tensors(_main_of(_spelled_out(operator)), inputs)
        return _back_ends(operator, inputs) | ours, functools.partial(_exact, operator, inputs)
    peers = {"PyTorch": operator} | (
        {"Triton": matmuls(by_triton, triton_matmul)[name]} if part == "matmul" else {}
    )
    runs = {peer: functools.partial(function, *inputs) for peer, function in peers.items()}
    runs.get("Triton", list)()  # It compiles on the first call.
    return runs | ours, lambda: operator(*(x.float() for x in inputs))


def _timed(job, built):
    runs, exact = built[0], built[1]()
    tune_again()
    errors = {
        name: float((run().to(exact.dtype) - exact).norm() / exact.norm()) for name, run in runs.items()
    }
    worst, usual = (
        np.max([error for name, error in errors.items() if "ours" in name]),
        errors[PARTS[job[0]][1]],
    )
    if not worst <= 2 * usual:
        raise ma.MemaccessError(f"its error is {worst:.1e}, and PyTorch's {usual:.1e}")
    del exact
    times = torch_timed(runs, pause=PAUSE)
    torch.cuda.empty_cache()
    return {"job": job, "times": times, "error": worst / usual}


def report(part, rows):
    """Prints a part's table, and returns what misses its targets."""
    (_, peer, mean, least), builds = PARTS[part], list(rows[0]["times"])
    ratios, lines, misses = [], [], []
    for row in rows:
        times, name = row["times"], row["job"][1]
        ours = max(time.micros for build, time in times.items() if "ours" in build)
        ratios.append(times[peer].micros / ours)
        cells = (f"{times[build].micros:.1f}" if build in times else "" for build in builds)
        lines.append(
            [
                name,
                *cells,
                f"{ratios[-1]:.2f}",
                f"{row['error']:.2f}",
                f"{max(t.spread for t in times.values()):.1%}",
            ]
        )
        is_behind = part != "decode" and any(
            times[other].micros < ours for other in times.keys() & {"Triton", "FlashAttention"}
        )
        misses += [name] * (
            is_behind or ratios[-1] < (3 if part == "4-bit" and QUANTISED[name][0] <= 16 else least)
        )
    table([part, *(f"{build} µs" for build in builds), f"over {peer}", "error over its", "spread"], lines)
    print(f"The geometric mean is {statistics.geometric_mean(ratios):.2f}.\n")
    return misses + [f"the mean of {part}"] * (statistics.geometric_mean(ratios) < mean)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, []], help="by default, all")
    parts = parser.parse_args().parts or list(PARTS)
    target()
    results, misses = measured(_built, _timed, [(part, name) for part in parts for name in PARTS[part][0]])
    for part in parts:
        misses += report(part, rows) if (rows := [row for row in results if row["job"][0] == part]) else []
    print(gpu.device_name())
    sys.exit(f"Below target: {misses}" if misses else 0)


if __name__ == "__main__":
    main()
