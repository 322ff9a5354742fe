"""Finds arguments and a reference for a FILE, and checks it."""

from typing import Any

import numpy as np
import tvm
from tvm import tirx

from ..build import driver
from ..build.stock import compile_baseline
from ..core.errors import MemaccessError
from ..core.options import Options
from ..graph import automatic
from ..ir.nodes import NOALIAS, has_kernels, prim_funcs
from ..kernels.accumulators import with_wide_sums
from ..passes.codegen.mathematics import without_fast_maths
from ..runtime import gpu
from ..runtime.arrays import private_copies, to_array
from ..runtime.check import check
from ..runtime.program import Program, Signature
from ..runtime.simulate import simulate
from ..simulator.size import TooLarge
from ..tuning.candidates import random_arguments
from .files import Loaded


def arguments_of(loaded: Loaded, sizes: dict[str, Any]) -> list[Any]:
    if loaded.inputs:
        return list(loaded.inputs())
    func = Signature(loaded.mod).func
    if not isinstance(func, tirx.PrimFunc):
        types = [(param.name, param.ty) for param in func.params]
        if not all(getattr(getattr(kind, "shape", None), "values", None) is not None for _, kind in types):
            raise MemaccessError(
                "Not all of the function's parameters are tensors. Define inputs() in the file."
            )
        buffers = [tirx.decl_buffer(list(kind.shape.values), kind.dtype, name) for name, kind in types]
        func = tirx.PrimFunc(buffers, tirx.Evaluate(0))
    return random_arguments("The kernel", func, sizes)()


def run_check(loaded: Loaded, target: Any, sizes: dict[str, Any], options: Options | None) -> str:
    """Checks the file's kernel, and returns a sentence that says how. A wrong result or a fault raises."""
    mod = loaded.mod
    args = arguments_of(loaded, sizes)
    absent = gpu.why_no_gpu()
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
    return Signature(mod).completed(np, private_copies(np, args))


def _trustworthy(mod: tvm.IRModule, target: Any, on_gpu: bool) -> tvm.IRModule:
    """The module without what can make stock TVM the less accurate of the two.

    That is a sum in 16 bits, a wrong schedule of dlight's, and fast maths.
    """
    mod = Options(rules=False).attach(automatic.fused_as_stock(mod, target) if driver.is_relax(mod) else mod)
    for name, func in prim_funcs(mod):
        if automatic.needs_schedule(func):  # Its arguments are private copies.
            mod[name] = with_wide_sums(func).with_attr(NOALIAS, True)
    mod = automatic.scheduled(mod, target, driver.is_relax(mod))
    for name, func in prim_funcs(mod):
        body = without_fast_maths(func.body) if on_gpu and has_kernels(func.body) else func.body
        mod[name] = func.with_body(body).with_attr("op_pattern", automatic.OPAQUE)
    return mod


def _as_stock(mod: tvm.IRModule, target: Any, args: list[Any]) -> Any:
    """The results, or each parameter's final value. None if stock TVM cannot compile it, or has a race."""
    args = private_copies(np, args)
    try:
        if gpu.why_no_gpu():
            result = simulate(_trustworthy(mod, target, on_gpu=False), target, *args, stock=True)
        else:
            stock = _trustworthy(mod, target, on_gpu=True)
            result = Program(mod, compile_baseline(stock, target, gpu.instead_of(target))).through_host(*args)
    except TooLarge:
        raise
    except (MemaccessError, RuntimeError):
        return None
    return result if driver.is_relax(mod) else [to_array(np, arg) for arg in args]
