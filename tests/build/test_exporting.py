import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.support import cc

import tvm_memaccess as ma
from tests.support.compiled import TARGET
from tests.support.relax_graphs import graph, normal
from tvm_memaccess.build import driver, toolchain
from tvm_memaccess.build.environment import pip_cuda
from tvm_memaccess.build.stock import as_stock
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu

X = normal(8, 64, dtype="float16")
MODEL = graph(lambda x: x + relax.const(X), X)
FACTORY, NO_DEVICE = "ffi.Module.create.cuda", 100
ONLY_TVM = """
import sys, numpy as np, tvm, tvm_ffi
tvm_ffi.remove_global_func("tvm_callback_cuda_compile")
libraries = [tvm.runtime.load_module(path) for path in sys.argv[1:]]
"""


@pytest.fixture
def no_driver():
    """TVM builds as it does on a machine with no GPU."""
    if factory := tvm.get_global_func(FACTORY, allow_missing=True):
        tvm_ffi.remove_global_func(FACTORY)
    yield
    if factory:
        tvm_ffi.register_global_func(FACTORY, factory)


@pytest.fixture
def fresh_python(tmp_path):
    """Runs a program in which TVM's CUDA runtime loads, and nothing says where CUDA's headers are.

    Without a driver, one that finds no device stands in. TVM calls it only to launch a kernel.
    """
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("CUDA_PATH", "TVM_CUDA_NVRTC_EXTRA_OPTS")
    }
    folders = [env.get("LD_LIBRARY_PATH"), pip_cuda() and pip_cuda() / "lib"]
    if gpu.why_no_gpu() == "there is no NVIDIA driver":
        runtime = Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"
        names = set(re.findall(r"(?<=\0)cu[A-Z]\w+(?=\0)", runtime.read_text("latin-1"), re.ASCII))
        (source := tmp_path / "driver.cc").write_text(
            "".join(f'extern "C" int {name}() {{ return {NO_DEVICE}; }}\n' for name in names)
        )
        cc.create_shared(str(tmp_path / "libcuda.so.1"), [str(source)])
        folders.append(tmp_path)
    env["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, filter(None, folders)))

    def run(program, *args):
        command = [sys.executable, "-c", program, *map(str, args)]
        done = subprocess.run(
            command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr[-2000:]

    return run


@pytest.mark.usefixtures("no_driver")
def test_libraries_hold_cubins_and_load_without_a_compiler(tmp_path, fresh_python):
    func = as_stock(MODEL, TARGET)["add"].with_attr("global_symbol", "add")
    (odd := tmp_path / 'a "földer"').mkdir()
    paths = [tmp_path / name for name in ("function.so", "model.so", "archive.tar")]
    for path, mod in zip(paths, (func, MODEL), strict=False):
        (executable := ma.compile(mod, TARGET)).export_library(path, workspace_dir=str(odd))
        source = driver.cuda_source(executable)
        assert toolchain.to_cubin(source, "sm_90a") in path.read_bytes()
        assert source.encode() not in path.read_bytes()
    executable.export_library(paths[-1])
    fresh_python(ONLY_TVM + "assert all(each.imports for each in libraries)", *paths)


@pytest.mark.gpu
@pytest.mark.usefixtures("no_driver")
def test_a_library_from_a_machine_with_no_gpu_runs(tmp_path, fresh_python):
    ma.compile(MODEL, cuda_target(gpu.architecture())).export_library(path := tmp_path / "model.so")
    run = f"""
ones = tvm.runtime.tensor(np.ones((8, 64), "float16"), tvm.cuda())
np.save({str(tmp_path / "result.npy")!r}, tvm.relax.VirtualMachine(libraries[0], tvm.cuda())["main"](ones).numpy())
"""
    fresh_python(ONLY_TVM + run, path)
    np.testing.assert_array_equal(np.load(tmp_path / "result.npy"), X + 1)


def test_with_a_driver_each_function_has_its_own_cubin_and_the_first_shows_all_the_source(
    tmp_path, fresh_python
):
    program = """
import sys, tvm_memaccess as ma, tvm
from tests.support.hopper import HOPPER, draws, graph_of
from tvm_memaccess.build import driver
from tvm_memaccess.build.exporting import modules_of
from tvm_memaccess.build.linking import kernels_of
from tvm_memaccess.build.kernel import codegen_build

op = tvm.relax.op
mod = graph_of(lambda x, w: op.sum(op.nn.softmax(op.matmul(x, w)), 0), draws("float16", (256, 256), (256, 256)))
ours = modules_of(ma.compile(mod, HOPPER).mod, "cuda")
builts = driver.build(mod, driver.Goal(HOPPER))[1]
assert len(ours) == len(builts) > 1 and "CUtensorMap" in ours[0].inspect_source("cuda")
assert ours[0].inspect_source("cuda").count("__global__") == 2 * len(kernels_of(builts).functions)
pack = tvm.get_global_func("runtime.ModulePackImportsToTensor")
for module, built in zip(ours, builts):  # TVM's own module has the same launch parameters.
    with HOPPER:
        tvms = codegen_build(built.kernels, HOPPER)
    heads = {pack(each).numpy().tobytes().partition(b"cubin")[2].partition(b"\\x7fELF")[0][:-8] for each in (module, tvms)}
    assert len(heads) == 1 and b"blockIdx.x" in heads.pop()
"""
    fresh_python(program)


def test_the_import_alone_lets_tvm_compile_a_library_of_source(fresh_python):
    program = """
import tvm_memaccess, tvm
with tvm.target.Target({"kind": "cuda", "arch": "sm_90"}):
    tvm.get_global_func("tvm_callback_cuda_compile")("#include <cuda_fp16.h>\\n#include <cuda/std/cstdint>")
"""
    fresh_python(program)


@pytest.mark.usefixtures("no_driver")
@pytest.mark.parametrize(
    ("mod", "arch"),
    [(MODEL, "sm_50"), (MODEL.with_attr("system_lib_prefix", ""), "sm_90")],
    ids=["unknown to NVRTC", "system library"],
)
def test_what_cannot_hold_a_cubin_is_exported_as_source(mod, arch, tmp_path):
    (executable := ma.compile(mod, cuda_target(arch))).export_library(path := tmp_path / "model.so")
    assert driver.cuda_source(executable).encode() in path.read_bytes()
