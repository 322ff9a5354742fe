"""Finding the GPU."""

from __future__ import annotations

import ctypes
from importlib import util
from typing import Any

import tvm

from ..errors import MemaccessError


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


def architecture() -> str:
    return "sm_" + str(tvm.cuda().compute_version).replace(".", "")


def device_name() -> str:
    return str(tvm.cuda().device_name)
