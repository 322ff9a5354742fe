import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from tests.support.compiled import TARGET, parse
from tvm_memaccess.demo import kernels
from tvm_memaccess.runtime.gpu import why_no_gpu

SMALL = [make(*kernels.SMALL[lever]) for lever, make in kernels.LEVERS.items()]


def double(dtype="float32", condition="i * 64 + t < n", extra=""):
    return parse(f"""
@T.prim_func(s_tir=True)
def main(a: T.handle, b: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (n,), "{dtype}")
    B = T.match_buffer(b, (n,), "{dtype}")
    for i in T.thread_binding(T.ceildiv(n, 64), "blockIdx.x"):
        for t in T.thread_binding(64, "threadIdx.x"):
            if {condition}:
                B[i * 64 + t] = A[i * 64 + t] + A[i * 64 + t]
                {extra}
""")


@pytest.mark.skipif(why_no_gpu() is None, reason="there is a GPU")
def test_without_a_gpu(capsys):
    ma.check(double(), TARGET, np.ones(100, "float32"), reference=lambda a: a + a)
    assert "ma.check runs in the simulator, because" in capsys.readouterr().err
    with pytest.raises(ma.MemaccessError, match="needs a GPU, and "):
        ma.benchmark(double(), TARGET)


@pytest.mark.anywhere
@pytest.mark.parametrize("example", SMALL, ids=lambda example: example.name)
def test_the_demo_kernels(example):
    ma.check(example.func, TARGET, *example.inputs(np), reference=example.reference)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "library", ["cupy", "torch", "torch on the host", "torch bfloat16", "tvm", "strided"]
)
def test_arrays_of_every_library(library):
    data, dtype = np.arange(100, dtype="float32"), "bfloat16" if "bfloat16" in library else "float32"
    if library.startswith("torch"):
        torch = pytest.importorskip("torch")
        array = torch.tensor(data, device="cpu" if "host" in library else "cuda", dtype=getattr(torch, dtype))
    elif library == "tvm":
        array = tvm.runtime.tensor(data, tvm.cuda())
    else:
        array = pytest.importorskip("cupy").asarray(data)[slice(1, None, 2) if library == "strided" else ...]
    ma.check(double(dtype), TARGET, array, reference=lambda a: a + a)
    with pytest.raises(ma.CheckError):
        ma.check(double(dtype), TARGET, array, reference=lambda a: a)


@pytest.mark.anywhere
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_unwritten_element_fails_even_if_it_should_be_zero(dtype):
    with pytest.raises(ma.CheckError, match=r"1 of 100 values are wrong. The first, at \[99\]"):
        ma.check(double(dtype, "i * 64 + t < n - 1"), TARGET, np.zeros(100, dtype), reference=lambda a: a)


@pytest.mark.anywhere
def test_an_input_must_come_back_unchanged():
    a = np.ones(100, "float32")
    with pytest.raises(ma.CheckError, match="which the reference leaves unchanged"):
        ma.check(double(extra="A[i * 64 + t] = 0"), TARGET, a, reference=lambda a: a * 2)
    assert a.all()


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("args", "reference", "message"),
    [
        ([np.zeros(4, "float64")], abs, r"must be float32 of shape \(n\), and is float64"),
        ([np.zeros(4, "float32")] * 3, abs, "3 arguments were given"),
        (
            [np.zeros(4, "float32")],
            lambda a: a[:2],
            r"has the shape \(4,\), and the reference gives it \(2,\)",
        ),
        ([np.zeros(4, "float32")], lambda a: None, "returned None"),
        ([[1.0]], abs, "got a list"),
    ],
)
def test_bad_arguments(args, reference, message):
    with pytest.raises(ma.MemaccessError, match=message):
        ma.check(double(), TARGET, *args, reference=reference)


@pytest.mark.gpu
@pytest.mark.parametrize("l2", ["warm", "cold"])
@pytest.mark.parametrize("size", [1000, 1 << 24])
def test_a_benchmark_accounts_for_its_bytes(size, l2):
    result = ma.benchmark(double(), TARGET, np.ones(size, "float32"), l2=l2, rounds=3)
    assert result.ours.gb_per_s * result.ours.micros * 1e3 == pytest.approx(8 * size)
    assert result.speedup == result.stock.micros / result.ours.micros
    assert f"{l2} L2; a copy runs at" in str(result)
