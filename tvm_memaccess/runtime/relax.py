"""Runs a Relax function in TVM's virtual machine on the CPU, with the simulator in place of the GPU."""

import ctypes
import functools
import math
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from ..simulator.function import Simulator
from ..simulator.values import numpy_type
from .arrays import map_arrays


def run_relax(lowered: tvm.IRModule, entry: str, simulator: Simulator, args: Sequence[Any]) -> Any:
    """Calls `entry`. `lowered` must have been through Relax's pipeline, which allocates its tensors."""
    prefix = f"memaccess.simulate.{uuid.uuid4().hex}."
    errors = []
    kernels = {
        name: prefix + name.name_hint
        for name, func in lowered.functions_items()
        if isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_host_func")
    }

    def call(name: str, *given: Any) -> None:
        try:
            simulator.run(name, [as_array(arg) if isinstance(arg, tvm_ffi.Tensor) else arg for arg in given])
        except Exception as error:  # The machine would pass on only its text.
            errors.append(error)
            raise

    mod = lowered.clone()
    for name, symbol in kernels.items():
        mod[name] = relax.ExternFunc(symbol, ty=name.ty)
        tvm_ffi.register_global_func(symbol, functools.partial(call, name.name_hint))
    try:
        machine = relax.VirtualMachine(relax.build(mod, "llvm", relax_pipeline=None).mod, tvm.cpu())
        return _to_numpy(machine[entry](*map_arrays(tvm.runtime.tensor, args)))
    except Exception:
        if errors:
            raise errors[0] from None
        raise
    finally:
        for symbol in kernels.values():
            tvm_ffi.remove_global_func(symbol)


def as_array(tensor: tvm_ffi.Tensor) -> Any:
    """A NumPy view by address, since DLPack cannot give NumPy a bfloat16 or a writable array."""
    dtype, shape = numpy_type(tensor.dtype), tuple(tensor.shape)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, ir.Array):
        return tuple(map(_to_numpy, value))
    return value.numpy() if isinstance(value, tvm_ffi.Tensor) else value
