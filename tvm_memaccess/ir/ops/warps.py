"""Shuffles and reductions among the lanes of a warp."""

from typing import Any

from tvm import ir, tirx

from ...core.arch import WARP_SIZE, Feature
from ..nodes import constant
from ..ptx import Helper, helper
from .definition import Operands, define, expression, nothing, one_of


def _shuffle(mode: str) -> Helper:
    """A helper that shuffles a value of any type, 32 bits at a time."""
    name = "__shfl_sync" if mode == "lane" else f"__shfl_{mode}_sync"
    lines = [
        "unsigned words[(sizeof(V) + 3) / 4] = {};",
        "memcpy(words, &value, sizeof(V));",
        f"for (unsigned& word : words) word = {name}(mask, word, operand, width);",
        "memcpy(&value, words, sizeof(V));",
        "return value;",
    ]
    signature = "template <class V>\nV {}(unsigned mask, V value, int operand, int width)"
    return helper("shuffle", [mode], signature, lines)


COMBINERS = {"sum": "{} + {}", "max": "max({}, {})", "min": "min({}, {})"}
BITWISE = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}"}


def _warp_reduce(operation: str, width: int, in_hardware: bool, whole_groups: bool) -> Helper:
    """A helper that reduces by shuffles in a butterfly, or by `redux.sync` for a warp's 32-bit integers.

    Unless the mask is known to have `whole_groups`, a lane whose partner is not in it asks another lane that
    holds the same partial result, or skips the step.
    """
    combined = (COMBINERS | BITWISE)[operation].format("value", "other")
    start, end = f"for (int bit = {width // 2}; bit; bit /= 2) {{", ["}", "return value;"]
    if in_hardware:
        lines = [f"return __reduce_{operation.replace('sum', 'add')}_sync(mask, value);"]
    elif whole_groups:
        lines = [start, "  V other = __shfl_xor_sync(mask, value, bit);", f"  value = {combined};", *end]
    else:
        lines = [
            "unsigned lane;",
            'asm("mov.u32 %0, %%laneid;" : "=r"(lane));',
            f"unsigned group = mask & {(1 << width) - 1:#x}u << lane / {width} * {width};",
            start,
            "  unsigned every = 0xffffffffull / ((1ull << 2 * bit) - 1);  // every (2 * bit)th lane",
            "  unsigned partners = group & every << (lane ^ bit) % (2 * bit);",
            "  V other = __shfl_sync(mask, value, partners ? __ffs(partners) - 1 : lane);",
            f"  if (partners) value = {combined};",
            *end,
        ]
    variant = "redux" if in_hardware else str(width) if whole_groups else f"{width} masked"
    return helper("warp", [operation, variant], "template <class V>\nV {}(unsigned mask, V value)", lines)


def _has_whole_groups(mask: ir.Expr, width: int) -> bool:
    if isinstance(mask, tirx.Select):
        return _has_whole_groups(mask.true_value, width) and _has_whole_groups(mask.false_value, width)
    group = (1 << width) - 1
    bits = constant(mask)
    return bits is not None and all(bits >> i & group in (0, group) for i in range(0, 32, width))


def _reduce(o: Operands) -> ir.Expr:
    in_hardware = o.arch.has(Feature.REDUX) and o.width == WARP_SIZE and o.dtype in ("int32", "uint32")
    function = _warp_reduce(o.operation, o.width, in_hardware, _has_whole_groups(o.mask, o.width))
    return function(o.mask, o.value, dtype=o.dtype)


_WIDTH, _MODE = one_of(1, 2, 4, 8, 16, 32), one_of("lane", "up", "down", "xor")
_OPERATION = one_of(*COMBINERS, *BITWISE)
_COMMON: Any = {"touches": nothing, "result": lambda o: o.value.ty, "needs": Feature.CUDA, "in_scripts": True}
SHUFFLE = define(
    "shuffle",
    **_COMMON,
    operands={"mask": expression, "value": expression, "operand": expression, "width": _WIDTH, "mode": _MODE},
    ptx=lambda o: _shuffle(o.mode)(o.mask, o.value, o.operand, tirx.const(o.width), dtype=o.dtype),
    sass={"shfl.sync": r"SHFL\S*"},
)
REDUCE = define(
    "reduce",
    **_COMMON,
    operands={"mask": expression, "value": expression, "width": _WIDTH, "operation": _OPERATION},
    ptx=_reduce,
)

# The mask of all the lanes that exist in the warp.
WHOLE_WARP = define("whole_warp", operands={}, touches=nothing, result=lambda _: "uint32", in_scripts=True)
