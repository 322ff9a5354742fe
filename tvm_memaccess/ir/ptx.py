"""Writes the CUDA helper functions that hold our inline PTX. No text of the user's reaches them."""

import re
from dataclasses import dataclass
from typing import Any

from tvm import ir
from tvm.backend.cuda.op import cuda_func_call

SHARED = '"r"((unsigned)__cvta_generic_to_shared((const void*){}))'  # a pointer, as an asm operand
C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "half",
    "bfloat16": "nv_bfloat16",
    "float32": "float",
    "float64": "double",
}


@dataclass(frozen=True)
class Helper:
    """A `__device__` function. Calling it gives the IR of a call, and TVM writes its source once."""

    name: str
    source: str

    def __call__(self, *args: ir.Expr, dtype: Any = "void") -> ir.Expr:
        return cuda_func_call(self.name, *args, source_code=self.source, return_type=dtype)


def helper(instruction: str, variant: list[str], signature: str, lines: list[str]) -> Helper:
    """A helper whose name, which replaces {} in `signature`, is made from `instruction` and `variant`."""
    name = re.sub(r"\W+", "_", " ".join(["ma", instruction, *filter(None, variant)]))
    template, _, declaration = signature.format(name).rpartition("\n")
    body = "".join(f"  {line}\n" for line in lines)
    return Helper(name, f"\n{template}\n__device__ __forceinline__ {declaration} {{\n{body}}}\n")


def bare(instruction: str) -> ir.Expr:
    """A call of an instruction that has no operands."""
    return helper(instruction, [], "void {}()", [f'asm volatile("{instruction};" ::: "memory");'])()


def dotted(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part)


def vector(name: str, element: str, count: int, parameters: str, values: list[str]) -> Helper:
    """A helper that builds a vector. Its result converts to whichever C type TVM uses for that vector."""
    signature = f"template <class T>\nma_{name}_t<{element}> {{}}({parameters})"
    maker = helper(name, [], signature, [f"return {{{{{', '.join(values)}}}}};"])
    cast = "template <class V> __device__ operator V() const { V v; memcpy(&v, this, sizeof v); return v; }"
    struct = f"\ntemplate <class T> struct ma_{name}_t {{\n  T lanes[{count}];\n  {cast}\n}};"
    return Helper(maker.name, struct + maker.source)


def repeat(count: int, integer_bits: int | None) -> Helper:
    """A helper that fills a vector with one value. It names small integer types, which C would widen."""
    element = {8: "char", 16: "short", None: "T"}[integer_bits]
    return vector(f"repeat_{element}_{count}", element, count, "T x", [f"({element})x"] * count)
