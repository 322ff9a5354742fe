"""Loads and stores with a cache policy, and control of L2.

`piece` is the bytes that each instruction moves. A policy with a span adds the buffer's address and size.
"""

from tvm import ir

from ...core.arch import Feature
from ...core.policy import Policy
from ..ptx import Helper, dotted, helper, vector
from .definition import Operands, Touch, cache_policy, count, define, expression, flag, nothing

# bytes -> (PTX type, C type of one register, its asm constraint, registers)
_SHAPES = {
    1: ("u8", "unsigned short", "h", 1),
    2: ("b16", "unsigned short", "h", 1),
    4: ("b32", "unsigned", "r", 1),
    8: ("v2.b32", "unsigned", "r", 2),
    16: ("v4.b32", "unsigned", "r", 4),
}
# PTX orders each element of a vector by itself, so a 64-bit value must be one element or its halves may tear.
_ORDERED_SHAPES = _SHAPES | {
    8: ("b64", "unsigned long long", "l", 1),
    16: ("v2.b64", "unsigned long long", "l", 2),
}


def _shape(policy: Policy, piece: int) -> tuple[str, str, str, int]:
    return (_ORDERED_SHAPES if policy.order else _SHAPES)[piece]


def l2_qualifiers(policy: Policy) -> str:
    return dotted(policy.l2 and "L2::cache_hint", policy.prefetch and f"L2::{policy.prefetch}B")


def instruction(verb: str, policy: Policy, piece: int, space: str = "global") -> str:
    """The full PTX name of an "ld" or "st" of `piece` bytes with this policy."""
    scope = policy.order not in (None, "volatile") and (policy.scope or "gpu")
    caches = policy.cache, policy.nc and "nc", policy.l1 and f"L1::{policy.l1}", l2_qualifiers(policy)
    return dotted(verb, policy.order, scope, space, *caches, _shape(policy, piece)[0])


class L2Operand:
    """The operand that carries an L2 priority. For a span, a helper also takes the buffer and its size."""

    def __init__(self, policy: Policy) -> None:
        self.parameters = ", const void* buffer, unsigned long long bytes" if policy.span else ""
        self.input = ', "l"(l2)' if policy.l2 else ""
        self.variant = dotted(policy.l2, policy.fraction, *map(str, policy.span or ()), policy.rest)
        self.lines: list[str] = []
        priorities = dotted(*(f"L2::{p}" for p in (policy.l2, policy.rest) if p), "b64")
        if policy.span:
            start, stop = policy.span
            # The other priority reaches equally far to both sides of the span.
            total = f"(unsigned)min(max(bytes - min(bytes, {start}ull), {stop}ull), 0xFFFFFFFFull)"
            inputs = f'"l"((const char*)buffer + {start}), "r"({stop - start}u), "r"({total})'
            create = f'asm("createpolicy.range.{priorities} %0, [%1], %2, %3;" : "=l"(l2) : {inputs});'
        else:
            share = f"{max(policy.fraction, 1e-9):.9f}" if policy.fraction else "1.0"
            create = f'asm("createpolicy.fractional.{priorities} %0, {share};" : "=l"(l2));'
        if policy.l2:
            self.lines = ["unsigned long long l2;", create]

    def operand(self, number: int) -> str:
        return f", %{number}" if self.input else ""


class _AccessText:
    """The text that a load and a store of `size` bytes, in pieces of `piece`, have in common."""

    def __init__(self, policy: Policy, size: int, piece: int, space: str) -> None:
        _, register, self.constraint, self.count = _shape(policy, piece)
        self.space, self.l2 = space, L2Operand(policy)
        numbers = ", ".join(f"%{i}" for i in range(self.count))
        self.registers = f"{{{numbers}}}" if self.count > 1 else numbers
        self.address, self.hint = f"[%{self.count}]", self.l2.operand(self.count + 1)
        self.variant = [self.l2.variant, f"x{size // piece}" if size > piece else ""]
        self.opening = [f'static_assert(sizeof(V) == {size}, "");', f"{register} r[{self.count}] = {{}};"]
        self.opening += self.l2.lines

    def operands(self, modifier: str) -> str:
        return ", ".join(f'"{modifier}{self.constraint}"(r[{i}])' for i in range(self.count))

    def inputs(self, offset: int) -> str:
        if self.space == "shared":
            return f'"r"((unsigned)__cvta_generic_to_shared(p) + {offset})'
        return f'"l"((const char*)p + {offset}){self.l2.input}'


def load(policy: Policy, size: int, piece: int, movable: bool, space: str = "global") -> Helper:
    """The helper for a load. NVRTC may hoist a `movable` one: read-only data that every thread loads."""
    spelled = instruction("ld", policy, piece, space)
    text = _AccessText(policy, size, piece, space)
    start = f'asm{"" if movable else " volatile"}("{spelled} {text.registers}, {text.address}{text.hint};"'
    clobber = "" if policy.nc is True else ' : "memory"'
    lines = [*text.opening, "V value;"]
    for offset in range(0, size, piece):
        lines.append(f"{start} : {text.operands('=')} : {text.inputs(offset)}{clobber});")
        lines.append(f"memcpy((char*)&value + {offset}, r, {piece});")
    variant = [*text.variant, "unsafe" if policy.nc == "unsafe" else "" if movable else "in place"]
    signature = f"template <class V>\nV {{}}(const V* p{text.l2.parameters})"
    return helper(spelled, variant, signature, [*lines, "return value;"])


def store(policy: Policy, size: int, piece: int, space: str = "global") -> Helper:
    spelled = instruction("st", policy, piece, space)
    text = _AccessText(policy, size, piece, space)
    start = f'asm volatile("{spelled} {text.address}, {text.registers}{text.hint};"'
    lines = [*text.opening, "V value = given;"]
    for offset in range(0, size, piece):
        lines.append(f"memcpy(r, (char*)&value + {offset}, {piece});")
        lines.append(f'{start} :: {text.operands("")}, {text.inputs(offset)} : "memory");')
    signature = f"template <class V, class U>\nvoid {{}}(V* p, U given{text.l2.parameters})"
    return helper(spelled, text.variant, signature, lines)


def prefetch_instruction(policy: Policy) -> str:
    return "prefetch.global.L2" + (f"::{policy.l2}" if policy.l2 else "")


def prefetch(policy: Policy) -> Helper:
    spelled = prefetch_instruction(policy)
    return helper(spelled, [], "void {}(const void* p)", [f'asm volatile("{spelled} [%0];" :: "l"(p));'])


def _space(address: ir.Call) -> str:
    return "global" if address.args[0].source.scope() == "global" else "shared"


def _ld(o: Operands) -> ir.Expr:
    function = load(o.policy, o.dtype.itemsize, o.piece, o.movable, _space(o.address))
    return function(o.address, *o.rest, dtype=o.dtype)


def _st(o: Operands) -> ir.Expr:
    return store(o.policy, o.value.ty.dtype.itemsize, o.piece, _space(o.address))(o.address, o.value, *o.rest)


def _pack(o: Operands) -> ir.Expr:
    names = [f"x{i}" for i in range(len(o.rest))]
    parameters = ", ".join(f"T {name}" for name in names)
    return vector(f"pack_{len(names)}", "T", len(names), parameters, names)(*o.rest, dtype=o.dtype)


def _discard(o: Operands) -> ir.Expr:
    line = 'asm volatile("discard.global.L2 [%0], 128;" :: "l"(p) : "memory");'
    return helper("discard.global.L2", [], "void {}(void* p)", [line])(o.address)


_ORDERS = ("relaxed", "acquire", "release", "volatile")
LD = define(
    "ld",
    operands={"address": expression, "policy": cache_policy, "piece": count, "movable": flag},
    is_variadic=True,
    touches=None,
    ptx=_ld,
    sass={"ld.": r"\bLD[GS]?\b\S*", "ld.global.cs": r"LDG\S*\.EF\S*"}
    | {f"ld.{order}": r"LDG\S*\.STRONG\S*|\bLDS\S*" for order in _ORDERS},
)
ST = define(
    "st",
    operands={"address": expression, "value": expression, "policy": cache_policy, "piece": count},
    is_variadic=True,
    touches=None,
    ptx=_st,
    sass={"st.": r"\bST[GS]?\b\S*", "st.global.cs": r"STG\S*\.EF\S*"}
    | {f"st.{order}": r"STG\S*\.STRONG\S*|\bSTS\S*" for order in _ORDERS},
)
PACK = define("pack", operands={}, is_variadic=True, touches=nothing, ptx=_pack)  # scalars into a vector
PREFETCH = define(
    "prefetch",
    operands={"address": expression, "policy": cache_policy},
    touches=nothing,
    ptx=lambda o: prefetch(o.policy)(o.address),
    sass={"prefetch": r"CCTL\S*"},
    needs=Feature.CUDA,
    fallback="hint",
    in_scripts=True,
)
DISCARD = define(
    "discard",
    operands={"address": expression},
    touches=lambda o: [Touch("write", o.address, 128)],
    ptx=_discard,
    sass={"discard": r"CCTL\S*"},
    needs=Feature.L2_POLICIES,
    fallback="hint",
    in_scripts=True,
)
