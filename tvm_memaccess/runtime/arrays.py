"""Brings the arrays of any library to `xp`, which is CuPy or NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np
import tvm

from ..errors import MemaccessError

_DLPACK_CPU = 1


def to_array(xp: Any, array: Any) -> Any:
    """A view if it is already on that side, and else a copy."""
    if isinstance(array, xp.ndarray | np.ndarray | np.generic | Number):
        return xp.asarray(array)
    if not hasattr(array, "__dlpack__"):
        raise MemaccessError(
            f"Expected a number or a CuPy, NumPy, torch or TVM array, and got a {type(array).__name__}."
        )
    array = array.detach() if hasattr(array, "detach") else array
    if array.__dlpack_device__()[0] == _DLPACK_CPU:  # NumPy cannot take a bfloat16 by DLPack, and TVM can.
        array = array.contiguous() if hasattr(array, "contiguous") else array
        return xp.asarray(tvm.runtime.from_dlpack(array).numpy())
    return xp.from_dlpack(array)


def private_copies(xp: Any, args: Sequence[Any]) -> list[Any]:
    """Contiguous, aligned copies. An array that is passed twice stays one array."""
    arrays = {id(arg): arg for arg in args if not isinstance(arg, Number)}
    copies = {key: to_array(xp, array).copy(order="C") for key, array in arrays.items()}
    return [copies.get(id(arg), arg.item() if isinstance(arg, np.generic) else arg) for arg in args]
