"""Relax modules."""

import re

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_memaccess as ma
from benchmarks.workloads.llama import Session, Shape, llama, random_weights
from tests.support.compiled import TARGET, scheduled
from tests.support.tensors import graph
from tvm_memaccess.build import driver
from tvm_memaccess.build.kernel import Goal
from tvm_memaccess.build.stock import compile_baseline
from tvm_memaccess.core.decisions import SCHEDULE, is_by_a_rule
from tvm_memaccess.ir.nodes import nodes_in, prim_funcs
from tvm_memaccess.runtime.check import compare

SMALL = Shape(layers=1, hidden=256, inner=512, heads=4, kv_heads=2, vocabulary=1000)


def product(rows, depth):
    x, w = (
        relax.Var("x", relax.TensorType((rows, depth), "float16")),
        relax.Var("w", relax.TensorType((depth, 264), "float16")),
    )
    builder = relax.BlockBuilder()
    with builder.function("main", [x, w]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.nn.relu(relax.op.matmul(x, w)))
        builder.emit_func_output(y)
    return builder.get()


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("rows", "depth"),
    [(8, 2048), (tvm.ir.Var("rows", "int64"), 2048), (tvm.ir.Var("rows", "int64"), 37)],
    ids=str,
)
def test_relax_allocates_the_workspaces(rows, depth):
    """One from TVM's pool could be freed while a CUDA graph still points at it."""
    mod, rng = product(rows, depth), np.random.default_rng(0)
    func = driver.build(mod, Goal(TARGET))[0]["fused_matmul_relu"]
    assert len(func.params) > 3
    assert all(stmt.buffer.scope() != "global" for stmt in nodes_in(func.body, tvm.tirx.AllocBuffer))
    x, w = (rng.standard_normal(shape, np.float32).astype("float16") for shape in ((8, depth), (depth, 264)))
    ma.check(mod, TARGET, x, w, reference=lambda x, w: np.maximum(x.astype("float32") @ w, 0))


def test_a_decoders_kernels_get_our_rules_and_its_reshapes_stay_views():
    mod = llama(SMALL, TARGET)[0]
    functions = dict(prim_funcs(scheduled(mod)))
    left = [name for name, f in functions.items() if SCHEDULE in f.attrs and not is_by_a_rule(f)]
    assert [name for name in left if not any(word in name for word in ("kv_cache", "rope"))] == []
    assert not [name for name in functions if re.fullmatch(r"(fused_)?reshape\d*", name)]


def test_a_reshape_that_became_a_view_is_not_compiled():
    mod = graph(
        lambda x: relax.op.matmul(
            relax.op.reshape(relax.op.matmul(x, x), (16, 64)), relax.op.ones((64, 32), "float32")
        ),
        ((32, 32), "float32"),
    )
    assert "reshape" not in dict(prim_funcs(scheduled(mod, TARGET, None)))


@pytest.mark.gpu
def test_a_decoder_matches_stock():
    import cupy

    mod, params = llama(SMALL, TARGET, batch=2)
    weights = [tvm.runtime.from_dlpack(w) for w in random_weights(cupy, params)]
    prompt, step = (
        tvm.runtime.tensor(np.random.default_rng(0).integers(0, 1000, s, "int32"), tvm.cuda())
        for s in ((1, 70), (2, 1))
    )
    outputs = []
    for build in (compile_baseline, ma.compile):
        session = Session(build(mod, TARGET), weights, 2, 128)
        logits = [session.run("prefill", [i], prompt, keep=True).numpy() for i in (0, 1)]
        outputs.append(np.concatenate([*logits, session.run("decode_batch", [0, 1], step).numpy()]))
    assert np.isfinite(outputs[0]).all()
    compare(np, "the logits", outputs[1], outputs[0], 2e-2)
