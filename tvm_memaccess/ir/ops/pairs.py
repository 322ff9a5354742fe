"""Arithmetic on two 16-bit floats in one 32-bit register, which is how tensor cores take them."""

import numpy as np
from tvm import ir

from ...core.arch import Feature
from ..ptx import helper
from .definition import Operands, define, expression, nothing, one_of
from .warpgroups import PTX_TYPES

_HALVES = one_of("float16", "bfloat16")


def _pair(o: Operands) -> ir.Expr:
    if o.low.ty.dtype == "float32":
        spelled = f"cvt.rn.{PTX_TYPES[o.kind]}x2.f32"
        lines = ["unsigned r;", f'asm("{spelled} %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));', "return r;"]
        return helper(spelled, [], "unsigned {}(float low, float high)", lines)(o.low, o.high, dtype="uint32")
    lines = ["T both[2] = {low, high};", "unsigned r;", "memcpy(&r, both, 4);", "return r;"]
    function = helper("pair", [], "template <class T>\nunsigned {}(T low, T high)", lines)
    return function(o.low, o.high, dtype="uint32")


def _pairwise(o: Operands) -> ir.Expr:
    spelled = f"{o.operation}.rn.{PTX_TYPES[o.kind]}x2"
    lines = [f'asm("{spelled} %0, %0, %1;" : "+r"(a) : "r"(b));', "return a;"]
    return helper(spelled, [], "unsigned {}(unsigned a, unsigned b)", lines)(o.a, o.b, dtype="uint32")


def _nibbles(o: Operands) -> ir.Expr:
    """Puts each nibble into the mantissa of a power of two, and then subtracts that power."""
    if o.kind == "float16":  # The high nibble stays where it is, and so comes out 16 times too large.
        other, second, mask, power, scale = "word", 0, 0x00F0000F, 0x64006400, 0x2C003C00
        bias = int(np.array([-1024 - o.zero, -64 - o.zero], np.float16).view(np.uint32)[0])
    else:
        other, second, mask, power, scale = "word >> 4", 4, 0x000F000F, 0x43004300, 0x3F803F80
        bias = (int(np.float32(-128 - o.zero).view(np.uint32)) >> 16) * 0x10001
    lines = [
        f"unsigned r = __byte_perm(word, {other}, byte * 0x101 + {second << 8:#x});",
        f'asm("lop3.b32 %0, %0, {mask:#x}, %1, 0xEA;" : "+r"(r) : "r"({power:#x}));',
        f'asm("fma.rn.{PTX_TYPES[o.kind]}x2 %0, %0, %1, %2;" : "+r"(r) : "r"({scale:#x}), "r"({bias:#x}));',
        "return r;",
    ]
    function = helper("nibbles", [o.kind, str(o.zero)], "unsigned {}(unsigned word, unsigned byte)", lines)
    return function(o.word, o.byte, dtype="uint32")


_PAIR = {"touches": nothing, "result": lambda _: "uint32", "needs": Feature.MMA}
# Packs two numbers of type `kind` into a register, or rounds two float32 to that type and packs them.
PAIR = define("pair", operands={"low": expression, "high": expression, "kind": _HALVES}, ptx=_pair, **_PAIR)
PAIRWISE = define(
    "pairwise",
    operands={"operation": one_of("add", "sub", "mul"), "a": expression, "b": expression, "kind": _HALVES},
    ptx=_pairwise,
    **_PAIR | {"needs": Feature.WGMMA},
)
# Converts the two 4-bit numbers in one byte of a word to a pair of floats, and subtracts `zero` from each.
NIBBLES = define(
    "nibbles",
    operands={"word": expression, "byte": expression, "zero": one_of(*range(16)), "kind": _HALVES},
    ptx=_nibbles,
    **_PAIR,
)
