"""`ma.l2_window`: keeps an array in L2 through a stream's access-policy window."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import tvm

from ..core.errors import MemaccessError, MemaccessWarning
from . import gpu

_LARGE_SET_ASIDE = 1 / 3  # of L2. Up to a fifth changed nothing; 62% made other kernels three times slower.


def _runtime() -> Any:
    gpu.require_cupy("ma.l2_window")
    from cuda.bindings import runtime

    return runtime


def _ok(result: tuple[Any, ...], doing: str) -> Any:
    if int(result[0]):
        raise MemaccessError(f"l2_window: CUDA cannot {doing}: {getattr(result[0], 'name', result[0])}.")
    return result[-1]


def _extent_of(array: Any) -> tuple[int, int, int]:
    """The array's device, address and size in bytes."""
    if not hasattr(array, "__dlpack__") or array.__dlpack_device__()[0] != tvm.cuda().dlpack_device_type():
        raise MemaccessError(
            f"l2_window: this {type(array).__name__} is no CuPy, torch or TVM array on a GPU."
        )
    try:
        tensor = tvm.runtime.from_dlpack(array.detach() if hasattr(array, "detach") else array)
    except RuntimeError:
        raise MemaccessError("l2_window: the array must be contiguous, and aligned to 64 bytes.") from None
    return array.__dlpack_device__()[1], tensor.data_ptr(), math.prod(tensor.shape) * tensor.dtype.itemsize


@contextlib.contextmanager
def l2_window(
    array: Any, *, fraction: float = 1, set_aside: int | None = None, stream: Any = None
) -> Iterator[None]:
    """While inside, what the stream's kernels touch of `array` persists in L2.

    It sets the stream's access-policy window and the device's set-aside. Leaving, also by an exception,
    waits for the stream, restores both, and frees the lines that persist. `ma.keep_in_l2` does the same
    for several buffers, and changes no setting.

    Args:
        array: A contiguous CuPy, torch or TVM array on the current device. Slice it to keep a range.
        fraction: The share of it that persists. The rest is streamed.
        set_aside: Bytes of L2 for persisting data. By default it stays. Above a third of L2 it warns.
        stream: A CuPy or torch stream, or its handle. By default, CUDA's default stream, which TVM uses.
    """
    handle = getattr(stream, "ptr", getattr(stream, "cuda_stream", stream or 0))
    if type(fraction) not in (int, float) or not 0 < fraction <= 1:
        raise MemaccessError(f"l2_window: fraction must be above 0 and at most 1, and is {fraction!r}.")
    if type(handle) is not int:
        raise MemaccessError(
            f"l2_window: stream must be a CuPy or torch stream or a handle, and is {stream!r}."
        )
    cuda = _runtime()
    device, address, size = _extent_of(array)
    current = _ok(cuda.cudaGetDevice(), "find the device")
    if device != current:
        raise MemaccessError(f"l2_window: the array is on GPU {device}, and the current one is {current}.")
    names = "L2CacheSize", "MaxPersistingL2CacheSize", "MaxAccessPolicyWindowSize"
    keys = (getattr(cuda.cudaDeviceAttr, f"cudaDevAttr{name}") for name in names)
    l2, most, widest = (_ok(cuda.cudaDeviceGetAttribute(key, device), "read limits") for key in keys)
    if not most:
        raise MemaccessError("l2_window: this GPU keeps nothing in L2. That needs sm_80, and no MIG.")
    if size > widest:
        raise MemaccessError(
            f"l2_window: the array has {size} bytes, and a window at most {widest}. Slice it."
        )
    if set_aside is not None and (type(set_aside) is not int or not 0 <= set_aside <= most):
        raise MemaccessError(f"l2_window: set_aside must be 0 to {most} bytes here, and is {set_aside!r}.")
    if set_aside and set_aside > l2 * _LARGE_SET_ASIDE:
        warnings.warn(
            f"l2_window: set_aside takes {set_aside / l2:.0%} of L2 from all other data. At 62%, a kernel "
            "measured 3 times slower. Measure it against a smaller one.",
            MemaccessWarning,
            stacklevel=3,
        )
    limit = cuda.cudaLimit.cudaLimitPersistingL2CacheSize
    key = cuda.cudaStreamAttrID.cudaLaunchAttributeAccessPolicyWindow
    value = cuda.cudaStreamAttrValue()
    kinds = cuda.cudaAccessProperty
    window = value.accessPolicyWindow
    window.base_ptr, window.num_bytes, window.hitRatio = address, size, fraction
    window.hitProp, window.missProp = kinds.cudaAccessPropertyPersisting, kinds.cudaAccessPropertyStreaming
    with contextlib.ExitStack() as undo:  # It runs every step, last first, even if one fails.
        undo.callback(cuda.cudaCtxResetPersistingL2Cache)
        if set_aside is not None:
            before = _ok(cuda.cudaDeviceGetLimit(limit), "read the set-aside")
            _ok(cuda.cudaDeviceSetLimit(limit, set_aside), "set the set-aside")
            undo.callback(cuda.cudaDeviceSetLimit, limit, before)
        outer = _ok(cuda.cudaStreamGetAttribute(handle, key), "read the stream's window")
        _ok(cuda.cudaStreamSetAttribute(handle, key, value), "set the stream's window")
        undo.callback(cuda.cudaStreamSetAttribute, handle, key, outer)
        undo.callback(cuda.cudaStreamSynchronize, handle)
        yield
