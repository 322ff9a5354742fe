"""Replaces each of our instructions with a call of the CUDA helper that holds its PTX."""

from tvm import ir, tirx

from ...core.arch import arch_of
from ...ir import ops
from ...ir.build import mapped
from ...ir.ptx import repeat
from ..context import Context


def emit(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not (arch := arch_of(func.attrs["target"])).is_cuda:
        return func
    callbacks = [(ir.Call, lambda call: ops.emitted(call, arch)), (tirx.Broadcast, _repeated)]
    return mapped(func, callbacks)


def _repeated(vector: tirx.Broadcast) -> ir.Expr:
    """Replaces a broadcast of 8-bit or 16-bit numbers, for most of which TVM's CUDA does not compile."""
    dtype = vector.ty.dtype
    small = dtype.startswith(("int8", "uint8", "int16", "uint16", "float8")) and dtype.itemsize <= 16
    fine = dtype.lanes == 4 and (dtype.bits == 16 or isinstance(vector.value, tirx.IntImm | tirx.FloatImm))
    if fine or not small:
        return vector
    return repeat(dtype.lanes, dtype.bits if "int" in dtype else None)(vector.value, dtype=dtype)
