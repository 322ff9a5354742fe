"""Converts arguments from CuPy, NumPy, torch or TVM to `xp`, which is CuPy or NumPy."""

import sys
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from ..core.errors import MemaccessError

_DLPACK_CPU = 1


def map_arrays(change: Callable[[Any], Any], args: Sequence[Any]) -> list[Any]:
    """Applies `change` to each array, also inside lists and tuples. A repeated array is changed once."""
    changed: dict[int, tuple[Any, Any]] = {}

    def visit(arg: Any) -> Any:
        if isinstance(arg, np.generic):
            return arg.item()
        if type(arg) in (list, tuple, tvm_ffi.Array):
            return [visit(inner) for inner in arg]
        if isinstance(arg, Number | tvm_ffi.Shape | tvm_ffi.Object) and not hasattr(arg, "__dlpack__"):
            return arg
        if id(arg) not in changed:
            changed[id(arg)] = arg, change(arg)
        return changed[id(arg)][1]

    return [visit(arg) for arg in args]


def arrays_in(args: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, args)
    return found


def to_array(xp: Any, array: Any) -> Any:
    """The array in `xp`: a view if it is on the right device, and else a copy."""
    if isinstance(array, xp.ndarray | np.ndarray | np.generic | Number):
        return xp.asarray(array)
    if not hasattr(array, "__dlpack__"):
        raise MemaccessError(
            f"Expected a number or a CuPy, NumPy, torch or TVM array, and got a {type(array).__name__}."
        )
    array = array.detach() if hasattr(array, "detach") else array
    if xp is not np and array.__dlpack_device__()[0] != _DLPACK_CPU:
        return xp.from_dlpack(array)
    if hasattr(array, "get"):  # CuPy's
        return array.get()
    # NumPy cannot take a bfloat16 by DLPack. TVM can, if the array is compact and aligned, as a slice is not.
    array = array.contiguous().clone() if hasattr(array, "contiguous") else array
    return xp.asarray(tvm.runtime.from_dlpack(array).numpy())


def overwrite(array: Any, values: Any) -> None:
    """Copies a NumPy array into one of CuPy, torch or TVM."""
    if isinstance(array, tvm_ffi.Tensor):
        array.copyfrom(values)
    elif hasattr(array, "detach"):
        array.detach().copy_(sys.modules["torch"].from_dlpack(tvm.runtime.tensor(values)))
    else:
        array[...] = sys.modules["cupy"].asarray(values)


def private_copies(xp: Any, args: Sequence[Any]) -> list[Any]:
    """The arguments, with a contiguous, aligned copy of each array."""
    return map_arrays(lambda array: to_array(xp, array).copy(order="C"), args)
