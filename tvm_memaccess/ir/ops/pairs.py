"""Arithmetic on two 16-bit floats in one 32-bit register, which is how tensor cores take them."""

from tvm import ir

from ...core.arch import Feature
from ..nodes import FP8
from ..ptx import helper
from .definition import Operands, count, define, expression, nothing, one_of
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
    lines = [f'asm("{spelled} %0, %0, %1;" : "+r"(a) : "r"(b));']
    if o.kind == "bfloat16":  # Before sm_90 it has only a multiply-add, here with 1, -1 or -0.
        operands = {
            "add": ("b", "0x3F803F80", "a"),
            "sub": ("b", "0xBF80BF80", "a"),
            "mul": ("a", "b", "0x80008000"),
        }
        inputs = ", ".join(f'"r"({x})' for x in operands[o.operation])
        by_fma = f'asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : {inputs});'
        lines = ["#if __CUDA_ARCH__ >= 900", *lines, "#else", by_fma, "#endif"]
    return helper(spelled, [], "unsigned {}(unsigned a, unsigned b)", [*lines, "return a;"])(
        o.a, o.b, dtype="uint32"
    )


def _masked(o: Operands) -> ir.Expr:
    """The assembler would make two instructions of the same in C."""
    lines = [f'asm("lop3.b32 %0, %0, {o.mask:#x}, %1, 0x6A;" : "+r"(word) : "r"(flipped));', "return word;"]
    function = helper("masked", [f"{o.mask:x}"], "unsigned {}(unsigned word, unsigned flipped)", lines)
    return function(o.word, o.flipped, dtype="uint32")


def _cvt(o: Operands) -> ir.Expr:
    spelled = f"cvt.rn.f16x2.{PTX_TYPES[o.kind]}x2"
    lines = [f'asm("{spelled} %0, %1;" : "=r"(word) : "h"((unsigned short)word));', "return word;"]
    return helper(spelled, [], "unsigned {}(unsigned word)", lines)(o.word, dtype="uint32")


def _prmt(o: Operands) -> ir.Expr:
    signature = "unsigned {}(unsigned a, unsigned b, unsigned selector)"
    function = helper("prmt", [], signature, ["return __byte_perm(a, b, selector);"])
    return function(o.a, o.b, o.selector, dtype="uint32")


_PAIR = {"touches": nothing, "result": lambda _: "uint32", "needs": Feature.MMA}
# Packs two numbers of type `kind` into a register, or rounds two float32 to that type and packs them.
PAIR = define("pair", operands={"low": expression, "high": expression, "kind": _HALVES}, ptx=_pair, **_PAIR)
PAIRWISE = define(
    "pairwise",
    operands={"operation": one_of("add", "sub", "mul"), "a": expression, "b": expression, "kind": _HALVES},
    ptx=_pairwise,
    **_PAIR,
)
# `word & mask ^ flipped`, in one instruction.
MASKED = define(
    "masked", operands={"word": expression, "mask": count, "flipped": expression}, ptx=_masked, **_PAIR
)
# Each of the selector's four lowest digits, in base 16, chooses one of the eight bytes of `a` and `b`.
PERMUTE = define(
    "permute", operands={"a": expression, "b": expression, "selector": expression}, ptx=_prmt, **_PAIR
)
# Converts the two fp8 of type `kind` in a word's lower half to float16.
WIDENED = define("widened", operands={"word": expression, "kind": one_of(*FP8)}, ptx=_cvt, **_PAIR)
