"""Fused attention, whole and spelled out."""

import numpy as np
import pytest
from tvm import relax, tirx

import tvm_memaccess as ma
from tests import fuzz_attention
from tests.support.attention import attended, masked_twice, whole
from tests.support.compiled import cuda
from tests.support.hopper import HOPPER, assert_close, draws, graph_of, kernels_of, result_of
from tests.support.tensors import graph
from tvm_memaccess.build import toolchain
from tvm_memaccess.core.arch import cuda_target

R, F16, BF16, F32 = relax.op, "float16", "bfloat16", "float32"
HEADS_FIRST = [0, 2, 1, 3]


WHOLE = {
    "sm_90a: causal, grouped": whole(300, 300, 64, (4, 2), mask="TopLeft"),
    "sm_90a: width 80, more keys than queries, in a window": whole(140, 420, 80, (1, 1), mask="BottomRight", window=100),
    "sm_90a: an added mask, in bfloat16": whole(130, 264, 32, dtype=BF16, bias=(2, 1, 130, 264), sequences=2),
    "sm_90a: widths 256 and 96, a mask of keys, a negative scale": whole(70, 131, 256, (1, 1), value_width=96, bias=(1, 1, 1, 131), scale=-0.1),
    "sm_90a: one query, in parts": whole(1, 200, 128, (8, 2)),
    "sm_90a: five queries in a window, in a cluster, width 72": whole(5, 333, 72, (3, 1), mask="BottomRight", window=200),
    "sm_90a: two queries with an added mask, in a cluster, width 256": whole(2, 256, 256, (8, 1), dtype=BF16, bias=(1, 8, 2, 256)),
    "sm_80: one query, in parts, width 72": whole(1, 150, 72, (3, 1)),
    "sm_80: causal, one head of keys": whole(70, 70, 96, (3, 1), mask="TopLeft"),
    "sm_80: a few queries, with an added mask": whole(10, 150, 40, (4, 2), dtype=BF16, bias=(1, 4, 10, 150), mask="BottomRight"),
    "sm_75: causal": whole(40, 40, 64, mask="TopLeft"),
    "sm_90a: float32, an odd width": whole(20, 45, 50, (4, 2), F32, sequences=2),
}  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("name", WHOLE)
def test_the_operator(name):
    body, arrays, wanted = WHOLE[name]
    assert_close(result_of(graph_of(body, arrays), arrays, cuda_target(name.partition(":")[0])), wanted)


@pytest.mark.anywhere
@pytest.mark.parametrize("seed", range(2))
def test_a_drawn_one(seed):
    fuzz_attention.judge(seed)


@pytest.mark.anywhere
@pytest.mark.parametrize("lengths", [(1, 90), (150, 170)])
def test_symbolic_lengths(lengths):
    body, arrays, wanted = whole(*lengths, 32, (2, 1), mask="BottomRight", sequences=2)
    b, m, n = (tirx.Var(name, "int64") for name in "bmn")
    mod = graph(body, ((b, m, 2, 32), F16), *[((b, n, 1, 32), F16)] * 2)
    assert_close(result_of(mod, arrays), wanted)


def test_a_large_one_overlaps_its_wgmmas_and_does_not_spill():
    mod = graph(lambda *xs: R.nn.attention(*xs, causal_mask="TopLeft"), *[((2, 2048, 32, 128), F16)] * 3)
    sass = toolchain.to_sass(cuda(mod, "sm_90a"), "sm_90a")
    assert "UTMALDG" in sass and "STL" not in sass and "WARPGROUP.DEPBAR.LE gsb0, 0x1" in sass


def spelled(mask, safe=False, between=lambda p: p):
    """As PyTorch's exporter spells it: in float32, with the scale split, the heads repeated and the batch flat."""

    def body(q, k, v, *more):
        emit = relax.BlockBuilder.current().emit
        repeated = lambda x: R.reshape(R.broadcast_to(R.expand_dims(x, 2), (1, 2, 2, 72, 32)), (1, 4, 72, 32))  # noqa: E731
        q, k, v = (R.astype(R.permute_dims(x, HEADS_FIRST), F32) for x in (q, k, v))
        root = relax.const(32**-0.25, F32)
        scores = R.matmul(
            R.reshape(q * root, (4, 72, 32)),
            R.reshape(R.permute_dims(repeated(k), [0, 1, 3, 2]) * root, (4, 32, 72)),
        )
        weights = R.nn.softmax(scores := emit(mask(R.reshape(scores, (1, 4, 72, 72)), *more)))
        if safe:
            has_keys = R.max(R.astype(R.logical_not(R.equal(scores, NONE)), "int8"), -1, keepdims=True)
            weights = R.where(R.logical_not(R.astype(has_keys, "bool")), R.zeros_like(emit(weights)), weights)
        result = R.reshape(
            R.matmul(R.reshape(between(weights), (4, 72, 72)), R.reshape(repeated(v), (4, 72, 32))),
            (1, 4, 72, 32),
        )
        return R.reshape(R.permute_dims(R.astype(result, F16), HEADS_FIRST), (1, 72, 128))

    return body


NONE, ZERO, LOWEST = (relax.const(x, F32) for x in (-np.inf, 0, np.finfo("f4").min))
QKV = draws(F16, (1, 72, 4, 32), *[(1, 72, 2, 32)] * 2)
KEPT = np.random.default_rng(0).random((72, 72)) < 0.5
KEPT[5] = False


def distance():
    return R.expand_dims(R.arange(72), 0) - R.expand_dims(R.arange(72), 1)


SPELLED = {
    "causal, by tril": (spelled(lambda s: s + R.where(R.tril(R.ones((72, 72), "bool")), ZERO, NONE), safe=True), [], {"high": 0}),
    "a window, by comparisons": (
        spelled(lambda s: R.where(R.logical_or(distance() > relax.const(0, "int64"), distance() < relax.const(-9, "int64")), LOWEST, s)),
        [], {"low": -9, "high": 0},
    ),
    "a row with no key is NaN": (spelled(lambda s, m: R.where(m, s, NONE)), [KEPT], {"added": np.where(KEPT, 0, -np.inf)}),
    "or zeros, in PyTorch's safe softmax": (spelled(lambda s, m: R.where(m, s, NONE), safe=True), [KEPT], {"added": np.where(KEPT, 0, -np.inf)}),
    "or the mean, with a finite mask": (spelled(lambda s, m: R.where(m, s, LOWEST)), [KEPT], {"added": np.where(KEPT, 0, -3e38)}),
}  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("name", SPELLED)
def test_spelled_out(name):
    body, more, how = SPELLED[name]
    mod = graph_of(body, arrays := [*QKV, *more])
    (source,) = kernels_of(mod).values()
    assert "ma_wgmma_m64" in source and ("steps" in source) == ("high" in how)  # Masked tiles are skipped.
    wanted = attended(*(x.swapaxes(1, 2) for x in QKV), **how).swapaxes(1, 2).reshape(1, 72, 128)
    assert_close(result_of(mod, arrays), np.nan_to_num(wanted) if "safe" in name else wanted)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (spelled(R.sigmoid), "relax.sigmoid stands between its first matmul and its softmax"),
        (
            spelled(lambda s: s, between=R.nn.relu),
            "relax.nn.relu stands between its softmax and its second matmul",
        ),
    ],
)
def test_the_report_names_the_operator_in_the_way(body, words):
    (decision,) = (
        d for d in ma.explain(graph_of(body, QKV), HOPPER).decisions if d.code == "unfused-attention"
    )
    assert words in decision.message


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("masks", "kind"),
    [
        ([("left padding", "least", "given"), ("causal", "least", "added")], "float32"),
        ([("left padding", "least", "given"), ("causal", "least", "added")], "float16"),
        ([("after", "least", "chosen"), ("before the diagonal", "infinity", "chosen")], "float32"),
    ],
)
def test_two_masks_together(masks, kind):
    mod, arrays, wanted = masked_twice(masks, 20, 20, 32, "float16", kind=kind)
    assert list(kernels_of(mod)) == ["attention_kernel"]
    assert_close(result_of(mod, arrays), wanted)


def test_tiles_that_a_turing_block_cannot_hold_are_left_unfused():
    body, arrays, wanted = whole(17, 17, 256, (1, 1), "float32", 64)
    assert_close(result_of(graph_of(body, arrays), arrays, cuda_target("sm_75")), wanted)
