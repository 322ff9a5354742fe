"""Runs tile kernels."""

import warnings

import numpy as np
import tvm

import tvm_memaccess as ma
from tvm_memaccess import tile
from tvm_memaccess.build import driver, toolchain
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu

from . import numpy_tiles
from .compiled import cuda
from .hopper import TWO_SMS


def run(func, arrays, arch="sm_90a", **options):
    """Runs it in place: on the GPU if the test may use one, and else in the simulator.

    Returns which of some instructions its PTX has.
    """
    target, settings = cuda_target(arch), ma.Options(device=TWO_SMS, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ma.MemaccessWarning)
        if gpu.why_no_gpu():
            ma.simulate(func, target, *arrays, options=settings)
        else:
            tensors = [tvm.runtime.tensor(x, tvm.cuda()) if isinstance(x, np.ndarray) else x for x in arrays]
            driver.compile_for(func, target, settings, gpu.instead_of(target))(*tensors)
            for array, tensor in zip(arrays, tensors, strict=True):
                if isinstance(array, np.ndarray):
                    array[...] = tensor.numpy()
        ptx = toolchain.to_ptx(cuda(func, arch, device=TWO_SMS, **options), arch)
    names = "wgmma.mma_async", "mma.sync", "cp.async.bulk.tensor", "cp.async.c", "multicast", "stmatrix"
    return {name for name in names if name in ptx}


def assert_like_numpy(write, arrays, arch="sm_90a", described=None, **options):
    """`write` takes the language, and gives a kernel's function. Its results must be exact."""
    wanted, got = ([np.copy(x) for x in arrays] for _ in range(2))
    write(numpy_tiles)(*wanted)
    found = run(tile.kernel(write(tile))(*(described or arrays)), got, arch, **options)
    for ours, its in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(ours, its)
    return found
