"""In a Relax module, memory-bound operators make no needless trip through DRAM."""

import re

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import tvm_memaccess as ma
from tests.fuzz_graphs import judge
from tests.support import tensors
from tests.support.compiled import TARGET
from tests.support.relax_graphs import assert_right, calls, graph, normal, rules_of


def standardised(x, axes, centre=True):
    x = x - x.mean(axes, keepdims=True) * centre
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5)


def spelled_rms(x, w):
    wide = op.astype(x, "float32")
    scale = op.rsqrt(op.add(op.mean(op.power(wide, relax.const(2.0)), -1, True), relax.const(1e-5)))
    return op.multiply(w, op.astype(op.multiply(wide, scale), x.ty.dtype))


def residual(x, y, w):
    total = relax.BlockBuilder.current().emit(op.add(x, y))
    return total, op.nn.layer_norm(total, w, w, -1)


def gated_norm(x):
    parts = relax.BlockBuilder.current().emit(op.split(x, 2, 1))
    return op.nn.softmax(parts[0]), op.sum(parts[1], 1)


def channels_last(x, w):
    return op.permute_dims(op.nn.rms_norm(op.permute_dims(x, (0, 2, 1)), w, -1), (0, 2, 1))


def grouped(x, w):
    by_group = standardised(x.reshape(len(x), 4, -1), 2).reshape(x.shape)
    return by_group * w[:, None, None] + w[:, None, None]


ROWS, IMAGE = (6, 136), (3, 8, 10, 12)
# name: (function, reference, shapes, dtype, symbolic sizes, calls)
FUSED = {
    "RMS norm, spelled out": (spelled_rms, lambda x, w: standardised(x, -1, False) * w, [ROWS, (136,)], "float16", (6,), 1),
    "a residual and its norm": (residual, lambda x, y, w: (x + y, standardised(x + y, -1) * w + w), [ROWS, ROWS, (136,)], "bfloat16", (6,), 1),
    "mean and variance": (lambda x: (op.mean(x, 1), op.variance(x, 1)), lambda x: (x.mean(1), x.var(1)), [ROWS], "float32", (), 1),
    "group norm": (lambda x, w: op.nn.group_norm(x, w, w, 4, 1, [2, 3]), grouped, [IMAGE, (8,)], "float32", (), 1),
    "symbolic group norm": (lambda x, w: op.nn.group_norm(x, w, w, 4, 1, [2, 3]), grouped, [IMAGE, (8,)], "float32", (3, 10, 12), 1),
    "a norm between transposes": (channels_last, lambda x, w: standardised(x, 1, False) * w[:, None], [(2, 24, 64), (24,)], "bfloat16", (), 1),
    "instance norm": (lambda x, w: op.nn.instance_norm(x, w, w, 1, [2, 3]), lambda x, w: (standardised(x, (2, 3)) + 1) * w[:, None, None], [IMAGE, (8,)], "bfloat16", (), 1),
    "a split": (gated_norm, lambda x: (np.exp(x[:, :68]) / np.exp(x[:, :68]).sum(1, keepdims=True), x[:, 68:].sum(1)), [ROWS], "float32", (), 1),
}  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("name", FUSED)
def test_one_kernel_for_each_stream(name):
    function, reference, shapes, dtype, symbolic, count = FUSED[name]
    arrays = [normal(*shape, dtype=dtype) + i for i, shape in enumerate(shapes)]
    mod = assert_right(function, reference, *(a.astype(dtype) for a in arrays), symbolic=symbolic)
    assert (calls(mod), rules_of(mod)) == (count, {"rows"})


@pytest.mark.parametrize("seed", [*range(6), 131])
def test_a_drawn_graph(seed):
    judge(seed)


def test_a_group_norm_has_a_block_for_each_group():
    kinds = ((2, 320, 32, 32), "float16"), *[((320,), "float16")] * 2
    mod = tensors.graph(lambda *xs: op.nn.group_norm(*xs, 32, 1, [2, 3]), *kinds)
    assert max(map(int, re.findall(r"(\d+) blocks of", str(ma.explain(mod, TARGET))))) >= 64


def test_indices_are_cast_where_they_are_used():
    def function(table, ids):
        return op.take(table, op.astype(ids, "int32"), 0, "clip")

    assert (
        calls(assert_right(function, lambda table, ids: table[ids], normal(9, 64), np.arange(9)[::-1].copy()))
        == 1
    )


def test_a_reshape_that_is_returned_is_a_view():
    def function(x):
        return op.reshape(op.matmul(x, x), (8, 128))

    assert calls(assert_right(function, lambda x: (x @ x).reshape(8, 128), normal(32, 32))) == 1


def test_without_rules_relax_fuses_as_usual():
    assert calls(graph(spelled_rms, normal(*ROWS), normal(136)), ma.Options(rules=False)) > 1


def test_what_a_gemv_reads_for_every_row_is_computed_before_it():
    def function(a, x):
        y = relax.BlockBuilder.current().emit(op.erf(op.exp(x)))
        return y, op.matmul(a, y)

    assert calls(graph(function, normal(4096, 256), normal(256))) == 2


def test_a_producer_stays_ahead_of_its_other_users():
    def function(x, w):
        emit = relax.BlockBuilder.current().emit
        product = emit(op.matmul(y := emit(op.exp(x)), w))
        return op.nn.softmax(op.add(y, product))

    def reference(x, w):
        e = np.exp(np.exp(x) + np.exp(x) @ w)
        return e / e.sum(1, keepdims=True)

    assert_right(function, reference, normal(32, 32) / 4, normal(32, 32) / 8)


def test_a_float16_mean_of_more_terms_than_float16_can_count():
    assert_right(op.mean, np.mean, np.full((300, 300), 3, "float16"))


@pytest.mark.anywhere
def test_small_kernels_on_arguments_share_a_launch():
    def function(x, y, z):
        maps = op.tanh(op.permute_dims(x)), op.exp(y), op.sigmoid(z)
        return tuple(op.topk(each, 2, 1, "values") for each in maps)

    def reference(x, y, z):
        return [-np.sort(-each, 1)[:, :2] for each in (np.tanh(x.T), np.exp(y), 1 / (1 + np.exp(-z)))]

    mod = assert_right(function, reference, normal(48, 32), normal(33, 50), normal(70, 33))
    assert (calls(mod), rules_of(mod)) == (4, {"bundle", "top-k"})
