"""Living beside torch, MetaSchedule and Relax: their libraries, records and arguments."""

import re
import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
import tvm
from packaging.requirements import Requirement
from tvm import relax, te, tirx, topi
from tvm.relax.frontend import nn
from tvm.s_tir import meta_schedule as ms

import tvm_memaccess as ma
from tests.support.compiled import TARGET, cuda
from tests.support.tensors import column_sum, function, graph, normal, tensor
from tvm_memaccess.core import records
from tvm_memaccess.core.choices import Choice
from tvm_memaccess.runtime import gpu


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_cuda_13_is_used_though_cuda_12_is_loaded(tmp_path):
    """Empty libraries stand in for those that a torch for CUDA 12 leaves loaded."""
    lines = ["import ctypes, os"]
    for old in (tmp_path / f"lib{name}.so.12" for name in ("cudart", "nvrtc")):
        subprocess.run(
            ["cc", "-shared", f"-Wl,-soname,{old.name}", "-xc", "-", "-o", old], input=b"", check=True
        )
        lines.append(f"ctypes.CDLL({str(old)!r})")
    lines += [
        "from tvm_memaccess.build import toolchain",
        "ctypes.CDLL('libcudart.so.13', os.RTLD_NOLOAD)",
        "assert toolchain.to_cubin('__global__ void f() {}', 'sm_90')",
    ]
    done = subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_it_installs_beside_a_torch_for_any_cuda_13():
    if not any(metadata.distributions(name="tvm-memaccess")):
        pytest.skip("the package is not installed")
    needs = [need for need in map(Requirement, metadata.requires("tvm-memaccess")) if "nvidia" in need.name]
    assert needs and all("13.0.48" in need.specifier and "13.2.78" in need.specifier for need in needs)


NEGATE = function(x := tensor((32,)), topi.negative(x))


@pytest.mark.anywhere
def test_slices_of_torch_tensors():
    torch = pytest.importorskip("torch")
    whole = torch.arange(99.0, device="cpu" if gpu.why_no_gpu() else "cuda")
    for part in (whole[1:33], whole[3::3]):
        ma.check(NEGATE, TARGET, part, reference=lambda a: -a)
    ma.simulate(NEGATE, TARGET, whole[1:33], whole[34:98:2])
    assert whole[34:38].tolist() == [-1, 35, -2, 37]


def test_simulate_takes_leading_arguments_and_tvms_arrays():
    source, result = (tvm.runtime.tensor(normal(32)) for _ in range(2))
    np.testing.assert_array_equal(ma.simulate(NEGATE, TARGET, source), -normal(32))
    assert ma.simulate(NEGATE, TARGET, source, result) is None
    np.testing.assert_array_equal(result.numpy(), -normal(32))


class Linear(nn.Module):
    def __init__(self):
        self.linear = nn.Linear(64, 64, bias=False, dtype="float16")

    def decode(self, x):
        return self.linear(x)


def packed_linear():
    spec = {"x": nn.spec.Tensor([1, 64], "float16"), "$": {"param_mode": "packed", "effect_mode": "none"}}
    x, w = normal(1, 64, dtype="float16"), normal(64, 64, dtype="float16")
    return Linear().export_tvm({"decode": spec})[0], [x, [w]], x.astype("float32") @ w.T


def plus_a_size():
    n, builder = tirx.Var("n", "int64"), relax.BlockBuilder()
    x, shape = relax.Var("x", relax.TensorType((64,), "float32")), relax.Var("shape", relax.ShapeType([n]))

    def plus(x, n):
        return te.compute(x.shape, lambda i: x[i] + n.astype("float32"))

    with builder.function("decode", [x, shape]):
        builder.emit_func_output(builder.emit_te(plus, x, n))
    return builder.get(), [normal(64), tvm.runtime.ShapeTuple([3])], normal(64) + 3


def widened_fp8():
    values = normal(64, dtype="float8_e4m3fn")
    return graph(lambda x: x.astype("float32"), ((64,), "float8_e4m3fn")), [values], values.astype("float32")


@pytest.mark.anywhere
@pytest.mark.parametrize("make", [packed_linear, plus_a_size, widened_fp8])
def test_all_three_take_the_same_arguments(make):
    mod, args, wanted = make()
    np.testing.assert_allclose(ma.simulate(mod, TARGET, *args), wanted, 1e-2, 1e-2)
    ma.check(mod, TARGET, *args, reference=lambda *_: wanted)
    assert gpu.why_no_gpu() or ma.benchmark(mod, TARGET, *args, rounds=1).ours.micros > 0


def several_functions():
    mod = graph(lambda x: x + x, ((32,), "float32"), name="twice")
    mod["exp"] = graph(relax.op.exp, ((32,), "float32"), name="exp")["exp"]
    mod["negate"] = NEGATE.without_attr("global_symbol")
    return mod


@pytest.mark.anywhere
@pytest.mark.parametrize(("name", "reference"), [("twice", lambda x: 2 * x), ("negate", lambda x: -x)])
def test_any_function_can_be_named(name, reference):
    mod, x = several_functions(), normal(32)
    np.testing.assert_array_equal(ma.simulate(mod, TARGET, x, function=name), reference(x))
    ma.check(mod, TARGET, x, function=name, reference=reference)
    assert gpu.why_no_gpu() or ma.benchmark(mod, TARGET, x, function=name, rounds=1).ours.micros > 0


@pytest.mark.parametrize(
    ("name", "message"), [(None, r"\['exp', 'twice'\].*function="), ("thrice", "no function 'thrice'")]
)
def test_a_function_that_is_not_named_or_not_there(name, message):
    with pytest.raises(ma.MemaccessError, match=message):
        ma.simulate(several_functions(), TARGET, normal(32), function=name)


@pytest.mark.gpu
def test_it_runs_on_the_gpu_that_holds_the_arguments():
    import cupy

    with cupy.cuda.Device(last := cupy.cuda.runtime.getDeviceCount() - 1):
        x = cupy.asarray(normal(32))
    seen = []
    ma.check(
        several_functions(),
        TARGET,
        x,
        function="twice",
        reference=lambda x: seen.append(x.device.id) or 2 * x,
    )
    assert seen == [last]


def searched(folder, target):
    """A function, for which `folder` gets a MetaSchedule record of blocks of 96 threads."""
    a = te.placeholder((960,), name="A")
    sch = tvm.s_tir.Schedule(func := function(a, te.compute((960,), lambda i: a[i] * 2, "B")))
    for loop, axis in zip(
        sch.split(*sch.get_loops("B"), [None, 96]), ("blockIdx.x", "threadIdx.x"), strict=True
    ):
        sch.bind(loop, axis)
    database = ms.database.JSONDatabase(work_dir=str(folder))
    workload = database.commit_workload(tvm.IRModule({"main": func}))
    database.commit_tuning_record(ms.database.TuningRecord(sch.trace, workload, [1e-5], target))
    return func


@pytest.mark.parametrize(
    ("target", "arch", "applies"),
    [(TARGET, "sm_90a", True), (TARGET, "sm_80", False), (None, "sm_90", False)],
)
def test_which_targets_a_record_applies_to(tmp_path, target, arch, applies):
    assert ("__launch_bounds__(96)" in cuda(searched(tmp_path, target), arch, records=tmp_path)) == applies


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"\[0\.5\d*(e[-+]\d+)?\]", "[null]"),
        (r"\[0\.5\d*(e[-+]\d+)?\]", "[NaN]"),
        ('"Annotate"', '"Annotatx"'),
    ],
)
def test_a_record_that_makes_no_sense(tmp_path, old, new):
    records.Writer(tmp_path).add(func := column_sum(), TARGET, Choice(parts=2), [0.5])
    file = tmp_path / records.FILES[1]
    file.write_text(re.sub(old, new, file.read_text()))
    with pytest.raises(ma.MemaccessError, match="they are damaged"):
        cuda(func, records=tmp_path)
