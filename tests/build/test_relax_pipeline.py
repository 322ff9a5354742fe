import numpy as np
import pytest
import tvm
from tvm import relax, tirx

import tvm_memaccess as ma
from tests.support.compiled import TARGET, cuda, parse
from tests.support.relax_graphs import graph, normal
from tvm_memaccess.build import driver
from tvm_memaccess.build.kernel import Goal, bound
from tvm_memaccess.build.units import build_functions
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.ir.nodes import calls_in, nodes_in, prim_funcs
from tvm_memaccess.runtime import gpu
from tvm_memaccess.runtime.relax import run_relax
from tvm_memaccess.runtime.simulate import final_form
from tvm_memaccess.simulator.function import Simulator

X, W = normal(8, 2048, dtype="float16"), normal(2048, 40, dtype="float16") / 32
SPLIT = graph(lambda x, w: relax.op.nn.relu(relax.op.matmul(x, w)), X, W)  # Its kernels need a workspace.
SOFTMAX = graph(relax.op.nn.softmax, normal(8, 1024))
ATTENTION = graph(relax.op.nn.attention, *[normal(1, 32, 1, 32, dtype="float16")] * 3)
MAY_ALIAS = parse("""
@I.ir_module
class Module:
    @T.prim_func(s_tir=True, private=True)
    def shares(A: T.Buffer((64, 256), "float32"), B: T.Buffer((64, 256), "float32")):
        S = T.sblock_alloc_buffer((64,), "float32")
        for i, k in T.grid(64, 256):
            with T.sblock("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    S[vi] = T.float32(0)
                S[vi] = S[vi] + A[vi, vk]
        for i, k in T.grid(64, 256):
            with T.sblock("share"):
                vi, vk = T.axis.remap("SS", [i, k])
                B[vi, vk] = A[vi, 255 - vk] / S[vi]

    @R.function
    def main(x: R.Tensor((64, 256), "float32")):
        return R.call_tir(Module.shares, (x,), R.Tensor((64, 256), "float32"))
""")
WANTED = np.maximum(X.astype("float32") @ W, 0)


def own_pipeline(target=None):
    passes = relax.transform
    rest = passes.LowerAllocTensor(), passes.KillAfterLastUse(), passes.LowerRuntimeBuiltin()
    last = passes.VMShapeLower(), passes.AttachGlobalSymbol()
    return tvm.transform.Sequential([ma.relax_pass(target), passes.StaticPlanBlockMemory(), *rest, *last])


def source(mod, pipeline, tir_pipeline="memaccess"):
    return driver.cuda_source(tvm.compile(mod, TARGET, relax_pipeline=pipeline, tir_pipeline=tir_pipeline))


@pytest.mark.parametrize("mod", [SOFTMAX, MAY_ALIAS], ids=["softmax", "a test on the host"])
def test_the_pipeline_builds_what_compile_does(mod):
    assert source(mod, "memaccess") == cuda(mod)


def test_the_pipeline_takes_options():
    pipeline = relax.get_pipeline("memaccess", target=TARGET, options=ma.Options(rules=False))
    assert source(SOFTMAX, pipeline) == cuda(SOFTMAX, rules=False) != cuda(SOFTMAX)


def test_the_pass_gives_workspaces_to_relax():
    mod = ma.relax_pass(TARGET)(SPLIT)
    ((_, func),) = prim_funcs(mod)
    assert len(calls_in(mod["main"].body, "relax.builtin.alloc_tensor")) == len(func.params) - 2 > 1
    assert all(stmt.buffer.scope() != "global" for stmt in nodes_in(func.body, tirx.AllocBuffer))


def test_the_pass_in_ones_own_pipeline_in_the_simulator():
    lowered = own_pipeline(TARGET)(SPLIT)
    builts = build_functions(bound(lowered, TARGET), Goal(is_simulated=True, keeps_split=True))
    got = run_relax(lowered, "main", Simulator(final_form(builts), None), [X, W])
    np.testing.assert_allclose(got, WANTED, atol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("pipeline", ["memaccess", own_pipeline()], ids=["ours", "own"])
def test_pipelines_on_the_gpu(pipeline):
    built = tvm.compile(
        SPLIT, cuda_target(gpu.architecture()), relax_pipeline=pipeline, tir_pipeline="memaccess"
    )
    got = relax.VirtualMachine(built, tvm.cuda())["main"](
        *(tvm.runtime.tensor(x, tvm.cuda()) for x in (X, W))
    )
    np.testing.assert_allclose(got.numpy(), WANTED, atol=0.02)


@pytest.mark.parametrize("mod", [SOFTMAX, ATTENTION], ids=["softmax", "attention"])
def test_stock_lowering_is_refused_since_it_would_lack_barriers(mod):
    with pytest.raises(ma.MemaccessError, match='Pass tir_pipeline="memaccess"'):
        source(mod, "memaccess", "default")


@pytest.mark.parametrize("target", [None, "llvm"])
def test_a_cuda_target_is_needed(target):
    with pytest.raises(ma.MemaccessError, match="needs a CUDA target"):
        ma.relax_pass(target)(SOFTMAX)
