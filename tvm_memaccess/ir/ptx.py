"""The CUDA helpers that hold our inline PTX. No text of the user's reaches them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..policy import Policy

MAX_ACCESS_BYTES = 16
ASYNC_BYTES = (16, 8, 4)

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


@dataclass(frozen=True)
class Helper:
    name: str
    source: str


def _helper(instruction: str, variant: list[str], signature: str, lines: list[str]) -> Helper:
    """`signature` has {} for the name, which is made of the instruction and the variant."""
    name = re.sub(r"\W+", "_", " ".join(["ma", instruction, *filter(None, variant)]))
    template, _, declaration = signature.format(name).rpartition("\n")
    body = "".join(f"  {line}\n" for line in lines)
    return Helper(name, f"\n{template}\n__device__ __forceinline__ {declaration} {{\n{body}}}\n")


def _dotted(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part)


def _l2_parts(policy: Policy) -> str:
    return _dotted(policy.l2 and "L2::cache_hint", policy.prefetch and f"L2::{policy.prefetch}B")


def instruction(verb: str, policy: Policy, piece: int, space: str = "global") -> str:
    """`verb` is "ld" or "st"."""
    scope = policy.order not in (None, "volatile") and (policy.scope or "gpu")
    caches = policy.cache, policy.nc and "nc", policy.l1 and f"L1::{policy.l1}", _l2_parts(policy)
    return _dotted(verb, policy.order, scope, space, *caches, _shape(policy, piece)[0])


def copy_instruction(policy: Policy, size: int) -> str:
    """Only 16-byte copies can bypass L1."""
    return _dotted(
        "cp.async", policy.cache or ("cg" if size == 16 else "ca"), "shared.global", _l2_parts(policy)
    )


class _L2:
    """The operand that carries an L2 priority. For a span, a helper also takes the buffer and its size."""

    def __init__(self, policy: Policy) -> None:
        self.parameters = ", const void* buffer, unsigned long long bytes" if policy.span else ""
        self.input = ', "l"(l2)' if policy.l2 else ""
        self.variant = _dotted(policy.l2, policy.fraction, *map(str, policy.span or ()), policy.rest)
        self.lines: list[str] = []
        priorities = _dotted(*(f"L2::{p}" for p in (policy.l2, policy.rest) if p), "b64")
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


class _Access:
    """The text that a load and a store of `size` bytes, in pieces of `piece`, have in common."""

    def __init__(self, policy: Policy, size: int, piece: int, space: str) -> None:
        _, register, self.constraint, self.count = _shape(policy, piece)
        self.space, self.l2 = space, _L2(policy)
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
    """Only a `movable` load, of read-only data that every thread reaches, may be hoisted."""
    spelled, text = instruction("ld", policy, piece, space), _Access(policy, size, piece, space)
    start = f'asm{"" if movable else " volatile"}("{spelled} {text.registers}, {text.address}{text.hint};"'
    clobber = "" if policy.nc is True else ' : "memory"'
    lines = [*text.opening, "V value;"]
    for offset in range(0, size, piece):
        lines.append(f"{start} : {text.operands('=')} : {text.inputs(offset)}{clobber});")
        lines.append(f"memcpy((char*)&value + {offset}, r, {piece});")
    variant = [*text.variant, "unsafe" if policy.nc == "unsafe" else "" if movable else "in place"]
    signature = f"template <class V>\nV {{}}(const V* p{text.l2.parameters})"
    return _helper(spelled, variant, signature, [*lines, "return value;"])


def store(policy: Policy, size: int, piece: int, space: str = "global") -> Helper:
    spelled, text = instruction("st", policy, piece, space), _Access(policy, size, piece, space)
    start = f'asm volatile("{spelled} {text.address}, {text.registers}{text.hint};"'
    lines = [*text.opening, "V value = given;"]
    for offset in range(0, size, piece):
        lines.append(f"memcpy(r, (char*)&value + {offset}, {piece});")
        lines.append(f'{start} :: {text.operands("")}, {text.inputs(offset)} : "memory");')
    signature = f"template <class V, class U>\nvoid {{}}(V* p, U given{text.l2.parameters})"
    return _helper(spelled, text.variant, signature, lines)


def _vector(name: str, lane: str, count: int, parameters: str, lanes: list[str]) -> Helper:
    """Returns lanes that convert to whichever C type TVM gives their vector."""
    helper = _helper(
        name,
        [],
        f"template <class T>\nma_{name}_t<{lane}> {{}}({parameters})",
        [f"return {{{{{', '.join(lanes)}}}}};"],
    )
    conversion = (
        "template <class V> __device__ operator V() const { V v; memcpy(&v, this, sizeof v); return v; }"
    )
    struct = f"\ntemplate <class T> struct ma_{name}_t {{\n  T lanes[{count}];\n  {conversion}\n}};"
    return Helper(helper.name, struct + helper.source)


def pack(count: int) -> Helper:
    names = [f"x{i}" for i in range(count)]
    return _vector(f"pack_{count}", "T", count, ", ".join(f"T {name}" for name in names), names)


def repeat(count: int, integer_bits: int | None) -> Helper:
    """C widens the result of arithmetic on a small integer, so its type cannot be deduced."""
    lane = {8: "char", 16: "short", None: "T"}[integer_bits]
    return _vector(f"repeat_{lane}_{count}", lane, count, "T x", [f"({lane})x"] * count)


def async_copy(policy: Policy, size: int, zero_fill: bool) -> Helper:
    spelled, l2 = copy_instruction(policy, size), _L2(policy)
    flag, operands, inputs = "", f"[%0], [%1], {size}", '"r"(address), "l"(from)'
    if zero_fill:
        flag, operands = ", bool in_bounds", f"{operands}, %2"
        inputs += f', "r"(in_bounds ? {size} : 0)'
    lines = ["unsigned address = __cvta_generic_to_shared((const void*)to);", *l2.lines]
    if policy.l2:
        # ptxas 13.0 gives a hinted copy a wrong descriptor if this address has a uniform-register part.
        lines.append('asm("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(address));')
    lines.append(
        f'asm volatile("{spelled} {operands}{l2.operand(2 + zero_fill)};" :: {inputs}{l2.input} : "memory");'
    )
    variant = [str(size), l2.variant, "or zeros" if zero_fill else ""]
    return _helper(
        spelled, variant, f"void {{}}(volatile void* to, const void* from{flag}{l2.parameters})", lines
    )


def _plain(instruction: str) -> Helper:
    return _helper(instruction, [], "void {}()", [f'asm volatile("{instruction};" ::: "memory");'])


def commit() -> Helper:
    return _plain("cp.async.commit_group")


def wait(pending: int) -> Helper:
    return _plain(f"cp.async.wait_group {pending}")


def prefetch_instruction(policy: Policy) -> str:
    return "prefetch.global.L2" + (f"::{policy.l2}" if policy.l2 else "")


def prefetch(policy: Policy) -> Helper:
    spelled = prefetch_instruction(policy)
    return _helper(spelled, [], "void {}(const void* p)", [f'asm volatile("{spelled} [%0];" :: "l"(p));'])


def discard() -> Helper:
    line = 'asm volatile("discard.global.L2 [%0], 128;" :: "l"(p) : "memory");'
    return _helper("discard.global.L2", [], "void {}(void* p)", [line])


def sync_named() -> Helper:
    line = 'asm volatile("barrier.sync %0, %1;" :: "r"(number), "r"(threads) : "memory");'
    return _helper("barrier.sync", [], "void {}(int number, int threads)", [line])


def shuffle(mode: str) -> Helper:
    """Moves a value of any type, a word at a time. `mode` is "lane", "up", "down" or "xor"."""
    name = "__shfl_sync" if mode == "lane" else f"__shfl_{mode}_sync"
    lines = [
        "unsigned words[(sizeof(V) + 3) / 4] = {};",
        "memcpy(words, &value, sizeof(V));",
        f"for (unsigned& word : words) word = {name}(mask, word, operand, width);",
        "memcpy(&value, words, sizeof(V));",
        "return value;",
    ]
    signature = "template <class V>\nV {}(unsigned mask, V value, int operand, int width)"
    return _helper("shuffle", [mode], signature, lines)


COMBINERS = {"sum": "{} + {}", "max": "max({}, {})", "min": "min({}, {})"}
BITWISE = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}"}


def warp_reduce(operation: str, width: int, in_hardware: bool, whole_groups: bool) -> Helper:
    """A butterfly, or `redux.sync` for 32-bit integers over a whole warp.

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
    variant = [operation, "redux" if in_hardware else str(width) + " masked" * (not whole_groups)]
    return _helper("warp", variant, "template <class V>\nV {}(unsigned mask, V value)", lines)


_SHARED = '"r"((unsigned)__cvta_generic_to_shared((const void*){}))'


def load_matrices(transposed: bool) -> Helper:
    spelled = _dotted("ldmatrix.sync.aligned.m8n8.x4", transposed and "trans", "shared.b16")
    outputs, row = ", ".join(f'"=r"(r.{x})' for x in "xyzw"), _SHARED.format("row")
    lines = [
        "uint4 r;",
        f'asm volatile("{spelled} {{%0, %1, %2, %3}}, [%4];" : {outputs} : {row} : "memory");',
        "return r;",
    ]
    return _helper(spelled, [], "uint4 {}(const volatile void* row)", lines)


def multiply(dtype: str) -> Helper:
    kind = "bf16" if dtype.startswith("bfloat16") else "f16"
    spelled = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    operands = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
    outputs, inputs = ", ".join(f'"+f"(c.{x})' for x in "xyzw"), ", ".join(f'"r"(r[{i}])' for i in range(6))
    lines = [
        "unsigned r[6];",
        "memcpy(r, &a, 16);",
        "memcpy(r + 4, &b, 8);",
        f'asm volatile("{spelled} {operands};" : {outputs} : {inputs});',
        "return c;",
    ]
    return _helper(spelled, [], "template <class A, class B>\nfloat4 {}(A a, B b, float4 c)", lines)


def bulk_copy(policy: Policy) -> Helper:
    spelled = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
    spelled, l2 = _dotted(spelled, policy.l2 and "L2::cache_hint"), _L2(policy)
    inputs = f'{_SHARED.format("to")}, "l"(from), "r"(bytes), {_SHARED.format("mbarrier")}{l2.input}'
    line = f'asm volatile("{spelled} [%0], [%1], %2, [%3]{l2.operand(4)};" :: {inputs} : "memory");'
    signature = "void {}(volatile void* to, const void* from, int bytes, volatile void* mbarrier)"
    return _helper("cp.async.bulk", [l2.variant], signature, [*l2.lines, line])


MBARRIER_STEPS = {
    "init": "mbarrier.init.shared::cta.b64 [%0], 1;",
    "inval": "mbarrier.inval.shared::cta.b64 [%0];",
    "expect": "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
    "wait": "{ .reg .pred done; "
    "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }",
}


def mbarrier(step: str) -> Helper:
    line = f'asm volatile("{MBARRIER_STEPS[step]}" :: {_SHARED.format("mbarrier")}, "r"(operand) : "memory");'
    return _helper("mbarrier", [step], "void {}(volatile void* mbarrier, int operand)", [line])


def proxy_fence(only_shared: bool) -> Helper:
    """Without a state space, the fence also waits for the thread's global stores."""
    return _plain("fence.proxy.async" + ".shared::cta" * only_shared)


def fresh() -> Helper:
    return _helper("fresh", [], "template <class V>\nV {}(V value, int)", ["return value;"])
