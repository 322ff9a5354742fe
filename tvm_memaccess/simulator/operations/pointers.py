"""Pointers, reinterpretation, the indices of threads, and launches."""

from typing import Any

import numpy as np
from tvm import ir

from ...ir.nodes import ACCESS_PTR
from ..compiler import Code, Compiler, as_number, operation
from ..faults import unsupported
from ..threads import Threads
from ..values import Value, numpy_type

_ADDRESS_BITS = 44  # within one memory


@operation("tirx.address_of")
def _address(compiler: Compiler, call: ir.Call) -> Code:
    if not isinstance(call.args[0], ir.TensorLoad):
        handle = compiler.value(call.args[0])
        return (lambda t: as_number(t, handle(t), np.uint64)) if ir.is_prim_expr(call) else handle
    element = compiler.element(call.args[0].source, call.args[0].indices)
    return lambda threads: element(threads).first()


def moved(compiler: Compiler, pointer: ir.Expr, count: ir.Expr, size: int, writes: bool = False) -> Code:
    base, distance = compiler.pointer(pointer, writes), compiler.value(count)
    return lambda threads: base(threads).moved(distance(threads), size)


@operation(ACCESS_PTR)
def _access_pointer(compiler: Compiler, call: ir.Call) -> Code:
    dtype = call.args[0].ty.dtype
    return moved(compiler, call.args[1], call.args[2], numpy_type(dtype).itemsize * dtype.lanes)


@operation("tirx.ptr_byte_offset", "tirx.handle_add_byte_offset", "tirx.ptx.addr")
def _byte_offset(compiler: Compiler, call: ir.Call) -> Code:
    if ir.is_prim_expr(call.args[0]):
        return compiler.apply(lambda base, offset: base + offset.astype(base.dtype), *call.args[:2])
    return moved(compiler, call.args[0], call.args[1], 1)


@operation("tirx.reinterpret", "tirx.cuda.cvta_generic_to_shared")
@operation("tirx.cuda.float_as_uint", "tirx.cuda.uint_as_float")
def _reinterpret(compiler: Compiler, call: ir.Call) -> Code:
    (arg,) = call.args
    if not ir.is_prim_expr(call):
        return compiler.pointer(arg, writes=False)
    dtype = numpy_type(call.ty.dtype)
    if ir.is_prim_expr(arg):
        value = compiler.value(arg)
        return lambda threads: value(threads).reinterpreted(dtype)
    pointer = compiler.pointer(arg, writes=True)  # Nothing says what the number will be used for.
    return lambda threads: as_number(threads, pointer(threads), dtype, compiler.has_descriptors)


@operation("tirx.memaccess.address")
def _host_address(compiler: Compiler, call: ir.Call) -> Code:
    pointer = compiler.value(call.args[0])

    def run(threads: Threads) -> Value:
        at = pointer(threads)
        memories = threads.wave.state.setdefault("memories", {})
        number = memories.setdefault(at.memory, len(memories) + 1)
        return Value(at.offset.data + ((number << _ADDRESS_BITS) + at.memory.skew))

    return run


def index_code(tag: str, dtype: Any) -> Code:
    """The value of threadIdx.x, blockIdx.y and so on."""
    kind, _, axis = tag.partition(".")
    if tag == "clusterCtaIdx.x":
        return lambda threads: Value((threads.block % threads.launch.cluster).astype(dtype)[:, None])
    if kind not in ("threadIdx", "blockIdx"):
        raise unsupported(f"the thread axis {tag}")

    def run(threads: Threads) -> Value:
        launch = threads.launch
        if kind == "threadIdx":
            flat, extents = threads.index, launch.shape
        else:
            flat, extents = launch.blocks[threads.block + threads.wave.first], launch.grid
        position = "xyz".index(axis)
        index = flat // int(np.prod(extents[:position])) % extents[position]
        return Value((index[:1] if (index == index[0]).all() else index).astype(dtype)[:, None])

    return run


@operation("tirx.call_ffi_kernel")
def _launch(compiler: Compiler, call: ir.Call) -> Code:
    name, args = str(call.args[0].value), [compiler.value(arg) for arg in call.args[1:]]
    return lambda threads: threads.launch.spawned.append((name, [arg(threads) for arg in args]))
