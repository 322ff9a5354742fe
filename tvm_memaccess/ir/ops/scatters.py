"""The update of an element in global memory that other threads may update too."""

import tvm_ffi
from tvm import ir

from ..ptx import C_TYPES, helper
from .definition import Operands, Touch, define, expression, one_of

_COMBINED = {
    "add": "old + value",
    "multiply": "old * value",
    "maximum": "old > value || old != old ? old : value",
    "minimum": "old < value || old != old ? old : value",
}
_VECTORS = {"float32": "v4.f32", "float16": "noftz.v4.f16x2", "bfloat16": "noftz.v4.bf16x2"}
_ADDED_IN_HARDWARE = ("float16", "bfloat16", "float32", "float64", "int32")


def _atomic_cas_loop(combined: str, dtype: str) -> list[str]:
    """CUDA that updates the word holding the element by atomicCAS, and retries if another thread wrote it."""
    return [
        f"using Word = {'unsigned long long' if dtype.endswith('64') else 'unsigned'};",
        "Word* word = (Word*)((unsigned long long)at / sizeof(Word) * sizeof(Word));",
        "int shift = (unsigned long long)at % sizeof(Word) * 8;",
        "Word mask = ~(Word)0 >> (sizeof(Word) - sizeof(T)) * 8 << shift, seen = *word, expected;",
        "do {",
        "  Word bits = (expected = seen) >> shift;",
        "  T old;",
        "  memcpy(&old, &bits, sizeof(T));",
        f"  T updated = {combined};",
        "  memcpy(&bits, &updated, sizeof(T));",
        "  seen = atomicCAS(word, expected, (expected & ~mask) | (bits << shift & mask));",
        "} while (seen != expected);",
    ]


def _red_vector(o: Operands) -> ir.Expr:
    """Adds 16 bytes of floats, each atomically."""
    spelled = f"red.global.add.{_VECTORS[o.kind]}"
    kind, letter = ("float4", "f") if o.kind == "float32" else ("uint4", "r")
    inputs = ", ".join(f'"{letter}"(value.{x})' for x in "xyzw")
    line = f'asm volatile("{spelled} [%0], {{%1, %2, %3, %4}};" :: "l"(at), {inputs} : "memory");'
    lines = [f"{kind} value;", "memcpy(&value, &terms, 16);", line]
    return helper(spelled, [], "template <class V>\nvoid {}(void* at, V terms)", lines)(o.pointer, o.value)


def _scatter(o: Operands) -> ir.Expr:
    if o.value.ty.dtype.lanes > 1:
        return _red_vector(o)
    dtype = o.kind
    if o.operation == "assign":
        lines = ["*at = value;"]
    elif o.operation == "add" and dtype in _ADDED_IN_HARDWARE:
        lines = ["atomicAdd(at, value);"]
    elif o.operation == "add" and dtype == "int64":
        lines = ["atomicAdd((unsigned long long*)at, (unsigned long long)value);"]
    elif o.operation in ("maximum", "minimum") and dtype in ("int32", "int64"):
        lines = [f"atomic{o.operation[:3].title()}(at, value);"]
    else:
        lines = _atomic_cas_loop(_COMBINED[o.operation], dtype)
    start = [f"using T = {C_TYPES[dtype]};", "T* at = (T*)pointer;"]
    signature = f"void {{}}(void* pointer, {C_TYPES[dtype]} value)"
    return helper(f"scatter_{o.operation}", [dtype], signature, [*start, *lines])(o.pointer, o.value)


# Updates of one element take effect whole, in any order. A maximum or minimum keeps a NaN.
# The element's type is an operand, since TVM may narrow an int64 value. From sm_90 on, the value to add may
# be an aligned vector of 16 bytes of floats.
SCATTER = define(
    "scatter",
    operands={
        "pointer": expression,
        "value": expression,
        "operation": one_of("assign", *_COMBINED),
        "kind": one_of(*C_TYPES),
    },
    touches=lambda o: [Touch("atomic", o.pointer, tvm_ffi.dtype(o.kind).itemsize * o.value.ty.dtype.lanes)],
    ptx=_scatter,
    in_scripts=True,
)
