"""Converts fp8 exactly on the architectures that lack it.

There TVM computes in float16, and its own conversions treat every value as a normal number: a zero loads
as 2**-7. So the loads and stores of fp8 get conversions of ours, which leave TVM's nothing to do.
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...ir import ops
from ...ir.build import in_register, mapped, mutated, sequence, substitute
from ...ir.nodes import calls_in, name_of, nodes_in
from ..context import Context
from .narrow_binds import without_binds

# bits of the mantissa, the exponent's bias, and the largest number's bits in float32
_FORMATS = {"float8_e4m3fn": (3, 7, 0x43E00000), "float8_e5m2": (2, 15, 0x47600000)}


def convert_fp8(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not context.arch.emulates("float8"):
        return func
    if not any(tirx.is_buffer_var(var) and var.dtype in _FORMATS for var in nodes_in(func.body, ir.Var)):
        return func
    func = _without_aliases(without_binds(func, "float8"))
    promoted = _allocated(func)  # TVM gives these a wider type, unless they have views.
    for view in nodes_in(func.body, tirx.DeclBuffer):
        promoted.difference_update(nodes_in(view.data, ir.Var))

    def is_stored(buffer: ir.Var) -> bool:
        return buffer.dtype in _FORMATS and buffer not in promoted

    def load(node: ir.TensorLoad, mutator: Any) -> ir.Expr:
        node = mutator.default_mutate(node)
        return _decoded(node) if is_stored(node.source) else node

    def call(node: ir.Call, mutator: Any) -> ir.Expr:
        """Converts outside a hint's marker, which must stay directly around its load."""
        if name_of(node) == ops.LOAD and isinstance(node.args[0], ir.TensorLoad):
            return _decoded(node) if is_stored(node.args[0].source) else node
        is_bare = name_of(node) in ("tirx.address_of", "tirx.reinterpret")
        return node if is_bare and isinstance(node.args[0], ir.TensorLoad) else mutator.default_mutate(node)

    def store(node: tirx.BufferStore, mutator: Any) -> tirx.Stmt:
        node = mutator.default_mutate(node)
        if not is_stored(node.buffer) or calls_in(node.value, ops.STORE, ops.ASYNC_COPY):
            return node
        # In a register, since TVM does not legalise the fp8 inside a reinterpret or a Bind.
        fill: list[tirx.Stmt] = []
        wide = in_register("wide", node.value.astype(_like(node.value, "float32")), fill)
        encoded = tirx.BufferStore(node.buffer, _encoded(wide, node.value.ty.dtype), node.indices)
        return sequence([*fill, encoded])

    return mutated(func, [(ir.TensorLoad, load), (ir.Call, call), (tirx.BufferStore, store)])


def _allocated(func: tirx.PrimFunc) -> set[ir.Var]:
    return {s.buffer for s in nodes_in(func.body, tirx.AllocBuffer) if s.buffer.dtype in _FORMATS}


def _without_aliases(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Where StorageRewrite has let one fp8 buffer reuse another, the two become one."""
    allocated = _allocated(func)
    roots = {}

    def declare(view: tirx.DeclBuffer) -> tirx.Stmt:
        for root in allocated.intersection(nodes_in(view.data, ir.Var)):
            if root.dtype == view.buffer.dtype and tvm_ffi.structural_equal(view.data, root.data):
                roots[view.buffer] = root
                return tirx.Evaluate(0)
        return view

    return func.with_body(substitute(mapped(func.body, (tirx.DeclBuffer, declare)), roots))


def _like(expr: ir.Expr, element: str) -> Any:
    return tvm_ffi.dtype(element).with_lanes(expr.ty.dtype.lanes)


def _decoded(value: ir.Expr) -> ir.Expr:
    word = ir.Var("bits", str(_like(value, "uint32")))
    whole = _like(value, "uint32")
    if value.ty.dtype.startswith("float8_e5m2"):  # It is the upper half of a float16.
        bits, scale = word * 256, 1
    else:
        is_nan = (word % 128 + 1) // 128
        bits, scale = word // 128 * 0x8000 + word % 128 * 128 + is_nan * 0x3E00, 256
    half = tirx.reinterpret(_like(value, "float16"), bits.astype(_like(value, "uint16")))
    byte = tirx.reinterpret(_like(value, "uint8"), value).astype(whole)
    return tirx.Let(word, byte, half * tirx.const(scale, "float16")).astype(value.ty.dtype)


def _encoded(value: ir.Expr, dtype: Any) -> ir.Expr:
    """Rounds to the nearest even, and saturates, as the hardware does."""
    mantissa, bias, largest = _FORMATS[str(dtype.with_lanes(1))]
    whole = _like(value, "uint32")
    real = _like(value, "float32")
    unit = 1 << 23 - mantissa
    word = ir.Var("bits", str(whole))
    least = (128 - bias) << 23  # the smallest normal number
    size = word % tirx.const(1 << 31, "uint32")
    normal = tirx.max(tirx.min(size, largest), least) - least
    # Adding this number leaves a subnormal one, rounded, in the low bits.
    shifter = tirx.const(2.0 ** (24 - bias - mantissa), "float32")
    small = tirx.reinterpret(whole, tirx.reinterpret(real, tirx.min(size, least)) + shifter) % 256
    code = small + (normal + (unit // 2 - 1) + normal // unit % 2) // unit
    is_nan = (size + 0x7FFFFF) // tirx.const(1 << 31, "uint32")
    code = tirx.max(code, is_nan * 127) + word // tirx.const(1 << 31, "uint32") * 128
    byte = tirx.Let(word, tirx.reinterpret(whole, value), code).astype(_like(value, "uint8"))
    return tirx.reinterpret(dtype, byte)
