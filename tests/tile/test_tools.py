"""A tile kernel is a PrimFunc that every tool takes."""

from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import tvm_memaccess as ma
from tiles import attention, matmul, softmax
from tvm_memaccess import tile
from tvm_memaccess.core.choices import Choice
from tvm_memaccess.tuning.candidates import Candidates

from ..support.compiled import cuda, parse
from ..support.hopper import HOPPER, assert_close, draws

X, W, BIAS = draws("float16", (70, 128), (72, 128), (72,))


def linear(rows="m"):
    return matmul.linear(
        tile.array((rows, 128), "float16"), W, BIAS, tile.array((rows, 72), "float16"), 64, 64
    )


def test_it_is_printed_and_saved_whole():
    q = tile.array((2, 4, "tokens", 64), "float16")
    for func in (linear(), attention.attention(q, q, q, q)):
        wanted = cuda(func, "sm_90a").count("wgmma")
        for again in (parse(func.script()), tvm.ir.load_json(tvm.ir.save_json(func))):
            assert cuda(again, "sm_90a").count("wgmma") == wanted > 0


def test_a_stored_script_still_runs():
    func = parse((Path(__file__).parent.parent / "stored/tiles.txt").read_text())
    assert_close(ma.simulate(func, HOPPER, X, W, BIAS), matmul.reference(np, X, W, BIAS))


@pytest.mark.anywhere
def test_check():
    ma.check(linear(), HOPPER, X, W, BIAS, reference=lambda *xs: matmul.reference(np, *xs))


def test_tvm_compiles_it_with_our_pipeline_alone():
    assert "wgmma" in tvm.compile(linear(), HOPPER, tir_pipeline="memaccess").mod.imports[0].inspect_source()
    with pytest.raises(ma.MemaccessError, match="Stock TVM cannot"):
        ma.simulate(linear(), HOPPER, X, W, BIAS, stock=True)
    with pytest.raises(ma.MemaccessError, match="with a CUDA target"):
        ma.compile(linear(), "llvm")


def test_export():
    assert "wgmma.mma_async" in ma.export_cuda(linear(), HOPPER)


def test_tuning_varies_stages_and_threads():
    choices = Candidates(linear(70), tvm.target.Target({"kind": "cuda", "arch": "sm_80"})).first()
    assert {Choice(stages=1), Choice(threads=2)} <= set(choices)


def test_it_is_a_pytorch_operator():
    got = ma.torch_op(linear())(*map(torch.from_numpy, (X, W, BIAS)))
    assert_close(got.numpy(), matmul.reference(np, X, W, BIAS))


def test_a_relax_function_calls_it():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(X.shape, "float16"))
    callee = builder.add_func(softmax.softmax(X, X, 128).without_attr("global_symbol"), "softmax")
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit(relax.call_tir(callee, [builder.emit(x + x)], x.ty))
            result = builder.emit_output(y * x)
        builder.emit_func_output(result)
    assert_close(ma.simulate(builder.get(), HOPPER, X), softmax.reference(np, X + X) * X)
