"""A norm in the kernel of the product before it, and a norm's gradients in one pass."""

import numpy as np
import pytest
from tvm import relax, te, topi

import tvm_memaccess as ma
from tests.support.compiled import TARGET, TINY
from tests.support.hopper import HOPPER, TWO_SMS, draws, kernels_of
from tests.support.relax_graphs import graph
from tests.support.tensors import function, tensor
from tvm_memaccess.core.arch import cuda_target

ON_HOPPER = ma.Options(device=TWO_SMS, tf32=True)


def standardised(x):
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def linear(x, w, bias):
    k = te.reduce_axis((0, x.shape[1]), "k")
    wide = te.compute(
        (x.shape[0], w.shape[0]),
        lambda i, j: te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), k),
    )
    return te.compute(wide.shape, lambda i, j: (wide[i, j] + bias[j].astype("float32")).astype(x.dtype))


@pytest.mark.anywhere
@pytest.mark.parametrize(("columns", "dtype"), [(96, "float16"), (40, "float32")])
def test_a_residual_and_its_layer_norm_follow_a_matmul(columns, dtype):
    arrays = draws(dtype, (300, 64), (columns, 64), (columns,), (300, columns))
    x, w, bias, skip = inputs = [tensor(a.shape, dtype) for a in arrays]
    total = linear(x, w, bias) + skip
    wide = topi.cast(total, "float32")
    centred = wide - topi.sum(wide, 1, True) / columns
    normed = centred * topi.rsqrt(topi.sum(centred * centred, 1, True) / columns + 1e-5)
    func = function(*inputs, total, topi.cast(normed * topi.cast(bias, "float32"), dtype))
    assert len(kernels_of(func, tf32=True)) == 1

    def reference(x, w, bias, skip, *_):
        y = x.astype("f8") @ w.T.astype("f8") + bias + skip
        return y, standardised(y) * bias

    results = [np.zeros((300, columns), dtype) for _ in range(2)]
    ma.check(func, HOPPER, *arrays, *results, reference=reference, options=ON_HOPPER, tolerance=1e-2)


@pytest.mark.anywhere
def test_a_softmax_over_channels_follows_a_convolution():
    arrays = draws("float16", (2, 32, 8, 24), (21, 32, 1, 1))
    x, w = inputs = [tensor(a.shape, "float16") for a in arrays]
    func = function(*inputs, topi.nn.softmax(topi.nn.conv2d_nchw(x, w, 1, 0, 1, "float32"), 1))
    assert "matmul rule" in str(ma.explain(func, HOPPER).decisions)

    def reference(x, w, _):
        powers = np.exp(np.einsum("nchw,oc->nohw", x.astype("f8"), w[:, :, 0, 0].astype("f8")))
        return powers / powers.sum(1, keepdims=True)

    ma.check(func, HOPPER, *arrays, np.zeros((2, 21, 8, 24), "f4"), reference=reference, options=ON_HOPPER)


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("rows", "columns", "is_symbolic"), [(70, 1032, False), (301, 40, False), (150, 264, True)]
)
def test_a_norms_gradients_read_their_tensors_once(rows, columns, is_symbolic):
    arrays = draws("float32", (rows, columns), (rows, columns), (columns,))
    x = tensor(("rows" if is_symbolic else rows, columns))
    x, dy, gain = inputs = x, te.placeholder(x.shape), tensor((columns,))
    dx = dy * gain - x * topi.sum(dy * gain * x, 1, True)
    func = function(*inputs, dx, topi.cast(topi.sum(dy * x, 0), "float16"), topi.sum(dy, 0))
    assert "crossed rule" in str(ma.explain(func, TARGET, options=TINY).decisions)

    def reference(x, dy, gain, *_):
        return dy * gain - x * (dy * gain * x).sum(1, keepdims=True), (dy * x).sum(0), dy.sum(0)

    results = np.zeros((rows, columns), "f4"), np.zeros(columns, "f2"), np.zeros(columns, "f4")
    ma.check(func, TARGET, *arrays, *results, reference=reference, options=TINY)


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_90a", "float16"), ("sm_80", "float16"), ("sm_90a", "float32")]
)
def test_a_norm_adds_up_the_parts_of_a_split_k(arch, dtype):
    def layer(x, w, before, gain):
        total = relax.BlockBuilder.current().emit(relax.op.linear(x, w) + before)
        return total, relax.op.nn.rms_norm(total, gain)

    x, w, before, gain = draws(dtype, (5, 4096), (264, 4096), (5, 264), (264,))
    w = (w / 64).astype(dtype)
    total = x.astype("f8") @ w.T.astype("f8") + before
    wanted = total, total / np.sqrt((total * total).mean(1, keepdims=True) + 1e-5) * gain
    mod, target = graph(layer, x, w, before, gain), cuda_target(arch)
    ma.check(mod, target, x, w, before, gain, reference=lambda *_: wanted, tolerance=5e-3)
    assert len(ma.explain(mod, target).kernels) == 2
