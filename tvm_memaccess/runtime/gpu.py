"""Finding the GPU, and bringing arrays to it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from importlib import util
from numbers import Number
from typing import Any

import numpy as np
import tvm

from ..errors import MemaccessError

_DLPACK_CPU = 1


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


def to_cupy(array: Any) -> Any:
    """A CuPy view of a GPU array, or a copy of a host one."""
    import cupy

    if isinstance(array, cupy.ndarray | np.ndarray | np.generic | Number):
        return cupy.asarray(array)
    if not hasattr(array, "__dlpack__"):
        raise MemaccessError(
            f"Expected a number or a CuPy, NumPy, torch or TVM array, and got a {type(array).__name__}."
        )
    array = array.detach() if hasattr(array, "detach") else array
    if array.__dlpack_device__()[0] == _DLPACK_CPU:
        return cupy.asarray(np.from_dlpack(array))
    return cupy.from_dlpack(array)


def private_copies(args: Sequence[Any]) -> list[Any]:
    """Contiguous, aligned copies on the GPU. An array that is passed twice stays one array."""
    arrays = {id(arg): arg for arg in args if not isinstance(arg, Number)}
    copies = {key: to_cupy(array).copy(order="C") for key, array in arrays.items()}
    return [copies.get(id(arg), arg.item() if isinstance(arg, np.generic) else arg) for arg in args]
