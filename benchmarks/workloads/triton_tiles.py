"""The kernels of `tiles/` in Triton, as peers. Each function gives a launch for every setting to try."""

import functools
import itertools
import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _softmax(x, out, columns, WIDTH: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, WIDTH)
    exists = tl.arange(0, WIDTH) < columns
    row = tl.load(x + at, exists, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, (weights * (1 / tl.sum(weights, 0))).to(out.dtype.element_ty), exists)


def softmax(x, out):
    launch, width = _softmax[(len(x),)], triton.next_power_of_2(x.shape[1])
    return [functools.partial(launch, x, out, x.shape[1], width, num_warps=n) for n in (1, 2, 4, 8, 16)]


@triton.jit
def _linear(x, w, bias, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    for task in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        first = task // (8 * across) * 8
        height = min(down - first, 8)
        top = (first + task % (8 * across) % height) * ROWS
        left = task % (8 * across) // height * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, k, DEPTH):
            total = tl.dot(x.load([top, start]), w.load([left, start]).T, total)
        columns = left + tl.arange(0, COLUMNS)
        total += tl.load(bias + columns, columns < n, 0).to(tl.float32)[None, :]
        out.store([top, left], tl.maximum(total, 0).to(bias.dtype.element_ty))


def linear(x, w, bias, out):
    def launch(rows, columns, depth, warps, stages, is_resident):
        boxes = (x, [rows, depth]), (w, [columns, depth]), (out, [rows, columns])
        a, b, c = itertools.starmap(TensorDescriptor.from_tensor, boxes)
        tasks = triton.cdiv(len(x), rows) * triton.cdiv(len(w), columns)
        blocks = (
            min(tasks, torch.cuda.get_device_properties().multi_processor_count) if is_resident else tasks
        )
        sizes = len(x), len(w), x.shape[1], rows, columns, depth
        return functools.partial(
            _linear[(blocks,)], a, b, bias, c, *sizes, num_warps=warps, num_stages=stages
        )

    tiles = (128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 64, 8, 5)
    return [launch(*each, is_resident) for each in tiles for is_resident in (False, True)]


@triton.jit
def _attend(
    queries, k, v, top, total, result, base, first, start, end, scale, KEYS: tl.constexpr, MASKS: tl.constexpr
):
    for key in range(start, end, KEYS):
        scores = tl.dot(queries, k.load([base + key, 0]).T)
        if MASKS:
            places = first + tl.arange(0, queries.shape[0])
            scores = tl.where(key + tl.arange(0, KEYS)[None, :] <= places[:, None], scores, -float("inf"))
        new = tl.maximum(top, tl.max(scores, 1) * scale)
        rescale, weights = tl.exp2(top - new), tl.exp2(scores * scale - new[:, None])
        top, total = new, total * rescale + tl.sum(weights, 1)
        result = tl.dot(weights.to(queries.dtype), v.load([base + key, 0]), result * rescale[:, None])
    return top, total, result


@triton.jit
def _attention(
    q, k, v, out, tokens, group, scale, ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr
):
    head, first = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    queries, base = q.load([head * tokens + first, 0]), head // group * tokens
    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    result = tl.zeros((ROWS, WIDTH), tl.float32)
    top, total, result = _attend(queries, k, v, top, total, result, base, first, 0, first, scale, KEYS, False)
    top, total, result = _attend(
        queries, k, v, top, total, result, base, first, first, first + ROWS, scale, KEYS, True
    )
    out.store([head * tokens + first, 0], (result * (1 / total)[:, None]).to(queries.dtype))


def attention(q, k, v, out):
    """The tokens are a multiple of 128."""
    sequences, heads, tokens, width = q.shape

    def launch(rows, keys, warps, stages):
        sides = zip((q, k, v, out), (rows, keys, keys, rows), strict=True)
        arrays = [TensorDescriptor.from_tensor(x.view(-1, width), [n, width]) for x, n in sides]
        sizes = tokens, heads // k.shape[1], math.log2(math.e) / math.sqrt(width), rows, keys, width
        grid = tokens // rows, sequences * heads
        return functools.partial(_attention[grid], *arrays, *sizes, num_warps=warps, num_stages=stages)

    tiles = (128, 128, 8), (128, 64, 8), (128, 64, 4), (64, 64, 4)
    return [launch(*each, stages) for each in tiles for stages in (2, 3)]
