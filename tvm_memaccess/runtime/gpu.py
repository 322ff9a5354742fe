"""Finding the GPU."""

import ctypes
from collections.abc import Sequence
from importlib import util
from typing import Any

import tvm

from ..core.arch import arch_of, cuda_target
from ..core.errors import MemaccessError
from .arrays import arrays_in


def why_no_gpu() -> str | None:
    """The reason why kernels cannot run here, or None if they can."""
    if tvm.get_global_func("device_api.cuda", allow_missing=True) is None:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return "there is no NVIDIA driver"
        return "TVM did not find libcudart.so.13. Import tvm_memaccess before tvm, so that pip's is used"
    if not tvm.cuda().exist:
        return "there is no CUDA device"
    if util.find_spec("cupy") is None:
        return "CuPy is not installed. Install this package with its [gpu] extra"
    return None


def require_cupy(what: str) -> Any:
    if reason := why_no_gpu():
        raise MemaccessError(f"{what} needs a GPU, and {reason}.")
    import cupy

    return cupy


def holding(args: Sequence[Any], what: str) -> Any:
    """A context in which the current GPU is the one that has the arrays, if any is on a GPU."""
    cupy = require_cupy(what)
    places = (array.__dlpack_device__() for array in arrays_in(args) if hasattr(array, "__dlpack_device__"))
    numbers = sorted({int(number) for kind, number in places if kind == tvm.cuda().dlpack_device_type()})
    if len(numbers) > 1:
        advice = "Move them to one."
        raise MemaccessError(f"{what} runs on one GPU, and the arguments are on GPUs {numbers}. {advice}")
    return cupy.cuda.Device(*numbers)


def current() -> tvm.runtime.Device:
    """CUDA's current device, as TVM names it."""
    import cupy

    return tvm.cuda(cupy.cuda.runtime.getDevice())


def architecture() -> str:
    return "sm_" + str(current().compute_version).replace(".", "")


def instead_of(target: tvm.target.Target) -> tvm.target.Target | None:
    """The current GPU's target if `target` is for another architecture, whose cubins it cannot run."""
    arch, own = arch_of(target), cuda_target(architecture())
    return own if arch.is_cuda and arch.sm != arch_of(own).sm else None


def device_name() -> str:
    return str(current().device_name)
