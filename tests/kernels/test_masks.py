"""Attention under masks that are data, which are packed into bits."""

import numpy as np
import pytest
from tvm import relax, tirx

from tests.support.attention import attended
from tests.support.compiled import cuda
from tests.support.hopper import HOPPER, assert_close, draws, graph_of, kernels_of, result_of
from tests.support.tensors import graph
from tvm_memaccess.build import toolchain
from tvm_memaccess.core.arch import arch_of, cuda_target
from tvm_memaccess.graph.attention import with_fused_attention
from tvm_memaccess.ir.nodes import calls_in

R, F16, F32 = relax.op, "float16", "float32"
KEYS, LEAST = 300, -65504
J = np.arange(KEYS)


def masked(q, k, v, kept, mask=None, fill=-np.inf):
    """Operands are [sequence, token, head, column], and `kept` is broadcast to [sequence, head, query, key]."""
    dtype = q.ty.dtype.dtype
    zero, hidden = (relax.const(np.array(x, dtype)) for x in (0, fill))
    return R.nn.attention(q, k, v, R.where(kept, zero, hidden), causal_mask=mask)


def operands(queries, kept, dtype=F16, heads=(2, 2)):
    shapes = (2, queries, heads[0], 32), *[(2, kept.shape[-1], heads[1], 32)] * 2
    return [*draws(dtype, *shapes), np.ascontiguousarray(kept)]


def reference(q, k, v, kept, fill=-np.inf, **how):
    return attended(*(x.swapaxes(1, 2) for x in (q, k, v)), np.where(kept, 0, fill), **how).swapaxes(1, 2)


def scattered(*shape):
    return np.random.default_rng(0).random(shape) < 0.5


def documents(queries):
    """Each query sees the keys of its own document. The last has none."""
    return (np.arange(queries)[:, None] // 50 == J // 140) & (np.arange(queries)[:, None] < queries - 1)


PADDED = np.stack([J < 100, J >= 261])[:, None, None]
CASES = {
    "sm_90a: padding on either side": (130, PADDED, {}),
    "sm_90a: a mask for each head": (130, scattered(2, 2, 130, KEYS), {}),
    "sm_90a: documents": (150, documents(150)[None, None], {}),
    "sm_90a: one query, with its keys split": (1, PADDED, {"heads": (4, 1)}),
    "sm_80: tiles that straddle two blocks of queries": (150, documents(150)[None, None], {"heads": (3, 1)}),
    "sm_75: float32": (20, scattered(2, 1, 20, KEYS) & PADDED, {"dtype": F32}),
}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", CASES)
def test_values(name):
    queries, kept, how = CASES[name]
    mod, arch = graph_of(masked, arrays := operands(queries, kept, **how)), name.partition(":")[0]
    assert any("mask_words" in kernel for kernel in kernels_of(mod, arch))
    assert_close(result_of(mod, arrays, cuda_target(arch)), reference(*arrays))


@pytest.mark.anywhere
@pytest.mark.parametrize("fill", [-np.inf, LEAST])
def test_the_keys_of_hidden_tiles_are_never_read(fill):
    _, _, v, _ = arrays = operands(130, PADDED)
    wanted = reference(*arrays)
    v[0, 128:], v[1, :256] = np.nan, np.nan
    assert_close(result_of(graph_of(lambda *xs: masked(*xs, fill=fill), arrays), arrays), wanted)


@pytest.mark.anywhere
@pytest.mark.parametrize("is_causal", [False, True])
def test_under_a_finite_fill_a_row_that_keeps_no_key_sees_them_all(is_causal):
    arrays = operands(KEYS, np.stack([J < 0, J >= 261])[:, None, None])
    mod = graph_of(lambda *xs: masked(*xs, "TopLeft" if is_causal else None, LEAST), arrays)
    assert_close(result_of(mod, arrays), reference(*arrays, LEAST, high=0 if is_causal else np.inf))


@pytest.mark.anywhere
def test_symbolic_lengths_with_a_causal_mask():
    b, n = (tirx.Var(name, "int64") for name in "bn")
    mod = graph(lambda *xs: masked(*xs, "TopLeft"), *[((b, n, 2, 32), F16)] * 3, ((b, 1, 1, n), "bool"))
    arrays = operands(140, np.stack([J < 100, J >= 131])[:, None, None, :140])
    assert_close(result_of(mod, arrays), reference(*arrays, high=0))


def test_layers_share_the_bits():
    def layers(q, k, v, kept):
        return masked(relax.BlockBuilder.current().emit(masked(q, k, v, kept)), k, v, kept)

    fused = with_fused_attention(graph_of(layers, operands(130, PADDED)), arch_of(HOPPER), True)
    callees = [call.args[0].name_hint for call in calls_in(fused["main"].body, "relax.call_tir")]
    assert callees == ["mask_words", "mask_rows", "mask_reach", "attention", "attention"]


@pytest.mark.parametrize(("width", "fill"), [(64, -np.inf), (128, LEAST)])
def test_a_large_one_still_overlaps_its_wgmmas_and_does_not_spill(width, fill):
    mod = graph(
        lambda *xs: masked(*xs, fill=fill), *[((4, 1024, 16, width), F16)] * 3, ((4, 1, 1024, 1024), "bool")
    )
    sass = toolchain.to_sass(cuda(mod, "sm_90a"), "sm_90a")
    assert "STL" not in sass and "WARPGROUP.DEPBAR.LE gsb0, 0x1" in sass
