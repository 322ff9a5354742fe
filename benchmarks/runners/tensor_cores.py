"""Matmuls, convolutions and attention beside cuBLAS and cuDNN."""

import functools
import statistics
from typing import NamedTuple

import numpy as np
import torch
import tvm
from torch.nn import functional as nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tvm import relax, te, tirx

import tvm_memaccess as ma
from tvm_memaccess.runtime.program import Program

from ..harness.measure import on_torchs_stream, target, torch_timed
from ..harness.tables import record, spread_cell, table, time_cells
from ..harness.workers import measured
from ..workloads.torch_formats import FORMATS
from ..workloads.torch_operators import HALF, Operator, imported
from ..workloads.torch_products import (
    ATTENTION,
    CONVOLUTIONS,
    DECODING,
    EIGHT_BITS,
    MATMULS,
    PADDED,
    QUANTISED,
    TF32_CONVOLUTIONS,
    TF32_MATMULS,
    attention,
    matmuls,
)

PAUSE = 0.03  # before each round, for steady clocks
FEW_ROWS = 16
TF32_ERROR = 2.9e-4  # of a sum of products of rounded normal numbers
FORMAT_ROWS, FORMAT_SIZES = (1, FEW_ROWS, 2048), (28672, 8192)  # N and K, too large for L2
LEAST_AT_FEW_ROWS = 3.2  # the speed-up of 4-bit weights


class Part(NamedTuple):
    """`mean` and `least` are the targets over `peer`, for the geometric mean and for each case."""

    cases: dict
    peer: str
    mean: float
    least: float


PARTS = {
    "matmul": Part(MATMULS, "PyTorch", 1.0, 0.85),
    "4-bit": Part(QUANTISED, "PyTorch", 0, 0),
    "8-bit": Part(EIGHT_BITS, "PyTorch", 0, 0),
    "formats": Part({f"{name}, {m}": (name, m) for name in FORMATS for m in FORMAT_ROWS}, "PyTorch", 0, 0),
    "convolution": Part(CONVOLUTIONS, "PyTorch", 0.9, 0.6),
    "attention": Part(ATTENTION, "cuDNN", 0.85, 0),
    "decode": Part(DECODING, "cuDNN", 0.95, 0),
    "padded": Part(PADDED, "cuDNN", 1.0, 1.0),
    "tf32-matmul": Part(TF32_MATMULS, "PyTorch", 1.0, 0.8),
    "tf32-convolution": Part(TF32_CONVOLUTIONS, "PyTorch", 1.0, 0.8),
}


def _in_triton(name):
    from ..workloads.triton_matmul import triton_linear, triton_matmul

    return matmuls(triton_linear, triton_matmul)[name]


def _main_of(mod, options=None):
    return relax.VirtualMachine(ma.compile(mod, target(), options=options), tvm.cuda())["main"]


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


def _four_bits(n, k, group=32):
    """The arrays, a weight as their formula, and all weights."""

    def element(words, scales, j, i):
        number = words[j, i // 8] >> (i % 8 * 4).astype("uint32") & tirx.const(15, "uint32")
        return (number.astype("float16") - tirx.const(7, "float16")) * scales[j, i // group]

    scales = torch.randn(n, k // group, dtype=HALF, device="cuda")
    words = torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32, device="cuda")
    numbers = (words[:, :, None] >> torch.arange(0, 32, 4, dtype=torch.int32, device="cuda") & 15).flatten(1)
    return (
        [words.view(torch.uint32), scales],
        element,
        (numbers.half() - 7) * scales.repeat_interleave(group, 1),
    )


def _int8(n, k):
    def element(numbers, scales, j, i):
        return numbers[j, i].astype("float16") * scales[j]

    numbers = torch.randint(-128, 128, (n, k), dtype=torch.int8, device="cuda")
    scales = torch.randn(n, dtype=HALF, device="cuda") / 16
    return [numbers, scales], element, numbers.half() * scales[:, None]


def _fp8(n, k, block=128):
    def element(numbers, scales, j, i):
        return (numbers[j, i].astype("float32") * scales[j // block, i // block]).astype("float16")

    numbers = torch.randn(n, k, device="cuda").to(torch.float8_e4m3fn)
    scales = torch.randn(n // block, k // block, device="cuda")
    return (
        [numbers, scales],
        element,
        (numbers.float() * scales.repeat_interleave(block, 0).repeat_interleave(block, 1)).half(),
    )


def _quantised(form, rows, n, k):
    arrays, element, weights = {"4 bits": _four_bits, "int8": _int8, "fp8": _fp8}[form](n, k)
    inputs = [x := torch.randn(rows, k, dtype=HALF, device="cuda"), *arrays]

    def unpacked(*tensors):
        return te.compute(
            [tirx.const(size, "int64") for size in (n, k)], lambda j, i: element(*tensors, j, i)
        )

    kinds = (relax.TensorType(list(each.shape), str(each.dtype).removeprefix("torch.")) for each in inputs)
    builder, params = relax.BlockBuilder(), [relax.Var("x", kind) for kind in kinds]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(relax.op.linear(params[0], builder.emit_te(unpacked, *params[1:])))
        builder.emit_func_output(result)
    runs = {"PyTorch": lambda: nn.linear(x, weights), "ours": _on_tensors(_main_of(builder.get()), inputs)}
    return runs, lambda: nn.linear(x.float(), weights.float())


def _in_a_format(name, rows):
    """PyTorch gets the weights in float16, and Inductor the same formula as we do."""
    with torch.device("cuda"):
        unpack, arrays = FORMATS[name](*FORMAT_SIZES, HALF)
        inputs = [x := torch.randn(rows, FORMAT_SIZES[1], dtype=HALF), *arrays]
    weights = unpack(*arrays).contiguous()
    torch.cuda.empty_cache()
    layer = Operator(lambda x, *arrays: nn.linear(x, unpack(*arrays)), HALF)
    torch.compiler.reset()
    runs = {
        "PyTorch": lambda: nn.linear(x, weights),
        "Inductor": functools.partial(torch.compile(layer, dynamic=False), *inputs),
        "ours": _on_tensors(_main_of(ma.from_torch(layer, *inputs)), inputs),
    }
    runs["Inductor"]()  # It compiles on the first call.
    return runs, lambda: x.float() @ weights.float().T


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


def _padded(sequences, heads, tokens, width, is_causal, is_dense):
    """cuDNN gets the mask ready to add. Ours starts from the dense one, or from a flag for each token."""

    def dense(flags):
        places = torch.arange(tokens, device=flags.device)
        kept = flags[:, None, None].expand(-1, 1, tokens, -1)
        return kept & (places <= places[:, None]) if is_causal else kept

    operator = attention(sequences, heads, tokens, tokens, width)
    inputs = operator.inputs("cuda")
    flags = (torch.arange(tokens) < torch.linspace(tokens, tokens // 3, sequences)[:, None]).cuda()
    added = torch.where(dense(flags), 0, -torch.inf).half().contiguous()
    own = Operator(lambda q, k, v, mask: operator(q, k, v, mask if is_dense else dense(mask)), HALF)
    args = [*inputs, dense(flags).contiguous() if is_dense else flags]
    ours = _on_tensors(_main_of(ma.from_torch(own, *args)), args)
    return _back_ends(operator, [*inputs, added]) | {"ours": ours}, functools.partial(
        _exact, operator, [*inputs, added]
    )


def _in_tf32(operator):
    def by_pytorch():
        torch.set_float32_matmul_precision("high")
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
            result = operator(*inputs)
        torch.set_float32_matmul_precision("highest")
        return result

    inputs = operator.inputs("cuda")
    ours = _on_tensors(_main_of(imported(operator), ma.Options(tf32=True)), inputs)
    return {"PyTorch": by_pytorch, "ours": ours}, lambda: operator(*(x.double() for x in inputs))


def _exact(operator, inputs):
    """In float64, a sequence at a time, since the scores of all would not fit."""
    return torch.cat([operator(*(x[i : i + 1].double() for x in inputs)) for i in range(len(inputs[0]))])


def _built(job):
    """The functions to time, by name, and one for the exact result."""
    part, name = job
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    if part in ("4-bit", "8-bit"):
        return _quantised(*PARTS[part].cases[name])
    if part == "formats":
        return _in_a_format(*PARTS[part].cases[name])
    if part == "decode":
        return _paged(DECODING[name])
    if part == "padded":
        return _padded(*PADDED[name])
    operator = PARTS[part].cases[name]
    if part.startswith("tf32"):
        return _in_tf32(operator)
    inputs = operator.inputs("cuda")
    ours = {"ours": _on_tensors(_main_of(imported(operator)), inputs)}
    if part == "attention":
        ours["ours, spelled out"] = _on_tensors(_main_of(_spelled_out(operator)), inputs)
        return _back_ends(operator, inputs) | ours, functools.partial(_exact, operator, inputs)
    runs = {"PyTorch": functools.partial(operator, *inputs)}
    if part == "matmul":
        runs["Triton"] = functools.partial(_in_triton(name), *inputs)
        runs["Triton"]()  # It compiles on the first call.
    return runs | ours, lambda: operator(*(x.float() for x in inputs))


def _timed(job, built):
    from ..workloads.triton_matmul import tune_again

    part, case = job
    runs, reference = built
    exact = reference()
    tune_again()
    errors = {
        name: float((run().to(exact.dtype) - exact).norm() / exact.norm()) for name, run in runs.items()
    }
    worst = np.max([error for name, error in errors.items() if "ours" in name])
    usual = errors[PARTS[part].peer]
    if part.startswith("tf32"):  # PyTorch may choose a kernel that does not round.
        usual = max(usual, TF32_ERROR)
    if not worst <= 2 * usual:
        raise ma.MemaccessError(f"its error is {worst:.1e}, and PyTorch's {usual:.1e}")
    del exact
    times = torch_timed(runs, pause=PAUSE)
    torch.cuda.empty_cache()
    return {"part": part, "name": case, "times": times, "error": worst / usual}


def report(part, rows):
    """Prints a part's table, and returns what misses its targets."""
    _, peer, mean, least = PARTS[part]
    builds = list(rows[0]["times"])
    ratios = []
    lines = []
    misses = []
    for row in rows:
        name = row["name"]
        times = row["times"]
        ours = max(time.micros for build, time in times.items() if "ours" in build)
        ratio = times[peer].micros / ours
        ratios.append(ratio)
        lines.append(
            [name, *time_cells(times, builds), f"{ratio:.2f}", f"{row['error']:.2f}", spread_cell(times)]
        )
        rivals = times.keys() & {"Triton", "FlashAttention", "Inductor"}
        is_behind = part != "decode" and any(times[rival].micros < ours for rival in rivals)
        has_few_rows = part == "4-bit" and QUANTISED[name][1] <= FEW_ROWS
        if is_behind or ratio < (LEAST_AT_FEW_ROWS if has_few_rows else least):
            misses.append(name)
    table([part, *(f"{build} µs" for build in builds), f"over {peer}", "error over its", "spread"], lines)
    print(f"The geometric mean is {statistics.geometric_mean(ratios):.2f}.\n")
    if statistics.geometric_mean(ratios) < mean:
        misses.append(f"the mean of {part}")
    return misses


def workloads():
    return {name: list(part.cases) for name, part in PARTS.items()}


def run(chosen, options):
    jobs = [(part, name) for part, names in chosen.items() for name in names]
    rows, misses = measured(_built, _timed, jobs, options.jobs)
    record(options.json, *rows)
    for part in chosen:
        if own := [row for row in rows if row["part"] == part]:
            misses += report(part, own)
    return misses
