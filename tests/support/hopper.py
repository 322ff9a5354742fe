"""Shorthand for checking what compiles for sm_90a."""

import re

import numpy as np
import tvm

import tvm_memaccess as ma
from tvm_memaccess.build import driver
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu

from .compiled import cuda
from .tensors import graph

HOPPER = cuda_target("sm_90a")
# With two SMs, a block walks several tiles even of a small array.
TWO_SMS = ma.Device(sm_count=2, l2_bytes=1 << 20, shared_bytes_per_sm=228 << 10)


def draws(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def graph_of(body, arrays):
    return graph(body, *((array.shape, str(array.dtype)) for array in arrays))


def result_of(mod, arrays, target=HOPPER, device=TWO_SMS, **options):
    """What a Relax module gives: on the GPU if the test may use one, and else in the simulator."""
    options = ma.Options(device=device, **options)
    if gpu.why_no_gpu():
        return ma.simulate(mod, target, *arrays, options=options)
    executable = driver.compile_for(mod, target, options, gpu.instead_of(target))
    tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in arrays]
    return tvm.relax.VirtualMachine(executable, tvm.cuda())["main"](*tensors).numpy()


def assert_close(got, wanted):
    """To within a few roundings of the result's type, measured against its largest element."""
    tolerance = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-3}[str(got.dtype)]
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got.astype("f8"), wanted, 0, tolerance * np.nan_to_num(abs(wanted)).max())


def kernels_of(mod, arch="sm_90a", device=TWO_SMS, **options):
    """The CUDA of each kernel's body, by its name."""
    parts = re.split(
        r'extern "C" __global__ void (?:__launch_bounds__\([^)]*\) )?(\w+)',
        cuda(mod, arch, device=device, **options),
    )
    return dict(zip(parts[1::2], parts[2::2], strict=True))
