"""Finds arguments and a reference for a FILE, and checks it."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
from tvm import tirx

from .. import driver
from ..errors import MemaccessError
from ..options import Options
from ..runtime import gpu
from ..runtime.arrays import private_copies, to_array
from ..runtime.candidates import random_arguments
from ..runtime.check import check
from ..runtime.program import Program, Signature
from ..runtime.simulate import simulate
from ..simulator.size import TooLarge
from .files import Loaded


def arguments_of(loaded: Loaded, sizes: dict[str, Any]) -> list[Any]:
    if loaded.inputs:
        return list(loaded.inputs())
    func = Signature(loaded.mod).func
    if not isinstance(func, tirx.PrimFunc):
        types = [(param.name, param.ty) for param in func.params]
        if not all(getattr(getattr(kind, "shape", None), "values", None) is not None for _, kind in types):
            raise MemaccessError("Not all of main's parameters are tensors. Define inputs() in the file.")
        buffers = [tirx.decl_buffer(list(kind.shape.values), kind.dtype, name) for name, kind in types]
        func = tirx.PrimFunc(buffers, tirx.Evaluate(0))
    return random_arguments("The kernel", func, sizes)()


def run_check(loaded: Loaded, target: Any, sizes: dict[str, Any], options: Options | None) -> str:
    """What was checked. A wrong result or a fault raises."""
    mod, args, absent = loaded.mod, arguments_of(loaded, sizes), gpu.why_no_gpu()
    place = "in the simulator, with no race" if absent else f"on the {gpu.device_name()}"
    try:
        if loaded.inputs and loaded.reference:
            check(mod, target, *args, reference=loaded.reference, options=options)
            return f"The results match the file's reference {place}."
        args = _complete(mod, args)
        if (wanted := _as_stock(mod, target, args)) is None:
            simulate(mod, target, *args, options=options)
            return (
                "It has no fault in the simulator. Stock TVM gives no results to compare: define reference()."
            )
        check(mod, target, *args, reference=lambda *_: wanted, options=options)
        return f"The results match stock TVM's {place}."
    except TooLarge:
        simulate(mod, target, *_complete(mod, args), blocks="corners", options=options)
        return "Its first and last blocks have no fault. Checking values needs a GPU or smaller sizes."


def _complete(mod: tvm.IRModule, args: list[Any]) -> list[Any]:
    args, missing = private_copies(np, args), Signature(mod).missing(args)
    if any(shape is None for _, shape in missing):
        raise MemaccessError("An output's shape does not follow from inputs(). Return the outputs too.")
    return [*args, *(np.zeros(shape or (), str(param.dtype)) for param, shape in missing)]


def _as_stock(mod: tvm.IRModule, target: Any, args: list[Any]) -> Any:
    """The results, or each parameter's final value. None if stock TVM cannot compile it, or has a race."""
    args = private_copies(np, args)
    try:
        if gpu.why_no_gpu():
            result = simulate(mod, target, *args, stock=True)
        else:
            result = Program(mod, driver.compile_baseline(mod, target)).through_host(*args)
    except TooLarge:
        raise
    except (MemaccessError, RuntimeError):
        return None
    return result if driver.is_relax(mod) else [to_array(np, arg) for arg in args]
