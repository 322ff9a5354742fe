"""`ma.export_cuda` writes a file that people can read, that nvcc builds, and that is the kernel that we run."""

import json
import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import te, topi

import tvm_memaccess as ma
from benchmarks.workloads.products import Matmul
from tests.fuzz_export import DRAWS
from tests.support.compiled import TARGET, arguments, kernel, parse
from tests.support.exported import (
    Exported,
    assert_same_bits_on_the_gpu,
    both_assembled,
    essential_instructions,
    nvcc,
    on_the_gpu,
)
from tvm_memaccess.build.stock import as_stock
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime.program import Program

ROOT = Path(__file__).parents[2]
HOPPER = cuda_target("sm_90a")
INTRINSICS = sorted(ROOT.glob("intrinsics/*.py"))
EXAMPLES = [*INTRINSICS, *(path for path in sorted(ROOT.glob("schedules/*.py")) if "chain" not in path.name)]


def kernels_in(source):
    return re.findall(r"^static __global__.*?^}", source, re.S | re.M)


def symbolic_column_sum():
    x = te.placeholder((te.var("m", "int64"), 64), name="X")
    return te.create_prim_func([x, topi.sum(x, 0)])


def graph(body="y = R.nn.softmax(R.matmul(x, w))"):
    return tvm.script.from_source(f"""
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(("n", 64), "float32"), w: R.Tensor((64, 64), "float32")):
        n = T.int64()
        {body}
        z = R.reshape(y, (n * 2, 32))
        return z, R.sum(R.exp(z), axis=0), w
""")


@pytest.mark.parametrize("path", INTRINSICS, ids=lambda path: path.stem)
def test_a_script_stays_short_and_plain(path):
    source = ma.export_cuda(runpy.run_path(str(path))["main"], HOPPER)
    kernels = "\n".join(kernels_in(source))
    assert 0 < len(kernels.splitlines()) <= 3 * len(path.read_text().splitlines())
    assert not re.search(r"cse_v|_ptr\b|condval|0x1\.|\bma_|tvm_builtin|\[1\];|[«⟨⦅]", kernels)


def test_it_has_the_users_names_order_and_reasons():
    func = kernel(
        "S[t] = ma.load(A[b, t], ma.STREAM)\nfor k in range(n):\n    B[b, k * 128 + t] = S[127 - t]"
    )
    source = ma.export_cuda(func, TARGET, name="mirror")
    assert 'extern "C" cudaError_t mirror(const int* A, int n, int* B, cudaStream_t stream)' in source
    assert re.search(r"// load of A: ld.global.cs.*\n.*load_streaming\(&A\[b \* 4096 \+ x\]\)", source)
    assert re.search(r"// A read after write on S may cross warps.\n *barrier_sync\(", source)
    assert re.findall("#include <(.*)>", source) == ["cstdint"]


def test_repeats_are_rolled_and_literals_are_short():
    steps = (f"B[b, t * 9 + {i}] = A[b, t * 9 + {8 - i}] * T.float32(0.1) + T.float32(127)" for i in range(9))
    (text,) = kernels_in(ma.export_cuda(kernel("\n".join(steps), dtype="float32"), TARGET))
    assert text.count("__fmaf_rn(") == 1 and ", 0.1f, 127.0f)" in text and "#pragma unroll" in text


def test_names_stay_text():
    names = ["int", "x */ y\\\n#error ??/", "min", "stream", "é", "errno"]
    inputs = [te.placeholder((64, 64), name=name) for name in names]
    total = te.compute((64, 64), lambda i, j: sum(x[j, i] for x in inputs), name="two\nlines\\")
    source = ma.export_cuda(te.create_prim_func([*inputs, total]).with_attr("global_symbol", "exp"), TARGET)
    assert "cudaError_t run_exp(" in source and not re.search(r"^#error|\\$", source, re.M)
    assert nvcc(source, "sm_90", "-c")


@pytest.mark.parametrize("name", ["dispatch", "int4_matmul", "pipelined_matmul", "tensor_matmul"])
def test_an_example_assembles_as_what_we_run_does(name):
    exported, compiled = both_assembled(runpy.run_path(str(ROOT / f"intrinsics/{name}.py"))["main"], HOPPER)
    assert exported == compiled and exported


@pytest.mark.parametrize(
    "make",
    [
        lambda: Matmul(256, 256, 256, "float16").func,
        lambda: as_stock(Matmul(256, 256, 256, "float16").func, TARGET),
        lambda: ma.Options(tf32=True).attach(Matmul(256, 256, 256, "float32", "kt").func),
        symbolic_column_sum,
        graph,
        *(lambda name=name: DRAWS[name](random.Random(1))[0] for name in DRAWS),
    ],
    ids=["wgmma", "wmma", "TF32", "two kernels", "Relax", *DRAWS],
)
def test_it_assembles_to_the_same_kinds_of_instruction(make):
    """How often a loop is unrolled is the compiler's choice."""
    exported, compiled = both_assembled(make(), HOPPER)
    assert exported.keys() == compiled.keys()


def test_no_function_depends_on_fast_maths():
    names = [
        "exp",
        "exp2",
        "exp10",
        "log",
        "log2",
        "log10",
        "log1p",
        "sqrt",
        "rsqrt",
        "sin",
        "cos",
        "tan",
        "tanh",
        "erf",
        "sigmoid",
        "asin",
        "atanh",
    ]
    values = [f"T.{name}(A[b, t])" for name in names]
    values += [f"T.{name}(A[b, t], A[0, 0])" for name in ("pow", "hypot", "fmod", "atan2")]
    values += ["A[b, t] / 3", "A[b, t] / A[0, 1]", "1 / T.sqrt(A[b, t] + 1)", "T.pow(T.float32(3), A[b, t])"]
    func = kernel("\n".join(f"B[b, {i} * 128 + t] = {x}" for i, x in enumerate(values)), dtype="float32")
    exported, compiled = both_assembled(func, TARGET)
    with_the_flags = nvcc(ma.export_cuda(func, TARGET), "sm_90", "-cubin", "--use_fast_math", "--ftz=false")
    assert exported == compiled == essential_instructions(with_the_flags)


def test_a_launcher_takes_sizes_and_a_workspace():
    source = ma.export_cuda(symbolic_column_sum(), TARGET)
    assert 'extern "C" size_t run_main_workspace_size(int64_t m)' in source
    assert re.search(
        r"run_main\(const float\* X, float\* X_red, int64_t m, void\* workspace,\s+cudaStream_t", source
    )


def test_a_kernel_with_no_short_form_is_written_by_tvm():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "float4_e2m1fnx2"), B: T.Buffer((64,), "float16x2")):
    for t in T.thread_binding(64, "threadIdx.x"):
        B[t] = T.Cast("float16x2", A[t])
""")
    source = ma.export_cuda(func, TARGET)
    assert "as TVM writes them" in source and nvcc(source, "sm_90", "-c")


def test_what_cannot_be_exported_says_why():
    with pytest.raises(ma.MemaccessError, match="the target is llvm"):
        ma.export_cuda(symbolic_column_sum(), "llvm")
    with pytest.raises(ma.MemaccessError, match=r"Cannot export.*comes from a call of"):
        ma.export_cuda(
            graph('y = R.call_pure_packed("own", x, ty_args=R.Tensor((n, 64), "float32"))'), TARGET
        )


def test_the_report_gives_arguments_grids_and_lines():
    x = te.placeholder((te.var("m", "int64"), 1024), name="X")
    report = ma.explain(
        te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j] + 1, "Out")]), TARGET
    )
    (facts,) = json.loads(report.to_json())["kernels"]
    assert facts["arguments"][:2] == ["Out", "X"] and re.search(r"\bm\b", facts["grid"][0])
    page = ma.explain(kernel("S[t] = A[b, t]\nB[b, t] = S[127 - t]"), TARGET).to_html()
    (anchor,) = re.findall(r'href="#([\w-]+)"', page)
    assert re.search(f'id="{anchor}">[^<]*barrier_sync', page)


@pytest.mark.gpu
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}.{path.stem}")
def test_an_example_gives_the_same_bits(path):
    example = runpy.run_path(str(path))
    assert_same_bits_on_the_gpu(example["main"], HOPPER, example["inputs"]())


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [0, 5, 3000])
def test_a_graph_gives_the_same_bits(rows):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, "float32") for shape in ((rows, 64), (64, 64))]
    wanted = [x.numpy() for x in Program(graph(), ma.compile(graph(), HOPPER))(*inputs)]
    arrays = on_the_gpu([*inputs, *map(np.ones_like, wanted)])
    Exported(graph(), HOPPER).bind(arrays, [rows])()
    for got, value in zip(arrays[2:], wanted, strict=True):
        np.testing.assert_array_equal(got.get(), value.view("uint32"))


@pytest.mark.gpu
def test_a_launcher_refuses_arrays_that_overlap():
    func = kernel("B[b, t] = A[b, 127 - t]")
    a, n, _ = on_the_gpu(arguments(func))
    with pytest.raises(AssertionError, match="error 1"):
        Exported(func, TARGET).bind([a, n, a])()
